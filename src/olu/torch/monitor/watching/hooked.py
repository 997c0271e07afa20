"""Measure any other optimizer's steps from outside, through its step hooks."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.torch import _compat, distributed
from olu.torch.monitor import measures
from olu.torch.monitor.history import TERMS
from olu.torch.monitor.pending import Pending, Piece, over_shards
from olu.torch.monitor.roster import Roster, gradient_part, part, wide
from olu.torch.monitor.watching.inspector import Inspector
from olu.torch.monitor.watching.sampling import Sampler

EVERY = 20
"""Steps between measures: each takes a copy of the weights, and many passes over them."""


class _Set(NamedTuple):
    """Parameters that share a device and their ranks."""

    columns: np.ndarray
    sample_columns: np.ndarray
    sampler: Sampler
    peers: tuple[Any, ...]


class HookedWatcher:
    """Samples the gradients at every step, and takes the measures at every `EVERY`th."""

    uniform = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        roster: Roster,
        pending: Pending,
        inspector: Inspector,
        on_moving: Callable[..., None],
    ) -> None:
        self._roster, self._pending, self._on_moving = roster, pending, on_moving
        self._inspector = inspector
        self._layout: list[Any] = []
        self._sets: list[_Set] = []
        self._signs: dict[int, int] = {}
        self._weights: dict[int, torch.Tensor] | None = None
        self._gradients: dict[int, tuple[dict[str, torch.Tensor], torch.Tensor]] = {}
        self._sample: list[Piece] | None = None
        self._inside = False
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @_compat.uncompiled
    @torch.no_grad()
    def _before(self, optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict) -> None:
        self._follow(optimizer)
        params = self._roster.params
        moving = [c for c in self._signs if params[c].requires_grad or params[c].grad is not None]
        self._on_moving(moving)
        self._weights, self._sample = None, None
        if self._pending.steps % EVERY == 0:
            self._weights = {column: part(params[column]).clone() for column in moving}
        # A step may write to the gradients, so read them first, unless it is yet to compute them.
        if not any(map(callable, [*args[1:], *kwargs.values()])):
            self._read_gradients(optimizer)
        self._inside = True

    @_compat.uncompiled
    @torch.no_grad()
    def _after(self, optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict) -> None:
        if not self._inside:  # the hooks run again where a subclass's step calls its parent's
            return
        self._inside = False
        if self._sample is None:
            self._read_gradients(optimizer)
        terms = None
        if self._weights is not None:
            rates = _rates(optimizer)
            terms = [
                Piece(columns, over_shards(self._terms(optimizer, columns, rates), peers))
                for columns, _, _, peers in self._sets
            ]
        self._inspector.finish()
        self._pending.add(terms, self._sample or ())
        self._weights, self._gradients = None, {}

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        layout = [(id(param), param.device, param.shape) for param in params]
        if layout == self._layout:
            return
        signs = [
            -1 if group.get("maximize") else 1
            for group in optimizer.param_groups
            for _ in group["params"]
        ]
        self._signs = dict(zip(self._roster.columns(params).tolist(), signs, strict=True))
        self._signs.pop(-1, None)
        roster, sets = self._roster, defaultdict(list)
        for column in self._signs:
            param = self._roster.params[column]
            sets[part(param).device, distributed.peers(param)].append(column)
        self._sets = [
            _Set(
                np.array(columns),
                roster.sample_columns(columns),
                Sampler(roster, columns, device),
                peers,
            )
            for (device, peers), columns in sets.items()
        ]
        self._layout = layout

    def _read_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # GradScaler leaves the unscaling to a fused optimizer, and lends it the scale.
        scale = getattr(optimizer, "grad_scale", None)

        def unscaled(values: torch.Tensor) -> torch.Tensor:
            return values if scale is None else values / scale.to(values.device)

        self._inspector.start()
        self._sample = [Piece(at, unscaled(sampler())) for _, at, sampler, _ in self._sets]
        for column in self._weights or ():
            if (param := self._roster.params[column]).grad is not None:
                gradient = unscaled(wide(gradient_part(param).to_dense()))
                slope = gradient.sign().to(torch.int8) * self._signs[column]
                self._gradients[column] = measures.summed(measures.of_gradient(gradient)), slope

    def _terms(
        self, optimizer: torch.optim.Optimizer, columns: np.ndarray, rates: dict[int, Any]
    ) -> torch.Tensor:
        params = self._roster.params
        device = part(params[columns[0]]).device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        terms = torch.zeros(len(TERMS), len(columns), dtype=dtype, device=device)
        zero, one = terms.new_zeros(()), terms.new_ones(())
        for at, column in enumerate(columns.tolist()):
            if self._weights and column in self._gradients:
                sums, slope = self._gradients[column]
                weight = wide(self._weights[column])
                sums |= measures.summed(
                    measures.of_move(weight, part(params[column]) - weight, slope)
                )
                sums["unscale"] = one
                sums["lr"] = one * rates[id(params[column])]
                terms[:, at] = torch.stack([sums.get(name, zero) for name in TERMS])
        found_inf = getattr(optimizer, "found_inf", None)
        return terms if found_inf is None else terms.where(found_inf.to(device) == 0, 0)


def _rates(optimizer: torch.optim.Optimizer) -> dict[int, Any]:
    """By each parameter's id. Some optimizers have none, and some keep it on a device."""
    rates: dict[int, Any] = {}
    for group in optimizer.param_groups:
        rate = math.nan if group.get("lr") is None else group["lr"]
        rate = rate.reshape(()) if isinstance(rate, torch.Tensor) else rate
        rates |= dict.fromkeys(map(id, group["params"]), rate)
    return rates
