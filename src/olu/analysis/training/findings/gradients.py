"""Findings on gradients that are missing, have died or are not finite."""

from collections.abc import Iterator

import numpy as np

from olu.analysis.training.findings.finding import Finding
from olu.analysis.training.layers import Layers
from olu.analysis.training.log import LOOKS, Log

_FADED = 1e-5  # of its largest, both in size and as a part of the model's gradient
_SILENCE, _PAUSES = 10, 5  # steps, and times its longest pause before
_DEAD, _LEAST_UNITS = 0.85, 8  # A ReLU layer can lose most of its units and train well.


def missing(log: Log, layers: Layers) -> Iterator[Finding]:
    if not log.measured.any():
        return
    sampled = np.isin(np.arange(len(log.names)), log.sample_owner[log.sample.any(0)])
    had = (log.measured > 0) & (log.zero_share < 1)
    silent = ~had.any(0) & ~sampled & (log.sizes > 0)
    absent = silent & (log.measured.sum(0) == 0)
    causes = {
        "Its gradient was zero at every step. Look for dead units, or a factor of zero.": (
            silent & ~absent
        ),
        "Its .grad was None at every step: the loss does not use it, or it is detached.": (
            absent & log.trainable & log.optimized
        ),
        "It requires a gradient, but is not in this optimizer.": (
            absent & log.trainable & ~log.optimized
        ),
    }
    for text, chosen in causes.items():
        if chosen.any():
            yield Finding("no gradient", _named(log, layers, chosen), text)


def stopped(log: Log, layers: Layers) -> Iterator[Finding]:
    """A layer that takes turns, as an expert does, has paused before and come back."""
    steps, sizes = _sizes(log)
    if not len(steps):
        return
    parts = sizes / sizes.max(1, keepdims=True)
    is_small = [x < _FADED * np.fmax.reduce(x, where=x < np.inf, initial=0) for x in (sizes, parts)]
    live = ~((sizes == 0) | (is_small[0] & is_small[1]))
    latest = np.maximum.accumulate(np.where(live, steps[:, None], 0))
    pauses = np.where(live | (latest == 0), 0, steps[:, None] - latest)
    last = latest[-1]
    longest = np.where(latest < last, pauses, 0).max(0)
    chosen = pauses[-1] >= np.maximum(_SILENCE, _PAUSES * longest)
    onsets = np.searchsorted(steps, last, side="right")
    for onset in np.unique(onsets[chosen]):
        some = chosen & (onsets == onset)
        state = f"under {_FADED:g} of what it was" if sizes[onset:, some].any() else "zero or None"
        about = "about " * int(steps[onset] - steps[onset - 1] > 1)
        text = f"Its gradient has been {state} from {about}step {steps[onset]:,} on."
        names = _named(log, layers, some)
        if not log.trainable[some].any():
            text += " It is now frozen."
        elif len(names) > 1:
            text += f" Look at {names[-1]}, the last of these, and at what follows it."
        yield Finding("gradient stopped", names, text)


def _sizes(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the root mean square of each parameter's gradient at each.

    The measures cover all coordinates but may merge or miss steps, and the sample the reverse.
    """
    taken = log.measured.any(1)
    firsts = np.where(log.measured.max(1) > 1, np.append(0, log.steps[:-1]) + 1, log.steps)[taken]
    steps = np.union1d(firsts, log.sample_steps)
    sizes = np.zeros((len(steps), len(log.names)))
    measured = np.where(log.measured > 0, log.gradient_norm / np.sqrt(log.sizes.clip(1)), 0)
    sizes[np.searchsorted(steps, firsts)] = measured[taken]
    rounds = np.searchsorted(steps, log.sample_steps)
    for owner in np.unique(log.sample_owner):
        sampled = np.sqrt(np.square(log.sample[:, log.sample_owner == owner], dtype=float).mean(1))
        sizes[rounds, owner] = np.maximum(sizes[rounds, owner], sampled)
    return steps, sizes


def dead_units(log: Log, layers: Layers) -> Iterator[Finding]:
    if not len(log.dead_units):
        return
    shares = log.dead_units / log.units
    found = np.flatnonzero((shares[-1] >= _DEAD) & (log.units >= _LEAST_UNITS))
    for at in found[np.argsort(-shares[-1, found], kind="stable")]:
        # The inspections in a row that make a unit dead began before it was counted.
        since = max(np.flatnonzero(np.append(True, shares[:, at] < _DEAD))[-1] - LOOKS + 1, 0)
        when = f"step {log.inspection_steps[since]:,} or before" if since else "the start"
        yield Finding(
            "dead units",
            [layers.names[layers.of_parameter[at]]],
            f"{log.dead_units[-1, at]:,} of its {log.units[at]:,} units get no gradient, and most "
            f"have had none since {when}. With ReLU, look for a large negative bias, or a rate "
            "that was too high.",
        )


def not_finite(log: Log, layers: Layers) -> Iterator[Finding]:
    broken = ~np.isfinite(layers.gradient_norm + layers.update_norm)
    if broken.any():
        row = broken.any(1).argmax()
        names = [layers.names[at] for at in np.flatnonzero(broken[row])]
        text = f"A gradient or an update overflowed or was NaN, by step {log.steps[row]:,}."
        yield Finding("not finite", names, text)
    elif (broken := ~np.isfinite(log.ledger).all(1)).any():
        step = log.ledger_steps[broken.argmax()]
        yield Finding("not finite", [], f"The ledger met an inf or NaN, by step {step:,}.")


def _named(log: Log, layers: Layers, chosen: np.ndarray) -> list[str]:
    """A layer's name where all its parameters are chosen, and otherwise theirs."""
    partial = layers.total(~chosen) > 0
    names = (
        str(log.names[at]) if partial[layer] else layers.names[layer]
        for at, layer in zip(np.flatnonzero(chosen), layers.of_parameter[chosen], strict=True)
    )
    return list(dict.fromkeys(names))
