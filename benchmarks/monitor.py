"""What watching costs: a step with a `Monitor`, and `olu train` with a probe every 100 steps."""

import time

import numpy as np
import shapes
import torch
from harness import Row, interleave, main
from step import Model, wait

import olu
from olu.experiments import language, optimizers
from olu.experiments.transformer import Transformer
from olu.experiments.watched import Watched

TURN = 8  # steps


def in_torch_calls(params, optimizer):
    """The same step, with the monitor's measures taken around it as cheaply as torch allows."""
    moves = [param.detach().clone() for param in params]

    @torch.no_grad()
    def step():
        gradients = [param.grad for param in params]
        results = [*torch._foreach_norm(gradients), *torch._foreach_norm(params)]
        results += map(torch.count_nonzero, gradients)
        torch._foreach_copy_(moves, params)
        optimizer.step()
        torch._foreach_sub_(moves, params)
        results += torch._foreach_norm(moves)
        torch._foreach_mul_(moves, gradients)
        results += (torch.count_nonzero(move < 0) for move in moves)
        return results

    return step


def as_module(params):
    """With each matrix in a layer, so that the monitor counts its dead units."""
    layers = [torch.nn.Linear(1, 1, bias=False) for param in params if param.ndim > 1]
    for layer, param in zip(layers, (p for p in params if p.ndim > 1), strict=True):
        layer.weight = param
    return torch.nn.ModuleList([*layers, torch.nn.ParameterList(p for p in params if p.ndim < 2)])


def mean_cost(model, optimizer, observer, steps):
    """A step with the monitor over one without. A median would miss the work between steps."""
    seconds = np.zeros(2)
    for turn in range(2 * steps // TURN):
        optimizer.observer = None if turn % 2 else observer
        for _ in range(TURN):
            model.backward()
            start = time.perf_counter()
            optimizer.step()
            wait()
            seconds[turn % 2] += time.perf_counter() - start
    return seconds[0] / seconds[1]


def step_row(case, model, steps=128, make=None, **options):
    """One optimizer serves all three, so that they read the same memory."""
    module = as_module(model.params)
    optimizer = make(module) if make else olu.torch.AdamW(model.params, **options)
    olu.torch.Monitor(module, optimizer, probes=False)
    observer = optimizer.observer

    def before(name):
        optimizer.observer = observer if name == "olu" else None
        model.backward()
        for _ in range(2 * (name == "olu")):  # after a look at the state, two steps check it anew
            optimizer.step()

    runs = {"olu": optimizer.step, "torch calls": in_torch_calls(model.params, optimizer)}
    runs = {name: lambda run=run: (run(), wait()) for name, run in runs.items()}
    seconds = interleave(runs, before=before, least=7)
    before("olu")
    mean = mean_cost(model, optimizer, observer, steps)
    return Row(case, seconds.pop("olu"), seconds, f"{mean:.2f}x the step without a monitor")


def training(name, watch, steps):
    """The loop of `olu train`, which yields after each step so that two runs can take turns."""
    corpus, size = language.Corpus.read(), language.Size()
    torch.manual_seed(0)
    model = Transformer(len(corpus.alphabet), size)
    make = optimizers.factory(name, optimizers.default_lr(name))
    watched = Watched(make, steps)
    optimizer = (watched.make_optimizer if watch else make)(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: language.warm_then_decay(done, steps)
    )
    windows = np.lib.stride_tricks.sliding_window_view(corpus.training, size.context + 1)
    random = np.random.default_rng(0)
    for number in range(1, steps + 1):
        batch = torch.from_numpy(windows[random.integers(len(windows), size=size.batch)]).long()
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        if watch:
            watched.hook(language.Step(number, loss.item(), batch, model, optimizer))
        schedule.step()
        yield


def train_row(name, steps=1000):
    """Mean times, since a median would miss the probes. The first step loads the kernels."""
    runs, seconds = [training(name, watch, steps) for watch in (True, False)], np.zeros(2)
    turns = np.random.default_rng(0)
    for number in range(steps):
        for at in turns.permutation(2):
            start = time.perf_counter()
            next(runs[at])
            seconds[at] += (time.perf_counter() - start) * (number > 0) / (steps - 1)
    note = f"{seconds[0] / seconds[1] - 1:.1%} slower than the {1e3 * seconds[1]:.4g} ms without"
    return Row(f"olu train, {name}, a probe every 100 steps", seconds[0], {}, note)


def rows(scale):
    yield step_row("MLP, 6 tensors", Model(shapes.mlp(scale)), 4096)
    yield step_row("LoRA, 448 tensors", Model(shapes.lora(scale)), max(512 // scale, 64))
    yield step_row("ResNet-50", Model(shapes.resnet50(scale)), max(128 // scale, 64))
    if scale == 1:
        yield step_row("ResNet-50, clipped", Model(shapes.resnet50()), max_grad_norm=1.0)
        halves = Model(shapes.resnet50(), torch.bfloat16)
        yield step_row("ResNet-50, bfloat16, compact state", halves, state="compact")
        yield step_row("GPT-2, 124M", Model(shapes.gpt2()))
        blocks = Model(shapes.transformer_block(256) * 6)
        yield step_row("Muon, 6 blocks of width 256", blocks, make=olu.torch.Muon)
        yield train_row("adamw")
        yield train_row("torch-adamw")


if __name__ == "__main__":
    main(rows)
