"""Optimizers for the best-known learners, with the signatures that people know."""

import math
from typing import Any

import torch

from olu import learners
from olu.torch import routing
from olu.torch.groups import plain
from olu.torch.optimizer import OLU, Params, rest_arguments, takes_options


def _check(name: str, value: Any, below: float = math.inf, key: str = "") -> None:
    """Refuse a value in torch's words, which callers may look for."""
    if isinstance(number := plain(key or name, value), bool) or not isinstance(number, float | int):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= number < below:
        raise ValueError(f"Invalid {name}: {number}. It must be in [0, {below}).")


class Adam(OLU):
    """`torch.optim.Adam`, fused: `olu.Adam` with the weight decay added to the gradient.

    It takes all of torch's arguments, and the options of `OLU`. `foreach`, `fused` and
    `capturable` change nothing, and `differentiable=True` is refused.

    >>> import olu, torch
    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = olu.torch.Adam(model.parameters(), lr=1e-3)
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    """

    @takes_options
    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        _check("learning rate", lr, key="lr")
        _check("epsilon value", eps)
        if not isinstance(pair := plain("betas", betas), tuple):
            raise TypeError(f"betas must be a pair, not {betas!r}")
        for at, beta in enumerate(pair):
            _check(f"beta parameter at index {at}", beta, below=1)
        _check("weight_decay value", weight_decay)
        named = {
            "lr": lr,
            "weight_decay": weight_decay,
            "maximize": maximize,
            # Tensors stay tensors, so that changes in place take effect.
            "betas": tuple(betas) if any(map(torch.is_tensor, betas)) else pair,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        self._start(params, learners.Adam(pair, plain("eps", eps), amsgrad), named, options)


class AdamW(Adam):
    """`torch.optim.AdamW`, fused: `w <- (1 - lr * weight_decay) * w + lr * olu.Adam().play(state)`.

    >>> import olu, torch
    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = olu.torch.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
    >>> model(torch.zeros(4)).sum().backward()
    >>> optimizer.step()
    >>> round(float(optimizer.grad_norm), 4)
    1.4142
    """

    @takes_options
    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable, fused=fused,
            differentiable=differentiable, **{"decoupled_weight_decay": True} | options,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as torch does, when it is given a checkpoint of Adam
            group["decoupled_weight_decay"] = True


class BetaFTRL(OLU):
    """The paper's optimizer: `olu.BetaFTRL`, with `lr` as its alpha and the options of `OLU`.

    The default `eps` brings a weight to rest once its gradients have stopped; with 0 it never is.

    >>> import olu, torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> optimizer = olu.torch.BetaFTRL([w], lr=0.5, beta=0.9)
    >>> w.grad = torch.tensor([4.0])
    >>> optimizer.step()
    >>> w.tolist()
    [-0.5]
    """

    @takes_options
    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor,
        beta: float = 0.9,
        eps: float = 1e-8,
        *,
        beta2: float | None = None,
        clip: float | None = None,
        **options: Any,
    ) -> None:
        self._start(params, learners.BetaFTRL(beta, beta2, clip, eps), {"lr": lr}, options)


class Muon(OLU):
    """`torch.optim.Muon`, with batched products: `olu.Muon`, and the options of `OLU`.

    Given parameters, all must be matrices, as in torch. Given a module, it steps the embeddings and
    the vectors with Adam, at `rest_lr`.

    >>> import olu, torch
    >>> model = torch.nn.Linear(4, 2)
    >>> print(olu.torch.Muon(model).describe())
    parameter  learner  matrix  state, bytes
    weight     Muon     2 x 4             40
    bias       Adam                       24
    all                                   64
    """

    @takes_options
    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        rest: learners.Learner | None = None,
        rest_lr: float | None = None,
        **options: Any,
    ) -> None:
        fields = momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        named = {"lr": lr, "weight_decay": weight_decay} | rest_arguments(rest, rest_lr)
        self._start(params, learners.Muon(*plain("a setting", fields)), named, options)

    def _marked(self, group: dict[str, Any]) -> dict[str, Any]:
        params = [param for _, param in routing.named(group)]
        if "matrix" in group or any(param in self._engine.routes for param in params):
            return group
        if (shape := next((param.shape for param in params if param.ndim != 2), None)) is not None:
            raise ValueError(
                f"Muon only supports 2D parameters whereas we found a parameter with size: "
                f"{shape}. Give it the module, and it steps the others with Adam."
            )
        return group | {"matrix": True}


class MatrixFTRL(OLU):
    """One optimizer for a whole model: `olu.MatrixFTRL` on its matrices, and Adam on the rest.

    In a model of width `n`, the matrices' rate is `lr * (128 / max(n, 32))^0.75`, so that one `lr`
    suits any width. Tables get 0.4 of that, and vectors a quarter of `lr` and no decay. `rest_lr`
    replaces the rates of tables and vectors, and a group's `lr_factor` any of them.

    >>> import olu, torch
    >>> model = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 2))
    >>> optimizer = olu.torch.MatrixFTRL(model)
    >>> model(torch.arange(3)).sum().backward()
    >>> optimizer.step()
    """

    @takes_options
    def __init__(
        self,
        model: Params,
        lr: float | torch.Tensor = 0.035,
        weight_decay: float = 0.03,
        *,
        momentum: float = learners.MatrixFTRL.momentum,
        optimism: float = learners.MatrixFTRL.optimism,
        rate: float = learners.MatrixFTRL.rate,
        damping: float = learners.MatrixFTRL.damping,
        block: int = learners.MatrixFTRL.block,
        rest: learners.Learner | None = None,
        rest_lr: float | None = None,
        **options: Any,
    ) -> None:
        learner = learners.MatrixFTRL(
            *plain("a setting", (momentum, optimism, rate, damping, block))
        )
        named = {"lr": lr, "weight_decay": weight_decay} | rest_arguments(rest, rest_lr)
        self._start(model, learner, named, options)

    def _as_matrix(self, route: routing.Route) -> dict[str, Any]:
        return {"lr_factor": self.defaults.get("lr_factor", 1.0) * _for_width(route)}

    def _as_rest(self, route: routing.Route) -> dict[str, Any]:
        keys = super()._as_rest(route)
        if "rest" not in self.defaults:
            keys["betas"] = 0.8, 0.98
        if "rest_lr" not in self.defaults:
            keys["lr_factor"] *= 0.4 * _for_width(route) if route.is_table else 0.25
        return keys if route.is_table else keys | {"weight_decay": 0.0}


def _for_width(route: routing.Route) -> float:
    """The power is fitted: it lies between a random update's 0.5 and an aligned one's 1."""
    return (128 / max(route.width or 128, 32)) ** 0.75
