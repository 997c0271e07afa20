"""AutoFTRL against the best beta in hindsight, on streams that played no part in its design."""

import itertools
import statistics
from typing import Any, NamedTuple

from olu.analysis import regret, streams
from olu.analysis.comparison import BETAS
from olu.analysis.play import play
from olu.experiments.findings.effort import Effort
from olu.experiments.findings.scoring import expected_regret
from olu.learners import AutoFTRL, BetaFTRL
from olu.report.page import Section, Table

_FIRST_SEED = 500
KINDS = {"switching": streams.switching, "drifting": streams.drifting}
CONDITIONS: dict[str, dict[str, Any]] = {
    "no noise": {"noise": 0.0},
    "noise 1": {"noise": 1.0},
    "noise 4": {"noise": 4.0},
    "sparse, no noise": {"noise": 0.0, "density": 0.02},
    "sparse": {"noise": 1.0, "density": 0.02},
    "heavy tails": {"noise": 1.0, "tail": 1.5},
    "sparse, heavy tails": {"noise": 2.0, "tail": 2.5, "density": 0.1},
}


class Ratios(NamedTuple):
    """Regrets over that of the best beta."""

    auto: float
    auto_with_noise: float  # both learners billed for the losses as drawn
    fixed: float  # of beta = 0.9


def compare(stream: streams.Stream) -> Ratios:
    bills = []
    for learner in (AutoFTRL(), *(BetaFTRL(beta, clip=1.0) for beta in (0.9, *BETAS))):
        updates = play(learner, stream.losses)
        drawn = float(regret.dynamic(stream.losses, updates, stream.comparators))
        bills.append((expected_regret(stream, updates), drawn))
    auto, fixed, *grid = bills
    best, best_drawn = map(min, zip(*grid, strict=True))
    return Ratios(auto[0] / best, auto[1] / best_drawn, fixed[0] / best)


def measure(
    rounds: int, coordinates: int, periods: list[int], effort: Effort
) -> dict[tuple[str, str, int], Ratios]:
    """The ratios by kind of stream, condition and period."""
    cases = list(itertools.product(KINDS, CONDITIONS, periods))
    return {
        (kind, condition, period): compare(
            KINDS[kind](rounds, coordinates, period=period, seed=seed, **CONDITIONS[condition])
        )
        for seed, (kind, condition, period) in enumerate(
            effort.each(cases, "AutoFTRL"), _FIRST_SEED
        )
    }


def section(effort: Effort) -> Section:
    rounds, coordinates, periods = (
        (100_000, 16, [200, 2_000, 20_000]) if effort.full else (8_000, 8, [1_000])
    )
    ratios = measure(rounds, coordinates, periods, effort)
    names = ["AutoFTRL", "AutoFTRL, billed for the noise too", "β = 0.9"]
    summary = Table(
        ["Regret over the best β's", "Median", "Worst"],
        [
            [name, *(round(pick(values), 2) for pick in (statistics.median, max))]
            for name, values in zip(names, zip(*ratios.values(), strict=True), strict=True)
        ],
    )
    columns = list(itertools.product(KINDS, periods))
    detail = Table(
        ["AutoFTRL", *(f"{kind}, period {period:,}" for kind, period in columns)],
        [
            [condition, *(round(ratios[kind, condition, p].auto, 2) for kind, p in columns)]
            for condition in CONDITIONS
        ],
    )
    method = (
        f"{len(ratios)} streams of {rounds:,} rounds and {coordinates} coordinates. On each, the "
        "yardstick is the best clipped β-FTRL in hindsight, over β = 1 − 2⁻ᵏ for k = 1 to 14. "
        "Regret is against minus the sign of the noiseless mean. Learners see the noisy losses and "
        "are billed for the noiseless ones, which changes the variance of regret and not its mean."
    )
    return Section("A learner that finds its own β", [method, summary, detail], "own-beta")
