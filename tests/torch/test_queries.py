"""Query points and averages, against a reference that keeps every sequence."""

import copy
import math

import pytest
import scipy.stats
import sklearn.datasets
import torch
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    params_of,
    randn,
    run,
    through_a_file,
    weights,
    wide,
)

import olu


def draws(query, count, seed=0):
    """The random multiples of the updates. They depend on nothing but the seed and the step."""
    param = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    param.grad = -torch.ones_like(param)
    optimizer, found = olu.torch.OLU([param], olu.SGD(), 1.0, query=query, seed=seed), []
    for step in range(count):
        before = step if query == "uniform" else param.item()
        optimizer.step()
        found.append(param.item() - before)
    return found


@pytest.mark.parametrize(("query", "law"), [("uniform", "uniform"), ("exponential", "expon")])
def test_the_draws_have_the_papers_law(query, law):
    found = draws(query, 5000)
    assert scipy.stats.kstest(found, law).pvalue > 0.01
    assert abs(scipy.stats.pearsonr(found[1:], found[:-1]).statistic) < 4 / math.sqrt(5000)
    assert abs(scipy.stats.pearsonr(found, draws(query, 5000, 1)).statistic) < 4 / math.sqrt(5000)


@pytest.mark.parametrize(
    ("query", "ema"), [("uniform", None), ("uniform", 0.8), ("exponential", 0.8), ("end", 0.8)]
)
@pytest.mark.parametrize("kind", [olu.Adam, olu.Lion])
def test_against_the_literal_sequences(query, ema, kind):
    """The gradient depends on where it is taken, and every setting changes at every step."""
    (param,), count = weights([(50,)], torch.float64), 12
    target, iterates, point = randn((50,), 9), [wide(param)], wide(param)
    optimizer = olu.torch.OLU([param], kind(), 0.1, query=query, ema=ema, seed=5)
    multiples = [1.0] * count if query == "end" else draws(query, count, seed=5)
    state = kind().initial()
    for t, multiple in enumerate(multiples):
        lr, decay, betas = 0.3 / (1 + t), t % 3 / 2, (0.9 - t / 50, 0.99 - t / 100)
        optimizer.param_groups[0].update(lr=lr, weight_decay=decay, betas=betas)
        param.grad = (param.detach() - target).sin()
        optimizer.step()

        state = kind(betas).observe(state, (point - target).sin())
        move = lr * kind(betas).play(state) - lr * decay * iterates[-1]
        point = iterates[-1] + multiple * move
        iterates.append(iterates[-1] + move if query == "uniform" else point)
        assert_follows([param], [point], iterates[:1], 1e-9)

        shares = [(ema or 0) ** age for age in range(t, -1, -1)]
        average = sum(s * w for s, w in zip(shares, iterates[1:], strict=True)) / sum(shares)
        training = param.detach().clone()
        assert_follows(params_of(optimizer.eval()), [average], iterates[:1], 1e-9)
        assert torch.equal(params_of(optimizer.train())[0], training)


@pytest.mark.parametrize("state", ["full", "compact", "8bit"])
def test_uniform_queries_leave_the_iterate_where_it_would_be(state):
    """With given gradients, only rounding may tell them apart: no part of an update is lost."""
    start = weights([(20, 32)])
    ends = run(olu.torch.AdamW(weights([(20, 32)]), lr=0.1), 30)
    uniform = run(olu.torch.AdamW(weights([(20, 32)]), lr=0.1, query="uniform", state=state), 30)
    tolerance = {"full": 1e-5, "compact": 0.005, "8bit": 0.04}[state]
    assert_follows(params_of(uniform.eval()), params_of(ends), start, tolerance)


def test_all_tensors_and_groups_share_one_draw():
    params = [torch.nn.Parameter(torch.zeros(3, dtype=d)) for d in (torch.float32, torch.float64)]
    for param in params:
        param.grad = -torch.ones_like(param)
    olu.torch.OLU([{"params": p} for p in params], olu.SGD(), 1.0, query="uniform").step()
    assert torch.cat(params).tolist() == pytest.approx(draws("uniform", 1) * 6)


def test_the_average_of_bfloat16_weights_is_kept_in_float32():
    (param,) = weights(dtype=torch.bfloat16)[:1]
    optimizer = run(olu.torch.AdamW([param], ema=0.999), 3)
    average = optimizer.state[param]["average"]
    assert average.dtype is torch.float32
    assert torch.equal(params_of(optimizer.eval())[0], average.bfloat16())


def test_a_step_in_eval_mode_is_an_error_even_with_a_closure():
    optimizer = run(olu.torch.AdamW(weights(), ema=0.9), 2).eval()
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        optimizer.step(lambda: pytest.fail("the closure ran"))


def test_the_modes_may_be_set_twice_and_before_any_step():
    optimizer, unbroken = (olu.torch.AdamW(weights(), ema=0.9, query="uniform") for _ in range(2))
    assert_identical(params_of(optimizer.eval()), weights())
    run(optimizer.train().train(), 3).eval().eval().train(False).train()
    assert_identical(params_of(optimizer), params_of(run(unbroken, 3)))
    assert_identical(optimizer.state_dict(), unbroken.state_dict())


