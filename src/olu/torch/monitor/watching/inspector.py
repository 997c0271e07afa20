"""Take the measures that cost too much for every step, at steps ever further apart."""

from collections.abc import Callable

import numpy as np
import torch

from olu.analysis.training.log import QUANTILES
from olu.torch import _compat
from olu.torch.monitor.pending import Pending
from olu.torch.monitor.roster import Roster
from olu.torch.monitor.watching.spectra import Spectra
from olu.torch.monitor.watching.units import Units

_LEAST_GAP = 20  # steps
_GROWTH = 16  # The gap is this part of the steps so far, so a million have 150 inspections.


class Inspector:
    """A watcher calls `start` while the gradients are intact, and `finish` after the step."""

    def __init__(self, model: torch.nn.Module, roster: Roster, pending: Pending) -> None:
        self._pending, self._units, self.spectra = pending, Units(model, roster), Spectra(roster)
        self._next = 0
        self._dead: Callable[[], np.ndarray] | None = None
        self._rows: list[tuple[int, np.ndarray, dict[int, np.ndarray]]] = []

    def start(self) -> None:
        if self._pending.steps >= self._next:
            with torch.no_grad(), _compat.no_autocast():
                self._dead = self._units.look()
                self.spectra.start()

    def finish(self) -> None:
        if dead := self._dead:
            done, spectra = self._pending.steps, self.spectra.finish()
            self._pending.defer(lambda: self._rows.append((done + 1, dead(), spectra())))
            self._dead, self._next = None, done + max(_LEAST_GAP, done // _GROWTH)

    def arrays(self) -> dict[str, np.ndarray]:
        """Its part of a log."""
        self._pending.settled()
        rows, columns, units = self._rows, self.spectra.columns, self._units.counts
        spectra = np.full((2, len(rows), len(columns), len(QUANTILES)), np.nan)
        for row, (_, _, found) in enumerate(rows):
            for column, pair in found.items():
                spectra[:, row, columns.index(column)] = pair
        return {
            "inspection_steps": np.array([row[0] for row in rows], np.int64),
            "units": units.copy(),
            "dead_units": np.array([row[1] for row in rows], np.int32).reshape(-1, len(units)),
            "spectrum_owner": np.array(columns, np.int64),
            "gradient_spectrum": spectra[0],
            "update_spectrum": spectra[1],
        }
