"""The report on a monitor's log: where the loss went, in words and tables."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from olu.analysis.training.findings import Finding, findings
from olu.analysis.training.layers import by_layer
from olu.analysis.training.log import MEASURES, NO_LEDGER, Log
from olu.analysis.training.replay import BETAS, LEAST_ROUNDS, RIVALS, Replay, replay
from olu.report.page import Badge, Block, Note, Page, Section, Table, show

CAVEAT = (
    "A replay holds the gradients fixed. Another beta would have met other gradients, so this "
    "ranks learners as predictors of the next gradient, and is no forecast of a re-run."
)
_LISTED = 20  # layers in the terminal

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

    def __init__(self, log: Log, betas: Sequence[float] | None = None) -> None:
        self.log, self.layers, self._betas = log, by_layer(log), tuple(betas or BETAS)
        self.findings: list[Finding] = findings(log)
        self.has_ledger = str(log.ledger_source) != "none"
        with np.errstate(invalid="ignore"):
            self._shares = self.layers.ledger.sum(0)
            self._total = float(self._shares.sum())

    @functools.cached_property
    def replay(self) -> Replay | None:
        return replay(self.log, self._betas)

    def lead(self) -> str:
        log = self.log
        steps = max([0, *log.steps[-1:], *log.ledger_steps[-1:], len(log.sample)])
        exact = steps in (len(log.sample), log.measured.sum(0).max(initial=0))
        opening = (
            f"{'' if exact else 'At least '}{_counted(steps, 'step')} of {log.optimizer}, on "
            f"{_counted(log.sizes.sum(), 'weight')} in {_counted(len(self.layers.names), 'layer')}."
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

    def ledger(self) -> Table:
        """Each layer's share, from the one that lowered the loss most."""
        layers, shares = self.layers, self._shares
        rises = np.maximum(layers.ledger, 0).sum(0)
        rows = [
            [
                layers.names[at],
                int(layers.sizes[at]),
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
        shown = [
            name
            for name in MEASURES
            if name not in ("m_beta", "clipped_share") or (overall[name] > 0).any()
        ]
        rows = [
            [name, *(_cell(measure, overall[measure][at]) for measure in shown)]
            for at, name in enumerate(self.log.names.tolist())
            if self.log.measured[:, at].any()
        ]
        caption = (
            "Norms are root mean squares over the steps. Zero is the share of gradients that were "
            "zero, and uphill that of updates that their own step's gradient opposed."
        )
        if "m_beta" in shown:
            caption += " M is the largest |m| / √V, which the regret bounds grow with."
        return Table(["Parameter", *map(_COLUMNS.__getitem__, shown)], rows, caption)

    def advice(self, replay: Replay) -> Table:
        rivals = np.array(list(replay.by_rival.values()))
        rows = [
            [layer, beta, round(replay.by_beta[:, at].max(), 3), list(RIVALS)[best], round(gain, 3)]
            for at, ((layer, beta), best, gain) in enumerate(
                zip(replay.best_betas.items(), rivals.argmax(0), rivals.max(0), strict=True)
            )
        ]
        return Table(["Layer", "Best β", "Its gain", "Best other learner", "Its gain"], rows)

    def page(self) -> Page:
        from olu.report import training_plots as plots  # Matplotlib is slow to load

        log, flagged = self.log, [name for found in self.findings for name in found.layers]
        ledger: list[Block] = [Note("Not recorded.", f"{NO_LEDGER[0].upper()}{NO_LEDGER[1:]}.")]
        if self.has_ledger:
            ledger = [_HOW[str(log.ledger_source)], *plots.ledger(log, self.layers), self.ledger()]
        measures: list[Block] = ["No step was measured."]
        if log.measured.any():
            measures = [plots.measures(log, self.layers, flagged), self.measures()]
        betas: list[Block] = [
            f"A replay needs {LEAST_ROUNDS} steps of gradients that are not all 0."
        ]
        if self.replay:
            betas = [
                Note("Not advice on which beta to train with.", CAVEAT),
                f"Learners replay the last {len(log.sample):,} gradients of "
                f"{_counted(len(log.sample_owner), 'coordinate')}, with updates clipped to "
                "[-1, 1]. A gain of 1 means knowing each next gradient's sign, and 0 is no better "
                "than standing still.",
                plots.gains(self.replay),
                self.advice(self.replay),
            ]
        return Page(
            "Where the loss went",
            self.lead(),
            [
                Section("Findings", [self._findings_block()], "findings"),
                Section("The ledger", ledger, "ledger"),
                Section("Gradients and updates", measures, "measures"),
                Section("Which beta suits each layer", betas, "beta"),
            ],
        )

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
            "best_betas_in_replay": self.replay.best_betas if self.replay else {},
        }

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        lines = [
            f"{kind.capitalize()}{': ' * bool(layers)}{_few(layers)}. {text}"
            for kind, layers, text in self.findings
        ]
        lines = [self.lead(), "", *(lines or [self._all_clear()]), ""]
        if self.has_ledger:
            rows = [f"{show(row[2]):>14}  {row[0]}" for row in self.ledger().rows]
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
        harm = ", or raised the loss by much" * self.has_ledger
        return f"No layer lacked gradients{',' if harm else ' or'} took outsized steps{harm}."

    def _findings_block(self) -> Block:
        if not self.findings:
            return self._all_clear()
        rows = [
            [Badge(found.kind, "warn" if at else "bad"), _few(found.layers), found.text]
            for at, found in enumerate(self.findings)
        ]
        caption = "Start at the top: one fault often causes the others." * (len(rows) > 1)
        return Table(["What", "Where", "Evidence"], rows, caption)

    def _marked(self, rows: list[list[Any]]) -> list[int]:
        flagged = {name for found in self.findings for name in found.layers}
        return [at for at, row in enumerate(rows) if row[0] in flagged]


_HOW = {
    "probes": "Each probe integrated its batch's gradient along the straight line from the weights "
    "at the probe before. A layer's share is its part of that integral, weight decay included.",
    "uniform": "Each gradient was taken at a random point of the last move, so gradient times move "
    "is an unbiased estimate of that move's change in loss (Theorem 4.1). It is noisy over short "
    "stretches, and takes the gradients on trust.",
}


def _cell(measure: str, value: float) -> float:
    return round(100 * value, 1) if measure.endswith("_share") else float(f"{value:.3g}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def _few(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
