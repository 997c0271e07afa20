"""Count the units of each layer that have stopped getting a gradient."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from olu.analysis.training.log import LOOKS
from olu.torch import distributed, routing
from olu.torch.engine.tables.guards import gradient_of
from olu.torch.monitor.roster import Roster, gradient_part, whole
from olu.torch.parameters import real

_SMALL, _AT_ONCE = 2**15, 32  # small gradients share their calls, so many at a time
_NORMS = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm  # they hide a dead unit from the layer before


class Units:
    """A unit is one output of a layer: a row of a linear layer's weight, a channel, or a gain."""

    def __init__(self, model: nn.Module, roster: Roster) -> None:
        routes = routing.routes([model])
        gains = {module.weight for module in model.modules() if isinstance(module, _NORMS)}
        self._roster, self._axes = roster, dict[int, int]()
        for column, param in enumerate(roster.params):
            layout = param in routes and routes[param].matrix
            is_stack = param.ndim == 3 and layout in (True, "transposed")
            if param.numel() and ((layout and not is_stack) or param in gains):
                self._axes[column] = int(str(layout).startswith("transposed"))
        self.counts = np.zeros(len(roster.params), np.int64)
        for column, axis in self._axes.items():
            self.counts[column] = roster.params[column].shape[axis]
        self._owners = np.repeat(np.arange(len(self.counts)), self.counts)
        self._places = np.split(np.arange(len(self._owners)), self.counts.cumsum())
        self._idle = np.zeros(len(self._owners), int)  # each unit's inspections without a gradient

    def look(self) -> Callable[[], np.ndarray]:
        """Read the gradients. The result gives each parameter's dead units, and waits for them."""
        params, alike = self._roster.params, defaultdict[tuple, list](list)
        for column, axis in self._axes.items():
            if self._roster.has_gradient(column):
                param = params[column]
                is_small = param.numel() <= _SMALL and not distributed.is_sharded(param)
                kind = (param.shape, param.grad.dtype) if is_small else column  # type: ignore[union-attr]
                alike[param.device, axis, kind].append(column)
        found = defaultdict[torch.device, list](list)
        for (device, axis, _), columns in alike.items():
            for first in range(0, len(columns), _AT_ONCE):
                some = columns[first : first + _AT_ONCE]
                found[device].append((some, _sizes([params[at] for at in some], axis)))
        pieces = [
            ([at for some, _ in own for at in some], torch.cat([sizes for _, sizes in own]) != 0)
            for own in found.values()
        ]

        def dead() -> np.ndarray:
            live = np.zeros(len(self._owners), bool)
            for columns, flags in pieces:
                places = np.concatenate([self._places[column] for column in columns])
                live[places] = flags.cpu().numpy()
            # A layer with no live unit was not used, as an expert may not be.
            self._idle += (self._count(live) > 0).repeat(self.counts)
            self._idle[live] = 0
            return self._count(self._idle >= LOOKS)

        return dead

    def _count(self, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners[chosen], minlength=len(self.counts))


def _sizes(params: list[torch.Tensor], axis: int) -> torch.Tensor:
    """The sum of each unit's absolute gradients, for one parameter or several alike."""
    if len(params) > 1:
        sizes = real(torch.stack(list(map(gradient_of, params)))).abs_()
    else:
        sizes = gradient_part(params[0]).abs()[None]
    others = [at for at in range(1, sizes.ndim) if at != 1 + axis]
    sizes = sizes.sum(others) if others else sizes  # vector_norm is far slower
    return whole(sizes.reshape(-1), params[0], [axis])
