"""`olu compare`."""

import contextlib
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from olu.experiments import optimizers, user_files

_FUNCTIONS = ("make_model", "training_loss", "validation_loss")
_COUNTS = ("steps", "trials", "seeds", "longest")


def compare(
    file: Annotated[
        Path | None,
        typer.Argument(
            help=f"A Python file that defines {', '.join(_FUNCTIONS)}, optimizers and steps. "
            "By default, a small language model."
        ),
    ] = None,
    optimizer: Annotated[
        list[str] | None,
        typer.Option(
            help="Compare this with the task's yardstick, in place of its other optimizers: "
            "my_rules.py:Mine, or a name from olu train. Repeat it."
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps of a run.", show_default="the task's")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Trials for each optimizer.", show_default="24")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Fresh seeds to measure on.", show_default="3")
    ] = None,
    longest: Annotated[
        float | None,
        typer.Option(min=1, help="The longest run, as a multiple of the steps.", show_default="3"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The folder for the runs, result.json and index.html. Use it again to resume.",
            show_default="out/compare/TASK-STEPS",
        ),
    ] = None,
    storage: Annotated[
        str | None, typer.Option(help="The URL of an Optuna storage, to keep the runs there.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Tune optimizers alike, and find how soon each reaches the first one's loss."""
    # With --json, the table and whatever the task prints go to standard error.
    talk = contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)
    with talk:
        task = _task(file)
        rivals = _rivals(task, optimizer or [])
    given = dict(zip(_COUNTS, (steps, trials, seeds, longest), strict=True))
    counts = {name: getattr(task, name) for name in _COUNTS if hasattr(task, name)}
    counts |= {name: value for name, value in given.items() if value is not None}
    if "steps" not in counts:
        raise ValueError(f"{file} defines no steps: add them there, or give --steps")
    out = out or Path("out", "compare", f"{file.stem if file else 'language'}-{counts['steps']}")

    from olu.report import comparison

    try:
        with talk:
            functions = task.make_model, task.training_loss, task.validation_loss
            result = comparison.compare(*functions, rivals, **counts, folder=out, storage=storage)
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes.", err=True)
        raise
    except Exception as error:
        if file and (fault := user_files.fault(error, file)):
            raise ValueError(fault) from None
        if isinstance(error, TypeError):
            raise ValueError(str(error)) from None
        raise
    if as_json:
        typer.echo(json.dumps(result.to_dict(), allow_nan=False))
    typer.echo(f"Wrote {out / comparison.PAGE} and {out / comparison.JSON}", err=True)


def _task(file: Path | None) -> ModuleType:
    if file is None:
        from olu.experiments import compare_task

        return compare_task
    task = user_files.load(file)
    if missing := [name for name in _FUNCTIONS if not callable(getattr(task, name, None))]:
        raise ValueError(f"{file} must define the function {missing[0]}")
    return task


def _rivals(task: ModuleType, names: list[str]) -> Any:
    """The task's optimizers, or its yardstick and the named ones."""
    import torch

    own = getattr(task, "optimizers", {"AdamW": torch.optim.AdamW})
    if not names or not isinstance(own, dict):
        return own
    rivals = dict(list(own.items())[:1])
    for text in dict.fromkeys(names):
        name, rival = optimizers.to_compare(text)
        rivals[name if name not in rivals else f"{name} ({text})"] = rival
    return rivals
