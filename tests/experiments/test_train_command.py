import json
import os
import subprocess
import sys

import pytest
from matplotlib.image import imread

import olu
from olu.experiments import optimizers
from olu.report.curves import plot_curves


@pytest.fixture
def command(tmp_path, shell):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    return lambda line: shell("train", line)


def test_json_is_all_that_is_printed_and_adamw_is_torchs(command):
    code, out, err = command("text.txt --steps 8 --optimizer torch-adamw --optimizer adamw --json")
    assert (code, err) == (0, "")
    theirs, ours = json.loads(out)
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-3)


def test_the_race_gives_each_optimizer_its_own_length(command, monkeypatch):
    lengths = {"torch-adamw": 10, "muon": 5, "matrix-ftrl": 5}
    monkeypatch.setattr(optimizers, "RACE", lengths)
    rows = json.loads(command("text.txt --json")[1])
    assert {row["optimizer"]: row["steps"] for row in rows} == lengths
    assert len({row["curve"][0][1] for row in rows}) == 1
    assert all(row["loss"] < 0.8 * row["curve"][0][1] and row["seconds"] > 0 for row in rows)


def test_the_table_the_bar_and_the_plot(command, tmp_path):
    code, out, err = command("text.txt --steps 2 --optimizer Torch_AdamW --lr 0.125 --out a/b")
    assert code == 0 and "2/2" in err
    assert out.splitlines()[-3].split()[:2] == ["torch-adamw", "0.125"]
    assert imread(tmp_path / "a/b/loss.png").std() > 0


@pytest.mark.parametrize(
    ("line", "pairs"),
    [
        ("--optimizer sgd --optimizer lion --lr 0.5 --lr 0", [("sgd", 0.5), ("lion", 0)]),
        ("--optimizer sgd --lr 0.5 --lr 0", [("sgd", 0.5), ("sgd", 0)]),
        ("--optimizer sgd --lr 0.5 --optimizer SGD --lr 0", [("sgd", 0.5), ("sgd", 0)]),
    ],
)
def test_rates_pair_with_optimizers(command, line, pairs):
    moved, still = rows = json.loads(command(f"text.txt --steps 2 --json {line}")[1])
    assert [(row["optimizer"], row["lr"]) for row in rows] == pairs
    assert moved["loss"] != still["loss"] == still["curve"][0][1]


def test_a_users_learner_trains_and_each_run_has_its_own_log(command, tmp_path):
    (tmp_path / "rules.py").write_text("import olu\nclass Mine(olu.Signum): pass\nnumber = 3")
    line = "text.txt --steps 2 --optimizer rules.py:Mine --optimizer signum --lr 0.001 --json"
    mine, signum = json.loads(command(line)[1])
    assert mine["optimizer"] == "rules.py:Mine" and mine["curve"] == signum["curve"]
    command("text.txt --steps 2 --optimizer rules.py:Mine --lr 0.1 --lr 0.2 --monitor --json")
    assert len(list(tmp_path.glob("out/monitor-rules.py-Mine-lr=0.[12].*"))) == 4
    assert "not an olu.Learner" in command("--optimizer rules.py:number")[2]


def test_compact_state_is_half_the_size(command):
    line = "text.txt --steps 1 --optimizer torch-adamw --optimizer adamw --state compact --json"
    theirs, ours = json.loads(command(line)[1])
    assert ours["state_bytes"] / theirs["state_bytes"] == pytest.approx(0.5, abs=0.03)


def test_a_run_that_diverges_gives_valid_json(command):
    code, out, _ = command("text.txt --steps 3 --optimizer torch-adamw --lr 1e30 --json")
    assert code == 0 and "NaN" not in out and json.loads(out)[0]["loss"] is None


def test_a_run_that_diverges_does_not_flatten_the_plot():
    curves = {"good": [(0, 4.0), (1, 2.0)], "bad": [(0, 4.0), (1, 1e9), (2, float("nan"))]}
    low, high = plot_curves(curves).axes[0].get_ylim()
    assert low < 2 < high < 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.txt", "cannot read missing.txt"),
        (".", "cannot read ."),
        ("--optimizer adamz", "choose from torch-adamw"),
        ("--lr nan", "learning rate"),
        ("--lr -1", "learning rate"),
        ("--device abacus", "not a device"),
        ("--device cuda:99", "no device cuda:99"),
        ("--out text.txt", "cannot make the folder text.txt"),
        ("--lr 0.1 --lr 0.2", "2 values of --lr do not pair with 0 of --optimizer"),
        ("--optimizer sgd --optimizer lion --lr 1 --lr 2 --lr 3", "do not pair"),
        ("--steps 1 --steps 2", "--steps takes one value"),
        ("--seed 1 --seed=2", "--seed takes one value"),
        ("--state full --state compact", "--state takes one value"),
        ("--optimizer torch-adamw --state compact", "torch-adamw is not one"),
        ("--optimizer rules.py:Mine", "cannot read rules.py"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, tmp_path, line, message):
    code, out, err = command(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_every_learner_has_a_name():
    named = {type(choice.learner).__name__ for choice in optimizers.LEARNERS.values()}
    exported = {name: getattr(olu.learners, name) for name in olu.learners.__all__}
    classes = {name for name, value in exported.items() if isinstance(value, type)}
    assert named == {name for name in classes if issubclass(exported[name], olu.Learner)} - {
        "Learner",
        "MatrixLearner",
    }


def test_three_processes_under_torchrun_equal_one(command):
    line = "text.txt --steps 4 --optimizer adamw --lr 0.001 --json"
    alone = json.loads(command(line)[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "olu", "train", *line.split()],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[0]["loss"] == pytest.approx(alone[0]["loss"], abs=1e-4)
