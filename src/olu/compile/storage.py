"""Choose codes for a rule's fields, from how long each remembers a rounding error."""

import functools
from collections.abc import Mapping

import numpy as np

from olu.compile.names import GRADIENT, LR, Name
from olu.compile.rule import Rule
from olu.step import formats
from olu.step.codes import Code
from olu.step.options import Options

_LOSSES = 1.0, -0.6, 0.8  # to leave the initial state, where a rule may be at a kink
_LONGEST = 1e6  # steps: the memory of a field that never forgets


def codes_for(
    rule: Rule, options: Options, settings: Mapping[str, float], start: Mapping[str, float]
) -> tuple[Code, ...]:
    """The shortest codes that keep the update within the error of `options.state`."""
    if options.state == "full":
        return ()
    # Two digits of each distance from 1 or 0, so that a schedule seldom needs a new answer.
    rounded = [1 - _short(1 - x) if 0.5 < x < 1 else _short(x) for x in settings.values()]
    return _codes(rule, options.state, options.query == "uniform", tuple(rounded), *start.values())


def _short(x: float) -> float:
    return float(f"{x:.1e}")


@functools.lru_cache(1024)
def _codes(
    rule: Rule, name: str, replayable: bool, settings: tuple[float, ...], *start: float
) -> tuple[Code, ...]:
    fields = rule.stored(replayable)[0]
    given = {Name("setting", k): v for k, v in zip(rule.settings, settings, strict=True)}

    def after(state: Mapping[str, float], loss: float) -> dict[str, float]:
        inputs = {Name("state", field): value for field, value in state.items()}
        return rule.round([given | inputs | {GRADIENT: loss, LR: 1e-3}])[0][0]

    state = functools.reduce(after, _LOSSES, dict(zip(rule.kinds, start, strict=True)))
    idle, kept = after(state, 0.0), {}
    for field in fields:  # the share of a small change that is left after a zero loss
        change = 1e-6 * (abs(state[field]) or 1.0)
        kept[field] = abs(after(state | {field: state[field] + change}, 0.0)[field] - idle[field])
        kept[field] /= change
    kinds = {field: rule.kinds[field] for field in fields}
    ratios, scales = ([f for f in fields if kinds[f] == kind] for kind in ("ratio", "scale"))
    # Once losses come again, a ratio fades as its sum does, and a scale as its square does.
    # But a ratio that grows meanwhile has outliers, which no short code holds.
    for ratio, scale in zip(ratios, scales, strict=False):
        kept[ratio] *= kept[scale] if kept[ratio] < 1.001 else 1
    kept |= {scale: kept[scale] ** 2 for scale in scales}
    memory = {f: 1 / np.fmax(1 - share**2, 1 / _LONGEST) for f, share in kept.items()}
    return formats.choose(name, kinds, memory, rule.jumps)
