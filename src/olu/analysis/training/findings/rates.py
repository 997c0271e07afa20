"""Findings on the learning rate: the whole model's, and each layer's."""

from collections.abc import Iterator

import numpy as np

from olu.analysis.training.findings.finding import Finding
from olu.analysis.training.findings.gradients import dead_units
from olu.analysis.training.layers import Layers
from olu.analysis.training.log import Log

_OUTSIZED, _LARGE, _UNEVEN = 15, 4, 2  # times the other layers' median
_LASTING = 0.2  # of the run
_LEAP, _FAR_LEAP = 1, 5  # a step, over the weights at the start
_EARLY = 200  # steps. Later, weights that have grown may well take such steps.
_SURGE, _EXPLOSION = 100, 1000  # times the first gradient
_SILENCED = 0.5  # of the gradients that were not zero at first
_LEAST_ROUNDS = 100
_ALIKE = 0.6  # a cosine
_NEAR = 0.25  # the length of the whole path, over the weights


def check(log: Log, layers: Layers) -> Iterator[Finding]:
    if not log.measured.any():
        return
    outsized = list(_large_steps(log, layers))
    if evidence := _leaps(log, layers):
        yield _too_high(evidence)
    yield from outsized
    # Either fault would slow the other layers down at any rate.
    if not (outsized or any(dead_units(log, layers))) and (evidence := _creeps(log, layers)):
        yield Finding("rate too low", [], f"{evidence} Try ten times the rate, or more.")


def explosion(log: Log, layers: Layers) -> Iterator[Finding]:
    """One faulty layer can cause it too, so it comes after the findings that name one."""
    if log.measured.any() and not any(check(log, layers)) and (evidence := _explodes(log)):
        yield _too_high(evidence)


def _too_high(evidence: str) -> Finding:
    return Finding("rate too high", [], f"{evidence} Try a tenth of the rate, or less.")


def _leaps(log: Log, layers: Layers) -> str:
    """A step as long as the weights erases them. Where norms follow, that can do no harm."""
    start = _initial_weights(layers)
    steps = np.fmax.reduce(layers.update_norm[: max((log.steps <= _EARLY).sum(), 1)])
    leap = _typical((steps / start)[start > 0])
    harm = _loss_rose(log) or _silenced(log)
    surge = np.fmax.reduce(norms := np.linalg.norm(layers.gradient_norm, axis=1))
    if not harm and (surge := surge / _first(norms)) >= _SURGE:
        harm = f"the gradient grew {surge:.3g}-fold"
    if not leap >= (_LEAP if harm else _FAR_LEAP) or (not harm and _loss_halved(log)):
        return ""
    text = f"One step moved a typical layer {leap:.3g} times the size of its initial weights"
    return f"{text}{', and ' * bool(harm)}{harm}."


def _explodes(log: Log) -> str:
    """Too high a rate feeds on itself over several steps, which one bad batch does not."""
    sizes = np.abs(log.sample).max(1, initial=0).astype(float)
    growth = sizes / _first(sizes)
    if not ((growth >= _EXPLOSION).any() and (growth >= 10).sum() > 1):
        return ""
    is_finite = (
        np.isfinite(log.ledger).all() and np.isfinite(log.gradient_norm[log.measured > 0]).all()
    )
    harm = (_loss_rose(log) or _silenced(log)) if is_finite else "then overflowed"
    step = log.sample_steps[(growth >= _EXPLOSION).argmax()]
    return harm and f"The gradient grew {_EXPLOSION:,}-fold by step {step:,}, and {harm}."


def _creeps(log: Log, layers: Layers) -> str:
    """Weights that get anywhere use up their gradient: its mean falls, or turns."""
    rates = np.fmax.reduce(log.lr, axis=1)
    is_warming = rates[-1] > 1.05 * rates[len(rates) * 3 // 4 - 1]
    if len(log.sample) < _LEAST_ROUNDS or is_warming:
        return ""
    sample = log.sample.astype(float)
    sample = np.nan_to_num(sample / np.linalg.norm(sample, axis=0))
    means = np.array([quarter.mean(0) for quarter in np.array_split(sample, 4)])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    cosine = (means[1:3] @ means[3]).min()
    widths = np.diff(log.steps, prepend=0)
    paths = widths @ layers.update_norm / np.fmax.reduce(layers.weight_norm)
    if not (cosine >= _ALIKE and (path := _typical(paths)) <= _NEAR):
        return ""
    return (
        f"All the steps together moved a typical layer by {100 * path:.2g}% of its weights, and "
        f"the mean gradient still points as it did at step {log.sample_steps[len(sample) // 4]:,} "
        f"(cosine {cosine:.2f})."
    )


def _loss_rose(log: Log) -> str:
    so_far = log.true_change.cumsum() * (-1 if log.maximize else 1)
    if not (so_far > 0).any():
        return ""
    return f"the loss was worse at step {log.ledger_steps[(so_far > 0).argmax()]:,} than at first"


def _loss_halved(log: Log) -> bool:
    return len(log.loss) > 0 and 0 <= log.loss[-1] <= -log.true_change.sum()


def _silenced(log: Log) -> str:
    taken = (log.measured > 0) * log.sizes
    live = np.nansum(taken * (1 - log.zero_share), axis=1) / taken.sum(1)
    live = live[np.isfinite(live)]
    if not (len(live) and live[-1] < (1 - _SILENCED) * live[0]):
        return ""
    return f"{1 - live[-1]:.0%} of the gradients are now zero"


def _initial_weights(layers: Layers) -> np.ndarray:
    return layers.weight_norm[(layers.measured_size > 0).argmax(0), np.arange(len(layers.names))]


def _first(sizes: np.ndarray) -> float:
    return next(iter(sizes[sizes > 0]), np.nan)


def _typical(values: np.ndarray) -> float:
    """The lower median, of those that are numbers."""
    values = np.sort(values[~np.isnan(values)])
    return values[(len(values) - 1) // 2] if len(values) else np.nan


def _large_steps(log: Log, layers: Layers) -> Iterator[Finding]:
    """Under Adam all layers take steps of one size, and under SGD in one proportion to their
    gradients. A layer with too high a learning rate stands out both ways, under either."""
    size = _over_median(layers.update_norm / np.sqrt(layers.measured_size))
    gain = _over_median(layers.update_norm / layers.gradient_norm)
    outsized = (np.minimum(size, gain) >= _LARGE) & (np.maximum(size, gain) >= _OUTSIZED)
    # LAMB and Adafactor give larger weights larger steps on purpose.
    outsized &= ~(_over_median(layers.update_norm / _initial_weights(layers)) < _UNEVEN)
    lasting = outsized.sum(0) / np.isfinite(size + gain).sum(0)
    found = np.flatnonzero((lasting >= _LASTING) & (outsized.sum(0) > 1))
    typical = {at: np.median(size[outsized[:, at], at]) for at in found}
    for at in sorted(typical, key=typical.__getitem__, reverse=True):
        yield Finding(
            "large steps",
            [layers.names[at]],
            f"Its weights move {typical[at]:,.0f} times as far in a step as a typical layer's, in "
            f"{lasting[at]:.0%} of the run. Check its learning rate.",
        )


def _over_median(values: np.ndarray) -> np.ndarray:
    """Each value over the lower median of its row, among those that are finite and above 0."""
    values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
    middle = np.maximum(np.isfinite(values).sum(1, keepdims=True) - 1, 0) // 2
    return values / np.take_along_axis(np.sort(values, axis=1), middle, axis=1)
