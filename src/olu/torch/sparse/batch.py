"""A parameter with sparse gradients: the dense result, without a dense gradient."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from olu.compile.names import Name
from olu.compile.sparse.catch_up import derive, may_stay_zero
from olu.compile.step import Task
from olu.kernels.axes import MATRIX
from olu.kernels.program import COUNT, START, STREAM, split_jobs
from olu.ops import BLOCK
from olu.torch import _compat
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.tables.guards import address_of, is_sparse, storage_of
from olu.torch.engine.tables.launches import fold_jobs
from olu.torch.sparse import on_device
from olu.torch.sparse.coalesce import coalesce
from olu.torch.sparse.history import History
from olu.torch.sparse.lazy import ATOMIC, LazyParameter, LazyTensor, catch_up
from olu.torch.sparse.rows import row_jobs

_PATIENCE = 100  # full passes in a row over a lazy table, before a warning


class SparseBatch(Batch):
    """One parameter. Its untouched rows get zeros, now or, if it is lazy, when they are needed."""

    has_dense_gradients = False

    def __init__(
        self, device: Any, step: Any, members: Sequence[Member], entries: Sequence[dict], *rest: Any
    ) -> None:
        (entry,), self._is_lazy = entries, isinstance(members[0].param.param, LazyParameter)
        self._arrays = [name for name, word in step.words.items() if word.per]
        for name in self._arrays if self._is_lazy else ():
            entry[name].__class__ = LazyTensor
        super().__init__(device, step, members, entries, *rest)
        self._dense_jobs = split_jobs(0, 0, self.locals[0].size, device.job_size)
        self._history: History | None = None
        self._rows: Any = None  # in a lazy step, the only ones to visit
        self._full_passes, self._stack = 0, contextlib.ExitStack()

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        if self._is_lazy:
            self._stack.enter_context(ATOMIC.lock)
            self._stack.enter_context(_compat.not_intercepted())
        (local,), param, self._rows = self.locals, self.params[0], None
        gradient = param.grad
        if not (gradients and is_sparse(gradient, local)):
            self._use(self._dense_jobs[:0] if gradients and gradient is None else self._dense_jobs)
            return super().hold(state, gradients)
        if (gradient.shape, gradient.device) != (param.shape, param.device):  # type: ignore[union-attr]
            raise ValueError(f"the gradient of {local.label} has another shape or device than it")
        # Holding the memory would count as a view of it, so ask about those first.
        is_aliased = self._is_lazy and self._is_aliased(state.get(param, {}))
        if not super().hold(state, gradients=False):
            return False

        unit = BLOCK if any(word.per > 1 for word in self.step.words.values()) else 1
        dtype, size = getattr(torch, self.step.working), self.device.job_size
        summed: Any = coalesce if param.is_cpu else on_device.coalesce
        rows, width, sums = summed(gradient, dtype, unit, size, local.label)
        by_row = self._is_lazy and gradient.sparse_dim() == 1  # type: ignore[union-attr]
        if by_row and self._prepare_history(state[param], is_aliased):
            self._rows = rows
        self._use(self._jobs(rows, width), None if self._rows is None else len(rows) * width)
        sums = sums.to(getattr(torch, self.step.dtypes.gradient))
        self.point_at([sums], [storage_of(sums)], [address_of(sums)], None)
        return True

    def release(self) -> None:
        super().release()
        self._stack.close()

    def apply(self, task: Task) -> None:
        if self._rows is not None and self._history is not None:
            with self._history.stepping(self._rows):
                return super().apply(task)
        if self.tables.passes[MATRIX].work:
            catch_up(self.params[0])
        super().apply(task)

    def _jobs(self, rows: Any, width: int) -> Any:
        """For these rows in a lazy step, and else for all."""
        total, size, is_full = self.locals[0].size, self.device.job_size, self._rows is None
        if isinstance(rows, np.ndarray):
            jobs = row_jobs(rows, np.zeros_like(rows), 0, width, size)
            return _with_gaps(jobs, total, size, zeros_at=len(rows) * width) if is_full else jobs
        if is_full:
            return on_device.all_jobs(rows, width, total, size)
        return on_device.row_jobs(rows, on_device.is_first(rows), width, size)

    def _use(self, jobs: Any, work: int | None = None) -> None:
        tables = self.tables
        tables.passes[MATRIX].set(jobs, work)
        tables.folds[MATRIX].set(fold_jobs(len(jobs)), len(jobs))
        if len(jobs) > tables.room[MATRIX]:
            tables.room[MATRIX] = 2 * len(jobs)
            self._bound.clear()

    def _is_aliased(self, entry: Mapping[str, Any]) -> bool:
        """Whether a view, such as `weight.data`, or another process could read the memory."""
        tensors = [self.params[0], *map(entry.get, self._arrays)]
        return any(
            _compat.has_views(tensor) or (tensor.is_cpu and tensor.is_shared())
            for tensor in tensors
            if isinstance(tensor, LazyTensor)
        )

    def _prepare_history(self, entry: Mapping[Any, Any], is_aliased: bool) -> bool:
        """Whether this step can be lazy."""
        group, param = self.members[0].group, self.params[0]
        numbers = {Name("setting", name): value for name, value in group.settings.items()}
        if not group.options.decoupled_weight_decay:
            decay = Name("option", "weight_decay")
            numbers[decay] = group.numbers[decay]
        zeros = frozenset(name for name, value in numbers.items() if value == 0)
        # Reading these waits for a device. Of the built-in rules, only those with eps = 0 have any.
        zeros |= {name for name in may_stay_zero(self.step, zeros) if entry[name.key] == 0}
        precise = group.step(self.step.dtypes._replace(weight="float64", gradient="float64"))
        if (replay := derive(self.step, precise, zeros)) is None:
            return self._give_up("its learner, options or dtype allow no exact catch-up")
        if self._history is None or self._history.replay != replay:
            catch_up(param)
            self._history = History(self, [entry[name] for name in self._arrays], replay)
        elif param.lazy_history is not self._history:  # type: ignore[attr-defined]  # another's, if any
            catch_up(param)
        self._history.replay = replay  # an equal one is slow to compare
        if is_aliased:
            return self._give_up(
                "it is in shared memory, or something keeps a view of it or of its state, such as "
                "a state_dict() or the tensor given to from_pretrained. Keep a clone instead"
            )
        self._full_passes = 0
        return True

    def _give_up(self, reason: str) -> bool:
        self._full_passes += 1
        if self._full_passes == _PATIENCE:
            label = self.locals[0].label
            warnings.warn(f"steps visit every row of lazy {label}: {reason}", stacklevel=1)
        return False


def _with_gaps(jobs: np.ndarray, total: int, size: int, zeros_at: int) -> np.ndarray:
    """Add jobs that stream zeros to all other coordinates, and put all in the order of memory."""
    starts, ends = np.sort(jobs[:, START]), np.sort(jobs[:, START] + jobs[:, COUNT])
    after, before = np.insert(ends, 0, 0), np.append(starts, total)
    gaps = split_jobs(0, after, np.maximum(before - after, 0), size)
    gaps[:, STREAM] = zeros_at
    jobs = np.concatenate([jobs, gaps])
    jobs[:, COUNT] = np.minimum(jobs[:, COUNT], total - jobs[:, START])  # a last, partial block
    return jobs[np.argsort(jobs[:, START])]
