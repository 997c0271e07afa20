"""The steps that a lazy table's rows have yet to take."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from olu.compile.sparse.catch_up import CatchUp
from olu.compile.sparse.series import LAST_EPS
from olu.kernels.program import ROUND, split_jobs
from olu.torch import _compat
from olu.torch.engine.batch import Batch
from olu.torch.engine.tables.devices import Table
from olu.torch.engine.tables.guards import address_of, storage_of
from olu.torch.sparse.lazy import ATOMIC
from olu.torch.sparse.progress import DeviceProgress, Progress

_AT_ONCE = 65_536  # rows, which bounds the table of jobs


class History:
    """Notes on the recent steps, and for each row the first of them that it has not taken.

    When the notes are full, every row catches up and they start afresh. That costs a step in
    proportion to the rows over their length, and keeping them in proportion to their length.
    """

    def __init__(self, batch: Batch, words: Sequence[torch.Tensor], replay: CatchUp) -> None:
        self.replay, self._device = replay, (device := batch.device)
        (member,) = batch.members
        self._tensors: list[Any] = [member.param.param, *words]
        self._addresses = list(map(address_of, self._tensors))
        self._rows = rows = len(member.param.param)
        self._width = member.param.size // rows
        self.length = int(np.clip(4 * rows**0.5, 256, 32_000))
        if member.param.param.is_cpu:
            self._progress = Progress(rows, self._width, device)
        else:
            idle = np.concatenate([np.eye(n).ravel() for n in (replay.order, replay.powers)])
            self._progress = DeviceProgress(rows, self._width, device, idle)

        inputs = batch.tables.inputs | {LAST_EPS.name: device.floats(1).column([0])}
        self._note, self._notes, scalars = batch.tables.bind_head(replay.head, inputs, self.length)
        # By column, then row: at step k, the product of the matrices of steps k and later.
        shape = len(replay.products) // replay.order, replay.order, self.length
        self._products = device.floats(*shape)
        self._identity = Table(np.eye(*shape[:2]), device, np.float64)
        self._note_job = Table(split_jobs(0, 0, 1, 1), device)
        self._note_job.host[:, ROUND] = member.number
        scalars |= zip(replay.products, self._products.data.reshape(-1, self.length), strict=True)
        lanes = int(np.clip(1 << (self._width - 1).bit_length(), 32, 1024))
        self._replay = device.bind(replay.body, inputs | scalars, lanes=lanes)

    @contextlib.contextmanager
    def stepping(self, rows: Any) -> Iterator[None]:
        """Around a step of the given rows alone. The others will owe it."""
        if self._progress.now == self.length:
            self.catch_up_all()
        self._catch_up(rows)
        self._progress.point(self._note_job)
        self._note(self._note_job.data, 0)
        yield
        products = self._products.data
        notes = self._progress.advance(rows, self._notes.data, products, self._identity.data)
        if notes is not None:
            self._multiply(notes, products[:, :, : self._progress.now])
            if self._progress.now == 1:
                self._attach()

    @np.errstate(all="ignore")  # a product that overflows is found out where it is used
    def _multiply(self, notes: Any, products: Any) -> None:
        order, powers = self.replay.order, self.replay.powers
        if powers:
            binomials = notes[order**2 :][: powers**2].reshape(powers, powers)
            products[-powers:, -1] = _dense(binomials) @ products[-powers:, -1]
        products[:] = _dense(notes[: order**2].reshape(order, order)) @ products
        if products.shape[2] % 256 == 0:  # before they turn subnormal, and slow
            products *= abs(products) >= 1e-200

    def look_up(self, ids: torch.Tensor) -> None:
        """Bring the rows with these ids up to date."""
        if type(ids) is not torch.Tensor or ids.is_nested or _compat.is_observed():
            return self.catch_up_all()
        if ids.dtype in (torch.int32, torch.int64):  # torch will refuse any other, and any bad id
            ATOMIC(self._catch_up, ids.reshape(-1))

    def catch_up_all(self) -> None:
        """Bring every row up to date."""
        ATOMIC(self._catch_up_all)

    def _catch_up_all(self) -> None:
        with _compat.unobserved():
            if not self._progress.now:
                return
            for first in range(0, self._rows, _AT_ONCE):
                last = min(first + _AT_ONCE, self._rows)
                self._catch_up(torch.arange(first, last, device=self._device.home))
            self._progress.clear()
            for tensor in self._tensors:
                _compat.intercept(tensor, False)
                del tensor.lazy_history

    def snapshot(self) -> Callable[[], None]:
        """A call that puts every row back as far behind as it is now. No step may come between."""
        with _compat.unobserved():
            tensors, progress = self._tensors, self._progress.copy()
            copies = [tensor.clone() for tensor in tensors]

        def restore() -> None:
            with _compat.unobserved():
                for tensor, copy in zip(tensors, copies, strict=True):
                    tensor.data.copy_(copy)
                self._progress = progress.copy()
            if progress.now:
                self._attach()

        return functools.partial(ATOMIC, restore)

    def _attach(self) -> None:
        for tensor in self._tensors:
            tensor.lazy_history = self
            _compat.intercept(tensor, True)

    def _catch_up(self, ids: Any) -> None:
        held = list(map(storage_of, self._tensors))
        if list(map(address_of, self._tensors)) != self._addresses:
            raise RuntimeError("a lazy embedding's memory was replaced while its rows were behind")
        if len(jobs := self._progress.claim(ids)):
            self._replay(jobs, 4 * len(jobs) * min(self._width, self._device.job_size))
        del held


def _dense(matrix: Any) -> Any:
    """A copy of a strided view, which BLAS would not take."""
    return matrix + 0
