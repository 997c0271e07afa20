"""When to give a trial up.

Under a decaying schedule a high rate looks worse early and ends better, so a trial is not ranked
against others at the same step. It is asked whether it could still win.
"""

from collections.abc import Sequence

from olu.tuning.search.trials import Run, Values

WITNESSES = 3
MARGIN = 2.0


def hopeless(
    values: Values, step: int, loss: float, trials: Sequence[Run], untrained: float
) -> float | None:
    """An estimate of the final loss, if twice the largest fall seen from this step would not win.

    A trial at a higher rate than any that has finished may fall further still, and is left alone.

    >>> done = [Run({"lr": 0.1}, "complete", 1.0, [[50, 1.5], [100, 1.0]])] * 3
    >>> [hopeless({"lr": lr}, 50, loss, done, 9.0) for lr, loss in [(0.1, 2), (0.1, 3), (0.2, 3)]]
    [None, 2.5, None]
    """
    seen = [t for t in trials if t.state == "complete" and t.loss < untrained]
    if len(seen) < WITNESSES or values.get("lr", 0) > max(t.values.get("lr", 0) for t in seen):
        return None
    fall = max(0.0, *(at - t.loss for t in seen for when, at in t.curve if when == step))
    return loss - fall if loss - MARGIN * fall > min(t.loss for t in seen) else None
