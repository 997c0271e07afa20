"""Sparse gradients and lazy tables give the dense result."""

import copy
import functools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

import olu
from olu import ops
from olu.compile.sparse import catch_up, series

ROWS = 40


@dataclass(frozen=True)
class TextbookAdam(olu.Learner):
    class State(NamedTuple):
        m: float = 0.0
        v: float = 0.0

    def observe(self, state, loss):
        return self.State(0.8 * state.m + loss, 0.99 * state.v + loss * loss)

    def play(self, state):
        return -state.m / (ops.sqrt(state.v) + 1e-8)


def heavy_tailed(steps, count=3, rows=ROWS, seed=0):
    weights = torch.arange(1.0, rows + 1) ** -2
    generator = torch.Generator().manual_seed(seed)
    return [torch.multinomial(weights, count, True, generator=generator) for _ in range(steps)]


def table(sparse, dtype=torch.float32, width=5, rows=ROWS, device="cpu", **options):
    torch.manual_seed(0)
    return nn.Embedding(rows, width, sparse=sparse, **options).to(device, dtype)


def train(model, optimizer, batches, before_step=lambda step, optimizer: None):
    device = next(model.parameters()).device
    for step, ids in enumerate(batches):
        optimizer.zero_grad()
        (model(ids.to(device)) - 3).square().sum().backward()
        before_step(step, optimizer)
        optimizer.step()
    return model


def assert_same_move(model, oracle, start, tolerance=1e-4):
    """Row by row, so that a rare row cannot hide behind the frequent ones."""
    got, expected = model.weight.detach().cpu().double(), oracle.weight.detach().double()
    moved = (expected - start.double()).norm(dim=1)
    assert moved.max() > 0
    assert ((got - expected).norm(dim=1) <= tolerance * moved).all()


def is_behind(model):
    return getattr(model.weight, "lazy_history", None) is not None


def make(optimizer, lazy, **options):
    model = table(True, **options)
    optimizer = optimizer(model.parameters())
    if lazy:
        olu.torch.lazy_embeddings(model, optimizer)
    return model, optimizer


def schedule(step, optimizer):
    group = optimizer.param_groups[0]
    group["lr"] = 0.0 if 60 <= step < 100 else 0.05 * (1.2 + math.sin(step / 9))
    group["betas"] = (0.85 + 0.1 * math.cos(step / 20) ** 2, 0.999 - step % 3 * 0.004)
    group["eps"] = 1e-8 if step < 120 else 1e-3


@pytest.mark.parametrize("lazy", [False, True])
def test_equals_dense_adamw_with_clipping_and_schedules(device, lazy):
    batches = heavy_tailed(
        20 if olu.torch.engine.tables.devices.backend_for(device) == "cuda" else 400
    )
    oracle = table(False, torch.float64)
    start = oracle.weight.detach().clone()

    def clip_and_schedule(step, optimizer):
        schedule(step, optimizer)
        nn.utils.clip_grad_norm_(oracle.parameters(), 5.0)

    train(
        oracle, torch.optim.AdamW(oracle.parameters(), weight_decay=0.3), batches, clip_and_schedule
    )
    model, optimizer = make(
        lambda p: olu.torch.AdamW(p, weight_decay=0.3, max_grad_norm=5.0), lazy, device=device
    )
    train(model, optimizer, batches, schedule)
    assert is_behind(model) == (
        lazy and olu.torch.engine.tables.devices.backend_for(device) != "eager"
    )
    assert_same_move(model, oracle, start)


@pytest.mark.parametrize("gap", [1, 2, 3, 15, 16, 17, 255, 256, 257, 1500])
def test_a_row_unseen_for_k_steps(gap):
    batches = [torch.tensor(ids) for ids in [[1, 1, 2], *[[0]] * gap, [1], [0]]]
    oracle = table(False, torch.float64)
    start = oracle.weight.detach().clone()
    train(oracle, torch.optim.AdamW(oracle.parameters(), lr=0.02, weight_decay=0.2), batches)
    model, optimizer = make(lambda p: olu.torch.AdamW(p, lr=0.02, weight_decay=0.2), True)
    assert_same_move(train(model, optimizer, batches), oracle, start)


