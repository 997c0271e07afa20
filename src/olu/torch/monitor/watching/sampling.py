"""Pick the sampled coordinates out of any gradients, with a torch call for each."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from olu.torch import _compat, distributed
from olu.torch.monitor.roster import Roster, gradient_part, part


class Sampler:
    """For parameters on one device. Those without a gradient give zeros."""

    def __init__(self, roster: Roster, columns: Sequence[int], device: torch.device) -> None:
        self._nothing = torch.zeros(0, device=device)
        self._places = [
            (
                param,
                torch.from_numpy(at).to(device),
                _indices(at, part(param).shape, device),
                distributed.is_sharded(param) or param.is_complex(),
            )
            for param, at in ((roster.params[c], roster.positions[c]) for c in columns if c >= 0)
            if len(at)
        ]

    def __call__(self) -> torch.Tensor:
        picked = [self._nothing]
        for param, at, indices, wrapped in self._places:
            if (gradient := param.grad) is None:
                picked.append(self._nothing.new_zeros(len(at)))
            else:
                gradient = gradient_part(param) if wrapped else gradient
                is_sparse = gradient.is_sparse
                picked.append(_of_sparse(gradient, at) if is_sparse else gradient[indices])
        return torch.cat(picked).detach().float()


def _indices(positions: np.ndarray, shape: torch.Size, device: torch.device) -> tuple:
    """Along each axis, since Apple's MPS has no `take`. None gives a number an axis."""
    axes = np.unravel_index(positions, shape) if shape else ()
    return tuple(torch.tensor(index, device=device) for index in axes) or (None,)


def _of_sparse(gradient: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    width = math.prod(gradient.shape[gradient.sparse_dim() :])
    indices, values = (read(gradient) for read in _compat.sparse_parts)
    listed = positions.new_zeros(len(values))
    for size, index in zip(gradient.shape, indices, strict=False):
        listed = listed * size + index
    rows, columns = positions // width, positions % width
    hits = (rows[torch.searchsorted(rows, listed).clamp_(max=len(rows) - 1)] == listed).nonzero()
    values = values.reshape(-1, width)[hits, columns]
    return values.where(listed[hits] == rows, 0).sum(0)
