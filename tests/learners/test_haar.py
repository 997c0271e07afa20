"""HaarOLR, against a literal sum over the whole Haar basis and against its guarantee."""

import itertools
import math

import numpy as np
import pytest
import torch

import olu
from olu import regret, streams


def haar_basis(rounds):
    """One feature a row, by the textbook recursion."""
    basis = np.ones((1, 1))
    while len(basis) < rounds:
        basis = np.vstack([np.kron(basis, [1, 1]), np.kron(np.eye(len(basis)), [1, -1])])
    return basis


def literal(losses, bound, wealth=1.0, clip=math.inf):
    """A FreeGrad for every feature, live or not, in the losses' own units. None ever restarts."""
    basis, updates = haar_basis(len(losses)), []
    s, v = np.zeros(len(basis)), np.full(len(basis), bound**2)
    for h, g in zip(basis.T, losses, strict=True):
        w = v + bound * abs(s)
        x = -wealth / len(basis) * s * bound**2 * (v + w) * np.exp(s**2 / (2 * w))
        bet = h @ (x / (2 * w**2 * np.sqrt(v)))
        updates.append(np.clip(bet, -clip, clip))
        if g * (bet - updates[-1]) >= 0:
            s, v = s + g * h, v + (g * h) ** 2
    return np.array(updates)


def bounded(rounds, seed):
    stream = streams.switching(rounds, 1, period=40, noise=0.5, seed=seed)
    return stream.losses[:, 0].clip(-1, 1)


@pytest.mark.parametrize("rounds", [1, 2, 8, 256])
@pytest.mark.parametrize(("bound", "wealth", "clip"), [(1.0, 1.0, None), (3.0, 20.0, 0.5)])
def test_it_equals_the_sum_over_the_whole_basis(rounds, bound, wealth, clip):
    basis = haar_basis(rounds)
    assert np.count_nonzero(basis @ basis.T) == len(basis) == rounds  # orthogonal and complete
    for seed in range(5):
        losses = bound * bounded(256, seed)[:rounds]
        expected = literal(losses, bound, wealth, clip or math.inf)
        updates = olu.play(olu.HaarOLR(rounds, clip, bound, wealth), losses)
        np.testing.assert_allclose(updates[:-1], expected, rtol=1e-9, atol=1e-13)
        assert rounds < 256 or np.abs(expected).max() >= 0.5


def test_an_optimizer_takes_those_updates_across_restarts():
    losses, weight = bounded(256, 0), torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer, path = olu.torch.OLU([weight], olu.HaarOLR(200, bound=1.0), 1.0), [0.0]
    for loss in losses[:-1]:
        weight.grad = torch.tensor(loss)
        optimizer.step()
        path.append(weight.item())
    np.testing.assert_allclose(np.diff(path), literal(losses, 1.0, clip=1.0)[1:], atol=1e-9)


@pytest.mark.parametrize("clip", [None, 0.01])
def test_no_sequence_of_signs_takes_more_than_its_wealth(clip):
    losses = np.array(list(itertools.product([-1.0, 1.0], repeat=16))).T
    updates = olu.play(olu.HaarOLR(16, clip, bound=1.0, wealth=0.1), losses)
    worst = np.cumsum(losses * updates[:-1], axis=0).max()
    assert 0 < worst <= 0.1  # The worst takes about a tenth: features cannot all lose at once.


def test_it_follows_a_switch_at_any_round_and_past_its_horizon():
    for switch in (1000, 2048, 3001, 5000):
        losses = np.where(np.arange(8192) < switch, 1.0, -1.0)
        updates = olu.play(olu.HaarOLR(4096), losses)
        assert regret.dynamic(losses, updates, -losses) < 0.05 * len(losses)


def test_by_default_it_is_scale_free_and_stays_in_its_domain():
    losses = np.vstack([np.zeros((3, 8)), streams.switching(5000, 8).losses]).astype(np.float32)
    updates = olu.play(olu.HaarOLR(clip=0.5), losses)
    assert np.abs(updates).max() == 0.5
    for scale in (2.0**-80, 2.0**100):
        np.testing.assert_array_equal(olu.play(olu.HaarOLR(clip=0.5), scale * losses), updates)


@pytest.mark.parametrize("options", [{"horizon": 0}, {"wealth": 0.0}, {"clip": -1.0}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        olu.HaarOLR(**options)
