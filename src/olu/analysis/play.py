"""Play learners on a sequence of losses, in the same traced kernels as the optimizers."""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from olu.analysis.inputs import as_numbers, as_rounds, require_finite
from olu.compile.game import FAULTS, UPDATE, rounds
from olu.compile.names import GRADIENT, LR, WEIGHT, Name
from olu.compile.rules.rule import Rule
from olu.compile.rules.stacks import Stacks, play_round
from olu.compile.rules.tracing import Variants, initial_state, variants
from olu.kernels.program import END, ROUND, STREAM, Program, split_jobs
from olu.learners import Learner
from olu.learners.ftrl import in_ratio_form
from olu.step import fields

_CHUNK = 16_384  # rounds a launch, which bounds the table of per-round scalars
_WIDEST_KEPT = 4096
_LANES = 64  # four of the widest registers
_PART = 528  # rounds of each stretch that stay in the cache. At a power of two they would collide.
_GUESSES = 2


def play(learner: Learner, losses: Any, lr: float = 1.0) -> np.ndarray:
    """The updates `Delta_t = lr * play(state after t losses)`, for t = 0..T.

    `losses` is anything array-like of shape (T, ...), and each coordinate plays its own game. A
    reduction is over a whole round, and a `MatrixLearner` plays each matrix on the last two axes.
    The weight is the sum of the updates so far.

    The result has shape (T + 1, ...). Float32 losses are played in float32, all others in float64.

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
    traced = list(map(variants, learners))
    rules = list(map(Variants.get, traced, learners))
    given = as_numbers(lr, "lr")
    rates = given.tolist() if given.ndim else [float(given)] * len(learners)
    if given.shape not in ((), (len(learners),)) or min(rates, default=0) < 0:
        raise ValueError(f"lr must be at least 0, and one number or one a learner, not {lr!r:.60}")
    losses = as_rounds(losses, keep_float32=True, finite=False)
    count, width = len(losses), math.prod(losses.shape[1:])
    flat = losses.reshape(count, width)

    if len(set(rules)) == 1 and rules[0].is_local and len(learners) > width and width < 8:
        require_finite(losses, "losses")
        (program,) = rounds(rules[0], losses.dtype.name, True)
        updates = _side_by_side(program, list(map(_numbers, learners, traced, rates)), flat)
    else:
        updates = _aligned((len(learners), count + 1, width), losses.dtype)
        for learner, rule, own, rate, out in zip(
            learners, rules, traced, rates, updates, strict=True
        ):
            if not rule.is_local:
                out[:] = _on_arrays(learner, own, losses, rate).reshape(out.shape)
            elif not _play_columns(rule, _numbers(learner, own, rate), flat, out):
                require_finite(losses, "losses")
    return updates.reshape(len(learners), count + 1, *losses.shape[1:])


def _play_columns(
    rule: Rule, numbers: Mapping[Name, float], losses: np.ndarray, updates: np.ndarray
) -> bool:
    """Fill `updates`. False if a loss is not finite."""
    (length, width), programs = losses.shape, rounds(rule, losses.dtype.name, False)
    player, updates[0], done = _player(programs, width), numbers[UPDATE], 0
    player.start(numbers)
    stretches = _LANES // max(width, 1)
    if stretches >= 8 and length >= stretches * _PART:
        done = 1 + (length - 1) % stretches  # what is left divides evenly
        if not player.run(losses[:done], updates[1:]):
            return False
        wide = _player(programs, stretches * width)
        wide.start(numbers)
        if _play_stretches(player, wide, stretches, losses[done:], updates[done + 1 :]):
            return True
    return player.run(losses[done:], updates[done + 1 :])


def _play_stretches(
    player: "_Player", wide: "_Player", count: int, losses: np.ndarray, updates: np.ndarray
) -> bool:
    """Go on from `player` with stretches of time side by side, as no round then waits for the last.

    Each stretch starts from a guess at where the one before ends. A rule that forgets reaches that
    state to the last bit from any other. True if every guess was right, and so every update is.
    """
    width = losses.shape[1]
    for name, array in wide.shared.items():
        array[:] = player.shared[name]
    # What all columns share must be the same in all stretches, which a count of rounds is not.
    shared = _bits(wide.shared.values())
    wide.run(*np.zeros((2, 1, count * width), losses.dtype))
    if _bits(wide.shared.values()) != shared:
        return False

    losses, updates = (x.reshape(count, -1, width) for x in (losses, updates))
    lanes, played = _aligned((2, _PART, count, width), losses.dtype)
    length, near = losses.shape[1], np.empty((count, _PART, width), losses.dtype)

    def run(start: int) -> bool:
        for first in range(start, length, _PART):
            size = min(_PART, length - first)
            near[:, :size] = losses[:, first : first + size]  # thrice as quick as one transposition
            lanes[:size] = near[:, :size].swapaxes(0, 1)
            if not wide.run(lanes[:size], played):
                return False
            updates[:, first : first + size] = played[:size].swapaxes(0, 1)
        return True

    run(length - max(_PART, length // 8))
    for _ in range(_GUESSES):
        guesses = _bits(array[:-width] for array in wide.columns.values())
        for name, array in wide.columns.items():
            array[:] = np.concatenate([player.columns[name], array[:-width]])
        if not run(0):
            return False
        if _bits(array[:-width] for array in wide.columns.values()) == guesses:
            return True
    return False


def _bits(arrays: Iterable[np.ndarray]) -> list[bytes]:
    return [array.tobytes() for array in arrays]


class _Player:
    """Plays one learner at a time, with the columns in a vector's lanes."""

    def __init__(self, body: Program, head: Program, width: int) -> None:
        # Threads share out the columns, in long runs: neighbours fight over the lines between them.
        runs = max(1, -(-width // (64 * (os.cpu_count() or 1))))
        self._jobs = split_jobs(0, 0, width, min(1024, 64 * runs))
        self._once, self._faults = split_jobs(0, 0, 1, 1), np.zeros(len(self._jobs))
        self._streams = {GRADIENT: np.zeros(1, np.int64), UPDATE: np.zeros(1, np.int64)}
        scalars = {name: np.empty(_CHUNK, dtype) for name, dtype in body.scalars.items()}
        self.columns, self.shared = _room(body, width), _room(head, 1)
        self._head = _bind(head, self.shared | scalars, {}, stride=1)
        tables = scalars | self._streams | {FAULTS: self._faults}
        self._body = _bind(body, self.columns, tables, width)

    def start(self, numbers: Mapping[Name, float]) -> None:
        for name, array in (*self.columns.items(), *self.shared.items()):
            array.fill(numbers[name])

    def run(self, losses: np.ndarray, updates: np.ndarray) -> bool:
        """Write the update after each loss. False if a loss is not finite."""
        for first in range(0, len(losses), _CHUNK):
            chunk = losses[first : first + _CHUNK]
            self._streams[GRADIENT][0] = chunk.ctypes.data
            self._streams[UPDATE][0] = updates[first:].ctypes.data
            self._once[:, END] = self._jobs[:, END] = len(chunk)
            self._head(self._once, 1)
            self._body(self._jobs, chunk.size)
            if np.count_nonzero(self._faults):
                return False
        return True


def _player(programs: tuple[Program, ...], width: int) -> _Player:
    body, head = programs
    if width > _WIDEST_KEPT:
        return _Player(body, head, width)
    return _kept_player(body, head, width, threading.get_ident())


@functools.lru_cache(16)
def _kept_player(body: Program, head: Program, width: int, thread: int) -> _Player:
    """Setting a player up takes longer than a short game. Threads must not share one."""
    return _Player(body, head, width)


def _side_by_side(
    program: Program, each: Sequence[Mapping[Name, float]], losses: np.ndarray
) -> np.ndarray:
    """The updates, with the learners in a vector's lanes, and one job for each column."""
    (length, width), count = losses.shape, len(each)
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


def _on_arrays(learner: Learner, traced: Variants, losses: np.ndarray, lr: float) -> np.ndarray:
    """For a rule that sees more than a coordinate: round by round, in NumPy."""
    if traced.get(learner).is_matrix and losses.ndim < 3:
        raise ValueError(
            f"{type(learner).__name__} plays matrices, so losses must have shape (rounds, rows, "
            f"columns), not {losses.shape}"
        )
    require_finite(losses, "losses")
    updates = np.zeros((len(losses) + 1, *losses.shape[1:]), losses.dtype)
    if not updates.size:
        return updates
    stacks = Stacks(learner, traced, fields.flatten(initial_state(learner)), losses.shape[1:])
    numbers = _settings(learner) | {LR: lr}
    state, weight = stacks.initial(), np.zeros(losses.shape[1:])
    first = zip(stacks.rules, stacks.inputs(state, weight, weight, numbers), strict=True)
    played = [rule.first_play([inputs])[0] for rule, inputs in first]
    updates[0] = np.nan_to_num(lr * stacks.joined(played, np), posinf=0, neginf=0) + 0.0
    for at, loss in enumerate(losses, 1):
        inputs = stacks.inputs(state, loss.astype(np.float64), weight, numbers)
        after, played = zip(*play_round(stacks.rules, inputs), strict=True)
        state = stacks.filled(after)
        updates[at] = update = lr * stacks.joined(played, np) + 0.0
        weight = weight + update
    return updates


def _settings(learner: Learner) -> dict[Name, float]:
    return {Name("setting", name): value for name, value in fields.describe(learner)[1].items()}


def _numbers(learner: Learner, traced: Variants, lr: float) -> Mapping[Name, float]:
    """What each of a program's arrays starts as."""
    settings = _settings(learner) | {LR: lr, WEIGHT: 0.0}
    if not (kept := _kept_numbers(traced, *settings.values())):
        start = fields.flatten(initial_state(learner))
        numbers = {Name("state", name): value for name, value in start.items()} | settings
        first = lr * float(traced.get(learner).first_play([numbers])[0]) + 0.0
        kept |= numbers | {UPDATE: first if math.isfinite(first) else 0.0}  # as 0 / 0 in the paper
    return kept


@functools.lru_cache(64)
def _kept_numbers(traced: Variants, *settings: float) -> dict[Name, float]:
    """They take as long as a short game. A user's learner is traced anew, so finds none here."""
    return {}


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
