"""`olu.compare`: tuned optimizers side by side, as a table, JSON and a page."""

import io
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import rich.table
from rich.console import Console
from rich.text import Text

from olu import tuning
from olu.files import write_atomically
from olu.report.page import Badge, Note, Page, Section, Table, show
from olu.report.progress import progress_line
from olu.tuning import plan

PAGE, JSON = "index.html", "result.json"
_TITLE = "Optimizers, tuned alike"
_TONES: dict[str, Any] = {"better": "good", "worse": "bad", "failed": "bad"}


def compare(
    make_model: Callable[[], Any],
    training_loss: Callable[[Any, int], Any],
    validation_loss: Callable[[Any], float],
    optimizers: Mapping[str, Any],
    *,
    steps: int,
    trials: int = 24,
    seeds: int = 3,
    longest: float = 3.0,
    folder: str | os.PathLike | None = None,
    storage: Any = None,
    progress: bool = True,
) -> "Report":
    """Tune each optimizer alike, and find how soon it reaches the first one's loss.

    Args:
        make_model: returns a fresh module. The global random generators are seeded before it.
        training_loss: `(model, step)` to a scalar tensor. `step` goes up to `longest * steps`.
        validation_loss: `(model)` to a float. It runs in eval mode, without gradients.
        optimizers: by name, a learner, an optimizer class, a function `(model, lr=..., ...)` that
            returns one optimizer or several, or an `olu.tuning.Contender`.
        steps: of a run, which warms up for a tenth of them and then decays linearly to zero.
        trials: of each optimizer's search over its rate, betas and weight decay.
        seeds: fresh ones, on which the best settings are measured.
        longest: the limit on a run that tries to reach the first one's loss, in units of `steps`.
        folder: keeps every finished run, so that another call resumes or helps. It also gets
            result.json and index.html. Without it, nothing is written.
        storage: an Optuna storage or its URL, to keep the runs there in place of the folder.
        progress: show it on standard error, and print the table at the end.

    >>> import olu, torch
    >>> x = torch.linspace(-1, 1, 16)[:, None]
    >>> def loss(model, step=0):
    ...     return (model(x) - 3 * x).square().mean()
    >>> rivals = {"SGD": torch.optim.SGD, "slow": olu.tuning.Contender(olu.SGD(), tune=False)}
    >>> result = olu.compare(
    ...     lambda: torch.nn.Linear(1, 1), loss, loss, rivals, steps=20, trials=6, progress=False
    ... )
    >>> result.rows["slow"].verdict, result.rows["slow"].steps
    ('worse', None)
    """
    if folder is not None:
        _require_ours(Path(folder))
    task = tuning.Task(make_model, training_loss, validation_loss)
    counts = {"steps": steps, "trials": trials, "seeds": seeds}
    with progress_line(hidden=not progress) as tell:
        found = plan.compare(
            task, optimizers, **counts, longest=longest, folder=folder, storage=storage, tell=tell
        )
    report = Report(**vars(found))
    if progress:
        print(report)
    if folder is not None:
        for name in (JSON, PAGE):
            report.save(Path(folder) / name)
    return report


def _require_ours(folder: Path) -> None:
    for name, mark in ((PAGE, _TITLE), (JSON, '"yardstick"')):
        if (path := folder / name).is_file() and mark.encode() not in path.read_bytes():
            raise ValueError(
                f"{path} is no comparison's, and would be replaced: use another folder"
            )


