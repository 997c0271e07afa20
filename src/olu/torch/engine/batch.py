"""Parameters that share a device and a step, and so its launches."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.compile.names import GRADIENT, OFFSET, PRESENT, WEIGHT, Name
from olu.compile.schedule import Sweep
from olu.compile.step import Step
from olu.kernels.program import split_jobs
from olu.torch import distributed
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
        self._gradients = Gradients(self.locals, getattr(torch, step.gradient_dtype))
        self._bound: dict[int, list[tuple[Launch, Jobs]]] = {}
        self._held: Any = None
        self._moved: Sequence[torch.Tensor] = ()

        count, everyone = len(members), np.arange(len(members))
        self._guard, self._lengths = Guard(self._tensors(entries)), list(map(len, entries))
        addresses = np.reshape(self._guard.addresses, (-1, count))
        self._words = {
            Name("state", name): Column(row, device)
            for name, row in zip(step.words, addresses[1:], strict=True)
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

    @property
    def _is_eager(self) -> bool:
        return self.device.backend == "eager"

    def _tensors(self, entries: Sequence[Any]) -> list[torch.Tensor]:
        """The weights, then each word of the state."""
        tensors = list(self.params)
        for get in self._getters:
            tensors += map(get, entries)
        return list(map(distributed.local, tensors)) if self._sharded else tensors

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        """Check every tensor, and keep its memory until `release`. False if the plan is stale."""
        try:
            entries: list[Any] = list(map(state.get, self.params))
            self._held = self._guard.hold(tensors := self._tensors(entries))
        except (KeyError, TypeError, RuntimeError):  # a word is gone, or is no dense tensor
            return False
        if self._held is None or list(map(len, entries)) != self._lengths:
            return False
        if self._is_eager:
            for at, column in enumerate(self._words.values(), 1):
                column.tensors = list(map(real, tensors[at * len(entries) :][: len(entries)]))
        self._moved = self.params
        return not gradients or self._hold_gradients()

    def _hold_gradients(self) -> bool:
        if (held := self._gradients.hold(list(map(gradient_of, self.params)))) is None:
            return False
        self.point_at(*held)
        return True

    def point_at(self, gradients: list, storages: list, addresses: list[int]) -> None:
        self._held += storages
        self._moved = list(itertools.compress(self.params, addresses))
        if self._is_eager:
            self.gradients.tensors = [g if g is None else real(g) for g in gradients]
        self.gradients.table.host[:] = addresses
        self.gradients.table.push()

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
        moved = [*self._moved, *map(distributed.local, self._moved if self._sharded else ())]
        # Autograd must see that the weights changed, as with any other in-place operation.
        torch.autograd.graph.increment_version(moved)
