"""Are 24 trials enough? Set the search of `olu.compare` against 512 quasi-random trials.

Each search tunes AdamW on seeds of its own. Its choice is then scored on eight other seeds. The
large search's trials also show how often a rule for pruning would have lost a new best trial.
"""

import argparse
import statistics

import numpy as np
import quality_tasks
import torch
from scipy.stats import qmc

import olu
from olu.experiments import language
from olu.tuning import Contender, Task, runs, tune
from olu.tuning.search.pruning import hopeless
from olu.tuning.search.trials import ranked
from olu.tuning.training import Training

ADAMW = Contender(olu.torch.AdamW)
SCORING_SEEDS = range(100, 108)


def tasks():
    """By name: the task, its steps, and a rate near the best, which only the large search gets."""
    digits, ratings = quality_tasks.perceptron(), quality_tasks.recommender()
    text = language.task(size=language.Size(width=32, layers=1, heads=2, context=16))
    return {
        "text": (text, 300, 0.015),
        "digits": (digits, 400, 0.012),
        "ratings": (ratings, 500, 0.035),
    }


def reseeded(task, skip):
    """The same task, with other first weights and batches on every seed."""

    def make_model():
        torch.manual_seed(torch.initial_seed() + 1000 * skip)
        return task.make_model()

    return Task(make_model, task.training_loss, task.validation_loss)


def run(task, steps, values, seed, points=(10,)):
    return runs.finish(
        lambda: Training(task, ADAMW, values, seed, steps), values, points, lambda: None
    )


def large_search(task, steps, rate, count):
    """Two decades of rates, beta1 to 0.99, beta2 from 0.5 to 0.9997, and decays to 3."""
    units = qmc.Sobol(4, seed=0).random(count).tolist()
    points = [
        (rate * 10 ** (2 * a - 1), 1 - 0.01**b, 1 - 0.5 * 0.0005**c, 0.001 * 3000**d)
        for a, b, c, d in units
    ]
    return [
        run(task, steps, dict(zip(ADAMW.start, p, strict=True)), 0, (4, 6, 8, 10)) for p in points
    ]


def replay(trials, prunes):
    """Over 400 searches of 24 of these trials: the share of steps run, and of new bests lost."""
    trials, random = ranked(trials), np.random.default_rng(0)
    chances = np.exp(-2.5 * np.linspace(0, 1, len(trials)))  # a search favours good settings
    shares, lost = [], []
    for _ in range(400):
        done = []
        for index in random.choice(len(trials), 24, replace=False, p=chances / chances.sum()):
            trial = trials[index]
            *early, (steps, _) = trial.curve
            end = next((at for at, loss in early if prunes(trial.values, at, loss, done)), steps)
            shares.append(end / steps)
            if done and trial.loss < ranked(done)[0].loss:
                lost.append(end < steps)
            done += [trial] * (end == steps)
    return f"{np.mean(shares):.0%} run, {sum(lost)} of {len(lost)} lost"


def by_median(values, step, loss, done):
    return len(done) >= 5 and loss > statistics.median(dict(t.curve)[step] for t in done)


def row(name, task, steps, rate, options):
    def score(values):
        return statistics.fmean(run(task, steps, values, seed).loss for seed in SCORING_SEEDS)

    def searched(skip):
        best = tune(reseeded(task, skip), ADAMW, steps=steps)
        return dict(
            zip(ADAMW.start, (best["lr"], *best["betas"], best["weight_decay"]), strict=True)
        )

    ours = [score(searched(skip)) for skip in range(options.searches)]
    trials = large_search(task, steps, rate, options.large)
    untrained = task.validate(task.make_model())
    cells = [
        f"{name}, {steps} steps",
        f"{statistics.fmean(ours):.3f} ({min(ours):.3f} to {max(ours):.3f})",
        f"{score(ranked(trials)[0].values):.3f}",
        replay(trials, lambda *trial: hopeless(*trial, untrained) is not None),
        replay(trials, by_median),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=8)
    parser.add_argument("--large", type=int, default=512)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Task | 24 trials | Large search | Our pruning | By the median |\n|---|---|---|---|---|"
    )
    for name, about in tasks().items():
        print(row(name, *about, options), flush=True)
