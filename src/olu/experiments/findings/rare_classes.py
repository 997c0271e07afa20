"""Why does Adam win on rare classes? Take its three parts away, one at a time."""

import functools
import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from olu.experiments import language
from olu.experiments.corpus import Corpus
from olu.experiments.findings import training
from olu.experiments.findings.effort import Effort
from olu.learners import OGD, SGD, BetaFTRL, Learner
from olu.report.page import Block, Section, Table
from olu.tuning import Contender, Task
from olu.tuning.training import Training


class Ablation(NamedTuple):
    """A learner, and the rate that the full report's search finds for the linear model."""

    learner: Learner
    linear_lr: float


ABLATIONS = {
    "Adam": Ablation(BetaFTRL(0.9, 0.9995, eps=1e-8), 0.0104),
    "no momentum": Ablation(BetaFTRL(0.0, 0.9995, eps=1e-8), 0.083),
    "no discounting": Ablation(BetaFTRL(1.0, 1.0, eps=1e-8), 0.00734),
    "no normalisation": Ablation(OGD(beta=0.9), 0.256),
    "none of the three: SGD": Ablation(SGD(), 0.858),
}
LINEAR_STEPS, WORDS, WORD_BANDS = 80, 1000, (10, 100)


class Outcome(NamedTuple):
    """The final training loss: overall, and in each band from frequent classes to rare."""

    lr: float
    loss: float
    bands: list[float]


_CLASS_BANDS = np.repeat(np.arange(7), 2 ** np.arange(7))


def linear(learner: Learner, lr: float, steps: int = LINEAR_STEPS) -> Outcome:
    """Full-batch softmax regression. Band i < 7 has 2^i classes of 2^(7-i) samples each."""
    run = Training(_linear_task(), Contender(learner, tune=False, lr=lr), {}, 0, steps)
    run.advance(steps)
    inputs, labels = _samples()
    return _outcome(lr, run.model(inputs).detach(), labels, _CLASS_BANDS)


def text(learner: Learner, lr: float, steps: int = training.STEPS, seed: int = 0) -> Outcome:
    """The language model on words. Bands are ranks by frequency, cut at `WORD_BANDS`."""
    model = training.train(learner, lr, corpus=_words(), steps=steps, seed=seed).model
    windows, logits = _training_windows(), []
    model.get_submodule("head").register_forward_hook(lambda _, __, out: logits.append(out))
    with torch.no_grad():
        model(windows)
    bands = np.digitize(np.arange(WORDS), WORD_BANDS)
    return _outcome(lr, logits[0].flatten(0, 1), windows[:, 1:].flatten(), bands)


def tuned_on_text(learner: Learner) -> Outcome:
    """Means over fresh seeds, at the rate with the least training loss."""
    task, windows = language.task(_words(), training.SIZE), _training_windows()
    lr = training.best_rate(replace(task, validation_loss=lambda model: model(windows)), learner)
    _, losses, bands = zip(*(text(learner, lr, seed=seed) for seed in training.SEEDS), strict=True)
    return Outcome(lr, float(np.mean(losses)), np.mean(bands, axis=0).tolist())


def section(effort: Effort) -> Section:
    fits = {}
    for name, (learner, lr) in effort.each(list(ABLATIONS.items()), "Rare classes"):
        if effort.full:
            lr = training.best_rate(_linear_task(), learner, LINEAR_STEPS)
        fits[name] = linear(learner, lr)
    blocks: list[Block] = [
        f"Training loss of a linear softmax model after {LINEAR_STEPS} full-batch steps, by the "
        "number of samples in a class. There are 896 samples, 127 classes and 1,024 inputs, "
        "uniform on [0, 1], after Kunstner and others (2024). Each learner has its best rate.",
        _table(fits, [str(2 ** (7 - band)) for band in range(7)]),
    ]
    if effort.full:
        runs = {
            name: tuned_on_text(learner)
            for name, (learner, _) in effort.each(list(ABLATIONS.items()), "Rare words")
        }
        edges = [0, *WORD_BANDS, WORDS]
        blocks += [
            f"Training loss of the language model after {training.STEPS} steps on the {WORDS:,} "
            "commonest words of Python's documentation, by the rank of the word to predict: means "
            f"over {len(training.SEEDS)} seeds that the search for the rate did not see.",
            _table(runs, [f"{low + 1} to {high:,}" for low, high in itertools.pairwise(edges)]),
        ]
    return Section("Heavy-tailed classes", blocks, "rare-classes")


def _outcome(lr: float, logits: torch.Tensor, labels: torch.Tensor, bands: np.ndarray) -> Outcome:
    losses = functional.cross_entropy(logits, labels, reduction="none").numpy()
    band = bands[labels.numpy()]
    means = np.bincount(band, losses) / np.bincount(band)
    return Outcome(lr, float(losses.mean()), means.tolist())


@functools.cache
def _samples() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.from_numpy(np.repeat(np.arange(127), 2 ** (7 - _CLASS_BANDS)))
    return torch.rand(len(labels), 1024, generator=torch.Generator().manual_seed(0)), labels


def _linear_task() -> Task:
    inputs, labels = _samples()

    def make_model() -> torch.nn.Module:
        model = torch.nn.Linear(1024, 127, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def loss(model: torch.nn.Module, step: int = 0) -> torch.Tensor:
        return functional.cross_entropy(model(inputs), labels)

    return Task(make_model, loss, loss)


def _training_windows() -> torch.Tensor:
    context = training.SIZE.context
    return torch.tensor(sliding_window_view(_words().training, context + 1)[:: 3 * context])


@functools.cache
def _words() -> Corpus:
    """The default text as words and marks, numbered by rank. Rarer ones are left out."""
    characters = Corpus.read()
    words = re.findall(r"\w+|\S", "".join(characters.alphabet[i] for i in characters.training))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(WORDS))}
    tokens = np.array([ranks[word] for word in words if word in ranks])
    return Corpus("".join(map(chr, range(WORDS))), tokens, tokens[-1000:])


def _table(outcomes: dict[str, Outcome], bands: list[str]) -> Table:
    rows = [
        [name, outcome.lr, *(round(loss, 2) for loss in (outcome.loss, *outcome.bands))]
        for name, outcome in outcomes.items()
    ]
    return Table(["Learner", "lr", "All", *bands], rows)
