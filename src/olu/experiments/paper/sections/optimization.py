"""Section 4: a learner's total loss is the optimizer's progress."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import quad

from olu.analysis import regret, streams
from olu.experiments.paper.claims import Check, Claim, Correction, exponent, near, same
from olu.experiments.paper.sections.rates import lower_bound_plays
from olu.learners import SGD, BetaFTRL, Learner
from olu.report import plots

TITLE = "From regret to optimization"
_RUNS, _ROUNDS = 20_000, 20
_SIGMAS = 4.0


def claims() -> Iterator[Claim]:
    yield _nonconvex()
    yield _convex()
    yield _lower_bound_totals()


class _Function(NamedTuple):
    value: Callable[[Any], Any]
    slope: Callable[[Any], Any]


_BUMPY = _Function(lambda w: w**2 / 4 + np.sin(3 * w), lambda w: w / 2 + 3 * np.cos(3 * w))
_BOWL = _Function(lambda w: w**2 / 2, lambda w: w)
_SOFT = _Function(lambda w: np.logaddexp(w, -2 * w), lambda w: 1 - 3 / (1 + np.exp(3 * w)))


def _sides(
    f: _Function, learner: Learner, lr: float, start: Any, s: np.ndarray, noise: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Both sides of (4.1) after each round, for query points `s` of shape (rounds, runs)."""
    rng, state = np.random.default_rng(0), learner.initial()
    gradients, updates = np.zeros(s.shape), np.zeros((len(s) + 1, s.shape[1]))
    w = start
    for t, fraction in enumerate(s):
        gradients[t] = f.slope(w + fraction * updates[t]) + noise * rng.normal(size=s.shape[1])
        state = learner.observe(state, gradients[t])
        w = w + updates[t]
        updates[t + 1] = lr * learner.play(state)
    u = rng.uniform(-lr, lr, s.shape)
    regrets = regret.dynamic(gradients, updates, u, per_coordinate=True, running=True)
    change = f.value(start + updates[:-1].cumsum(axis=0)) - f.value(start)
    return change, (gradients * u).cumsum(axis=0) + regrets


def _standard_error(samples: np.ndarray) -> Any:
    return samples.std(axis=-1, ddof=1) / math.sqrt(samples.shape[-1])


def _nonconvex() -> Claim:
    shape = _ROUNDS, _RUNS
    run = _BUMPY, BetaFTRL(0.8), 0.15, 2.4
    change, total = _sides(*run, np.random.default_rng(1).random(shape), noise=0.5)
    change_at_end, total_at_end = _sides(*run, np.ones(shape), noise=0.5)
    gap, gap_at_end = total[-1] - change[-1], total_at_end[-1] - change_at_end[-1]
    bar = _SIGMAS * _standard_error(gap)

    # On the bowl the total is linear in s, so s = 1/2 gives its mean.
    exact = _sides(_BOWL, SGD(), 0.5, 1.0, np.full((2, 1), 0.5))
    # As printed, each gradient solves g = 1 - s g / 2, as the first update is zero.
    mean, square = (quad(lambda s, k: (1 + s / 2) ** -k, 0, 1, args=(k,))[0] for k in (1, 2))
    printed_gap = (-mean / 2 + square / 8) - (-(mean**2) / 2)

    with plots.panels(2, height=2.8, sharey=True) as pair:
        rounds, titles = np.arange(1, _ROUNDS + 1), ["s uniform on [0, 1]", "s = 1"]
        for axes, title, left, right in zip(
            pair, titles, [change, change_at_end], [total, total_at_end], strict=True
        ):
            axes.plot(rounds, left.mean(axis=1), label="change in F")
            errors = _SIGMAS * _standard_error(right)
            axes.errorbar(rounds, right.mean(axis=1), errors, fmt="o", label="right side of (4.1)")
            axes.set(title=title, xlabel="round", xticks=rounds[4::5])
        pair[0].legend()
        plot = plots.embed(
            pair[0],
            f"Means with bars of {_SIGMAS:g} standard errors. The random point is essential.",
        )
    return Claim(
        "theorem-4.1",
        "Theorem 4.1",
        "With gradients at random points of each step, expected progress equals the total loss",
        [
            r"g_t=\mathrm{Grad}(w_{t-1}+s_t\Delta_{t-1}):\qquad\mathbb{E}\,F(w_T)-F(w_0)="
            r"\mathbb{E}\left[\sum_t\langle g_t,u_{t-1}\rangle+R_T\right]"
        ],
        f"{_RUNS:,} runs of {_ROUNDS} rounds of β-FTRL on the non-convex F(w) = w²/4 + sin 3w, "
        f"with noisy gradients and random comparators. F changes by {change[-1].mean():.3f} on "
        f"average. The error bar is {_SIGMAS:g} standard errors.",
        [
            Check("Mean gap between the sides, within its error bar", gap.mean(), -bar, bar),
            Check("The error bar over the change in F", bar / abs(change[-1].mean()), high=0.05),
            Check(
                "Control: the gap with s = 1, in standard errors",
                abs(gap_at_end.mean()) / _standard_error(gap_at_end),
                low=2 * _SIGMAS,
            ),
            same("Gap between the sides on the counterexample", *exact),
        ],
        Correction(
            "misprint",
            "The gradient of round t is taken along the update of round t, which depends on it.",
            "It is taken along the update of round t − 1. Even if the circle is solved, the "
            "printed form fails for F = w²/2 from w = 1, with Δ = −g/2 and T = 2.",
            [Check("Gap between the sides as printed, by quadrature", abs(printed_gap), low=1e-3)],
        ),
        [plot],
    )


