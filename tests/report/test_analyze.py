import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import olu
from olu.analysis import comparison
from olu.cli import app

GRADIENTS = olu.streams.switching(1500, 6, period=150, noise=2.0).losses


def run(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def test_every_figure_agrees_with_the_library(monkeypatch):
    monkeypatch.setattr(comparison, "_BLOCK_VALUES", 6000)  # Two blocks, and batches of betas.
    monkeypatch.setattr(comparison, "_SWEEP_VALUES", 24_000)
    result = olu.analyze(torch.tensor(GRADIENTS), {"mine": olu.Signum(0.5)}, path=20.0)
    plays = {beta: olu.play(olu.BetaFTRL(beta, clip=1.0), GRADIENTS) for beta in comparison.BETAS}
    worst = {beta: olu.regret.worst_case(GRADIENTS, plays[beta], 1.0, 20.0) for beta in plays}
    beta = min(worst, key=lambda beta: worst[beta].regret)
    assert result.best_beta == beta
    assert result.best_ftrl.regret == pytest.approx(worst[beta].regret)
    assert result.m_beta == pytest.approx(olu.bounds.m_beta(GRADIENTS, beta))
    bound = olu.bounds.clipped_dynamic_regret(GRADIENTS, worst[beta].comparators, beta)
    assert result.bounds["(B.19)"].terms == pytest.approx(bound.terms)
    totals = [result.best_ftrl.regret, *map(float, result.bounds.values())]
    assert totals == sorted(totals)

    scores = {score.name: score for score in result.scores}
    mine = olu.regret.static(GRADIENTS, olu.play(olu.Signum(0.5), GRADIENTS), 0)
    assert scores["mine"].loss == pytest.approx(mine)
    sgd = np.clip(-GRADIENTS[:-1] / np.sqrt(np.mean(GRADIENTS**2)), -1, 1)
    assert scores["SGD"].loss == pytest.approx((GRADIENTS[1:] * sgd).sum())
    assert result.best.regret == min(score.regret for score in result.scores)


def test_what_momentum_and_discounting_bought():
    on_lower_bound = olu.analyze(olu.streams.lower_bound(4000), path=2.0).to_dict()
    assert on_lower_bound["momentum"]["regret_saved"] > 3900
    assert on_lower_bound["discounting"]["regret_saved"] > 3800
    steady = olu.analyze(olu.streams.switching(4000, 20, period=np.inf, noise=5.0), betas=[0.9])
    assert steady.best_beta == 1 and steady.to_dict()["discounting"]["regret_saved"] < 0
    assert "Cost" in str(steady) and "Theorem 3.2" not in steady.bounds


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_best_beta_ignores_scale(scale):
    scaled, plain = olu.analyze(GRADIENTS * scale), olu.analyze(GRADIENTS)
    assert scaled.best_ftrl.regret / scale == pytest.approx(plain.best_ftrl.regret)
    json.dumps(scaled.to_dict(), allow_nan=False)


def test_json_is_the_same_for_every_format(tmp_path):
    np.save(tmp_path / "a.npy", GRADIENTS)
    np.savez(tmp_path / "b.npz", GRADIENTS)
    pd.DataFrame(GRADIENTS).to_csv(tmp_path / "c.csv", sep=";", decimal=",", index_label="step")
    results = [run(path, "--json") for path in sorted(tmp_path.iterdir())]
    assert len({result.stdout for result in results}) == 1
    assert json.loads(results[0].stdout) == olu.analyze(tmp_path / "a.npy").to_dict()
    assert "'step'" in results[2].stderr


def test_the_table_and_the_page(tmp_path, open_page):
    np.save(tmp_path / "g.npy", GRADIENTS)
    printed = run(
        tmp_path / "g.npy", "--beta", 0.5, "--beta", 0.9, "--out", tmp_path / "out"
    ).stdout
    assert "Best beta     0.9," in printed
    page = open_page(tmp_path / "out" / "index.html")
    assert "BetaFTRL(beta=0.9)" in page.inner_text(".marked") + page.inner_text("table")
    assert page.locator("img").count() == 2


def test_the_result_displays_in_a_notebook():
    shown = olu.analyze(GRADIENTS, {"<b>$x^$": olu.Signum(0.93)})._repr_html_()
    assert "&lt;b&gt;$x^$" in shown and "<b>" not in shown and "<body" not in shown


def test_out_never_overwrites_the_gradients(tmp_path):
    np.save(tmp_path / "g.npy", GRADIENTS)
    with pytest.raises(ValueError, match="not a page"):
        run(tmp_path / "g.npy", "--out", tmp_path / "g.npy")
    assert (np.load(tmp_path / "g.npy") == GRADIENTS).all()


def test_a_bad_folder_is_refused_before_the_file_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot make the folder .*deep: Not a directory"):
        run(tmp_path / "absent.npy", "--out", tmp_path / "file" / "very" / "deep")


@dataclass(frozen=True)
class Broken(olu.SGD):
    def play(self, state):
        return olu.ops.sqrt(state.last)


@pytest.mark.parametrize(
    ("gradients", "options", "message"),
    [
        (GRADIENTS, {"betas": [1.5]}, "beta must be"),
        (GRADIENTS, {"betas": [1.0]}, "one beta below 1"),
        (GRADIENTS, {"path": -1}, "path must be"),
        (GRADIENTS, {"learners": {"Adam": olu.Adam()}}, "another name"),
        (GRADIENTS, {"learners": [Broken()]}, r"Broken\(\) played NaN in round"),
        (GRADIENTS, {"learners": [olu.LAMB()]}, "LAMB sees a whole tensor"),
        (np.ones((9, 3, 3)), {"learners": [olu.Muon()]}, "Muon sees a whole tensor or matrix"),
        (GRADIENTS[:1], {}, "two rounds"),
        (0 * GRADIENTS, {}, "every gradient is zero"),
        (GRADIENTS * 1e300, {}, "Rescale"),
        (np.broadcast_to(1.0, (10**6, 10**6)), {}, "past the limit"),
    ],
)
def test_bad_input_is_refused(gradients, options, message):
    with pytest.raises(ValueError, match=message):
        olu.analyze(gradients, **options)


def test_a_bad_file_ends_in_one_line_and_writes_nothing(tmp_path):
    (tmp_path / "g.csv").write_text("a,b\n0.5,1\n2,nan\n")
    command = [sys.executable, "-m", "olu", "analyze", "g.csv", "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "olu: g.csv: line 3, column 2 ('b') is nan: every value must be finite\n"
    assert not (tmp_path / "out").exists()


def test_a_data_frame_is_judged_as_a_file_is():
    values = olu.streams.switching(50, 2).losses.astype(np.float32)
    frame, days = pd.DataFrame(values), pd.date_range("2024-01-01", periods=50, tz="CET")
    stepped = frame.assign(global_step=range(50))
    for given in (
        stepped.assign(loss=1.5, note="fine", done=False),
        stepped[::-1],
        stepped.set_index("global_step")[::-1],
        frame.set_index(days)[::-1],
        frame.assign(when=days).sample(frac=1, random_state=0),
        pd.DataFrame(values[::-1])[::-1],  # its row numbers fall, and say nothing
    ):
        assert olu.analyze(given).to_dict() == olu.analyze(values).to_dict()
    series = pd.Series(values[:, 0], days)[::-1]
    assert olu.analyze(series).to_dict() == olu.analyze(values[:, 0]).to_dict()
    with pytest.raises(ValueError, match=r"row 3, column 3 \('c'\): the value is missing\. Mend"):
        olu.analyze(frame.assign(c=frame[0].mask(frame.index == 3)))


def test_the_order_of_the_rows_can_be_given(tmp_path):
    np.save(tmp_path / "g.npy", GRADIENTS[::-1])
    printed = run(tmp_path / "g.npy", "--newest-first", "--json").stdout
    assert json.loads(printed) == olu.analyze(GRADIENTS).to_dict()
