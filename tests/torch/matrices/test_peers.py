"""Rules that see a tensor or a matrix, against other libraries' optimizers."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import prodigyopt
import pytest
import schedulefree
import torch
from torch_support import (
    assert_follows,
    gradient,
    params_of,
    run,
    through_a_file,
    weights,
    wide,
    widened,
)

import olu
from olu import ops
from olu.experiments import language

MATRICES = [(24, 64), (24, 64), (64, 24), (32, 32)]


def assert_same_run(ours, theirs, shapes, tolerance, dtype=torch.float64, steps=12):
    params, others = weights(shapes, dtype), weights(shapes, dtype)
    start = widened(params)
    pair = run(ours(params), steps), run(theirs(others), steps)
    assert_follows(params, others, start, tolerance)
    return *pair, start


@pytest.mark.parametrize("products", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adjust_lr_fn": "spectral_unclamped"},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3},
    ],
)
def test_muon_is_torchs_to_the_error_of_its_products(options, products):
    assert_same_run(
        lambda params: olu.torch.Muon(params, 0.02, products=products, **options),
        lambda params: torch.optim.Muon(params, 0.02, **options),
        MATRICES, 0.02, torch.float32,
    )  # fmt: skip


def test_symmetric_products_in_strips_change_nothing():
    params = weights([(530, 900)])
    start, expected = widened(params), widened(params)
    run(olu.torch.Muon(params, 0.02, 0.0, products="float32"), 1)
    played = olu.play(olu.Muon(), wide(gradient(params[0], 0))[None], 0.02)
    expected[0].data += torch.from_numpy(played[1])
    assert_follows(params, expected, start)


def test_muons_checkpoints_cross_over_with_torchs():
    for first, second in (torch.optim.Muon, olu.torch.Muon), (olu.torch.Muon, torch.optim.Muon):
        before = run(first(weights(MATRICES), 0.02, momentum=0.8), 4)
        after, start = second(copy.deepcopy(params_of(before))), widened(params_of(before))
        after.load_state_dict(through_a_file(before.state_dict()))
        assert_follows(params_of(run(after, [4])), params_of(run(before, [4])), start, 0.03)


def test_adafactor_is_torchs_with_a_state_of_rows_plus_columns():
    ours, _, _ = assert_same_run(
        lambda params: olu.torch.OLU(
            [{"params": params, "matrix": True}], olu.Adafactor(), 0.5, weight_decay=0.1
        ),
        lambda params: torch.optim.Adafactor(params, 0.5, eps=(2.0**-23, 1e-3), weight_decay=0.1),
        [*MATRICES, (9,)], 1e-9,
    )  # fmt: skip
    assert sum(x.numel() for x in ours.state[params_of(ours)[0]].values()) == 24 + 64 + 1


@pytest.mark.parametrize("options", [{}, {"safeguard_warmup": True, "d_coef": 2.0}])
def test_prodigy_is_prodigyopts(options):
    def descend(kind):
        params = weights(dtype=torch.float64)
        optimizer = kind([{"params": [param]} for param in params])
        for _ in range(40):
            optimizer.zero_grad()
            sum(param.cosh().sum() for param in params).backward()
            optimizer.step()
        return params

    ours = descend(lambda g: olu.torch.OLU(g, olu.Prodigy(**options), 0.7, weight_decay=0.1))
    theirs = descend(lambda g: prodigyopt.Prodigy(g, 0.7, weight_decay=0.1, **options))
    assert (theirs[0] - weights()[0]).abs().max() > 0.1
    assert_follows(ours, theirs, weights(dtype=torch.float64), 1e-9)


def test_schedule_free_is_schedulefrees_in_both_modes():
    def peer(params):
        optimizer = schedulefree.AdamWScheduleFree(params, 0.1, weight_decay=0.1, warmup_steps=4)
        optimizer.train()
        return optimizer

    def make(params):
        return olu.torch.OLU(params, olu.ScheduleFree(warmup_steps=4), 0.1, weight_decay=0.1)

    *pair, start = assert_same_run(make, peer, [(5, 7), (3,)], 1e-9)
    for mode in "eval", "train":
        for optimizer in pair:
            getattr(optimizer, mode)()
        assert_follows(*map(params_of, pair), start, 1e-9)


@dataclass(frozen=True)
class Trust(olu.Learner):
    """Momentum, with each tensor's step as long as its weights."""

    beta: float = 0.9

    class State(NamedTuple):
        total: float = 0.0

    def observe(self, state, loss):
        return self.State(self.beta * state.total + loss)

    def play(self, state, weight):
        return -state.total * ops.sqrt(ops.divide(ops.sum(weight**2), ops.sum(state.total**2)))


@dataclass(frozen=True)
class Polar(olu.MatrixLearner):
    """Follow the discounted leader on the spectral ball."""

    beta: float = 0.9

    class State(NamedTuple):
        total: float = 0.0

    def observe(self, state, loss):
        return self.State(self.beta * state.total + loss)

    def play(self, state):
        x = ops.divide(state.total, ops.sqrt(ops.sum(state.total**2)))
        for _ in range(8):
            x = 1.5 * x - 0.5 * (x @ x.mT) @ x
        return -x


@pytest.mark.parametrize("learner", [Trust(), Polar()], ids=["Trust", "Polar"])
def test_a_users_rule_is_the_same_arithmetic_in_torch(learner, device):
    params, is_matrix = weights([(3, 40), (7, 2)], device=device), isinstance(learner, Polar)
    expected, start = widened(params), widened(params)
    group = {"params": params, "matrix": is_matrix}
    run(olu.torch.OLU([group], learner, 0.1, products="float32"), 3)
    for at, w in enumerate(param.data for param in expected):
        total = 0
        for step in range(3):
            total = 0.9 * total + gradient(w, step, at)
            u, s, v = torch.linalg.svd(total / total.norm(), full_matrices=False)
            for _ in range(8):
                s = 1.5 * s - 0.5 * s**3
            w -= 0.1 * (u * s @ v if is_matrix else total * w.norm() / total.norm())
    assert_follows(params, expected, start, 1e-5)


@pytest.mark.filterwarnings("ignore:Learning rate changed")
def test_soap_trains_as_heavyballs_does(monkeypatch):
    """Their bases differ, so their paths do. Both must end far nearer each other than to AdamW."""
    import heavyball

    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    size, settings = language.Size(32, 1, 2, 16, 16), {"betas": (0.9, 0.95)}

    def loss(make):
        return language.train(make, steps=150, size=size, evaluations=1).loss

    def ours(model):
        groups = [{"params": [p], "matrix": p.ndim == 2} for p in model.parameters()]
        return olu.torch.OLU(groups, olu.SOAP(**settings), 0.02, rest=olu.Adam(**settings))

    options = settings | {"weight_decay": 0.0}
    adamw = loss(lambda m: torch.optim.AdamW(m.parameters(), 0.02, **options))
    options |= {"precondition_frequency": 10, "merge_dims": False, "shampoo_beta": 0.95}
    theirs = loss(lambda m: heavyball.SOAP(m.parameters(), 0.02, **options))
    assert abs(loss(ours) - theirs) < (adamw - theirs) / 4
