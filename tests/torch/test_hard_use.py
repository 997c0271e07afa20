"""Everything that a training script may do to an optimizer, in any order.

`OLU_SOAK_SECONDS=3600 pytest tests/torch/test_hard_use.py` goes on with new seeds for an hour.
"""

import copy
import functools
import itertools
import math
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from torch_support import assert_identical, params_of, randn, through_a_file

import olu

SOAK = float(os.environ.get("OLU_SOAK_SECONDS", "0"))

seeds = st.integers(0, 2**20)
picks = st.integers(0, 63)
shapes = st.lists(
    st.sampled_from([(), (0,), (1,), (33,), (4, 4), (3, 32), (2, 1, 9), (2, 3, 2, 2), (130, 131)]),
    min_size=1,
    max_size=3,
)
LAYOUTS = {
    "fresh": lambda x: x.clone(),
    "contiguous": lambda x: x.clone(memory_format=torch.contiguous_format),
    "transposed": lambda x: _reversed(_reversed(x).clone(memory_format=torch.contiguous_format)),
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "with gaps": lambda x: x.new_empty((*x.shape, 2))[..., 0].copy_(x),
}
layouts = st.sampled_from(list(LAYOUTS))


def _reversed(x):
    return x.permute(tuple(reversed(range(x.ndim))))


def _entry(optimizer, at):
    return optimizer.state[params_of(optimizer)[at]]


# Ways to double a tensor of the state. `old` is a reference from some steps ago.
ROUTES = {
    "old reference": lambda o, at, name, old: old.mul_(2),
    "items": lambda o, at, name, old: dict(_entry(o, at).items())[name].mul_(2),
    "setdefault": lambda o, at, name, old: _entry(o, at).setdefault(name, None).mul_(2),
    "deepcopy": lambda o, at, name, old: _entry(o, at)[name].mul_(2),
    "state_dict": lambda o, at, name, old: o.state_dict()["state"][at][name].mul_(2),
    "assignment": lambda o, at, name, old: _entry(o, at).update({name: 2 * old}),
}


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def setting(**choices):
    return st.sampled_from([(key, value) for key, values in choices.items() for value in values])


