"""The runs that one optimizer needs, by stage. A stage raises `Waiting` until it has them."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from olu.tuning import runs
from olu.tuning.contenders.contender import Contender
from olu.tuning.contenders.ranges import rounded
from olu.tuning.contenders.settings import FIRST_RATE
from olu.tuning.result import spread
from olu.tuning.search import lengths
from olu.tuning.search.pruning import hopeless
from olu.tuning.search.trials import Run, Search, Values, ranked
from olu.tuning.storage.jobs import Check, Job, Waiting, results, together
from olu.tuning.storage.log import Log
from olu.tuning.training import Task, Training

TUNING_SEED = 0
FALLBACKS = 2  # lower rates to try, if the best trial's diverges on a fresh seed
RETUNE = 1.5  # at a length this far from the tuned one, try rates this far from the tuned one

# The tenths of a run after which it is validated.
_TRIAL, _CURVE, _END = (4, 6, 8, 10), tuple(range(1, 11)), (10,)


class Measured(NamedTuple):
    """The chosen values, and their runs on the fresh seeds."""

    values: Values
    runs: list[Run]
    fell_back: bool = False

    @property
    def losses(self) -> list[float]:
        return [run.loss for run in self.runs]

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)


class Reached(NamedTuple):
    """The length of run that ends at the yardstick's loss, and the values that it has."""

    values: Values
    steps: int | None = None
    error: float = math.nan


@dataclass
class Entry:
    """One contender on one task, with its runs in `log` under `key`."""

    name: str
    contender: Contender
    task: Task
    log: Log
    key: str
    steps: int
    untrained: float
    errors: dict[str, int] = field(default_factory=dict)  # after the search, with the run's length

    @functools.cached_property
    def search(self) -> Search:
        ranges, start = self.contender.ranges, self.contender.start
        rate = float(self.contender.settings(start).get("lr") or FIRST_RATE)
        return Search(ranges, start, rate, self.steps, self.untrained)

    def trials(self, count: int) -> list[Run]:
        """The search. An optimizer with nothing to tune has none."""
        keys = [f"{self.key} trial {n}" for n in range(count if self.contender.ranges else 0)]
        done = [Run(**result) for key in keys if (result := self.log.result(key))]
        if not (missing := [key for key in keys if not self.log.result(key)]):
            return done
        taken = [key for key in missing if self.log.claimed(key) is not None]
        opening = self.search.opening(done)

        def choose() -> Values:
            return opening or self.search.propose(done, [self.log.claimed(key) for key in taken])

        def run(values: Values, check: Check) -> dict:
            if same := [trial for trial in done if trial.values == values]:
                return asdict(same[0])
            prune = functools.partial(hopeless, values, trials=done, untrained=self.untrained)
            start = functools.partial(self.start, values, TUNING_SEED, self.steps)
            return asdict(runs.finish(start, values, _TRIAL, check, prune))

        free = [] if opening and taken else [key for key in missing if key not in taken][:1]
        best = "".join(f", best loss {trial.loss:.4g}" for trial in ranked(done)[:1])
        raise Waiting(
            Job(
                key, f"{self.name}: trial {keys.index(key) + 1} of {count}{best}", run, choose, True
            )
            for key in free + taken
        )

    def measure(self, trials: Sequence[Run], seeds: Sequence[int]) -> Measured:
        """The best trial's values on fresh seeds. With no complete trial, there are no runs."""
        if not trials:
            return Measured({}, self._runs({}, self.steps, seeds, _CURVE))
        candidates = [trial.values for trial in ranked(trials)]
        if not candidates:
            return Measured(self.contender.start, [trials[0]])
        values = candidates[0]
        for attempt in range(FALLBACKS + 1):
            measured = Measured(values, self._runs(values, self.steps, seeds, _CURVE), attempt > 0)
            lower = [
                other for other in candidates if other.get("lr", 1) < 0.9 * values.get("lr", 0)
            ]
            if math.isfinite(measured.loss) or not lower:
                break
            values = lower[0]
        return measured

    def reach(
        self, ours: Measured, yardstick: Measured, seeds: Sequence[int], limit: int
    ) -> Reached:
        """Find the length roughly on one seed, mend the rate there, and then find it on all."""
        if not math.isfinite(ours.loss):
            return Reached(ours.values)
        target, known = yardstick.loss, {self.steps: ours.loss}
        grid = lengths.grid(self.steps, limit)
        noise = math.hypot(spread(ours.losses), spread(yardstick.losses))

        seen = [ours.loss]

        def on_one_seed(steps: int) -> float:
            seen.append(self._loss(ours.values, steps, seeds[:1]) - ours.losses[0] + ours.loss)
            return seen[-1]

        jump = 1.6 if abs(ours.loss - target) > noise else 1.26
        first = self.steps / jump if ours.loss <= target else self.steps * jump
        rough = lengths.crossing(on_one_seed, known, target, grid, first, rough=True)
        if not rough and (limit == self.steps or not min(seen) <= target + noise):
            return Reached(ours.values)
        near = min(grid, key=lambda n: abs(math.log(n / (rough.steps if rough else limit))))
        values = self._retuned(ours.values, near)
        on_all = functools.partial(self._loss, values, seeds=seeds)
        if not (found := lengths.crossing(on_all, known, target, grid, near)):
            return Reached(values)
        error = found.steps * noise / math.sqrt(len(seeds)) / found.slope
        return Reached(values, round(found.steps), error)

    def _retuned(self, values: Values, steps: int) -> Values:
        """The best rate shifts with the length, which would favour whoever needs the tuned one."""
        if "lr" not in values or 1 / RETUNE < steps / self.steps < RETUNE:
            return values
        rates = (rounded(values["lr"] * factor) for factor in (RETUNE, 1 / RETUNE))
        options = [values, *(values | {"lr": self.contender.ranges["lr"].clip(r)} for r in rates)]
        losses = together(functools.partial(self._loss, v, steps, [TUNING_SEED]) for v in options)
        return options[losses.index(min(losses))]

    def start(self, values: Values, seed: int, steps: int) -> Training:
        return Training(self.task, self.contender, values, seed, steps)

    def _loss(self, values: Values, steps: int, seeds: Sequence[int]) -> float:
        return Measured(values, self._runs(values, steps, seeds, _END)).loss

    def _runs(
        self, values: Values, steps: int, seeds: Sequence[int], points: tuple[int, ...]
    ) -> list[Run]:
        def job(seed: int) -> Job:
            start = functools.partial(self.start, values, seed, steps)
            return Job(
                f"{self.key} {sorted(values.items())} {steps} steps, seed {seed}, {len(points)}",
                f"{self.name}: {steps:,} steps on seed {seed}",
                lambda _, check: asdict(runs.finish(start, values, points, check)),
            )

        done = [Run(**result) for result in results(self.log, [job(seed) for seed in seeds])]
        self.errors |= {run.error: steps for run in done if run.error}
        return done
