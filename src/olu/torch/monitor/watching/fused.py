"""Measure an olu optimizer's steps, inside its kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from olu.compile.names import GRADIENT, LR, PRESENT, Name
from olu.compile.step import Measures
from olu.kernels.program import STREAM, Array, assemble, scalar, split_jobs
from olu.step import precision
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.clipping import Clipping
from olu.torch.engine.matrices.replicas import ReplicatedMatrices
from olu.torch.engine.plan import Plan
from olu.torch.engine.tables.devices import Table
from olu.torch.monitor import measures
from olu.torch.monitor.history import MAXIMA, TERMS
from olu.torch.monitor.pending import Pending, Piece, over_shards
from olu.torch.monitor.roster import Roster, gradient_part, part, wide
from olu.torch.monitor.watching.inspector import Inspector
from olu.torch.monitor.watching.sampling import Sampler
from olu.torch.optimizer import OLU


class FusedWatcher:
    """The optimizer's `Observer`. `on_moving` hears which columns are about to change."""

    def __init__(
        self,
        optimizer: OLU,
        roster: Roster,
        pending: Pending,
        inspector: Inspector,
        on_moving: Callable[..., None],
    ) -> None:
        self._optimizer, self._roster, self._pending = optimizer, roster, pending
        self._inspector, self._on_moving = inspector, on_moving
        self._plan: Plan | None = None
        self._readers: list[_Reader] = []
        self._replicated: list[_Reader] = []
        self.uniform = all(group["query"] == "uniform" for group in optimizer.param_groups)
        """Whether every gradient so far was taken at a uniform query point."""
        optimizer.observer = self

    def before_step(self, plan: Plan) -> Measures:
        if plan is not self._plan:
            self._readers = [_Reader(batch, self._roster, plan.clipping) for batch in plan.batches]
            self._replicated = [reader for reader in self._readers if reader.is_replicated]
            self._on_moving(c for reader in self._readers for c in reader.columns if c >= 0)
            self.uniform &= all(
                batch.step.options.query == "uniform" and not isinstance(batch, ReplicatedMatrices)
                for batch in plan.batches
            )
            history = self._pending.settled()
            for batch, reader in zip(plan.batches, self._readers, strict=True):
                history.has_ratio[reader.columns[reader.columns >= 0]] = batch.step.rule.is_ftrl
            matrices = [m for b in plan.batches if b.step.rule.is_matrix for m in b.members]
            self._inspector.spectra.choose(matrices)
            self._plan = plan
        self._inspector.start()
        for reader in self._replicated:
            reader.start()
        return measures.in_kernel

    def after_step(self, plan: Plan) -> None:
        terms, sample = [], []
        for reader in self._readers:
            terms.append(Piece(reader.columns, reader.terms()))
            sample.append(Piece(reader.sample_columns, reader.sample()))
        self._inspector.finish()
        self._pending.add(terms, sample)

    def close(self) -> None:
        if self._optimizer.observer is self:
            self._optimizer.observer = None
        self._plan, self._readers, self._replicated = None, [], []


class _Reader:
    """How a batch's results are read, and where they go."""

    def __init__(self, batch: Batch, roster: Roster, clipping: Clipping) -> None:
        self._clipping = clipping
        self.columns = roster.columns(batch.params)
        self.sample_columns = roster.sample_columns(self.columns)
        self.is_replicated = isinstance(batch, ReplicatedMatrices)
        self._batch, self._before = batch, list[torch.Tensor]()
        outputs = batch.outputs(measures.in_kernel)
        self._outputs = outputs.tensor
        self._tensor_of_each = Table(batch.tensor_of_each, batch.device).tensor
        self.terms: Callable[[], Any] = _copier(outputs)
        """`TERMS`, a column for each parameter."""
        if batch.step.rule.is_matrix:
            self.terms = lambda: over_shards(self._of_matrices(), batch.sums_over)
        elif batch.sums_over:
            self.terms = lambda: over_shards(self._outputs, batch.sums_over)
        self.sample: Callable[[], Any]
        if batch.has_dense_gradients and batch.device.backend != "eager":
            unknown = np.arange(0)
            positions = [roster.positions[c] if c >= 0 else unknown for c in self.columns]
            self.sample = _sampler(batch, positions)
        else:
            self.sample = Sampler(roster, self.columns.tolist(), batch.locals[0].weight.device)

    def start(self) -> None:
        """Other ranks step some of DDP's matrices, and may have no monitor. So compare weights."""
        self._before = [part(param).clone() for param in self._batch.params]

    def _of_matrices(self) -> torch.Tensor:
        """This rank's terms, from those of its blocks."""
        batch, blocks, tensors = self._batch, self._outputs, self._tensor_of_each
        terms = blocks.new_zeros(len(TERMS), len(batch.params))
        if isinstance(batch, ReplicatedMatrices):
            for at, (member, weight) in enumerate(zip(batch.members, self._before, strict=True)):
                if member.param.param.grad is not None:
                    terms[:, at] = self._compared(member, weight)
            self._before = []
            return terms.where(torch.as_tensor(self._clipping.is_taken), 0)
        terms.index_add_(1, tensors, blocks)
        for row in map(TERMS.index, MAXIMA):
            terms[row].zero_().scatter_reduce_(0, tensors, blocks[row], "amax")
        return terms

    def _compared(self, member: Member, weight: torch.Tensor) -> torch.Tensor:
        param, unscale = member.param.param, 1 / self._clipping.loss_scale
        gradient = wide(gradient_part(param).to_dense()) * unscale
        slope = gradient * (1 - 2 * member.group.numbers[Name("option", "maximize")])
        moved = measures.of_move(wide(weight), wide(part(param)) - weight, slope)
        sums = measures.summed(measures.of_gradient(gradient) | moved) | {"unscale": unscale}
        group, numbers = member.group, member.group.numbers
        rate = numbers[LR] if group.device_lr is None else group.device_lr.reshape(())
        sums["lr"] = torch.ones_like(unscale) * rate * numbers[Name("option", "lr_factor")]
        return torch.stack([sums.get(name, 0 * unscale).to(unscale) for name in TERMS])


def _copier(table: Table) -> Callable[[], Any]:
    return table.host.copy if table.tensor.is_cpu else table.tensor.clone


def _sampler(batch: Batch, positions: list[np.ndarray]) -> Callable[[], Any]:
    """One kernel in place of a torch call for each tensor. A missing gradient's sample is stale."""
    device, everyone = batch.device, np.arange(len(positions))
    jobs = split_jobs(
        np.repeat(everyone, list(map(len, positions))), np.concatenate(positions), 1, 1
    )
    jobs[:, STREAM] = np.arange(len(jobs))
    sample, placed = Table(np.zeros(len(jobs)), device, np.float32), device.place(jobs)
    dtype, target = batch.step.dtypes.gradient, Array(Name("output", "sample"), "float32", 1, True)
    gradient = precision.widen(Array(GRADIENT, precision.storage_dtype(dtype)).read(), dtype)
    program = assemble({target: gradient}, when=scalar(PRESENT, "int64") != 0, narrow=True)
    inputs = {GRADIENT: batch.gradients, PRESENT: batch.gradients.table.data}
    launch = device.bind(program, inputs | {target.name: sample.column(0 * everyone)})
    copy = _copier(sample)

    def take() -> Any:
        launch(placed, 0)
        return copy()

    return take
