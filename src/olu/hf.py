"""olu's optimizers and its monitor, in a Hugging Face `Trainer` or any subclass of it."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from olu import learners
from olu.learners.base import require_count
from olu.report.recording import PROBE_EVERY, Recording
from olu.signatures import signature
from olu.torch import OLU, Adam, AdamW, MatrixFTRL, Monitor, Muon

__all__ = ["MonitorCallback", "use"]

_MATRIX_FACTOR = 5.0
"""MatrixFTRL's rate over AdamW's. Its steps are whitened, so at one rate they achieve far less."""


def use(trainer: Trainer, optimizer: type[OLU] = AdamW, **options: Any) -> None:
    """Make `trainer` train with this optimizer, and save the weights that it evaluates.

    The Trainer's `learning_rate`, `weight_decay`, betas and epsilon apply, as they stand when
    training starts. `learning_rate` stays a rate for AdamW: what is no matrix gets Adam at that
    rate, Muon's steps are scaled by "match_rms_adamw", and MatrixFTRL's matrices get five times the
    rate. `options` go to the optimizer and win over the Trainer's arguments. With `lr` among them,
    the rates are the optimizer's own.

    >>> import olu, tempfile, torch, transformers
    >>> args = transformers.TrainingArguments(tempfile.gettempdir(), learning_rate=2e-5)
    >>> trainer = transformers.Trainer(torch.nn.Linear(4, 2), args)
    >>> olu.hf.use(trainer, olu.torch.MatrixFTRL, ema=0.99)
    >>> trainer.create_optimizer().param_groups[0]["lr"]
    2e-05
    """
    _require_trainer(trainer)
    if not (isinstance(optimizer, type) and issubclass(optimizer, OLU)):
        raise TypeError(
            f"use takes the class of an olu optimizer, such as olu.torch.AdamW, not {optimizer!r}"
        )
    if trainer.optimizer is not None:
        raise ValueError(
            "the Trainer has an optimizer already: call use before train, and pass no `optimizers`"
        )
    try:  # now, as the optimizer is only made when training starts
        signature(optimizer).bind(
            trainer.model, **_arguments(trainer.args, optimizer, options) | options
        )
    except TypeError as error:
        raise TypeError(f"{optimizer.__name__}: {error}") from None
    hooks = _Hooks(trainer, optimizer, options)
    # The Trainer calls what is no optimizer's class, and calls the result with the model.
    trainer.optimizer_cls_and_kwargs = hooks.factory, {}
    # No event comes before a save, and a user or any callback may ask for one.
    trainer.save_model = hooks.save_model
    trainer.remove_callback(_Hooks)
    trainer.add_callback(hooks)


class _Hooks(TrainerCallback):
    """Makes the optimizer, and switches its mode where the Trainer does not."""

    def __init__(self, trainer: Trainer, kind: type[OLU], options: dict[str, Any]) -> None:
        self._trainer, self._kind, self._options = trainer, kind, options
        self._optimizer: OLU | None = None

    def factory(self) -> Any:
        return self._make

    def _make(self, model: torch.nn.Module) -> OLU:
        options = _arguments(self._trainer.args, self._kind, self._options) | self._options
        decayed = set(self._trainer.get_decay_parameter_names(model))
        trained = [(name in decayed, p) for name, p in model.named_parameters() if p.requires_grad]
        # The Trainer's own two groups, so that its checkpoints of torch's AdamW resume here.
        groups = [
            {
                "params": [p for decays, p in trained if decays],
                "weight_decay": options["weight_decay"],
            },
            {"params": [p for decays, p in trained if not decays], "weight_decay": 0.0},
        ]
        self._optimizer = self._kind([_Structure(model), *groups], **options)  # type: ignore[arg-type]
        if isinstance(self._optimizer.learner, learners.MatrixFTRL) and "lr" not in self._options:
            for group in self._optimizer.param_groups:
                if group.get("matrix"):  # the logged rate stays the user's, and the decay AdamW's
                    group["lr_factor"] = options.get("lr_factor", 1) * _MATRIX_FACTOR
                    group["weight_decay"] /= _MATRIX_FACTOR
        return self._optimizer

    def _set_mode(self, training: bool) -> None:
        if self._optimizer:
            self._optimizer.train(training)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        # The mode stays: a checkpoint saves the optimizer next, and the two must agree.
        self._set_mode(training=False)
        type(self._trainer).save_model(self._trainer, *args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._optimizer is None:
            raise RuntimeError(
                f"the Trainer did not make olu's {self._kind.__name__}: its create_optimizer is "
                "overridden, or its DeepSpeed configuration names an optimizer"
            )

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._set_mode(training=True)  # `enable_jit_checkpoint` saves just before this

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        # Not when training ends: by then the best checkpoint's weights may be in the model.
        self._set_mode(training=False)


def _arguments(args: Any, kind: type[OLU], options: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments, under the optimizer's names."""
    found = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(kind, Adam):
        return found | adam
    if issubclass(kind, Muon | MatrixFTRL) or isinstance(
        options.get("learner"), learners.MatrixLearner
    ):
        found["rest"] = learners.Adam(**adam)
        if "lr" not in options:
            found["rest_lr"] = args.learning_rate
            found |= {"adjust_lr_fn": "match_rms_adamw"} if issubclass(kind, Muon) else {}
    return found


