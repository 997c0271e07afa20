"""The measures of each step, against the same sums in float64 torch calls."""

import math

import numpy as np
import pytest
import torch
from monitor_support import OPTIMIZERS, fit, network
from torch import nn
from torch_support import give_gradients, gradient, weights, wide

import olu
from olu.torch import Monitor
from olu.torch.monitor.history import TERMS, History, Timeline


def holder(shapes=((5, 7), (3,)), **options):
    return nn.ParameterList(weights(shapes, **options))


def expected(before, after, slope):
    move = after - before
    return {
        "gradient_norm": slope.norm().item(),
        "update_norm": move.norm().item(),
        "update_ratio": (move.norm() / before.norm()).item(),
        "zero_share": (slope == 0).double().mean().item(),
        "uphill_share": (slope * move > 0).double().mean().item(),
    }


def checked_step(model, optimizer, monitor, step, scale=1.0, take=None):
    slopes = [gradient(param, step, at) for at, param in enumerate(model)]
    for param, slope in zip(model, slopes, strict=True):
        slope[..., 0] = 0
        param.grad = slope * scale
    before = [wide(param) for param in model]
    (take or optimizer.step)()
    scalars = monitor.scalars()
    for at, param in enumerate(model):
        for name, value in expected(before[at], wide(param), wide(slopes[at])).items():
            assert scalars[f"{name}/{at}"] == pytest.approx(value, rel=1e-4), name


def test_measures_on_every_back_end(device):
    model = holder(device=device)
    optimizer = olu.torch.AdamW(model.parameters(), lr=0.1, weight_decay=0.5, max_grad_norm=0.1)
    monitor = Monitor(model, optimizer)
    for step in range(3):
        checked_step(model, optimizer, monitor, step)
    assert np.array_equal(monitor.log().gradients("1")[-1], model[1].grad.cpu())


def test_tensors_of_several_jobs_and_dtypes():
    model = nn.ParameterList(
        [*weights([(40_001,), (2, 3), (20_000,)]), *weights([(9,)], torch.float64)]
    )
    optimizer = olu.torch.AdamW(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer)
    checked_step(model, optimizer, monitor, 0)
    sample = monitor.log().gradients("0")
    assert sample.shape == (1, 64)
    assert np.isin(sample, model[0].grad).all() and sample.any()


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
def test_other_optimizers_are_measured_every_twentieth_step(make):
    model = holder()
    optimizer = make(model.parameters(), lr=0.1, weight_decay=0.5)
    monitor = Monitor(model, optimizer)
    for step in range(41):
        if step % 20 == 0:
            checked_step(model, optimizer, monitor, step)
        else:
            optimizer.step()
    log = monitor.log()
    assert log.steps.tolist() == [1, 21, 41] and len(log.sample) == 41
    assert np.isnan(log.m_beta).all()


def test_a_step_that_overwrites_the_gradients():
    model = holder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)
    checked_step(model, optimizer, Monitor(model, optimizer), 0)


