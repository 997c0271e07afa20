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


def race(
    starts: Mapping[str, Callable[[], Training]], shortest: int, check: Callable[[], None]
) -> dict[str, Any]:
    """Each run's curve of step, seconds and validation loss, timed so that noise hits all alike.

    The runs advance in turns, by equal shares of their lengths. The race is run twice, and each
    turn counts at the quicker of its two times, which leaves out what is compiled once. A run's
    first steps, where it allocates and traces, count at the pace of the rest.
    """
    turns = POINTS * min(max(shortest // 50, 1), 10)
    seconds = {name: np.full(turns, math.inf) for name in starts}
    curves: dict[str, list] = {}
    try:
        for lap in range(2):
            runs = {name: start() for name, start in starts.items()}
            untimed = {name: min(UNTIMED_STEPS, run.steps - 1) for name, run in runs.items()}
            losses: dict[str, list[float]] = {name: [] for name in runs}
            for name, run in runs.items():
                run.advance(untimed[name])
            for turn in range(turns):
                for name, run in list(runs.items())[:: 1 if (turn + lap) % 2 else -1]:
                    taken = run.advance(marks(run.steps, turns)[turn])
                    seconds[name][turn] = min(seconds[name][turn], taken)
                    if lap == 0 and (turn + 1) % (turns // POINTS) == 0:
                        losses[name].append(run.validate())
                check()
            lengths = {name: run.steps for name, run in runs.items()}
            curves = curves or losses
            del runs, run
    except Exception as error:
        return {"error": one_line(error)}
    timed = {}
    for name, steps in lengths.items():
        pace = seconds[name].sum() / (steps - untimed[name])
        clock = pace * untimed[name] + seconds[name].cumsum().reshape(POINTS, -1)[:, -1]
        ends = np.maximum(marks(steps, POINTS), untimed[name])
        timed[name] = np.column_stack([ends, clock, curves[name]]).tolist()
    return {"curves": timed, "machine": _machine()}


def _machine() -> str:
    threads = torch.get_num_threads()
    return f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}, torch {torch.__version__}"
