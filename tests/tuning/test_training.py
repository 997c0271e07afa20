"""A run against a plain loop, and the clock against one that the test winds."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from tuning_support import INPUTS, REGRESSION, SLOPE, TARGETS, Point, downhill

from olu.tuning import Contender, Task, runs, training
from olu.tuning.training import Training


def untuned(optimizer, **settings):
    return Contender(optimizer, tune=False, **settings)


@pytest.mark.parametrize(
    ("make", "factors"),
    [
        (torch.optim.Adam, [0.5, 1, *np.linspace(1, 0, 20)[1:-1]]),
        (AdamWScheduleFree, [0.5, *[1] * 19]),
    ],
)
def test_a_run_is_the_plain_loop_however_it_is_cut(make, factors):
    torch.manual_seed(5)
    model = REGRESSION.make_model()
    optimizer = make(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for step, factor in enumerate(factors):
        optimizer.param_groups[0]["lr"] = 0.1 * factor
        optimizer.zero_grad()
        REGRESSION.training_loss(model, step).backward()
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()

    run = Training(
        REGRESSION, untuned(lambda model, lr: make(model.parameters(), lr), lr=0.1), {}, 5, 20
    )
    for end in (3, 11, 20):
        run.advance(end)
        torch.rand(3)
        loss = run.validate()
    assert loss == pytest.approx(REGRESSION.validation_loss(model), rel=1e-5)


def test_several_optimizers_keep_their_rates_on_one_schedule():
    def make_model():
        return nn.ModuleList([Point(), Point()])

    def both(model, lr):
        return [torch.optim.SGD(model[i].parameters(), lr * 3**i) for i in range(2)]

    task = Task(make_model, lambda model, step: sum(map(downhill, model)), None)
    run = Training(task, untuned(both, lr=1.0, schedule=lambda step, steps: step / steps), {}, 0, 4)
    run.advance(4)
    assert [part.weight.item() for part in run.model] == [1.5, 4.5]


def test_validation_is_in_eval_mode_with_fixed_draws_and_keeps_each_modules_mode():
    def make_model():
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout().eval())

    def validation_loss(model):
        assert not model.training and not torch.is_grad_enabled()
        return torch.rand(()) + random.random() + np.random.rand()  # noqa: NPY002

    task = Task(make_model, None, validation_loss)
    first, second = (Training(task, untuned(torch.optim.SGD), {}, seed, 1) for seed in (1, 2))
    assert first.validate() == second.validate()
    assert [module.training for module in first.model] == [True, False]


def test_an_average_is_validated_with_its_own_batch_norm_statistics():
    def loss(model, step=0):
        return (model(INPUTS) - TARGETS).square().mean()

    task = Task(lambda: nn.Sequential(nn.Linear(8, 1), nn.BatchNorm1d(1)), loss, loss)
    run = Training(task, untuned(AdamWScheduleFree, lr=0.5), {}, 0, 10)
    run.advance(10)
    validated = run.validate()
    run.optimizers[0].eval()
    torch.optim.swa_utils.update_bn([INPUTS], run.model)
    assert validated == pytest.approx(loss(run.model.eval()).item(), rel=1e-4)


CLASSES = {
    k: v for k, v in vars(torch.optim).items() if k in torch.optim.__all__ and isinstance(v, type)
}


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"Optimizer"}))
def test_every_class_of_torch_trains(name):
    def loss(model, step=0):
        return (model(torch.arange(4)) - 5).square().mean()

    task = Task(lambda: nn.Embedding(4, 4, sparse=name == "SparseAdam"), loss, loss)
    contender = Contender(CLASSES[name])
    run = Training(task, contender, contender.start, 0, 3)
    before = run.validate()
    run.advance(3)
    assert "lr" in contender.ranges and run.validate() < before


def test_seconds_leave_out_validation_and_compilation_and_share_the_noise(monkeypatch):
    clock = SimpleNamespace(now=0.0, steps=0, compiled=False)
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Costly(torch.optim.SGD):
        def __init__(self, params, cost=1.0, refresh=0.0):
            super().__init__(params)
            self.cost, self.refresh, self.count = cost, refresh, 0

        def step(self):
            self.count, clock.steps = self.count + 1, clock.steps + 1
            load = 9 if 300 < clock.steps < 500 or clock.steps > 1150 else 2
            clock.now += load * (self.cost + self.refresh * (self.count % 50 == 0))
            clock.now += 1e4 * (self.count == 1)  # every optimizer traces
            if self.refresh and self.count == 50 and not clock.compiled:
                clock.now, clock.compiled = clock.now + 1e4, True

    def validation_loss(model):
        clock.now += 1e4
        return downhill(model)

    task = Task(Point, downhill, validation_loss)
    starts = {
        "plain": lambda: Training(task, untuned(Costly), {}, 0, 400),
        "refreshing": lambda: Training(task, untuned(Costly, refresh=25.0), {}, 0, 200),
    }
    curves = runs.race(starts, 200, lambda: None)["curves"]
    assert [curves[name][-1][:2] for name in starts] == [
        [400, pytest.approx(2 * 400, rel=0.02)],
        [200, pytest.approx(2 * (200 + 4 * 25), rel=0.02)],
    ]


def test_a_machine_that_slows_down_favours_nobody(monkeypatch):
    ticks = iter(np.arange(10_000.0) ** 2)
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def training_loss(model, step):
        clock.now = next(ticks)
        return downhill(model)

    task = Task(SLOPE.make_model, training_loss, downhill)
    starts = dict.fromkeys("abc", lambda: Training(task, untuned(torch.optim.SGD), {}, 0, 200))
    seconds = [curve[-1][1] for curve in runs.race(starts, 200, lambda: None)["curves"].values()]
    assert max(seconds) < 1.01 * min(seconds)  # one after another, they would be 1 : 3 : 5
