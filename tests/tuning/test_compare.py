"""`olu.compare` as a user calls it."""

import json
import math
import random
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from tuning_support import REGRESSION, SLOPE, Point, downhill

import olu
from olu.tuning import Contender, Range, Task
from olu.tuning.result import verdict

RIVALS = {"AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD}


def compare(task=REGRESSION, optimizers=RIVALS, **options):
    options = {"steps": 20, "trials": 7, "seeds": 2, "progress": False} | options
    return olu.compare(*vars(task).values(), optimizers, **options)


def sgd(lr):
    return Contender(torch.optim.SGD, tune=False, lr=lr)


def untimed(result):
    timed = ("seconds", "step_seconds", "timed_curve")
    rows = result.to_dict()["rows"]
    return {name: {k: v for k, v in row.items() if k not in timed} for name, row in rows.items()}


class Counted:
    """The regression, which counts its steps and can raise at one."""

    def __init__(self, stop_at=None, error=KeyboardInterrupt):
        self.steps, self.stop_at, self.error = 0, stop_at, error
        self.task = replace(REGRESSION, training_loss=self.training_loss)

    def training_loss(self, model, step):
        self.steps += 1
        if self.steps == self.stop_at:
            raise self.error
        return REGRESSION.training_loss(model, step)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, counted = tmp_path_factory.mktemp("whole"), Counted()
    return compare(counted.task, folder=folder), folder, counted.steps


def test_steps_are_those_of_a_run_with_its_own_schedule():
    """The schedule's factors over n steps sum to (n + 1) / 2."""
    rates = {"one": 1.0, "fast": 2.5, "same": 1.0, "slow": 0.55, "hopeless": 0.2}
    result = compare(SLOPE, {name: sgd(lr) for name, lr in rates.items()}, steps=100)
    needed = [101 / lr - 1 for lr in rates.values()]
    rows = result.rows.values()
    assert [row.steps for row in rows][:4] == pytest.approx(needed[:4], rel=0.015)
    assert [row.verdict for row in rows] == ["yardstick", "better", "tie", "worse", "worse"]
    assert result.rows["fast"].timed_curve[-1][0] == result.rows["fast"].steps
    assert result.speedup("fast", over="slow") == pytest.approx(needed[3] / needed[1], rel=0.03)
    assert result.speedup("hopeless") is result.rows["hopeless"].seconds is None
    assert "over 300" in str(result) and result.rows["one"].trials == []


def test_the_rate_is_mended_for_a_shorter_run():
    def loss(model, step=0):  # the best rate is one over the sum of the schedule's factors
        return 1 + (model.weight - 1).abs().sum()

    rivals = {
        "slow": sgd(0.015),
        "tuned": Contender(torch.optim.SGD, tune=False, lr=Range(1e-4, 0.5)),
    }
    task = Task(Point, downhill, loss)
    row = compare(task, rivals, steps=60, trials=10, seeds=1).rows["tuned"]
    assert row.steps_settings["lr"] == pytest.approx(1.5 * row.settings["lr"], rel=0.01)
    assert row.steps < 20


def test_a_task_that_has_levelled_off_gives_nobody_a_false_lead():
    task = Task(Point, downhill, lambda model: downhill(model).clamp(min=-5))
    result = compare(task, {"first": sgd(1.0), "twin": sgd(1.0)}, steps=100)
    assert result.speedup("twin") == 1 and result.rows["first"].steps < 15
    assert "levelled off" in str(result)


def test_all_get_the_same_trials_and_are_measured_on_fresh_seeds(whole):
    for name, row in whole[0].rows.items():
        assert len(row.trials) == 7
        fixed = {name: Contender(RIVALS[name], **row.settings)}
        assert compare(optimizers=fixed).rows[name].losses == row.losses
        assert min(trial.loss for trial in row.trials) not in row.losses
        assert (row.loss, row.spread) == pytest.approx(
            (np.mean(row.losses), np.std(row.losses, ddof=1))
        )
        assert row.loss < 0.2 * row.trials[0].loss


def test_a_verdict_is_welchs_test():
    samples = np.random.default_rng(0).lognormal([[0], [2]], 1, (200, 2, 3))
    differ = [stats.ttest_ind(*np.log(pair), equal_var=False).pvalue < 0.05 for pair in samples]
    assert [verdict(*pair.tolist()) == "better" for pair in samples] == differ
    assert 20 < sum(differ) < 180 and verdict([1.0], [2.0]) == "unknown"


def test_the_callers_random_state_is_kept_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    def states():
        numpy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2], random.getstate()

    monkeypatch.chdir(tmp_path)
    before = states()
    result = compare(optimizers={"Lion": olu.Lion()}, progress=True)
    assert states() == before and list(tmp_path.iterdir()) == []
    out, err = capsys.readouterr()
    assert out == f"{result}\n" and "Lion" in err


