"""The findings' measures against closed forms, and their headlines on short runs."""

import math
import statistics

import numpy as np
import pytest

import olu
from olu.experiments.findings import own_beta, rare_classes, scoring, two_betas, zoo
from olu.experiments.findings.effort import Effort


def test_expected_regret_is_regret_with_the_noise_averaged_out():
    stream = olu.streams.switching(2000, 200, period=50, noise=1.0, density=0.5)
    updates = olu.play(olu.Signum(), stream.losses)
    drawn = olu.regret.dynamic(stream.losses, updates, stream.comparators)
    assert scoring.expected_regret(stream, updates) == pytest.approx(drawn, rel=0.02)


def test_only_learners_with_momentum_escape_theorem_3_3():
    scores = {name: row["Theorem 3.3"] for name, row in zoo.measure().items()}
    assert scores.pop("RMSProp") == scores.pop("AdaDelta") == 1
    assert max(scores.values()) < 0.1


def test_a_larger_stake_closes_much_of_haar_olrs_gap_to_discounting():
    stream = olu.streams.switching(zoo.ROUNDS, 8, noise=2.0)
    discounted, bold, plain = (
        scoring.relative_regret(stream, learner)
        for learner in (
            olu.BetaFTRL(clip=1.0),
            olu.HaarOLR(zoo.ROUNDS, wealth=8192.0),
            olu.HaarOLR(zoo.ROUNDS),
        )
    )
    assert discounted < bold < (discounted + plain) / 2 and plain < 0.5


def test_auto_ftrl_is_near_the_best_beta_where_a_fixed_one_is_not():
    ratios = own_beta.measure(20_000, 8, [2_000], Effort()).values()
    assert statistics.median(ratio.auto for ratio in ratios) < 1
    assert max(ratio.auto for ratio in ratios) <= 1.25
    assert max(ratio.fixed for ratio in ratios) > 3


@pytest.mark.parametrize("pair", [(0.9, 0.9), (0.8, 0.99)])
def test_unit_alpha_gives_updates_of_variance_one_on_coins(pair):
    coins = np.random.default_rng(0).choice([-1.0, 1.0], (3000, 100))
    updates = olu.play(olu.BetaFTRL(*pair), coins, two_betas.unit_alpha(*pair))
    assert updates[1000:].var() == pytest.approx(1, rel=0.03)


def test_equal_betas_bound_the_update_on_text():
    """By Cauchy and Schwarz, Adam's update is then at most sqrt(t (1 - b) / (1 + b))."""
    run = two_betas.on_text(0.8, 0.8, 0.003, steps=12)
    assert 0.1 < run.typical < run.largest
    assert 0.99 < run.largest <= math.sqrt(12 * 0.2 / 1.8 * (1 + 0.8**12) / (1 - 0.8**12))


def test_an_untrained_model_has_the_uniform_loss_in_every_band():
    outcome = rare_classes.linear(olu.SGD(), 0.0, steps=1)
    assert outcome.bands == pytest.approx([math.log(127)] * 7)


def test_sgd_learns_frequent_words_first():
    frequent, middling, rare = rare_classes.text(olu.SGD(), 0.5, steps=30).bands
    assert frequent < middling < math.log(rare_classes.WORDS) < rare + 1
