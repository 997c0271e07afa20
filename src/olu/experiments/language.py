"""One training run of a character-level language model, with any optimizer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from olu.experiments.corpus import Corpus
from olu.experiments.transformer import Size, Transformer
from olu.tuning.training import Task, warm_then_decay

__all__ = ["Corpus", "Run", "Size", "Step", "task", "train", "warm_then_decay"]

VALIDATION_WINDOWS = 512


@dataclass(frozen=True)
class Step:
    """What a hook sees after each `optimizer.step()`. The gradients are still in the model."""

    number: int  # from 1
    loss: float  # on `batch`, before the step
    batch: Tensor  # `model(batch)` is its loss
    model: nn.Module
    optimizer: Optimizer


@dataclass(frozen=True)
class Run:
    """The result of training. Losses are in nats a character, and times are medians."""

    loss: float  # on held-out text, after the last step
    curve: list[tuple[int, float]]  # (step, loss on held-out text), from step 0
    seconds: list[float]  # of training, at each point of the curve
    training_losses: list[float]
    step_ms: float
    optimizer_ms: float
    state_bytes: int
    model: nn.Module


def task(corpus: Corpus | None = None, size: Size = Size()) -> Task:  # noqa: B008
    """What `train` trains, for `olu.compare`. Its batches come from torch's global generator."""
    corpus = corpus or Corpus.read()
    windows = torch.from_numpy(corpus.training).unfold(0, size.context + 1, 1)
    held_out = _spread_windows(corpus.validation, size.context)
    return Task(
        lambda: Transformer(len(corpus.alphabet), size),
        lambda model, step: model(windows[torch.randint(len(windows), (size.batch,))].long()),
        lambda model: _mean_loss(model, held_out),
    )


def train(
    make_optimizer: Callable[[nn.Module], Optimizer],
    corpus: Corpus | None = None,
    *,
    steps: int = 1000,
    seed: int = 0,
    size: Size = Size(),  # noqa: B008
    schedule: Callable[[int, int], float] = warm_then_decay,
    evaluations: int = 10,
    device: torch.device | str = "cpu",
    hook: Callable[[Step], object] | None = None,
) -> Run:
    """Train a fresh model. The seed alone sets its first weights and its batches.

    Inside a process group the ranks split each batch, so the run equals that of one process.

    >>> def adam(model):
    ...     return torch.optim.Adam(model.parameters(), lr=0.01)
    >>> run = train(adam, Corpus.of("abc" * 400), steps=30, size=Size(width=16, context=8))
    >>> run.loss < 0.1
    True
    """
    corpus = corpus or Corpus.read()
    device = torch.device(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = Transformer(len(corpus.alphabet), size).to(device)
    shared = distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
    if ranks > size.batch:
        raise ValueError(f"a batch of {size.batch} windows cannot be split over {ranks} processes")
    replica = nn.parallel.DistributedDataParallel(model) if shared else model
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: schedule(done, steps))

    windows = sliding_window_view(corpus.training, size.context + 1)
    random = np.random.default_rng(seed)
    held_out = _spread_windows(corpus.validation, size.context).to(device)
    evaluate_at = set(np.linspace(0, steps, evaluations + 1).round().astype(int).tolist()) | {steps}
    curve = [(0, _evaluate(model, optimizer, held_out))]
    losses, step_times, optimizer_times = [], [], []
    for number in range(1, steps + 1):
        starts = random.integers(len(windows), size=size.batch)[rank::ranks]
        batch = torch.from_numpy(windows[starts]).to(device, torch.int64)
        start = _clock(device)
        optimizer.zero_grad()
        loss = replica(batch)
        # DDP averages over ranks, whose shares of the batch may differ by one.
        (loss * (len(starts) * ranks / size.batch)).backward()
        before = _clock(device)
        optimizer.step()
        end = _clock(device)
        step_times.append(end - start)
        optimizer_times.append(end - before)
        losses.append(loss.item())
        if hook:
            hook(Step(number, losses[-1], batch, model, optimizer))
        scheduler.step()
        if number in evaluate_at:
            curve.append((number, _evaluate(model, optimizer, held_out)))
    step_times[0] = statistics.median(step_times)  # the first step compiles or loads kernels
    return Run(
        loss=curve[-1][1],
        curve=curve,
        seconds=[float(sum(step_times[:number])) for number, _ in curve],
        training_losses=losses,
        step_ms=1e3 * statistics.median(step_times),
        optimizer_ms=1e3 * statistics.median(optimizer_times),
        state_bytes=_state_bytes(optimizer),
        model=model,
    )


def _spread_windows(text: np.ndarray, context: int) -> Tensor:
    windows = sliding_window_view(text, context + 1)[::context]
    chosen = np.linspace(0, len(windows) - 1, min(len(windows), VALIDATION_WINDOWS)).astype(int)
    return torch.from_numpy(windows[chosen]).long()


@torch.no_grad()
def _evaluate(model: nn.Module, optimizer: Optimizer, windows: Tensor) -> float:
    """The loss at the optimizer's output, which may be an average and not the training weights."""
    getattr(optimizer, "eval", lambda: None)()
    loss = _mean_loss(model, windows)
    getattr(optimizer, "train", lambda: None)()
    return loss


def _mean_loss(model: nn.Module, windows: Tensor) -> float:
    return sum(model(part).item() * len(part) for part in windows.split(32)) / len(windows)


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
