"""How many of the noted steps each row of a lazy table has taken."""

import copy
from typing import Any, Self

import numpy as np
import torch

from olu.kernels.program import STREAM
from olu.torch.engine.tables.devices import Device, Table
from olu.torch.sparse import on_device, rows


class Progress:
    """On the host. A skipped step is not noted."""

    def __init__(self, count: int, width: int, device: Device) -> None:
        self._width, self._device = width, device
        self._taken: Any = np.zeros(count, np.int16)
        self.now = 0  # steps that have been noted

    def claim(self, ids: Any) -> Any:
        """The jobs that bring these rows up to date, as they now count. Bad ids do no harm."""
        ids = ids.numpy(force=True) if isinstance(ids, torch.Tensor) else ids
        behind, since = rows.claim_behind(
            np.ascontiguousarray(ids, np.int64), self._taken, self.now
        )
        jobs = rows.row_jobs(behind, since, self.now, self._width, self._device.job_size)
        return self._device.place(jobs)

    def point(self, job: Table) -> None:
        """Have a head write its notes in this step's place."""
        job.host[:, STREAM] = self.now
        job.push()

    def advance(self, ids: Any, notes: Any, products: Any, identity: Any) -> Any:
        """After a step of these rows, start its product. Returns its notes, or None if skipped."""
        if not notes[0, self.now]:
            return None
        products[:, :, self.now] = identity
        self._taken[ids] = self.now = self.now + 1
        return notes[1:, self.now - 1]

    def clear(self) -> None:
        self._taken[:] = self.now = 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._taken = self._taken + 0
        return twin


class DeviceProgress(Progress):
    """Only the device knows if a step was skipped. It has the true count, and `now` is a bound.

    `idle` has the notes of a step that changes nothing.
    """

    def __init__(self, count: int, width: int, device: Device, idle: np.ndarray) -> None:
        super().__init__(0, width, device)
        self._taken = torch.zeros(count + 1, dtype=torch.int16, device=device.home)  # and the count
        self._idle = Table(idle, device, float).tensor

    def claim(self, ids: Any) -> Any:
        ids = ids.to(self._taken.device).long().clamp(0, len(self._taken) - 2).sort().values
        since, now = self._taken[ids], self._taken[-1:].clone()
        self._taken[ids] = now
        wanted = on_device.is_first(ids) & (since < now)
        return on_device.row_jobs(ids, wanted, self._width, self._device.job_size, (since, now))

    def point(self, job: Table) -> None:
        job.push()
        job.tensor[:, STREAM] = self._taken[-1:]

    def advance(self, ids: Any, notes: Any, products: Any, identity: Any) -> Any:
        now = self._taken[-1:].long()
        products.index_copy_(2, now, identity[..., None])
        own = notes.index_select(1, now)[:, 0]
        self._taken[ids] = self._taken[-1:].add_(own[:1] != 0).clone()
        self.now += 1
        return own[1 : 1 + len(self._idle)].where(own[0] != 0, self._idle)

    def clear(self) -> None:
        self._taken.zero_()
        self.now = 0
