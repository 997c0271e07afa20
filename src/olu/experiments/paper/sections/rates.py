"""Section 3.2 and appendix C: what momentum and discounting are worth, as rates in T and P."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from olu.analysis import bounds, regret, streams
from olu.analysis.play import play
from olu.experiments.paper.claims import Check, Claim, Correction, exponent, near, same
from olu.learners import OGD, SGD, AdaGrad, BetaFTRL
from olu.report import plots

TITLE = "Momentum and discounting"
_HORIZONS = 2 ** np.arange(13, 19)
_PARTS = 2 ** np.arange(3, 8)
_FEW, _LONG = 8, 2**18
_FIT = 0.05  # How far a fitted exponent may lie from the theory's.


def claims() -> Iterator[Claim]:
    yield _lower_bound()
    yield _clipped_rate()
    yield _ogd_rate()
    yield _unbounded_rate()
    yield _undiscounted_rate()


def lower_bound_plays(losses: np.ndarray) -> dict[str, np.ndarray]:
    """The updates of the baselines and of tuned β-FTRL, inside [-1, 1]."""
    beta = bounds.tuned_beta_clipped(max(len(losses), 4), path=2.0)
    return {
        "SGD": play(SGD(), losses),
        "AdaGrad": play(AdaGrad(), losses),
        "β = 1": play(BetaFTRL(1.0, clip=1.0), losses),
        "tuned β": play(BetaFTRL(beta, clip=1.0), losses),
    }


def _lower_bound() -> Claim:
    horizons = np.array([*range(4, 21), *4 ** np.arange(3, 9)])
    games = [streams.lower_bound(rounds) for rounds in horizons]
    each = [
        {
            name: regret.dynamic(s, u, s.comparators)
            for name, u in lower_bound_plays(s.losses).items()
        }
        for s in games
    ]
    regrets = {name: np.array([one[name] for one in each]) for name in each[0]}
    excess = [(s.losses * s.comparators + np.abs(s.losses)).max() for s in games]
    paths = [regret.path_length(s.comparators, per_coordinate=True) for s in games]
    norms = np.concatenate([np.linalg.norm(s.losses, axis=1) for s in games])
    v = streams.lower_bound(100).losses
    with plots.panels(1) as (axes,):
        for (name, values), style in zip(regrets.items(), ["s", "x", "-", "-"], strict=True):
            axes.loglog(
                horizons[horizons % 4 == 0],
                values[horizons % 4 == 0],
                style,
                mfc="none",
                ms=7,
                label=name,
            )
        axes.set(xlabel="rounds, T", ylabel="dynamic regret")
        axes.legend()
        plot = plots.embed(axes, "Only with both momentum and discounting is the regret sublinear.")
    return Claim(
        "theorem-3.3",
        "Theorem 3.3",
        "Without momentum, or without discounting, dynamic regret can be linear",
        [
            r"R_T\geq T-3\ \ \mathrm{without\ momentum},\qquad "
            r"R_T\geq(T-3)/2\ \ \mathrm{at}\ \beta=1"
        ],
        f"The paper's construction at {len(horizons)} horizons from 4 to {horizons[-1]:,}. Without "
        "momentum the regret is exactly 4⌊T/4⌋.",
        [
            *(
                Check(f"Least regret − T, {name}", (regrets[name] - horizons).min(), low=-3)
                for name in ("SGD", "AdaGrad")
            ),
            Check("Least regret − T/2, β = 1", (regrets["β = 1"] - horizons / 2).min(), low=-1.5),
            same(
                "Largest gap from 4⌊T/4⌋", [regrets["SGD"], regrets["AdaGrad"]], horizons // 4 * 4
            ),
            same("The comparator's largest loss above the round's best", excess, 0),
            Check("Longest path in a coordinate", np.max(paths), high=2),
            Check("Largest norm of a loss", norms.max(), high=1),
        ],
        Correction(
            "misprint",
            "The path length is at most 1 in each coordinate, and every loss has norm 1.",
            "The path goes from −1 to 1, so its length is 2. The norm is at most 1: where 4 does "
            "not divide T, the last losses are zero.",
            [
                Check(
                    "Share of the comparator's gain that any path of length 1 can reach",
                    regret.worst_case(v, 0 * v, 1.0, 1.0).regret / len(v),
                    high=0.99,
                ),
                Check("Smallest norm of a loss", norms.min(), high=0.99),
            ],
        ),
        [plot],
    )


class _Game(NamedTuple):
    """A comparator that flips between parts of equal length, and losses that it suits."""

    losses: np.ndarray
    comparators: np.ndarray
    path: float

    def regret(self, learner: Any, lr: float = 1.0) -> float:
        return regret.dynamic(self.losses, play(learner, self.losses, lr), self.comparators)


def _square(rounds: int, parts: int) -> _Game:
    losses = np.repeat((-1.0) ** np.arange(parts), rounds // parts)
    return _Game(losses, -losses, 2.0 * (parts - 1))


def _faint(rounds: int, parts: int) -> _Game:
    """Alternating losses, with a drift so faint that M stays near 1 for every beta."""
    signal, comparators, path = _square(rounds, parts)
    losses = (-1.0) ** np.arange(rounds) + signal * math.sqrt(parts / rounds)
    return _Game(losses, comparators, path)


class _Rates(NamedTuple):
    """Named quantities as the horizon grows, and as the path does."""

    by_horizon: dict[str, list[float]]
    by_path: dict[str, list[float]]

    def in_t(self, name: str, target: float) -> Check:
        return near(
            f"Exponent of T: {name}", exponent(_HORIZONS, self.by_horizon[name]), target, _FIT
        )

    def in_p(self, name: str, target: float) -> Check:
        return near(
            f"Exponent of P: {name}", exponent(2 * _PARTS - 1, self.by_path[name]), target, _FIT
        )

    def plot(self) -> plots.Plot:
        with plots.panels(2, height=2.9) as pair:
            sweeps = (_HORIZONS, "rounds, T"), (2 * _PARTS - 1, "path length + radius")
            for axes, series, (x, label) in zip(pair, self, sweeps, strict=True):
                for name, y in series.items():
                    style = "o--" if "bound" in name else "o-"
                    axes.loglog(x, y, style, label=name)
                axes.set(xlabel=label)
                axes.set_xticks(x[::2], [f"{tick:,}" for tick in x[::2]])
                axes.tick_params("x", which="minor", labelbottom=False)
            pair[0].figure.legend(handles=pair[0].lines, loc="outside upper center", ncols=4)
            return plots.embed(
                pair[0],
                f"Left: {_FEW - 1} switches. Right: {_LONG:,} rounds. Slopes are exponents.",
            )


def _measure(make: Callable[[int, int], _Game], measure: Callable[[_Game], dict]) -> _Rates:
    sweeps = (
        [measure(make(rounds, _FEW)) for rounds in _HORIZONS.tolist()],
        [measure(make(_LONG, parts)) for parts in _PARTS.tolist()],
    )
    return _Rates(*({name: [row[name] for row in rows] for name in rows[0]} for rows in sweeps))


def _under_bound(rates: _Rates, actual: str = "regret", bound: str = "bound") -> Check:
    ratios = [np.divide(series[actual], series[bound]).max() for series in rates]
    return Check("Largest regret / bound", max(ratios), high=1.0)


def _clipped_rate() -> Claim:
    def measure(game: _Game) -> dict[str, float]:
        beta = bounds.tuned_beta_clipped(len(game.losses), game.path)
        return {
            "regret": game.regret(BetaFTRL(beta, clip=1.0)),
            "bound": bounds.clipped_dynamic_regret(*game[:2], beta, simplified=True).total,
            "regret at β = 1": game.regret(BetaFTRL(1.0, clip=1.0)),
        }

    rates = _measure(_square, measure)
    timid = [
        _square(rounds, _FEW).regret(
            BetaFTRL(1 - rounds ** (-2 / 3), clip=float(rounds)), 1 / rounds
        )
        for rounds in _HORIZONS.tolist()
    ]
    restless, beta = _square(2**14, 2**12), 0.999
    without_path = bounds.clipped_dynamic_regret(
        restless.losses, 0 * restless.losses, beta, simplified=True
    ).total + 1 / (1 - beta)
    return Claim(
        "corollary-3.4",
        "Corollary 3.4",
        "Tuned β-FTRL on a bounded domain has sublinear dynamic regret",
        [
            r"\alpha=D,\quad 1-\beta=\left(\dfrac{P+D}{DT}\right)^{2/3}:\qquad "
            r"R_T=O\left(D^{2/3}G\,(P+D)^{1/3}\,T^{2/3}\right)"
        ],
        "Losses of 1 and −1 switch at equal intervals. Exponents are fitted to the measured "
        "regret, and to the bound of Theorem 3.2.",
        [
            *(rates.in_t(name, 2 / 3) for name in ("regret", "bound")),
            *(rates.in_p(name, 1 / 3) for name in ("regret", "bound")),
            rates.in_t("regret at β = 1", 1.0),
            _under_bound(rates),
        ],
        Correction(
            "substance",
            "It holds for any α, and the tuned rate has ∛P. Its proof has the term DG / (1 − β).",
            "It needs α = D. The rate has ∛(P + D), since regret does not vanish at P = 0. "
            "The term is PG / (1 − β).",
            [
                Check("Exponent of T when α = D / T", exponent(_HORIZONS, timid), low=0.9),
                Check("Regret at P = 0, where the printed rate is 0", _static_regret(1.0), low=1.0),
                Check(
                    "Regret / bound with DG for PG, on a fast stream",
                    restless.regret(BetaFTRL(beta, clip=1.0)) / without_path,
                    low=1.01,
                ),
            ],
        ),
        [rates.plot()],
    )


def _static_regret(clip: float | None) -> float:
    """At P = 0 the printed tunings give beta = 1."""
    return _faint(_HORIZONS[0], 1).regret(BetaFTRL(1.0, clip=clip))


def _ogd_rate() -> Claim:
    def measure(game: _Game) -> dict[str, float]:
        lr = bounds.tuned_ogd_lr(len(game.losses), game.path)
        return {
            "regret": game.regret(OGD(clip=1 / lr), lr),
            "bound": bounds.ogd_dynamic_regret(*game[:2], lr).total,
        }

    rates = _measure(_square, measure)
    return Claim(
        "tuned-ogd",
        "Section 3.1",
        "OGD, tuned to the path length, reaches the optimal rate",
        [r"\eta=\dfrac{1}{G}\sqrt{\dfrac{D^2+2DP}{T}}:\qquad R_T\leq G\sqrt{(D^2+2DP)\,T}"],
        "The same streams as for Corollary 3.4. Here D is the diameter.",
        [
            *(fit(name, 0.5) for fit in (rates.in_t, rates.in_p) for name in ("regret", "bound")),
            _under_bound(rates),
        ],
    )


def _unbounded_rate() -> Claim:
    def measure(game: _Game) -> dict[str, float]:
        beta = bounds.tuned_beta_unbounded(len(game.losses), game.path)
        return {
            "regret": game.regret(BetaFTRL(beta)),
            "bound": bounds.unbounded_dynamic_regret(*game[:2], beta, simplified=True).total,
            "regret at β = 1": game.regret(BetaFTRL(1.0)),
        }

    rates = _measure(_faint, measure)
    losses = _faint(_HORIZONS[-2], _PARTS[-1]).losses
    largest = max(bounds.m_beta(losses, beta) for beta in [*(1 - 0.5 ** np.arange(1, 18, 2)), 1.0])
    return Claim(
        "corollary-3.5",
        "Corollary 3.5",
        "If M bounds the updates for every β, tuning β gives a bound of order √(PT)",
        [
            r"1-\beta=\dfrac{P+\alpha M}{\alpha MT}:\qquad "
            r"R_T=O\left(\alpha^{1/2}M^{3/2}G\sqrt{(P+\alpha M)\,T}\right)"
        ],
        "Losses alternate between 1 and −1 over a faint drift that switches, which keeps M small. "
        "The bound is (B.15). The corollary compares upper bounds only: on these streams the "
        "measured regret at β = 1 grows no faster than with tuning.",
        [
            Check("Largest M over ten betas", largest, high=2.0),
            rates.in_t("bound", 0.5),
            rates.in_p("bound", 0.5),
            *(rates.in_t(name, 0.5) for name in ("regret", "regret at β = 1")),
            *(
                rates.in_p(name, 0.5)._replace(low=-math.inf)
                for name in ("regret", "regret at β = 1")
            ),
            _under_bound(rates),
        ],
        Correction(
            "substance",
            "The tuned rate √(PT) holds for any P.",
            "It needs P of at least about αM, so the rate has P + αM.",
            [Check("Regret at P = 0, where the printed rate is 0", _static_regret(None), low=1.0)],
        ),
        [rates.plot()],
    )


def _undiscounted_rate() -> Claim:
    def measure(game: _Game) -> dict[str, float]:
        bound = bounds.unbounded_dynamic_regret(*game[:2], 1.0)
        scale = bounds.m_beta(game.losses, 1.0) * np.abs(game.losses).max()
        return {
            "regret": game.regret(BetaFTRL(1.0)),
            "bound": bound.total,
            "the path term / (MG)": bound.terms["path"] / scale,
            "MGP√T": scale * game.path * math.sqrt(len(game.losses)),
        }

    rates = _measure(_faint, measure)
    constant = max(np.divide(series["bound"], series["MGP√T"]).max() for series in rates)
    return Claim(
        "undiscounted-rate",
        "(3.8)",
        "Without discounting, the bound is linear in the path length",
        [r"\beta=1,\quad P\gg\alpha M:\qquad R_T=O\left(MGP\sqrt{T}\right)"],
        "The bound (C.7), on the same streams as for Corollary 3.5.",
        [
            rates.in_t("the path term / (MG)", 0.5),
            rates.in_p("the path term / (MG)", 1.0),
            Check("Largest (C.7) / (MGP√T)", constant, high=1.0),
            _under_bound(rates),
        ],
    )
