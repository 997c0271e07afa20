"""Section 2: Adam is discounted FTRL."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from olu.analysis.play import play
from olu.experiments.paper.claims import Check, Claim, Correction, same
from olu.learners import OGD, Adam, BetaFTRL, ScaleFreeFTRL
from olu.report import plots

TITLE = "Optimizers as online learners"
_ROUNDS = np.arange(1, 61)
_GRADIENTS = np.sin(_ROUNDS / 6) + np.random.default_rng(0).normal(size=len(_ROUNDS))
_SOLVER = 1e-6  # A minimum found from values alone is good to about sqrt(rounding).


def claims() -> Iterator[Claim]:
    yield _adam_is_ftrl()
    yield _regulariser()
    yield _ogd_is_momentum()
    yield _proximal_ftrl()


def _argmin(objective: Callable[..., float], *arguments: Any) -> float:
    return float(minimize_scalar(objective, args=arguments, tol=1e-12).x)


def _ftrl_objective(x: float, eta: float, total: float) -> float:
    return x * x / (2 * eta) + total * x


def _torch_steps(optimizer: str, **options: Any) -> np.ndarray:
    """The moves of one weight under a `torch.optim` optimizer, in float64."""
    import torch

    weight = torch.zeros((), dtype=torch.float64)
    stepper, path = getattr(torch.optim, optimizer)([weight], **options), [0.0]
    for gradient in _GRADIENTS:
        weight.grad = torch.tensor(gradient)
        stepper.step()
        path.append(weight.item())
    return np.diff(path)


def _adam_is_ftrl() -> Claim:
    t, g, b1, b2 = _ROUNDS, _GRADIENTS, 0.9, math.sqrt(0.999)
    alpha = np.sqrt((1 - b2 ** (2 * t)) / (1 - b2**2)) * (1 - b1) / (1 - b1**t)
    etas = alpha * (b1 / b2) ** t / np.sqrt(np.cumsum((b2**-t * g) ** 2))
    totals = np.cumsum(b1**-t * g)
    solved = [_argmin(_ftrl_objective, *pair) for pair in zip(etas, totals, strict=True)]
    ages = t[:, None] - t
    formula = -alpha * (np.tril(b1**ages) @ g) / np.sqrt(np.tril(b2 ** (2 * ages)) @ g**2)
    adam = _torch_steps("Adam", lr=1.0, betas=(b1, b2**2), eps=0.0)
    with plots.panels(1, height=2.5) as (axes,):
        axes.plot(t, formula, label="formula (2.4)")
        axes.plot(t, solved, "o", mfc="none", ms=7, label="FTRL, solved numerically")
        axes.plot(t, adam, ".", color="black", label="torch.optim.Adam")
        axes.set(xlabel="round", ylabel="update")
        axes.legend()
        plot = plots.embed(axes, "Three ways to the same updates.")
    return Claim(
        "proposition-2.3",
        "Proposition 2.3",
        "FTRL on discounted gradients is Adam",
        [
            r"\Delta_t=\mathrm{argmin}_x\left[\dfrac{x^2}{2\eta_t}+\sum_{s=1}^t\beta_1^{-s}g_s x"
            r"\right]=-\alpha_t\,\dfrac{\sum_s\beta_1^{t-s}g_s}{\sqrt{\sum_s(\beta_2^{t-s}g_s)^2}}"
        ],
        f"On {len(t)} noisy gradients, with PyTorch's default betas and no eps. PyTorch's second "
        "beta is the square of the paper's, and its bias correction is part of the learning rate.",
        [
            same("Largest gap from (2.4): the argmin, by Brent's method", solved, formula, _SOLVER),
            same("Largest gap from (2.4): torch.optim.Adam", adam, formula),
            same(
                "Largest gap from (2.4): olu.BetaFTRL",
                alpha * play(BetaFTRL(b1, b2), g)[1:],
                formula,
            ),
        ],
        exhibits=[plot],
    )


def _regulariser() -> Claim:
    updates = play(ScaleFreeFTRL(), _GRADIENTS)[1:]
    pairs = list(zip(np.cumsum(_GRADIENTS**2) ** -0.5, np.cumsum(_GRADIENTS), strict=True))
    printed = [_argmin(_ftrl_objective, eta / 2, total) for eta, total in pairs]
    corrected = [_argmin(_ftrl_objective, eta, total) for eta, total in pairs]
    rescaled = [play(ScaleFreeFTRL(), scale * _GRADIENTS)[1:] for scale in (1e-200, 1e200)]
    return Claim(
        "scale-free-ftrl",
        "(2.2) and (A.1)",
        "Scale-free FTRL has a closed form, which ignores the scale of the losses",
        [
            r"\mathrm{argmin}_x\left[\dfrac{x^2}{2\eta_t}+\sum_{s=1}^t v_s x\right]"
            r"=-\alpha\,\dfrac{\sum_s v_s}{\sqrt{\sum_s v_s^2}}"
        ],
        "The argmin is solved numerically in each round.",
        [
            same("Largest gap between the argmin and the closed form", corrected, updates, _SOLVER),
            same("Largest change when the losses are scaled by 1e±200", rescaled, updates),
        ],
        Correction(
            "misprint",
            "(A.1) has the regulariser x² / η.",
            "It is x² / (2η), as in Section 2.",
            [
                Check(
                    "The printed argmin over the closed form", printed[-1] / updates[-1], high=0.51
                )
            ],
        ),
    )


def _ogd_is_momentum() -> Claim:
    beta, eta = 0.9, 0.1
    momentum = _torch_steps("SGD", lr=beta * eta, momentum=beta)
    return Claim(
        "ogd-is-momentum",
        "Section 2.1",
        "Online gradient descent on the updates is SGD with momentum",
        [r"\Delta_t=\beta\,(\Delta_{t-1}-\eta\,g_t)"],
        f"olu.OGD with β = {beta} and η = {eta}, against torch.optim.SGD with momentum β and "
        "learning rate βη.",
        [same("Largest gap between the updates", play(OGD(beta), _GRADIENTS, eta)[1:], momentum)],
    )


def _proximal_ftrl() -> Claim:
    t, g, b1, b2 = _ROUNDS, _GRADIENTS, 0.9, 0.999
    second = np.tril(b2 ** (t[:, None] - t)) @ g**2 * (1 - b2) / (1 - b2**t)
    scales = np.append(0, (1 - b1**t) * np.sqrt(second))
    curvatures = (scales[1:] - b1 * scales[:-1]) / (1 - b1)  # They add up to Adam's denominator.

    def objective(step: float, n: int, offsets: np.ndarray) -> float:
        """Of the step from the last iterate, which is `offsets` away from each anchor."""
        terms = g[:n] * step + curvatures[:n] / 2 * (step + offsets) ** 2
        return b1 ** (n - t[:n]) @ terms

    def iterates(moved: bool) -> np.ndarray:
        w = np.zeros(len(t) + 1)
        for n in t:
            w[n] = w[n - 1] + _argmin(objective, n, np.zeros(n) if moved else w[n - 1] - w[:n])
        return w

    adam = play(Adam((b1, b2), eps=0.0), g).cumsum()
    kept, moved = iterates(moved=False), iterates(moved=True)
    with plots.panels(1, height=2.5) as (axes,):
        axes.plot(adam, label="Adam")
        axes.plot(moved, "o", mfc="none", label="anchors moved to the last iterate")
        axes.plot(kept, label="proximal FTRL as defined")
        axes.set(xlabel="round", ylabel="weight")
        axes.legend()
        plot = plots.embed(axes, "The iterates on the same gradients, at learning rate 1.")
    return Claim(
        "proximal-ftrl",
        "Section 2.4",
        "Zheng and Kwok's proximal FTRL gives Adam only once its anchors are moved",
        [
            r"w_t=\mathrm{argmin}_w\sum_{s=1}^t\lambda_s\left(g_s w+\dfrac{Q_s}{2}(w-a_s)^2\right),"
            r"\qquad a_s=w_{s-1}\ \ \mathrm{or}\ \ a_s=w_{t-1}"
        ],
        "The weights λ fall geometrically with age, and the Q are chosen so that their weighted "
        "sum is Adam's denominator. Each argmin is solved numerically.",
        [
            same("Largest gap from Adam, with the anchors moved", moved, adam, _SOLVER),
            Check("Largest gap from Adam, as defined", np.abs(kept - adam).max(), low=1.0),
        ],
        exhibits=[plot],
    )