@pytest.mark.parametrize("seed", range(12))
def test_the_closed_form_equals_replay_and_dense_adamw(seed, monkeypatch):
    """Each column has gradients of its own size, from far below eps to far above it."""
    draw = random.Random(seed)
    betas = draw.choice([(0.9, 0.999), (0.9, 0.999), (0.5, 0.99), (0.9, 0.95), (0.99, 0.9999)])
    changes = {
        draw.randrange(700): draw.choice([{"eps": 1e-6}, {"eps": 1e-9}, {"lr": 0.0}, {"lr": 0.1}])
        for _ in range(seed % 4)
    }
    batches, sizes = heavy_tailed(700, seed=seed), torch.logspace(-9, -3, 5)

    def moves(model, optimizer):
        nn.init.zeros_(model.weight)
        for step, ids in enumerate(batches):
            optimizer.param_groups[0].update(changes.get(step, {}))
            optimizer.zero_grad()
            (model(ids) * sizes).sum().backward()
            optimizer.step()
        return model.weight.detach().double()

    def lazy_moves(summed):
        monkeypatch.setattr(series, "may_apply", lambda *_: summed)
        monkeypatch.setattr(
            "olu.torch.sparse.batch.derive", functools.cache(catch_up.derive.__wrapped__)
        )
        model, optimizer = make(lambda p: olu.torch.AdamW(p, betas=betas), True)
        result = moves(model, optimizer)
        assert (
            bool(next(iter(optimizer._engine.plans.values())).batches[0]._history.replay.powers)
            == summed
        )
        return result

    oracle = table(False, torch.float64)
    dense = moves(oracle, torch.optim.AdamW(oracle.parameters(), betas=betas))
    summed, replayed = lazy_moves(True), lazy_moves(False)
    torch.testing.assert_close(summed, replayed, rtol=4e-5, atol=0)
    torch.testing.assert_close(summed, dense, rtol=4e-5, atol=0)


def test_triton_settles_like_numba(device):
    batches = [torch.tensor(ids) for ids in [[1], *[[0]] * 36]]
    options = {"lr": 0.05, "betas": (0.3, 0.9), "weight_decay": 0.3}
    oracle = table(False, torch.float64, rows=3)
    start = oracle.weight.detach().clone()
    train(oracle, torch.optim.AdamW(oracle.parameters(), **options), batches)
    model, optimizer = make(lambda p: olu.torch.AdamW(p, **options), True, rows=3, device=device)
    assert_same_move(train(model, optimizer, batches), oracle, start)


@pytest.mark.filterwarnings("ignore:steps visit every row")
@pytest.mark.parametrize(
    ("learner", "options", "bounded"),
    [
        (olu.BetaFTRL(eps=0.0), {}, True),
        (olu.BetaFTRL(0.8, 0.95, eps=0.0), {"ema": 0.9}, True),
        (olu.BetaFTRL(eps=1e-3, clip=1.0), {"query": "uniform"}, True),
        (olu.BetaFTRL(eps=0.0, clip=1.0), {}, True),
        (olu.Adam(), {"query": "exponential", "ema": 0.9}, True),
        (olu.Adam(), {"query": "uniform"}, True),
        (olu.OGD(0.9), {}, True),
        (olu.SGD(), {}, True),
        (olu.AdaGrad(), {}, True),
        (olu.Signum(0.5), {}, True),
        (olu.Stride(), {}, True),
        (olu.AdaDelta(), {}, True),
        (TextbookAdam(), {}, True),
        (olu.Adam(amsgrad=True), {}, False),
    ],
    ids=str,
)
def test_any_learner_equals_its_dense_run(learner, options, bounded):
    def optimizer_for(params):
        return olu.torch.OLU(params, learner, 0.003, weight_decay=0.5, **options)

    batches, oracle = heavy_tailed(500), table(False, torch.float64)
    start, dense = oracle.weight.detach().clone(), optimizer_for(oracle.parameters())
    train(oracle, dense, batches)
    model, optimizer = make(optimizer_for, True, dtype=torch.float64)
    train(model, optimizer, batches)
    assert is_behind(model) == bounded
    assert_same_move(model, oracle, start, 1e-9)
    optimizer.eval(), dense.eval()
    assert_same_move(model, oracle, start, 1e-9)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "state", "width"),
    [(torch.bfloat16, "full", 5), (torch.float32, "compact", 5), (torch.float32, "8bit", 64),
     (torch.float32, "8bit", 21)],
)  # fmt: skip
def test_rounded_storage_takes_the_full_pass_bit_for_bit(dtype, state, width, lazy):
    batches = [ids.unique() for ids in heavy_tailed(30)] + [torch.tensor([ROWS - 1])]
    oracle = table(False, dtype, width)
    train(oracle, olu.torch.AdamW(oracle.parameters(), 0.05, state=state), batches)
    model, optimizer = make(
        lambda p: olu.torch.AdamW(p, 0.05, state=state), lazy, dtype=dtype, width=width
    )
    assert torch.equal(train(model, optimizer, batches).weight, oracle.weight)