class Pair(stateful.RuleBasedStateMachine):
    """`ours` is disturbed in ways that must not matter, and `oracle` is not."""

    dtype = torch.float64

    def fresh(self, shapes, seed):
        params = [randn(shape, seed + at, self.dtype) for at, shape in enumerate(shapes)]
        return [[torch.nn.Parameter(param.clone()) for param in params] for _ in range(2)]

    def pairs(self):
        return list(zip(params_of(self.ours), params_of(self.oracle), strict=True))

    def pair(self, pick):
        return self.pairs()[pick % len(self.pairs())]

    def groups(self, pick):
        return [o.param_groups[pick % len(o.param_groups)] for o in (self.ours, self.oracle)]

    def give_gradients(self, seed, layout, scale, missing):
        for at, (mine, theirs) in enumerate(self.pairs()):
            theirs.grad = mine.grad = None
            if not missing >> at & 1:
                theirs.grad = randn(mine.shape, seed + at, self.dtype) * scale
                mine.grad = LAYOUTS[layout](theirs.grad)

    @stateful.rule(
        seed=seeds,
        layout=layouts,
        scale=st.sampled_from([1.0, 1.0, 0.0, 1e-5, 100.0]),
        missing=st.just(0) | picks,
        count=st.integers(1, 3),
    )
    def steps(self, seed, layout, scale, missing, count):
        for step in range(count):
            self.give_gradients(seed + 100 * step, layout, scale, missing)
            self.step()

    # Every disturbance is followed by a step, which is when a stale plan would do harm.
    def go_on(self):
        self.steps(7, "fresh", 1.0, 0, 1)

    @stateful.rule(
        pick=picks,
        change=setting(
            lr=[0.0, 1e-3, 0.1],
            weight_decay=[0, 0.1],
            maximize=[False, True],
            decoupled_weight_decay=[False, True] if SOAK else [],
        ),
    )
    def set_option(self, pick, change):
        for group in self.groups(pick):
            group[change[0]] = change[1]

    @stateful.rule(pick=picks, lr=st.sampled_from([0.0, 0.02, 0.05]))
    def set_tensor_lr(self, pick, lr):
        mine, theirs = self.groups(pick)
        if not isinstance(mine["lr"], torch.Tensor):
            mine["lr"] = torch.zeros((), dtype=torch.float64)
        mine["lr"].fill_(lr)
        theirs["lr"] = lr

    @stateful.precondition(lambda self: len(self.ours.param_groups) < 4)
    @stateful.rule(shapes=shapes, seed=seeds)
    def add_group(self, shapes, seed):
        for optimizer, params in zip(
            (self.ours, self.oracle), self.fresh(shapes, seed), strict=True
        ):
            optimizer.add_param_group({"params": params, "lr": 0.03})

    @stateful.rule(pick=picks, how=st.sampled_from(["data", "set_", "storage", "swap"]))
    def move_weight(self, pick, how):
        param = self.pair(pick)[0]
        if how == "data":
            param.data = self.relocated(param.data)
        elif how == "set_":
            with torch.no_grad():
                param.set_(self.relocated(param.data))
        elif how == "storage":
            storage = param.untyped_storage()
            if storage.resizable():
                storage.resize_(storage.nbytes() + 64)
        else:
            param.grad = None
            torch.utils.swap_tensors(param, torch.nn.Parameter(self.relocated(param.data)))
        self.go_on()

    def relocated(self, tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    @stateful.rule(pick=picks, how=st.sampled_from(["dict", "values", "data"]))
    def move_state(self, pick, how):
        param = self.pair(pick)[0]
        state = self.ours.state[param]
        if how == "dict":
            self.ours.state[param] = copy.deepcopy(state)
        for key, value in state.items():
            if how == "values":
                state[key] = value.clone()
            elif how == "data":
                value.data = value.clone()
        self.go_on()

    @stateful.rule(pick=picks, part=st.sampled_from(["all", "entry", "tensor", "storage"]))
    def move_state_through_an_old_reference(self, pick, part):
        self.go_on()
        held, param = self.ours.state, self.pair(pick)[0]
        if part != "all":
            held = held[param]
        if part in ("tensor", "storage"):
            held = list(held.values())[pick % len(held)]
        if part == "storage":
            held = held.untyped_storage()
        self.steps(pick, "fresh", 1.0, 0, 3)
        if part == "all":
            held[param] = copy.deepcopy(held[param])
        elif part == "entry":
            held.update(copy.deepcopy(held))
        elif part == "tensor":
            held.data = held.clone()
        elif held.resizable():
            held.resize_(held.nbytes() + 64)
        del held
        self.go_on()

    @stateful.rule(pick=picks)
    def replace_parameter(self, pick):
        group = self.groups(pick)[0]
        old = group["params"][0]
        group["params"] = [torch.nn.Parameter(self.relocated(old.data)), *group["params"][1:]]
        self.ours.state[group["params"][0]] = self.ours.state.pop(old, {})
        self.go_on()

    @stateful.rule()
    def replace_groups(self):
        self.ours.param_groups = [dict(group) for group in self.ours.param_groups]

    @stateful.rule(pick=picks)
    def forget(self, pick):
        for optimizer, param in zip((self.ours, self.oracle), self.pair(pick), strict=True):
            optimizer.state.pop(param, None)

    @stateful.rule(
        how=st.sampled_from(["itself", "file", "pickle", "deepcopy"]), paused=st.booleans()
    )
    def save_and_load(self, how, paused):
        decays = [group["decoupled_weight_decay"] for group in self.ours.param_groups]
        self.ours.train(not paused)
        if how == "itself":
            self.ours.load_state_dict(self.ours.state_dict())
        elif how == "file":
            saved = through_a_file(self.ours.state_dict())
            self.ours = self.make([{"params": g["params"]} for g in self.ours.param_groups])
            self.ours.load_state_dict(saved)
        else:
            self.ours = (
                pickle.loads(pickle.dumps(self.ours))
                if how == "pickle"
                else copy.deepcopy(self.ours)
            )
        self.ours.train()
        assert decays == [group["decoupled_weight_decay"] for group in self.ours.param_groups]
        self.go_on()


class BesideTorch(Pair):
    """The oracle is torch's Adam, with `clip_grad_norm_`."""

    max_norm = None
    skipped = 0

    @stateful.initialize(shapes=shapes, seed=seeds, amsgrad=st.booleans())
    def start(self, shapes, seed, amsgrad):
        self.options = {"lr": 0.01, "amsgrad": amsgrad, "decoupled_weight_decay": True}
        mine, theirs = self.fresh(shapes, seed)
        self.ours = self.make(mine)
        self.oracle = torch.optim.Adam(theirs, foreach=False, **self.options)

    def make(self, params):
        return olu.torch.Adam(params, **self.options)

    def step(self):
        before = [theirs.detach().clone() for _, theirs in self.pairs()]
        for group in self.ours.param_groups:
            group["max_grad_norm"] = self.max_norm
        self.ours.step()
        norm = 0.0
        if self.max_norm is not None:
            norm = float(torch.nn.utils.clip_grad_norm_(params_of(self.oracle), self.max_norm))
        if math.isfinite(norm):
            self.oracle.step()
            assert not norm or math.isclose(self.ours.grad_norm, norm, rel_tol=1e-12)
        self.skipped += not math.isfinite(norm)
        assert self.ours.skipped_steps == self.skipped
        for (mine, theirs), start in zip(self.pairs(), before, strict=True):
            error, distance = (mine - theirs).norm(), (theirs - start).norm()
            assert error <= 1e-8 * distance + 1e-13 * (1 + start.norm())
            theirs.data.copy_(mine)  # or coupled decay would feed the rounding back

    @stateful.rule(
        pick=picks,
        change=setting(
            betas=[(0.9, 0.999), (0.5, 0.9), (0.0, 0.99), (0.9, 0.5), (0.9, 0.0)],
            eps=[1e-8, 1e-3, 1.0],
            amsgrad=[False],
        ),
    )
    def set_field(self, pick, change):
        self.set_option(pick, change)

    @stateful.rule(max_norm=st.sampled_from([None, 0.5, 1e3]))
    def set_clipping(self, max_norm):
        self.max_norm = max_norm

    @stateful.precondition(lambda self: self.max_norm is not None)
    @stateful.rule(pick=picks, value=st.sampled_from([math.inf, math.nan]))
    def spoil_a_gradient(self, pick, value):
        self.give_gradients(0, "fresh", 1.0, 0)
        for param in self.pair(pick):
            param.grad.view(-1)[-1:] = value
        self.step()

    @stateful.rule(pick=picks, layout=layouts)
    def lay_out_weight(self, pick, layout):
        param = self.pair(pick)[0]
        param.data = LAYOUTS[layout](param.data)
        self.go_on()

    @stateful.rule(pick=picks, layout=layouts)
    def lay_out_state(self, pick, layout):
        state = self.ours.state[self.pair(pick)[0]]
        state.update({key: LAYOUTS[layout](value) for key, value in state.items()})
        self.go_on()

    @stateful.rule(
        pick=picks,
        name=st.sampled_from(["exp_avg", "exp_avg_sq", "step"]),
        route=st.sampled_from(list(ROUTES)),
        threaded=st.booleans(),
    )
    def edit_state(self, pick, name, route, threaded):
        self.go_on()
        held = [
            optimizer.state[param][name]
            for optimizer, param in zip((self.ours, self.oracle), self.pair(pick), strict=True)
        ]
        self.steps(pick, "fresh", 1.0, 0, 2)
        if route == "deepcopy":
            self.ours = copy.deepcopy(self.ours)
        for optimizer, old in zip((self.ours, self.oracle), held, strict=True):
            edit = functools.partial(ROUTES[route], optimizer, pick % len(self.pairs()), name, old)
            in_a_thread(edit) if threaded else edit()
        self.go_on()

    @stateful.rule(threaded=st.booleans())
    def read_state(self, threaded):
        def compare():
            for mine, theirs in self.pairs():
                for name, value in self.oracle.state.get(theirs, {}).items():
                    ours = self.ours.state[mine][name]
                    assert (ours - value).norm() <= 1e-9 * value.norm() + 1e-14
                assert bool(self.ours.state[mine]) == bool(self.oracle.state.get(theirs))

        in_a_thread(compare) if threaded else compare()

    @stateful.rule(pick=picks, rows=st.integers(0, 3))
    def prune_and_extend(self, pick, rows):
        for optimizer, group in zip((self.ours, self.oracle), self.groups(pick), strict=True):
            if (old := group["params"][0]).ndim:
                group["params"][0] = new = torch.nn.Parameter(torch.cat([old[1:], old[:rows]]))
                optimizer.state[new] = {
                    name: value if name == "step" else torch.cat([value[1:], value[:rows]])
                    for name, value in optimizer.state.pop(old, {}).items()
                }
        self.go_on()

    @stateful.rule(pick=picks)
    def share_state(self, pick):
        entry = self.ours.state[self.pair(pick)[0]]
        shared = [value.share_memory_() for value in entry.values()]
        self.go_on()
        assert not shared or entry["step"].is_shared()

    @stateful.rule(forth=st.booleans(), method=st.sampled_from(["state_dict", "torch_state_dict"]))
    def cross_over(self, forth, method):
        if forth:
            saved = through_a_file(getattr(self.ours, method)())
            for group in saved["param_groups"]:
                group["lr"] = float(group["lr"])
            self.oracle.load_state_dict(saved)
        else:
            self.ours.load_state_dict(self.oracle.state_dict())
            self.skipped = self.ours.skipped_steps
        self.go_on()


SETUPS = [
    (olu.Adam(), torch.bfloat16, {"state": "8bit", "query": "uniform", "ema": 0.9}),
    (olu.Adam(), torch.float32, {"state": "compact", "max_grad_norm": 1.0}),
    (olu.SGD(), torch.complex64, {"query": "uniform"}),
]
if SOAK:
    SETUPS += [
        (olu.Lion(), torch.float16, {"state": "compact", "ema": 0.5}),
        (olu.BetaFTRL(clip=2.0), torch.float64, {"state": "8bit", "query": "exponential"}),
        (olu.Adam(amsgrad=True), torch.complex64, {"state": "8bit", "ema": 0.9}),
        (olu.Ader(horizon=10), torch.float32, {"query": "uniform"}),
    ]


class BesideItself(Pair):
    """For what torch cannot do, the oracle is a twin left in peace. Every bit must agree."""

    @stateful.initialize(shapes=shapes, seed=seeds, setup=st.sampled_from(SETUPS))
    def start(self, shapes, seed, setup):
        self.learner, self.dtype, self.options = setup
        self.ours, self.oracle = map(self.make, self.fresh(shapes, seed))

    def make(self, params):
        return olu.torch.OLU(params, self.learner, 0.01, **self.options)

    def step(self):
        self.ours.step()
        self.oracle.step()
        assert_identical(params_of(self.ours), params_of(self.oracle))

    @stateful.rule()
    def evaluate(self):
        assert_identical(params_of(self.ours.eval()), params_of(self.oracle.eval()))
        assert_identical(params_of(self.ours.train()), params_of(self.oracle.train()))


def test_any_order_of_use():
    settings = hypothesis.settings(
        max_examples=100 if SOAK else 15,
        stateful_step_count=50 if SOAK else 25,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # shrinking a failure takes many minutes
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    deadline = time.process_time() + SOAK
    for seed in itertools.count(int(os.environ.get("OLU_SOAK_SEED", "0"))):
        for machine in (BesideTorch, BesideItself):
            seeded = hypothesis.seed(seed)(lambda machine=machine: machine())
            stateful.run_state_machine_as_test(seeded, settings=settings)
        if time.process_time() >= deadline:
            print(f"the last seed was {seed}")
            break
