"""Hold measures on their devices, and read them back many steps at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.torch import distributed
from olu.torch.monitor.history import MAXIMA, TERMS, History

_STEPS = 64
_VALUES = 2**21
_PEAKS = [TERMS.index(name) for name in MAXIMA]


class Piece(NamedTuple):
    """A tensor from one step. Its last axis goes to these `columns`, but for any that are -1."""

    columns: np.ndarray
    values: torch.Tensor | np.ndarray  # NumPy copies a few numbers sooner than torch


class Pending:
    """The steps that `history` has yet to be given."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.steps = 0
        self._length = int(np.clip(_VALUES // (len(TERMS) * len(history.sizes)), 1, _STEPS))
        self._terms: list[Sequence[Piece] | None] = []
        self._samples: list[Sequence[Piece]] = []
        self._deferred: list[Callable[[], None]] = []

    def defer(self, read: Callable[[], None]) -> None:
        """Make this call when the devices are next waited for."""
        self._deferred.append(read)

    def add(self, terms: Sequence[Piece] | None, sample: Sequence[Piece]) -> None:
        """A step: its `TERMS`, if they were measured, and its sampled gradients.

        With terms, the sample is as the gradients were, and is yet to be unscaled.
        """
        self.steps += 1
        self._terms.append(terms)
        self._samples.append(sample)
        if len(self._terms) >= self._length:
            self.settled()

    def settled(self) -> History:
        """The history, with every step so far. This waits for the devices."""
        history, count = self._history, len(self._terms)
        while self._deferred:
            self._deferred.pop(0)()
        if not count:
            return history
        shape = len(TERMS), len(history.sizes)
        terms = _gathered([t or () for t in self._terms], shape, np.float64)
        sample = _gathered(self._samples, (len(history.owners),), np.float32)
        measured = np.array([t is not None for t in self._terms])
        self._terms, self._samples = [], []

        unscale = np.where(measured[:, None], terms[:, 0], 1.0)
        if len(scaled := np.flatnonzero((unscale != 1).any(0)[history.owners])):
            with np.errstate(all="ignore"):
                factors = unscale[:, history.owners[scaled]]
                sample[:, scaled] = np.where(factors > 0, sample[:, scaled] * factors, 0)
        steps, taken = np.arange(self.steps - count, self.steps) + 1, unscale.any(1)
        # A skipped step is no round.
        history.add_sample(steps[taken], sample if taken.all() else sample[taken])
        if measured.any():
            history.add_steps(
                steps[measured].tolist(), terms if measured.all() else terms[measured]
            )
        return history


def over_shards(terms: torch.Tensor, peers: tuple[Any, ...]) -> torch.Tensor:
    """`TERMS` of whole parameters, from each rank's."""
    if not peers:
        return terms
    total, peaks = (
        distributed.reduce_over(terms, peers),
        distributed.reduce_over(terms, peers, "max"),
    )
    for row in _PEAKS:
        total[row] = peaks[row]
    return total


def _gathered(steps: Sequence[Sequence[Piece]], shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A row a step. Steps in a row that have the same columns come over in one transfer."""
    # The spare column is for -1.
    rows: np.ndarray = np.zeros((len(steps), *shape[:-1], shape[-1] + 1), dtype)
    first = 0
    for _, alike in itertools.groupby(steps, lambda step: [id(piece.columns) for piece in step]):
        run = list(alike)
        for pieces in zip(*run, strict=True):
            values: Any = [piece.values for piece in pieces]
            if isinstance(values[0], torch.Tensor):
                values = torch.stack(values).cpu().numpy()
            rows[first : first + len(run), ..., _as_slice(pieces[0].columns)] = values
        first += len(run)
    return rows[..., :-1]


def _as_slice(columns: np.ndarray) -> slice | np.ndarray:
    """A slice where the columns are in a row, since NumPy fills that much sooner."""
    if len(columns) and columns[0] >= 0 and (columns[1:] - columns[:-1] == 1).all():
        return slice(columns[0], columns[-1] + 1)
    return columns
