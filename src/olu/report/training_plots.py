"""The plots on a monitor's page."""

import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import SymLogNorm

from olu.analysis.training.folding import Groups, by_depth
from olu.analysis.training.layers import Layers
from olu.analysis.training.log import QUANTILES, Log
from olu.report import plots
from olu.report.page import Plot

_NAMED, _BARS = 5, 7  # lines with a colour and a name, and layers on the first screen
_ROWS, _STRETCHES = 16, 48  # of the map
_POINTS, _LINES = 128, 60
_FAINT = "#c4c9ce"
_FLOOR = 1e-3  # Singular values come from a Gram matrix in float32, so smaller ones are noise.


@np.errstate(all="ignore")
def overview(log: Log, layers: Layers, roles: Groups) -> Plot:
    with plots.panels(3, height=2.75, width_ratios=[1, 1, 1.6]) as (loss, rate, bars):
        loss.figure.get_layout_engine().set(wspace=0.06)
        _loss(loss, log)
        _rate(rate, log)
        if len(log.ledger):
            _bars(bars, roles.names, roles.total(layers.ledger.sum(0)))
            bars.set_title("Largest shares of the change in loss")
        else:
            squares = roles.total(layers.gradient_norm**2).sum(0) / len(log.steps)
            _bars(bars, roles.names, np.sqrt(squares), signed=False)
            bars.set_title("Largest gradient norms")
        caption = "The loss, the learning rate, and the layers that mattered most."
        folds = len(roles.names) < len(layers.names)
        return _embed(loss, caption + " A range such as [0-5] adds up repeated layers." * folds)


def _loss(axes: Any, log: Log) -> None:
    if not len(log.ledger):
        return _blank(axes, "Loss", "Call monitor.probe\nto record it")
    if np.isfinite(log.loss).any():
        values, title = np.append(log.loss[0] - log.true_change[0], log.loss), "Loss at the probes"
    else:
        changes = log.true_change if log.ledger_source == "probes" else log.ledger.sum(1)
        values, title = np.append(0, changes.cumsum()), "Change in loss"
    if not np.isfinite(values := _gaps(values))[1:].any():
        return _blank(axes, "Loss", "It was never finite")
    axes.plot(np.append(0, log.ledger_steps), values, marker="o" if len(values) < 30 else "")
    is_wide = np.nanmax(values) > 30 * np.nanmin(values) > 0
    axes.set(title=title, xlabel="step", yscale="log" if is_wide else "linear")


def _rate(axes: Any, log: Log) -> None:
    """A line for each schedule. A parameter that misses steps would seem to have its own."""
    rates = _gaps(log.lr)
    known = np.isfinite(rates).sum(0)
    if not known.any():
        return _blank(axes, "Learning rate", "Not recorded")
    peaks = np.nanmax(rates[:, known > 0], axis=0)
    order = np.argsort(-known[known > 0], kind="stable")
    _, firsts = np.unique(peaks[order], return_index=True)
    shown = rates[:, known > 0][:, order[firsts[::-1][_starts(len(firsts), _LINES)]]]
    for line in shown.T:
        taken = np.isfinite(line)
        axes.plot(
            log.steps[taken], line[taken], "o-" if taken.sum() < 3 else "-", c=plots.COLORS[0]
        )
    axes.set(title="Learning rate" + ", by group" * (len(firsts) > 1), xlabel="step")
    if peaks.max() > 30 * peaks.min() > 0:
        axes.set_yscale("log")
    elif (top := peaks.max()) > 0:
        axes.set_ylim(0, 1.08 * top)