def _convex() -> Claim:
    starts = np.linspace(-3, 3, 200)
    change, total = _sides(_SOFT, BetaFTRL(0.8), 0.15, starts, np.ones((50, len(starts))))
    left, right = (side[-1, 0] for side in _sides(_BOWL, SGD(), 0.5, 1.0, np.ones((2, 1))))
    return Claim(
        "theorem-4.1-convex",
        "Theorem 4.1, convex case",
        "For convex F, gradients at the end of each step bound the progress",
        [r"s_t=1:\qquad F(w_T)-F(w_0)\leq\sum_t\langle g_t,u_{t-1}\rangle+R_T"],
        f"β-FTRL on F(w) = log(exp(w) + exp(−2w)) with exact gradients, from {len(starts)} "
        f"starting points, after each round from 2 to {len(total)}.",
        [Check("Largest left side − right side", (change - total)[1:].max(), high=1e-12)],
        Correction(
            "substance",
            "For convex F, s = 1 suffices.",
            f"The equality becomes an inequality. On the counterexample above, the left side is "
            f"{left:g} and the right side is {right:g}.",
            [Check("Right side − left side", right - left, low=0.01)],
        ),
    )


def _lower_bound_totals() -> Claim:
    horizons = 4 ** np.arange(6, 10)
    each = []
    for rounds in horizons.tolist():
        losses = streams.lower_bound(rounds).losses
        each.append(
            {name: regret.static(losses, u, 0) for name, u in lower_bound_plays(losses).items()}
        )
    totals = {name: np.array([one[name] for one in each]) for name in each[0]}
    adam = totals["tuned β"]
    return Claim(
        "corollary-4.2",
        "Corollary 4.2",
        "On Theorem 3.3's stream, only Adam makes nearly all the progress there is",
        [
            r"\sum_t\langle g_t,\Delta_{t-1}\rangle=-T+o(T)\ \ \mathrm{for\ Adam},\quad\geq-3\ \ "
            r"\mathrm{without\ momentum},\quad\geq-\dfrac{T+3}{2}\ \ \mathrm{at}\ \beta=1"
        ],
        f"At horizons from {horizons[0]:,} to {horizons[-1]:,}, with β tuned by Corollary 3.4.",
        [
            near("Adam: total / T at the longest horizon", adam[-1] / horizons[-1], -1.0, 0.02),
            Check(
                "Adam: exponent of T in total + T", exponent(horizons, adam + horizons), high=0.72
            ),
            Check(
                "SGD and AdaGrad: least total", np.min([totals["SGD"], totals["AdaGrad"]]), low=-3
            ),
            Check("β = 1: least total + T/2", (totals["β = 1"] + horizons / 2).min(), low=-1.5),
        ],
    )
