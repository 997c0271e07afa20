"""Pick the sampled coordinates out of any gradients, with a torch call for each."""

import math
from collections.abc import Sequence

import torch

from olu.torch import _compat, distributed
from olu.torch.monitor.roster import Roster, gradient_part


class Sampler:
    """For parameters on one device. Those without a gradient give zeros."""

    def __init__(self, roster: Roster, columns: Sequence[int], device: torch.device) -> None:
        self._nothing = torch.zeros(0, device=device)
        self._places = [
            (
                param,
                torch.from_numpy(at).to(device),
                distributed.is_sharded(param) or param.is_complex(),
            )
            for param, at in ((roster.params[c], roster.positions[c]) for c in columns if c >= 0)
            if len(at)
        ]

    def __call__(self) -> torch.Tensor:
        picked = [self._nothing]
        for param, at, wrapped in self._places:
            if (gradient := param.grad) is None:
                picked.append(self._nothing.new_zeros(len(at)))
            else:
                picked.append(_take(gradient_part(param) if wrapped else gradient, at))
        return torch.cat(picked).detach().float()


def _take(gradient: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    if not gradient.is_sparse:
        return gradient.take(positions)
    width = math.prod(gradient.shape[gradient.sparse_dim() :])
    indices, values = (part(gradient) for part in _compat.sparse_parts)
    listed = positions.new_zeros(len(values))
    for size, index in zip(gradient.shape, indices, strict=False):
        listed = listed * size + index
    rows, columns = positions // width, positions % width
    hits = (rows[torch.searchsorted(rows, listed).clamp_(max=len(rows) - 1)] == listed).nonzero()
    values = values.reshape(-1, width)[hits, columns]
    return values.where(listed[hits] == rows, 0).sum(0)
