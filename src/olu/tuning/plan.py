"""A whole comparison: tune each optimizer, measure it, find its length of run, and time it."""

import functools
import math
import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from olu.tuning import runs
from olu.tuning.contenders.contender import Contender
from olu.tuning.entry import Entry, Measured, Reached
from olu.tuning.result import Comparison, Row, spread, verdict
from olu.tuning.search.trials import Run, ranked
from olu.tuning.storage import identity
from olu.tuning.storage.jobs import Job, complete, results, together
from olu.tuning.storage.log import Log, quiet_optuna
from olu.tuning.training import Task

Tell = Callable[[str, str], None]


class _Found(NamedTuple):
    trials: list[Run]
    measured: Measured
    reached: Reached


def tune(task: Task, optimizer: Any, *, steps: int, trials: int = 24) -> dict[str, Any]:
    """The best settings of one optimizer, by the search of `olu.compare` alone. Nothing is stored.

    >>> import torch
    >>> def loss(model, step=0):
    ...     return (model.weight - 3).square().sum()
    >>> from olu.tuning import Range
    >>> sgd = Contender(torch.optim.SGD, tune=False, lr=Range(1e-6, 100))
    >>> task = Task(lambda: torch.nn.Linear(1, 1), loss, loss)
    >>> round(tune(task, sgd, steps=1, trials=12)["lr"], 1)
    0.5
    """
    _require_counts(steps=steps, trials=trials)
    contender, untrained = _contender(optimizer), identity.examine(task, steps)["untrained"]
    with quiet_optuna():
        entry = Entry("", contender, task, Log(), "", steps, untrained)
        done = complete(entry.log, lambda: entry.trials(trials), lambda label, error: None)
    if done and not ranked(done):
        raise ValueError(f"no trial finished: {_cause(done)}")
    return contender.settings(ranked(done)[0].values if done else {})


def compare(
    task: Task,
    optimizers: Mapping[str, Any],
    *,
    steps: int,
    trials: int,
    seeds: int,
    longest: float,
    folder: str | os.PathLike | None,
    storage: Any,
    tell: Tell,
) -> Comparison:
    """The figures of `olu.compare`, with no table or page. `tell` hears of each run and error."""
    _require_counts(steps=steps, trials=trials, seeds=seeds)
    if not 1 <= longest < math.inf:
        raise ValueError(f"longest is a multiple of steps, and must be at least 1, not {longest}")
    if not isinstance(optimizers, Mapping) or not all(isinstance(n, str) for n in optimizers):
        raise TypeError("optimizers must map names to optimizers, as {'AdamW': torch.optim.AdamW}")
    if not optimizers:
        raise ValueError("optimizers is empty: its first entry is the yardstick")
    contenders = {name: _contender(optimizer) for name, optimizer in optimizers.items()}
    steps, described = int(steps), identity.examine(task, int(steps))
    with quiet_optuna():
        log = Log(None if folder is None else Path(folder), storage)
        place = f"the folder {folder}" if storage is None else "the storage"
        untrained = identity.require_same_task(log, described, place)["untrained"]
        entries = []
        for name, contender in contenders.items():
            tell(f"{name}: first steps", "")
            key = identity.key_of(log, task, name, contender, steps)
            entries.append(Entry(name, contender, task, log, key, steps, untrained))
        plan = functools.partial(_plan, entries, int(trials), int(seeds), round(longest * steps))
        return complete(log, plan, tell)


