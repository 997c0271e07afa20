"""Section 3 and appendices A and B: the upper bounds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from olu.analysis import bounds, streams
from olu.analysis.play import play
from olu.experiments.paper.claims import ROUNDING, Check, Claim, same
from olu.experiments.paper.sections import tightness
from olu.learners import BetaFTRL
from olu.report import plots

TITLE = "Regret bounds"


class _Theorem(NamedTuple):
    id: str
    place: str
    statement: str
    formulas: list[str]
    targets: list[str]


_FTRL = r"\left(\dfrac{u^2}{2\alpha}+\sqrt{2}\alpha\right)"
_UNBOUNDED = r"\left(\dfrac{\alpha M^2}{2}+\sqrt{2}\alpha\right)"
_THEOREMS = [
    _Theorem(
        "theorem-a.1",
        "Theorem A.1",
        "The static regret of scale-free FTRL",
        [rf"R_T(u)\leq{_FTRL}\sqrt{{\sum_t v_t^2}}+2\,\max_t|\Delta_t|\;\max_t|v_t|"],
        ["Theorem A.1"],
    ),
    _Theorem(
        "theorem-b.2",
        "Theorem B.2",
        "The discounted regret of β-FTRL",
        [rf"R_{{T;\beta}}(u)\leq B_T(u)={_FTRL}\sqrt{{V_T}}+2\,\max_t|\Delta_t|\;G_T"],
        ["Theorem B.2"],
    ),
    _Theorem(
        "theorem-b.6",
        "Theorem B.6",
        "The discounted regret of β-FTRL clipped to D",
        [rf"R_{{T;\beta}}(u)\leq{_FTRL}\sqrt{{V_T}}+2DG_T,\qquad|u|\leq D"],
        ["Theorem B.6"],
    ),
    _Theorem(
        "theorem-b.4",
        "Theorem B.4",
        "The dynamic regret of β-FTRL, against comparators of size at most U",
        [
            r"R_T\leq\beta B_T(U)+(1-\beta)\sum_t B_t(U)+\mathrm{Variation}",
            r"\mathrm{Variation}=-U\left(\beta|m_T|+(1-\beta)\sum_t|m_t|\right)-\sum_t v_t u_{t-1}",
        ],
        ["Theorem B.4"],
    ),
    _Theorem(
        "theorem-3.1",
        "Theorem 3.1",
        "The dynamic regret on an unbounded domain, against comparators of size at most αM",
        [
            rf"\mathrm{{(B.13),(B.14):}}\quad R_T\leq{_UNBOUNDED}"
            r"\left(\sqrt{V_T}+(1-\beta)\sum_t\sqrt{V_t}\right)",
            r"+\,2\alpha MG\,(1+(1-\beta)T)+M\sum_t\sqrt{V_t}\,|u_t-u_{t-1}|",
            r"\mathrm{(B.15):}\quad "
            rf"R_T\leq{_UNBOUNDED}\left(\dfrac{{G}}{{\sqrt{{1-\beta}}}}+\sqrt{{1-\beta}}\,GT\right)"
            r"+2\alpha MG\,(1+(1-\beta)T)+\dfrac{MGP}{\sqrt{1-\beta}}",
        ],
        ["(B.13), (B.14)", "(B.15)"],
    ),
    _Theorem(
        "theorem-3.2",
        "Theorem 3.2",
        "The dynamic regret on the domain [−D, D], with α = D",
        [
            r"R_T\leq 4DG\left(\dfrac{1}{\sqrt{1-\beta}}+\sqrt{1-\beta}\,T\right)"
            r"+\dfrac{GP}{1-\beta}"
        ],
        ["(B.19)", "Theorem 3.2"],
    ),
    _Theorem(
        "undiscounted-bound",
        "(C.7)",
        "The dynamic regret without discounting",
        [rf"R_T\leq{_UNBOUNDED}\sqrt{{V_T}}+2\alpha MG+M\sum_t\sqrt{{V_t}}\,|u_t-u_{{t-1}}|"],
        ["(C.7)"],
    ),
    _Theorem(
        "ogd-bound",
        "(3.3)",
        "The dynamic regret of OGD on a domain of diameter D",
        [r"R_T\leq\dfrac{D^2+2DP}{2\eta}+\dfrac{\eta}{2}\sum_t v_t^2"],
        ["(3.3)"],
    ),
]


def claims() -> Iterator[Claim]:
    found = {target: tightness.ratios(target) for target in tightness.TARGETS}
    yield _largest_update()
    for theorem in _THEOREMS:
        tried = sum(len(found[target]) for target in theorem.targets)
        yield Claim(
            *theorem[:4],
            f"An evolutionary search tried {tried:,} pairs of losses and comparators, to raise the "
            "regret over the bound. Above 1 the bound is false, and near 1 it is tight.",
            [
                Check(f"Largest regret / bound, {target}", found[target].max(), high=1 + ROUNDING)
                for target in theorem.targets
            ],
            exhibits=[_overview(found)] if theorem is _THEOREMS[-1] else [],
        )


def _overview(found: dict[str, np.ndarray]) -> plots.Plot:
    with plots.panels(1, height=3.2) as (axes,):
        bars = axes.barh(list(found), [ratios.max() for ratios in found.values()], height=0.6)
        axes.bar_label(bars, fmt="%.2f", label_type="edge", padding=-28, color="white")
        axes.axvline(1, color="C1")
        axes.invert_yaxis()
        axes.set(xlabel="largest regret / bound that the search found")
        return plots.embed(axes, "How tight each bound is. A bar past the line would refute it.")


def _largest_update() -> Claim:
    losses = streams.heavy_tailed(200, 20, period=50).losses
    ages = np.arange(len(losses))[:, None] - np.arange(len(losses))
    checks = []
    for beta in (0.9, 1.0):
        weights = np.tril(beta ** np.abs(ages))
        literal = np.abs(weights @ losses / np.sqrt(weights**2 @ losses**2)).max(axis=0)
        largest = np.abs(play(BetaFTRL(beta), losses)).max(axis=0)
        checks.append(
            same(f"Largest gap between M and the largest update, β = {beta:g}", literal, largest)
        )
    # Cauchy-Schwarz is tight where the discounted losses are all equal.
    fading = bounds.m_beta(0.9 ** np.arange(100), 0.9) / math.sqrt(100)
    noisy = bounds.m_beta(losses, 1.0) / math.sqrt(len(losses))
    return Claim(
        "m-beta",
        "(3.1)",
        "M is the largest update over α, and is at most √T",
        [
            r"R_T=\sum_t v_t(\Delta_{t-1}-u_{t-1}),\qquad "
            r"R_{T;\beta}(u)=\sum_t\beta^{T-t}v_t(\Delta_{t-1}-u)",
            r"m_t=\sum_{s\leq t}\beta^{t-s}v_s,\quad V_t=\sum_{s\leq t}(\beta^{t-s}v_s)^2,\quad "
            r"G_t=\max_{s\leq t}|\beta^{t-s}v_s|,\quad M=\max_t\dfrac{|m_t|}{\sqrt{V_t}}",
        ],
        "The definition's sums are written out on 20 heavy-tailed streams. The bounds below use "
        "these names, with G for the largest loss and P for the comparators' path length.",
        [
            *checks,
            Check("M / √T on those streams", noisy, high=1 + ROUNDING),
            Check("M / √T on losses that fade by β a round", fading, high=1 + ROUNDING),
        ],
    )
