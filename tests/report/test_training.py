"""A monitor's log as a file, and the report on it."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import get_args
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from monitor_support import OPTIMIZERS, fit, network, watched
from torch import nn

import olu
from olu import cli
from olu.analysis.training import log as logs
from olu.analysis.training.folding import by_depth, by_role
from olu.analysis.training.log import read_log
from olu.report.page import Plot

pytestmark = pytest.mark.filterwarnings("error")

# Twelve steps of BetaFTRL(clip=1) on `network()`, with the gradient of `third` negated.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "monitor-log-v1.npz"

CUT_OFF = """() => {
    const box = document.querySelector("svg").getBoundingClientRect();
    return [...document.querySelectorAll("text")].filter(text => {
        const own = text.getBoundingClientRect();
        return own.left < box.left || own.right > box.right || own.bottom > box.bottom;
    }).map(text => text.textContent);
}"""


def plots_of(page):
    blocks = [inner for block in page.blocks for inner in getattr(block, "blocks", [block])]
    return [block for block in blocks if isinstance(block, Plot)]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["olu", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_log_of_version_1(command, tmp_path):
    code, out, _ = command("analyze", VERSION_1, "--json", "--out", "page.html")
    result = json.loads(out)
    assert code == 0 and result["loss_change"] == pytest.approx(-0.03301526)
    assert result["parameters"]["third.bias"]["loss_change"] == pytest.approx(0.08237955)
    assert [(f["kind"], f["layers"]) for f in result["findings"]] == [
        ("raised the loss", ["third"])
    ]
    page = (tmp_path / "page.html").read_text()
    assert "remainder of 2.039e-05" in page and "olu.compare" in page
    assert page.count("data:image/svg") == 4 and "://" not in page
    read_log(VERSION_1).save("again.npz")
    np.testing.assert_equal(vars(read_log("again.npz")), vars(read_log(VERSION_1)))
    assert olu.analyze(read_log(VERSION_1).gradients("first.weight")).best_beta > 0


@pytest.mark.parametrize("kind", ["uniform", "torch"])
def test_numpy_and_pandas_read_what_was_saved(kind, tmp_path, command):
    monitor = watched(kind, steps=21)
    monitor.save(path := tmp_path / "new" / "run.log")
    np.testing.assert_equal(vars(read_log(path)), vars(monitor.log()))
    with np.load(path) as arrays:
        assert arrays["olu_monitor_version"] == 2
        assert (
            dict(zip(arrays["names"], arrays["ledger"].sum(0), strict=True))
            == monitor.loss_change()
        )
    last = read_log(path).frame().loc[21, "head.weight"]
    assert last["update_norm"] == monitor.scalars()["update_norm/head.weight"]
    code, out, _ = command("analyze", path)
    assert code == 0 and "21 steps" in out and "head" in out


def test_the_whole_runs_measures_weigh_each_step_alike():
    monitor = watched(steps=600, every=600)  # so that rows have been merged
    log, model = monitor.log(), network()
    assert log.measured[0, 0] == 2
    norms, optimizer = [], OPTIMIZERS["olu"](model.parameters())
    fit(model, optimizer, 600, before_step=lambda: norms.append(model.head.weight.grad.norm()))
    overall = olu.analyze(log).to_dict()["parameters"]["head.weight"]
    assert overall["gradient_norm"] == pytest.approx(np.mean(np.square(norms)) ** 0.5, rel=1e-5)
    assert overall["gradient_peak"] == pytest.approx(max(norms).item(), rel=1e-5)


def test_a_failed_save_leaves_the_old_log(tmp_path, monkeypatch):
    (path := tmp_path / "run.npz").write_bytes(b"old")

    def full(self, content):
        with self.open("wb") as stream:
            stream.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match="No space"):
        read_log(VERSION_1).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    whole, random, path = VERSION_1.read_bytes(), np.random.default_rng(0), tmp_path / "run.npz"
    original, refused = vars(read_log(VERSION_1)), 0
    for at in [*random.integers(len(whole), size=100), *range(len(whole) - 1500, len(whole), 15)]:
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match=r"run\.npz: (the log is damaged|not a log)"):
            read_log(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            np.testing.assert_equal(vars(read_log(path)), original)
        except ValueError as error:
            refused += "run.npz: " in str(error)
    assert refused > 100


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the log was unpickled",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"olu_monitor_version": 3}, "has version 3, and this olu reads 1 to 2"),
        ({"olu_monitor_version": 2}, "lacks 'lr'"),
        ({"sizes": 3}, "shape () of 'sizes'"),
        ({"ledger": None}, "lacks 'ledger'"),
        ({"ledger": np.zeros((3, 7))}, "shape (3, 7) of 'ledger'"),
        ({"steps": np.arange(12.0)}, "'steps' holds float64"),
        ({"steps": np.arange(12)[::-1]}, "'steps' has impossible values"),
        ({"names": ["same"] * 8}, "'names' has impossible values"),
        ({"ledger_source": "none"}, "'ledger_source' has impossible values"),
        ({"names": np.array([Trap()] * 8)}, "damaged"),
    ],
)
def test_a_log_that_was_tampered_with_gets_one_clear_line(changes, message, command, tmp_path):
    with np.load(VERSION_1) as arrays:
        changed = {
            name: value for name, value in {**arrays, **changes}.items() if value is not None
        }
    np.savez_compressed("bad.npz", **dict(reversed(changed.items())))
    code, out, err = command("analyze", "bad.npz", "--out", "page.html")
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert not (tmp_path / "page.html").exists()


def test_limits_and_options_that_do_not_apply(command, monkeypatch):
    assert "no options for reading" in command("analyze", VERSION_1, "--use", "sample")[2]
    assert "no learners or path" in command("analyze", VERSION_1, "--path", "3")[2]
    assert "race them with olu.compare" in command("analyze", VERSION_1, "--beta", "0.25")[2]
    monkeypatch.setattr(logs, "MAX_BYTES", 1000)
    assert "past the limit of 1,000" in command("analyze", VERSION_1)[2]


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "$\\frac{$", "_\x1b[2J\x00x", "层" * 300]
    model = nn.ParameterDict({name: torch.ones(3) for name in names})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = olu.torch.Monitor(model, optimizer)
    for _ in range(10):
        for name in names[1:]:
            model[name].grad = torch.ones(3)
        optimizer.step()
    monitor.probe(lambda: sum(param.sum() for param in model.parameters()))
    report = olu.analyze(monitor.log())
    page = (built := report.page()).html()
    assert "<script" not in page and page.count("&lt;script&gt;alert(1)") == 2 and names[3] in page
    assert "\x1b" not in str(report)
    curves = ElementTree.fromstring(plots_of(built)[1].svg)
    assert {names[0], names[1], "…" + "层" * 35} <= set(curves.itertext())


@pytest.mark.parametrize(("steps", "probes"), [(0, 0), (0, 2), (1, 0)])
def test_a_run_that_has_hardly_begun(steps, probes):
    model = nn.Linear(2, 1)
    optimizer = olu.torch.AdamW(model.parameters())
    monitor = olu.torch.Monitor(model, optimizer)
    for _ in range(steps):
        model(torch.ones(2)).backward()
        optimizer.step()
    for _ in range(probes):
        monitor.probe(lambda: model(torch.ones(2)))
    report = olu.analyze(monitor.log())
    assert ("monitor.probe(closure)" in report.page().html()) == (probes == 0)
    assert report.findings == [] and f"{steps} step" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def repeated(log, blocks):
    """The log of a model that has this one's layers in each block, under long names."""
    arrays = {}
    for field in dataclasses.fields(log):
        if get_args(field.type)[-1] == "parameters":
            arrays[field.name] = np.tile(getattr(log, field.name), blocks)
    stem = "base_model.model.encoder.layers"
    arrays["names"] = np.array([f"{stem}.{n}.{name}" for n in range(blocks) for name in log.names])
    return dataclasses.replace(log, **arrays)


