"""Attack a bound: search for the losses and comparators that bring the regret closest to it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from olu.analysis import bounds, regret
from olu.analysis.play import play
from olu.learners import OGD, BetaFTRL

_POPULATION, _PARENTS, _GENERATIONS = 96, 12, 12
_EACH = {"per_coordinate": True}


class Trial(NamedTuple):
    """Candidates side by side, one a column. `knobs` in [0, 1] picks each one's comparator."""

    losses: np.ndarray
    knobs: np.ndarray
    beta: float

    def updates(self, clip: float | None = None) -> np.ndarray:
        return play(BetaFTRL(self.beta, clip=clip), self.losses)

    def comparators(self) -> np.ndarray:
        """The most harmful ones in [-1, 1], with a path from 0 up to all that could help."""
        paths = 2 * np.floor(len(self.losses) ** self.knobs - 1)
        return regret.worst_case(self.losses, self.losses, 1.0, paths).comparators


Sides = Callable[[Trial], tuple[np.ndarray, bounds.Bound]]


def _discounted(radius: float | None) -> Sides:
    def sides(trial: Trial) -> tuple[np.ndarray, bounds.Bound]:
        v, knobs, beta = trial
        u = (2 * knobs - 1) * (radius or 8.0)
        return (
            regret.discounted(v, trial.updates(radius), u, beta, **_EACH),
            bounds.discounted_regret(v, u, beta, radius=radius, **_EACH),
        )

    return sides


def _dynamic(bound: Callable, clip: float | None = None, **options: bool) -> Sides:
    def sides(trial: Trial) -> tuple[np.ndarray, bounds.Bound]:
        updates, u = trial.updates(clip), trial.comparators()
        if clip is None:
            u *= np.abs(updates).max(axis=0)  # As large as Theorem 3.1 allows.
        return (
            regret.dynamic(trial.losses, updates, u, **_EACH),
            bound(trial.losses, u, trial.beta, **options, **_EACH),
        )

    return sides


def _ogd(trial: Trial) -> tuple[np.ndarray, bounds.Bound]:
    lr, u = 1 - trial.beta, trial.comparators()
    return (
        regret.dynamic(trial.losses, play(OGD(clip=1 / lr), trial.losses, lr), u, **_EACH),
        bounds.ogd_dynamic_regret(trial.losses, u, lr, **_EACH),
    )


# Each bound's two sides, and the (rounds, beta) to attack it at. OGD's step is 1 - beta.
TARGETS: dict[str, tuple[Sides, list[tuple[int, float]]]] = {
    "Theorem A.1": (_discounted(None), [(4, 1.0), (600, 1.0)]),
    "Theorem B.2": (_discounted(None), [(4, 0.5), (40, 0.9), (600, 0.999)]),
    "Theorem B.6": (_discounted(5.0), [(4, 0.5), (40, 0.9), (600, 0.999)]),
    "Theorem B.4": (_dynamic(bounds.dynamic_regret), [(4, 0.5), (40, 0.9), (400, 0.999)]),
    "(B.13), (B.14)": (_dynamic(bounds.unbounded_dynamic_regret), [(40, 0.5), (600, 0.9999)]),
    "(B.15)": (
        _dynamic(bounds.unbounded_dynamic_regret, simplified=True),
        [(40, 0.2), (1000, 0.99)],
    ),
    "(B.19)": (_dynamic(bounds.clipped_dynamic_regret, 1.0), [(40, 0.5), (400, 0.999)]),
    "Theorem 3.2": (
        _dynamic(bounds.clipped_dynamic_regret, 1.0, simplified=True),
        [(40, 0.05), (3000, 0.997)],
    ),
    "(C.7)": (_dynamic(bounds.unbounded_dynamic_regret), [(4, 1.0), (600, 1.0)]),
    "(3.3)": (_ogd, [(40, 0.5), (200, 0.9)]),
}


def ratios(target: str, seed: int = 0) -> np.ndarray:
    """Regret over bound for every candidate that an evolutionary search tried."""
    sides, settings = TARGETS[target]
    rng, found = np.random.default_rng(seed), []
    for rounds, beta in settings:
        losses, knobs = _first_generation(rounds, rng), rng.random(_POPULATION)
        for _ in range(_GENERATIONS):
            actual, bound = sides(Trial(losses, knobs, beta))
            found.append(actual / bound.total)
            parents = np.resize(np.argsort(-found[-1])[:_PARENTS], _POPULATION)
            spread = 10 ** rng.uniform(-2.5, -0.3, _POPULATION)
            spread[:_PARENTS] = 0
            losses = losses[:, parents] + spread * rng.normal(size=losses.shape)
            losses /= np.abs(losses).max(axis=0)
            knobs = np.clip(knobs[parents] + spread * rng.normal(size=_POPULATION), 0, 1)
    return np.concatenate(found)


def _first_generation(rounds: int, rng: np.random.Generator) -> np.ndarray:
    """Square waves of any period; noisy, sparse and growing ones; dithers that end in a run."""
    t = np.arange(rounds)[:, None]
    periods = np.rint(np.geomspace(1, rounds, _POPULATION))
    losses = np.where(t // periods % 2, -1.0, 1.0)
    wild = losses[:, 1::3]
    wild += rng.random(wild.shape[1]) * rng.standard_t(2, wild.shape)
    wild *= np.exp(rng.normal(size=wild.shape[1]) * 5 * t / rounds)
    wild[1:] *= rng.random(wild[1:].shape) < rng.uniform(0.2, 1.5, wild.shape[1])
    losses[:, 2::3] = np.where(t < rounds - periods[2::3], (-1.0) ** t, 1.0)
    return losses / np.abs(losses).max(axis=0)