def test_eval_swaps_only_the_groups_that_have_an_average_and_keeps_no_other_copy():
    first, second = weights()
    optimizer = run(olu.torch.AdamW([{"params": first, "ema": 0.9}, {"params": second}]), 3)
    before, keys = [first.detach().clone(), second.detach().clone()], set(optimizer.state[second])
    optimizer.eval()
    assert not torch.equal(first, before[0]) and torch.equal(second, before[1])
    assert set(optimizer.state[second]) == keys


def test_eval_reaches_a_parameter_that_has_no_gradient_just_now():
    optimizer, other = (run(olu.torch.AdamW(weights(), ema=0.9), 3) for _ in range(2))
    optimizer.zero_grad()
    optimizer.step()
    assert_identical(params_of(optimizer.eval()), params_of(other.eval()))


def test_a_stage_that_is_switched_on_again_starts_afresh():
    params = weights()
    optimizer = run(olu.torch.AdamW(params, lr=0.1, ema=0.9, query="uniform"), 3)
    optimizer.param_groups[0].update(ema=None, query="end")
    run(optimizer, 2)
    assert "average" not in optimizer.state[params[0]]
    optimizer.param_groups[0].update(ema=0.9, query="uniform", lr=0.0)
    before = [param.detach().clone() for param in params]
    give_gradients(params, 0)
    optimizer.step()
    assert_identical(params_of(optimizer.eval()), before)


WRITES = {
    "load_state_dict": lambda model, best: model.load_state_dict(best),
    "data": lambda model, best: [p.data.copy_(best[k]) for k, p in model.named_parameters()],
    "replaced": lambda model, best: [
        setattr(p, "data", best[k] + 0) for k, p in model.named_parameters()
    ],
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("options", [{"ema": 0.9}, {"query": "uniform"}], ids=str)
@pytest.mark.parametrize("reloaded", [False, True])
def test_training_goes_on_from_weights_that_were_written_in_eval_mode(write, options, reloaded):
    model = torch.nn.ParameterList(weights())
    optimizer = run(olu.torch.AdamW(model, 0.1, **options), 3).eval()
    best = copy.deepcopy(model.state_dict())
    run(optimizer.train(), range(3, 6)).eval()
    if reloaded:
        optimizer.load_state_dict(optimizer.state_dict())
    WRITES[write](model, best)
    for mode in (True, False, True):
        assert_identical(params_of(optimizer.train(mode)), list(best.values()))
    optimizer.param_groups[0]["lr"] = 0.0
    assert_identical(params_of(run(optimizer, 2).eval()), list(best.values()))


def test_only_the_tensor_that_was_written_stays_even_with_the_same_values():
    first, second = params = weights()
    optimizer = run(olu.torch.AdamW(params, 0.1, ema=0.9), 3)
    training = second.detach().clone()
    average = params_of(optimizer.eval())[0].detach().clone()
    first.detach().copy_(average)
    assert_identical(params_of(optimizer.train()), [average, training])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["model first", "optimizer first"])
def test_loading_both_checkpoints_in_eval_mode_is_no_write(order):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        return model, olu.torch.AdamW(model, 0.1, ema=0.8)

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.train().zero_grad()
            model(randn((8, 3), step, torch.float32)).sin().sum().backward()
            optimizer.step()
        optimizer.eval()
        return model, optimizer

    first, second = train(*make(), range(4)), train(*make(), [9])
    for at in order:
        second[at].load_state_dict(through_a_file(first[at].state_dict()))
    for run_ in (second, copy.deepcopy(first)):
        assert_identical(
            *(m.state_dict() for m, _ in (train(*run_, [4, 5]), train(*make(), range(6))))
        )


def test_a_modules_buffers_are_averaged_with_its_weights():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).double()
    model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    optimizer, seen = olu.torch.AdamW(model, 0.1, ema=0.5, max_grad_norm=9.0), []
    for step in range(5):
        model(randn((8, 3), step)).sin().sum().backward()
        if step == 2:
            model[0].bias.grad[0] = math.nan  # skipped, so it has no share
        else:
            seen.append(copy.deepcopy(model.state_dict()))
        optimizer.step()
        optimizer.zero_grad()
    training = copy.deepcopy(model.state_dict())
    optimizer.eval()
    for name in ("1.running_mean", "1.running_var"):
        expected = sum(2**at * values[name] for at, values in enumerate(seen)) / 15
        torch.testing.assert_close(model.state_dict()[name], expected)
    assert model.mask.tolist() == [0, -math.inf] and model[1].num_batches_tracked == 5
    optimizer.train()
    assert_identical(model.state_dict(), training)


def test_with_its_buffers_the_average_no_longer_loses_under_batch_norm():
    images, labels = map(torch.tensor, sklearn.datasets.load_digits(return_X_y=True))
    images, losses = images.float() / 16, {}
    for given in ("module", "parameters"):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 10))
        optimizer = olu.torch.AdamW(
            model if given == "module" else model.parameters(), 0.1, ema=0.99
        )
        for rows in torch.randint(1300, (300, 16)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        for name, mode in (("last", True), (given, False)):
            optimizer.train(mode)
            scores = model.eval()(images[1300:])
            losses[name] = torch.nn.functional.cross_entropy(scores, labels[1300:]).item()
    assert losses["module"] < min(losses["last"], losses["parameters"])
