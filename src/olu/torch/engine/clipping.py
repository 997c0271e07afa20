"""The gradients' norm, GradScaler's values and the count of skipped steps, kept on the device."""

import functools
from typing import Any

import numpy as np
import torch

from olu import ops
from olu.compile.names import FOUND_INF, LOSS_SCALE, SQUARES, Name
from olu.compile.step import is_taken
from olu.kernels.program import Array, Program, assemble, split_jobs
from olu.torch.engine.devices import Column, Device, Launch, Table

_SKIPPED = Name("overall", "skipped")
_CELLS = SQUARES, LOSS_SCALE, FOUND_INF, _SKIPPED


class Clipping:
    """One table for each device. The first also counts."""

    def __init__(self) -> None:
        self.tables: dict[torch.device, Table] = {}
        self._skipped_before = 0
        self._count: Launch | None = None
        self._scaled = self._has_norm = False

    def columns(self, device: Device, count: int) -> dict[Name, Column]:
        """Columns that give each of `count` tensors the shared values."""
        if device.home not in self.tables:
            self.tables[device.home] = Table([0, 1, 0, 0], device, np.float64)
            if len(self.tables) == 1:
                self._first = self.tables[device.home]
                self._counter = functools.partial(device.bind, _counting(), self.columns(device, 1))
                self._job = device.place(split_jobs(0, 0, 1, 1))
        table = self.tables[device.home]
        return {name: table.column(np.full(count, at)) for at, name in enumerate(_CELLS)}

    def decide(self, has_norm: bool, loss_scale: Any, found_inf: Any) -> None:
        """Call it once `SQUARES` is known, and before the step's kernels."""
        scaled = loss_scale is not None or found_inf is not None
        if not (has_norm or scaled or self._has_norm or self._scaled):
            return
        for table in self.tables.values() if self._has_norm and not has_norm else ():
            table.tensor[0].fill_(0)
        for table in self.tables.values() if scaled or self._scaled else ():
            _put(table.tensor[1], 1 if loss_scale is None else loss_scale)
            _put(table.tensor[2], 0 if found_inf is None else found_inf)
        self._scaled, self._has_norm = scaled, has_norm
        if (scaled or has_norm) and self.tables:
            self._count = self._count or self._counter()
            self._count(self._job, 0)

    @property
    def norm(self) -> torch.Tensor | None:
        return self._first.tensor[0].sqrt() / self._first.tensor[1] if self._has_norm else None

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
    skipped = Array(_SKIPPED, "float64")
    return assemble({skipped: skipped.read(weak=True) + ops.where(is_taken(), 0, 1)}, narrow=True)