class _Structure(torch.nn.Module):
    """A model's modules, for routing and for its buffers, without its frozen parameters."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.named_modules(*args, **kwargs)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        return iter(())


class MonitorCallback(TrainerCallback):
    """Puts a `Monitor` on the Trainer's optimizer, which may be any, and keeps it in `monitor`.

    Every so many steps and at the last, it probes the Trainer's `compute_loss` on one batch, and
    sends the monitor's scalars to the `report_to` loggers. At the end it saves `monitor.html`.

    Args:
        trainer: the one that the callback is added to.
        every: optimizer steps between probes.
        batch: as the data collator makes them. By default, the first one trained on.
        folder: for the page and the log. By default, `output_dir`.

    >>> import olu, tempfile, torch, transformers
    >>> args = transformers.TrainingArguments(tempfile.gettempdir())
    >>> trainer = transformers.Trainer(torch.nn.Linear(4, 2), args)
    >>> trainer.add_callback(olu.hf.MonitorCallback(trainer))
    """

    def __init__(
        self,
        trainer: Trainer,
        every: int = PROBE_EVERY,
        *,
        batch: Mapping[str, Any] | None = None,
        folder: str | os.PathLike | None = None,
    ) -> None:
        _require_trainer(trainer)
        require_count("every", every)
        if not isinstance(batch, Mapping | None):
            raise TypeError(
                f"batch must map the model's inputs by name, not {type(batch).__name__}"
            )
        self._trainer, self._every, self._given, self._folder = trainer, every, batch, folder
        self._recording: Recording | None = None
        self.monitor: Monitor | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._recording:  # the last run raised
            self._recording.monitor.close()
        self._recording = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._recording:
            return
        # No event has the batch, and drawing one would disturb the data's order.
        trainer, training_step = self._trainer, self._trainer.training_step

        def first_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.training_step = training_step
            self._start(inputs if self._given is None else self._given)
            return training_step(model, inputs, *args, **kwargs)

        trainer.training_step = first_step

    def _start(self, batch: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        batch = trainer._prepare_inputs(copy.deepcopy(batch))
        _, items = trainer.get_batch_samples(iter([batch]), 1, args.device)
        self._recording = Recording(
            trainer.model,
            trainer.optimizer.optimizer,  # inside Accelerate's wrapper
            functools.partial(self._loss, batch, items),
            self._folder or args.output_dir,
            trainer.state.global_step,
            writes=args.should_save,
            rehearse=self._given is not None,
        )
        self.monitor = self._recording.monitor

    def _loss(self, batch: Any, items: Any) -> torch.Tensor:
        trainer, model = self._trainer, self._trainer.model_wrapped.train()
        inputs = copy.deepcopy(batch)  # `compute_loss` may pop the labels
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, inputs, num_items_in_batch=items).mean()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._every == 0 or control.should_training_stop:
            self._probe(args, state, control, **kwargs)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop:  # early, and before the best checkpoint is loaded
            self._probe(args, state, control, **kwargs)

    def _probe(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._recording and (scalars := self._recording.probe(state.global_step)):
            # `Trainer.log` would also print thousands of numbers, and keep them in each checkpoint.
            for callback in self._trainer.callback_handler.callbacks:
                if not isinstance(callback, PrinterCallback | ProgressCallback):
                    callback.on_log(args, state, control, logs=dict(scalars), **kwargs)

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._recording:  # no event tells of a crash
            self._recording.save_log()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._recording:
            self._recording.finish()


def _require_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers.Trainer first, not {type(trainer).__name__}")
