"""The gradients' norm, GradScaler's values and the count of skipped steps, kept on the device."""

import functools
from typing import Any

import numpy as np
import torch

from olu import ops
from olu.compile.names import FOUND_INF, LOSS_SCALE, SQUARES, Name
from olu.compile.step import is_taken
from olu.kernels.program import Array, Program, assemble, split_jobs
from olu.torch.engine.tables.devices import Column, Device, Launch, Table

MOST_SKIPS = 100
"""In a row, unless GradScaler is still lowering its scale. The run is dead by then."""

_SKIPPED, _IN_A_ROW, _TAKEN = (Name("overall", name) for name in ("skipped", "in a row", "taken"))
_CELLS = SQUARES, LOSS_SCALE, FOUND_INF, _SKIPPED, _IN_A_ROW, _TAKEN


class Clipping:
    """One table for each device. The first also counts."""

    def __init__(self) -> None:
        self.tables: dict[torch.device, Table] = {}
        self._skipped_before = 0
        self._count: Launch | None = None
        self._scaled = self._has_norm = self.may_skip = False
        self.is_captured = False  # a graph's replays write to the tables too

    def columns(self, device: Device, count: int) -> dict[Name, Column]:
        """Columns that give each of `count` tensors the shared values."""
        if device.home not in self.tables:
            self.tables[device.home] = Table([0, 1, 0, 0, 0, 1], device, np.float64)
            if len(self.tables) == 1:
                self._first = self.tables[device.home]
                self._counter = functools.partial(device.bind, _counting(), self.columns(device, 1))
                self._job = device.place(split_jobs(0, 0, 1, 1))
        table = self.tables[device.home]
        return {name: table.column(np.full(count, at)) for at, name in enumerate(_CELLS)}

    def decide(self, has_norm: bool, loss_scale: Any, found_inf: Any) -> None:
        """Call it once `SQUARES` is known, and before the step's kernels."""
        scaled = loss_scale is not None or found_inf is not None
        if not (has_norm or scaled or self.may_skip or self.is_captured):
            return
        for table in (
            self.tables.values() if (self._has_norm or self.is_captured) and not has_norm else ()
        ):
            table.tensor[0].fill_(0)
        for table in self.tables.values() if scaled or self._scaled or self.is_captured else ():
            _put(table.tensor[1], 1 if loss_scale is None else loss_scale)
            _put(table.tensor[2], 0 if found_inf is None else found_inf)
        self._scaled, self._has_norm = scaled, has_norm
        self.may_skip = (scaled or has_norm) and bool(self.tables)
        if self.may_skip:
            self._count = self._count or self._counter()
            self._count(self._job, 0)

    @property
    def is_taken(self) -> Any:
        """Whether the last step was. If it may not have been, this is a tensor on the device."""
        return self._first.tensor[5] != 0 if self.may_skip else True

    def is_stuck(self) -> bool:
        """Whether the last `MOST_SKIPS` steps were skipped. It waits only once that is likely."""
        return self._first.recent()[4] >= MOST_SKIPS and bool(self._first.tensor[4] >= MOST_SKIPS)

    @property
    def norm(self) -> torch.Tensor | None:
        return self._first.tensor[0].sqrt() / self.loss_scale if self._has_norm else None

    @property
    def loss_scale(self) -> torch.Tensor:
        return self._first.tensor[1]

    @property
    def skipped(self) -> int:
        return self._skipped_before + (int(self._first.tensor[3]) if self.tables else 0)

    @skipped.setter
    def skipped(self, count: int) -> None:
        self._skipped_before += count - self.skipped


def _put(cell: torch.Tensor, value: Any) -> None:
    """Assigning a Python number to a tensor on a device would make the host wait."""
    if isinstance(value, torch.Tensor):
        cell.copy_(value.reshape(()).to(cell.device))
    else:
        cell.fill_(value)


@functools.cache
def _counting() -> Program:
    skipped, in_a_row, taken, scale, found_inf = (
        Array(name, "float64") for name in (*_CELLS[3:], LOSS_SCALE, FOUND_INF)
    )
    is_explained = (found_inf.read(weak=True) != 0) & (scale.read(weak=True) > 0)
    stores = {
        skipped: skipped.read(weak=True) + ops.where(is_taken(), 0, 1),
        in_a_row: ops.where(is_taken() | is_explained, 0, in_a_row.read(weak=True) + 1),
        taken: is_taken(),
    }
    return assemble(stores, narrow=True)
