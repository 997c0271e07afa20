"""The `torch.optim.Optimizer` contract, refusals, and what a step costs besides time."""

import collections
import dataclasses
import gc
import inspect
import math
import sys
import tracemalloc
import types
import weakref
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_support import (
    assert_identical,
    give_gradients,
    gradient,
    params_of,
    randn,
    run,
    snapshot,
    through_a_file,
    weights,
)

import olu
from olu.kernels.cpu import launch as cpu


def test_a_closure_runs_first_with_gradients_on():
    (param,) = weights([(3,)])
    optimizer, before = olu.torch.OLU([param], olu.SGD(), 0.5), param.detach().clone()

    def closure():
        param.sum().backward()
        return "the loss"

    with torch.no_grad():
        assert optimizer.step(closure=closure) == "the loss"
    assert torch.equal(param, before - 0.5)
    assert optimizer.step() is None


class Subclass(olu.torch.AdamW):
    pass


class WithOwnStep(olu.torch.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [olu.torch.AdamW, Subclass, WithOwnStep])
def test_step_hooks_run_once_around_the_update(kind):
    (param,), seen = weights([()]), []
    optimizer = run(kind([param]), 1)

    def note(name):
        return lambda optimizer, *_: seen.append((name, int(optimizer.state[param]["step"])))

    with optimizer.register_step_pre_hook(note("pre")):
        run(optimizer, 1)
    with optimizer.register_step_post_hook(note("post")):
        run(optimizer, 1)
    with register_optimizer_step_post_hook(note("global")):
        run(optimizer, 1)
    run(optimizer, 1)
    assert seen == [("pre", 1), ("post", 3), ("global", 4)]


def test_a_hook_may_replace_the_arguments():
    optimizer = olu.torch.AdamW(weights())
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7}))
    assert optimizer.step() == 7


def test_checkpoint_hooks():
    optimizer, seen = run(olu.torch.AdamW(weights()), 1), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved.pop("wrapped"))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert seen == ["saving", "loaded"] and list(saved) == ["wrapped"]


def test_the_profiler_sees_the_step():
    optimizer = run(olu.torch.AdamW(weights()), 1)
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 1


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["inference_mode", "no_grad", "autocast", "default device"],
)
@pytest.mark.parametrize("state", ["full", "8bit"])
def test_torchs_modes_change_nothing(mode, state):
    def make():
        params = weights() + weights(dtype=torch.float64)
        return olu.torch.AdamW(params, max_grad_norm=1.0, ema=0.5, state=state)

    optimizer = make()
    for step in range(4):
        give_gradients(params_of(optimizer), step)
        with torch.enable_grad() if step % 2 else mode():
            optimizer.step()
            optimizer.load_state_dict(optimizer.eval().state_dict())
            optimizer.train()
    assert_identical(snapshot(optimizer), snapshot(run(make(), 4)))


def test_a_gradient_with_a_graph_leaves_none_in_the_state():
    (param,) = weights([(3, 4)])
    (grad,) = torch.autograd.grad(param.pow(3).sum(), param, create_graph=True)
    param.grad = grad.t().contiguous().t()
    optimizer = olu.torch.AdamW([param])
    optimizer.step()
    assert param.is_leaf and not any(v.requires_grad for v in optimizer.state[param].values())


def test_one_optimizer_a_parameter_inside_backward():
    def train(inside):
        params = weights([(4,), (4,)])
        optimizers = {param: olu.torch.AdamW([param]) for param in params}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in params * inside:
            param.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            (params[0] + params[1]).square().sum().backward()
            for param in params * (not inside):
                step(param)
        return params

    assert_identical(train(inside=True), train(inside=False))


