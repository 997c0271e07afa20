"""Blocks of one shape, whose products are batched. Their temporaries lie in scratch memory."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.compile.names import IS_FIRST, OFFSET, PRESENT, Name
from olu.compile.rules.arrays import size_of
from olu.compile.schedule import temporaries
from olu.compile.schedule.stages import Call, Operand, Pass, Sweep
from olu.compile.step import Step
from olu.kernels.axes import COLUMNS, MATRIX, ONE, ROWS, Axes, domain, flipped
from olu.kernels.program import COUNT, END, PITCH, ROUND, START, STREAM, split_jobs
from olu.torch.engine.batch import Batch
from olu.torch.engine.matrices import calls
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.devices import Column, Launch, Table
from olu.torch.engine.tables.launches import Tables
from olu.torch.matrices import shape_of

_ALIGNMENT = 256  # bytes, as BLAS on a GPU likes it
_DOMAINS = MATRIX, (ROWS, ROWS), (COLUMNS, COLUMNS), (ROWS, ONE), (COLUMNS, ONE)


class Place(NamedTuple):
    """Where a block is."""

    tensor: int  # in the batch
    start: int  # in the parameter's memory
    pitch: int
    offsets: Mapping[Axes, int]  # in the state's tensors of other domains
    column: int  # of the batch's outputs


def layout(sweep: Sweep, shape: tuple[int, int], count: int) -> tuple[dict[Name, int], int]:
    """The byte where each temporary of `count` blocks starts, and the bytes of them all."""
    starts, end = {}, 0
    for axes, dtype, number in dict.fromkeys((slots := temporaries.slots(sweep)).values()):
        starts[axes, dtype, number] = end
        size = count * math.prod(shape_of(axes, shape)) * getattr(torch, dtype).itemsize
        end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return {name: starts[slot] for name, slot in slots.items()}, end


class Stack(Tables):
    """A pass over the matrices takes the batch's columns, by tensor. All else is by block."""

    def __init__(
        self,
        batch: Batch,
        step: Step,
        shape: tuple[int, int],
        transposed: bool,
        places: Sequence[Place],
        shared: Shared,
    ) -> None:
        self.step, self.places, self._shape, self._shared = step, places, shape, shared
        self._stored = flipped(MATRIX) if transposed else MATRIX  # the axes in memory
        self._by_tensor, self._where = batch.tables.inputs, batch.locals[0].weight.device
        self._views: dict[int, dict[Name, torch.Tensor]] = {}
        device, tensors = batch.device, np.array([place.tensor for place in places])
        self._tensors = len(batch.params)

        inputs = shared.inputs(device, len(places))
        for name in (PRESENT, OFFSET, IS_FIRST):
            inputs[name] = self._by_tensor[name].picked(tensors)
        sizes = Table(shape, device, float)
        inputs |= {size_of(name): sizes.column(0 * tensors + at) for at, name in enumerate(MATRIX)}
        for key, word in step.words.items():
            offsets = [place.offsets[word.axes] if word.axes else 0 for place in places]
            column = self._by_tensor[Name("state", key)]
            inputs[Name("state", key)] = column.picked(
                tensors, offsets, np.dtype(word.dtype).itemsize
            )
        jobs = {axes: self._jobs(axes, device.job_size) for axes in _DOMAINS}
        groups = [batch.members[tensor].number for tensor in tensors]
        super().__init__(device, inputs, groups, jobs, shared.overall)

    def _jobs(self, axes: Axes, most: int) -> np.ndarray:
        size, everyone = math.prod(shape_of(axes, self._shape)), np.arange(len(self.places))
        if axes != MATRIX:
            jobs = split_jobs(everyone, 0, size, most)
            jobs[:, STREAM] += size * jobs[:, ROUND]
            return jobs
        found = []
        lines, width = shape_of(self._stored, self._shape)
        for at, (tensor, start, pitch, _, _) in enumerate(self.places):
            if width == pitch:  # whole lines are one run
                jobs = split_jobs(tensor, 0, size, most)
                jobs[:, END] = 1
            else:
                jobs = split_jobs(tensor, 0, lines, max(most // width, 1))
                jobs[:, END], jobs[:, COUNT], jobs[:, PITCH] = jobs[:, COUNT], width, pitch
                jobs[:, START] *= pitch
                jobs[:, STREAM] *= width
            jobs[:, START] += start
            jobs[:, STREAM] += at * size
            jobs[:, ROUND] = at
            found.append(jobs)
        return np.concatenate(found)

    def arrays(self, part: Pass, sweep: Sweep) -> Mapping[Name, Column]:
        columns, count = {}, self._tensors if part.axes == MATRIX else self.count
        for name in (array.name for array in part.program.arrays):
            if name.source == "temporary":
                columns[name] = Column.of(self._temporaries(sweep)[name], count, self.device)
            elif name.source == "identity":
                identity = _identity(self._shape[MATRIX.index(name.key)], self._where)
                columns[name] = Column.of(identity, count, self.device)
            elif part.axes == MATRIX:
                columns[name] = self._by_tensor[name]
        return columns

    def bind_call(self, call: Call, sweep: Sweep, scalars: Mapping[Name, Any]) -> Launch:
        def view(operand: Operand) -> torch.Tensor:
            stored = self._stored if domain(operand.axes) == MATRIX else operand.axes
            stack = self._temporaries(sweep)[operand.name].view(-1, *shape_of(stored, self._shape))
            return stack.mT if operand.transposed or stored != operand.axes else stack

        needed = None if call.needed is None else scalars[call.needed][: self.count]
        run = calls.bind(
            call, list(map(view, call.results)), list(map(view, call.operands)), needed
        )
        return lambda jobs, work: run()

    def _temporaries(self, sweep: Sweep) -> dict[Name, torch.Tensor]:
        if id(sweep) not in self._views:  # the step keeps its sweeps, and so their ids
            starts, size = layout(sweep, self._shape, self.count)
            memory, self._views[id(sweep)] = self._shared.scratch(self._where, size), (views := {})
            for name, (axes, dtype) in sweep.temporaries.items():
                count = self.count * math.prod(shape_of(axes, self._shape))
                views[name] = memory[starts[name] :].view(getattr(torch, dtype))[:count]
        return self._views[id(sweep)]


@functools.lru_cache(32)
def _identity(size: int, device: torch.device) -> torch.Tensor:
    return torch.eye(size, dtype=torch.uint8, device=device)
