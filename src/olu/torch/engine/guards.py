"""Check the tensors that kernels reach through raw addresses, and keep their memory alive."""

import operator
from collections.abc import Sequence

import torch

from olu.torch import _compat, distributed
from olu.torch.parameters import LocalParameter

address_of = torch.Tensor.data_ptr
storage_of = torch.Tensor.untyped_storage
_bytes_of = torch.UntypedStorage.nbytes
gradient_of = operator.attrgetter("grad")
_NOTHING = torch.empty(0, dtype=torch.bool, device="meta")  # no gradient is like it


class Guard:
    """The addresses and layouts of some tensors, as they are now.

    It keeps none of them alive, so whoever moves the state off a device gets that memory back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._layouts, self.addresses = _compat.guard(*tensors), list(map(address_of, tensors))
        self._sizes = list(map(_bytes_of, map(storage_of, tensors)))

    def hold(self, tensors: Sequence[torch.Tensor]) -> list | None:
        """Their storages, to keep for the launch. None if a tensor has moved or changed."""
        storages = list(map(storage_of, tensors))  # first: another thread may replace `.data`
        same = list(map(address_of, tensors)) == self.addresses and self._layouts.check(*tensors)
        return storages if same and list(map(_bytes_of, storages)) == self._sizes else None


class Gradients:
    """Finds each step's gradients. Those like earlier ones are passed without a full check."""

    def __init__(self, params: Sequence[LocalParameter], dtype: torch.dtype) -> None:
        self._params, self._dtype = params, dtype
        self._each = [_compat.guard(_NOTHING)] * len(params)
        self._sizes = [param.size * dtype.itemsize for param in params]
        self._sharded = distributed.is_sharded(params[0].param)

    def hold(self, found: list) -> tuple[list, list, list[int]] | None:
        """Gradients that kernels can use, their storages, and their addresses, 0 for None.

        None if a gradient needs another plan.
        """
        gradients = list(found)
        if self._sharded:
            gradients = [
                None if gradient is None else distributed.local_like(gradient, param.param)
                for gradient, param in zip(found, self._params, strict=True)
            ]
        storages, addresses = [], [0] * len(found)
        for at, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if not (
                _compat.guard_holds(self._each[at], gradient)
                and _bytes_of(storage := storage_of(gradient)) >= self._sizes[at]
            ):
                if gradient.dtype.to_real() != self._dtype or is_sparse(gradient, self._params[at]):
                    return None
                gradients[at] = gradient = self._conform(at, found[at])
                storage = storage_of(gradient)
            storages.append(storage)
            addresses[at] = address_of(gradient) or 1  # an empty one counts a step too
        return gradients, storages, addresses

    def _conform(self, at: int, gradient: torch.Tensor) -> torch.Tensor:
        fitting = self._params[at].conform(gradient, self._dtype, "gradient")
        part = distributed.local(gradient)
        if part.layout is torch.strided and address_of(fitting) == address_of(part):
            self._each[at] = _compat.guard(part)
        return fitting


def is_sparse(gradient: torch.Tensor | None, param: LocalParameter) -> bool:
    """Whether a gradient is stepped row by row. For odd parameters it is made dense."""
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() > 0 and param.rows