def test_a_training_loop_under_torch_compile():
    def train(wrap):
        params = weights([(5, 7), (7,)])
        optimizer = olu.torch.AdamW(params, max_grad_norm=1.0, ema=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def iteration(inputs):
            optimizer.zero_grad()
            (inputs @ params[0] + params[1]).tanh().sum().backward()
            optimizer.step()

        for step in range(8):
            with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
                iteration(randn((2, 5), step, torch.float32))
            scheduler.step()
        wrap(optimizer.step)()
        return snapshot(optimizer)

    assert_identical(train(torch.compile(backend="aot_eager")), train(lambda function: function))


BAD_OPTIONS = [
    ("lr", math.nan, ValueError),
    ("lr", math.inf, ValueError),
    ("lr", torch.ones(2), ValueError),
    ("lr", "1e-3", TypeError),  # as YAML reads it
    ("lr", None, TypeError),
    ("eps", -1.0, ValueError),
    ("eps", "1e-8", TypeError),
    ("betas", (0.9, 1.0), ValueError),
    ("betas", (0.9, 0.99, 0.999), ValueError),
    ("betas", (torch.ones(2), 0.9), ValueError),
    ("betas", 0.9, TypeError),
    ("weight_decay", -0.1, ValueError),
    ("weight_decay", None, TypeError),
    ("max_grad_norm", 0.0, ValueError),
    ("max_grad_norm", math.nan, ValueError),
    ("ema", 1.0, ValueError),
    ("ema", True, TypeError),
    ("seed", 0.5, TypeError),
    ("query", "middle", ValueError),
    ("state", "4bit", ValueError),
    ("rounding", None, ValueError),
]


@pytest.mark.parametrize(("name", "value", "error"), BAD_OPTIONS, ids=str)
def test_a_bad_option_is_refused_by_name_wherever_it_is_given(name, value, error):
    named = {"lr": "lr|learning rate", "betas": "beta"}.get(name, name)
    first, last, extra = weights([(3,)] * 3)
    with pytest.raises(error, match=named):
        olu.torch.AdamW([first], **{name: value})

    optimizer = run(olu.torch.AdamW([{"params": [first]}, {"params": [last]}]), 1)
    before = snapshot(optimizer)
    with pytest.raises(error, match=named):
        optimizer.add_param_group({"params": [extra], name: value})

    # The first group's change is read before the refusal, and must not be lost.
    groups, good = optimizer.param_groups, optimizer.param_groups[1][name]
    groups[0]["lr"], groups[1][name] = 0.0, value
    with pytest.raises(error, match=named):
        optimizer.step()
    groups[0]["lr"], groups[1][name] = 1e-3, good
    assert_identical(snapshot(optimizer), before)
    groups[0]["lr"] = 0.0
    optimizer.step()
    assert torch.equal(first, before[0][0]) and not torch.equal(last, before[0][1])


def test_a_negative_lr_is_refused_unless_a_schedule_sets_it():
    for make in (olu.torch.AdamW, olu.torch.BetaFTRL):
        with pytest.raises(ValueError, match=r"lr|learning rate"):
            make(weights(), lr=-1.0)
    ours, theirs = (
        make(weights(dtype=torch.float64)) for make in (olu.torch.AdamW, torch.optim.AdamW)
    )
    for optimizer in ours, theirs:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
        for step in range(10):
            run(optimizer, [step])
            schedule.step()
        assert optimizer.param_groups[0]["lr"] < 0
        optimizer.load_state_dict(
            optimizer.eval().state_dict() if optimizer is ours else theirs.state_dict()
        )
    torch.testing.assert_close(params_of(run(ours.train(), 1)), params_of(run(theirs, 1)))


def test_a_setting_that_could_have_no_effect_is_refused():
    class Plain(olu.SGD):
        rate = 0.5

    class NoDataclass(olu.Learner):
        beta: float = 0.5

    with pytest.raises(TypeError, match="@dataclass"):
        olu.torch.OLU(weights(), NoDataclass(), 0.1)
    with pytest.raises(ValueError, match="cannot set Plain's 'rate'"):
        olu.torch.OLU([{"params": weights(), "rate": 0.0}], Plain(), 0.1)


def test_each_group_may_have_a_learner_of_any_class_with_one_launch_for_each_kind():
    @dataclasses.dataclass(frozen=True)
    class Wrapping(olu.Signum):
        inner: olu.Learner = dataclasses.field(default_factory=olu.Signum)

        def observe(self, state, loss):
            return self.inner.observe(state, loss)

    learners = [olu.Lion(), olu.Adam((0.5, 0.9)), olu.Lion((0.5, 0.6)), olu.Adam()]
    learners += [Wrapping(), Wrapping(inner=olu.Signum(0.1))]

    def make():
        groups = [{"params": weights([(9,)]), "learner": learner} for learner in learners]
        return olu.torch.OLU(groups, olu.Adam(), 0.1)

    first, second = run(make(), 3), make()
    (plan,) = first._engine.plans.values()
    assert len(plan.batches) == 3
    for param, saved in zip(params_of(second), params_of(first), strict=True):
        param.data.copy_(saved)
    second.load_state_dict(through_a_file(first.state_dict()))
    run(second, range(3, 6))
    for at, (learner, param) in enumerate(zip(learners, params_of(second), strict=True)):
        (alone,) = weights([(9,)])
        optimizer = olu.torch.OLU([alone], learner, 0.1)
        for step in range(6):
            alone.grad = gradient(alone, step, at)
            optimizer.step()
        assert torch.equal(param, alone)
    with pytest.raises(ValueError, match="is of Lion, but this learner is Adam"):
        olu.torch.AdamW([{"params": p} for p in params_of(make())]).load_state_dict(
            first.state_dict()
        )


CONSTRUCTORS = {
    "AdamW": lambda p: olu.torch.AdamW(p, 0.1, (0.5, 0.6), ema=0.9, amsgrad=True),
    "Adam": lambda p: olu.torch.Adam(p, 0.1, weight_decay=0.1, state="compact"),
    "BetaFTRL": lambda p: olu.torch.BetaFTRL(p, 0.1, 0.5, clip=1.0, query="uniform"),
    "OLU": lambda p: olu.torch.OLU(p, olu.Lion(), 0.1, betas=(0.1, 0.2), max_grad_norm=0.1),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_the_defaults_rebuild_every_class_and_its_signature_shows_them(name):
    first = run(CONSTRUCTORS[name](weights()), 3)
    first.load_state_dict(first.state_dict())
    second = run(type(first)(weights(), **first.defaults), 3)
    assert_identical(params_of(second.eval()), params_of(first.eval()))
    shown = inspect.signature(type(first)).parameters
    assert first.defaults.keys() - shown.keys() == ({"betas"} if name == "OLU" else set())
    assert shown["state"].default == "full"
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_norm'"):
        type(first)(weights(), **first.defaults, max_norm=1.0)


@pytest.mark.parametrize("sequence", [list, collections.UserList, collections.deque])
def test_betas_may_be_any_sequence(sequence):
    expected = params_of(run(olu.torch.AdamW(weights(), betas=(0.5, 0.6)), 3))
    in_group = [{"params": weights(), "betas": sequence([0.5, 0.6])}]
    for ours in olu.torch.AdamW(weights(), betas=sequence([0.5, 0.6])), olu.torch.AdamW(in_group):
        assert_identical(snapshot(run(ours, 3))[0], expected)


def test_a_checkpoint_before_lazy_modules_have_their_shapes():
    model = torch.nn.LazyLinear(3)
    optimizer = olu.torch.AdamW(model.parameters(), state="8bit")
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 1


def test_differentiable_is_refused():
    with pytest.raises(ValueError, match="differentiable=True is not supported"):
        olu.torch.AdamW(weights(), differentiable=True)


def test_numpy_numbers_and_integers_count_as_floats():
    options = {"lr": np.float32(0.5), "betas": np.array([0.5, 0]), "eps": 1, "seed": np.int64(1)}
    plain = {"lr": 0.5, "betas": (0.5, 0.0), "eps": 1.0, "seed": 1}
    assert_identical(
        *(params_of(run(olu.torch.AdamW(weights(), **o), 3)) for o in (options, plain))
    )


@dataclass(frozen=True)
class TakesLr(olu.SGD):
    lr: float = 0.1


@dataclass(frozen=True)
class Branches(olu.SGD):
    def play(self, state):
        return -1.0 if state.last > 0 else 1.0


@pytest.mark.parametrize(
    ("learner", "error", "message"),
    [
        (olu.Adam, TypeError, "an instance of olu.Learner"),
        (TakesLr(), ValueError, "has a field 'lr'"),
        (Branches(), TypeError, "ops.where"),
    ],
)
def test_a_faulty_learner_is_refused_at_once(learner, error, message):
    with pytest.raises(error, match=message):
        olu.torch.OLU(weights(), learner, 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, dtype=torch.int32), "is torch.int32"),
        (lambda: torch.ones(3).to(torch.float8_e4m3fn), "is torch.float8"),
        (lambda: torch.ones(3).to_sparse(), "only dense weights"),
    ],
)
def test_a_weight_that_cannot_train_is_refused_once_it_has_a_gradient(make, message):
    good, bad = weights([(3,)])[0], make()
    optimizer = olu.torch.AdamW([good, bad])
    give_gradients([good], 0)
    optimizer.step()
    before, bad.grad = good.detach().clone(), make()
    with pytest.raises(TypeError, match=f"parameter 1 of group 0.*{message}"):
        optimizer.step()
    assert torch.equal(good, before)


