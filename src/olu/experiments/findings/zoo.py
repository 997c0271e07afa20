"""Which online learner each optimizer is, and how it fares."""

from olu import learners
from olu.analysis import streams
from olu.experiments.findings.effort import Effort
from olu.experiments.findings.scoring import relative_regret
from olu.report.page import Section, Table

ROUNDS = 8_000

LEARNERS = {
    "RMSProp": (learners.RMSProp(), "FTRL with β₁ = 0: no momentum"),
    "AdaDelta": (learners.AdaDelta(), "no momentum, with a learned step"),
    "Signum": (learners.Signum(), "the discounted leader on a box"),
    "Lion": (learners.Lion(), "the optimistic discounted leader"),
    "BetaFTRL": (learners.BetaFTRL(clip=1.0), "discounted FTRL, β = 0.9"),
    "Ader": (learners.Ader(horizon=ROUNDS), "Hedge over gradient descents"),
    "ParameterFree": (learners.ParameterFree(horizon=ROUNDS), "a sum of mirror descents"),
    "HaarOLR": (learners.HaarOLR(horizon=ROUNDS), "a bet on each Haar feature"),
    "AutoFTRL": (learners.AutoFTRL(), "the leader, with a learned discount"),
    "ParameterFree, large stake": (learners.ParameterFree(ROUNDS, wealth=8192.0), "wealth 8,192"),
    "HaarOLR, large stake": (learners.HaarOLR(ROUNDS, wealth=8192.0), "wealth 8,192"),
}


def measure() -> dict[str, dict[str, float]]:
    """Relative regret, by learner and by stream."""
    games = {
        "Theorem 3.3": streams.lower_bound(ROUNDS),
        "Switching": streams.switching(ROUNDS, 8, noise=2.0),
        "Drifting": streams.drifting(ROUNDS, 8, noise=2.0),
        "Sparse": streams.sparse(ROUNDS, 8, density=0.05),
        "Heavy tails": streams.heavy_tailed(ROUNDS, 8),
    }
    return {
        name: {title: relative_regret(stream, learner) for title, stream in games.items()}
        for name, (learner, _) in LEARNERS.items()
    }


def section(effort: Effort) -> Section:
    scores = measure()
    table = Table(
        ["Learner", "What it is", *scores["AutoFTRL"]],
        [
            [name, LEARNERS[name][1], *(round(value, 3) for value in row.values())]
            for name, row in scores.items()
        ],
    )
    method = (
        f"Dynamic regret over {ROUNDS:,} rounds, against minus the sign of the noiseless mean, as "
        "a share of the regret of never moving. Settings are the defaults unless given, and "
        "updates are cut to [−1, 1]. In Theorem 3.3's stream every other loss is zero, so a "
        "learner without momentum plays zero whenever it counts. Ader, ParameterFree and HaarOLR "
        "are told the horizon, and take the largest loss so far as their bound, which heavy tails "
        "inflate. The last two also start with a small stake, which caps their total loss."
    )
    return Section("Other optimizers, and recent dynamic learners", [method, table], "learners")
