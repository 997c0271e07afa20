"""The same calls give the same weights as torch.optim does in float64."""

import copy
import inspect
import re
import warnings

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing._internal import common_optimizers
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    params_of,
    randn,
    run,
    weights,
    widened,
)

import olu

both = pytest.mark.parametrize("name", ["Adam", "AdamW"])


def twins(name="AdamW", dtype=torch.float32, **options):
    params = weights(dtype=dtype)
    for param in params:
        param.data *= 0.01  # or rounding them would be the larger error
    ours = getattr(olu.torch, name)(params, **copy.deepcopy(options))
    options = {k: v for k, v in options.items() if k not in ("capturable", "fused", "foreach")}
    return ours, getattr(torch.optim, name)(widened(params), foreach=False, **options)


def check(ours, theirs, steps=20, between=lambda optimizer, step: None, tolerance=1e-4):
    start = widened(params_of(ours))
    for optimizer in (ours, theirs):
        for step in range(steps):
            give_gradients(params_of(optimizer), step)
            between(optimizer, step)
            optimizer.step()
    assert_follows(params_of(ours), params_of(theirs), start, tolerance)


@both
def test_the_signature_and_defaults_are_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (olu.torch, torch.optim)
    )
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    ours, theirs = twins(name, foreach=False)
    assert theirs.defaults.items() <= ours.defaults.items()


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "config", common_optimizers.optim_inputs_func_adam("cuda"), ids=lambda config: config.desc
)
def test_pytorchs_own_configurations(name, dtype, config):
    exact = dtype is torch.float64 and "Tensor" not in config.desc  # those are float32 in torch
    check(*twins(name, dtype, **config.kwargs), tolerance=1e-11 if exact else 1e-4)


@both
@pytest.mark.parametrize(
    "case",
    common_optimizers.optim_error_inputs_func_adam("cpu", torch.float32),
    ids=lambda case: case.optimizer_error_input.desc,
)
def test_pytorchs_own_error_inputs(name, case):
    given = case.optimizer_error_input
    if re.search("foreach|both floats", case.error_regex):  # limits of torch's kernels, not of ours
        (param,) = weights([(1,)])
        before = param.item()
        run(getattr(olu.torch, name)([param], **given.kwargs | {"weight_decay": 0}), 1)
        assert abs(param.item() - before) == pytest.approx(float(given.kwargs["lr"]), rel=1e-3)
        return
    with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
        warnings.simplefilter("error")
        params = weights() if given.params is None else copy.deepcopy(given.params)
        getattr(olu.torch, name)(params, **given.kwargs)


@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_torchs_choice_of_kernel_changes_nothing(flag):
    ours, plain = (run(twins(**options)[0], 3) for options in ({flag: True}, {}))
    assert_identical(params_of(ours), params_of(plain))


def test_the_learner_has_the_arguments():
    optimizer = olu.torch.AdamW(weights(), betas=[0.8, torch.tensor(0.5)], eps=0.1, amsgrad=True)
    assert optimizer.learner == olu.Adam((0.8, 0.5), 0.1, True)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "betas", [(0.9, 0.0), (0.9, 0.5), (0.0, 0.0), (0.0, 0.999), (0.99, 0.9999)]
)
def test_odd_betas_through_a_long_silence(betas, amsgrad):
    def silence(optimizer, step):
        if 5 <= step < 405:
            optimizer.zero_grad(set_to_none=False)

    check(*twins(betas=betas, amsgrad=amsgrad), steps=410, between=silence)


def test_eps_zero():
    def never_zero(optimizer, step):  # torch would give 0 / 0
        for param in params_of(optimizer):
            param.grad += 1 / 64

    check(*twins(eps=0.0), between=never_zero)


def test_eps_zero_leaves_a_weight_without_gradients_alone():
    (param,) = weights([(3,)])
    before, param.grad = param.detach().clone(), torch.zeros(3)
    olu.torch.Adam([param], eps=0.0).step()
    assert torch.equal(param, before)


def test_every_hyperparameter_may_change_at_every_step():
    def change(optimizer, step):
        optimizer.param_groups[0].update(
            lr=0.01 * (step % 3),
            eps=[1e-8, 1.0, 0.0, 1e-2][step % 4],
            betas=(0.5 + step / 50, 0.99 - step / 100),
            weight_decay=step % 2,
            maximize=step % 5 == 0,
        )

    check(*twins(), between=change)


def test_tensors_that_change_in_place():
    def change(optimizer, step):
        group = optimizer.param_groups[0]
        for tensor in (group["lr"], *group["betas"]):
            tensor.mul_(0.95)

    lr, *betas = (torch.tensor(x, dtype=torch.float64) for x in (0.1, 0.9, 0.99))
    check(*twins(lr=lr, betas=betas), between=change)