def test_a_parameter_listed_twice_is_not_stepped_twice():
    (param,) = weights([(3,)])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = olu.torch.AdamW([param, param])
    with pytest.raises(ValueError, match="listed twice"):
        run(optimizer, 1)


def test_no_new_shape_or_float_compiles_anything():
    options = {"query": "uniform", "ema": 0.9, "max_grad_norm": 1.0}
    run(olu.torch.AdamW(weights(), **options), 1)
    compiled = cpu.compile_kernel.cache_info().misses
    options |= {"lr": 1, "betas": (0, 0.5), "eps": 0, "weight_decay": 0, "ema": 0, "seed": 9}
    optimizer = run(olu.torch.AdamW(weights([(), (70_001,), (2, 3, 4)]), **options), 1)
    optimizer.param_groups[0].update(lr=torch.tensor(0.1), maximize=True, max_grad_norm=None)
    run(optimizer, 1)
    assert cpu.compile_kernel.cache_info().misses == compiled


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_stepping_groups_in_turn_under_any_mode_makes_one_plan_for_each(mode):
    """DeepSpeed gives the optimizer one group at a time."""
    optimizer = olu.torch.AdamW([{"params": param} for param in weights()])
    groups, seen = optimizer.param_groups, set()
    for step in range(4):
        give_gradients(params_of(optimizer), step)
        for optimizer.param_groups in ([group] for group in groups):
            with mode():
                optimizer.step()
            seen |= set(optimizer._engine.plans.values())
        optimizer.param_groups = groups
    assert len(seen) == 2
    assert_identical(params_of(optimizer), params_of(run(olu.torch.AdamW(weights()), 4)))