@pytest.mark.parametrize("blocks", [3, 250])
def test_the_first_screen_has_the_verdict_and_the_plots_at_any_size(blocks, open_page, tmp_path):
    model = network()
    model.second.bias.data[1:] = -100
    model.third.weight.register_hook(torch.neg)
    optimizer = olu.torch.Muon(model, 0.01)
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, 41, monitor)
    built = olu.analyze(repeated(monitor.log(), blocks)).page()
    built.save(tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert "15 of its 16 units" in " ".join(page.locator(".note").all_inner_texts())
    box = page.locator("figure").first.bounding_box()
    assert box["y"] + box["height"] < 800
    assert page.evaluate("document.documentElement.scrollHeight") < 3200
    labels = set(ElementTree.fromstring(plots_of(built)[0].svg).itertext())
    assert {"Loss at the probes", "Learning rate"} <= labels
    assert any(label.endswith(f"layers.[0-{blocks - 1}].head") for label in labels)
    for plot in plots_of(built):
        page.set_content(plot.svg.decode())
        assert page.evaluate(CUT_OFF) == []


def test_folding_keeps_every_layers_share():
    names = [f"s.{a}.b.{b}.{part}" for a in range(3) for b in range(11) for part in ("0", "1", "x")]
    names += ["0", "1", "2", "².z", "9" * 5000]
    shares = np.random.default_rng(0).normal(size=len(names))
    roles = by_role(names, [1] * 99 + [7, 7, 8, 1, 1])
    assert roles.names[:5] == [*(f"s.[0-2].b.[0-10].{end}" for end in "01x"), "[0-1]", "2"]
    assert roles.total(shares)[2] == pytest.approx(shares[2:99:3].sum())
    for most in (1, 3, 8, 200):
        blocks = by_depth(names, most)
        assert len(blocks.names) <= most
        assert blocks.total(shares).sum() == pytest.approx(shares.sum())


def test_olu_train_with_a_monitor_trains_alike_and_leaves_a_page(command, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    line = ["train", "text.txt", "--steps", 10, "--optimizer", "adamw"]
    plain, monitored = (
        json.loads(command(*line, "--json", *more)[1]) for more in ([], ["--monitor"])
    )
    assert monitored[0]["curve"] == plain[0]["curve"]
    log = read_log("out/monitor-adamw.npz")
    assert log.ledger_steps.tolist() == [10] and abs(log.remainder) < -0.05 * log.true_change.sum()
    assert "blocks.1.perceptron_out" in (tmp_path / "out/monitor-adamw.html").read_text()