def test_amsgrad_may_be_switched_off():
    def change(optimizer, step):
        optimizer.param_groups[0]["amsgrad"] = step < 10

    check(*twins(betas=(0.9, 0.5), amsgrad=True), between=change)


def test_a_long_run_does_not_drift():
    ours, theirs = twins(lr=1e-4)
    start, gradients = widened(params_of(ours)), randn((10_000, 5, 7), 0).float() + 0.1
    for optimizer in (ours, theirs):
        param = params_of(optimizer)[0]
        for gradient in gradients.to(param.dtype):
            param.grad = gradient
            optimizer.step()
    assert_follows(params_of(ours)[:1], params_of(theirs)[:1], start[:1])


SCHEDULERS = {
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=4),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "LambdaLR from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: step),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.8)], [5]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers(schedule, tensor_lr):
    pair = twins(lr=torch.tensor(0.01, dtype=torch.float64) if tensor_lr else 0.01)
    schedulers = {optimizer: SCHEDULERS[schedule](optimizer) for optimizer in pair}
    check(*pair, between=lambda optimizer, step: step and schedulers[optimizer].step())


@pytest.mark.parametrize("max_norm", [0.1, 6.0, 1e3, float("inf")])
def test_clipping_is_clip_grad_norm_over_all_groups(max_norm):
    params = [*weights(), *weights(dtype=torch.float64), *weights([(4,)], torch.complex64)]
    groups = [[{"params": p[:3]}, {"params": p[3:], "lr": 0.2}] for p in (params, widened(params))]
    ours = olu.torch.AdamW(groups[0], lr=0.1, eps=0.1, max_grad_norm=max_norm)
    theirs, norms = torch.optim.AdamW(groups[1], lr=0.1, eps=0.1, foreach=False), []

    def clip(optimizer, step):
        if optimizer is theirs:
            norms.append(torch.nn.utils.clip_grad_norm_(params_of(theirs), max_norm))

    assert ours.grad_norm is None
    check(ours, theirs, between=clip)
    assert float(ours.grad_norm) == pytest.approx(float(norms[-1]), rel=1e-12)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_norm_neither_overflows_nor_underflows(scale):
    (param,) = weights([(2,)])
    param.grad = torch.tensor([3.0, 4.0]) * scale
    optimizer = olu.torch.AdamW([param], max_grad_norm=1.0)
    optimizer.step()
    assert float(optimizer.grad_norm) / scale == pytest.approx(5)
    assert optimizer.skipped_steps == 0


def test_a_real_model_with_named_groups():
    def train(make, dtype):
        torch.manual_seed(0)
        layers = (
            torch.nn.Conv2d(2, 4, 3),
            torch.nn.Tanh(),
            torch.nn.Flatten(),
            torch.nn.Linear(16, 3),
        )
        model = torch.nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
        named, start = list(model.named_parameters()), widened(model.parameters())
        groups = [{"params": named[::2]}, {"params": named[1::2], "weight_decay": 0, "tag": "bias"}]
        optimizer = make(groups, lr=0.01, weight_decay=0.1)
        for step in range(30):
            optimizer.zero_grad()
            model(randn((8, 2, 4, 4), step, dtype)).sub(1).square().mean().backward()
            optimizer.step()
        assert optimizer.param_groups[1]["param_names"] == ["0.bias", "3.bias"]
        assert optimizer.state_dict()["param_groups"][1]["tag"] == "bias"
        return list(model.parameters()), start

    theirs, start = train(torch.optim.AdamW, torch.float64)
    assert_follows(train(olu.torch.AdamW, torch.float32)[0], theirs, start)


@pytest.mark.parametrize(
    ("learner", "make"),
    [
        (olu.SGD(), lambda p: torch.optim.SGD(p, 0.1)),
        (olu.OGD(beta=0.5), lambda p: torch.optim.SGD(p, 0.05, momentum=0.5)),
        (olu.AdaGrad(eps=1e-3), lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3)),
        (olu.RMSProp(), lambda p: torch.optim.RMSprop(p, 0.1)),
        (olu.AdaDelta(), lambda p: torch.optim.Adadelta(p, 0.1)),
    ],
    ids=["SGD", "OGD", "AdaGrad", "RMSProp", "AdaDelta"],
)
def test_the_other_learners_that_torch_has(learner, make):
    params = params_of(twins()[0])
    check(olu.torch.OLU(params, learner, 0.1), make(widened(params)))
