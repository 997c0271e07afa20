"""The report on a monitor's log: where the loss went, in words and tables."""

import math
import os
from typing import Any

import numpy as np

from olu.analysis.training.findings import Finding, findings
from olu.analysis.training.folding import by_role
from olu.analysis.training.layers import by_layer
from olu.analysis.training.log import MEASURES, NO_LEDGER, QUANTILES, Log
from olu.report.page import Badge, Block, Details, Note, Page, Section, Table, show

_VERDICTS = 3  # findings on the first screen
_LISTED = 20  # layers in the terminal

_OPTIONAL = "m_beta", "clipped_share", "lr"  # not every optimizer has them
_COLUMNS = {
    "gradient_norm": "Gradient norm",
    "gradient_peak": "Its peak",
    "update_norm": "Update norm",
    "update_ratio": "Update / weight",
    "zero_share": "Zero, %",
    "uphill_share": "Uphill, %",
    "m_beta": "M",
    "lr": "Peak rate",
    "clipped_share": "Clipped, %",
}


class TrainingReport:
    """Prints as a summary, displays in a notebook and saves as a page. `olu.analyze` makes one."""

    def __init__(self, log: Log) -> None:
        self.log, self.layers = log, by_layer(log)
        self.roles = by_role(self.layers.names, self.layers.sizes)
        self.findings: list[Finding] = findings(log)
        self.has_ledger = str(log.ledger_source) != "none"
        with np.errstate(invalid="ignore"):
            self._total = float(self.layers.ledger.sum())

    def lead(self) -> str:
        log = self.log
        steps = max([0, *log.steps[-1:], *log.ledger_steps[-1:], *log.sample_steps[-1:]])
        frozen = log.sizes[~log.trainable].sum()
        opening = (
            f"{_counted(steps, 'step')} of {log.optimizer}, on "
            f"{_counted(log.sizes.sum(), 'weight')}{f' ({frozen:,} frozen)' * bool(frozen)} in "
            f"{_counted(len(self.layers.names), 'layer')}."
        )
        if not self.has_ledger:
            return opening
        if not math.isfinite(self._total):
            return f"{opening} The loss did not stay finite."
        if log.ledger_source == "uniform":
            return f"{opening} By the training gradients, the loss changed by {show(self._total)}."
        return (
            f"{opening} Up to step {log.ledger_steps[-1]:,} the probes' loss changed by "
            f"{show(log.true_change.sum())}. The layers account for {show(self._total)}, with a "
            f"remainder of {show(log.remainder)}."
        )

    @np.errstate(invalid="ignore")
    def ledger(self, folded: bool = False) -> Table:
        """Each layer's share, from the one that lowered the loss most. `folded` adds up repeats."""
        layers = self.layers
        names, columns = layers.names, [layers.sizes, layers.ledger.sum(0)]
        columns.append(np.maximum(layers.ledger, 0).sum(0))
        if folded:
            names, columns = self.roles.names, list(map(self.roles.total, columns))
        sizes, shares, rises = columns
        rows = [
            [
                names[at],
                int(sizes[at]),
                shares[at],
                round(100 * float(shares[at]) / self._total, 1) if self._total else None,
                rises[at],
            ]
            for at in np.argsort(shares, kind="stable")
        ]
        return Table(
            ["Layer", "Weights", "Change in loss", "Of the total, %", "Rises alone"],
            rows,
            "A negative change lowered the loss. The last column adds up only the stretches in "
            "which the layer raised it.",
            marked=self._marked(rows),
        )

    @np.errstate(all="ignore")
    def overall(self) -> dict[str, np.ndarray]:
        """Each measure over the whole run, with one value a parameter."""
        log, measured = self.log, self.log.measured

        def mean(values: np.ndarray) -> np.ndarray:
            return np.where(measured > 0, values * measured, 0).sum(0) / measured.sum(0)

        def peak(values: np.ndarray) -> np.ndarray:
            return np.fmax.reduce(values, axis=0, initial=np.nan)

        update = np.sqrt(mean(log.update_norm**2))
        weight = np.sqrt(mean(np.nan_to_num(log.update_norm / log.update_ratio) ** 2))
        return {
            "gradient_norm": np.sqrt(mean(log.gradient_norm**2)),
            "gradient_peak": peak(log.gradient_peak),
            "update_norm": update,
            "update_ratio": np.where(update == 0, 0, update / weight),
            "zero_share": mean(log.zero_share),
            "uphill_share": mean(log.uphill_share),
            "lr": peak(log.lr),
            "m_beta": peak(log.m_beta),
            "clipped_share": mean(log.clipped_share),
        }

    def measures(self) -> Table:
        overall = self.overall()
        shown = [name for name in MEASURES if name not in _OPTIONAL or (overall[name] > 0).any()]
        log = self.log
        dead = log.dead_units[-1] if len(log.dead_units) else np.zeros_like(log.units)
        counts = [int(n) if units else None for n, units in zip(dead, log.units, strict=True)]
        rows = [
            [name, *(_cell(measure, overall[measure][at]) for measure in shown), counts[at]]
            for at, name in enumerate(self.log.names.tolist())
            if self.log.measured[:, at].any()
        ]
        caption = (
            "Norms are root mean squares over the steps. Zero is the share of gradients that were "
            "zero, and uphill that of updates that their own step's gradient opposed."
        )
        if "m_beta" in shown:
            caption += " M is the largest |m| / √V, which the regret bounds grow with."
        return Table(["Parameter", *map(_COLUMNS.__getitem__, shown), "Dead units"], rows, caption)

    def spectra(self) -> dict[str, dict[str, float]]:
        """By matrix, its median singular value over its largest, at a typical inspection."""
        log, middle = self.log, len(QUANTILES) // 2
        both = np.stack([log.gradient_spectrum, log.update_spectrum], -1)[:, :, middle]
        found = {}
        for at, owner in enumerate(log.spectrum_owner):
            if len(pairs := both[np.isfinite(both[:, at]).all(1), at]):
                gradient, update = np.median(pairs, axis=0).tolist()
                found[str(log.names[owner])] = {"gradient": gradient, "update": update}
        return found

    def page(self) -> Page:
        from olu.report import training_plots as plots  # Matplotlib is slow to load

        log, layers = self.log, self.layers
        blocks: list[Block] = [*self._verdict(), plots.overview(log, layers, self.roles)]
        if len(self.findings) > _VERDICTS or any(len(f.layers) > 2 for f in self.findings):
            blocks.append(
                Details(f"{_counted(len(self.findings), 'finding')}, in full", [self._findings()])
            )

        ledger: list[Block] = [Note("Not recorded.", f"{NO_LEDGER[0].upper()}{NO_LEDGER[1:]}.")]
        if self.has_ledger:
            ledger = [_HOW[str(log.ledger_source)], *plots.ledger(log, layers, self.roles)]
            tables = {"Each layer's share": self.ledger()}
            if len(self.roles.names) < len(layers.names):
                tables = {"The shares, with repeated layers added up": self.ledger(True)} | tables
            ledger += [Details(title, [table]) for title, table in tables.items()]
        blocks.append(Section("The ledger", ledger, "ledger"))

        if log.measured.any():
            flagged = [name for found in self.findings for name in found.layers]
            table = Details("Each parameter's measures", [self.measures()])
            measures: list[Block] = [plots.measures(log, layers, flagged), table]
            blocks.append(Section("Gradients and updates", measures, "measures"))
        if spectra := self.spectra():
            rows = [[name, *pair.values()] for name, pair in spectra.items()]
            caption = "The median singular value over the largest, at a typical inspection."
            table = Details("Each matrix", [Table(["Matrix", "Gradient", "Update"], rows, caption)])
            blocks.append(Section("Singular values", [plots.spectra(log), table], "spectra"))
        return Page("Where the loss went", self.lead(), [*blocks, Note(*_TUNING, "plain")])

    def save(self, path: str | os.PathLike) -> None:
        """Write one self-contained HTML page."""
        self.page().save(path)

    def to_dict(self) -> dict[str, Any]:
        """What `olu analyze --json` prints. None stands for what is unknown or not finite."""
        log, overall = self.log, self.overall()
        shares = log.loss_change() if self.has_ledger else {}
        return {
            "optimizer": str(log.optimizer),
            "ledger_source": str(log.ledger_source),
            "loss_change": _finite(self._total) if self.has_ledger else None,
            "remainder": _finite(log.remainder),
            "findings": [finding._asdict() for finding in self.findings],
            "parameters": {
                name: {"loss_change": _finite(shares.get(name, math.nan))}
                | {measure: _finite(values[at]) for measure, values in overall.items()}
                for at, name in enumerate(log.names.tolist())
            },
            "median_singular_values": self.spectra(),
        }

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        lines = [f"{_heading(found)} {found.text}" for found in self.findings]
        lines = [self.lead(), "", *(lines or [self._all_clear()]), ""]
        if self.has_ledger:
            rows = [f"{show(row[2]):>14}  {row[0]}" for row in self.ledger(folded=True).rows]
            if len(rows) > _LISTED:
                rows[_LISTED // 2 : -_LISTED // 2] = [f"{'...':>14}"]
            lines += ["Change in loss  Layer", *rows]
        else:
            lines.append(f"{NO_LEDGER[0].upper()}{NO_LEDGER[1:]}.")
        # A name's control characters would be commands to a terminal.
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    def _all_clear(self) -> str:
        if not self.log.measured.any():
            return "No step was measured."
        found = "a rate that is far off, a dead layer" if len(self.log.inspection_steps) else ""
        found = found or "a gradient that stopped"  # a log of version 1 counts no units
        harm = "one that raised the loss" if self.has_ledger else "outsized steps"
        return f"There is no sign of {found} or {harm}."

    def _verdict(self) -> list[Note]:
        """A few findings, of as many kinds as there is room for."""
        if not self.findings:
            if not self.log.measured.any():
                return [Note("No verdict.", self._all_clear(), "plain")]
            return [Note("No fault found.", self._all_clear(), "good")]
        kinds = [found.kind for found in self.findings]
        order = sorted(range(len(kinds)), key=lambda at: kinds.index(kinds[at]) < at)
        return [
            Note(_heading(self.findings[at], 2), self.findings[at].text, "warn" if at else "bad")
            for at in sorted(order[:_VERDICTS])
        ]

    def _findings(self) -> Table:
        rows = [
            [Badge(found.kind, "warn" if at else "bad"), _few(found.layers, 40), found.text]
            for at, found in enumerate(self.findings)
        ]
        caption = "Start at the top: one fault often causes the others."
        return Table(["What", "Where", "Evidence"], rows, caption)

    def _marked(self, rows: list[list[Any]]) -> list[int]:
        flagged = {name for found in self.findings for name in found.layers}
        return [at for at, row in enumerate(rows) if row[0] in flagged]


_TUNING = (
    "To choose a rate, a beta or an optimizer,",
    "race them with olu.compare. One run cannot tell what another would have done.",
)
_HOW = {
    "probes": "Each probe integrated its batch's gradient along the straight line from the weights "
    "at the probe before. A layer's share is its part of that integral, weight decay included.",
    "uniform": "Each gradient was taken at a random point of the last move, so gradient times move "
    "is an unbiased estimate of that move's change in loss (Theorem 4.1). It is noisy over short "
    "stretches, and takes the gradients on trust.",
}


def _cell(measure: str, value: float) -> float | None:
    if math.isnan(value) and measure in _OPTIONAL:
        return None
    return round(100 * value, 1) if measure.endswith("_share") else float(f"{value:.3g}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def _heading(found: Finding, most: int = 6) -> str:
    return f"{found.kind.capitalize()}{': ' * bool(found.layers)}{_few(found.layers, most)}."


def _few(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
