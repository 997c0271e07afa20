"""Whole runs: one optimizer to the end, or several in turns against the clock."""

import math
import platform
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from olu.errors import one_line
from olu.tuning.search.trials import Run, Values
from olu.tuning.training import Training, marks

POINTS = 10  # of a curve
UNTIMED_STEPS = 3
MOST_LAPS, ENOUGH = 6, 2.0  # a race is run again until it has timed these seconds of each run

Starts = Mapping[str, Callable[[], Training]]


def finish(
    start: Callable[[], Training],
    values: Values,
    points: tuple[int, ...],
    check: Callable[[], None],
    prune: Callable[[int, float], float | None] = lambda step, loss: None,
) -> Run:
    """Train to the end, validating after these tenths of the run. An error is a result."""
    curve: list[list[float]] = []
    try:
        training = start()
        ends = marks(training.steps, POINTS)
        for end in dict.fromkeys(ends):
            training.advance(end)
            if training.diverged:
                return Run(values, "diverged", math.inf, curve)
            if any(ends[point - 1] == end for point in points):
                if (loss := training.validate()) == math.inf:
                    return Run(values, "diverged", loss, curve)
                curve.append([end, loss])
                if end < training.steps and (estimate := prune(end, loss)) is not None:
                    return Run(values, "pruned", estimate, curve)
            check()
    except Exception as error:
        return Run(values, "raised", math.inf, curve, one_line(error))
    return Run(values, "complete", curve[-1][1], curve)


def race(starts: Starts, shortest: int, check: Callable[[], None]) -> dict[str, Any]:
    """Each run's curve of step, seconds and validation loss, timed so that noise hits all alike.

    The runs advance in turns, by equal shares of their lengths. The race is run twice, or a few
    more times if it is short, and each turn counts at its quickest. That leaves out what is
    compiled once. A run's first steps, where it allocates and traces, count at the others' pace.
    """
    turns = POINTS * min(max(shortest // 40, 1), 10)
    laps: list[np.ndarray] = []
    curves: dict[str, list] = {name: [] for name in starts}
    try:
        while len(laps) < 2 or (len(laps) < MOST_LAPS and np.sum(laps) < ENOUGH * len(starts)):
            laps.append(_lap(starts, turns, None if laps else curves, check))
    except Exception as error:
        return {"error": one_line(error)}
    clocks = np.min(laps, axis=0).cumsum(axis=1)[:, turns // POINTS - 1 :: turns // POINTS]
    for curve, clock in zip(curves.values(), clocks, strict=True):
        untimed = _untimed(steps := curve[-1][0])
        for point, seconds in zip(
            curve, clock + clock[-1] * untimed / (steps - untimed), strict=True
        ):
            point.insert(1, float(seconds))
    return {"curves": curves, "machine": machine()}


def _lap(
    starts: Starts, turns: int, curves: dict[str, list] | None, check: Callable[[], None]
) -> np.ndarray:
    """The seconds of each run's turns. Step and validation loss are added to any `curves`."""
    runs = [(row, name, start()) for row, (name, start) in enumerate(starts.items())]
    seconds = np.zeros((len(runs), turns))
    for _, _, run in runs:
        run.advance(_untimed(run.steps))
    for turn in range(turns):
        runs.reverse()
        for row, name, run in runs:
            seconds[row, turn] = run.advance(marks(run.steps, turns)[turn])
            if curves and (turn + 1) % (turns // POINTS) == 0:
                curves[name].append([run.done, run.validate()])
        check()
    return seconds


def _untimed(steps: int) -> int:
    return min(UNTIMED_STEPS, steps - 1)


def machine() -> str:
    """What the seconds depend on, in words."""
    threads = torch.get_num_threads()
    return f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}, torch {torch.__version__}"
