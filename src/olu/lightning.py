"""Callbacks for Lightning: one switches olu's optimizers' modes, and one runs the monitor."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torchmetrics import Metric

from olu.learners.base import require_count
from olu.report.recording import PROBE_EVERY, Recording, in_mode
from olu.torch import OLU, Monitor

__all__ = ["ModeCallback", "MonitorCallback"]


class ModeCallback(Callback):
    """With `ema=` or `query="uniform"`, validate, save and end on the weights of `eval()`.

    >>> import lightning, olu
    >>> trainer = lightning.Trainer(callbacks=[olu.lightning.ModeCallback()], logger=False)
    """

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # No hook comes before a save, and `on_save_checkpoint` is skipped with `weights_only`.
        trainer.save_checkpoint = functools.partial(_save_checkpoint, trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        _set_mode(trainer, training=True)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        _set_mode(trainer, training=False)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        _set_mode(trainer, training=False)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            _set_mode(trainer, training=False)


def _set_mode(trainer: Trainer, training: bool) -> None:
    # Outside `fit`, the optimizers are an earlier run's, and the weights may be a checkpoint's.
    for optimizer in trainer.optimizers if trainer.state.fn == "fit" else ():
        if isinstance(optimizer, OLU):
            optimizer.train(training)


def _save_checkpoint(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    with in_mode(trainer.optimizers, training=False):
        type(trainer).save_checkpoint(trainer, *args, **kwargs)


class MonitorCallback(Callback):
    """Puts a `Monitor` on the module's optimizer, which may be any, and keeps it in `monitor`.

    Every so many steps and at the last, it probes the loss on one batch, and sends the monitor's
    scalars to the Trainer's loggers. At the end it saves `monitor.html`.

    Args:
        every: optimizer steps between probes.
        batch: as the data loader gives them. By default, the first one trained on.
        loss: takes the module and the batch. By default `training_step` runs, with `self.log`
            off, and the module's attributes and torchmetrics put back afterwards.
        folder: for the page and the log. By default, the Trainer's `log_dir`.

    >>> import lightning, olu
    >>> trainer = lightning.Trainer(callbacks=[olu.lightning.MonitorCallback()], logger=False)
    """

    def __init__(
        self,
        every: int = PROBE_EVERY,
        *,
        batch: Any = None,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        folder: str | os.PathLike | None = None,
    ) -> None:
        require_count("every", every)
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss must be a function of the module and a batch, not {loss!r:.60}")
        self._every, self._given, self._own_loss, self._folder = every, batch, loss, folder
        self._recording: Recording | None = None
        self.monitor: Monitor | None = None

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if (count := len(trainer.optimizers)) != 1:
            raise ValueError(f"a monitor follows one optimizer, and this module has {count}")
        if not (module.automatic_optimization or self._own_loss):
            raise ValueError(
                "under manual optimization a probe cannot run training_step, which takes a step. "
                "Give MonitorCallback a `loss`."
            )
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True) and (
            self._given is None or not self._own_loss
        ):
            raise ValueError(
                "training_step draws its own batches: give MonitorCallback a `batch` and a `loss`"
            )

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            return
        if self._given is not None:
            batch = trainer.precision_plugin.convert_input(copy.deepcopy(self._given))
            batch = module.on_before_batch_transfer(batch, 0)
            batch = trainer.strategy.batch_to_device(batch)
        self._recording = Recording(
            module,
            trainer.optimizers[0],
            functools.partial(self._loss, trainer, copy.deepcopy(batch)),
            self._folder or trainer.log_dir or trainer.default_root_dir,
            trainer.global_step,
            writes=trainer.is_global_zero,
            rehearse=self._given is not None or self._own_loss is not None,
        )
        self.monitor = self._recording.monitor

    def _loss(self, trainer: Trainer, batch: Any) -> torch.Tensor:
        module, batch = trainer.lightning_module, copy.deepcopy(batch)
        with _without_traces(module):
            if self._own_loss:
                with trainer.precision_plugin.train_step_context():
                    return self._own_loss(module, batch)
            takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
            output = trainer.strategy.training_step(batch, *[0] * takes_index)
        if output is None:
            raise ValueError(
                "training_step skipped the batch that the monitor probes on: give MonitorCallback "
                "another `batch`, or a `loss`"
            )
        return output["loss"] if isinstance(output, dict) else output

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self._every == 0:
            self._probe(trainer)

    def _probe(self, trainer: Trainer) -> None:
        if self._recording and (scalars := self._recording.probe(trainer.global_step)):
            for logger in trainer.loggers:
                logger.log_metrics(scalars, trainer.global_step - 1)  # Lightning counts from 0

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._probe(trainer)
        self._finish()

    def on_exception(self, *_: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.finish()


@contextlib.contextmanager
def _without_traces(module: LightningModule) -> Iterator[None]:
    """Keep a `training_step` from logging, counting, collecting its outputs or updating metrics."""
    owners = [module, *(part for part in module.modules() if isinstance(part, Metric))]
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        for attributes, before in saved:
            for name, value in before.items():
                if name not in _TORCHS and isinstance(value, list | dict | set):
                    attributes[name] = copy.copy(value)
        for metric in owners[1:]:  # their tensors are added to in place
            states = metric.metric_state.items()
            vars(metric).update({k: v.clone() for k, v in states if isinstance(v, torch.Tensor)})
        vars(module)["log"] = lambda *_, **__: None
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


_TORCHS = frozenset(vars(torch.nn.Module()))  # its tables of parameters, buffers and hooks
