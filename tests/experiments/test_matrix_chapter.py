"""What the chapter on matrices says in words also holds on a stream that it does not show."""

import numpy as np

import olu
from olu.experiments.paper import matrices


def test_only_learners_on_coordinates_notice_the_turn_and_each_leader_wins_its_limit():
    game = matrices.streams(seed=8)
    found = {
        name: matrices.scores(game, olu.play(learner, game.losses)[:-1])
        for name, learner in matrices.LEARNERS.items()
    }
    for name, own in found.items():
        curve = own["curvature"][:-1]
        if name in ("Signum", "Adam"):
            assert curve[-1] < 0.9 * curve[0]
        else:
            np.testing.assert_allclose(curve, curve[0], rtol=1e-6)
            assert curve[-1] > found["Adam"]["curvature"][-2]
    for limit, leader in (("box", "Signum"), ("ball", "Muon")):
        assert max(found, key=lambda name: found[name][limit][-2]) == leader


def test_the_best_update_of_each_size_scores_one():
    game = matrices.streams()
    game = game._replace(means=game.means[:1])
    u, _, vt = np.linalg.svd(game.means)
    left, right = game.left @ game.left.mT, game.right.mT @ game.right
    newton = np.linalg.solve(left, game.means) @ np.linalg.inv(right)
    for size, best in {"box": np.sign(game.means), "ball": u @ vt, "curvature": newton}.items():
        found = matrices.scores(game, -3 * best)
        np.testing.assert_allclose(found.pop(size), 1)
        assert all((other < 1).all() for other in found.values())
