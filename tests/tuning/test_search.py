"""The search on surfaces whose best points are known."""

import math

import numpy as np
import pytest
import torch

from olu.tuning import Contender, Range
from olu.tuning.search import lengths
from olu.tuning.search.pruning import hopeless
from olu.tuning.search.trials import Run, Search, ranked
from olu.tuning.storage.log import quiet_optuna

UNTRAINED = 4.0


def search(contender, surface, count):
    searcher, trials = Search(contender.ranges, contender.start, 1.0, 500, UNTRAINED), []
    with quiet_optuna():
        while len(trials) < count:
            values = searcher.opening(trials) or searcher.propose(trials)
            loss = surface(values)
            trials.append(Run(values, "complete" if loss < math.inf else "diverged", loss, []))
    return searcher, trials


def valley(rate, best):
    """A bumpy plateau below, and divergence from six times the best rate."""
    distance = math.log(rate / best)
    bump = 0.01 * math.sin(7 * distance)
    return math.inf if rate > 6 * best else UNTRAINED + bump - 2 * math.exp(-(distance**2) / 6)


@pytest.mark.parametrize("best", 10.0 ** np.arange(-8, 4, 0.7))
def test_the_rate_is_found_at_any_scale(best):
    rate_only = Contender(lambda model, lr=1e-3: None)
    _, trials = search(rate_only, lambda values: valley(values["lr"], best), 14)
    assert 1 / 1.3 < ranked(trials)[0].values["lr"] / best < 1.3


def test_all_four_of_adamws_settings_are_found_from_its_defaults():
    def surface(values):
        rate, first, second, decay = values.values()
        logs = math.log((1 - first) / 0.3), math.log((1 - second) / 0.02), math.log1p(decay / 0.1)
        return (
            valley(rate, 0.02)
            + 0.1 * logs[0] ** 2
            + 0.01 * logs[1] ** 2
            + 0.05 * (logs[2] - 1) ** 2
        )

    _, trials = search(Contender(torch.optim.AdamW), surface, 24)
    assert list(trials[0].values.values()) == [0.001, 0.9, 0.999, 0.01]
    rate_alone = min(surface(trials[0].values | {"lr": lr}) for lr in np.logspace(-3, -1, 99))
    assert ranked(trials)[0].loss < 2.03 and rate_alone > 2.23  # the least is 1.99


def test_a_momentum_that_is_off_is_tried_at_rates_of_its_own():
    _, trials = search(Contender(torch.optim.SGD), lambda values: valley(values["lr"], 0.01), 5)
    assert [trial.values["momentum"] for trial in trials] == [0, 0.9, 0.9, 0.9, 0.9]


@pytest.mark.parametrize(("high", "edges"), [(0.003, ["lr"]), (1.0, [])])
def test_a_range_is_kept_and_its_edge_flagged(high, edges):
    contender = Contender(torch.optim.Adam, tune=False, lr=Range(1e-5, high))
    searcher, trials = search(contender, lambda values: valley(values["lr"], 0.02), 10)
    assert all(1e-5 <= trial.values["lr"] <= high for trial in trials)
    assert searcher.edges(ranked(trials)[0].values, trials) == edges


def test_a_high_rate_that_looks_worst_until_late_is_not_pruned():
    def curve(rate):  # noise in proportion to the decaying rate, and progress that grows with it
        return [[k, 1 / (1 + rate * k) + 3 * rate * (1 - k / 10)] for k in (4, 6, 8, 10)]

    done = [Run({"lr": r}, "complete", curve(r)[-1][1], curve(r)) for r in (0.1, 0.2, 0.4)]
    assert curve(2)[2][1] > max(trial.curve[2][1] for trial in done)
    assert curve(2)[3][1] < min(trial.loss for trial in done)
    assert [hopeless({"lr": 2}, *point, done, 9) for point in curve(2)[:3]] == [None] * 3
    assert hopeless({"lr": 0.01}, *curve(0.01)[2], done, 9) > 0.2


@pytest.mark.parametrize("needed", [3, 90, 250, 410, 590, 600, 640, 1100, 1790])
@pytest.mark.parametrize("power", [0.3, 1.0])
def test_the_length_is_found_in_few_runs(needed, power):
    asked = []

    def loss(steps):
        asked.append(steps)
        return 2 + steps**-power

    first, target = 600 / 1.6 if needed <= 600 else 600 * 1.6, 2 + needed**-power
    found = lengths.crossing(loss, {600: 2 + 600**-power}, target, lengths.grid(600, 1800), first)
    assert found.steps == pytest.approx(needed, rel=0.01)
    assert len(asked) <= (10 if needed < 100 else 4)


def test_a_loss_out_of_reach_and_one_beside_divergence():
    grid = lengths.grid(100, 300)
    assert lengths.crossing(lambda steps: 2.0, {}, 1.0, grid, 160) is None
    found = lengths.crossing(lambda steps: 0.0 if steps > 45 else math.inf, {}, 1.0, grid, 100)
    assert found.steps == 50