@pytest.mark.parametrize("kind", ["olu", "torch"])
def test_the_loss_scale_is_taken_out_and_skipped_steps_are_left_out(kind):
    model = holder()
    if kind == "olu":
        optimizer = olu.torch.AdamW(model.parameters(), lr=0.1, max_grad_norm=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    monitor, scaler = Monitor(model, optimizer), torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(torch.ones(()))

    def take():
        scaler.step(optimizer)
        scaler.update(1024.0)

    checked_step(model, optimizer, monitor, 0, scale=1024.0, take=take)
    for _ in range(20):
        model[0].grad[1, 1] = math.inf
        take()
    log = monitor.log()
    assert log.measured.sum(0).tolist() == [1, 1] and log.steps[-1] == 21
    assert np.array_equal(log.gradients("1"), [[0, *gradient(model[1], 0, 1)[1:]]])


def test_m_beta_and_the_clipped_share_are_the_papers():
    model, beta = holder([(50,)]), 0.8
    optimizer = olu.torch.BetaFTRL(model.parameters(), 0.1, beta, eps=0.0, clip=1.2)
    monitor, losses = Monitor(model, optimizer), []
    for step in range(12):
        model[0].grad = gradient(model[0], step) + 0.7
        losses.append(model[0].grad.double().numpy())
        optimizer.step()
    log = monitor.log()
    for t in range(12):
        discounted = beta ** np.arange(t, -1, -1)[:, None] * losses[: t + 1]
        ratios = np.abs(discounted.sum(0)) / np.linalg.norm(discounted, axis=0)
        assert log.m_beta[t, 0] == pytest.approx(ratios.max(), rel=1e-5)
        assert log.clipped_share[t, 0] == (ratios > 1.2).mean()
    assert 0.2 < log.clipped_share[-1, 0] < 0.9


def test_adams_m_beta_is_in_the_papers_units():
    model = holder([(50,)])
    optimizer = olu.torch.AdamW(model.parameters(), betas=(0.8, 0.64))
    monitor = Monitor(model, optimizer)
    for step in range(12):
        model[0].grad = gradient(model[0], step)
        optimizer.step()
    log = monitor.log()
    assert log.m_beta.max() == pytest.approx(olu.bounds.m_beta(log.sample, 0.8), rel=1e-5)


@pytest.mark.parametrize("make", [olu.torch.AdamW, torch.optim.AdamW])
def test_uphill_follows_the_objective_and_missing_gradients_are_not_measured(make):
    model = holder()
    optimizer = make(model.parameters(), maximize=True, weight_decay=0.0)
    monitor = Monitor(model, optimizer)
    model[0].grad = gradient(model[0], 0)
    optimizer.step()
    assert monitor.scalars()["uphill_share/0"] == 0
    assert not any(key.endswith("/1") for key in monitor.scalars())
    assert monitor.log().measured.tolist() == [[1, 0]]


@pytest.mark.parametrize("kind", ["olu", "sgd"])
def test_sparse_gradients_measure_as_dense_ones(kind):
    logs = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(30, 4, sparse=sparse)
        optimizer = OPTIMIZERS[kind](table.parameters())
        monitor = Monitor(table, optimizer)
        for ids in torch.randint(30, (11, 20)):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
        monitor.probe(lambda table=table, ids=ids: table(ids).square().sum())
        logs.append(monitor.log())
    for name in ("gradient_norm", "update_norm", "zero_share", "sample", "ledger"):
        np.testing.assert_allclose(*(getattr(log, name) for log in logs), rtol=1e-4, atol=1e-6)


def test_odd_parameters():
    shapes = [(), (0, 3), (4, 3, 2, 2)]
    model = nn.ParameterList([*weights(shapes), *weights([(3,)], torch.complex64)])
    model[2].data = model[2].data.contiguous(memory_format=torch.channels_last)

    def loss():
        return sum(param.abs().square().sum() for param in model)

    for make in (olu.torch.AdamW, torch.optim.AdamW):
        optimizer = make(model.parameters(), lr=0.1)
        monitor = Monitor(model, optimizer)
        optimizer.zero_grad()
        before = [param.abs().square().sum().item() for param in model]
        loss().backward()
        optimizer.step()
        monitor.probe(loss)
        after = [param.abs().square().sum().item() for param in model]
        shares = list(monitor.loss_change().values())
        assert shares == pytest.approx(np.subtract(after, before), rel=1e-4)
        assert monitor.scalars()["gradient_norm/3"] == pytest.approx(model[3].grad.norm().item())
        assert olu.analyze(monitor.log()).findings == []


def test_a_million_steps_stay_bounded_and_lose_nothing():
    history, steps = History([10, 20], np.arange(2), rounds=100), 2**20
    terms = np.ones((4096, len(TERMS), 2))
    for first in range(0, steps, 4096):
        terms[:, TERMS.index("gradient_squares"), 0] = np.where(first == 8192, 1e4, 1)
        history.add_steps(range(first + 1, first + 4097), terms)
        history.add_sample(
            np.arange(first, first + 4096) + 1,
            np.arange(2.0 * first, 2 * first + 8192).reshape(-1, 2),
        )
    for step in range(3000):
        history.add_probe(step, np.array([1.0, -2.0]), -1.0, -step)
    measures, probes = history.measures(), history.ledger("probes")
    assert len(measures["steps"]) == 512 and measures["steps"][-1] == steps
    assert measures["measured"].sum(0).tolist() == [steps, steps]
    assert history.ledger("uniform")["ledger"].sum(0).tolist() == [steps, steps]
    assert measures["steps"][measures["gradient_peak"][:, 0] == 100].tolist() == [10_240, 12_288]
    assert len(probes["ledger"]) <= 512 and probes["ledger"].sum(0).tolist() == [3000, -6000]
    assert np.array_equal(probes["loss"], -probes["ledger_steps"])
    assert history.sample()["sample_steps"].tolist() == list(range(steps - 99, steps + 1))
    assert history.sample()["sample"][:, 0].tolist() == list(range(2 * steps - 200, 2 * steps, 2))


@pytest.mark.parametrize("each", [1, 3, 7, 50])
def test_rows_hold_the_same_however_the_entries_arrive(each):
    entries, timeline = np.random.default_rng(0).integers(99, size=(100, 3)), Timeline(1, 1, 1, 8)
    for first in range(0, 100, each):
        timeline.extend(entries[first : first + each])
    runs = np.split(entries, range(16, 100, 16))
    assert timeline.rows.tolist() == [[r[:, 0].sum(), r[:, 1].max(), r[-1, 2]] for r in runs]


def test_reading_early_changes_nothing_in_the_log():
    logs = []
    for read in (True, False):
        model = network()
        optimizer = OPTIMIZERS["olu"](model.parameters())
        monitor = Monitor(model, optimizer)
        fit(model, optimizer, 70, before_step=monitor.scalars if read else lambda: None)
        logs.append(vars(monitor.log()))
    np.testing.assert_equal(*logs)


@pytest.mark.parametrize("kind", ["olu", "torch"])
def test_close_stops_the_watching(kind):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor = Monitor(model, optimizer)
    fit(model, optimizer, 1)
    monitor.close()
    fit(model, optimizer, 22)
    assert monitor.log().steps.tolist() == [1]
    with pytest.raises(RuntimeError, match="closed"):
        monitor.probe(lambda: None)


def test_bad_arguments():
    model = network()
    optimizer = OPTIMIZERS["olu"](model.parameters())
    with pytest.raises(TypeError, match="a module and an optimizer"):
        Monitor(optimizer, model)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        Monitor(network(), optimizer)
    assert optimizer.observer is None


@pytest.mark.parametrize("kind", ["olu", "torch"])
def test_parameters_outside_the_model(kind):
    model, (early, late) = network(), weights()
    optimizer = OPTIMIZERS[kind]([*model.parameters(), early])
    monitor = Monitor(model, optimizer)
    optimizer.add_param_group({"params": [late]})
    early.grad, late.grad = torch.ones_like(early), torch.ones_like(late)
    with pytest.warns(UserWarning, match="newer than its Monitor"):
        optimizer.step()
    assert monitor.scalars()["gradient_norm/param_groups[0][8]"] == pytest.approx(35**0.5)


@pytest.mark.parametrize("make", [olu.torch.AdamW, torch.optim.AdamW])
def test_each_groups_rate_is_logged(make):
    model = holder()
    optimizer = make([{"params": [model[0]]}, {"params": [model[1]], "lr": torch.tensor([0.5])}], 2)
    monitor = Monitor(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    give_gradients(model, 0)
    for _ in range(21):
        optimizer.step()
        schedule.step()
    assert monitor.log().lr[[0, -1]].tolist() == [[2, 0.5], [2**-19, 2**-21]]


@pytest.mark.parametrize("make", [olu.torch.AdamW, torch.optim.AdamW])
def test_a_unit_is_dead_when_three_inspections_in_a_row_find_it_without_a_gradient(make):
    layers = nn.Linear(3, 5), nn.Conv2d(2, 5, 2), nn.ConvTranspose1d(2, 5, 2), nn.LayerNorm(5)
    model = nn.ModuleList([*layers, nn.Embedding(5, 2)])
    optimizer = make(model.parameters())
    monitor = Monitor(model, optimizer)
    for step in range(1, 82):
        for layer in model:
            layer.weight.grad = torch.ones_like(layer.weight)
            units = layer.weight.grad.transpose(0, 1) if layer is layers[2] else layer.weight.grad
            units[0], units[1], units[2] = 0, step == 21, step == 41
        if step == 41:  # a layer that is not used says nothing of its units
            model[0].weight.grad.zero_()
        optimizer.step()
    log = monitor.log()
    assert log.inspection_steps.tolist() == [1, 21, 41, 61, 81]
    assert log.units.tolist() == [5, 0] * 4 + [0]
    assert log.dead_units[:, 0:8:2].T.tolist() == [[0, 0, 0, 2, 2]] + [[0, 0, 1, 1, 2]] * 3


@pytest.mark.parametrize("make", [olu.torch.AdamW, torch.optim.AdamW])
def test_a_parameter_that_is_cut_in_place_is_left_out(make):
    model = nn.Linear(50, 40)
    optimizer = make(model.parameters())
    monitor = Monitor(model, optimizer)
    model.weight.data = model.weight.data[:2].clone()
    give_gradients(list(model.parameters()), 0)
    with pytest.warns(UserWarning, match="newer than its Monitor"):
        optimizer.step()
    assert (
        monitor.log().measured.tolist() == [[0, 1]] and not monitor.log().gradients("weight").any()
    )
