"""Play many learners on one sequence of gradients, all inside the box [-1, 1]."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import olu.learners as library
from olu.analysis import bounds, regret
from olu.analysis.inputs import as_rounds
from olu.analysis.play import sweep
from olu.analysis.reading.limits import require_size
from olu.compile.rules.tracing import variants
from olu.learners import Learner
from olu.learners.base import require

BETAS = tuple(1 - 2.0**-k for k in range(1, 15))
_BLOCK_VALUES = 2**19  # Columns are played a block at a time, so memory follows the input's.
_SWEEP_VALUES = 2**24
_CURVE_POINTS = 200
_LARGEST = 1e280  # Bounds multiply the gradients by rounds and paths.


class Entrant(NamedTuple):
    name: str
    learner: Learner
    lr: float = 1.0
    momentum: bool = True


@dataclass(frozen=True)
class Score:
    """How one learner did. `momentum` is False for the family (3.5), and `beta` is beta-FTRL's."""

    name: str
    regret: float
    loss: float
    mean_update: float
    lr: float
    momentum: bool
    beta: float | None


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each learner's regret against the best comparator in the box with this path length."""

    rounds: int
    coordinates: int
    path: float
    scores: list[Score]
    """From the least regret to the most."""
    best_ftrl: Score
    """The best beta-FTRL, beta = 1 included."""
    bounds: dict[str, bounds.Bound]
    """Bounds on its regret, tightest first."""
    m_beta: float
    """Its largest update before clipping, (3.1)."""
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """Each learner's total loss after each round in `marks`."""
    marks: np.ndarray = dataclasses.field(repr=False)
    curve: regret.Curve = dataclasses.field(repr=False)
    """The best beta-FTRL's regret at other path lengths."""

    @property
    def best(self) -> Score:
        return self.scores[0]

    @property
    def best_beta(self) -> float | None:
        return self.best_ftrl.beta

    @property
    def effects(self) -> dict[str, tuple[Score, Score]]:
        """For momentum and for discounting: the best learner without it, and beta-FTRL with it."""
        return {
            "momentum": (next(s for s in self.scores if not s.momentum), self.best_ftrl),
            "discounting": (
                next(s for s in self.scores if s.beta == 1),
                next(s for s in self.scores if s.beta is not None and s.beta < 1),
            ),
        }

    def to_dict(self) -> dict[str, Any]:
        """What `olu analyze --json` prints."""
        return {
            "rounds": self.rounds,
            "coordinates": self.coordinates,
            "path": self.path,
            "best_learner": self.best.name,
            "best_beta": self.best_beta,
            **{
                name: {"without": off.name, "with": on.name, "regret_saved": off.loss - on.loss}
                for name, (off, on) in self.effects.items()
            },
            "m_beta": self.m_beta,
            "bounds": [
                {
                    "name": name,
                    "bound": bound.total,
                    "regret": self.best_ftrl.regret,
                    "ratio": self.best_ftrl.regret / bound.total,
                    "terms": bound.terms,
                }
                for name, bound in self.bounds.items()
            ],
            "learners": [dataclasses.asdict(score) for score in self.scores],
        }


def compare(
    gradients: Any,
    learners: Mapping[str, Learner] | Sequence[Learner] = (),
    betas: Sequence[float] = BETAS,
    path: float | None = None,
) -> Comparison:
    """The computation behind `olu.analyze`."""
    betas = checked_betas(betas)
    gradients, size = _checked(gradients)
    rounds, width = gradients.shape
    path = math.sqrt(rounds) if path is None else path
    require("path", path, 0, ends="[]")
    path = float(min(path, 2 * (rounds - 1)))  # No path in the box is longer.

    ftrl = {_ftrl_name(beta): beta for beta in betas}
    rivals = _rivals(size, bounds.tuned_ogd_lr(rounds, path, size=size))
    groups = [[Entrant(name, library.BetaFTRL(beta)) for name, beta in ftrl.items()]]
    groups += [
        [entrant] for entrant in rivals + _guests(learners, [*ftrl, *(r.name for r in rivals)])
    ]
    marks = np.unique(np.linspace(0, rounds, _CURVE_POINTS + 1).round().astype(int))
    history, sizes = _play_all(groups, gradients, marks)
    loss = {name: float(totals[-1]) for name, totals in history.items()}

    best = min(ftrl, key=loss.__getitem__)
    paths = np.unique([0, path, *np.geomspace(1, 2 * (rounds - 1), _CURVE_POINTS)])
    gains, ceilings, m_beta = _hindsight(gradients, ftrl[best], path, paths)
    gain = float(gains[np.searchsorted(paths, path)])
    scores = {
        name: Score(name, loss[name] + gain, loss[name], sizes[name], lr, momentum, ftrl.get(name))
        for group in groups
        for name, _, lr, momentum in group
    }
    ranked = sorted(scores.values(), key=lambda score: score.loss)
    curve = regret.Curve(paths, loss[best] + gains)
    return Comparison(
        rounds, width, path, ranked, scores[best], ceilings, m_beta, history, marks, curve
    )


def checked_betas(betas: Sequence[float]) -> list[float]:
    """The betas to try, in order. 1 is always among them, to show what discounting bought."""
    for beta in betas:
        require("beta", beta, 0, 1, "(]")
    if not any(beta < 1 for beta in betas):
        raise ValueError("give at least one beta below 1: beta = 1 is always tried")
    return sorted({*map(float, betas), 1.0})


