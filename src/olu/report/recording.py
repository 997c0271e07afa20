"""What the trainers' monitor callbacks share: when to probe, and where the results go."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from olu.files import require_writable
from olu.report.gradients import analyze
from olu.torch import OLU, Monitor

PROBE_EVERY = 50


@contextlib.contextmanager
def in_mode(optimizers: Iterable[Any], training: bool) -> Iterator[None]:
    """Put olu's optimizers in this mode, and then back in the one that they were in."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            if isinstance(optimizer, OLU):
                stack.callback(optimizer.train, optimizer.training)
                optimizer.train(training)
        yield


class Recording:
    """A monitor on one call of a trainer, which starts after `step` steps.

    With `rehearse`, a `loss` that cannot be probed raises now, and not at the first probe.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[], torch.Tensor],
        folder: str | os.PathLike,
        step: int,
        *,
        writes: bool,
        rehearse: bool,
    ) -> None:
        if "://" in str(folder):
            raise ValueError(f"the monitor cannot write to {folder}: give it a local `folder`")
        if writes:
            require_writable(Path(folder))
        # A resumed run has a log of its own, which must not replace that of the steps before.
        self._path = Path(folder, f"monitor-from-{step}" if step else "monitor")
        self._optimizer, self._loss, self._probed, self._writes = optimizer, loss, step, writes
        with in_mode([optimizer], training=True):
            if rehearse:  # on a monitor of its own, so that the ledger gets no entry
                with contextlib.closing(Monitor(model, optimizer, probes=True)) as trial:
                    trial.probe(loss, max_evaluations=3)
            self.monitor = Monitor(model, optimizer, probes=True)

    def probe(self, step: int) -> dict[str, float]:
        """The scalars to log, or none if this step has had its probe."""
        if step == self._probed:
            return {}
        with in_mode([self._optimizer], training=True):
            loss = self.monitor.probe(self._loss).loss
        self._probed = step
        return {"ledger/loss": loss} | self.monitor.scalars()

    def save_log(self) -> None:
        if self._writes:
            self.monitor.save(self._path.with_suffix(".npz"))

    def finish(self) -> None:
        self.monitor.close()
        self.save_log()
        if self._writes:
            analyze(self.monitor).save(self._path.with_suffix(".html"))
