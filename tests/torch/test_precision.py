"""16-bit weights, and GradScaler."""

import math

import pytest
import torch
from torch_support import (
    assert_follows,
    assert_identical,
    params_of,
    randn,
    run,
    snapshot,
    weights,
    widened,
)

import olu

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def moved(start, by, steps=1, **options):
    """The weights after adding `by` to them in each step."""
    param = torch.nn.Parameter(start.clone())
    param.grad = torch.full_like(param, -1)
    optimizer = olu.torch.OLU([param], olu.SGD(), abs(by), maximize=by < 0, **options)
    for _ in range(steps):
        optimizer.step()
    return param.detach()


def every_value(dtype):
    """But those under 1e-38, which kernels may flush to zero."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values.where(~(values.float().abs() < torch.finfo(torch.float32).tiny), 0)


@halves
@pytest.mark.parametrize("start", [1.0, -1.0, 0.75, 2.0**-16])
@pytest.mark.parametrize("share", [0.01, 0.3, -0.3])
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype, start, share):
    first = torch.tensor(start, dtype=dtype)
    neighbour = first.nextafter(torch.tensor(share * math.inf, dtype=dtype))
    spacing = abs(float(neighbour) - start)
    result = moved(first.expand(50_000), share * spacing)
    assert ((result == first) | (result == neighbour)).all()
    assert (result == neighbour).double().mean() == pytest.approx(abs(share), abs=1e-3)


@halves
def test_each_weight_is_rounded_independently_from_step_to_step(dtype):
    spacing = torch.finfo(dtype).eps
    climbed = (moved(torch.ones(4096, dtype=dtype), spacing / 4, 256).double() - 1) / spacing
    assert climbed.mean() == pytest.approx(64, abs=0.1)
    assert climbed.std() == pytest.approx(math.sqrt(256 * 3 / 16), rel=0.25)


@halves
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_a_zero_update_changes_no_value(dtype, rounding):
    values = every_value(dtype)
    assert_identical(moved(values, 0.0, 5, rounding=rounding), values)


@halves
def test_nearest_is_torchs_rounding(dtype):
    values = every_value(dtype)
    for by in (2.0**-11, 2.0**-8, 0.3, 3e38):  # the first two make ties
        assert_identical(moved(values, by, rounding="nearest"), (values.float() + by).to(dtype))


@halves
def test_nan_and_inf_survive_rounding(dtype, device):
    param = torch.nn.Parameter(torch.ones(96, dtype=dtype, device=device))
    param.grad = torch.tensor([math.nan, math.inf, -math.inf] * 32).to(param)
    olu.torch.OLU([param], olu.SGD(), 1.0).step()
    assert_identical(param.detach(), -param.grad)


def test_a_bfloat16_weight_of_one_moves_and_its_second_moment_decays():
    def train(make, dtype=torch.bfloat16):
        param = torch.nn.Parameter(torch.ones(2000, dtype=dtype))
        optimizer = make([param], lr=1e-3, weight_decay=0)
        for step in range(300):
            param.grad = torch.full_like(param, step < 100)
            optimizer.step()
        return param.detach(), optimizer

    assert train(torch.optim.AdamW)[0].eq(1).all()
    param, optimizer = train(olu.torch.AdamW)
    exact, oracle = train(torch.optim.AdamW, torch.float64)
    assert 1 - param.double().mean().item() == pytest.approx(1 - exact.mean().item(), rel=2e-3)
    ours, theirs = optimizer.torch_state_dict()["state"][0], oracle.state_dict()["state"][0]
    assert ours["exp_avg_sq"].dtype is torch.float32
    torch.testing.assert_close(ours["exp_avg_sq"].double(), theirs["exp_avg_sq"], rtol=1e-5, atol=0)


def test_the_seed_sets_the_rounding_and_no_random_stream_is_touched():
    start, stream = torch.ones(1000, dtype=torch.bfloat16), torch.get_rng_state()
    first, again, other = (moved(start, 1e-3, 5, seed=seed) for seed in (1, 1, 2**40))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), stream)


def scaled_run(make, dtype, unscale=False, clip=None):
    """Six steps, of which the third overflows. Without `make`'s help, `clip` is done by hand."""
    params = weights([(5, 7), (7,)], torch.float16)
    params = [torch.nn.Parameter(param.data.to(dtype)) for param in params]
    optimizer, scaler = make(params), torch.amp.GradScaler("cpu", 256.0, growth_interval=2)
    for step in range(6):
        optimizer.zero_grad()
        inputs = randn((5, 1), step, torch.float16).to(dtype) * (math.inf if step == 2 else 1)
        scaler.scale((params[0] * inputs).sum() + (params[1] * inputs[0]).sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        before = snapshot(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step == 2:
            after = snapshot(optimizer)
            assert_identical([after[0], after[1]["state"]], [before[0], before[1]["state"]])
    return optimizer, scaler


@pytest.mark.parametrize(
    ("dtype", "clip", "unscale", "skipped"),
    [
        (torch.float32, None, False, 0),  # GradScaler does it all, and never calls step()
        (torch.float32, 1.0, False, 1),
        (torch.float32, 1.0, True, 1),
        (torch.float16, None, False, 1),
        (torch.float16, 1.0, False, 1),
    ],
)
def test_grad_scaler(dtype, clip, unscale, skipped):
    options = {"lr": 0.5, "eps": 0.1}  # a large eps, so that the gradients' scale matters
    ours, scaler = scaled_run(
        lambda p: olu.torch.AdamW(p, max_grad_norm=clip, **options), dtype, unscale
    )
    theirs, oracle = scaled_run(
        lambda p: torch.optim.AdamW(p, **options), torch.float64, True, clip
    )
    start = widened(weights([(5, 7), (7,)], torch.float16))
    tolerance = 1e-4 if dtype is torch.float32 else 8 * torch.finfo(dtype).eps
    assert_follows(params_of(ours), params_of(theirs), start, tolerance)
    assert scaler.get_scale() == oracle.get_scale()
    assert ours.skipped_steps == skipped
    assert ours.state[params_of(ours)[0]]["step"] == 5


def test_the_loss_scale_is_not_in_the_norm_and_does_not_outlast_its_step():
    (param,) = weights([(4,)])
    optimizer = olu.torch.OLU([param], olu.SGD(), 1.0, max_grad_norm=100.0)
    scaler, before = torch.amp.GradScaler("cpu"), param.detach().clone()
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert optimizer.grad_norm == 2
    param.grad = torch.ones(4)
    optimizer.step()
    assert optimizer.grad_norm == 2
    torch.testing.assert_close(param.detach(), before - 2)


def test_found_inf_may_exceed_one():
    optimizer = run(olu.torch.AdamW(weights(dtype=torch.float16)), 1)
    before = snapshot(optimizer)[0]
    optimizer.grad_scale, optimizer.found_inf = None, torch.tensor(2.0)
    assert_identical(params_of(run(optimizer, 1)), before)
    assert optimizer.skipped_steps == 1


@halves
@pytest.mark.parametrize("sign", [1, -1])
def test_random_rounding_keeps_the_largest_weight_finite(dtype, sign):
    largest = torch.full((5000,), sign * torch.finfo(dtype).max, dtype=dtype)
    by = sign * 0.4 * torch.finfo(dtype).eps * torch.finfo(dtype).max / 2
    assert torch.equal(moved(largest, by, 3), largest)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {}], ids=str)
