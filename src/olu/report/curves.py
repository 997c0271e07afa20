"""A plot of loss curves."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from olu.report import plots


def plot_curves(curves: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    """One line for each named list of (seconds, loss), which starts with the untrained model."""
    losses = np.array([loss for curve in curves.values() for _, loss in curve])
    untrained = max(curve[0][1] for curve in curves.values())
    with plots.panels(height=4.6) as (axes,):
        # Dashes keep two optimizers visible where they agree.
        for (name, curve), style in zip(curves.items(), cycle(["-", "--", "-.", ":"])):
            points = zip(*curve, strict=True)
            axes.plot(*points, style, marker="o", markevery=[-1], label=plots.plain(name))
        # Neither the first fall nor a run that diverged may flatten the ends, which decide a race.
        low = np.nanmin(losses)
        ends = [curve[-1][1] for curve in curves.values() if curve[-1][1] < untrained]
        if (span := max(0.3 * (untrained - low), 1.2 * (max(ends, default=untrained) - low))) > 0:
            axes.set_ylim(low - 0.05 * span, low + span)
        axes.set(xlabel="seconds of training", ylabel="validation loss (nats a character)")
        axes.legend()
    return axes.figure


def save_curves(curves: Mapping[str, Sequence[tuple[float, float]]], path: Path) -> None:
    """Write `plot_curves` to an image file."""
    plot_curves(curves).savefig(path, dpi=150)
