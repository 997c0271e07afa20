"""Parameters that share a device and a step, and so its launches."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.compile.names import GRADIENT, IS_FIRST, OFFSET, PRESENT, SIZE, WEIGHT, Name
from olu.compile.step import NORM, Step, Task
from olu.kernels.axes import MATRIX
from olu.kernels.program import split_jobs
from olu.torch import _compat, distributed
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.devices import Column, Device, Table
from olu.torch.engine.tables.guards import Gradients, Guard, address_of, gradient_of
from olu.torch.engine.tables.launches import Launches, Tables
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter, real


class Member(NamedTuple):
    param: LocalParameter
    group: Group
    number: int  # of the group
    ranks: Any = None  # the process group that shares out the matrices
    owner: int = 0  # the rank in it that steps this one


class Batch:
    """Its tables hold raw addresses, so it launches only between `hold` and `release`."""

    has_dense_gradients = True
    has_words = True  # whether its own kernels reach the state

    def __init__(
        self,
        device: Device,
        step: Step,
        members: Sequence[Member],
        entries: Sequence[dict[str, Any]],
        shared: Shared,
    ) -> None:
        self.device, self.step, self.members = device, step, members
        self.locals = [member.param for member in members]
        self.params = [param.param for param in self.locals]
        self.peers = distributed.peers(self.params[0])
        self._sharded = distributed.is_sharded(self.params[0])
        self._staged = [param for param in self.locals if param.staged]
        names = list(step.words) if self.has_words else []
        self._getters = [operator.itemgetter(name) for name in names]
        self._is_eager = device.backend == "eager"
        self._bound: dict[tuple[Task, int], Launches] = {}
        self._outputs: dict[tuple[Name, ...], Table] = {}
        self._held: Any = None
        self._moved: Sequence[torch.Tensor] = ()

        count, everyone = len(members), np.arange(len(members))
        self._guards, self._lengths = list[Guard](), list(map(len, entries))
        for column in self._columns(entries):
            self._guards.append(Guard(column, self._guards))
        self._gradients = Gradients(self.locals, getattr(torch, step.dtypes.gradient), self._guards)
        self._words = {
            Name("state", name): Column(guard.addresses, device)
            for name, guard in zip(names, self._guards[1:], strict=True)
        }
        self.gradients = Column(np.zeros(count), device)
        numbers: dict[Name, list] = {
            OFFSET: [distributed.offset(p) * (1 + p.is_complex()) for p in self.params],
            SIZE: [float(math.prod(param.shape)) for param in self.locals],
            IS_FIRST: [float(distributed.is_first(self.params[0]))] * count,
        }
        inputs = {
            name: Table(row, device, type(row[0])).column(everyone) for name, row in numbers.items()
        }
        inputs[WEIGHT] = Column([address_of(param.weight) for param in self.locals], device)
        inputs[WEIGHT].tensors = [param.weight for param in self.locals] if self._is_eager else ()
        inputs |= {GRADIENT: self.gradients, PRESENT: self.gradients.table.column(everyone)}
        jobs = split_jobs(everyone, 0, [param.size for param in self.locals], device.job_size)
        inputs |= self._words | shared.inputs(device, count)
        groups = [member.number for member in members]
        self.tables = Tables(device, inputs, groups, {MATRIX: jobs}, shared.overall, self.peers)
        self.tensor_of_each = everyone  # column of the outputs
        self.sums_over = self.peers  # the ranks whose outputs add up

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
        return not gradients or self.hold_gradients()

    def hold_gradients(self) -> bool:
        if held := self._gradients.hold(list(map(gradient_of, self.params))):
            self.point_at(*held)
        return bool(held)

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

    def outputs(self, task: Task, level: int = -1) -> Table:
        """A sweep's results: a row for each output, and a column for each tensor or block."""
        names = self.step.sweeps(task)[level].outputs
        if names not in self._outputs:
            count = len(self.params if task == NORM else self.tensor_of_each)
            self._outputs[names] = self.device.floats(len(names), count)
        return self._outputs[names]

    def launches(self, task: Task, level: int = -1) -> Launches:
        """The kernels of one of a task's sweeps, compiled if need be."""
        if (task, level) not in self._bound:
            self._bound[task, level] = self._bind(task, level)
        return self._bound[task, level]

    def _bind(self, task: Task, level: int) -> Launches:
        everyone = np.arange(len(self.params))
        return self.tables.bind(self.step.sweeps(task)[level], self._cells(task, level, everyone))

    def _cells(self, task: Task, level: int, columns: np.ndarray) -> dict[Name, Column]:
        table, names = self.outputs(task, level), self.step.sweeps(task)[level].outputs
        return {
            name: table.column(at * table.host.shape[1] + columns) for at, name in enumerate(names)
        }

    def run(self, task: Task, level: int = -1) -> None:
        for param in self._staged:
            param.dense.copy_(param.local.detach())
        for launch, jobs in self.launches(task, level):
            launch(jobs.table, jobs.work)

    def apply(self, task: Task) -> None:
        """Run a task's last sweep, which writes the weights."""
        self.run(task)
        for param in self._staged:
            param.local.detach().copy_(param.dense)
        moved = self._moved
        if self._sharded:
            moved = [*moved, *map(distributed.local, moved)]
        # Autograd must see that the weights changed, as with any other in-place operation.
        _compat.increment_version(moved)
