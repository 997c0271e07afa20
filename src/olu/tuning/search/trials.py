"""The next settings to try: first find the rate, then search around it with Optuna."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import optuna

from olu.tuning.contenders.ranges import ANY_DECAY, MOMENTUM, RATES, Range, rounded

Values = dict[str, float]  # the searched numbers, by names such as "lr" or "betas[0]"

STRIDE = 4.0  # between rates
# As shares of a range: a proposal this close to a trial gives way to a draw this far from the best.
REPEAT, NEARBY = 0.03, 0.12


@dataclass(frozen=True)
class Run:
    """How one run ended. A pruned run's `loss` is an estimate, and a failed one's is inf."""

    values: Values
    state: Literal["complete", "pruned", "diverged", "raised"]
    loss: float
    curve: list[list[float]]  # of step and validation loss
    error: str = ""


def ranked(trials: Sequence[Run]) -> list[Run]:
    """The complete trials, best first."""
    return sorted((t for t in trials if t.state == "complete"), key=lambda t: t.loss)


@dataclass(frozen=True)
class Search:
    """Proposes trials from the finished ones alone, so that any process can take it up."""

    ranges: Mapping[str, Range]
    start: Values
    rate: float  # if it is not searched
    steps: int
    untrained: float  # the validation loss before any step

    def opening(self, trials: Sequence[Run]) -> Values | None:
        """The next trial if it must wait for all before it: `start`, and then other rates."""
        if not trials:
            return self.start
        if "lr" not in self.ranges:
            return None
        # Switching a momentum on moves the best rate far, so it is on while the rate is found.
        others = {
            name: 0.9 if self.ranges[name] is MOMENTUM and value != MOMENTUM.clip(value) else value
            for name, value in self.start.items()
            if name != "lr"
        }
        losses = {t.values["lr"]: t.loss for t in trials if others.items() <= t.values.items()}
        for rate in self._rates(losses) if losses else [self.start["lr"]]:
            if (rate := self.ranges["lr"].clip(rounded(rate))) not in losses:
                return {"lr": rate} | others
        return None

    def _rates(self, losses: Mapping[float, float]) -> list[float]:
        """Rates still needed for the best one to have a worse one close by on either side."""
        rates = sorted(losses)
        best = min(reversed(rates), key=losses.__getitem__)
        harmful = self.untrained + 0.01 * abs(self.untrained)
        if losses[best] > harmful:
            return [rates[0] / STRIDE**2]
        below, above = [r for r in rates if r < best], [r for r in rates if r > best]
        if losses[best] < self.untrained - 0.05 * abs(self.untrained):
            wanted = [best * STRIDE] * (not above) + [best / STRIDE] * (not below)
        else:  # Perhaps a plateau, whose bumps say nothing: cross it in long strides.
            up = losses[rates[-1]] <= harmful
            down = not below or rates[0] > self.start["lr"] / STRIDE
            wanted = [rates[-1] * STRIDE**2] * up + [rates[0] / STRIDE**2] * down
        gaps = [r for r in above[:1] + below[-1:] if max(r / best, best / r) > 1.5 * STRIDE]
        return wanted + [math.sqrt(best * rate) for rate in gaps]

    def propose(self, trials: Sequence[Run], running: Sequence[Values] = ()) -> Values:
        """A trial after the opening. It need not wait for those that are `running`."""
        if list(self.ranges) == ["lr"]:
            return {"lr": _bisect(trials, running)}
        best = ranked(trials)[0].values if ranked(trials) else self.start
        box, seed = self._around(best), len(trials) + len(running)
        known = [[box[n].position(trial.values[n]) for n in box] for trial in trials]
        positions = self._ask(box, trials, running, seed)
        if (np.abs(np.array(known) - positions).max(axis=1) < REPEAT).any():
            shift = np.random.default_rng(seed).normal(0, NEARBY, len(box))
            positions = (shift + [box[name].position(best[name]) for name in box]).clip(0, 1)
        return {name: box[name].at(float(at)) for name, at in zip(box, positions, strict=True)}

    def _ask(
        self, box: dict[str, Range], trials: Sequence[Run], running: Sequence[Values], seed: int
    ) -> np.ndarray:
        """Positions from a Gaussian process, which sees the trials whose rate is in the box."""
        sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=2)
        study = optuna.create_study(sampler=sampler)
        unit: dict[str, Any] = dict.fromkeys(box, optuna.distributions.FloatDistribution(0, 1))

        def add(values: Values, **outcome: Any) -> None:
            params = {name: box[name].position(values[name]) for name in box}
            study.add_trial(optuna.create_trial(params=params, distributions=unit, **outcome))

        if rates := box.get("lr"):
            trials = [t for t in trials if rates.low <= t.values["lr"] <= rates.high]
        for trial, score in zip(trials, _scores([t.loss for t in trials]), strict=True):
            add(trial.values, value=score)
        for values in running:
            add(values, state=optuna.trial.TrialState.RUNNING)
        positions = study.ask(unit).params
        return np.array([positions[name] for name in box])

    def _around(self, best: Values) -> dict[str, Range]:
        """The ranges to search now. The rate's and the weight decay's follow the best trial."""
        box, rate = dict(self.ranges), RATES.clip(best.get("lr", self.rate))
        if limits := box.get("lr"):
            ends = (limits.clip(rounded(rate * (1.01 * STRIDE) ** side)) for side in (-1, 1))
            box["lr"] = Range(next(ends), next(ends), "log")
        if box.get("weight_decay") is ANY_DECAY:
            # Over a run, decay shrinks a weight by about exp(-lr weight_decay steps / 2).
            high = max(10 / (rate * self.steps), 3 * best["weight_decay"])
            box["weight_decay"] = Range(0.0, rounded(high), "decay")
        return box

    def edges(self, best: Values, trials: Sequence[Run]) -> list[str]:
        """The settings whose best value may lie outside what was searched. Zero is no edge."""

        def at_edge(name: str, limits: Range) -> bool:
            tried = [trial.values[name] for trial in trials]
            if limits is RATES:
                return best[name] in (min(tried), max(tried))
            if limits is ANY_DECAY:
                return best[name] == max(tried) > self.start[name]
            return not 0.01 < limits.position(best[name]) < 0.99

        return [
            name for name, limits in self.ranges.items() if best[name] and at_edge(name, limits)
        ]


def _bisect(trials: Sequence[Run], running: Sequence[Values]) -> float:
    """Halve a wide gap beside a good rate. A smooth model would miss a best rate beside a cliff."""
    order = [trial.values["lr"] for trial in sorted(trials, key=lambda trial: trial.loss)]
    order += [values["lr"] for values in running]

    def promise(gap: tuple[float, float]) -> float:
        return math.log(gap[1] / gap[0]) / 3 ** min(map(order.index, gap))

    low, high = max(itertools.pairwise(sorted(order)), key=promise, default=(order[0], order[0]))
    return min(max(rounded(math.sqrt(low * high)), low), high)


def _scores(losses: Sequence[float]) -> list[float]:
    """Losses as the Gaussian process sees them: a wild one must not hide the good ones' order."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(set(finite)) < 2:
        return [float(not math.isfinite(loss)) for loss in losses]
    excess = np.minimum(losses, max(finite)) - min(finite)
    return np.log1p(np.minimum(excess / np.median(excess[excess > 0]), 10)).tolist()
