"""An optimizer's running parts: its plans, its lock and its mode."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from olu.compile.step import Measures
from olu.step.update import has_own_output
from olu.torch import _compat, distributed
from olu.torch.engine.atomic import Atomic
from olu.torch.engine.averages import modes
from olu.torch.engine.averages.buffers import Buffers
from olu.torch.engine.batch import Batch
from olu.torch.engine.clipping import MOST_SKIPS, Clipping
from olu.torch.engine.plan import Plan
from olu.torch.engine.tables.devices import is_capturing, refuse_new_in_capture
from olu.torch.groups import NOTE, Group, Learners, labelled
from olu.torch.state.checkpoint import in_eval_mode


class Observer(Protocol):
    """Takes measures inside the step's kernels."""

    def before_step(self, plan: Plan) -> Measures | None:
        """The measures for this step, if any: the same object each time, as it keys the kernels."""

    def after_step(self, plan: Plan) -> None:
        """Read them from the outputs of each batch's last sweep."""


class Engine:
    """One object, so that wrappers which forward attributes, as Lightning's does, share it all."""

    def __init__(self, learners: Learners, sparse_batch: Callable[..., Batch]) -> None:
        self.learners, self._sparse_batch = learners, sparse_batch
        self.clipping, self.training, self.atomic = Clipping(), True, Atomic()
        self.observer: Observer | None = None
        # By their parameters. DeepSpeed steps its groups in turn, so it needs one for each.
        self.plans: dict[tuple, Plan] = {}
        # A CUDA graph may be replayed at any time, and writes to its plan's tables and state.
        self.captured: dict[Plan, list[torch.UntypedStorage]] = {}
        self.last_groups: list[dict] = []
        self.partitioner = distributed.partitioner()  # the wrapper that is making the optimizer
        self.buffers: Buffers | None = None
        self.routes: dict[torch.Tensor, Any] = {}  # what modules say of their parameters
        self.versions: dict[int, int] = {}  # of the weights that eval() put in place, by id

    def groups(self, optimizer: Optimizer) -> list[Group]:
        """The groups as they are now. A wrapper that loaded torch's may have left keys out."""
        for group, last in zip(optimizer.param_groups, self.last_groups, strict=False):
            if NOTE not in group:
                group.update({k: v for k, v in last.items() if k not in group})
        self.last_groups = list(optimizer.param_groups)
        return [Group(self.learners, group) for group in optimizer.param_groups]

    def catch_up(self, optimizer: Optimizer) -> None:
        """Bring the rows of lazy embeddings up to date."""
        for group in optimizer.param_groups:
            for param in group["params"]:
                if history := getattr(param, "lazy_history", None):
                    history.catch_up_all()

    @_compat.uncompiled
    def step(self, optimizer: Optimizer, loss_scale: Any, found_inf: Any) -> None:
        self.atomic(self._step, optimizer, loss_scale, found_inf)

    def _step(self, optimizer: Optimizer, loss_scale: Any, found_inf: Any) -> None:
        with _compat.plain_tensors(), _compat.no_inference_mode(), _compat.no_autocast():
            plan = self._held_plan(optimizer)
            try:
                measures = self.observer.before_step(plan) if self.observer else None
                plan.step(measures, loss_scale, found_inf)
                if self.observer and not is_capturing():  # which has measured nothing
                    self.observer.after_step(plan)
            finally:
                plan.release()
            if self.buffers:
                self.buffers.average(optimizer, self.clipping.is_taken)
        if self.clipping.may_skip:
            _compat.tell_accelerate(lambda: not self.clipping.is_taken)
            if self.clipping.is_stuck():
                raise RuntimeError(self._why_stuck(optimizer))

    def _why_stuck(self, optimizer: Optimizer) -> str:
        cause = "The gradients' norm is not finite, or GradScaler's scale has fallen to 0"
        for _, param, label in labelled(optimizer.param_groups, self.routes):
            gradient = param.grad if param.grad is None else distributed.local(param.grad)
            if gradient is not None and not (gradient * 0).sum().isfinite():
                cause = f"The gradient of {label} has an inf or NaN"
                break
        return f"the last {MOST_SKIPS} steps were all skipped. {cause}."

    @_compat.uncompiled
    def set_mode(self, optimizer: Optimizer, training: bool) -> None:
        if training != self.training:  # the Hugging Face Trainer asks at every step
            self.atomic(self._set_mode, optimizer, training)

    def _set_mode(self, optimizer: Optimizer, training: bool) -> None:
        state = optimizer.state
        if training == self.training:  # another thread was first
            return
        swaps = (has_own_output(group.options, group.rule) for group in self.groups(optimizer))
        if in_eval_mode(state) if training else any(swaps):
            if self.partitioner:
                raise RuntimeError(
                    f"under {self.partitioner} this optimizer has only some of the parameters, so "
                    "eval() cannot put a whole model in place. Use DDP or fully_shard."
                )
            self.catch_up(optimizer)
            with _compat.plain_tensors(), _compat.no_inference_mode(), torch.no_grad():
                plan = self._held_plan(optimizer, gradients=False)
                try:
                    if training:
                        is_written = modes.to_train(plan, state, self.versions)
                    else:
                        self.versions = modes.to_eval(plan, state)
                finally:
                    plan.release()
                if self.buffers and training:
                    self.buffers.to_train(optimizer, restart=is_written)
                elif self.buffers:
                    self.buffers.to_eval(optimizer)
        self.training = training

    def _held_plan(self, optimizer: Optimizer, gradients: bool = True) -> Plan:
        """A plan for the tensors as they are now, which holds their memory."""
        groups, state = optimizer.param_groups, optimizer.state
        key = tuple([tuple(map(id, group["params"])) for group in groups])
        # It is put back only if all goes well: an error may leave its groups half read.
        plan = self.plans.pop(key, None)
        while True:
            try:
                if plan and self._holds(plan, optimizer, gradients):
                    self.plans[key] = plan
                    return plan
            except BaseException:
                plan.release()  # type: ignore[union-attr]
                raise
            if plan:
                plan.release()
            plan = None  # free its tables first
            # eval() gives a fresh optimizer its state, as a distributed checkpoint's template.
            plan = self._new_plan(optimizer, everyone=not (gradients or any(state.values())))

    def _holds(self, plan: Plan, optimizer: Optimizer, gradients: bool) -> bool:
        if is_capturing() and plan not in self.captured:
            plan.prepare_for_capture()
            values = (value for entry in optimizer.state.values() for value in entry.values())
            tensors = map(distributed.local, filter(torch.is_tensor, values))
            self.captured[plan] = [tensor.untyped_storage() for tensor in tensors]
        try:
            if not plan.refresh(optimizer.param_groups):
                return False
        except KeyError:  # `groups` puts it back, or names it
            return False
        is_complete = gradients or not any(map(optimizer.state.get, plan.idle))
        return is_complete and plan.hold(optimizer.state, gradients)

    def _new_plan(self, optimizer: Optimizer, everyone: bool) -> Plan:
        refuse_new_in_capture()
        self.catch_up(optimizer)
        own = {id(param) for group in optimizer.param_groups for param in group["params"]}
        self.plans = {
            key: plan
            for key, plan in self.plans.items()
            if plan.batches and all(own.isdisjoint(ids) for ids in key)
            if all(param in optimizer.state for batch in plan.batches for param in batch.params)
        }
        with torch.no_grad():
            groups = self.groups(optimizer)
            return Plan(optimizer, groups, self.clipping, self._sparse_batch, self.routes, everyone)
