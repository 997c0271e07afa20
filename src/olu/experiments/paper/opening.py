"""The paper's idea, for a reader who has not read it."""

import numpy as np

from olu.analysis import regret
from olu.analysis.play import play
from olu.learners import BetaFTRL, Signum
from olu.report import plots
from olu.report.page import Formula, Plot, Section, Table

TITLE = "Adam is FTRL in disguise"
LEAD = (
    "Choosing an optimizer's next update is a game of predicting the next gradient. A classic "
    "strategy for such games, told to forget the distant past, turns out to be Adam. This page "
    "explains that idea, and then tests each claim of the paper that it comes from."
)
CITATION = (
    "Kwangjun Ahn, Zhiyu Zhang, Yunbum Kook and Yan Dai, “Understanding Adam Optimizer via Online "
    "Learning of Updates: Adam is FTRL in Disguise”, ICML 2024, arXiv 2402.01567."
)

_ROUNDS, _PERIOD, _BETA = 600, 200, 0.9
_ADAM, _UNDISCOUNTED, _NO_MOMENTUM = f"Adam, β = {_BETA}", "no discounting, β = 1", "no momentum"


def sections() -> list[Section]:
    """The game, why Adam is FTRL, and the notation of the claims."""
    return [_game(), _disguise(), _notation()]


def _game() -> Section:
    return Section(
        "The game",
        [
            "Take one weight of a model. In each round a learner picks an update Δ, which is "
            "added to the weight. Only then does it see the gradient g, and it pays g times Δ: to "
            "first order, the change in the training loss F. It gains by moving against a "
            "gradient that it has not yet seen.",
            "Its regret is what it paid in T rounds, less what a comparator paid that chose its "
            "updates u with hindsight:",
            Formula(r"R_T=\sum_{t=1}^T g_t\,\Delta_{t-1}\;-\;\sum_{t=1}^T g_t\,u_{t-1}"),
            "The way downhill changes during training, so the comparator may change too, and the "
            "regret is called dynamic. With each gradient taken at a random point along the last "
            "update, the payments add up to the change in F on average, convex or not (Theorem "
            "4.1). So a learner with less regret is an optimizer that makes more progress.",
        ],
        "game",
    )


def _disguise() -> Section:
    return Section(
        "Why Adam is FTRL",
        [
            "Follow the Regularized Leader (FTRL) plays the update that would have paid least so "
            "far, with a penalty on its size. Let the step η be a learning rate α over the root "
            "of the summed squares of the gradients, and the update no longer depends on their "
            "scale:",
            Formula(
                r"\Delta_t=\mathrm{argmin}_x\left[\dfrac{x^2}{2\eta_t}+\sum_{s=1}^t g_s\,x\right]"
                r"=-\alpha\,\dfrac{\sum_s g_s}{\sqrt{\sum_s g_s^2}}"
            ),
            "This learner never forgets, so it is slow to turn when the gradients do. Discount "
            "each gradient by a factor β, below 1, for every round of its age:",
            Formula(
                r"\Delta_t=-\alpha\,\dfrac{\sum_s\beta^{t-s}g_s}{\sqrt{\sum_s(\beta^{t-s}g_s)^2}}"
            ),
            "That is Adam: momentum, over the root of a moving average of squared gradients. The "
            "paper calls it β-FTRL. PyTorch's Adam gives the two sums a β each, folds a bias "
            "correction into α, and adds a small ε below the line. Momentum is the leader's "
            "memory, and discounting is what lets it turn. It needs both:",
            _picture(),
        ],
        "idea",
    )


def _picture() -> Plot:
    mean = np.where(np.arange(_ROUNDS) // _PERIOD % 2, -1.0, 1.0)
    gradients = mean + np.random.default_rng(0).normal(0, 1.5, _ROUNDS)
    learners = {
        _ADAM: BetaFTRL(_BETA, clip=1.0),
        _UNDISCOUNTED: BetaFTRL(1.0, clip=1.0),
        _NO_MOMENTUM: Signum(0.0),  # the limit of the same formula as beta goes to 0
    }
    rounds, totals = np.arange(1, _ROUNDS + 1), {}
    with plots.panels(1, 3, height=1.65, sharex=True) as (seen, played, paid):
        seen.plot(rounds, gradients, ".", color=plots.GREY, ms=2.5)
        seen.plot(rounds, mean, color="black")
        for name, learner in learners.items():
            updates = play(learner, gradients)[:-1]
            running = np.asarray(regret.dynamic(gradients, updates, -mean, running=True))
            ticks = {"ls": "", "marker": "|", "ms": 8, "mew": 0.6, "zorder": 1}
            played.plot(rounds, updates, **(ticks if name == _NO_MOMENTUM else {}))
            paid.plot(rounds, running, label=name)
            totals[name] = running[-1]
        seen.set(ylabel="gradient, g")
        played.set(ylabel="update, Δ", yticks=[-1, 0, 1], ylim=(-1.25, 1.25))
        paid.set(xlabel="round", ylabel="regret")
        paid.figure.legend(loc="outside upper center", ncols=3)
        return plots.embed(
            paid,
            f"Noisy gradients whose mean (black) flips every {_PERIOD} rounds. Updates are cut to "
            "[−1, 1], and the comparator plays minus that mean. Adam turns soon after each flip, "
            f"and ends with regret {totals[_ADAM]:.0f}. Without discounting the learner keeps "
            f"going the old way ({totals[_UNDISCOUNTED]:.0f}). Without momentum it follows the "
            f"last gradient alone, noise and all ({totals[_NO_MOMENTUM]:.0f}).",
        )


def _notation() -> Section:
    symbols = {
        "t, T": "a round, and the number of rounds",
        "w, d, F": "the weights, their number, and the training loss. Each weight has its own game",
        "g, v": "the gradient. As an input to the game it is written v, and called a loss",
        "Δ, u": "the learner's update, and the comparator's",
        "R": "regret. It is static if u never changes, and discounted if old rounds count less",
        "P": "the comparator's path length: the sum of the sizes of its changes",
        "β": "the discount. The learner remembers about 1 / (1 − β) rounds",
        "α, γ": "the learning rate in the formula above, and the one usually quoted for Adam",
        "m, V": "the discounted sums above the line and under the root",
        "G, M": "the largest gradient, and the largest update over α",
        "D": "the radius: a clipped learner cuts its updates to [−D, D]",
        "U": "the largest size of the comparator",
        "OGD": "online gradient descent, a learner that moves Δ against each gradient",
    }
    return Section("Notation", [Table(["Symbol", "Meaning"], [*symbols.items()])], "notation")
