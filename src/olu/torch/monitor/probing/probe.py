"""Split a move's change in loss by parameter: F(b) - F(a) is the integral of <grad F, b - a>."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.torch import _compat, distributed
from olu.torch.monitor.probing import isolation
from olu.torch.monitor.probing.quadrature import Integral, Point, integrate
from olu.torch.monitor.roster import gradient_part, part, wide

_CHUNK = 2**20  # values, which bounds the temporaries


class Probe(NamedTuple):
    """What a probe found on its batch."""

    loss: float  # at the weights as they are
    change: float  # since the last probe
    remainder: float  # the part of `change` that no parameter's share holds
    evaluations: int  # calls of the closure


class Prober:
    """Holds the one copy of the weights: where each parameter was at the last probe."""

    def __init__(self, model: torch.nn.Module, params: Sequence[torch.Tensor]) -> None:
        self._model, self._params = model, params
        self._starts: dict[int, torch.Tensor] = {}

    def cover(self, columns: Iterable[int]) -> None:
        """Copy those of these parameters that have no copy yet. Frozen ones need none."""
        for column in columns:
            if column not in self._starts:
                with torch.inference_mode(False), ExitStack() as stack:
                    isolation.keep_rows_behind(stack, [self._params[column]])
                    self._starts[column] = part(self._params[column]).clone()

    def run(self, closure: Callable[[], Any], tolerance: float, most: int) -> Integral:
        """Account for the move since the last run, and leave everything as it was."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            line = _Line(stack, self._model, self._params, self._starts, closure)
            integral = integrate(line.evaluate, tolerance, most)
        self._starts = line.ends
        return integral


class _Line:
    """The straight line from `starts` to the weights. Unwinding `stack` undoes all that it did."""

    def __init__(
        self,
        stack: ExitStack,
        model: torch.nn.Module,
        params: Sequence[torch.Tensor],
        starts: dict[int, torch.Tensor],
        closure: Callable[[], Any],
    ) -> None:
        self._params, self._closure = params, closure
        modules = list(model.modules())
        stack.callback(torch.clear_autocast_cache)
        isolation.keep_rows_behind(stack, params)
        self.ends = {column: part(params[column]).clone() for column in starts}
        self._starts = {column: start.to(self.ends[column]) for column, start in starts.items()}
        stack.callback(self._move_to, 1.0)
        for param in (params[column] for column in starts):
            if not distributed.is_sharded(param):  # some layers assign to `weight.data` as they run
                stack.callback(_point_at, param, param.data)

        self._restore = isolation.remember(modules, {end.device for end in self.ends.values()})
        stack.callback(self._restore)
        self._replicas = isolation.unhook_replicas(stack, modules)
        isolation.set_gradients_aside(stack, params)  # first: FSDP2's reset clears them
        isolation.settle_shards(stack, modules)
        self._slopes: list[tuple[int, torch.Tensor]] = []
        for column in starts:
            isolation.hold(stack, params[column], requires_grad=True)
            hook = params[column].register_post_accumulate_grad_hook(self._reader(column))
            stack.enter_context(hook)
        self._known = set(map(id, params))
        self._mesh = _mesh_groups(params)

    def evaluate(self, fraction: float) -> Point:
        self._restore()  # so that every pass sees the same dropout masks and buffers
        self._move_to(fraction)
        torch.clear_autocast_cache()
        self._slopes.clear()
        with torch.enable_grad(), ExitStack() as others:
            loss = self._closure()
            if not self._slopes:  # else the closure has called backward, as optimizers' do
                _require_loss(loss)
                leaves = isolation.leaves_of(loss)
                isolation.set_gradients_aside(
                    others, (x for x in leaves if id(x) not in self._known)
                )
                # Backward passes are not meant to run under autocast.
                others.enter_context(torch.autocast(loss.device.type, enabled=False))
                loss.backward()
        if not (self._slopes or self._mesh):
            raise ValueError("the closure's loss does not depend on the model's parameters")
        if loss is None:
            _require_loss(loss)
        loss = loss.full_tensor() if distributed.is_sharded(loss) else loss
        return self._point(fraction, torch.as_tensor(loss).detach())

    def _move_to(self, fraction: float) -> None:
        for column, end in self.ends.items():
            weights = part(self._params[column])
            if fraction in (0, 1):
                weights.copy_(end if fraction else self._starts[column])
            else:
                torch.lerp(self._starts[column], end, fraction, out=weights)

    def _reader(self, column: int) -> Callable[[torch.Tensor], None]:
        """Takes a gradient's slope and drops it, so that a whole set of them is never held."""

        def read(param: torch.Tensor) -> None:
            if param.grad is not None:
                slope = _slope(gradient_part(param), self._starts[column], self.ends[column])
                self._slopes.append((column, slope))
                param.grad = None

        return read

    def _point(self, fraction: float, loss: torch.Tensor) -> Point:
        by_device = defaultdict(list)
        for column, slope in self._slopes:
            by_device[slope.device].append((column, slope))
        values = np.zeros(len(self._params) + 1)
        for found in by_device.values():
            columns, slopes = zip(*found, strict=True)
            np.add.at(values, list(columns), torch.stack(slopes).tolist())
        values[-1] = loss.item()
        if ranks := self._mesh or tuple(self._replicas):
            # The mean over ranks, except that the shards of a parameter add up.
            values[:-1] *= [_count(distributed.peers(param)) for param in self._params]
            values = distributed.reduce_over(
                torch.from_numpy(values), ranks
            ).cpu().numpy() / _count(ranks)
        return Point(
            fraction, values[-1], values[:-1], abs(values[-1]) * torch.finfo(loss.dtype).eps
        )


def _slope(gradient: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """<gradient, end - start>."""
    if gradient.is_sparse:
        rows, gradient = (part(gradient) for part in _compat.sparse_parts)
        start, end = start[tuple(rows)], end[tuple(rows)]
    if gradient.numel() <= _CHUNK or len(gradient) == 1:
        return torch.sub(wide(end), start).mul_(gradient).sum()
    step = max(_CHUNK * len(gradient) // gradient.numel(), 1)
    pieces = map(_slope, gradient.split(step), start.split(step), end.split(step))
    return torch.stack(list(pieces)).sum()


def _point_at(param: torch.Tensor, data: torch.Tensor) -> None:
    if param.data_ptr() != data.data_ptr():
        param.data = data


def _mesh_groups(params: Sequence[Any]) -> tuple[Any, ...]:
    """The process groups that span all the ranks of a sharded model."""
    if not (sharded := list(filter(distributed.is_sharded, params))):
        return ()
    widest = max(sharded, key=lambda param: param.device_mesh.size())
    device = distributed.device_of(widest)
    return tuple((group, device) for group in widest.device_mesh.get_all_groups())


def _count(groups: Iterable[Any]) -> int:
    return math.prod(group.size() for group, _ in groups)


def _require_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"the closure must return the loss as a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(f"the closure must return one number, not shape {tuple(loss.shape)}")
    if not loss.requires_grad:
        raise ValueError("the closure's loss has no gradient: it is detached, or under no_grad")
