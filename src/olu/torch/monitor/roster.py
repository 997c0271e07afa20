"""The parameters that a monitor follows, and the coordinates that it samples."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from olu.torch import _compat, distributed
from olu.torch.parameters import real

_SAMPLE_VALUES = 2**22
_ROUNDS = 2048


class Roster:
    """The model's parameters, then any others of the optimizer's. Each is a column of the log."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        # Wrappers that leave a parameter as it is leave its name too.
        while isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        named = {p: name.replace("_orig_mod.", "") for name, p in model.named_parameters()}
        if not any(p in named for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                "none of the optimizer's parameters is the model's. Make the optimizer after "
                "wrapping or sharding the model, and give the monitor those two."
            )
        for number, group in enumerate(optimizer.param_groups):
            for at, param in enumerate(group["params"]):
                named.setdefault(param, f"param_groups[{number}][{at}]")
        for param, name in named.items():
            if param.is_meta or torch.nn.parameter.is_lazy(param):
                raise ValueError(f"{name} has no values yet: make the monitor once it has")
            if _compat.is_flattened(param):
                raise ValueError(
                    "a monitor cannot follow FullyShardedDataParallel: use fully_shard"
                )
        self.params: list[torch.Tensor] = list(named)
        self.names = list(named.values())
        self.sizes = list(map(_size, self.params))
        self._columns = {(id(p), p.shape): column for column, p in enumerate(self.params)}

        sampled = [p.requires_grad for p in self.params]
        each = int(np.clip(_SAMPLE_VALUES // _ROUNDS // max(sum(sampled), 1), 4, 64))
        random = np.random.default_rng(0)
        self.positions = [
            np.sort(random.choice(size, min(size, each * wanted), replace=False))
            for size, wanted in zip(
                map(_size, map(distributed.local, self.params)), sampled, strict=True
            )
        ]
        self.owners = np.repeat(np.arange(len(sampled)), list(map(len, self.positions)))
        self.rounds = int(np.clip(_SAMPLE_VALUES // max(len(self.owners), 1), 64, _ROUNDS))

    def columns(self, params: Iterable[torch.Tensor]) -> np.ndarray:
        """Each parameter's column, or -1 if it is new or has another shape now."""
        columns = np.array([self._columns.get((id(p), p.shape), -1) for p in params], np.int64)
        if (columns < 0).any():
            warnings.warn(
                "the optimizer has parameters that are newer than its Monitor, which leaves them "
                "out. Make a new Monitor to follow them.",
                stacklevel=1,
            )
        return columns

    def has_gradient(self, column: int) -> bool:
        """A dense one, and of the shape that the parameter had."""
        param = self.params[column]
        is_dense = param.grad is not None and not param.grad.is_sparse
        return is_dense and (id(param), param.shape) in self._columns

    def sample_columns(self, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Where these parameters' coordinates lie in the sample, in that order."""
        starts = np.searchsorted(self.owners, columns)
        ends = np.searchsorted(self.owners, columns, side="right")
        return np.concatenate([np.arange(0), *map(np.arange, starts, ends)])


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def part(param: torch.Tensor) -> torch.Tensor:
    """This rank's weights as real numbers. Autograd does not see writes to them."""
    return real(distributed.local(param).data)


def gradient_part(param: torch.Tensor) -> torch.Tensor:
    """The gradient for `part(param)`. A sparse one stays so, and may list a row twice."""
    gradient = distributed.local_like(param.grad, param).detach()
    return gradient if gradient.is_sparse else real(gradient.resolve_conj())


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def whole(values: torch.Tensor, param: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """The sum of all ranks' `values`, each in its shard's place along these axes of `param`."""
    if not (peers := distributed.peers(param)):
        return values
    total, corner = values.new_zeros([param.shape[axis] for axis in axes]), _compat.corner(param)
    spans = zip(axes, values.shape, strict=True)
    total[tuple(slice(corner[axis], corner[axis] + size) for axis, size in spans)] = values
    return distributed.reduce_over(total, peers)
