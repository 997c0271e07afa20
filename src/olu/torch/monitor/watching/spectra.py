"""The singular values of the gradient and of the update, for some of a learner's matrices."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from olu.analysis.training.log import QUANTILES
from olu.torch.engine.batch import Member
from olu.torch.matrices import Matrices
from olu.torch.monitor.roster import Roster, gradient_part, part, whole, wide

_MOST = 12  # matrices
_SIDE = 256  # Some of an orthogonal matrix's rows are orthogonal too, so they show the same.


class Spectra:
    """A matrix is a parameter's first block, as its learner sees it."""

    def __init__(self, roster: Roster) -> None:
        self._roster, self._matrices = roster, dict[int, Matrices]()
        self._before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def columns(self) -> list[int]:
        return list(self._matrices)

    def choose(self, members: Sequence[Member]) -> None:
        """Evenly through the model, from the first members that have any matrix."""
        if self._matrices:
            return
        columns = self._roster.columns(member.param.param for member in members).tolist()
        found = {
            column: matrices
            for column, (local, group, *_) in zip(columns, members, strict=True)
            if column >= 0 and (matrices := group.matrices(local.param, local.label))
            if matrices.blocks and min(matrices.blocks[0].shape) > 1
        }
        places = np.linspace(0, len(found) - 1, min(len(found), _MOST)).round().astype(int)
        self._matrices = {c: found[c] for c in np.array(sorted(found), int)[places].tolist()}

    def start(self) -> None:
        """Call it before a step."""
        params = self._roster.params
        self._before = {
            column: (
                _gram(self._window(gradient_part(params[column]), column)),
                self._window(part(params[column]), column).clone(),
            )
            for column in self._matrices
            if self._roster.has_gradient(column)
        }

    def finish(self) -> Callable[[], dict[int, np.ndarray]]:
        """Call it after the step. The result gives both spectra by column, and waits for them."""
        grams, params = {}, self._roster.params
        for column, (gradient, weight) in self._before.items():
            move = self._window(part(params[column]), column) - weight
            grams[column] = torch.stack([gradient, _gram(move)])
        self._before = {}
        return lambda: {
            column: np.array([_spectrum(gram) for gram in pair.cpu().numpy()])
            for column, pair in grams.items()
        }

    def _window(self, values: torch.Tensor, column: int) -> torch.Tensor:
        """At most `_SIDE` lines of the block, along its longer side."""
        matrices = self._matrices[column]
        values = whole(values, self._roster.params[column], range(values.ndim))
        rows, columns = matrices.blocks[0].shape[:: -1 if matrices.transposed else 1]
        block = values.permute(matrices.order).reshape(-1, matrices.pitch)[:rows, :columns]
        return wide((block.T if rows > columns else block)[:_SIDE])


def _gram(matrix: torch.Tensor) -> torch.Tensor:
    unit = matrix / matrix.abs().amax()  # so that the squares stay in range
    return unit @ unit.T


def _spectrum(gram: np.ndarray) -> np.ndarray:
    """`QUANTILES` of the singular values, over the largest."""
    if not np.isfinite(gram).all():  # the matrix was zero, or the step was skipped
        return np.full(len(QUANTILES), np.nan)
    values = np.sqrt(np.linalg.eigvalsh(gram.astype(np.float64)).clip(0))
    return np.quantile(values / values[-1], QUANTILES)