def _bars(axes: Any, names: list[str], values: np.ndarray, signed: bool = True) -> None:
    """Each under its name, which may be long. Blue lowered the loss, and red raised it."""
    values = _gaps(values)
    shown = np.argsort(-np.abs(np.nan_to_num(values)), kind="stable")[:_BARS]
    for row, at in enumerate(shown[np.isfinite(values[shown])]):
        color = plots.COLORS[int(signed and values[at] > 0)]
        axes.barh(row + 0.72, abs(values[at]), 0.28, color=color)
        place = {"transform": axes.get_yaxis_transform(), "fontsize": 8.5, "in_layout": False}
        axes.text(0, row + 0.47, _label(names[at], 44), **place)
        axes.text(1, row + 0.47, f"{values[at]:{'+' * signed}.3g}", ha="right", **place)
    axes.set_ylim(_BARS, 0)
    axes.set_axis_off()


def _blank(axes: Any, title: str, text: str) -> None:
    axes.set(title=title, xticks=[], yticks=[])
    axes.text(0.5, 0.5, text, ha="center", va="center", color=plots.GREY)


@np.errstate(all="ignore")
def ledger(log: Log, layers: Layers, roles: Groups) -> list[Plot]:
    steps = np.concatenate([[0], log.ledger_steps])
    so_far = np.vstack([np.zeros(len(roles.names)), _gaps(roles.total(layers.ledger)).cumsum(0)])
    order = np.argsort(-np.abs(np.nan_to_num(so_far)).max(0), kind="stable")
    with plots.panels(1, height=2.3) as (axes,):
        _lines(axes, steps, so_far, roles.names, order[:_NAMED].tolist())
        axes.set(xlabel="step", ylabel="change in loss so far")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        curves = _embed(axes, "The layers with the largest shares are named.")

    blocks, starts = by_depth(layers.names, _ROWS), _starts(len(log.ledger), _STRETCHES)
    cells = _gaps(np.add.reduceat(blocks.total(layers.ledger), starts).T)
    largest = float(np.abs(np.nan_to_num(cells)).max()) or 1.0
    with plots.panels(1, height=0.7 + 0.17 * max(len(cells), 7)) as (axes,):
        edges = steps[[*starts, -1]] if steps[-1] else np.arange(len(starts) + 1)
        scale = SymLogNorm(10 ** np.floor(np.log10(largest) - 2), vmin=-largest, vmax=largest)
        mesh = axes.pcolormesh(edges, np.arange(len(cells) + 1), cells, cmap="RdBu_r", norm=scale)
        axes.set_yticks(np.arange(len(cells)) + 0.5, list(map(_label, blocks.names)))
        axes.set(xlabel="step", ylim=(len(cells), 0))
        axes.tick_params(axis="y", length=0)
        axes.grid(False)
        axes.figure.colorbar(mesh, label="change in loss", pad=0.02)
        caption = "When each part of the model lowered the loss (blue) or raised it (red)."
        return [curves, _embed(axes, caption)]