def test_trials_that_raise_or_diverge_are_recorded():
    def fragile(model, lr=0.1):
        if lr > 0.05:
            raise RuntimeError("too\nhigh")
        return torch.optim.SGD(model.parameters(), lr)

    rivals = {"fragile": fragile, "Muon": torch.optim.Muon, "wild": sgd(1e9)}
    result = compare(optimizers=rivals)
    fragile, muon, wild = result.rows.values()
    assert fragile.trials[0].error == "RuntimeError: too high" and fragile.settings["lr"] <= 0.05
    assert (muon.verdict, muon.loss, muon.steps, wild.verdict) == (
        "failed",
        math.inf,
        None,
        "failed",
    )
    assert "7 of 7 trials raised" in str(result) and "diverged on 2 of 2" in str(result)
    assert json.dumps(result.to_dict(), allow_nan=False) and "Muon" in result._repr_html_()
    with pytest.raises(ValueError, match=r"yardstick, Muon, has no loss to reach: it raised .*2D"):
        compare(optimizers={"Muon": torch.optim.Muon})


def test_a_best_trial_that_diverges_on_a_fresh_seed_gives_way():
    def validation_loss(model):
        return downhill(model) if model.weight < model.limit else math.nan

    def make_model():
        model = Point()
        model.limit = 10 if torch.initial_seed() == 0 else 9
        return model

    tuned = Contender(torch.optim.SGD, tune=False, lr=Range(0.5, 100))
    row = compare(Task(make_model, downhill, validation_loss), {"SGD": tuned}).rows["SGD"]
    assert min(trial.loss for trial in row.trials) < -9 < row.loss and "lower rate" in row.notes[0]


@pytest.mark.parametrize("stop_at", [150, 330, 520])
def test_an_interrupted_search_resumes_to_the_same_result(whole, tmp_path, stop_at):
    with pytest.raises(KeyboardInterrupt):
        compare(Counted(stop_at).task, folder=tmp_path)
    with (tmp_path / "runs.jsonl").open("a") as log:
        log.write('{"op_code":4,"wor')  # as a full disk leaves it
    rest = Counted()
    assert untimed(compare(rest.task, folder=tmp_path)) == untimed(whole[0])
    assert rest.steps < whole[2] - stop_at + 30 + 60  # the checks, and the run that was cut


def test_a_finished_folder_trains_nothing_and_more_trials_add_to_it(whole, tmp_path):
    (tmp_path / "runs.jsonl").write_bytes((whole[1] / "runs.jsonl").read_bytes())
    again = Counted()
    assert compare(again.task, folder=tmp_path).to_dict() == whole[0].to_dict()
    assert again.steps == 2 * 3 + 2 * 2 * 6  # the checks of the task and of two optimizers
    assert json.loads((tmp_path / "result.json").read_text()) == whole[0].to_dict()
    longer = compare(folder=tmp_path, trials=8).rows["SGD"].trials
    assert longer[:7] == whole[0].rows["SGD"].trials and len(longer) == 8


def test_seconds_are_measured_again_on_another_machine(whole, tmp_path, monkeypatch):
    (tmp_path / "runs.jsonl").write_bytes((whole[1] / "runs.jsonl").read_bytes())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    moved = compare(folder=tmp_path)
    assert untimed(moved) == untimed(whole[0]) and "99 threads" in moved.machine


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({}, {"steps": 21}, "20 steps, not 21"),
        ({"make_model": lambda: torch.nn.Linear(8, 1, bias=False)}, {}, "parameters differ"),
        ({"validation_loss": lambda m: 1.01 * REGRESSION.validation_loss(m)}, {}, "losses"),
        (
            {"training_loss": lambda m, s: REGRESSION.training_loss(m, s) / (1 + (s > 15))},
            {},
            "losses",
        ),
    ],
)
def test_another_tasks_folder_is_refused_and_left_alone(whole, change, options, reason):
    before = {path: path.read_bytes() for path in whole[1].iterdir()}
    with pytest.raises(ValueError, match=f"holds runs of another task: .*{reason}"):
        compare(replace(REGRESSION, **change), folder=whole[1], **options)
    assert {path: path.read_bytes() for path in whole[1].iterdir()} == before


def test_a_task_with_unseeded_batches_still_resumes(tmp_path):
    rng = np.random.default_rng()
    task = Task(Point, lambda model, step: downhill(model) * rng.uniform(1, 2), downhill)
    first, second = (compare(task, {"SGD": sgd(1.0)}, folder=tmp_path) for _ in range(2))
    assert first.to_dict() == second.to_dict()