def _plan(entries: list[Entry], trials: int, seeds: int, limit: int) -> Comparison:
    first, fresh = entries[0], range(1, seeds + 1)

    def measure(entry: Entry) -> tuple[list[Run], Measured]:
        return (done := entry.trials(trials)), entry.measure(done, fresh)

    def find(entry: Entry) -> _Found:
        (done, measured), (tried, yardstick) = measure(entry), measure(first)
        if not math.isfinite(yardstick.loss):
            cause = _cause(yardstick.runs if ranked(tried) or not tried else tried)
            raise ValueError(f"the yardstick, {first.name}, has no loss to reach: {cause}")
        return _Found(done, measured, entry.reach(measured, yardstick, fresh, limit))

    found = together(functools.partial(find, entry) for entry in entries)
    timed = _race(list(zip(entries, found, strict=True)))
    rows = {
        entry.name: _row(entry, one, found[0].measured, timed)
        for entry, one in zip(entries, found, strict=True)
    }
    return Comparison(rows, first.steps, limit, trials, seeds, timed.get("machine", ""))


def _race(found: list[tuple[Entry, _Found]]) -> dict[str, Any]:
    """Time all in one process. One that never reaches the loss runs `steps`, for its pace."""
    field = [
        (entry, one.reached.values, one.reached.steps or entry.steps)
        for entry, one in found
        if math.isfinite(one.measured.loss)
    ]
    starts = {e.name: functools.partial(e.start, values, 1, steps) for e, values, steps in field}
    shortest = min(steps for _, _, steps in field)
    runners = sorted((e.key, sorted(values.items()), steps) for e, values, steps in field)
    key = f"race {identity.of_clock(runs.machine())} {runners}"
    job = Job(key, "Timing all, in turns", lambda _, check: runs.race(starts, shortest, check))
    return results(found[0][0].log, [job])[0]


def _row(entry: Entry, found: _Found, yardstick: Measured, timed: dict[str, Any]) -> Row:
    trials, measured, reached = found
    finished = math.isfinite(measured.loss)
    timed_curve = timed.get("curves", {}).get(entry.name, [])
    steps, seconds, _ = timed_curve[-1] if timed_curve else (None, None, None)
    curve = np.mean([run.curve for run in measured.runs], axis=0).tolist() if finished else []
    return Row(
        loss=measured.loss,
        spread=spread(measured.losses),
        losses=measured.losses,
        verdict="yardstick"
        if measured is yardstick
        else verdict(measured.losses, yardstick.losses),
        settings=entry.contender.settings(measured.values),
        edges=entry.search.edges(measured.values, trials) if ranked(trials) else [],
        steps=reached.steps,
        steps_error=reached.error,
        steps_settings=entry.contender.settings(reached.values),
        seconds=seconds if reached.steps else None,
        step_seconds=seconds / steps if seconds else None,
        curve=curve,
        timed_curve=timed_curve,
        trials=trials,
        notes=_notes(entry, found, timed.get("error", "")),
    )


def _notes(entry: Entry, found: _Found, timing_error: str) -> list[str]:
    trials, measured, _ = found
    raised = [trial for trial in trials if trial.error]
    notes = [f"A run of {steps:,} steps raised {error}" for error, steps in entry.errors.items()]
    if raised:
        notes.append(f"{len(raised)} of {len(trials)} trials raised, as with {raised[0].error}")
    elif trials and not ranked(trials):
        notes.append("Every trial diverged.")
    if measured.fell_back:
        notes.append(
            "Its best trial's settings failed on a fresh seed, so these have a lower rate."
        )
    diverged = sum(run.state == "diverged" for run in measured.runs)
    if diverged and (ranked(trials) or not trials):
        notes.append(f"It diverged on {diverged} of {len(measured.runs)} fresh seeds.")
    if list(entry.contender.ranges) == ["lr"]:
        notes.append("Only its rate was tuned.")
    if entry.untrained <= measured.loss < math.inf:
        notes.append("It ended no better than an untrained model.")
    if timing_error:
        notes.append(f"It has no seconds, since the timed runs raised {timing_error}")
    return notes


def _cause(failed: list[Run]) -> str:
    return next((f"it raised {run.error}" for run in failed if run.error), "it diverged")


def _contender(optimizer: Any) -> Contender:
    return optimizer if isinstance(optimizer, Contender) else Contender(optimizer)


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or operator.index(count) < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
