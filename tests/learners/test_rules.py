"""The paper's learners, through `olu.play`, against exact values and the literal sums."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from learner_support import ON_COORDINATES

import olu
from olu.learners.ftrl import in_ratio_form

GOLDEN = json.loads((Path(__file__).parents[1] / "golden.json").read_text())["cases"]


def literal(losses, beta1, beta2, eps=0.0):
    """(2.4), sum by sum."""
    updates = [0.0]
    for t in range(1, len(losses) + 1):
        age, seen = np.arange(t)[::-1], np.array(losses[:t], np.longdouble)
        denominator = np.sqrt(((np.longdouble(beta2) ** age * seen) ** 2).sum()) + eps
        updates.append(-(beta1**age * seen).sum() / denominator if denominator else 0.0)
    return np.array(updates, float)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_golden_updates(case):
    given = case["inputs"]
    alpha, beta = given["alpha"], given["beta"]
    learners = {
        "scale_free": olu.ScaleFreeFTRL(),
        "beta_ftrl": olu.BetaFTRL(beta),
        "clipped": olu.BetaFTRL(beta, clip=given["D"] / alpha),
        "two_beta": olu.BetaFTRL(beta, given["beta2"]),
    }
    for name, learner in learners.items():
        expected = np.array(case["expected"]["updates"][name], float)
        got = olu.play(learner, given["v"], alpha)
        np.testing.assert_allclose(got, expected, rtol=1e-13, atol=1e-15, err_msg=name)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(
    st.lists(st.just(0.0) | st.floats(1e-3, 1e3) | st.floats(-1e3, -1e-3), max_size=40),
    st.floats(0, 1),
    st.sampled_from([0.0, 1.0]) | st.floats(0.3, 1),
    st.sampled_from([0.0, 1e-3]),
)
def test_two_betas_equal_the_literal_sums(losses, beta1, beta2, eps):
    if beta2 == 0 and eps == 0:
        beta1 = 0.0  # a ratio cannot hold a sum over a denominator of 0
    got = olu.play(olu.BetaFTRL(beta1, beta2, eps=eps), losses)
    size = abs(literal(np.abs(losses), beta1, beta2, eps))
    assert (abs(got - literal(losses, beta1, beta2, eps)) <= 1e-12 * size + 1e-300).all()


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    st.lists(st.just(0.0) | st.floats(-1e3, 1e3).filter(lambda x: abs(x) > 1e-3), max_size=30),
    st.tuples(st.floats(0, 0.999), st.floats(0.3, 0.9999)),
    st.sampled_from([1e-8, 0.1]),
    st.booleans(),
)
def test_adams_two_forms_are_one_rule(losses, betas, eps, amsgrad):
    """Each round commutes with the change of variables, and both forms play the same."""
    adam = olu.Adam(betas, eps, amsgrad)
    ratio_form = in_ratio_form(adam)
    assert type(adam).weights is type(ratio_form).weights and type(adam).play is olu.BetaFTRL.play
    moments, ratios = adam.initial(), ratio_form.initial()
    for loss in losses:
        moments, ratios = adam.observe(moments, loss), ratio_form.observe(ratios, loss)
        assert adam.to_ratio_form(moments) == pytest.approx(ratios, rel=1e-9, abs=1e-12)
        assert adam.from_ratio_form(ratios) == pytest.approx(moments, rel=1e-9, abs=1e-12)
        assert adam.play(moments) == pytest.approx(ratio_form.play(ratios), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
def test_float32_stays_exact_through_zeros_and_at_any_scale(scale):
    head, tail = np.random.default_rng(0).normal(size=(2, 30))
    losses = np.concatenate([head, np.zeros(15_000), tail]) * scale
    got = olu.play(olu.BetaFTRL(0.9), losses.astype(np.float32))
    assert got.dtype == np.float32
    assert (got[30:15_031] == got[30]).all()
    np.testing.assert_allclose(got[:31], literal(head, 0.9, 0.9), atol=1e-6)
    np.testing.assert_allclose(got[15_031:], literal(tail, 0.9, 0.9)[1:], atol=1e-6)


@pytest.mark.parametrize(
    ("learner", "oracle"),
    [
        (olu.Adam(), torch.optim.Adam),
        (olu.Adam((0.9, 0.5)), lambda p, lr: torch.optim.Adam(p, lr, (0.9, 0.5))),
        (olu.Adam((0.9, 0.0)), lambda p, lr: torch.optim.Adam(p, lr, (0.9, 0.0))),
        (olu.Adam(amsgrad=True), lambda p, lr: torch.optim.Adam(p, lr, amsgrad=True)),
        (olu.SGD(), torch.optim.SGD),
        (olu.OGD(0.9), lambda p, lr: torch.optim.SGD(p, 0.9 * lr, momentum=0.9)),
        (olu.AdaGrad(1e-10), torch.optim.Adagrad),
    ],
    ids=lambda value: repr(value) if isinstance(value, olu.Learner) else "",
)
def test_updates_equal_torchs(learner, oracle):
    losses = torch.randn(500, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    losses[40:450, 0] = 0
    weight = torch.zeros(3, dtype=torch.float64)
    optimizer, expected = oracle([weight], 0.1), []
    for weight.grad in losses:
        weight.zero_()
        optimizer.step()
        expected.append(weight.clone())
    np.testing.assert_allclose(olu.play(learner, losses, 0.1)[1:], torch.stack(expected), 1e-9)


@pytest.mark.parametrize("learner", ON_COORDINATES, ids=lambda learner: type(learner).__name__)
def test_the_kernel_equals_the_rule_on_arrays(learner):
    losses = np.random.default_rng(1).normal(size=(70, 3, 25)).clip(-1, 1)
    losses[20:30] = 0
    state, expected = learner.initial(), [np.zeros((3, 25))]
    for loss in losses:
        state = learner.observe(state, loss)
        expected.append(0.3 * learner.play(state))
    np.testing.assert_allclose(olu.play(learner, losses, 0.3), expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("shape", [(17_000,), (40, 3), (40, 1100), (0, 2), (5, 0)])
def test_a_sweep_equals_its_plays_bit_for_bit(shape):
    losses = np.random.default_rng(2).normal(size=shape).astype(np.float32)
    learners = [olu.Adam((1 - 2.0**-k, 0.99), eps=0.1 * k) for k in range(1, 19)]
    swept = olu.sweep(learners, losses, np.arange(18.0))
    assert swept.shape == (18, shape[0] + 1, *shape[1:])
    for rate, (learner, updates) in enumerate(zip(learners, swept, strict=True)):
        assert np.array_equal(updates, olu.play(learner, losses, rate))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "learner", [olu.BetaFTRL(0.8, eps=0.1), olu.Signum(0.5), olu.Adam()], ids=repr
)
def test_a_few_columns_play_as_many_do_bit_for_bit(learner, dtype):
    losses = np.random.default_rng(3).normal(size=(20_001, 40)).astype(dtype)
    losses[5_000:5_100] = 0
    wide = olu.play(learner, losses, 0.3)
    for width in (1, 3, 5):
        assert olu.play(learner, losses[:, :width], 0.3).tobytes() == wide[:, :width].tobytes()


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("factor", [0.0, 1e-25, 1e25])
@pytest.mark.parametrize("learner", [olu.BetaFTRL(clip=2.0), olu.AdaGrad()], ids=repr)
def test_squares_that_leave_a_float32_late_in_a_game_change_nothing(learner, factor, width):
    losses = np.random.default_rng(4).normal(size=(18_000, width)).astype(np.float32)
    losses[:17_000, 0] *= type(learner) is not olu.AdaGrad  # which would not forget them
    losses[17_000:, 0] *= factor
    state, expected = learner.initial(), []
    for loss in losses[16_000:, 0].tolist():
        expected.append(learner.play(state := learner.observe(state, loss)))
    for got in (olu.play(learner, losses), olu.sweep([learner] * 2, losses)[1]):
        np.testing.assert_allclose(got[-1200:, 0], expected[-1200:], atol=1e-4)


def test_a_sweep_equals_its_plays_where_only_some_squares_underflow():
    losses = np.r_[np.random.default_rng(6).normal(size=20), np.zeros(200), 1.0].astype(np.float32)
    learners = [olu.BetaFTRL(beta) for beta in (0.5, 0.99, 0.6)]
    for learner, updates in zip(learners, olu.sweep(learners, losses), strict=True):
        assert np.array_equal(updates, olu.play(learner, losses))
        np.testing.assert_allclose(updates[20:-1], updates[20], rtol=1e-5)


def test_a_kept_player_takes_up_other_settings_and_lengths():
    losses = np.random.default_rng(5).normal(size=300)
    for beta, lr, count in [(0.5, 1.0, 10), (0.5, 1.0, 300), (0.7, 1.0, 20), (0.7, 2.0, 300)]:
        sums = [beta ** np.arange(t, -1, -1) * losses[: t + 1] for t in range(count)]
        expected = [-lr * terms.sum() / np.linalg.norm(terms) for terms in sums]
        np.testing.assert_allclose(olu.play(olu.BetaFTRL(beta), losses[:count], lr)[1:], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: olu.play(olu.SGD(), [[1, 2], [3, np.nan]]), r"losses\[1, 1\] is nan"),
        (lambda: olu.play(olu.Signum(), np.r_[np.ones(20_000), np.inf]), r"losses\[20000\] is inf"),
        (lambda: olu.play(olu.SGD(), np.r_[np.ones(70_000), np.nan]), r"losses\[70000\] is nan"),
        (lambda: olu.sweep([olu.SGD()] * 2, [np.nan]), r"losses\[0\] is nan"),
        (lambda: olu.play(olu.SGD(), [1.0], lr=-1), "lr must be"),
        (lambda: olu.BetaFTRL(1.5), r"beta must be in \[0, 1\]"),
        (lambda: olu.BetaFTRL(clip=0), "clip must be"),
        (lambda: olu.Adam((0.9, 1.0)), r"in \[0, 1\)"),
        (lambda: olu.OGD(float("nan")), "beta must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
