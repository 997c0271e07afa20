"""Section 4.2: sparse classification with the hinge loss, and Figures 1 and 2."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from olu.analysis import bounds, regret
from olu.analysis.play import play
from olu.analysis.streams import Hinge
from olu.experiments.paper.claims import Check, Claim, Correction, exponent, near, same
from olu.learners import SGD, AdaGrad, BetaFTRL
from olu.report import plots
from olu.report.page import Table

TITLE = "Sparse classification"
_PROBLEM = Hinge()
_LAMBDA = _PROBLEM.penalty
_SEEDS, _ROUNDS, _EVERY, _LR, _BETA = 5, 10_000, 100, 0.01, 0.99
_ALPHA = _LR * (1 - _BETA) / math.sqrt(1 - _BETA**2)
_ADAM, _UNDISCOUNTED = f"Adam, β = {_BETA}", "Adam, β = 1"
_PANELS = "Left", "Right"


def claims() -> Iterator[Claim]:
    yield _figure_1()
    yield _figure_2()
    yield _gradients()
    yield _no_momentum()
    yield _totals()


def _figure_1() -> Claim:
    x = np.arange(-100, 301) / 100
    loss = _PROBLEM.hinge(x)
    with plots.panels(1, height=2.4) as (axes,):
        axes.plot(x, loss)
        axes.plot(x[loss.argmin()], loss.min(), "o", color="C1", ms=6)
        axes.set(xlabel="x", ylabel="loss", ylim=0)
        plot = plots.embed(axes, f"Figure 1: the regularised hinge loss at λ = {_LAMBDA}.")
    return Claim(
        "figure-1",
        "Figure 1",
        "The regularised hinge loss is convex, and least at x = 1",
        [r"\ell(x)=\max(0,1-x)+\lambda|x|,\qquad F(w)=\dfrac{1}{d}\sum_{i=1}^d\ell(c_i w_i)"],
        f"(4.3) on a grid of {len(x)} points.",
        [
            near("Where the loss is least", x[loss.argmin()], 1.0),
            near("The least loss, which is λ", loss.min(), _LAMBDA),
            Check("Least second difference", np.diff(loss, 2).min(), low=-1e-12),
        ],
        exhibits=[plot],
    )


def _figure_2_runs() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """F by (record, panel, seed): with 0.01 as Adam's gamma, and as its alpha."""
    scales = np.ones((2, _SEEDS, len(_PROBLEM.scales)))
    scales[1] = np.random.default_rng(0).uniform(0, 2, scales.shape[1:])
    readings, rates = Hinge([scales, scales]), np.reshape([_ALPHA, _LR], (2, 1, 1, 1))
    # The runs that may cross go on to twice the horizon.
    adam = readings.train(BetaFTRL(_BETA), rates, 2 * _ROUNDS, every=_EVERY)
    undiscounted = readings.train(BetaFTRL(1.0), rates, _ROUNDS, every=_EVERY)
    sgd = Hinge(scales).train(SGD(), _LR, 2 * _ROUNDS, every=_EVERY)
    gamma, alpha = (
        {_ADAM: adam[:, i], "SGD": sgd, _UNDISCOUNTED: undiscounted[:, i]} for i in range(2)
    )
    return gamma, alpha


def _draw_figure_2(pair: list[Any], runs: dict[str, np.ndarray]) -> None:
    """Both panels, on a pair of axes."""
    rounds = np.arange(0, _ROUNDS + 1, _EVERY)
    titles = r"$z_i=e_i$", r"$z_i=c_i e_i$, with $c_i$ uniform on [0, 2]"
    for panel, axes in enumerate(pair):
        for name, history in runs.items():
            seeds = history[: len(rounds), panel]
            axes.plot(rounds, seeds.mean(axis=1), label=name)
            axes.fill_between(rounds, seeds.min(axis=1), seeds.max(axis=1), alpha=0.2, lw=0)
        axes.axhline(_LAMBDA, color=plots.GREY, ls=":", label="optimum")
        axes.set(title=titles[panel], xlabel="round")
    pair[0].set(ylabel="training loss, F")
    pair[0].legend()


def save_figure_2(path: str) -> None:
    """Figure 2 on its own, as an image."""
    with plots.panels(2, sharey=True) as pair:
        _draw_figure_2(pair, _figure_2_runs()[0])
        pair[0].figure.savefig(path, dpi=110)


def _figure_2() -> Claim:
    runs, as_alpha = _figure_2_runs()
    end = _ROUNDS // _EVERY
    with plots.panels(2, sharey=True) as pair:
        _draw_figure_2(pair, runs)
        plot = plots.embed(pair[0], f"Figure 2: the mean and the range of {_SEEDS} seeds.")
    rows = [
        *([name, _ROUNDS, *history[end].mean(axis=1)] for name, history in runs.items()),
        *([name, 2 * _ROUNDS, *runs[name][-1].mean(axis=1)] for name in (_ADAM, "SGD")),
        *(
            [f"{name}, with α = {_LR}", _ROUNDS, *as_alpha[name][end].mean(axis=1)]
            for name in (_ADAM, _UNDISCOUNTED)
        ),
    ]
    behind = runs["SGD"][:, 0].mean(axis=1) >= runs[_ADAM][:, 0].mean(axis=1)
    crossing = (
        f"SGD has not caught up by round {2 * _ROUNDS:,}."
        if behind[-1]
        else f"The order depends on the horizon: on the left, SGD is ahead from round "
        f"{(np.flatnonzero(behind)[-1] + 1) * _EVERY:,} on."
    )
    return Claim(
        "figure-2",
        "Figure 2",
        "On sparse data, Adam with β < 1 beats both SGD and Adam with β = 1",
        [r"\alpha=\gamma\,(1-\beta)\,/\sqrt{1-\beta^2}"],
        f"The paper gives no β and no horizon, and does not say if its learning rate of {_LR} is α "
        f"or γ. Here it is γ at β = {_BETA}, so α = {_ALPHA:.3g} for both Adams, and the horizon "
        f"is {_ROUNDS:,} rounds. Read as α, it makes Adam overshoot. {crossing}",
        [
            Check(
                f"{side}: Adam's worst seed, against the best of {rival}",
                runs[_ADAM][end, panel].max(),
                high=runs[rival][end, panel].min(),
            )
            for panel, side in enumerate(_PANELS)
            for rival in ("SGD", _UNDISCOUNTED)
        ],
        exhibits=[plot, Table(["Optimizer", "Rounds", *_PANELS], rows, "The mean of F.", [0])],
    )


