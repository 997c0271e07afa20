"""An optimizer's running parts: its plans, its lock and its mode."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from olu.compile.step import TRAINING_WEIGHT, Measures
from olu.step.update import has_own_output
from olu.torch import _compat, distributed
from olu.torch.engine.batch import Batch
from olu.torch.engine.clipping import Clipping
from olu.torch.engine.plan import Plan
from olu.torch.groups import NOTE, Group, Learners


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
        self.clipping, self.training, self.lock = Clipping(), True, threading.RLock()
        self.observer: Observer | None = None
        # By their parameters. DeepSpeed steps its groups in turn, so it needs one for each.
        self.plans: dict[tuple, Plan] = {}
        self.last_groups: list[dict] = []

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
        with self.lock, _compat.plain_tensors(), _compat.no_inference_mode(), _compat.no_autocast():
            plan = self._held_plan(optimizer)
            try:
                measures = self.observer.before_step(plan) if self.observer else None
                plan.step(measures, loss_scale, found_inf)
                if self.observer:
                    self.observer.after_step(plan)
            finally:
                plan.release()

    @_compat.uncompiled
    def set_mode(self, optimizer: Optimizer, training: bool) -> None:
        if training == self.training:  # the Hugging Face Trainer asks at every step
            return
        with self.lock, _compat.no_inference_mode(), _compat.no_autocast(), torch.no_grad():
            (self._train if training else self._eval)(optimizer)
            self.training = training

    def _eval(self, optimizer: Optimizer) -> None:
        if not any(has_own_output(group.options, group.rule) for group in self.groups(optimizer)):
            return
        state = optimizer.state
        self.catch_up(optimizer)
        with _compat.plain_tensors():
            plan = self._held_plan(optimizer, gradients=False)
            try:
                batches = [b for b in plan.batches if has_own_output(b.step.options, b.step.rule)]
                # All copies first: memory may run out, and parameters may overlap.
                spares = {param: param.detach().clone() for b in batches for param in b.params}
                distributed.drop_gathered_copies(spares)
                for param, spare in spares.items():
                    state[param][TRAINING_WEIGHT] = spare
                for batch in batches:
                    batch.apply(batch.step.output[-1])
            finally:
                plan.release()

    def _train(self, optimizer: Optimizer) -> None:
        state = optimizer.state
        params = [p for p, e in state.items() if isinstance(e, dict) and TRAINING_WEIGHT in e]
        distributed.drop_gathered_copies(params)
        for param in params:
            param.detach().copy_(state[param][TRAINING_WEIGHT])
            del state[param][TRAINING_WEIGHT]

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
        try:
            if not plan.refresh(optimizer.param_groups):
                return False
        except KeyError:  # `groups` puts it back, or names it
            return False
        is_complete = gradients or not any(map(optimizer.state.get, plan.idle))
        return is_complete and plan.hold(optimizer.state, gradients)

    def _new_plan(self, optimizer: Optimizer, everyone: bool) -> Plan:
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
            return Plan(optimizer, groups, self.clipping, self._sparse_batch, everyone)
