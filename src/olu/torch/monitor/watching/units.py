"""Count the units of each layer that have stopped getting a gradient."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from olu.analysis.training.log import LOOKS
from olu.torch import routing
from olu.torch.monitor.roster import Roster, gradient_part, whole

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
        self._idle = np.zeros(len(self._owners), int)  # each unit's inspections without a gradient

    def look(self) -> Callable[[], np.ndarray]:
        """Read the gradients. The result gives each parameter's dead units, and waits for them."""
        found = defaultdict[torch.device, dict](dict)
        for column, axis in self._axes.items():
            if self._roster.has_gradient(column):
                sizes = _sizes(self._roster.params[column], axis)
                found[sizes.device][column] = sizes
        pieces = [(list(own), torch.cat(list(own.values())) != 0) for own in found.values()]

        def dead() -> np.ndarray:
            live = np.zeros(len(self._owners), bool)
            for columns, flags in pieces:
                chosen = np.zeros(len(self.counts), bool)
                chosen[columns] = True
                live[chosen.repeat(self.counts)] = flags.cpu().numpy()
            # A layer with no live unit was not used, as an expert may not be.
            self._idle += (self._count(live) > 0).repeat(self.counts)
            self._idle[live] = 0
            return self._count(self._idle >= LOOKS)

        return dead

    def _count(self, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners[chosen], minlength=len(self.counts))


def _sizes(param: torch.Tensor, axis: int) -> torch.Tensor:
    """The sum of each unit's absolute gradients."""
    gradient = gradient_part(param)
    others = [at for at in range(gradient.ndim) if at != axis]
    sizes = gradient.abs().sum(others) if others else gradient.abs()  # vector_norm is far slower
    return whole(sizes, param, [axis])
