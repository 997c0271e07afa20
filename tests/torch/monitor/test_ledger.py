"""The ledger against true changes in loss."""

import copy

import numpy as np
import pytest
import torch
from monitor_support import FIXED, OPTIMIZERS, batch, fit, fixed_loss, loss_on, network
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import weights

import olu
from olu.torch import Monitor


def true_loss(model):
    return loss_on(copy.deepcopy(model).double(), FIXED).item()


@pytest.mark.parametrize("every", [5, 150])
@pytest.mark.parametrize("kind", ["olu", "torch", "sgd"])
def test_probes_add_up_to_the_true_change(kind, every):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor, start = Monitor(model, optimizer), true_loss(model)
    fit(model, optimizer, 150, monitor, every)
    change, total = true_loss(model) - start, sum(monitor.loss_change().values())
    assert change < -0.2 and total == pytest.approx(change, rel=0.03)
    assert monitor.log().remainder == pytest.approx(change - total, abs=1e-5)
    assert monitor.scalars()["ledger/remainder"] == pytest.approx(change - total, abs=1e-5)


def test_bfloat16_probes_add_up():
    model = network(dtype=torch.bfloat16)
    optimizer = OPTIMIZERS["olu"](model.parameters())
    monitor, start = Monitor(model, optimizer), true_loss(model)
    fit(model, optimizer, 100, monitor, 25)
    assert sum(monitor.loss_change().values()) == pytest.approx(true_loss(model) - start, rel=0.05)


def test_each_share_is_its_parameters_integral():
    model = network(dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=1.0)
    monitor, start = Monitor(model, optimizer), copy.deepcopy(model.state_dict())
    fit(model, optimizer, 30)
    monitor.probe(fixed_loss(model), tolerance=0, max_evaluations=65)
    moves = {name: param.detach() - start[name] for name, param in model.named_parameters()}
    oracle, shares = copy.deepcopy(model), 0
    for fraction in (np.arange(200) + 0.5) / 200:
        oracle.load_state_dict({name: start[name] + fraction * moves[name] for name in moves})
        slopes = torch.autograd.grad(loss_on(oracle, FIXED), list(oracle.parameters()))
        shares += (
            np.array([(g * d).sum() for g, d in zip(slopes, moves.values(), strict=True)]) / 200
        )
    assert list(monitor.loss_change()) == list(moves)
    np.testing.assert_allclose(list(monitor.loss_change().values()), shares, atol=2e-4)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.01}, {"maximize": True}])
def test_uniform_queries_are_exact_on_a_linear_loss(options):
    """The gradient is the same at any query point, so the ledger has no noise."""
    model, slopes = nn.ParameterList(weights()), [w.detach() + 1 for w in weights()]
    optimizer = olu.torch.AdamW(
        model.parameters(), 0.05, weight_decay=2.0, query="uniform", **options
    )
    monitor, start = Monitor(model, optimizer), [param.detach().clone() for param in model]
    for step in range(11):
        if step == 10:  # this step's gradient accounts for the tenth move
            optimizer.eval()
            true = [
                ((p - a) * g).sum().item() for p, a, g in zip(model, start, slopes, strict=True)
            ]
            optimizer.train()
        for param, slope in zip(model, slopes, strict=True):
            param.grad = slope.clone()
        optimizer.step()
    assert list(monitor.loss_change().values()) == pytest.approx(true, rel=1e-4)


def test_uniform_queries_have_no_bias_where_the_ends_have_the_wrong_sign():
    """On w^2 / 2, SGD at 1.5 overshoots at each step, yet the loss falls."""
    errors = []
    for seed in range(150):
        model = nn.ParameterList([torch.ones(1)])
        optimizer = olu.torch.OLU(model.parameters(), olu.SGD(), 1.5, query="uniform", seed=seed)
        monitor = Monitor(model, optimizer)
        for _ in range(2):
            model[0].grad = model[0].detach().clone()
            optimizer.step()
        errors.append(monitor.loss_change()["0"] - (0.5**2 - 1) / 2)
    at_the_end = -0.5 * -1.5 - (0.5**2 - 1) / 2
    assert abs(np.mean(errors)) < 3 * np.std(errors) / 150**0.5 < at_the_end / 5


@pytest.mark.parametrize("kind", ["olu", "torch"])
def test_without_probes_or_uniform_queries_there_is_no_ledger(kind):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor = Monitor(model, optimizer, probes=False)
    fit(model, optimizer, 2)
    for source in (monitor, monitor.log()):
        with pytest.raises(RuntimeError, match=r"monitor\.probe\(closure\).*query='uniform'"):
            source.loss_change()
    with pytest.raises(RuntimeError, match="probes=True"):
        monitor.probe(fixed_loss(model))
    assert not any(key.startswith(("loss", "ledger")) for key in monitor.scalars())


def test_one_step_without_uniform_queries_voids_their_ledger():
    model = network()
    optimizer = OPTIMIZERS["uniform"](model.parameters())
    monitor = Monitor(model, optimizer)
    fit(model, optimizer, 4, monitor, every=2)
    assert monitor.log().ledger_source == "uniform"
    optimizer.param_groups[0]["query"] = "end"
    fit(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="no ledger"):
        monitor.loss_change()


