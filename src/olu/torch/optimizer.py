"""A learner as a `torch.optim.Optimizer`."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.optim.optimizer import ParamsT

from olu.learners import Adam, Learner, MatrixLearner
from olu.learners.base import require
from olu.step.options import DECLARED, FIELDS, OURS
from olu.torch import _compat, distributed, routing
from olu.torch.describe import Description, describe
from olu.torch.engine.averages.buffers import Buffers
from olu.torch.engine.engine import Engine, Observer
from olu.torch.groups import NOTE, Group, Learners, learner_defaults, plain, refuse_idle_keys
from olu.torch.state import checkpoint, migration

type Params = ParamsT | torch.nn.Module


def takes_options[Init: Callable[..., None]](init: Init) -> Init:
    """Show the fields of `Options` in a constructor's signature, in place of its `**options`."""
    signature = inspect.signature(init)
    *named, rest = signature.parameters.values()
    named += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for name, field in DECLARED.items()
        if name not in signature.parameters
    ]
    named += [inspect.Parameter("process_group", rest.KEYWORD_ONLY, default=None)]
    named += [rest.replace(name="fields")] * ("learner" in signature.parameters)
    init.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return init


def rest_arguments(rest: Learner | None, rest_lr: float | None) -> dict[str, Any]:
    """Those that were given, for `defaults`."""
    return {k: v for k, v in {"rest": rest, "rest_lr": rest_lr}.items() if v is not None}


class OLU(torch.optim.Optimizer):
    """Online learning of updates: `w <- (1 - lr * weight_decay) * w + lr * learner.play(state)`.

    The learner's fields and these options are keys of `param_groups`, read at every step.

    Args:
        params: a module, or as for any torch optimizer its parameters, named or in groups. A list
            may have a module and groups, which then override it. A group may have a `learner` of
            its own, of any class, and say with "matrix" and "split" what its parameters are.
        learner: sees each coordinate's gradients as its losses.
        lr: a float or a one-element tensor.
        rest: with a matrix learner, the learner of all that is no matrix. By default, Adam.
        rest_lr: its rate. Its groups keep `lr`, with the ratio as their `lr_factor`.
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
        lr_factor: multiplies `lr`, and no scheduler changes it.
        products: the dtype of a matrix learner's: the "fastest", "bfloat16" or "float32".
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
        self,
        params: Params,
        learner: Learner,
        lr: float | torch.Tensor,
        *,
        rest: Learner | None = None,
        rest_lr: float | None = None,
        **options: Any,
    ) -> None:
        names = options.keys() & learner_defaults(learner).keys()
        if own := {name: plain(name, options.pop(name)) for name in names}:
            learner = dataclasses.replace(learner, **own)  # type: ignore[type-var]
        named = rest_arguments(rest, rest_lr)
        if named and not isinstance(learner, MatrixLearner):
            raise ValueError(
                f"{min(named)} is for a matrix learner, and {learner} steps everything"
            )
        self._start(params, learner, {"lr": lr, "learner": learner} | named, options)

    def _start(
        self, params: Any, learner: Learner, named: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """`named` has a constructor's own arguments, and `options` the others that it was given."""
        if unknown := sorted(options.keys() - {*DECLARED, "process_group"}):
            name = type(self).__name__
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
        self._engine = Engine(Learners(learner), _new_sparse_batch)
        self._given = {name: options[name] for name in OURS if name in options}
        defaults = {"lr": None} | learner_defaults(learner)
        defaults |= {name: field.default for name, field in FIELDS.items()}
        models, params = routing.unpacked(params)
        self._engine.routes, buffers = routing.routes(models), Buffers(models)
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

    def describe(self) -> Description:
        """A table of each parameter's name, learner, shape as a matrix and bytes of state."""
        return describe(self.param_groups, self._engine.groups(self), self._engine.routes)

    def eval(self) -> Self:
        """Put the average, or with uniform queries the iterate, into the model until `train()`."""
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Put the training weights back, exactly, but keep any that were written in eval mode."""
        self._engine.set_mode(self, mode)
        return self

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It may set any option or field of the learner, or give a whole `learner`.

        A matrix learner's group becomes several, if it has other parameters or several layouts.
        """
        if not isinstance(param_group, dict) or isinstance(param_group["params"], set):
            return super().add_param_group(param_group)  # which says what is wrong
        self._engine.routes = (
            routing.routes(routing.unpacked([param_group])[0]) | self._engine.routes
        )
        if not isinstance(param_group.get("learner") or self.learner, MatrixLearner):
            return self._add(param_group)
        first, *others = routing.sort(
            self._marked(param_group), self._engine.routes, self._as_matrix, self._as_rest
        ) or [{}]
        count, given = len(self.param_groups), dict(param_group)
        param_group.update(first)  # the user's own dict stays a group, as in torch
        try:
            for group in (param_group, *others):
                self._add(group)
        except Exception:
            del self.param_groups[count:]
            param_group.clear()
            param_group.update(given)
            raise

    def _marked(self, group: dict[str, Any]) -> dict[str, Any]:
        """A group as it is routed. A preset may say what its bare parameters are."""
        return group

    def _as_matrix(self, route: routing.Route) -> dict[str, Any]:
        """The keys that a preset gives a matrix, unless its group has them."""
        return {}

    def _as_rest(self, route: routing.Route) -> dict[str, Any]:
        """The keys of a group whose parameters a matrix learner leaves to another."""
        rest, factor = self.defaults.get("rest") or Adam(), self.defaults.get("lr_factor", 1.0)
        if (rest_lr := self.defaults.get("rest_lr")) is not None:
            require("rest_lr", rest_lr := plain("rest_lr", rest_lr), 0)
            require("with rest_lr, lr", lr := plain("lr", self.defaults["lr"]), 0, ends="()")
            factor *= rest_lr / lr
        keys = learner_defaults(rest) | {"learner": rest, "lr_factor": factor}
        return keys | {"matrix": isinstance(rest, MatrixLearner) and (route.matrix or True)}

    def _add(self, param_group: dict[str, Any]) -> None:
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
        for _, param in routing.named(param_group) if group.rule.is_matrix else ():
            if not torch.nn.parameter.is_lazy(param):  # a rule that misuses a shape fails here
                label = f"a parameter of shape {tuple(param.shape)}"
                for block in group.matrices(param, label).blocks:  # type: ignore[union-attr]
                    group.variant(block.shape)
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
        # A copy steps all its matrices itself: it has no process group.
        ours["routes"] = {
            p: route._replace(replicas=None) for p, route in self._engine.routes.items()
        }
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For copies, and for torch's loader, which a wrapper may call in place of ours."""
        state = migration.of_pickle(state, checkpoint.VERSION, with_learner=type(self) is OLU)
        if is_copy := "learners" in state:
            self._engine = Engine(state.pop("learners"), _new_sparse_batch)
            self._engine.clipping.skipped = state.pop("skipped_steps")
            self._engine.buffers = state.pop("buffers", None)
            self._engine.routes = state.pop("routes", {})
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
