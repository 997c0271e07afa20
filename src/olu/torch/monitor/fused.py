"""Measure an olu optimizer's steps, inside its kernels."""

from collections.abc import Callable

import numpy as np
import torch

from olu.compile.names import GRADIENT, PRESENT, Name
from olu.compile.step import Measures
from olu.kernels.program import STREAM, Array, assemble, scalar, split_jobs
from olu.learners.ftrl import DiscountedFTRL
from olu.step import precision
from olu.torch.engine.batch import Batch
from olu.torch.engine.devices import Table
from olu.torch.engine.plan import Plan
from olu.torch.monitor import measures
from olu.torch.monitor.pending import Pending, Piece, over_shards
from olu.torch.monitor.roster import Roster
from olu.torch.monitor.sampling import Sampler
from olu.torch.optimizer import OLU


class FusedWatcher:
    """The optimizer's `Observer`. `on_moving` hears which columns are about to change."""

    def __init__(
        self, optimizer: OLU, roster: Roster, pending: Pending, on_moving: Callable[..., None]
    ) -> None:
        self._optimizer, self._roster, self._pending = optimizer, roster, pending
        self._on_moving = on_moving
        self._plan: Plan | None = None
        self._readers: list[_Reader] = []
        self.uniform = all(group["query"] == "uniform" for group in optimizer.param_groups)
        """Whether every gradient so far was taken at a uniform query point."""
        pending.settled().has_ratio = isinstance(optimizer.learner, DiscountedFTRL)
        optimizer.observer = self

    def before_step(self, plan: Plan) -> Measures:
        if plan is not self._plan:
            self._readers = [_Reader(batch, self._roster) for batch in plan.batches]
            self._on_moving(c for reader in self._readers for c in reader.columns if c >= 0)
            self.uniform &= all(batch.step.options.query == "uniform" for batch in plan.batches)
            self._plan = plan
        return measures.in_kernel

    def after_step(self, plan: Plan) -> None:
        terms, sample = [], []
        for reader in self._readers:
            terms.append(Piece(reader.columns, over_shards(reader.terms.clone(), reader.peers)))
            sample.append(Piece(reader.sample_columns, reader.sample()))
        self._pending.add(terms, sample)

    def close(self) -> None:
        if self._optimizer.observer is self:
            self._optimizer.observer = None
        self._plan, self._readers = None, []


class _Reader:
    """How a batch's results are read, and where they go."""

    def __init__(self, batch: Batch, roster: Roster) -> None:
        self.peers, self.columns = batch.peers, roster.columns(batch.params)
        self.sample_columns = roster.sample_columns(self.columns)
        self.terms = batch.tables.outputs(batch.step.sweeps(measures.in_kernel)[-1]).tensor
        self.sample: Callable[[], torch.Tensor]
        if type(batch) is Batch and batch.device.backend != "eager":
            unknown = np.arange(0)
            positions = [roster.positions[c] if c >= 0 else unknown for c in self.columns]
            self.sample = _sampler(batch, positions)
        else:
            self.sample = Sampler(roster, self.columns.tolist(), batch.locals[0].weight.device)


def _sampler(batch: Batch, positions: list[np.ndarray]) -> Callable[[], torch.Tensor]:
    """One kernel in place of a torch call for each tensor. A missing gradient's sample is stale."""
    device, everyone = batch.device, np.arange(len(positions))
    jobs = split_jobs(
        np.repeat(everyone, list(map(len, positions))), np.concatenate(positions), 1, 1
    )
    jobs[:, STREAM] = np.arange(len(jobs))
    sample, placed = Table(np.zeros(len(jobs)), device, np.float32), device.place(jobs)
    dtype, target = batch.step.gradient_dtype, Array(Name("output", "sample"), "float32", 1, True)
    gradient = precision.widen(Array(GRADIENT, precision.storage_dtype(dtype)).read(), dtype)
    program = assemble({target: gradient}, when=scalar(PRESENT, "int64") != 0, narrow=True)
    inputs = {GRADIENT: batch.gradients, PRESENT: batch.gradients.table.data}
    launch = device.bind(program, inputs | {target.name: sample.column(0 * everyone)})

    def take() -> torch.Tensor:
        launch(placed, 0)
        return sample.tensor.clone()

    return take