@pytest.mark.parametrize("module", ["deepspeed.runtime.zero.stage_1_and_2", "fairscale.optim.oss"])
def test_clipping_is_refused_under_wrappers_that_partition(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, wrapper := types.ModuleType(module))
    exec("def step(optimizer): optimizer.step()", vars(wrapper))
    optimizer = olu.torch.AdamW(params := weights(), max_grad_norm=1.0)
    give_gradients(params, 0)
    with pytest.raises(ValueError, match=r"cannot see all gradients under (DeepSpeed|FairScale)"):
        wrapper.step(optimizer)
    assert_identical(params, weights())


def test_an_ordinary_loop_makes_one_plan():
    params = weights()
    optimizer = run(olu.torch.AdamW(params, max_grad_norm=1.0), 1)
    plans = dict(optimizer._engine.plans)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    for step in range(4):
        optimizer.zero_grad()
        params[step % 2].sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.state_dict()
    assert optimizer._engine.plans == plans


@pytest.mark.parametrize(
    ("dtype", "options", "state_bytes"),
    [
        (torch.float32, {"max_grad_norm": 1.0}, 8),
        (torch.bfloat16, {"query": "uniform", "ema": 0.9, "state": "8bit"}, 6.1875),
    ],
)
def test_a_step_allocates_the_state_and_no_temporary(dtype, options, state_bytes):
    run(olu.torch.AdamW(weights(dtype=dtype), **options), 1)
    size = 2**20
    params = weights([(size,)], dtype)
    optimizer = olu.torch.AdamW(params, **options)
    give_gradients(params, 0)
    tracemalloc.start()  # it sees NumPy's allocations, and the profiler sees torch's
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert allocated / size == pytest.approx(state_bytes, abs=0.01)
    assert peak < size / 2


def test_memory_stays_flat_over_100_000_steps():
    (param,) = weights([(3,)])
    optimizer = olu.torch.AdamW([param], max_grad_norm=1.0)

    def objects_after(steps):
        for step in range(steps):
            param.grad = torch.ones(3)
            optimizer.param_groups[0]["lr"] = 1 / (step + 1)
            if step % 1000 == 0:
                optimizer.param_groups[0]["betas"] = (step / 1e6, 0.99)
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
        gc.collect()
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    blocks, resident = objects_after(2000)
    later = objects_after(100_000)
    assert later[0] - blocks < 2000 and later[1] - resident < 2**20


def test_a_deleted_optimizer_frees_its_state_at_once():
    params = weights()
    optimizer = run(olu.torch.AdamW(params, max_grad_norm=1.0), 2)
    optimizer.state_dict()
    state = weakref.ref(optimizer.state[params[0]]["exp_avg"].untyped_storage())
    gc.disable()
    try:
        del optimizer
        assert state() is None
    finally:
        gc.enable()
