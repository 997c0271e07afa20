"""`olu compare`, and its page."""

import json

import pytest

TASK = """
import torch
from tuning_support import make_model, training_loss, validation_loss
import olu

print("loading")
NAME = '<script>alert(1)</script> [bold] $x'
optimizers = {"AdamW": torch.optim.AdamW, NAME: torch.optim.SGD, "Muon": torch.optim.Muon,
              "fixed": olu.tuning.Contender(torch.optim.Adam, tune=False)}
steps, trials, seeds = 20, 5, 2
"""
RULES = """
from dataclasses import dataclass
import olu

@dataclass(frozen=True)
class Mine(olu.Signum):
    beta: float = 0.5
"""


@pytest.fixture
def command(tmp_path, shell):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "rules.py").write_text(RULES)
    return lambda line: shell("compare", line)


def test_a_task_file_gives_a_table_json_and_a_page(command, tmp_path, open_page):
    code, out, err = command("task.py")
    name = "<script>alert(1)</script> [bold] $x"
    assert code == 0 and out.count(name) >= 2 and "Muon: trial 1 of 5 raised ValueError" in err
    rows = json.loads((tmp_path / "out/compare/task-20/result.json").read_text())["rows"]
    assert list(rows) == ["AdamW", name, "Muon", "fixed"] and rows["Muon"]["loss"] is None
    page = open_page(tmp_path / "out/compare/task-20/index.html")
    assert page.locator("img").count() == 3 and page.locator("script").count() == 0
    assert f"{rows['AdamW']['loss']:#.4g}" in page.inner_text("table") and name in page.inner_text(
        "table"
    )


def test_options_replace_the_files_and_json_is_all_that_is_printed(command):
    code, out, _ = command("task.py --optimizer rules.py:Mine --trials 2 --steps 5 --json --out a")
    result = json.loads(out)
    assert code == 0 and (result["steps"], list(result["rows"])) == (5, ["AdamW", "Mine"])
    assert [trial["values"]["beta"] for trial in result["rows"]["Mine"]["trials"]] == [0.5, 0.5]
    code, _, err = command("task.py --out a")
    assert code == 2 and "another task" in err


def test_the_built_in_task_runs(command):
    code, out, _ = command("--steps 2 --trials 1 --seeds 1 --longest 1 --json")
    rows = json.loads(out)["rows"]
    assert code == 0 and list(rows) == ["AdamW", "Muon", "MatrixFTRL"]
    assert all(3 < row["loss"] < 6 for row in rows.values())


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("", "missing.py", "cannot read missing.py"),
        ("steps = (", "bad.py", "bad.py: SyntaxError"),
        ("\nimport nowhere", "bad.py", "bad.py, line 2: ModuleNotFoundError"),
        ("steps = 3", "bad.py", "must define the function make_model"),
        ("from tuning_support import *", "bad.py", "defines no steps"),
        (TASK + "def make_model():\n    {}[1]", "bad.py", "bad.py, line 12: KeyError"),
        (TASK + "optimizers = {'a': 3}", "bad.py", "not a int"),
        ("", "task.py --optimizer rules.py", "as my_rules.py:Mine"),
        ("", "task.py --optimizer rules.py:Yours", "rules.py defines no Yours"),
        ("", "task.py --out rules.py", "cannot make the folder"),
        ("", "task.py --steps 2 --steps 3", "--steps takes one value"),
        ("", "task.py --storage nonsense", "cannot open the storage"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, source, line, message):
    (tmp_path / "bad.py").write_text(source)
    code, _, err = command(line)
    assert (code, err.count("\n")) == (2, 1) and message in err
    assert not (tmp_path / "out").exists()
