"""Tune optimizers alike on one task, and measure them on fresh seeds. See `olu.compare`."""

from olu.tuning.contenders.contender import Contender
from olu.tuning.contenders.ranges import Range
from olu.tuning.plan import tune
from olu.tuning.result import Comparison, Row
from olu.tuning.training import Task, warm_then_decay, warm_then_hold

__all__ = [
    "Comparison",
    "Contender",
    "Range",
    "Row",
    "Task",
    "tune",
    "warm_then_decay",
    "warm_then_hold",
]
