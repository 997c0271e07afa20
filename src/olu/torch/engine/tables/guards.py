"""Check the tensors that kernels reach through raw addresses, and keep their memory alive."""

import operator
import weakref
from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any

import torch

from olu.torch import _compat, distributed
from olu.torch.parameters import LocalParameter

address_of = torch.Tensor.data_ptr
storage_of = torch.Tensor.untyped_storage
gradient_of = operator.attrgetter("grad")
NONES = repeat(None)
_NOTHING = torch.empty(0, dtype=torch.bool, device="meta")  # no gradient is like it


class Guard:
    """The addresses and layouts of a column of tensors, as they are now.

    It keeps none of them alive, so whoever moves the state off a device gets that memory back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], others: Sequence["Guard"]) -> None:
        self.addresses = list(map(address_of, tensors))
        self._storages = list(map(weakref.ref, map(storage_of, tensors)))
        self.layouts = layouts_of(tensors, others) if any(t.numel() > 1 for t in tensors) else None

    def hold(self, tensors: Sequence[torch.Tensor]) -> list | None:
        """Their storages, to keep for the launch. None if a tensor has moved or changed."""
        storages = list(map(operator.call, self._storages))  # first: threads may replace `.data`
        if list(map(address_of, tensors)) != self.addresses or None in storages:
            return None
        return storages if self.layouts is None or self.layouts.check(*tensors) else None


def layouts_of(tensors: Sequence[torch.Tensor], others: Sequence[Guard]) -> Any:
    """Another column's guard if it fits, since that one will be in the processor's cache."""
    fitting = (g.layouts for g in others if g.layouts and g.layouts.check(*tensors))
    return next(fitting, None) or _compat.guard(*tensors)


class Gradients:
    """Finds each step's gradients. Those like earlier ones are passed without a full check."""

    def __init__(
        self, params: Sequence[LocalParameter], dtype: torch.dtype, others: Sequence[Guard]
    ) -> None:
        self._params, self._dtype, self._others = params, dtype, others
        self._each = [_compat.guard(_NOTHING)] * len(params)
        self._all = _compat.guard(*[_NOTHING] * len(params))
        self._last: Any = None
        self._rows: dict[int, Any] = {}
        self._sharded = distributed.is_sharded(params[0].param)

    def hold(self, found: list) -> tuple[list, list, list[int], list[int] | None] | None:
        """Gradients that kernels can use, their storages and addresses, and their positions.

        Those are None if none is missing. The result is None if one needs another plan.
        """
        given, guards, places = found, self._each, None
        if self._sharded:
            given = [
                None if gradient is None else distributed.local_like(gradient, param.param)
                for gradient, param in zip(found, self._params, strict=True)
            ]
        if not (familiar := self._all.check(*given)):
            places = list(compress(range(len(given)), map(operator.is_not, given, NONES)))
            given, guards = (list(map(some.__getitem__, places)) for some in (given, guards))
            familiar = all(map(_compat.guard_holds, guards, given))
            if familiar and len(given) == len(found):
                self._all = layouts_of(given, self._others)
        if familiar:
            storages = list(map(storage_of, given))
            if all(addresses := list(map(address_of, given))):  # else freed, or empty
                return given, storages, addresses, places
        for number, at in enumerate(range(len(found)) if places is None else places):
            gradient = given[number]
            if not (_compat.guard_holds(self._each[at], gradient) and address_of(gradient)):
                if gradient.dtype.to_real() != self._dtype or is_sparse(gradient, self._params[at]):
                    return None
                given[number] = self._conform(at, found[at])
        storages = list(map(storage_of, given))
        return given, storages, [address_of(g) or 1 for g in given], places  # empty ones count too

    def _conform(self, at: int, gradient: torch.Tensor) -> torch.Tensor:
        param, fitting = self._params[at], gradient
        if gradient.is_sparse and (rows := self._dense_rows(at, gradient)):
            return rows.of(gradient)
        if param.weight is not param.param or not param.fits(gradient, self._dtype):
            fitting = param.conform(gradient, self._dtype, "gradient")
        part = distributed.local(gradient)
        if part.layout is torch.strided and address_of(fitting) == address_of(part):
            same = self._last is not None and self._last.check(part)
            self._each[at] = self._last = self._last if same else _compat.guard(part)
        return fitting

    def _dense_rows(self, at: int, gradient: torch.Tensor) -> Any:
        from olu.torch.engine.tables.small_tables import DenseRows  # Numba takes a while to import

        if not DenseRows.takes(self._params[at], gradient):
            return None
        if at not in self._rows:
            self._rows[at] = DenseRows(self._params[at])
        return self._rows[at]


def is_sparse(gradient: torch.Tensor | None, param: LocalParameter) -> bool:
    """Whether a gradient is stepped row by row. For odd parameters it is made dense."""
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() > 0 and param.rows
