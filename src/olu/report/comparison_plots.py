"""The plots of `olu.compare`. An optimizer has one colour in all of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from olu.report import plots
from olu.report.page import Plot
from olu.tuning import Comparison

_COLUMNS = 3
_DASHES = ["-", "--", ":"]  # for when the colours run out


def to_the_loss(result: Comparison) -> list[Plot]:
    """The timed runs."""
    curves = {name: row.timed_curve for name, row in result.rows.items() if row.steps}
    caption = (
        "Each run has the length, and so the schedule, at which the mean over seeds ends at the "
        "yardstick's loss, which is the grey line. These are the timed runs, on one seed."
    )
    return _curves(result, curves, caption)


def at_equal_steps(result: Comparison) -> list[Plot]:
    """The full runs, with seconds from the timed runs' pace."""
    curves = {
        name: [[step, step * (row.step_seconds or math.nan), loss] for step, loss in row.curve]
        for name, row in result.rows.items()
    }
    caption = (
        "The mean over the fresh seeds. A loss falls as its rate decays, so where a curve crosses "
        "the grey line overstates the steps that a run of its own would need."
    )
    return _curves(result, curves, caption)


def _curves(
    result: Comparison, curves: Mapping[str, Sequence[Sequence[float]]], caption: str
) -> list[Plot]:
    drawn = {name: np.array(curve) for name, curve in curves.items() if curve}
    if not drawn:
        return []
    with plots.panels(2, height=3.4, sharey=True) as both:
        for column, (axes, unit) in enumerate(zip(both, ["step", "seconds"], strict=True)):
            for name, curve in drawn.items():
                style = _style(result, name) | {"marker": "o", "markevery": [-1]}
                axes.plot(curve[:, column], curve[:, 2], label=plots.plain(name[:40]), **style)
            axes.axhline(result.rows[result.yardstick].loss, color=plots.GREY, lw=0.8)
            axes.set(xlabel=unit, xlim=(0, None))
        losses = np.concatenate([curve[:, 2] for curve in drawn.values()])
        # One optimizer's wild start must not flatten the rest.
        top = max(*(curve[-1, 2] for curve in drawn.values()), *next(iter(drawn.values()))[:, 2])
        _frame(both[0], losses, top)
        both[0].figure.legend(
            *both[0].get_legend_handles_labels(), loc="outside upper left", ncols=min(len(drawn), 4)
        )
        return [plots.embed(both[0], caption)]


def by_rate(result: Comparison) -> list[Plot]:
    """Each search's trials: loss against rate."""
    rows = {n: row for n, row in result.rows.items() if row.trials and "lr" in row.trials[0].values}
    losses = np.array(
        [t.loss for row in rows.values() for t in row.trials if t.state == "complete"]
    )
    if not len(losses):
        return []
    columns = min(len(rows), _COLUMNS)
    with plots.panels(columns, math.ceil(len(rows) / columns), height=2.7, sharey=True) as panels:
        top = _frame(panels[0], losses, np.quantile(losses, 0.9))
        for axes, (name, row) in zip(panels, rows.items(), strict=False):
            color = _style(result, name)["color"]
            for trial in row.trials:
                failed = trial.state in ("diverged", "raised")
                marker = "x" if failed else "^" if trial.loss > top else "o"
                fill = "none" if trial.state == "pruned" else color
                point = trial.values["lr"], min(trial.loss, top)
                axes.plot(*point, marker, color=color, markerfacecolor=fill)
            axes.axvline(row.settings["lr"], color=plots.GREY, lw=0.8)
            rates = [trial.values["lr"] for trial in row.trials]
            axes.set(xlim=(min(rates) / 2, max(rates) * 2))
            axes.set(xscale="log", xlabel="learning rate", title=plots.plain(name[:30]))
            axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        for axes in panels[len(rows) :]:
            axes.set_visible(False)
        caption = (
            "Every trial, on the tuning seed; other settings vary too. The line is the chosen "
            "rate. A hollow point is a pruned trial's estimate, a triangle lies above the plot, "
            "and a cross diverged or raised."
        )
        return [plots.embed(panels[0], caption)]


def _frame(axes: Any, losses: np.ndarray, top: float) -> float:
    """Show the losses up to `top`, on a log scale if they span one. Returns the top."""
    finite = losses[np.isfinite(losses)]
    axes.set_ylabel("validation loss")
    low, top = finite.min(initial=top), min(top, finite.max(initial=-math.inf))
    if low > 0 and top > 20 * low:
        axes.set(yscale="log", ylim=(low / 1.5, top * 1.5))
    elif top > low:
        axes.set_ylim(low - 0.05 * (top - low), top + 0.05 * (top - low))
    return top


def _style(result: Comparison, name: str) -> dict[str, Any]:
    lap, color = divmod(list(result.rows).index(name), len(plots.COLORS))
    return {"color": plots.COLORS[color], "linestyle": _DASHES[lap % len(_DASHES)]}
