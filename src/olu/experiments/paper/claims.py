"""A claim of the paper, and the measurements that decide it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from olu.report.page import Block

ROUNDING = 1e-9
"""The slack for float64 arithmetic, in an equality or a bound."""


class Check(NamedTuple):
    """A measured figure, and the closed interval that it must lie in. NaN lies in none."""

    name: str
    value: Any
    low: float = -math.inf
    high: float = math.inf

    @property
    def passed(self) -> bool:
        return bool(self.low <= self.value <= self.high)

    def to_dict(self) -> dict[str, Any]:
        numbers = {"value": float(self.value), "low": self.low, "high": self.high}
        finite = {key: x if math.isfinite(x) else None for key, x in numbers.items()}
        return {"name": self.name, **finite, "passed": self.passed}


class Correction(NamedTuple):
    """Where the paper is wrong. The `counterexample` passes only if it refutes what is printed.

    A misprint is a wrong index, sign or constant: once it is mended, the argument stands as it is.
    A change of substance needs another assumption, conclusion or step of proof.
    """

    kind: Literal["misprint", "substance"]
    printed: str
    corrected: str
    counterexample: Sequence[Check]


@dataclass(frozen=True)
class Claim:
    """A statement, corrected if need be. It holds if every check passes."""

    id: str
    place: str
    statement: str
    formulas: Sequence[str]
    method: str
    checks: Sequence[Check]
    correction: Correction | None = None
    exhibits: Sequence[Block] = ()

    @property
    def evidence(self) -> list[Check]:
        return [*self.checks, *(self.correction.counterexample if self.correction else ())]

    @property
    def holds(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.evidence)

    def to_dict(self) -> dict[str, Any]:
        """One object of `claims.json`."""
        fix = self.correction
        return {
            "id": self.id,
            "claim": f"{self.place}: {self.statement}",
            "holds": self.holds,
            "as_printed": self.holds and fix is None,
            "method": self.method,
            "figures": [check.to_dict() for check in self.checks],
            "correction": fix
            and {
                "kind": fix.kind,
                "printed": fix.printed,
                "corrected": fix.corrected,
                "counterexample": [check.to_dict() for check in fix.counterexample],
            },
        }


def same(name: str, a: Any, b: Any, tolerance: float = ROUNDING) -> Check:
    """The largest difference between two things that should be equal."""
    return Check(name, np.max(np.abs(np.subtract(a, b))), high=tolerance)


def near(name: str, value: Any, target: float, tolerance: float = ROUNDING) -> Check:
    return Check(name, value, target - tolerance, target + tolerance)


def exponent(x: Any, y: Any) -> float:
    """The k of the best fit to `y = c x^k`."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])
