"""What a comparison finds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from scipy import stats

from olu.tuning.search.trials import Run

Verdict = Literal["yardstick", "better", "tie", "worse", "failed", "unknown"]


@dataclass(frozen=True)
class Row:
    """One optimizer's result. Losses are validation losses on seeds that tuning never saw."""

    loss: float  # the mean after the full steps; inf if it failed
    spread: float  # the standard deviation over seeds; NaN with one seed
    losses: list[float]
    verdict: Verdict  # against the yardstick's loss
    settings: dict[str, Any]  # the searched and the fixed ones
    edges: list[str]  # the settings whose best value is at the edge of its range
    steps: int | None  # to reach the yardstick's loss; None if the longest run allowed does not
    steps_error: float  # the standard error that the seeds' noise gives `steps`, or NaN
    steps_settings: dict[str, Any]  # of the run of that length, whose rate may differ
    seconds: float | None  # of that run
    step_seconds: float | None
    curve: list[list[float]]  # step and mean loss, over the full steps
    timed_curve: list[list[float]]  # step, seconds and loss, of the timed run on one seed
    trials: list[Run]
    notes: list[str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`rows` by name, the yardstick's first."""

    rows: dict[str, Row]
    steps: int
    longest: int  # the most steps that a run could take
    trials: int
    seeds: int
    machine: str  # that timed the runs

    @property
    def yardstick(self) -> str:
        return next(iter(self.rows))

    def speedup(
        self, name: str, over: str | None = None, unit: Literal["steps", "seconds"] = "steps"
    ) -> float | None:
        """The steps or seconds of `over`, by default the yardstick, divided by those of `name`.

        Both are to reach the yardstick's loss. None if either did not reach it.
        """
        if unit not in ("steps", "seconds"):
            raise ValueError(f"unit must be 'steps' or 'seconds', not {unit!r}")
        theirs, ours = (getattr(self.rows[n], unit) for n in (over or self.yardstick, name))
        return theirs / ours if theirs and ours else None

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, where a number that is not finite is None."""
        return _jsonable(asdict(self) | {"yardstick": self.yardstick})


def spread(losses: Sequence[float]) -> float:
    """The sample standard deviation, or NaN where there is none."""
    usable = len(losses) > 1 and all(map(math.isfinite, losses))
    return statistics.stdev(losses) if usable else math.nan


def verdict(losses: Sequence[float], yardstick: Sequence[float]) -> Verdict:
    """A tie unless Welch's test tells the means apart, at 5%, by more than float32 rounds.

    Positive losses are tested by their logarithms, or a large, noisy one would tie with any.

    >>> verdict([1.0, 1.1, 1.2], [1.1, 1.2, 1.3]), verdict([1.0, 1.1, 1.2], [2.1, 2.2, 2.3])
    ('tie', 'better')
    """
    ours, theirs = statistics.fmean(losses), statistics.fmean(yardstick)
    if not math.isfinite(ours):
        return "failed"
    if len(losses) < 2:
        return "unknown"
    if math.isclose(ours, theirs, rel_tol=1e-5):
        return "tie"
    if min(*losses, *yardstick) > 0:
        losses, yardstick = [*map(math.log, losses)], [*map(math.log, yardstick)]
    if spread(losses) or spread(yardstick):
        first, second = ((statistics.fmean(x), spread(x), len(x)) for x in (losses, yardstick))
        if stats.ttest_ind_from_stats(*first, *second, equal_var=False).pvalue >= 0.05:
            return "tie"
    return "better" if ours < theirs else "worse"


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_jsonable(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else repr(value)