def _checked(gradients: Any) -> tuple[np.ndarray, float]:
    """The gradients as (T, d), and their root mean square."""
    require_size(tuple(getattr(gradients, "shape", ())))
    gradients = as_rounds(gradients, "gradients", keep_float32=True)
    require_size(gradients.shape)
    if len(gradients) < 2 or gradients.size == 0:
        raise ValueError(
            f"the gradients have shape {gradients.shape}, but it takes two rounds to tell learners "
            "apart. A row is a round"
        )
    gradients = gradients.reshape(len(gradients), -1)
    largest = max(float(gradients.max()), -float(gradients.min()))
    if largest == 0:
        raise ValueError("every gradient is zero, so every learner does the same")
    if not 1 / _LARGEST < largest < _LARGEST:
        raise ValueError(
            f"the largest gradient is {largest:g}. Rescale it to between {1 / _LARGEST:g} and "
            f"{_LARGEST:g}"
        )
    squares = sum(np.square(block / largest).sum() for block in _blocks(gradients))
    return gradients, largest * math.sqrt(squares / gradients.size)


def _ftrl_name(beta: float) -> str:
    return f"BetaFTRL(beta={beta:.5g})" if beta in BETAS else f"BetaFTRL(beta={beta:.16g})"


def _rivals(size: float, ogd_lr: float) -> list[Entrant]:
    return [
        Entrant("SGD", library.SGD(), 1 / size, momentum=False),
        Entrant("SignSGD", library.Signum(0.0), momentum=False),
        Entrant("AdaGrad", library.AdaGrad(), momentum=False),
        Entrant("RMSProp", library.RMSProp(), momentum=False),
        Entrant("OGD", library.OGD(clip=1 / ogd_lr), ogd_lr),
        Entrant("Adam", library.Adam()),
        Entrant("Signum", library.Signum()),
        Entrant("Lion", library.Lion()),
        Entrant("AutoFTRL", library.AutoFTRL()),
    ]


def _guests(learners: Mapping[str, Learner] | Sequence[Learner], taken: list[str]) -> list[Entrant]:
    """The caller's own learners."""
    learners = [learners] if isinstance(learners, Learner) else learners
    named = learners if isinstance(learners, Mapping) else {repr(one): one for one in learners}
    for name, learner in named.items():
        if not isinstance(learner, Learner):
            raise TypeError(f"expected a learner, such as olu.Adam(), not {learner!r}")
        if not variants(learner).get(learner).is_local:  # it would see a block of columns at a time
            raise ValueError(
                f"each coordinate is played apart here, and {type(learner).__name__} sees a whole "
                "tensor or matrix. Use olu.play, or race it with olu.compare"
            )
        if name in taken:
            raise ValueError(f"a learner named {name!r} always takes part: choose another name")
    return [Entrant(str(name), learner) for name, learner in named.items()]


def _blocks(gradients: np.ndarray) -> Iterator[np.ndarray]:
    step = max(_BLOCK_VALUES // len(gradients), min(16, _SWEEP_VALUES // 4 // len(gradients)), 1)
    for first in range(0, gradients.shape[1], step):
        yield np.ascontiguousarray(gradients[:, first : first + step], np.float64)


def _play_all(
    groups: list[list[Entrant]], gradients: np.ndarray, marks: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Each entrant's total loss at the marks, and the mean size of its updates."""
    history = {entrant.name: np.zeros(len(marks)) for group in groups for entrant in group}
    sizes = dict.fromkeys(history, 0.0)
    for block in _blocks(gradients):
        at_once = max(_SWEEP_VALUES // block.size, 1) if block.shape[1] < 8 else 1
        batches = [g[i : i + at_once] for g in groups for i in range(0, len(g), at_once)]
        for batch in batches:
            names, learners, rates, _ = zip(*batch, strict=True)
            for name, updates in zip(names, sweep(learners, block, rates), strict=True):
                played = np.clip(updates[:-1], -1.0, 1.0)
                paid = np.einsum("td,td->t", block, played)
                history[name][1:] += np.add.reduceat(paid, marks[:-1]).cumsum()
                sizes[name] += float(np.abs(played, out=played).sum()) / gradients.size
                if math.isnan(sizes[name]):
                    raise ValueError(f"{name} played NaN in round {np.isnan(paid).argmax() + 1}")
    return history, sizes


def _hindsight(
    gradients: np.ndarray, beta: float, path: float, paths: np.ndarray
) -> tuple[np.ndarray, dict[str, bounds.Bound], float]:
    """The best comparator's gain at each of `paths`, the bounds against it at `path`, and M."""
    gains, m_beta = np.zeros(len(paths)), 0.0
    terms: dict[str, dict[str, float]] = {}
    for block in _blocks(gradients):
        worst = regret.worst_case(block, np.zeros_like(block), 1.0, path)
        gains += worst.curve.at(paths)
        m_beta = max(m_beta, bounds.m_beta(block, beta))
        game = block, worst.comparators, beta
        found = {
            "Theorem B.4": bounds.dynamic_regret(*game, radius=1.0),
            "(B.19)": bounds.clipped_dynamic_regret(*game),
        }
        if beta < 1:
            found["Theorem 3.2"] = bounds.clipped_dynamic_regret(*game, simplified=True)
        for name, bound in found.items():
            before = terms.get(name, {})
            terms[name] = {key: before.get(key, 0.0) + term for key, term in bound.terms.items()}
    return gains, {name: bounds.Bound(sum(t.values()), t) for name, t in terms.items()}, m_beta