@np.errstate(all="ignore")
def measures(log: Log, layers: Layers, flagged: list[str]) -> Plot:
    starts, taken = _starts(len(log.steps), _POINTS), log.measured > 0
    steps = log.steps[np.append(starts[1:], len(log.steps)) - 1]

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(layers.total(np.where(taken, values, 0)), starts)

    def peak(values: np.ndarray) -> np.ndarray:
        by_layer = np.full((len(layers.names), len(values)), np.nan)
        np.fmax.at(by_layer, layers.of_parameter, values.T)
        return np.fmax.reduceat(by_layer.T, starts)

    def share(values: np.ndarray) -> np.ndarray:
        return 100 * total(values * log.sizes) / total(taken * log.sizes)

    rows = np.add.reduceat(layers.measured_size > 0, starts, dtype=int)
    updates, weights = total(log.update_norm**2), total((log.update_norm / log.update_ratio) ** 2)
    series = {
        "Gradient norm": (np.sqrt(total(log.gradient_norm**2) / rows), "log"),
        "Peak gradient norm": (peak(log.gradient_peak), "log"),
        "Update norm": (np.sqrt(updates / rows), "log"),
        "Update / weight": (np.sqrt(updates / weights), "log"),
        "Zero gradients, %": (share(log.zero_share), "linear"),
        "Uphill updates, %": (share(log.uphill_share), "linear"),
    }
    series["Weight norm"] = np.sqrt(weights / rows), "log"
    if np.isfinite(log.m_beta).any():
        series["M, the largest |m| / √V"] = peak(log.m_beta), "linear"
    if (log.clipped_share > 0).any():
        series["Clipped updates, %"] = share(log.clipped_share), "linear"

    numbers = {name: at for at, name in enumerate(layers.names)}
    ranked = layers.ledger if len(layers.ledger) else layers.gradient_norm
    order = np.argsort(-np.abs(np.nan_to_num(ranked).sum(0)), kind="stable").tolist()
    named = list(dict.fromkeys([numbers[n] for n in flagged if n in numbers] + order))[:_NAMED]
    with plots.panels(3, 3, height=1.75) as panels:
        for axes, (title, (values, scale)) in zip(panels, series.items(), strict=False):
            if scale == "log" and (_gaps(values) > 0).any():
                values = np.where(values > 0, values, np.nan)
                axes.set_yscale("log")
            _lines(axes, steps, _gaps(values), layers.names, named)
            axes.set_title(title)
        for axes in panels[len(series) :]:
            axes.remove()
        handles = panels[0].get_legend_handles_labels()
        columns = int(np.clip(95 // (max(map(len, handles[1])) + 8), 1, _NAMED))
        panels[0].figure.legend(*handles, loc="outside lower center", ncols=columns)
        return _embed(panels[0], "By step, a line a layer. Those in the findings are named first.")


def spectra(log: Log) -> Plot:
    kinds = {"gradient": log.gradient_spectrum, "update": log.update_spectrum}
    row = np.flatnonzero(np.isfinite(sum(kinds.values())).any((1, 2)))[-1]
    with plots.panels(2, height=2.5, sharey=True) as (spread, course):
        for color, (kind, values) in zip(plots.COLORS[1::-1], kinds.items(), strict=True):
            values, style = values.clip(_FLOOR, 1), {"color": color, "lw": 1, "alpha": 0.8}
            spread.plot(100 * (1 - QUANTILES), values[row].T, **style)[0].set_label(kind)
            middle = values[:, :, len(QUANTILES) // 2]
            course.plot(log.inspection_steps, middle, marker="o" * (len(middle) < 3), **style)
        spread.set(title=f"At step {log.inspection_steps[row]:,}", xlabel="rank, %", yscale="log")
        spread.set(ylabel="over the largest", ylim=(0.8 * _FLOOR, 1.3))
        course.set(title="The median one", xlabel="step")
        spread.legend(loc="lower left")
        caption = "A line a matrix. A flat line at 1 would move every direction equally far."
        return _embed(spread, caption)


def _lines(
    axes: Any, x: np.ndarray, values: np.ndarray, names: list[str], named: list[int]
) -> None:
    """The `named` columns in colour, over an even choice of the others in grey."""
    others = np.setdiff1d(np.arange(len(names)), named)
    faint = [np.column_stack([x, values[:, at]]) for at in others[_starts(len(others), _LINES)]]
    axes.add_collection(LineCollection(faint, colors=_FAINT, linewidths=0.7, zorder=1.5))
    for rank, at in enumerate(named):
        style = {"marker": "o"} if len(x) < 3 else {}
        axes.plot(x, values[:, at], lw=1.3, label=_label(names[at]), zorder=9 - rank, **style)
    axes.autoscale_view()


def _embed(axes: Any, caption: str) -> Plot:
    """Labels stay text, so that the reader's fonts draw names in any script."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        return plots.embed(axes, caption)


def _label(name: str, most: int = 36) -> str:
    """Long names differ at their ends. Control characters have no place in SVG."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    return plots.plain(name if len(name) <= most else f"…{name[1 - most :]}")


def _starts(count: int, most: int) -> np.ndarray:
    """The first of each run, when `count` things are cut into at most `most` equal runs."""
    return np.arange(0, count, max(-(-count // most), 1))


def _gaps(values: np.ndarray) -> np.ndarray:
    """NaN for what no axis can show."""
    return np.where(np.abs(values) < 1e100, values, np.nan)