def test_a_scaler_may_step_without_gradients(options):
    params = weights(dtype=torch.float16)
    optimizer, scaler = olu.torch.AdamW(params, **options), torch.amp.GradScaler("cpu")
    for _ in range(2):
        scaler.scale(torch.ones(()))
        before = snapshot(optimizer)[0]
        scaler.step(optimizer)
        assert_identical(params, before)
        run(optimizer, 1).zero_grad()
        scaler = torch.amp.GradScaler("cpu")
    assert optimizer.skipped_steps == 0


def test_a_long_run_of_skipped_steps_raises_and_names_a_parameter():
    model = torch.nn.Linear(2, 2)
    optimizer = run(olu.torch.AdamW(model, max_grad_norm=1.0), 1)
    for _ in range(2):
        run(optimizer, 1)
        model.bias.grad[0] = math.nan
        for _ in range(99):
            optimizer.step()
    with pytest.raises(RuntimeError, match=r"last 100 steps were all skipped.* parameter 'bias'"):
        optimizer.step()
    assert run(optimizer, 1).skipped_steps == 199


def test_a_scaler_explains_skips_until_its_scale_is_zero():
    (param,) = weights([(3,)])
    optimizer, scaler = olu.torch.AdamW([param], max_grad_norm=1.0), torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="all skipped"):
        for _ in range(300):
            scaler.scale(param.sum() * math.nan).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 0 and optimizer.skipped_steps > 250
