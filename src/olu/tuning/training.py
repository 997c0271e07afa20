"""One training run, which can stop after any step and go on later."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from olu.signatures import signature
from olu.tuning.contenders.contender import Contender

VALIDATION_SEED = 2**31 - 1
NORM_BATCHES = 20
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def warm_then_decay(step: int, steps: int) -> float:
    """The factor on `lr`: up for the first tenth of the steps, then down to zero, in lines."""
    warm = max(1, steps // 10)
    return min((step + 1) / warm, (steps - step) / (steps - warm + 1))


def warm_then_hold(step: int, steps: int) -> float:
    """The same warm-up, and no decay: for optimizers whose average stands in for one."""
    return warm_then_decay(step, steps) if step < steps // 10 else 1.0


@dataclass(frozen=True)
class Task:
    """What to train. The functions are those of `olu.compare`."""

    make_model: Callable[[], nn.Module]
    training_loss: Callable[[Any, int], Tensor]
    validation_loss: Callable[[Any], float | Tensor]

    def validate(self, model: nn.Module) -> float:
        """The loss in eval mode. Any random draws are the same for every run."""
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        with Randomness(VALIDATION_SEED).in_use(), torch.no_grad():
            loss = self.validation_loss(model)
        for module, mode in modes:
            module.training = mode
        try:
            return float(loss)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"validation_loss must return a float, not {loss!r:.60}") from None


class Randomness:
    """A state of its own for the global generators of torch, NumPy and Python."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list = []

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Draw from this state within the block, and leave the caller's as it was."""
        generators = _generators()
        outside = [get() for get, _ in generators]
        try:
            if not self._states:
                for seed in (torch.manual_seed, np.random.seed, random.seed):
                    seed(self._seed)
            for (_, put), state in zip(generators, self._states, strict=False):
                put(state)
            yield
            self._states = [get() for get, _ in generators]
        finally:
            for (_, put), state in zip(generators, outside, strict=True):
                put(state)


def _generators() -> list[tuple[Callable, Callable]]:
    generators: list[tuple[Callable, Callable]] = [
        (torch.get_rng_state, torch.set_rng_state),
        (np.random.get_state, np.random.set_state),
        (random.getstate, random.setstate),
    ]
    if torch.accelerator.is_available():
        module = torch.get_device_module()
        generators += [
            (lambda i=i: module.get_rng_state(i), lambda s, i=i: module.set_rng_state(s, i))
            for i in range(torch.accelerator.device_count())
        ]
    return generators


class Training:
    """A fresh model and its optimizers, on a schedule of `steps` steps."""

    def __init__(
        self, task: Task, contender: Contender, values: Mapping[str, float], seed: int, steps: int
    ) -> None:
        self.task, self.steps, self.done, self.loss = task, steps, 0, 0.0
        self._randomness = Randomness(seed)
        with self._randomness.in_use():
            self.model = task.make_model()
        with Randomness(seed).in_use():  # an optimizer's own draws must not shift the batches
            self.optimizers = contender.build(self.model, values)
        self._rates = [(g, float(g["lr"])) for one in self.optimizers for g in one.param_groups]
        self._averages = any(map(_is_schedule_free, self.optimizers))
        usual = warm_then_hold if self._averages else warm_then_decay
        self.schedule = contender.schedule or usual
        self._closes = any(map(_needs_closure, self.optimizers))
        self._devices = {p.device for p in self.model.parameters()} - {torch.device("cpu")}
        self._switch("train")

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)

    def advance(self, until: int) -> float:
        """Train until this many steps are done. Returns the seconds that it took."""
        if until <= self.done:
            return 0.0
        with self._randomness.in_use(), torch.enable_grad():
            start = self._clock()
            for step in range(self.done, until):
                loss = self._step(step)
            seconds = self._clock() - start
        self.done, self.loss = until, loss.item()
        return seconds

    def _step(self, step: int) -> Tensor:
        factor = self.schedule(step, self.steps)
        for group, rate in self._rates:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor
        if self._closes:
            return self._step_with_closure(step)
        loss = self._backward(step)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def _step_with_closure(self, step: int) -> Tensor:
        """L-BFGS evaluates a step's loss many times, and must see one batch."""
        seed = int(torch.randint(2**31, ()))

        def closure() -> Any:
            with Randomness(seed).in_use():
                return self._backward(step)

        losses = [optimizer.step(closure) for optimizer in self.optimizers]
        return torch.as_tensor(losses[0])

    def _backward(self, step: int) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss = self.task.training_loss(self.model, step)
        loss.backward()
        return loss.detach()

    def validate(self) -> float:
        """The validation loss at the optimizers' output, or inf if it is not finite."""
        self._switch("eval")
        if self._averages:
            self._measure_batch_norms()
        loss = self.task.validate(self.model)
        self._switch("train")
        return loss if math.isfinite(loss) else math.inf

    def _measure_batch_norms(self) -> None:
        """Their statistics are those of the training weights, and the average needs its own."""
        norms = [m for m in self.model.modules() if isinstance(m, _BATCH_NORMS) and m.training]
        momenta = [norm.momentum for norm in norms]
        with Randomness(VALIDATION_SEED).in_use(), torch.no_grad():
            for batch in range(NORM_BATCHES if norms else 0):
                for norm in norms:
                    norm.momentum = 1 / (batch + 1)
                self.task.training_loss(self.model, max(0, self.done - 1 - batch))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def _switch(self, mode: str) -> None:
        for optimizer in self.optimizers:
            if hasattr(optimizer, "eval"):
                getattr(optimizer, mode)()

    def _clock(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()


def marks(steps: int, count: int) -> list[int]:
    """The ends of `count` even parts of a run.

    >>> marks(10, 4), marks(2, 4)
    ([3, 5, 8, 10], [1, 1, 2, 2])
    """
    return [-(-steps * part // count) for part in range(1, count + 1)]


def _is_schedule_free(optimizer: Any) -> bool:
    kinds = type(optimizer).__mro__ + type(getattr(optimizer, "learner", None)).__mro__
    return any("ScheduleFree" in kind.__name__ for kind in kinds)


def _needs_closure(optimizer: Any) -> bool:
    closure = signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
