"""Choose codes for a rule's fields, from how long each remembers a rounding error."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from olu.compile.names import GRADIENT, LR, WEIGHT, Name
from olu.compile.rules.rule import Rule
from olu.compile.rules.tracing import initial_values, sizes_of
from olu.kernels.program import Array, assemble
from olu.step import formats
from olu.step.codes import Code
from olu.step.options import Options
from olu.step.update import is_replayed

_SHAPE = 3, 3
_LONGEST = 1e6  # steps: the memory of a field that never forgets


def codes_for(
    rule: Rule, options: Options, settings: Mapping[str, float], start: "Start"
) -> tuple[Code, ...]:
    """The shortest codes that keep the update within the error of `options.state`."""
    if options.state == "full":
        return ()
    # Two digits of each distance from 1 or 0, so that a schedule seldom needs a new answer.
    rounded = [1 - _short(1 - x) if 0.5 < x < 1 else _short(x) for x in settings.values()]
    return _codes(rule, options.state, is_replayed(options, rule), tuple(rounded), start)


class Start:
    """A rule's initial state by field, with the hash that its traced values lack."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields, self._key = (
            fields,
            assemble({Array(k, "float64"): v for k, v in fields.items()}),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Start) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _short(x: float) -> float:
    return float(f"{x:.1e}")


@functools.lru_cache(1024)
def _codes(
    rule: Rule, name: str, replayable: bool, settings: tuple[float, ...], start: Start
) -> tuple[Code, ...]:
    fields, random = rule.stored(replayable)[0], np.random.default_rng(0)
    given: dict = {Name("setting", k): v for k, v in zip(rule.settings, settings, strict=True)}
    given |= {LR: 1e-3, WEIGHT: random.normal(size=_SHAPE)} | (
        sizes_of(_SHAPE) if rule.is_matrix else {}
    )

    def after(state: Mapping[str, Any], loss: np.ndarray) -> dict[str, Any]:
        inputs = {Name("state", f): rule.filled(f, value, _SHAPE) for f, value in state.items()}
        return rule.round([given | inputs | {GRADIENT: loss}])[0][0]

    # A few losses first, to leave the initial state, where a rule may be at a kink.
    state = functools.reduce(
        after, random.normal(size=(4, *_SHAPE)), initial_values(start.fields, _SHAPE)
    )
    idle, kept = after(state, zero := np.zeros(_SHAPE)), {}
    for field in fields:  # the share of a small change that is left after a zero loss
        old = rule.filled(field, state[field], _SHAPE)
        change = 1e-6 * np.where(old == 0, 1.0, old) * random.normal(size=old.shape)
        left = after(state | {field: old + change}, zero)[field] - idle[field]
        kept[field] = np.linalg.norm(left) / np.linalg.norm(change)
    kinds = {field: rule.kinds[field] for field in fields}
    for mean, square in zip(*formats.of_kinds(kinds, "mean", "mean square"), strict=False):
        if kept[mean] ** 2 > kept[square]:  # it would outgrow the root, which its code must hold
            kinds[mean] = None
    ratios, scales = formats.of_kinds(kinds, "ratio", "scale")
    # Once losses come again, a ratio fades as its sum does, and a scale as its square does.
    # But a ratio that grows meanwhile has outliers, which no short code holds.
    for ratio, scale in zip(ratios, scales, strict=False):
        kept[ratio] *= kept[scale] if kept[ratio] < 1.001 else 1
    kept |= {scale: kept[scale] ** 2 for scale in scales}
    memory = {f: 1 / np.fmax(1 - share**2, 1 / _LONGEST) for f, share in kept.items()}
    return formats.choose(name, kinds, memory, rule.jumps, blocks=not rule.is_matrix)
