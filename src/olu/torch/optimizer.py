"""A learner as a `torch.optim.Optimizer`."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from olu.learners import Learner
from olu.learners.base import require
from olu.step.options import FIELDS, OURS
from olu.torch import _compat, distributed
from olu.torch.engine.buffers import Buffers
from olu.torch.engine.engine import Engine, Observer
from olu.torch.groups import NOTE, Group, Learners, learner_defaults, plain, refuse_idle_keys
from olu.torch.state import checkpoint, migration

Params: TypeAlias = ParamsT | torch.nn.Module
_Init = TypeVar("_Init", bound=Callable[..., None])


def takes_options(init: _Init) -> _Init:
    """Show the fields of `Options` in a constructor's signature, in place of its `**options`."""
    signature = inspect.signature(init)
    *named, rest = signature.parameters.values()
    named += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for name, field in FIELDS.items()
        if name not in signature.parameters
    ]
    named += [inspect.Parameter("process_group", rest.KEYWORD_ONLY, default=None)]
    named += [rest.replace(name="fields")] * ("learner" in signature.parameters)
    init.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return init


class OLU(torch.optim.Optimizer):
    """Online learning of updates: `w <- (1 - lr * weight_decay) * w + lr * learner.play(state)`.

    The learner's fields and these options are keys of `param_groups`, read at every step.

    Args:
        params: a module, or as for any torch optimizer its parameters, named or in groups. A
            group may have a `learner` of its own, of any class.
        learner: sees each coordinate's gradients as its losses.
        lr: a float or a one-element tensor.
        weight_decay: as in AdamW, or without `decoupled_weight_decay` added to the gradient.
        maximize: ascend instead.
        max_grad_norm: clip as `clip_grad_norm_` does, by the norm over all groups and shards, but
            leave `.grad` as it is. A step with an inf or NaN gradient is then skipped whole.
        query: where along each update the next gradient is taken: at its "end", at a "uniform"
            fraction (Theorem 4.1), or at an "exponential" multiple, which then is the update.
        ema: the decay of a bias-corrected average of the weights, which `eval()` puts in place.
            Given a module, its floating-point buffers are averaged too.
        state: "full", or "compact" or "8bit" to save memory.
        seed: of the rounding and the query points.
        rounding: of 16-bit weights, "stochastic" or "nearest". The latter loses small updates.
        process_group: ranks that hold other parameters of the model, as plain tensors. The norm is
            summed over them too.
        **fields: replace the learner's.

    >>> import olu, torch
    >>> w = torch.zeros(2, requires_grad=True)
    >>> optimizer = olu.torch.OLU([w], olu.BetaFTRL(beta=0.9), lr=0.5)
    >>> w.grad = torch.tensor([2.0, -0.25])
    >>> optimizer.step()
    >>> w.tolist()
    [-0.5, 0.5]
    """

    @takes_options
    def __init__(
        self, params: Params, learner: Learner, lr: float | torch.Tensor, **options: Any
    ) -> None:
        names = options.keys() & learner_defaults(learner).keys()
        if own := {name: plain(name, options.pop(name)) for name in names}:
            learner = dataclasses.replace(learner, **own)  # type: ignore[type-var]
        self._start(params, learner, {"lr": lr, "learner": learner}, options)

    def _start(
        self, params: Any, learner: Learner, named: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """`named` has a constructor's own arguments, and `options` the others that it was given."""
        if unknown := sorted(options.keys() - {*FIELDS, "process_group"}):
            name = type(self).__name__
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
        self._engine = Engine(Learners(learner), _new_sparse_batch)
        self._given = {name: options[name] for name in OURS if name in options}
        defaults = {"lr": None} | learner_defaults(learner)
        defaults |= {name: field.default for name, field in FIELDS.items()}
        if isinstance(params, torch.nn.Module):
            self._engine.names = {id(param): name for name, param in params.named_parameters()}
            buffers, params = Buffers(params), params.parameters()
            self._engine.buffers = buffers if buffers.places else None
        super().__init__(params, defaults | named | options)

    @_compat.hooks_if_any
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A closure runs first, for the result."""
        if not self._engine.training:
            raise RuntimeError("the optimizer is in eval mode: call optimizer.train() first")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        lent = self.__dict__  # GradScaler sets these two for the length of the step
        self._engine.step(self, lent.get("grad_scale"), lent.get("found_inf"))
        return loss

    @property
    def learner(self) -> Learner:
        """The learner as it was given. The groups have its current hyperparameters."""
        return next(iter(self._engine.learners.by_name.values()))

    @property
    def observer(self) -> Observer | None:
        """Where a `Monitor` attaches."""
        return self._engine.observer

    @observer.setter
    def observer(self, observer: Observer | None) -> None:
        self._engine.observer = observer

    @property
    def training(self) -> bool:
        """False between `eval()` and `train()`."""
        return self._engine.training

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """With `max_grad_norm`, the last step's gradient norm before clipping."""
        return self._engine.clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for an inf or NaN gradient."""
        return self._engine.clipping.skipped

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Claimed only where we must see the scale, since Lightning then refuses to clip.
        # GradScaler itself will not unscale float16 gradients.
        return any(
            group.get("max_grad_norm") is not None
            or any(p.dtype == torch.float16 for p in group["params"])
            for group in self.param_groups
        )

    def eval(self) -> Self:
        """Put the average, or with uniform queries the iterate, into the model until `train()`."""
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Put the training weights back, exactly, but keep any that were written in eval mode."""
        self._engine.set_mode(self, mode)
        return self

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It may set any option or field of the learner, or give a whole `learner`."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which says what is wrong
        learner = param_group.get("learner") or self.learner
        refuse_idle_keys(param_group, learner)
        given = self._given | {name: param_group[name] for name in OURS if name in param_group}
        note = checkpoint.note(self._engine.learners.add(learner), given)
        values = {} if learner is self.learner else learner_defaults(learner)
        values |= param_group | {NOTE: note}
        group = Group(self._engine.learners, self.defaults | values)
        if group.device_lr is None:
            require("lr", plain("lr", (self.defaults | values)["lr"]), 0)
        if group.clips:
            distributed.refuse_clipping(self._engine.partitioner)
        param_group.update(values)
        super().add_param_group(param_group)
        for name in checkpoint.ARGUMENTS:
            param_group.pop(name, None)
        self._engine.last_groups = list(self.param_groups)

    @_compat.uncompiled
    def state_dict(self) -> dict[str, Any]:
        """A checkpoint, which `torch.load` reads with `weights_only=True`.

        As in torch, it shares memory with the live state: save or copy it before the next step.
        """

        def finish(_: Any, saved: dict[str, Any]) -> None:
            checkpoint.finish(saved, self._engine.groups(self), self, self.skipped_steps)

        with self._engine.atomic.lock, self.register_state_dict_post_hook(finish, prepend=True):
            self._engine.catch_up(self)
            return super().state_dict()

    @_compat.uncompiled
    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint as `torch.optim.AdamW` writes it, from any storage format."""
        with self._engine.atomic.lock:
            self._engine.catch_up(self)
            return checkpoint.for_torch(super().state_dict(), self._engine.groups(self), self)

    @_compat.uncompiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a checkpoint of these learners, or of torch's Adam. A refusal changes nothing."""

        # torch's loader runs the user's hooks. It would round the state, but not under this key.
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            loaded = checkpoint.read(saved, self._engine.groups(self), self)
            groups = [{"params": group["params"]} for group in saved["param_groups"]]
            return {"state": {checkpoint.Loaded: loaded}, "param_groups": groups}

        with self.register_load_state_dict_pre_hook(read):
            self._engine.atomic(super().load_state_dict, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._engine.catch_up(self)
        ours = {"learners": self._engine.learners, "_given": self._given, "training": self.training}
        ours |= {"skipped_steps": self.skipped_steps, "buffers": self._engine.buffers}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For copies, and for torch's loader, which a wrapper may call in place of ours."""
        state = migration.of_pickle(state, checkpoint.VERSION, with_learner=type(self) is OLU)
        if is_copy := "learners" in state:
            self._engine = Engine(state.pop("learners"), _new_sparse_batch)
            self._engine.clipping.skipped = state.pop("skipped_steps")
            self._engine.buffers = state.pop("buffers", None)
        elif loaded := state["state"].get(checkpoint.Loaded):
            state = {"state": loaded.state, "param_groups": loaded.groups}
            self._engine.clipping.skipped = loaded.skipped
        else:
            checkpoint.refuse_rounded(state["state"], self._engine.groups(self), self)
        self._engine.training = state.pop("training", not checkpoint.in_eval_mode(state["state"]))
        self._engine.versions = {}  # the weights may be loaded next, which is no change to them
        defaults = dict(state["defaults"] if is_copy else self.defaults)
        super().__setstate__(state | {"state": defaultdict(dict, state["state"])})
        if "differentiable" not in defaults:  # torch adds it, and our constructor takes none
            del self.defaults["differentiable"]


def _new_sparse_batch(*args: Any) -> Any:
    from olu.torch.sparse.batch import SparseBatch  # a dense step needs none of it

    return SparseBatch(*args)
