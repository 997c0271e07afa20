"""Bind a sweep's programs to a batch's tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from olu.compile.names import Name
from olu.compile.schedule import Sweep, fold
from olu.kernels.program import COUNT, ROUND, STREAM, TENSOR, Program, split_jobs
from olu.torch.engine.devices import Device, Launch, Table


class Jobs:
    """A table of jobs, which a batch with sparse gradients replaces at every step."""

    def __init__(self, device: Device, table: np.ndarray) -> None:
        self._device = device
        self.set(table)

    def set(self, table: np.ndarray) -> None:
        self.table, self.work = self._device.place(table), int(table[:, COUNT].sum())


def fold_jobs(counts: Any) -> np.ndarray:
    """A job for each run of so many partial results, which lie one after another."""
    counts = np.atleast_1d(counts)
    jobs = split_jobs(0, counts.cumsum() - counts, 1, 1)
    jobs[:, COUNT] = counts
    return jobs


class Tables:
    """What the kernels of some tensors read, and the jobs that they run.

    `inputs` has a column of addresses for each array, and a row of each number by group.
    """

    def __init__(
        self, device: Device, inputs: dict[Name, Any], groups: list[int], jobs: np.ndarray
    ) -> None:
        self.device, self.inputs, self.count = device, inputs, len(groups)
        heads = split_jobs(np.arange(self.count), 0, 1, 1)
        heads[:, STREAM], heads[:, ROUND] = np.arange(self.count), groups
        self.heads, self.passes = Jobs(device, heads), Jobs(device, jobs)
        self.folds = Jobs(device, fold_jobs(np.bincount(jobs[:, TENSOR], minlength=self.count)))
        self.room = len(jobs)  # for each reduction's partial results
        self._outputs: dict[tuple[Name, ...], Table] = {}

    def outputs(self, sweep: Sweep) -> Table:
        """Where a sweep leaves its results: a row for each output, and a column for each tensor."""
        if sweep.outputs not in self._outputs:
            self._outputs[sweep.outputs] = self.device.floats(len(sweep.outputs), self.count)
        return self._outputs[sweep.outputs]

    def bind(self, sweep: Sweep) -> list[tuple[Launch, Jobs]]:
        """A sweep's launches, in order. It compiles whatever they need."""
        launches, inputs, outputs = [], dict(self.inputs), self.outputs(sweep)
        for row, name in enumerate(sweep.outputs):
            cells = row * self.count + np.arange(self.count)
            inputs[name] = outputs.column(cells)
        for head, body in sweep.stages:
            scalars: dict[Name, Any] = {}
            if head:
                launch, _, scalars = self.bind_head(head, inputs, self.count)
                launches.append((launch, self.heads))
            if body:
                kinds = tuple((name, kind) for name, kind, _ in body.reductions)
                _, partials, columns = self._rows({name: "float64" for name, _ in kinds}, self.room)
                launches.append((self.device.bind(body, inputs | scalars | partials), self.passes))
            if body and kinds:
                names = (name for name, _, _ in fold(kinds).reductions)
                _, totals, readers = self._rows(dict.fromkeys(names, "float64"), self.count)
                launches.append((self.device.bind(fold(kinds), columns | totals), self.folds))
                inputs |= readers
        return launches

    def bind_head(
        self, head: Program, inputs: Mapping[Name, Any], length: int
    ) -> tuple[Launch, Table, dict[Name, Any]]:
        """A head, the table where it writes each scalar at a job's `STREAM`, and its named rows."""
        written = {array.name: array.dtype for array in head.writes if array.streamed}
        table, rows, columns = self._rows(written, length)
        return self.device.bind(head, {**inputs, **columns}), table, rows

    def _rows(self, dtypes: Mapping[Name, str], length: int) -> tuple[Table, dict, dict]:
        """A new table, and its rows by name: as scalars or results, and as arrays."""
        table, rows, columns = self.device.floats(len(dtypes), length), {}, {}
        for at, (name, dtype) in enumerate(dtypes.items()):
            rows[name] = table.row(at, dtype)
            columns[name] = table.column(np.full(self.count, at * length))
        return table, rows, columns