@pytest.mark.parametrize("kind", ["olu", "torch"])
def test_layers_that_are_frozen_for_a_while(kind):
    model = network()
    model.second.requires_grad_(False)
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor, start = Monitor(model, optimizer), true_loss(model)
    fit(model, optimizer, 10)
    model.second.requires_grad_(True)
    fit(model, optimizer, 30)
    model.head.requires_grad_(False)
    probe = monitor.probe(fixed_loss(model))
    assert probe.change == pytest.approx(true_loss(model) - start, rel=1e-4)
    assert abs(probe.remainder) < 0.03 * abs(probe.change) and not model.head.bias.requires_grad


def test_closures_of_other_kinds_give_the_same_ledger():
    def calls_backward(model, optimizer):
        optimizer.zero_grad()
        (loss := loss_on(model, FIXED)).backward()
        return loss.item()

    def recomputes(model, _):
        hidden = checkpoint(model[1:], model.first(FIXED[0]), use_reentrant=True)
        return (hidden - FIXED[1]).square().mean()

    ledgers = []
    for closure in (lambda model, _: loss_on(model, FIXED), calls_backward, recomputes):
        model = network()
        optimizer = OPTIMIZERS["olu"](model.parameters())
        monitor = Monitor(model, optimizer)
        fit(model, optimizer, 10)
        with torch.inference_mode():
            monitor.probe(lambda c=closure, m=model, o=optimizer: c(m, o))
        ledgers.append(monitor.loss_change())
    assert ledgers[1] == pytest.approx(ledgers[0]) and ledgers[2] == pytest.approx(ledgers[0])


def test_a_probe_under_autocast_sees_the_moving_weights():
    model = network()
    optimizer = OPTIMIZERS["olu"](model.parameters())
    monitor, start = Monitor(model, optimizer), true_loss(model)
    fit(model, optimizer, 40)
    with torch.autocast("cpu", torch.bfloat16):
        before = loss_on(model, FIXED)
        probe = monitor.probe(fixed_loss(model))
        assert loss_on(model, FIXED) == before
    assert probe.change == pytest.approx(true_loss(model) - start, rel=0.05)


def test_an_optimizer_that_takes_a_closure():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=5)
    monitor, start = Monitor(model, optimizer), true_loss(model)

    def closure():
        optimizer.zero_grad()
        (loss := loss_on(model, batch(0))).backward()
        return loss

    optimizer.step(closure)
    monitor.probe(fixed_loss(model))
    assert monitor.scalars()["ledger/total"] == pytest.approx(true_loss(model) - start, rel=0.05)
    assert monitor.scalars()["gradient_norm/head.bias"] > 0


def allocated(action):
    """The bytes of tensors that an action leaves behind, and the most that it has at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = np.cumsum(
        [0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))]
    )
    return np.array([sizes[-1], sizes.max()])


@pytest.mark.parametrize(("kind", "copies"), [("olu", 1), ("uniform", 0)])
def test_memory_is_one_copy_and_a_probe_takes_what_a_backward_pass_does(kind, copies):
    model, monitors = nn.Sequential(*(nn.Linear(128, 128) for _ in range(40))), []
    optimizer = OPTIMIZERS[kind](model.parameters())
    size = sum(param.nbytes for param in model.parameters())

    def loss():
        return model(torch.ones(128)).sum()

    def watch():
        monitors.append(Monitor(model, optimizer))
        for _ in range(2 * copies):
            monitors[0].probe(loss)

    held, peak = allocated(watch) / size
    assert held == pytest.approx(copies, abs=0.01)
    assert peak <= copies + allocated(lambda: loss().backward())[1] / size + 0.1


def test_large_tensors_are_taken_in_pieces():
    model = nn.ParameterList(weights([(3, 400_000)]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    monitor, start = Monitor(model, optimizer), model[0].double().square().mean().item()
    model[0].grad = model[0].detach().clone()
    optimizer.step()
    monitor.probe(lambda: model[0].square().mean())
    assert monitor.loss_change()["0"] == pytest.approx(-0.75 * start, rel=1e-5)


@pytest.mark.parametrize(
    ("closure", "message"),
    [
        (lambda model: loss_on(model, FIXED).item(), "as a tensor, not float"),
        (lambda model: loss_on(model, FIXED).backward(), "as a tensor, not NoneType"),
        (lambda model: loss_on(model, FIXED).detach(), "no gradient"),
        (lambda model: model(FIXED[0]), "one number"),
        (lambda model: loss_on(network(), FIXED), "does not depend"),
    ],
)
def test_bad_closures(closure, message):
    model = network()
    monitor = Monitor(model, OPTIMIZERS["olu"](model.parameters()))
    with pytest.raises((TypeError, ValueError), match=message):
        monitor.probe(lambda: closure(model))
    with pytest.raises(TypeError, match="not the loss itself"):
        monitor.probe(loss_on(model, FIXED))
    assert monitor.log().ledger_source == "none"


def test_a_first_probe_without_a_copy_of_the_weights_says_so():
    model = network()
    optimizer = OPTIMIZERS["uniform"](model.parameters())
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, 3)
    with pytest.warns(UserWarning, match="probes=True"):
        assert monitor.probe(fixed_loss(model)).change == 0
    fit(model, optimizer, 3)
    assert monitor.probe(fixed_loss(model)).change != 0
