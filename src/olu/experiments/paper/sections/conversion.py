"""Appendix B: the discounted-to-dynamic conversion, and the steps from it to Section 3."""

from collections.abc import Iterator

import numpy as np

from olu.analysis import bounds, regret, streams
from olu.analysis.play import play
from olu.analysis.recurrences import discounted_sizes, discounted_sums
from olu.experiments.paper.claims import ROUNDING, Check, Claim, Correction, same
from olu.learners import SGD, Adam, BetaFTRL

TITLE = "From discounted to dynamic regret"
_LOSSES = streams.switching(120, 4, period=30).losses
_BETA = 0.9


def claims() -> Iterator[Claim]:
    rng = np.random.default_rng(0)
    plays = [play(learner, _LOSSES) for learner in (BetaFTRL(), Adam(), SGD())]
    plays.append(rng.normal(size=plays[0].shape))
    yield _lemma(plays, rng)
    yield _identity(plays, rng)
    yield _finest_partition(plays[0], rng)
    yield _clipped_step()


def _lemma(plays: list[np.ndarray], rng: np.random.Generator) -> Claim:
    v, gaps = _LOSSES, []
    for updates in plays * 10:
        start, stop = sorted(rng.choice(len(v) + 1, 2, replace=False))
        u, beta = rng.normal(size=v.shape[1]), rng.uniform(0.1, 1)
        direct = regret.static(v[start:stop], updates[start:stop], u)
        gaps.append(bounds.interval_regret(v, updates, u, beta, start, stop).total - direct)
    running = regret.discounted(v, plays[0], 0.0, _BETA, running=True)
    paid = (v * plays[0][:-1]).sum(axis=1)[1:]
    printed = running[1:] - _BETA * (_BETA * running[:-1]) - paid
    return Claim(
        "lemma-b.5",
        "Lemma B.5",
        "The static regret on an interval is a sum of discounted regrets",
        [
            r"\sum_{t=a}^b v_t(\Delta_{t-1}-u)=(1-\beta)\sum_{t=a}^b R_{t;\beta}(u)"
            r"+\beta\,(R_{b;\beta}(u)-R_{a-1;\beta}(u))"
        ],
        f"{len(gaps)} random intervals, betas and comparators, for β-FTRL, Adam, SGD and random "
        "updates.",
        [
            same("Largest gap between the two sides", gaps, 0),
            same(
                "Largest gap in the recursion after (B.9)", running[1:] - _BETA * running[:-1], paid
            ),
        ],
        Correction(
            "misprint",
            "In its proof, (B.9) weights the regret at round t − 1 by β^(t−s).",
            "The weight is β^(t−1−s). The lemma itself stands.",
            [Check("Largest gap in that recursion, as printed", np.abs(printed).max(), low=0.01)],
        ),
    )


def _identity(plays: list[np.ndarray], rng: np.random.Generator) -> Claim:
    v, gaps = _LOSSES, []
    for updates in plays * 10:
        starts = np.flatnonzero(np.append(True, rng.random(len(v) - 1) < rng.random()))
        u, anchors = rng.normal(size=v.shape), rng.normal(size=(len(starts), v.shape[1]))
        converted = bounds.discounted_to_dynamic(
            v, updates, u, rng.uniform(0.1, 1), starts, anchors
        )
        gaps.append(converted.total - regret.dynamic(v, updates, u))
    return Claim(
        "theorem-b.3",
        "Theorem B.3",
        "Dynamic regret equals discounted regrets plus variation, for any learner and partition",
        [
            r"R_T=\beta R_{T;\beta}(\bar{u}_N)"
            r"+(1-\beta)\sum_i\sum_{t=a_i}^{b_i}R_{t;\beta}(\bar{u}_i)",
            r"+\,\beta\sum_{i<N}m_{b_i}(\bar{u}_{i+1}-\bar{u}_i)"
            r"+\sum_i\sum_{t=a_i}^{b_i}v_t(\bar{u}_i-u_{t-1})",
        ],
        f"{len(gaps)} random partitions, betas and comparators, for the same four learners.",
        [same("Largest gap between the two sides", gaps, 0)],
    )


def _finest_partition(updates: np.ndarray, rng: np.random.Generator) -> Claim:
    v, sums = _LOSSES, discounted_sums(_LOSSES, _BETA)
    u = np.pad(rng.random(v.shape) * np.sign(sums), ((1, 0), (0, 0))).cumsum(axis=0)
    printed = bounds.discounted_to_dynamic(v, updates, u, _BETA, anchors=u[1:]).terms
    corrected = bounds.discounted_to_dynamic(v, updates, u, _BETA, anchors=u[:-1]).terms
    ceiling = _BETA * np.abs(sums[:-1] * np.diff(u[:-1], axis=0)).sum()
    return Claim(
        "finest-partition",
        "Sections B.4 and B.5",
        "With one part for each round, only the variation between parts is left",
        [r"\bar{u}_t=u_{t-1}:\qquad\mathrm{Variation}\leq\beta\sum_t|m_t|\,|u_t-u_{t-1}|"],
        "The terms of Theorem B.3, for comparators that take random steps in the worst direction.",
        [
            same("Variation within parts", corrected["within"], 0),
            Check(
                "Variation between parts / (B.17)",
                corrected["between"] / ceiling,
                high=1 + ROUNDING,
            ),
        ],
        Correction(
            "misprint",
            "The proofs set ū at round t to u at round t, and U = αD_β.",
            "It is u at round t − 1, the comparator that meets that loss. D_β stands for M.",
            [
                Check(
                    "Size of the variation within parts, as printed",
                    abs(printed["within"]),
                    low=0.01,
                )
            ],
        ),
    )


def _clipped_step() -> Claim:
    v, u, beta = np.array([[1.0], [0.0]]), np.zeros((2, 1)), 0.5
    norms = discounted_sizes(v, beta)[0]
    before = 2 * (norms[-1, 0] + (1 - beta) * norms.sum()) + 2 * (1 + (1 - beta) * len(v))
    after = bounds.clipped_dynamic_regret(v, u, beta).total
    ratios = []
    for losses in (v, _LOSSES, streams.sparse(500, 20, density=0.1, period=100).losses):
        for path in (0.0, 10.0, np.inf):
            game = losses, regret.worst_case(losses, losses, 1.0, path).comparators, beta
            general = bounds.dynamic_regret(*game, radius=1.0, per_coordinate=True)
            simple = bounds.clipped_dynamic_regret(*game, per_coordinate=True)
            ratios.append((general.total / simple.total).max())
    return Claim(
        "clipped-step",
        "(B.19)",
        "The bound behind Theorem 3.2 follows from Theorem B.4",
        [
            r"R_T\leq 4D\left(\sqrt{V_T}+(1-\beta)\sum_t\sqrt{V_t}\right)"
            r"+\sum_t|m_t|\,|u_t-u_{t-1}|"
        ],
        "Theorem B.4 for the clipped learner, over (B.19), on dense and sparse streams and on the "
        "counterexample.",
        [Check("Largest Theorem B.4 / (B.19)", max(ratios), high=1 + ROUNDING)],
        Correction(
            "substance",
            "(B.18) is at most (B.19).",
            "It need not be: take v = (1, 0), β = 1/2 and D = 1. But (B.19) follows from Theorem "
            "B.4 directly, as the largest discounted loss is at most their 2-norm.",
            [Check("(B.18) − (B.19)", before - after, low=0.01)],
        ),
    )
