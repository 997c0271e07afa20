"""What the findings that train share: a small language model, and its best rate."""

from typing import Any

from olu import tuning
from olu.experiments import language
from olu.learners import Learner
from olu.torch import OLU

SIZE = language.Size(width=48, layers=2, heads=2, context=24, batch=12)
STEPS, TRIALS = 400, 12
SEEDS = (1, 2, 3)  # the search runs on seed 0


def train(learner: Learner, lr: float, steps: int = STEPS, **options: Any) -> language.Run:
    """One run of the small language model. The options are those of `language.train`."""

    def make(model: Any) -> OLU:
        return OLU(model.parameters(), learner, lr)

    return language.train(make, size=SIZE, evaluations=1, steps=steps, **options)


def best_rate(task: tuning.Task, learner: Learner, steps: int = STEPS) -> float:
    """By the search of `olu.compare`, over the rate alone."""
    contender = tuning.Contender(learner, tune=False, lr=tuning.Range(1e-6, 1e3))
    return tuning.tune(task, contender, steps=steps, trials=TRIALS)["lr"]
