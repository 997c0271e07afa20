"""The paper's argument, carried from coordinates to matrices."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import expm

from olu.analysis import bounds, regret
from olu.analysis.play import play
from olu.learners import BetaFTRL, MatrixFTRL, Muon, OneSidedFTRL, Signum
from olu.report import plots
from olu.report.page import Formula, Note, Plot, Section, Table

ANGLES = 0, 5, 10, 20, 30, 45, 60, 90
_ROUNDS, _PERIOD, _SIZE, _SPREAD, _NOISE, _BETA = 600, 200, 8, 10, 2.0, 0.9

LEARNERS = {
    "Signum": Signum(_BETA),
    "Adam": BetaFTRL(_BETA),
    "Muon": Muon(_BETA, nesterov=False, ns_steps=None),
    "OneSidedFTRL": OneSidedFTRL(_BETA),
    "MatrixFTRL": MatrixFTRL(),
}


class Streams(NamedTuple):
    """One for each angle, and the last again at twice the noise. A loss is `left @ X @ right`."""

    losses: np.ndarray  # rounds, streams, rows, columns
    means: np.ndarray
    left: np.ndarray  # streams, rows, rows
    right: np.ndarray


def streams(seed: int = 7) -> Streams:
    random, shape = np.random.default_rng(seed), (1, _SIZE, _SIZE)
    signal = random.normal(size=(_ROUNDS // _PERIOD, *shape)).repeat(_PERIOD, 0)
    levels = np.array([_NOISE] * len(ANGLES) + [2 * _NOISE])[:, None, None]
    noise = levels * random.normal(size=(_ROUNDS, *shape))

    def side() -> np.ndarray:
        skew = (draw := random.normal(size=shape)) - draw.mT
        angles = np.radians([*ANGLES, ANGLES[-1]])[:, None, None]
        # The widest of its turns is by the angle.
        turn = expm(angles * skew / np.linalg.norm(skew[0], 2))
        return turn * np.geomspace(1, 1 / _SPREAD, _SIZE)

    left, right = side(), side().mT
    return Streams(left @ (signal + noise) @ right, left @ signal @ right, left, right)


def scores(game: Streams, updates: np.ndarray) -> dict[str, np.ndarray]:
    """On each stream, the gain as a share of the most that updates of that size could gain.

    Sizes are root mean squares over the rounds. By Hölder's inequality no share is above 1.
    """

    def size(x: np.ndarray, order: Any) -> np.ndarray:
        return np.sqrt(np.mean(np.linalg.norm(x, order, (-2, -1)) ** 2, 0))

    def column(x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:2], -1, 1)

    means, left, right = game.means, game.left, game.right
    white = np.linalg.inv(left) @ means @ np.linalg.inv(right)
    most = {
        "curvature": size(left.mT @ updates @ right.mT, "fro") * size(white, "fro"),
        "box": size(column(updates), np.inf) * size(column(means), 1),
        "ball": size(updates, 2) * size(means, "nuc"),
    }
    gain = -(means * updates).sum((-2, -1)).mean(0)
    return {name: gain / limit for name, limit in most.items()}


def chapter() -> Section:
    game = streams()
    updates = {name: play(learner, game.losses)[:-1] for name, learner in LEARNERS.items()}
    found = {name: scores(game, played) for name, played in updates.items()}
    losses, played = game.losses[:, -2], updates["OneSidedFTRL"][:, -2]
    radius = float(np.linalg.norm(played, 2, (-2, -1)).max())
    paid = regret.spectral(losses, played, radius, _BETA)
    bound = bounds.matrix_regret(losses, radius, _BETA).total
    return Section(
        "From coordinates to matrices",
        [
            "This chapter goes beyond the paper, which gives each weight its own game. The "
            "argument needs only a payment that is linear in the update. So let one learner pick "
            "the update Δ of a whole weight matrix, and pay its inner product with the gradient "
            "G. With S for the discounted sum of the gradients, the same two ideas give:",
            Table(
                ["The learner sees", "Follow the leader", "Add FTRL's regulariser"],
                [["one coordinate", "Signum", "Adam"], ["a matrix", "Muon", "MatrixFTRL"]],
            ),
            "The leader is the update that would have paid least so far, within a limit. If the "
            "limit is a box, on each entry, that is Signum. If it is a ball, on the largest "
            "singular value, that is Muon:",
            Formula(
                r"\mathrm{Signum:}\ \Delta=-\mathrm{sign}(S)\qquad\mathrm{Muon:}\ "
                r"\Delta=-(SS^\top)^{-1/2}\,S"
            ),
            "Adam divides S by the root of the summed squares of the gradients. For matrices the "
            "square is a product, and its root undoes the gradients' scale along any direction, "
            "not only along the axes. This is OneSidedFTRL, and for a 1 by 1 matrix it is Adam:",
            Formula(
                r"\Delta_t=-\alpha\,V_t^{-1/2}S_t,\qquad "
                r"V_t=\sum_s\beta^{2(t-s)}\,G_s\,G_s^\top"
            ),
            "MatrixFTRL does so on both sides, for a layer's outputs and for its inputs. It "
            "tracks the two roots with matrix products alone, and counts the last gradient extra, "
            "as a guess at the next.",
            Section("A stream where the axes matter", _experiment(found)),
            Note(
                "What is proved:",
                "only the one-sided rule has a bound on its regret. On the fully turned stream "
                "its discounted regret, against the best matrix as large as its largest update, is "
                f"{paid:.0f}, and the bound is {bound:.0f}. MatrixFTRL has no proof, and a score "
                "on a stream is not a training loss: its case rests on training runs.",
                "info",
            ),
        ],
        "matrices",
    )


def _experiment(found: dict[str, dict[str, np.ndarray]]) -> list:
    places = {
        "On the axes": ("curvature", 0),
        "Turned": ("curvature", -2),
        "Turned, twice the noise": ("curvature", -1),
        "Turned, in a box": ("box", -2),
        "Turned, in a ball": ("ball", -2),
    }
    rows = [
        [name, *(round(100 * float(own[size][at])) for size, at in places.values())]
        for name, own in found.items()
    ]
    noisy = max(found, key=lambda name: found[name]["curvature"][-1])
    return [
        f"Each of {_ROUNDS} gradients is A (C + Z) B, of {_SIZE} by {_SIZE}. The signal C is drawn "
        f"anew every {_PERIOD} rounds, and the noise Z is {_NOISE:g} times as large. A and B "
        f"stretch some directions {_SPREAD} times as much as others, as a layer's correlated "
        "inputs and outputs do. At first those directions are the axes. Then they are turned, "
        "which changes the coordinates and nothing else.",
        "A longer update gains more, so the score is the gain as a share of the most that updates "
        "of the same size could gain. Size is the Frobenius norm of AᵀΔBᵀ: the curvature that an "
        f"update meets, if the loss curves as the noise spreads. β is {_BETA}, Muon's root is "
        "exact, and MatrixFTRL has its defaults.",
        _picture(found),
        Table(
            ["Score, %", *places],
            rows,
            f"With twice the noise the best is {noisy}. "
            "The last two columns measure size by the largest entry, and by the largest singular "
            "value. Each leader wins within its own limit, so no learner is best in every sense.",
        ),
    ]


def _picture(found: dict[str, dict[str, np.ndarray]]) -> Plot:
    curves = {name: 100 * own["curvature"][:-1] for name, own in found.items()}
    with plots.panels(1) as (axes,):
        for name, curve in curves.items():
            axes.plot(ANGLES, curve, "o--" if name in ("Signum", "Muon") else "o-", label=name)
        axes.set(xlabel="degrees by which the directions are turned", ylabel="score, %")
        axes.figure.legend(loc="outside upper center", ncols=len(curves))
        return plots.embed(
            axes,
            f"On the axes, a scale for each coordinate is the right one, and Adam scores "
            f"{curves['Adam'][0]:.0f}%. Turned, it falls to {curves['Adam'][-1]:.0f}%. The matrix "
            f"learners do not notice the turn: Muon stays at {curves['Muon'][-1]:.0f}%, and "
            f"MatrixFTRL at {curves['MatrixFTRL'][-1]:.0f}%. Dashed lines are the leaders.",
        )