class Report(tuning.Comparison):
    """A comparison that prints as a table, displays in a notebook, and saves as JSON or a page."""

    def lead(self) -> str:
        return (
            f"Validation loss after {_count(self.steps, 'step')}, on "
            f"{_count(self.seeds, 'fresh seed')}, after {_count(self.trials, 'trial')} of tuning. "
            f"Steps and seconds are to reach the loss of {self.yardstick}."
        )

    def table(self) -> Table:
        rows = [
            [
                name,
                _loss(row),
                Badge(row.verdict, _TONES.get(row.verdict, "plain")),
                self._steps(row),
                _ratio(self.speedup(name)),
                "" if row.seconds is None else show(float(f"{row.seconds:.3g}")),
                _ratio(self.speedup(name, unit="seconds")),
            ]
            for name, row in self.rows.items()
        ]
        caption = (
            "The loss is a mean ± the standard deviation over seeds, and a tie is a difference "
            "within their noise. Steps ± their standard error are the length of a run, with its "
            f"own schedule, that ends at the yardstick's loss. Sooner is the yardstick's figure "
            f"over this row's. Timed on {self.machine}."
        )
        header = ["Optimizer", "Loss", "Verdict", "Steps", "Sooner", "Seconds", "Sooner"]
        return Table(header, rows, caption)

    def notes(self) -> list[tuple[str, str]]:
        """What a reader must know about a row, by its name."""
        notes = []
        for name, row in self.rows.items():
            if row.edges:
                notes.append((name, f"At the edge of the range: {', '.join(row.edges)}."))
            notes += [(name, note) for note in row.notes]
        if (needed := self.rows[self.yardstick].steps or self.steps) < 0.95 * self.steps:
            level = f"It does as well in {_count(needed, 'step')}, so the task has levelled off."
            notes.append((self.yardstick, level))
        return notes

    def page(self) -> Page:
        from olu.report import comparison_plots  # Matplotlib is slow to load.

        searches = Table(
            ["Optimizer", "Settings", "Trials", "ms a step"],
            [
                [name, _settings(row), _states(row), row.step_seconds and 1e3 * row.step_seconds]
                for name, row in self.rows.items()
            ],
        )
        return Page(
            _TITLE,
            self.lead(),
            [
                self.table(),
                *(Note(f"{name}:", note) for name, note in self.notes()),
                Section("To the yardstick's loss", comparison_plots.to_the_loss(self), "race"),
                Section("At equal steps", comparison_plots.at_equal_steps(self), "curves"),
                Section("The search", [searches, *comparison_plots.by_rate(self)], "search"),
            ],
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write JSON to a path that ends in .json, and a self-contained HTML page to any other."""
        if Path(path).suffix.lower() == ".json":
            write_atomically(path, json.dumps(self.to_dict(), indent=1, allow_nan=False))
        else:
            self.page().save(path)

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        table = self.table()
        grid = rich.table.Table(*table.header, box=None, pad_edge=False)
        for column in grid.columns[3:]:
            column.justify = "right"
        for row in table.rows:
            grid.add_row(*(Text(getattr(cell, "text", cell)) for cell in row))
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(grid)
        lines = [self.lead(), "", *(line.rstrip() for line in text.getvalue().splitlines()), ""]
        lines += [f"{name}: {_settings(row)}" for name, row in self.rows.items()]
        if notes := self.notes():
            lines += ["", *(f"{name}: {note}" for name, note in notes)]
        return "\n".join(lines)

    def _steps(self, row: tuning.Row) -> str:
        if row.steps is None:
            return "" if row.verdict == "failed" else f"over {self.longest:,}"
        return f"{row.steps:,}" + (f" ± {row.steps_error:,.0f}" if row.steps_error >= 0.5 else "")


def _loss(row: tuning.Row) -> str:
    if not math.isfinite(row.loss):
        return ""
    return f"{row.loss:#.4g}" + ("" if math.isnan(row.spread) else f" ± {row.spread:.2g}")


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _settings(row: tuning.Row) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in row.settings.items())
    if not row.trials:
        return f"{text} (not tuned)".lstrip()
    if row.steps and row.steps_settings.get("lr") != row.settings.get("lr"):
        return f"{text}; lr={row.steps_settings['lr']} for {_count(row.steps, 'step')}"
    return text


def _states(row: tuning.Row) -> str:
    counts = Counter(trial.state for trial in row.trials)
    return ", ".join(f"{count} {state}" for state, count in counts.most_common())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
