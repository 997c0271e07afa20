import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import olu
from olu import bounds, regret
from olu.experiments.paper.sections import tightness

CASES = json.loads((Path(__file__).parents[1] / "golden.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_values(case):
    v, u, point, alpha, beta, radius = map(
        case["inputs"].get, ["v", "u", "u_static", "alpha", "beta", "D"]
    )
    general = bounds.dynamic_regret(v, u, beta, alpha)
    values = {
        "M_beta": bounds.m_beta(v, beta),
        "bound_A1": bounds.static_regret(v, point, alpha).total,
        "bound_B2": bounds.discounted_regret(v, point, beta, alpha).total,
        "bound_B6": bounds.discounted_regret(v, point, beta, alpha, radius).total,
        "bound_B4": general.total,
    }
    for name, value in values.items():
        assert value == pytest.approx(float(case["expected"][name]), rel=1e-13, abs=0), name
    variation = float(case["expected"]["variation"])
    assert general.terms["variation"] == pytest.approx(variation, abs=1e-14 * np.abs(v).max())


# How close the search must come. A bound cut below that share would fail the first assertion.
TIGHT = {
    "Theorem A.1": 0.9,
    "Theorem B.2": 0.85,
    "Theorem B.6": 0.85,
    "Theorem B.4": 0.95,
    "(B.13), (B.14)": 0.85,
    "(B.15)": 0.37,
    "(B.19)": 0.85,
    "Theorem 3.2": 0.45,
    "(C.7)": 0.9,
    "(3.3)": 0.75,
}


@pytest.mark.parametrize("target", tightness.TARGETS)
def test_each_bound_survives_a_search_that_comes_close(target):
    largest = tightness.ratios(target).max()
    assert largest <= 1
    assert largest > TIGHT[target]


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_at_any_settings(seed):
    rng = np.random.default_rng(seed)
    v = olu.streams.heavy_tailed(int(rng.integers(1, 200)), 50, density=0.7, period=20, seed=seed)
    beta, (alpha, radius) = 1 - 10 ** rng.uniform(-3, -0.1), 10 ** rng.uniform(-2, 2, 2)
    u = regret.worst_case(v, v, radius, radius * rng.uniform(0, 30, 50)).comparators
    each = {"per_coordinate": True}
    free = olu.play(olu.BetaFTRL(beta), v, alpha)
    boxed = olu.play(olu.BetaFTRL(beta, clip=radius / alpha), v, alpha)
    reachable = u / radius * alpha * bounds.m_beta(v, beta, **each)
    for updates, limit in [(free, None), (boxed, radius)]:
        bound = bounds.discounted_regret(v, u[-1], beta, alpha, limit, **each)
        assert all(regret.discounted(v, updates, u[-1], beta, **each) <= bound.total)
        bound = bounds.dynamic_regret(v, u, beta, alpha, limit, **each)
        assert all(regret.dynamic(v, updates, u, **each) <= bound.total)
    for simplified in (False, True):
        options = {"simplified": simplified, **each}
        bound = bounds.unbounded_dynamic_regret(v, reachable, beta, alpha, **options)
        assert all(regret.dynamic(v, free, reachable, **each) <= bound.total)
        bound = bounds.clipped_dynamic_regret(v, u, beta, radius, **options)
        updates = olu.play(olu.BetaFTRL(beta, clip=1.0), v, radius)
        assert all(regret.dynamic(v, updates, u, **each) <= bound.total)
    updates = olu.play(olu.OGD(clip=radius / alpha), v, alpha)
    bound = bounds.ogd_dynamic_regret(v, u, alpha, radius, **each)
    assert all(regret.dynamic(v, updates, u, **each) <= bound.total)


def test_explicit_forms_are_the_papers_formulas():
    rng = np.random.default_rng(0)
    v, u, b, a, rounds = rng.normal(size=15), rng.uniform(-0.7, 0.7, 15), 0.8, 0.7, 15
    weighted = [b ** np.arange(t, -1, -1) * v[: t + 1] for t in range(rounds)]
    m, root = np.abs([w.sum() for w in weighted]), np.array([np.linalg.norm(w) for w in weighted])
    big, g, moves, q = (m / root).max(), np.abs(v).max(), np.abs(np.diff(u)), np.sqrt(1 - b)
    front, jumps = a * big**2 / 2 + np.sqrt(2) * a, 2 * a * big * g * (1 + (1 - b) * rounds)
    span, flat_span = root[-1] + (1 - b) * root.sum(), g / q + q * g * rounds
    for bound, literal in [
        (
            bounds.unbounded_dynamic_regret(v, u, b, a),
            front * span + jumps + big * root[:-1] @ moves,
        ),
        (
            bounds.unbounded_dynamic_regret(v, u, b, a, simplified=True),
            front * flat_span + jumps + big * g * moves.sum() / q,
        ),
        (bounds.clipped_dynamic_regret(v, u, b, a), 4 * a * span + m[:-1] @ moves),
        (
            bounds.clipped_dynamic_regret(v, u, b, a, simplified=True),
            4 * a * flat_span + g * moves.sum() / (1 - b),
        ),
        (
            bounds.ogd_dynamic_regret(v, u, 0.3, a),
            ((2 * a) ** 2 + 4 * a * moves.sum()) / 0.6 + 0.15 * v @ v,
        ),
    ]:
        assert float(bound) == pytest.approx(literal, rel=1e-13)
        assert sum(bound.terms.values()) == bound.total


def test_variation_is_the_infimum_over_all_partitions():
    v, u = np.random.default_rng(3).normal(size=(2, 5))
    size, found = np.abs(u).max(), []
    for cuts in itertools.product([False, True], repeat=4):
        starts = np.flatnonzero([True, *cuts])
        for anchors in itertools.product([-size, size], repeat=len(starts)):
            terms = bounds.discounted_to_dynamic(v, v, u, 0.6, starts, anchors).terms
            found.append(terms["between"] + terms["within"])
    assert bounds.dynamic_regret(v, u, 0.6).terms["variation"] == pytest.approx(min(found))


@pytest.mark.parametrize("beta", [0.01, 0.6, 1.0])
def test_the_identities_hold_for_any_updates(beta):
    v, updates, u = np.random.default_rng(4).normal(size=(3, 20, 2, 2))
    for options in [{}, {"starts": [0]}, {"starts": [0, 3, 19], "anchors": v[:3]}]:
        converted = bounds.discounted_to_dynamic(
            v, updates, u, beta, per_coordinate=True, **options
        )
        np.testing.assert_allclose(converted.total, (v * (updates - u)).sum(axis=0), atol=1e-12)
    for start, stop in [(0, 20), (4, 5), (7, 15)]:
        lemma = bounds.interval_regret(v, updates, u[0], beta, start, stop)
        assert lemma.total == pytest.approx((v * (updates - u[0]))[start:stop].sum())


def test_the_tuned_step_minimises_the_ogd_bound():
    v, u = np.full(50, 3.0), np.repeat([2.0, -2.0], 25)
    best = bounds.tuned_ogd_lr(50, path=4.0, radius=2.0, size=3.0)
    low, at, high = (bounds.ogd_dynamic_regret(v, u, best * k, 2.0).total for k in (0.99, 1, 1.01))
    assert low > at < high


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: bounds.m_beta(v, 0.0), r"beta must be in \(0, 1\]"),
        (lambda v: bounds.static_regret(v, 0, alpha=0), "alpha must be"),
        (lambda v: bounds.discounted_regret(v, [0, 2], 0.9, radius=1), r"u\[1\] is 2.*radius, 1"),
        (lambda v: bounds.clipped_dynamic_regret(v, 2 * v, 0.9), r"comparators\[0, 0\] is 2"),
        (lambda v: bounds.unbounded_dynamic_regret(v, 9 * v, 0.9), "at most alpha M_beta"),
        (lambda v: bounds.clipped_dynamic_regret(v, v, 1.0, simplified=True), r"in \(0, 1\)"),
        (lambda v: bounds.interval_regret(v, v, 0, 0.9, 2, 2), "start < stop"),
        (lambda v: bounds.discounted_to_dynamic(v, v, v, 0.9, [1, 2]), "starts must"),
        (lambda v: bounds.discounted_to_dynamic(v, v, v, 0.9, [0], v), "anchors has shape"),
        (lambda v: bounds.tuned_beta_clipped(10, path=20), "no beta above 0"),
    ],
)
def test_a_theorem_refuses_what_it_does_not_cover(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((3, 2)))