def _gradients() -> Claim:
    w, h = np.array([0.5, 1.5]), 1e-3
    slopes = (_PROBLEM.hinge(w + h) - _PROBLEM.hinge(w - h)) / (2 * h)
    printed = np.array([1 - _LAMBDA, -_LAMBDA])
    return Claim(
        "hinge-gradients",
        "(4.5)",
        "A coordinate's gradient is sparse, and changes sign once the weight passes 1",
        [
            r"g_t=-(1-\lambda)\,\mathbb{I}[i(t)=1]\ \ \mathrm{before}\ \tau,\qquad "
            r"g_t=\lambda\,\mathbb{I}[i(t)=1]\ \ \mathrm{after}"
        ],
        "Central differences of the loss at w = 0.5 and w = 1.5.",
        [
            near("Slope below 1", slopes[0], -printed[0]),
            near("Slope above 1", slopes[1], -printed[1]),
            same("Largest gap from the gradient that Figure 2 uses", _PROBLEM.slope(w), slopes),
        ],
        Correction(
            "misprint",
            "The gradient is 1 − λ, and then −λ.",
            "Both signs are flipped.",
            [Check("Largest printed gradient / true slope", (printed / slopes).max(), high=0.0)],
        ),
    )


def _sparse_stream(rounds: int, runs: int, dimension: int) -> np.ndarray:
    """(4.5), with tau half way."""
    slopes = _PROBLEM.slope(np.where(np.arange(rounds) < rounds // 2, 0.5, 1.5))
    return slopes[:, None] * (
        np.random.default_rng(dimension).random((rounds, runs)) < 1 / dimension
    )


def _no_momentum() -> Claim:
    dimensions, checks = np.array([4, 8, 16, 32]), []
    games = [_sparse_stream(20_000, 64, d) for d in dimensions]
    for learner in (SGD(), AdaGrad()):
        sizes = [np.abs(g * play(learner, g)[:-1]).mean() for g in games]
        name = type(learner).__name__
        checks.append(Check(f"{name}: largest d² E|gΔ|", (dimensions**2 * sizes).max(), high=1.0))
        if name == "SGD":  # AdaGrad's step size depends on d too.
            checks.append(near("SGD: exponent of d", exponent(dimensions, sizes), -2.0, 0.1))
    return Claim(
        "sparse-without-momentum",
        "(4.7)",
        "Without momentum, a round gains only if the same coordinate comes twice in a row",
        [r"\mathbb{E}\,|g_t\Delta_{t-1}|\leq 1/d^2"],
        f"The stream (4.5) for d from {dimensions[0]} to {dimensions[-1]}, at learning rate 1.",
        checks,
    )


def _totals() -> Claim:
    rounds, runs, d = 100_000, 16, 10
    g, tau = _sparse_stream(rounds, runs, d), rounds // 2
    adam = play(BetaFTRL(bounds.tuned_beta_clipped(rounds, 2.0), clip=1.0), g)
    total = regret.static(g, adam, 0.0) / runs
    undiscounted = regret.static(g, play(BetaFTRL(1.0, clip=1.0), g), 0.0) / runs
    printed = (1 - _LAMBDA) * tau + _LAMBDA * (rounds - tau)
    u = np.random.default_rng(0).uniform(-1, 1, g.shape)
    left = ((g * u).sum() + regret.dynamic(g, adam, u)) / runs
    return Claim(
        "sparse-totals",
        "(4.6) and after",
        "On that stream Adam gains on both sides of τ, and β = 1 only before it",
        [
            r"\sum_t g_t u_{t-1}+R_T=\sum_t g_t\Delta_{t-1}",
            r"\mathrm{Adam:}\ -\dfrac{(1-\lambda)\tau+\lambda(T-\tau)}{d}+o(T),\qquad"
            r"\beta=1\mathrm{:}\ \geq-\dfrac{(1-\lambda)\tau}{d}",
        ],
        f"The mean of {runs} runs of {rounds:,} rounds, with d = {d}, τ = T/2 and updates clipped "
        "to [−1, 1].",
        [
            same("Gap between the sides of (4.6)", left, total),
            near("Adam's total / the corrected total", -total / (printed / d), 1.0, 0.05),
            Check(
                "β = 1: total / its corrected limit",
                -undiscounted / ((1 - _LAMBDA) * tau / d),
                high=1.0,
            ),
        ],
        Correction(
            "substance",
            "The totals have no d in them.",
            "A coordinate is drawn once in d rounds, so both totals have a factor 1/d.",
            [
                Check(
                    "The most that any learner can gain / Adam's printed total",
                    np.abs(g).sum() / runs / printed,
                    high=0.5,
                )
            ],
        ),
    )
