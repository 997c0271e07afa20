"""Plant a fault in one layer: the report's first finding must be that layer."""

import pytest
import torch
from monitor_support import OPTIMIZERS, fit, network
from torch import nn

import olu

LAYERS = ["first", "second", "third", "head"]
KINDS = ["olu", "torch", "sgd"]


def report(model, optimizer, steps=100, **options):
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, steps, monitor, every=10, **options)
    return olu.analyze(monitor.log())


def first_finding(*arguments, **options):
    return report(*arguments, **options).findings[0][:2]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_healthy_run_has_no_findings(kind, seed):
    model = network(seed)
    assert report(model, OPTIMIZERS[kind](model.parameters())).findings == []


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (100, [("large steps", ["third"])])])
def test_lambs_long_steps_on_large_weights_are_no_fault(factor, expected):
    model = network(gain=nn.LayerNorm(16), shrink=nn.Linear(16, 16))
    model.gain.weight.data *= 30
    model.shrink.weight.data /= 30
    groups = [{"params": list(layer.parameters())} for layer in model if hasattr(layer, "weight")]
    groups[-2]["lr"] = 0.003 * factor
    found = report(model, olu.torch.OLU(groups, olu.LAMB(), 0.003), 30).findings
    assert [finding[:2] for finding in found if finding.kind == "large steps"] == expected


@pytest.mark.parametrize(
    ("kind", "layer"), [*zip(OPTIMIZERS, LAYERS, strict=True), ("olu", "head"), ("sgd", "first")]
)
def test_a_hundredfold_learning_rate(kind, layer):
    model = network()
    optimizer = OPTIMIZERS[kind]([{"params": getattr(model, n).parameters()} for n in LAYERS])
    optimizer.param_groups[LAYERS.index(layer)]["lr"] *= 100
    assert first_finding(model, optimizer, 60) == ("large steps", [layer])


@pytest.mark.parametrize(("kind", "layer"), list(zip([*KINDS, "olu"], LAYERS, strict=True)))
def test_a_negated_gradient(kind, layer):
    model = network()
    for param in getattr(model, layer).parameters():
        param.register_hook(torch.neg)
    found = first_finding(model, OPTIMIZERS[kind](model.parameters()), 60)
    assert found == ("raised the loss", [layer])


@pytest.mark.parametrize("layer", ["first", "third"])
def test_a_backward_pass_that_negates_the_gradient(layer):
    model = network()
    linear = getattr(model, layer)

    def forward(x):
        weight, bias = (2 * p.detach() - p for p in (linear.weight, linear.bias))
        return torch.nn.functional.linear(x, weight, bias)

    linear.forward = forward
    found = first_finding(model, OPTIMIZERS["olu"](model.parameters()), 60)
    assert found == ("wrong sign", [layer])


def test_ascent_in_one_group_shows_with_uniform_queries_alone():
    model = network()
    groups = [{"params": getattr(model, n).parameters(), "maximize": n == "third"} for n in LAYERS]
    optimizer = OPTIMIZERS["uniform"](groups)
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, 60)
    assert olu.analyze(monitor.log()).findings[0][:2] == ("raised the loss", ["third"])


@pytest.mark.parametrize("kind", ["olu", "torch"])
@pytest.mark.parametrize("cause", ["None", "zero", "not in this optimizer"])
def test_no_gradient(kind, cause):
    model = network()
    kept = [p for n, p in model.named_parameters() if "second" not in n or "not" not in cause]

    def spoil():
        if cause in ("None", "zero"):
            model.second.zero_grad(set_to_none=cause == "None")

    found = report(model, OPTIMIZERS[kind](kept), 20, before_step=spoil).findings[0]
    assert found[:2] == ("no gradient", ["second"]) and cause in found.text


@pytest.mark.parametrize("first", [0, 1])
def test_a_frozen_layer_is_no_fault_in_the_optimizer_or_outside_it(first):
    model = network()
    model.first.requires_grad_(False)
    assert report(model, OPTIMIZERS["olu"](model[first:].parameters())).findings == []


def test_a_layer_that_trains_between_the_measured_steps_is_no_fault():
    model, steps = network(), iter(range(220))

    def alternate():
        step = next(steps)
        if step % 2 == 0:
            model.first.zero_grad()
            if step > 0:
                model.second.zero_grad()

    result = report(model, OPTIMIZERS["torch"](model.parameters()), 220, before_step=alternate)
    assert result.findings == []


def test_a_gradient_that_stops():
    model, steps = network(), iter(range(100))

    def spoil():
        if next(steps) >= 15:
            model.first.bias.grad.zero_()

    (found,) = report(model, OPTIMIZERS["olu"](model.parameters()), before_step=spoil).findings
    assert found[:2] == ("gradient stopped", ["first.bias"]) and "from step 16 on" in found.text


@pytest.mark.filterwarnings("error")
def test_a_nan_is_traced_to_its_first_layer_and_step():
    model, steps = network(), iter(range(1, 101))

    def spoil():
        if next(steps) == 33:
            model.third.weight.grad[0, 0] = float("nan")

    result = report(model, OPTIMIZERS["olu"](model.parameters()), before_step=spoil)
    assert result.findings[0][:2] == ("not finite", ["third"]) and "33" in result.findings[0].text
    assert result.to_dict()["loss_change"] is None and "did not stay finite" in result.page().html()


@pytest.mark.parametrize(
    ("kind", "steps", "factor"),
    [("olu", 100, 0), ("torch", 100, 0), ("torch", 100, 1e-9), ("olu", 600, 0)],
)
def test_a_gradient_that_dies_late_is_named_with_its_step(kind, steps, factor):
    model, counter = network(), iter(range(1, 601))

    def spoil():
        for param in model.third.parameters() if next(counter) >= steps - 14 else ():
            param.grad *= factor

    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, steps, before_step=spoil)
    (found,) = olu.analyze(monitor.log()).findings
    assert (
        found[:2] == ("gradient stopped", ["third"]) and f"from step {steps - 14} on" in found.text
    )


def test_a_layer_that_takes_turns_has_not_stopped():
    model, steps = network(), iter(range(100))

    def spoil():
        if next(steps) % 50 >= 25:
            model.first.zero_grad()

    assert report(model, OPTIMIZERS["olu"](model.parameters()), before_step=spoil).findings == []


@pytest.mark.parametrize("kind", KINDS)
def test_dead_units_are_counted(kind):
    model = network(wide=nn.Linear(16, 128), gate=nn.ReLU(), narrow=nn.Linear(128, 16))
    model.wide.bias.data = torch.tensor([3.0] * 2 + [-100.0] * 126)
    (found,) = report(model, OPTIMIZERS[kind](model.parameters())).findings
    assert found[:2] == ("dead units", ["wide"]) and found.text.startswith("126 of its 128 units")


@pytest.mark.parametrize("every", [50, 1000], ids=["probed", "not probed"])
@pytest.mark.parametrize(("factor", "side"), [(1e-3, "low"), (1e3, "high")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rate_that_is_far_off_for_the_whole_model(kind, factor, side, every):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    optimizer.param_groups[0]["lr"] *= factor
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, 100, monitor, every=every)
    assert olu.analyze(monitor.log()).findings[0][:2] == (f"rate too {side}", [])


def test_a_rate_that_is_still_warming_up_is_not_too_low():
    model = network()
    optimizer = OPTIMIZERS["olu"](model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: done / 1e5)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    assert report(model, optimizer).findings == []
