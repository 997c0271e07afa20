"""Play learners on a sequence of losses, in the same traced kernels as the optimizers."""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from olu.analysis.inputs import as_numbers, as_rounds, has_finite_sum, require_finite
from olu.compile.game import FAULTS, UPDATE, rounds
from olu.compile.names import GRADIENT, LR, WEIGHT, Name
from olu.compile.rules.stacks import Stacks, play_round
from olu.compile.rules.tracing import Variants, initial_state, is_built_in, variants
from olu.kernels.program import END, ROUND, STREAM, Program, split_jobs
from olu.learners import Learner
from olu.learners.ftrl import (
    AdaGrad,
    BetaFTRL,
    RatioAdam,
    ScaleFreeFTRL,
    WhileInRange,
    in_ratio_form,
)
from olu.step import fields

_CHUNK = 16_384  # rounds a launch, which bounds the table of per-round scalars
_WIDEST_KEPT = 4096
_FEW = 4  # columns that are played one by one, since a masked store costs several whole rounds
_DTYPES = {4: "float32", 8: "float64"}  # `dtype.name` is slow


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
    games = list(map(_game, learners, _rates(lr, len(learners))))
    losses = as_rounds(losses, keep_float32=True, finite=False)
    count, width = len(losses), math.prod(losses.shape[1:])
    flat = losses.reshape(count, width)

    if (
        len(games) > width < 8
        and len({game.rule for game in games}) == 1
        and games[0].rule.is_local
    ):
        require_finite(losses, "losses")
        updates = _side_by_side([game.quickest for game in games], flat)
        if games[0].quickest.may_fail and not has_finite_sum(updates):
            failed = ~np.isfinite(updates).all((1, 2))
            updates[failed] = _side_by_side(games, flat)[failed]
    else:
        updates = _aligned((len(games), count + 1, width), losses.dtype)
        for game, out in zip(games, updates, strict=True):
            if not game.rule.is_local:
                out[:] = _on_arrays(game.learner, game.traced, losses, game.lr).reshape(out.shape)
            elif not _play_columns(game.quickest, flat, out):
                require_finite(losses, "losses")
                _play_columns(game, flat, out)
    return updates.reshape(len(learners), count + 1, *losses.shape[1:])


def _rates(lr: Any, count: int) -> list[float]:
    if type(lr) is float and 0 <= lr < math.inf:  # NumPy would take a fifth of a short game
        return [lr] * count
    given = as_numbers(lr, "lr")
    if given.shape not in ((), (count,)) or (given < 0).any():
        raise ValueError(f"lr must be at least 0, and one number or one a learner, not {lr!r:.60}")
    return np.broadcast_to(given, count).tolist()


class _Game:
    """A learner at a rate, traced."""

    def __init__(self, learner: Learner, lr: float) -> None:
        self.learner, self.lr, self.traced = learner, lr, variants(learner)
        self.rule, self.may_fail = self.traced.get(learner), type(learner) is WhileInRange

    @functools.cached_property
    def numbers(self) -> Mapping[Name, float]:
        """What each of a program's arrays starts as."""
        start = fields.flatten(initial_state(self.learner))
        numbers = {Name("state", name): value for name, value in start.items()}
        numbers |= _settings(self.learner) | {LR: self.lr, WEIGHT: 0.0}
        first = self.lr * float(self.rule.first_play([numbers])[0]) + 0.0
        return numbers | {UPDATE: first if math.isfinite(first) else 0.0}  # as 0 / 0 in the paper

    @functools.cached_property
    def quickest(self) -> "_Game":
        """If it can, the game on moments, where no round waits for the root of the one before."""
        learner: Any = self.learner
        is_plain = type(learner) in (AdaGrad, BetaFTRL, RatioAdam, ScaleFreeFTRL)
        if is_plain and not learner.weights(1.0).amsgrad:
            return _Game(WhileInRange(learner), self.lr)
        return self


def _game(learner: Learner, lr: float) -> _Game:
    if not is_built_in(learner):
        return _Game(learner, lr)
    kind, floats = fields.describe(learner)
    if not (kept := _kept_games(kind, lr, *floats.values())):
        kept.append(_Game(learner, lr))
    return kept[0]


@functools.lru_cache(64)
def _kept_games(*key: Any) -> list[_Game]:
    """Making one takes longer than a short game."""
    return []


def _play_columns(game: _Game, losses: np.ndarray, updates: np.ndarray) -> bool:
    """Fill `updates`. False if a loss is not finite, or the game has left its range."""
    programs = rounds(game.rule, _DTYPES[losses.itemsize], False, game.may_fail)
    player, updates[0] = _player(programs, losses.shape[1]), game.numbers[UPDATE]
    return player.run(game.numbers, losses, updates[1:])


class _Player:
    """Plays one learner at a time, with the columns in a vector's lanes."""

    def __init__(self, body: Program, head: Program, width: int) -> None:
        # Threads share out the columns, in long runs: neighbours fight over the lines between them.
        runs = max(1, -(-width // (64 * (os.cpu_count() or 1))))
        self._jobs = split_jobs(0, 0, width, min(1024, 64 * runs))
        if width <= _FEW:
            body, self._jobs = dataclasses.replace(body, narrow=True), split_jobs(0, 0, width, 1)
        self._once, self._faults = split_jobs(0, 0, 1, 1), np.zeros(len(self._jobs))
        self._streams = {GRADIENT: np.zeros(1, np.int64), UPDATE: np.zeros(1, np.int64)}
        scalars = {name: np.empty(_CHUNK, dtype) for name, dtype in body.scalars.items()}
        columns, shared = _room(body, width), _room(head, 1)
        self._arrays = [*columns.items(), *shared.items()]
        self._head = _bind(head, shared | scalars, {}, stride=1)
        self._body = _bind(body, columns, scalars | self._streams | {FAULTS: self._faults}, width)
        # A head without a state writes the same for every round, which may be there already.
        self._is_steady = all(array.streamed for array in head.writes)
        self._numbers: Any = None
        self._ready = 0

    def run(self, numbers: Mapping[Name, float], losses: np.ndarray, updates: np.ndarray) -> bool:
        """From the start, write the update after each loss. False at a fault."""
        for name, array in self._arrays:
            array.fill(numbers[name])
        if numbers is not self._numbers:
            self._ready, self._numbers = 0, numbers
        for first in range(0, len(losses), _CHUNK):
            chunk = losses[first : first + _CHUNK]
            self._streams[GRADIENT][0] = chunk.ctypes.data
            self._streams[UPDATE][0] = updates[first:].ctypes.data
            self._once[:, END] = self._jobs[:, END] = len(chunk)
            if len(chunk) > self._ready:
                self._head(self._once, 1)
                self._ready = len(chunk) * self._is_steady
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


def _side_by_side(games: Sequence[_Game], losses: np.ndarray) -> np.ndarray:
    """The updates, with the learners in a vector's lanes, and one job for each column."""
    (program,) = rounds(games[0].rule, losses.dtype.name, True)
    (length, width), count, each = losses.shape, len(games), [game.numbers for game in games]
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
