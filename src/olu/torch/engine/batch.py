"""Parameters that share a device and a step, and so its launches."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.compile.names import GRADIENT, OFFSET, PRESENT, WEIGHT, Name
from olu.compile.schedule import Sweep
from olu.compile.step import Step
from olu.kernels.program import split_jobs
from olu.torch import _compat, distributed
from olu.torch.engine.devices import Column, Device, Launch, Table
from olu.torch.engine.guards import Gradients, Guard, address_of, gradient_of
from olu.torch.engine.launches import Jobs, Tables
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter, real


class Member(NamedTuple):
    param: LocalParameter
    group: Group
    number: int  # of the group


class Batch:
    """Its tables hold raw addresses, so it launches only between `hold` and `release`."""

    def __init__(
        self,
        device: Device,
        step: Step,
        members: Sequence[Member],
        entries: Sequence[dict[str, Any]],
        shared: Mapping[Name, Any],
    ) -> None:
        self.device, self.step, self.members = device, step, members
        self.locals = [member.param for member in members]
        self.params = [param.param for param in self.locals]
        self.peers = distributed.peers(self.params[0])
        self._sharded = distributed.is_sharded(self.params[0])
        self._staged = [param for param in self.locals if param.staged]
        self._getters = [operator.itemgetter(name) for name in step.words]
        self._is_eager = device.backend == "eager"
        self._bound: dict[int, list[tuple[Launch, Jobs]]] = {}
        self._held: Any = None
        self._moved: Sequence[torch.Tensor] = ()

        count, everyone = len(members), np.arange(len(members))
        self._guards, self._lengths = list[Guard](), list(map(len, entries))
        for column in self._columns(entries):
            self._guards.append(Guard(column, self._guards))
        self._gradients = Gradients(self.locals, getattr(torch, step.gradient_dtype), self._guards)
        self._words = {
            Name("state", name): Column(guard.addresses, device)
            for name, guard in zip(step.words, self._guards[1:], strict=True)
        }
        self.gradients = Column(np.zeros(count), device)
        offsets = [distributed.offset(param) * (1 + param.is_complex()) for param in self.params]
        inputs = {
            WEIGHT: Column([address_of(param.weight) for param in self.locals], device),
            GRADIENT: self.gradients,
            PRESENT: self.gradients.table.column(everyone),
            OFFSET: Table(offsets, device).column(everyone),
        }
        inputs[WEIGHT].tensors = [param.weight for param in self.locals] if self._is_eager else ()
        jobs = split_jobs(everyone, 0, [param.size for param in self.locals], device.job_size)
        groups = [member.number for member in members]
        self.tables = Tables(device, {**shared, **inputs, **self._words}, groups, jobs)

    def _columns(self, entries: Sequence[Any]) -> list[list[torch.Tensor]]:
        """The weights, then each word of the state."""
        columns = [self.params, *[list(map(get, entries)) for get in self._getters]]
        return [list(map(distributed.local, c)) for c in columns] if self._sharded else columns

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        """Check every tensor, and keep its memory until `release`. False if the plan is stale."""
        try:
            entries: list[Any] = list(map(state.get, self.params))
            self._held = list(map(Guard.hold, self._guards, columns := self._columns(entries)))
        except (KeyError, TypeError, RuntimeError):  # a word is gone, or is no dense tensor
            return False
        if None in self._held or list(map(len, entries)) != self._lengths:
            return False
        if self._is_eager:
            for column, tensors in zip(self._words.values(), columns[1:], strict=True):
                column.tensors = list(map(real, tensors))
        self._moved = self.params
        if gradients and (held := self._gradients.hold(list(map(gradient_of, self.params)))):
            self.point_at(*held)
            return True
        return not gradients

    def point_at(
        self, gradients: list, storages: list, addresses: list[int], places: list[int] | None
    ) -> None:
        """`places` says whose gradients these are, if any is missing."""
        self._held.append(storages)
        table = self.gradients.table
        if places is None:
            table.host[:] = addresses
        else:
            table.host[:], table.host[places] = 0, addresses
            self._moved = list(map(self.params.__getitem__, places))
        table.push()
        if self._is_eager:
            places = list(range(len(gradients))) if places is None else places
            self.gradients.tensors = dict(zip(places, map(real, gradients), strict=True))

    def release(self) -> None:
        self._held = None
        if self._is_eager:
            for column in (self.gradients, *self._words.values()):
                column.tensors = ()

    def launches(self, sweep: Sweep) -> list[tuple[Launch, Jobs]]:
        """A sweep's kernels, compiled if need be. The step keeps its sweeps, and so their ids."""
        if id(sweep) not in self._bound:
            self._bound[id(sweep)] = self.tables.bind(sweep)
        return self._bound[id(sweep)]

    def run(self, sweep: Sweep) -> None:
        for param in self._staged:
            param.dense.copy_(param.local.detach())
        for launch, jobs in self.launches(sweep):
            launch(jobs.table, jobs.work)

    def apply(self, sweep: Sweep) -> None:
        """Run a sweep that writes the weights."""
        self.run(sweep)
        for param in self._staged:
            param.local.detach().copy_(param.dense)
        moved = self._moved
        if self._sharded:
            moved = [*moved, *map(distributed.local, moved)]
        # Autograd must see that the weights changed, as with any other in-place operation.
        _compat.increment_version(moved)