def test_coupled_weight_decay_comes_and_goes():
    def toggle(step, optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.1 * (20 <= step < 30)

    batches, oracle = heavy_tailed(60), table(False, torch.float64)
    start = oracle.weight.detach().clone()
    train(oracle, torch.optim.Adam(oracle.parameters(), 0.01), batches, toggle)
    model, optimizer = make(lambda p: olu.torch.Adam(p, 0.01), True)
    train(model, optimizer, batches, toggle)
    assert is_behind(model)
    assert_same_move(model, oracle, start)


@pytest.mark.parametrize("lazy", [False, True])
def test_gradient_that_turns_from_dense_to_sparse_to_none_to_nan(lazy):
    oracle = table(False, torch.float64)
    start, reference = (
        oracle.weight.detach().clone(),
        torch.optim.AdamW(oracle.parameters(), 0.1, weight_decay=0.3),
    )
    model, optimizer = make(
        lambda p: olu.torch.AdamW(p, 0.1, weight_decay=0.3, max_grad_norm=1e9), lazy
    )
    for kind in [
        "dense",
        "rows",
        "none",
        "rows",
        "nan",
        "elements",
        "empty",
        "rows",
        "dense",
        "rows",
    ]:
        gradient = torch.randn(ROWS, 5) * (torch.rand(ROWS, 1) < 0.2) * (kind != "empty")
        model.weight.grad = {
            "dense": gradient,
            "none": None,
            "elements": gradient.to_sparse(),
            "nan": (gradient * math.nan).to_sparse(1),
        }.get(kind, gradient.to_sparse(1))
        oracle.weight.grad = None if kind in ("none", "nan") else gradient.double()
        optimizer.step(), reference.step()
    assert optimizer.skipped_steps == 1
    assert_same_move(model, oracle, start)


def test_no_dense_gradient_is_made():
    model, optimizer = make(olu.torch.AdamW, False, rows=50_000, width=16)
    train(model, optimizer, heavy_tailed(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        train(model, optimizer, heavy_tailed(1))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model.weight.nbytes / 10


@pytest.mark.parametrize("index", [-1, ROWS])
def test_a_gradient_with_a_bad_index_is_refused(index):
    model, optimizer = make(olu.torch.AdamW, False)
    before = copy.deepcopy(model)
    model.weight.grad = torch.sparse_coo_tensor(
        [[0, index]], torch.ones(2, 5), (ROWS, 5), check_invariants=False
    )
    with pytest.raises(IndexError, match="out of range"):
        optimizer.step()
    assert torch.equal(model.weight, before.weight)


@pytest.mark.small_tables
def test_a_small_table_takes_the_full_pass(device):
    batches, adamw = heavy_tailed(12), functools.partial(olu.torch.AdamW, lr=0.05)
    model, optimizer = make(adamw, lazy=True, device=device)
    oracle = table(False, torch.float64)
    train(oracle, torch.optim.AdamW(oracle.parameters(), lr=0.05), batches)
    assert not is_behind(train(model, optimizer, batches))
    assert_same_move(model, oracle, table(False).weight.detach())


@pytest.mark.small_tables
def test_only_a_large_table_is_lazy():
    assert is_behind(train(*make(olu.torch.AdamW, lazy=True, rows=2**17), heavy_tailed(2)))


@pytest.mark.small_tables
@pytest.mark.parametrize("row", [-1, ROWS])
def test_an_index_past_a_small_table_is_refused(row):
    model, optimizer = make(olu.torch.AdamW, lazy=False)
    values, shape = torch.ones(2, 5), (ROWS, 5)
    model.weight.grad = torch.sparse_coo_tensor([[3, row]], values, shape, check_invariants=False)
    with pytest.raises(IndexError, match="out of range"):
        optimizer.step()
    assert torch.equal(model.weight, table(False).weight)
    optimizer.zero_grad()
    fresh = train(*make(olu.torch.AdamW, lazy=False), batches := heavy_tailed(3))
    assert torch.equal(train(model, optimizer, batches).weight, fresh.weight)
