"""The matrix learners and their theory, through `olu.play`, against literal references."""

import numpy as np
import pytest
from scipy.linalg import polar, sqrtm
from scipy.optimize import minimize

import olu
from olu.analysis.bounds import matrix_regret
from olu.analysis.regret import spectral

shapes = pytest.mark.parametrize("shape", [(5, 5), (4, 11), (11, 4), (1, 6), (6, 1)], ids=str)
norm = np.linalg.norm


def stream(shape, rounds=25, seed=0):
    random = np.random.default_rng(seed)
    noise = random.normal(size=(rounds, *shape)) * np.logspace(0, -1, shape[-1])
    return noise + 0.3 * random.normal(size=shape)


def assert_plays(learner, losses, expected, tolerance=1e-9):
    np.testing.assert_allclose(olu.play(learner, losses)[1:], list(expected), atol=tolerance)


def discounted(losses, beta):
    """For each round, the losses so far with their discounts."""
    return [
        [beta**age * loss for age, loss in enumerate(losses[t::-1])] for t in range(len(losses))
    ]


@pytest.mark.parametrize("beta", [0.5, 0.9, 1.0])
def test_one_sided_ftrl_is_the_papers_rule_on_one_by_one_matrices(beta):
    losses = stream((1, 1), 60)
    losses[:2] = losses[20:30] = 0
    assert_plays(olu.OneSidedFTRL(beta), losses, olu.play(olu.BetaFTRL(beta), losses)[1:])


def test_one_sided_ftrl_is_its_literal_sums():
    losses = stream((4, 11))
    expected = (
        -np.linalg.solve(sqrtm(sum(g @ g.T for g in past)), sum(past))
        for past in discounted(losses, 0.9)
    )
    assert_plays(olu.OneSidedFTRL(0.9), losses, expected)


@shapes
def test_muon_with_an_exact_polar_factor_is_the_discounted_leader_on_the_spectral_ball(shape):
    losses, radius = stream(shape), max(1, shape[0] / shape[1]) ** 0.5
    totals = list(map(sum, discounted(losses, 0.9)))
    learner = olu.Muon(0.9, nesterov=False, ns_steps=None)
    assert_plays(learner, losses, (-radius * polar(total)[0] for total in totals))
    # Played one round early, the leader is the best comparator itself.
    last = np.broadcast_to(olu.play(learner, losses)[-1], losses.shape)
    assert spectral(losses, last, radius, 0.9) == pytest.approx(0, abs=1e-9)
    assert spectral(losses, np.roll(last, 1, (1, 2)), radius, 0.9) > 0.1


@shapes
def test_muon_is_five_newton_schulz_steps(shape):
    def literal(losses):
        average = 0
        for loss in losses:
            average = 0.95 * average + 0.05 * loss
            x = (ahead := 0.95 * average + 0.05 * loss) / norm(ahead)
            for _ in range(5):
                x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            yield -(max(1, shape[0] / shape[1]) ** 0.5) * x

    assert_plays(olu.Muon(), stream(shape), literal(stream(shape)))


def test_soap_is_adam_in_the_eigenbases():
    def literal(losses):
        left, right = 0.05 * losses[0] @ losses[0].T, 0.05 * losses[0].T @ losses[0]
        p, q, m, v = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1], 0, 0
        yield 0 * losses[0]
        for t, g in enumerate(losses[1:], 1):
            m, v = 0.9 * m + 0.1 * p.T @ g @ q, 0.95 * v + 0.05 * (p.T @ g @ q) ** 2
            yield -p @ (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)) @ q.T
            left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
            if t % 4 == 0:
                new_p, new_q = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1]
                a, b = new_p.T @ p, q.T @ new_q
                p, q, m, v = new_p, new_q, a @ m @ b, a**2 @ v @ b**2

    assert_plays(olu.SOAP(frequency=4), stream((6, 6)), literal(stream((6, 6))), 1e-7)


def literal_matrix_ftrl(losses):
    rule, (rows, columns) = olu.MatrixFTRL(), losses.shape[1:]
    left, right, mean = np.eye(rows), np.eye(columns), 0
    for past in discounted(losses, rule.momentum):
        white = left @ (past[0] - mean) @ right
        mean = sum(past) / sum(rule.momentum**age for age in range(len(past)))
        a, b = (gram / np.trace(gram) for gram in (white @ white.T, white.T @ white))
        left, right = (
            side - (n * pull - np.eye(n) + rule.damping * (side - np.eye(n)))
            / (1 / rule.rate + n * norm(a))
            for side, pull, n in ((left, a @ left, rows), (right, right @ b, columns))
        )  # fmt: skip
        half = left @ (rule.optimism * past[0] + (1 - rule.optimism) * mean) @ right
        move = left.T @ half @ right.T
        yield -0.5 * min(1, norm(half) / norm(white)) * move / np.sqrt(np.mean(move**2))


@shapes
def test_matrix_ftrl_is_its_literal_form(shape):
    assert_plays(olu.MatrixFTRL(), stream(shape), literal_matrix_ftrl(stream(shape)))


def test_each_block_plays_its_own_game():
    losses = stream((5, 7))
    blocks = [
        [olu.play(olu.MatrixFTRL(), losses[:, r : r + 3, c : c + 3])[1:] for c in (0, 3, 6)]
        for r in (0, 3)
    ]
    assert_plays(olu.MatrixFTRL(block=3), losses, np.block(blocks))


def used_share(losses, radius, beta, alpha):
    updates = olu.play(olu.OneSidedFTRL(beta), losses, alpha)
    return spectral(losses, updates, radius, beta) / float(
        matrix_regret(losses, radius, beta, alpha)
    )


def test_the_bound_is_its_formula():
    losses = stream((3, 5))
    size = np.trace(sqrtm(sum(g @ g.T for g in discounted(losses, 0.8)[-1])))
    reach = max(norm(update, 2) for update in olu.play(olu.OneSidedFTRL(0.8), losses, 0.5)[:-1])
    assert float(matrix_regret(losses, 2.0, 0.8, 0.5)) == pytest.approx((5 + reach**2) * size)


@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_no_counterexample_to_the_bound(seed):
    random = np.random.default_rng(seed)
    shape, beta = (5, 2, 1 + seed % 3), [1.0, 0.7][seed % 2]

    def slack(x):
        losses = x[6:].reshape(shape) * np.exp(x[1:6].clip(-4, 4))[:, None, None]
        return -used_share(losses, np.exp(x[0].clip(-3, 3)), beta, 1.0)

    start = random.normal(size=6 + np.prod(shape))
    worst = -minimize(slack, start, method="L-BFGS-B", options={"maxfun": 300}).fun
    assert 0.5 < worst <= 1  # the first says that the search bites


def test_a_stream_of_vectors_is_refused():
    for call in (
        lambda: olu.play(olu.Muon(), np.ones((3, 4))),
        lambda: spectral(np.ones((3, 4)), np.ones((3, 4)), 1.0),
        lambda: matrix_regret(np.ones((3, 4)), 1.0, 0.9),
    ):
        with pytest.raises(ValueError, match=r"\(rounds, rows, columns\)"):
            call()
