"""What a second, larger beta does: on streams, and on the language model."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

from olu.analysis import streams
from olu.analysis.play import play
from olu.experiments import language
from olu.experiments.findings import training
from olu.experiments.findings.effort import Effort
from olu.experiments.findings.scoring import expected_regret
from olu.experiments.language import Step
from olu.learners import Adam, BetaFTRL
from olu.report.page import Block, Section, Table

# The paper's convention: PyTorch's default second beta is 0.9995 here.
FIRST, SECOND = (0.8, 0.9, 0.99), (0.8, 0.9, 0.99, 0.9995)
PAIRS = [(b1, b2) for b1, b2 in itertools.product(FIRST, SECOND) if b1 <= b2]


def unit_alpha(beta1: float, beta2: float) -> float:
    """The alpha that gives updates of variance 1 on pure noise, so that pairs compare."""
    return math.sqrt((1 - beta1**2) / (1 - beta2**2))


def on_streams(rounds: int) -> dict[tuple[float, float], dict[str, tuple[float, float]]]:
    """By pair and stream: regret over that of never moving, and the largest unclipped update."""
    dense = streams.switching(rounds, 8, period=500, noise=2.0)
    # The losses swell and fade by a factor of 100, as gradients do in bursts.
    size = 10 ** streams.drifting(rounds, 8, period=500, seed=1).signal
    games = {
        "Switching": dense,
        "Changing scale": streams.Stream(size * dense.losses, size * dense.signal),
        "Sparse": streams.sparse(rounds, 8, period=2000, density=0.05),
        "Heavy tails": streams.heavy_tailed(rounds, 8, period=500),
    }

    def score(stream: streams.Stream, beta1: float, beta2: float) -> tuple[float, float]:
        updates = play(BetaFTRL(beta1, beta2), stream.losses, unit_alpha(beta1, beta2))
        still = expected_regret(stream, np.zeros_like(updates))
        settled = updates[rounds // 2 :]  # without bias correction, early updates are larger
        return expected_regret(stream, updates.clip(-1, 1)) / still, float(np.abs(settled).max())

    return {pair: {name: score(game, *pair) for name, game in games.items()} for pair in PAIRS}


class Training(NamedTuple):
    """A run's validation loss, and the sizes of its updates in units of `lr`."""

    loss: float
    lr: float
    largest: float
    typical: float  # root mean square


def _adam(beta1: float, beta2: float) -> Adam:
    """Adam is this rule with bias correction."""
    return Adam((beta1, beta2**2))


def on_text(
    beta1: float, beta2: float, lr: float, steps: int = training.STEPS, seed: int = 0
) -> Training:
    """Every 50th weight's updates are replayed."""
    learner, gradients = _adam(beta1, beta2), []

    def keep(step: Step) -> None:
        grads = [p.grad.flatten()[::50] for p in step.model.parameters() if p.grad is not None]
        gradients.append(torch.cat(grads))

    loss = training.train(learner, lr, steps=steps, seed=seed, hook=keep).loss
    sizes = np.abs(play(learner, torch.stack(gradients))[1:]).astype(float)
    return Training(loss, lr, sizes.max(), np.sqrt(np.mean(sizes**2)))


def tuned_on_text(beta1: float, beta2: float) -> Training:
    """Means over fresh seeds, at the best rate."""
    lr = training.best_rate(language.task(size=training.SIZE), _adam(beta1, beta2))
    runs = [on_text(beta1, beta2, lr, seed=seed) for seed in training.SEEDS]
    return Training(*np.mean(runs, axis=0))


def section(effort: Effort) -> Section:
    scores = on_streams(8_000)
    names = list(scores[PAIRS[0]])
    blocks: list[Block] = [
        "Each cell is the regret of the update cut to [−1, 1], as a share of the regret of never "
        "moving, and then in brackets the largest update before the cut, which is M times α. Here "
        "α gives every pair updates of variance 1 on pure noise. Betas are the paper's: PyTorch's "
        "default pair is (0.9, 0.9995).",
        Table(
            ["β₁", "β₂", *names],
            [
                [*pair, *(f"{regret:.3f} ({largest:.1f})" for regret, largest in row.values())]
                for pair, row in scores.items()
            ],
        ),
    ]
    if effort.full:
        runs = {pair: tuned_on_text(*pair) for pair in effort.each(PAIRS, "Two betas")}
        header = ["β₁", "β₂", "Validation loss", "Best lr", "Largest update", "Typical update"]
        blocks += [
            f"The language model after {training.STEPS} steps: means over {len(training.SEEDS)} "
            "seeds that the search for the rate did not see. Updates are in units of lr.",
            Table(header, [[*pair, *run] for pair, run in runs.items()]),
        ]
    return Section("Two betas", blocks, "two-betas")