def test_an_optimizer_that_has_changed_is_run_again(tmp_path):
    scale = [1.0]

    class Scaled(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] *= scale[0]
            super().step()

    def loss(optimizer):
        rivals = {"mine": Contender(optimizer, tune=False, lr=1.0)}
        return compare(SLOPE, rivals, folder=tmp_path).rows["mine"].loss

    first, scale[0] = loss(Scaled), 2.0
    assert loss(Scaled) == pytest.approx(2 * first)

    def rule(late):  # its first steps are alike, and only its code tells
        namespace = {"dataclass": dataclass, "olu": olu}
        exec(
            "@dataclass(frozen=True)\nclass Mine(olu.OGD):\n    def play(self, state):\n"
            f"        return olu.ops.minimum(super().play(state), {late})",
            namespace,
        )
        return namespace["Mine"]

    assert loss(rule(100.0)) < loss(rule(8.0))


def test_a_run_that_raised_after_the_search_is_tried_again(tmp_path):
    def result(batches):
        task = Task(Point, lambda model, step: downhill(model) * batches[step], downhill)
        return compare(task, {"one": sgd(1.0), "half": sgd(0.5)}, folder=tmp_path).rows["half"]

    short = result([1.0] * 20)
    assert short.steps is None and "raised IndexError" in short.notes[0]
    assert result([1.0] * 60).steps == pytest.approx(41, abs=1)


WORKER = """
import json, os, pathlib, sys, time, olu, torch, tuning_support as t
folder, storage, fate = sys.argv[1:]
steps = 0
def training_loss(model, step):
    global steps
    steps += 1
    if steps == 1:  # start together
        pathlib.Path(f"ready-{os.getpid()}").touch()
        while len(list(pathlib.Path().glob("ready-*"))) < 2:
            time.sleep(0.01)
    if steps == 120 and fate == "dies":
        os._exit(9)
    time.sleep(0.001)
    return t.training_loss(model, step)
rivals = {"AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD}
result = olu.compare(t.make_model, training_loss, t.validation_loss, rivals, steps=20, trials=7,
                     seeds=2, folder=folder, storage=storage or None, progress=False)
print(json.dumps([steps, result.to_dict()]))
"""


@pytest.mark.parametrize(("storage", "fate"), [("", "lives"), ("sqlite:///runs.db", "dies")])
def test_two_processes_share_a_search_and_outlast_each_other(tmp_path, monkeypatch, storage, fate):
    paths = [str(Path(__file__).parents[1]), str(Path(olu.__file__).parents[1])]
    monkeypatch.setenv("PYTHONPATH", ":".join(paths))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, "out", storage, end],
            stdout=subprocess.PIPE,
            cwd=tmp_path,
        )
        for end in ("lives", fate)
    ]
    outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 9 if fate == "dies" else 0]
    _, result = json.loads(outputs[0])
    assert [len(row["trials"]) for row in result["rows"].values()] == [7, 7]
    assert (tmp_path / "out/runs.jsonl").exists() == (not storage)
    if fate == "lives":
        assert json.loads(outputs[1])[1] == result
        entries = [
            json.loads(line).get("user_attrs") for line in (tmp_path / "out/runs.jsonl").open()
        ]
        ran = {
            e["worker"] for e in entries if e and e["event"] == "result" and " trial " in e["key"]
        }
        assert len(ran) == 2


SHARED = Point()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"make_model": lambda: SHARED}, {}, "a fresh module each time"),
        ({"make_model": lambda: None}, {}, "must return a torch.nn.Module"),
        ({"make_model": torch.nn.ReLU}, {}, "no parameter to train"),
        ({"training_loss": lambda m, s: downhill(m).item()}, {}, "scalar tensor"),
        ({"training_loss": lambda m, s: downhill(SHARED)}, {}, "the model that it is given"),
        ({"validation_loss": lambda m: None}, {}, "must return a float"),
        ({"validation_loss": lambda m: math.nan}, {}, "must be finite"),
        ({}, {"optimizers": {}}, "empty"),
        ({}, {"optimizers": [torch.optim.SGD]}, "map names to optimizers"),
        ({}, {"steps": 0}, "steps must be a whole number"),
        ({}, {"trials": 2.5}, "trials must be a whole number"),
        ({}, {"longest": 0.5}, "at least 1"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, change, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(replace(SLOPE, **change), folder=tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["index.html", "result.json", "runs.jsonl"])
def test_someone_elses_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=name):
        compare(folder=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_import_olu_and_its_commands_load_neither_torch_nor_optuna():
    code = "import sys, olu, olu.cli; assert not {'torch', 'optuna'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
