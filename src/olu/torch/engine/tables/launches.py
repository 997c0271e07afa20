"""Bind a sweep's programs to a batch's tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from olu.compile.names import Name
from olu.compile.schedule.stages import Call, Pass, Sweep, fold
from olu.kernels.axes import Axes
from olu.kernels.program import COUNT, END, JOB_WIDTH, ROUND, START, STREAM, Program, split_jobs
from olu.torch import distributed
from olu.torch.engine.tables.devices import Column, Device, Launch, Table


class Jobs:
    """A table of jobs, which a batch with sparse gradients replaces at every step."""

    def __init__(self, device: Device, table: np.ndarray) -> None:
        self._device = device
        self.set(table)

    def set(self, table: np.ndarray | torch.Tensor, work: int | None = None) -> None:
        if isinstance(table, torch.Tensor):  # made on a device, whose launches ignore the work
            self.table, self.work = table, len(table)
        else:
            self.table = self._device.place(table)
            self.work = (
                int(table[:, COUNT] @ np.maximum(table[:, END], 1)) if work is None else work
            )


Launches = list[tuple[Launch, Jobs]]


def fold_jobs(counts: Any) -> np.ndarray:
    """A job for each run of so many partial results, which lie one after another."""
    counts = np.atleast_1d(counts)
    jobs = np.zeros((len(counts), JOB_WIDTH), np.int64)
    jobs[:, COUNT], jobs[:, START] = counts, counts.cumsum() - counts
    return jobs


class Tables:
    """What the kernels of some tensors or blocks read, and the jobs that they run.

    `inputs` has a column of addresses for each array, and a row of each number by group. A job of
    a pass has its tensor or block as its `ROUND`. `overall` gives a number that all share.
    """

    def __init__(
        self,
        device: Device,
        inputs: dict[Name, Any],
        groups: Sequence[int],
        jobs: Mapping[Axes, np.ndarray],
        overall: Callable[[Name, Device], Table],
        peers: tuple[Any, ...] = (),
    ) -> None:
        self.device, self.inputs, self.count = device, inputs, len(groups)
        self._overall, self._peers = overall, peers
        heads = split_jobs(np.arange(self.count), 0, 1, 1)
        heads[:, STREAM], heads[:, ROUND] = np.arange(self.count), groups
        self.heads = Jobs(device, heads)
        self.passes, self.folds, self.room = {}, {}, {}  # room for a reduction's partial results
        for axes, table in jobs.items():
            self.passes[axes], self.room[axes] = Jobs(device, table), len(table)
            counts = np.bincount(table[:, ROUND], minlength=self.count)
            self.folds[axes] = Jobs(device, fold_jobs(counts))

    def bind(self, sweep: Sweep, outputs: Mapping[Name, Column]) -> Launches:
        """A sweep's launches, in order. It compiles whatever they need."""
        launches, inputs, scalars = [], {**self.inputs, **outputs}, dict[Name, Any]()
        for head, passes, calls in sweep.stages:
            if head:
                launch, _, rows = self.bind_head(head, inputs, self.count)
                launches.append((launch, self.heads))
                scalars |= rows
            for part in passes:
                launches += self._bind_pass(part, sweep, inputs, scalars)
            launches += [(self.bind_call(call, sweep, scalars), self.heads) for call in calls]
        return launches

    def bind_head(
        self, head: Program, inputs: Mapping[Name, Any], length: int
    ) -> tuple[Launch, Table, dict[Name, Any]]:
        """A head, the table where it writes each scalar at a job's `STREAM`, and its named rows."""
        written = {array.name: array.dtype for array in head.writes if array.streamed}
        table, rows, columns = self._rows(written, length)
        for name in (a.name for a in head.reads if a.name not in inputs):
            columns[name] = self._overall(name, self.device).column(np.zeros(self.count))
        return self.device.bind(head, {**inputs, **columns}), table, rows

    def bind_call(self, call: Call, sweep: Sweep, scalars: Mapping[Name, Any]) -> Launch:
        raise NotImplementedError("only stacks of matrices have calls")

    def arrays(self, part: Pass, sweep: Sweep) -> Mapping[Name, Column]:
        """Columns that a pass takes in place of those in `inputs`."""
        return {}

    def _bind_pass(self, part: Pass, sweep: Sweep, inputs: dict, scalars: dict) -> Launches:
        """With the fold of its reductions, whose totals join the `inputs`."""
        axes, program, across_shards = part
        kinds = tuple((name, kind) for name, kind, _ in program.reductions)
        _, partials, columns = self._rows({name: "float64" for name, _ in kinds}, self.room[axes])
        own = {**inputs, **self.arrays(part, sweep), **scalars, **partials}
        launches = [(self.device.bind(program, own), self.passes[axes])]
        if kinds:
            totals = {name: kind for name, kind, _ in fold(kinds).reductions}
            table, rows, readers = self._rows(dict.fromkeys(totals, "float64"), self.count)
            launches.append((self.device.bind(fold(kinds), columns | rows), self.folds[axes]))
            inputs |= readers
            for kind in ("sum", "max") if self._peers else ():
                at = [
                    n
                    for n, name in enumerate(totals)
                    if name in across_shards and totals[name] == kind
                ]
                launches += [(self._across_shards(table, at, kind), self.heads)] * bool(at)
        return launches

    def _across_shards(self, table: Table, rows: list[int], kind: str) -> Launch:
        peers, parts = self._peers, [table.tensor[row] for row in rows]

        def reduce(*_: Any) -> None:
            totals = distributed.reduce_over(torch.stack(parts), peers, kind)
            for part, total in zip(parts, totals, strict=True):
                part.copy_(total)

        return reduce

    def _rows(self, dtypes: Mapping[Name, str], length: int) -> tuple[Table, dict, dict]:
        """A new table, and its rows by name: as scalars or results, and as arrays."""
        table, rows, columns = self.device.floats(len(dtypes), length), {}, {}
        for at, (name, dtype) in enumerate(dtypes.items()):
            rows[name] = table.row(at, dtype)
            columns[name] = table.column(np.full(self.count, at * length))
        return table, rows, columns
