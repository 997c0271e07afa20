"""Play learners on a sequence of losses, in the same traced kernels as the optimizers."""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from olu.analysis.inputs import as_numbers, as_rounds, require_finite
from olu.compile.game import FAULTS, UPDATE, rounds
from olu.compile.names import GRADIENT, LR, Name
from olu.compile.rule import initial_state, trace
from olu.kernels.program import END, ROUND, STREAM, Program, split_jobs
from olu.learners import Learner
from olu.learners.ftrl import in_ratio_form
from olu.step import fields

_CHUNK = 16_384  # rounds a launch, which bounds the table of per-round scalars
_WIDEST_KEPT = 4096


def play(learner: Learner, losses: Any, lr: float = 1.0) -> np.ndarray:
    """The updates `Delta_t = lr * play(state after t losses)`, for t = 0..T.

    `losses` is anything array-like of shape (T, ...), and each coordinate plays its own game. The
    result has shape (T + 1, ...). Float32 losses are played in float32, all others in float64.

    >>> import olu
    >>> olu.play(olu.SGD(), [[1.0, -2.0], [3.0, 0.5]], lr=0.1).round(6).tolist()
    [[0.0, 0.0], [-0.1, 0.2], [-0.3, -0.05]]
    """
    return sweep([learner], losses, lr)[0]


def sweep(learners: Sequence[Learner], losses: Any, lr: Any = 1.0) -> np.ndarray:
    """`play` for several learners at once: shape (len(learners), T + 1, ...).

    `lr` is one number, or one for each learner. On narrow losses, learners that differ only in
    their floats run side by side in one vector, so many cost about as much as one.

    >>> import olu
    >>> olu.sweep([olu.OGD(beta=0.5), olu.OGD(beta=1.0)], [1.0, 1.0]).tolist()
    [[0.0, -0.5, -0.75], [0.0, -1.0, -2.0]]
    """
    learners = list(map(in_ratio_form, learners))
    rules = list(map(trace, learners))
    rates = as_numbers(lr, "lr")
    if rates.shape not in ((), (len(learners),)) or (rates < 0).any():
        raise ValueError(f"lr must be at least 0, and one number or one a learner, not {lr!r:.60}")
    rates = np.broadcast_to(rates, len(learners))
    losses = as_rounds(losses, keep_float32=True, finite=False)
    count, width = len(losses), math.prod(losses.shape[1:])
    flat = losses.reshape(count, width)

    if len(set(rules)) == 1 and len(learners) > width and width < 8:
        require_finite(losses, "losses")
        (program,) = rounds(rules[0], losses.dtype.name, True)
        updates = _side_by_side(program, learners, flat, rates)
    else:
        updates = _aligned((len(learners), count + 1, width), losses.dtype)
        for learner, rule, rate, out in zip(learners, rules, rates, updates, strict=True):
            body, head = rounds(rule, losses.dtype.name, False)
            if width > _WIDEST_KEPT:
                player = _Player(body, head, width)
            else:
                player = _kept_player(body, head, width, threading.get_ident())
            if not player.play(learner, flat, float(rate), out):
                require_finite(losses, "losses")
    return updates.reshape(len(learners), count + 1, *losses.shape[1:])


class _Player:
    """Plays one learner at a time, with the columns in a vector's lanes."""

    def __init__(self, body: Program, head: Program, width: int) -> None:
        # Threads share out the columns, in long runs: neighbours fight over the lines between them.
        runs = max(1, -(-width // (64 * (os.cpu_count() or 1))))
        self._jobs = split_jobs(0, 0, width, min(1024, 64 * runs))
        self._once, self._faults = split_jobs(0, 0, 1, 1), np.zeros(len(self._jobs))
        self._streams = {GRADIENT: np.zeros(1, np.int64), UPDATE: np.zeros(1, np.int64)}
        scalars = {name: np.empty(_CHUNK, dtype) for name, dtype in body.scalars.items()}
        wide, shared = _room(body, width), _room(head, 1)
        self._arrays = [*wide.items(), *shared.items()]
        self._head = _bind(head, shared | scalars, {}, stride=1)
        self._body = _bind(body, wide, scalars | self._streams | {FAULTS: self._faults}, width)

    def play(self, learner: Learner, losses: np.ndarray, lr: float, updates: np.ndarray) -> bool:
        """Fill `updates`. False if a loss is not finite."""
        numbers = _numbers(learner, lr)
        updates[0] = numbers[UPDATE]
        for name, array in self._arrays:
            array.fill(numbers[name])
        for first in range(0, len(losses), _CHUNK):
            chunk = losses[first : first + _CHUNK]
            self._streams[GRADIENT][0] = chunk.ctypes.data
            self._streams[UPDATE][0] = updates[first + 1 :].ctypes.data
            self._once[:, END] = self._jobs[:, END] = len(chunk)
            self._head(self._once, 1)
            self._body(self._jobs, chunk.size)
            if self._faults.any():
                return False
        return True


@functools.lru_cache(16)
def _kept_player(body: Program, head: Program, width: int, thread: int) -> _Player:
    """Setting a player up takes longer than a short game. Threads must not share one."""
    return _Player(body, head, width)


def _side_by_side(
    program: Program, learners: Sequence[Learner], losses: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """The updates, with the learners in a vector's lanes, and one job for each column."""
    (length, width), count = losses.shape, len(learners)
    each = list(map(_numbers, learners, rates))
    updates = np.empty((width, length + 1, count), losses.dtype)
    updates[:, 0] = [numbers[UPDATE] for numbers in each]
    arrays = _room(program, (width, count))
    for name, array in arrays.items():
        array[:] = [numbers[name] for numbers in each]

    column = np.arange(width)
    jobs = split_jobs(0, column * count, count, count)
    jobs[:, STREAM] = (column * (length + 1) + 1) * count
    jobs[:, ROUND], jobs[:, END] = column * length, (column + 1) * length
    arrays[UPDATE] = updates
    by_column = np.ascontiguousarray(losses.T)
    _bind(program, arrays, {GRADIENT: by_column}, stride=count)(jobs, updates.size)
    return updates.transpose(2, 1, 0)


def _numbers(learner: Learner, lr: float) -> dict[Name, float]:
    """What each of a program's arrays starts as."""
    state = initial_state(learner)
    numbers = {Name("state", name): value for name, value in fields.flatten(state).items()}
    numbers |= {Name("setting", k): value for k, value in fields.describe(learner)[1].items()}
    try:
        first = lr * float(learner.play(state)) + 0.0
    except ZeroDivisionError:  # a zero denominator gives 0, as in the paper
        first = 0.0
    return numbers | {LR: lr, UPDATE: first}


def _room(program: Program, shape: Any) -> dict[Name, np.ndarray]:
    return {a.name: np.empty(shape, a.dtype) for a in program.arrays if not a.streamed}


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts a cache line, so that threads write to lines of their own."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def _bind(
    program: Program, arrays: dict[Name, np.ndarray], tables: dict[Name, np.ndarray], stride: int
) -> Callable[[np.ndarray, int], None]:
    from olu.kernels.cpu.launch import Launch  # Numba takes a while to import

    addresses = {name: np.array([array.ctypes.data]) for name, array in arrays.items()}
    return Launch(program, addresses | tables, stride, keep=arrays)
