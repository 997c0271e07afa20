"""Steps on matrices: hard gradients, layouts, stages, memory and faulty rules."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from learner_support import ON_MATRICES, name_of
from torch import nn
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    gradient,
    params_of,
    randn,
    run,
    snapshot,
    weights,
    wide,
    widened,
)

import olu
from olu import ops
from olu.step.formats import FORMATS
from olu.torch.engine.matrices import batch


def on(params, learner=None, lr=0.1, matrix=True, split=1, **options):
    group = {"params": params, "matrix": matrix, "split": split}
    return olu.torch.OLU([group], learner or olu.MatrixFTRL(), lr, **options)


@pytest.mark.parametrize("products", ["bfloat16", "float32"])
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_matrix_ftrl_is_scale_free(scale, products):
    def train(scale):
        optimizer = on(params := weights([(12, 20), (20, 1), (1, 20)]), products=products)
        for step in range(8):
            give_gradients(params, step)
            for param in params:
                param.grad *= scale
            optimizer.step()
        return params

    assert_follows(train(scale), train(1.0), weights([(12, 20), (20, 1), (1, 20)]), 1e-4)


@pytest.mark.parametrize("learner", ON_MATRICES, ids=name_of)
def test_hard_gradients_leave_everything_finite_and_dead_rows_still(learner):
    params = weights([(8, 12)] * 5)
    optimizer, start = on(params, learner), widened(params)
    for step in range(300):
        give_gradients(params, step)
        params[0].grad.zero_()
        params[1].grad = randn((8, 1), 0, torch.float32) * params[1].grad[:1]
        params[2].grad[3:] = 0
        params[3].grad = gradient(params[3], 0)
        params[4].grad *= 1e-30 if step % 50 else 1e15
        optimizer.step()
    assert all(x.isfinite().all() for p in params for x in (p, *optimizer.state[p].values()))
    assert torch.equal(params[0].double(), start[0])
    assert (params[2] - start[2])[3:].abs().max() < 1e-3 < (params[2] - start[2]).abs().max()
    assert ((params[3] - start[3]) * params[3].grad).sum() < 0


def test_a_matrix_without_a_gradient_keeps_its_state_and_count():
    params, alone = weights([(6, 6)] * 3), weights([(6, 6)] * 3)[1:2]
    stacked, single = on(params), on(alone)
    for step in range(6):
        give_gradients(params, step)
        params[1].grad = alone[0].grad = params[1].grad if step % 2 else None
        stacked.step(), single.step()
    assert_follows(params[1:2], alone, weights([(6, 6)] * 3)[1:2], 1e-6)
    assert [stacked.state[param]["step"] for param in params] == [6, 3, 6]


def test_a_decomposition_that_fails_leaves_the_last_basis(monkeypatch):
    def fail(*_, **__):
        raise torch.linalg.LinAlgError("did not converge")

    optimizer = run(on(params := weights([(6, 6)]), olu.SOAP(frequency=2)), 4)
    basis, before = optimizer.state[params[0]]["left_basis"].clone(), widened(params)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    run(optimizer, range(4, 9))
    assert torch.equal(optimizer.state[params[0]]["left_basis"], basis)
    assert 0 < (params[0] - before[0]).abs().max() < 2


def test_short_products_leave_the_momentum_and_the_gradient_exact():
    optimizer = run(
        olu.torch.Muon(params := weights([(8, 8)]), momentum=0.5, products="bfloat16"), 2
    )
    first, second = (gradient(params[0], step) for step in range(2))
    assert torch.equal(optimizer.state[params[0]]["momentum_buffer"], first / 4 + second / 2)
    assert torch.equal(params[0].grad, second)


LAYOUTS = {
    "transposed": ((7, 12), "transposed", 1, lambda x: [x.T]),
    "convolution": ((6, 2, 3, 3), True, 1, lambda x: [x.flatten(1)]),
    "conv1d": ((6, 2, 3), "convolution", 1, lambda x: [x.flatten(1)]),
    "upward": ((2, 6, 3, 3), "transposed convolution", 1, lambda x: [x.swapaxes(0, 1).flatten(1)]),
    "experts": ((3, 9, 4), True, 1, list),
    "fused": ((12, 7), True, 3, lambda x: x.chunk(3)),
    "unequal": ((7, 12), "transposed", [8, 2, 2], lambda x: x.T.split([8, 2, 2])),
}  # fmt: skip


@pytest.mark.parametrize("learner", [olu.Muon(), olu.MatrixFTRL(block=5)], ids=name_of)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_stepped_as_its_matrices(name, learner):
    shape, layout, split, matrices = LAYOUTS[name]
    param = torch.zeros(shape, dtype=torch.float64)
    if name == "convolution":
        param = param.to(memory_format=torch.channels_last)
    run(on([param], learner, matrix=layout, split=split), 3)
    losses = zip(*(matrices(gradient(param, step)) for step in range(3)), strict=True)
    for got, own in zip(matrices(param), losses, strict=True):
        expected = olu.play(learner, torch.stack(own), 0.1).sum(0)
        torch.testing.assert_close(got, torch.from_numpy(expected))


def test_clipping_decay_and_an_average_surround_a_matrix_rule():
    params, plain = (
        weights([(5, 9), (9, 5)], torch.float64),
        weights([(5, 9), (9, 5)], torch.float64),
    )
    start, history = widened(params), []
    ours, oracle = on(params, max_grad_norm=9.0, ema=0.5, weight_decay=0.2), on(plain)
    for step in range(6):
        run(ours, [step]), give_gradients(plain, step)
        nn.utils.clip_grad_norm_(plain, 9.0)
        for param in plain:
            param.data *= 1 - 0.1 * 0.2
        oracle.step()
        history.append(widened(plain))
    assert_follows(params, plain, start, 1e-9)
    before, params[0].grad[0, 0] = snapshot(ours), torch.inf
    ours.step()
    assert_identical((params, ours.state_dict()["state"]), (before[0], before[1]["state"]))
    average = [sum(2**t * w for t, w in enumerate(ws)) / 63 for ws in zip(*history, strict=True)]
    assert_follows(params_of(ours.eval()), average, start, 1e-9)


@pytest.mark.parametrize("learner", [olu.Muon(), olu.MatrixFTRL()], ids=name_of)
@pytest.mark.parametrize(("state", "size"), [("compact", 3), ("8bit", 2)])
def test_a_short_state_follows_the_full_one(learner, state, size):
    full, short = (
        run(on(weights([(24, 40)]), learner, state=name, products="float32"), 200)
        for name in ("full", state)
    )
    assert_follows(params_of(short), params_of(full), weights([(24, 40)]), FORMATS[state])
    sizes = [sum(x.nbytes for x in o.state[params_of(o)[0]].values()) for o in (short, full)]
    assert 4 * sizes[0] / sizes[1] == pytest.approx(size, abs=0.02)


def test_stacks_share_a_bounded_scratch_memory(monkeypatch):
    def train():
        optimizer = run(on(params := weights([(16, 16)] * 40), products="float32"), 2)
        (plan,) = optimizer._engine.plans.values()
        return params, sum(map(len, plan._shared._scratch.values()))

    whole, unbounded = train()
    monkeypatch.setitem(batch.SCRATCH, "cpu", 20_000)
    params, bounded = train()
    assert bounded <= 20_000 < unbounded / 5
    assert_follows(params, whole, weights([(16, 16)] * 40), 1e-5)


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_embeddings_train_beside_the_matrices(lazy):
    def train(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(30, 4, sparse=sparse), nn.Linear(4, 3)).double()
        start, optimizer = widened(model.parameters()), olu.torch.MatrixFTRL(model)
        if sparse and lazy:
            olu.torch.lazy_embeddings(model, optimizer)
        for step in range(10):
            optimizer.zero_grad()
            model(torch.tensor([step, 2 * step, 29])).sin().sum().backward()
            optimizer.step()
        return list(model.state_dict().values()), start

    assert_follows(train(True)[0], *train(False), 1e-6)


def test_a_copy_of_the_optimizer_goes_on_alike():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6))
    optimizer = run(olu.torch.MatrixFTRL(model), 2)
    twin = copy.deepcopy(optimizer)
    assert_identical(params_of(run(twin, [2, 3])), params_of(run(optimizer, [2, 3])))


def test_a_checkpoint_of_other_blocks_is_refused_whole():
    saved = run(on(weights([(8, 8)]), olu.MatrixFTRL(block=4)), 2).state_dict()
    saved["param_groups"][0]["block"] = 3
    optimizer = run(on(weights([(8, 8)])), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"left|right"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def playing(rule, base=olu.MatrixLearner):
    @dataclass(frozen=True)
    class Faulty(base):
        class State(NamedTuple):
            last: float = 0.0

        def observe(self, state, loss):
            return self.State(loss)

        def play(self, state):
            return rule(state.last)

    return Faulty()


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (playing(lambda x: x @ x), r"\.mT"),
        (playing(lambda x: x + x.mT), "rows by columns.*columns by rows"),
        (playing(lambda x: x @ x.mT), "must give rows by columns"),
        (playing(lambda x: ops.eigh(x)[1]), "eigh"),
        (playing(lambda x: ops.sum(x, axis=0) * x), "-1"),
        (playing(lambda x: x @ x.mT @ x, olu.Learner), "olu.MatrixLearner"),
    ],
)
def test_a_misused_shape_is_an_error_when_the_optimizer_is_made(learner, message):
    with pytest.raises(TypeError, match=message):
        olu.torch.OLU(nn.Linear(4, 4), learner, 0.1)


def test_a_users_rule_may_decompose_by_qr():
    learner = playing(lambda x: ops.qr(x @ x.mT)[0] ** 2 @ x)
    run(on(params := weights([(4, 6)], torch.float64), learner), 1)
    x, start = wide(params[0].grad), weights([(4, 6)], torch.float64)
    assert_follows(params, [start[0] + 0.1 * torch.linalg.qr(x @ x.T)[0] ** 2 @ x], start, 1e-9)
