"""Findings from where the loss went."""

from collections.abc import Iterator

import numpy as np

from olu.analysis.training.findings.finding import Finding
from olu.analysis.training.layers import Layers
from olu.analysis.training.log import Log

_STRETCHES, _ENOUGH = 8, 5  # In fewer stretches, a layer may rise in all by chance.
_HARMFUL = 0.15  # of all the layers' changes in all stretches, in absolute value
_STEADY = 0.9  # of a layer's own
_SLIGHT = 0.01  # of all the layers' shares, in absolute value
_UNEXPLAINED = 0.05  # of the probes' changes
_MISFIT = 0.1  # of what is unexplained


def wrong_sign(log: Log, layers: Layers) -> Iterator[Finding]:
    """A backward pass that negates a gradient negates its share too, so twice that goes missing."""
    if not _is_incomplete(log):
        return
    missing = log.true_change - log.ledger.sum(1)
    # One layer, one parameter, or every layer up to some point.
    suspects = np.hstack([layers.ledger, log.ledger, layers.ledger.cumsum(1)])
    misfits = np.abs(missing[:, None] + 2 * suspects).sum(0) / np.abs(missing).sum()
    if misfits.min() < _MISFIT:
        names, at = [*layers.names, *log.names.tolist()], int(misfits.argmin())
        text = (
            "The probes' true changes fit the ledger only with this share's sign flipped. Its "
            "backward pass seems to negate the gradient."
        )
        found = [names[at]] if at < len(names) else layers.names[: at - len(names) + 1]
        yield Finding("wrong sign", found, text)


def harm(log: Log, layers: Layers) -> Iterator[Finding]:
    ledger = layers.ledger[: np.isfinite(layers.ledger).all(1).cumprod().sum()]
    rises = -ledger if log.maximize else ledger
    totals = rises.sum(0)
    kind = "lowered the objective" if log.maximize else "raised the loss"
    stretches = np.array_split(rises, min(max(len(rises), 1), _STRETCHES))
    changes = np.abs([stretch.sum(0) for stretch in stretches]).sum(0)
    # A small layer does little harm, but one that climbs does it in every stretch.
    climbs = (totals >= _STEADY * changes) & (totals > _SLIGHT * np.abs(totals).sum())
    harmful = np.flatnonzero(
        (totals > _HARMFUL * changes.sum()) | (climbs & (len(rises) >= _ENOUGH))
    )
    for at in harmful[np.argsort(-totals[harmful])]:
        # The stretch with the greatest rise.
        so_far = np.concatenate([[0], rises[:, at].cumsum()])
        end = int((so_far - np.minimum.accumulate(so_far)).argmax())
        first, last = np.concatenate([[0], log.ledger_steps])[[int(so_far[:end].argmin()), end]]
        text = (
            f"Its moves {kind} by {totals[at]:.4g}, in steps {min(first + 1, last):,} to {last:,}. "
            f"The other layers together changed it by {np.delete(ledger, at, axis=1).sum():.4g}."
        )
        yield Finding(kind, [layers.names[at]], text)


def remainder(log: Log, layers: Layers) -> Iterator[Finding]:
    if _is_incomplete(log):
        yield Finding(
            "ledger incomplete",
            [],
            f"The gradients leave {log.remainder:.4g} of a change of {log.true_change.sum():.4g} "
            "unexplained. Either the closure draws a new batch at each call, the loss is too "
            "coarse or rough between probes, or a backward pass is not its forward's derivative.",
        )


def _is_incomplete(log: Log) -> bool:
    return _UNEXPLAINED * np.abs(log.true_change).sum() < abs(log.remainder) < np.inf
