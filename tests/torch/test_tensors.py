"""Kernels write through raw addresses, so every layout and every change to a tensor counts."""

import copy
import math
import mmap
import weakref

import pytest
import torch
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
from olu.kernels.axes import MATRIX
from olu.kernels.program import COUNT, START


def placed(values, stride, offset=0):
    """The values at the given strides, in a storage that is otherwise NaN."""
    room = values.new_full((offset + 4 * values.numel() + 2000,), math.nan)
    return room.as_strided(values.shape, stride, offset).copy_(values.detach())


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "reversed axes": lambda x: placed(x, (1, 2, 2, 6)),
    "channels last": lambda x: placed(x, (15, 1, 5, 1)).contiguous(
        memory_format=torch.channels_last
    ),
    "odd stride on a size-1 axis": lambda x: placed(x, (15, 999, 5, 1)),
    "misaligned": lambda x: placed(x, x.stride(), 1),
    "with gaps": lambda x: placed(x, (40, 40, 12, 2), 3),
    "negated view": lambda x: torch._neg_view(-x),
}


def test_every_layout_of_weight_and_gradient_gives_the_same_bits(device):
    start = randn((2, 1, 3, 5), 0, torch.float32).to(device)
    cases = [(weight, grad) for weight in LAYOUTS.values() for grad in LAYOUTS.values()]
    cases = (
        cases[::4]
        if device.type == "cpu" and olu.torch.engine.tables.devices.backend_for(device) == "cuda"
        else cases
    )
    params = [torch.nn.Parameter(lay_out(start)) for lay_out, _ in cases]
    optimizer = olu.torch.AdamW(params, lr=0.1)
    (expected,) = oracle = widened([start])
    run(torch.optim.AdamW(oracle, lr=0.1, foreach=False), 2)
    for step in range(2):
        for param, (_, lay_out) in zip(params, cases, strict=True):
            param.grad = lay_out(gradient(start, step))
        optimizer.step()
    assert_follows(params[:1], [expected], [start])
    for param in params:
        assert torch.equal(param, params[0])
        storage = start.new_empty(0).set_(param.untyped_storage())
        assert storage.isfinite().sum() == start.numel()  # nothing beside it was written


def beside_torch(params, disturb=lambda optimizer, step: None, steps=4, **options):
    ours = olu.torch.AdamW(params, lr=0.1, **options)
    theirs, start = torch.optim.AdamW(widened(params), lr=0.1, foreach=False), widened(params)
    for step in range(steps):
        for optimizer in (ours, theirs):
            give_gradients(params_of(optimizer), step)
            disturb(optimizer, step)
            optimizer.step()
    assert_follows(params_of(ours), params_of(theirs), start)
    return ours


def test_tiny_empty_and_long_tensors(device):
    job = olu.torch.engine.tables.devices.Device(device).job_size
    shapes = [(), (0,), (3, 0, 2), (1,), (31,), (33,), (min(job, 20_000) + 1,)]
    optimizer = beside_torch(weights(shapes, device=device), steps=2)
    assert {float(state["step"]) for state in optimizer.state.values()} == {2}


def test_nothing_but_empty_tensors_or_no_gradient_at_all():
    params = weights([(0,)])
    optimizer = olu.torch.AdamW([{"params": params}, {"params": []}], max_grad_norm=1.0)
    optimizer.step()
    assert not optimizer.state
    assert run(optimizer, 2).grad_norm == 0


def test_mixed_dtypes_and_complex_weights():
    dtypes = torch.float32, torch.float64, torch.complex64, torch.complex128
    params = [param for dtype in dtypes for param in weights([(3, 4), ()], dtype)]
    params.append(torch.nn.Parameter(randn((5,), 0, torch.complex64).conj()))

    def conjugate_lazily(optimizer, step):
        for param in params_of(optimizer)[step % 2 :: 2]:
            lazy = param.grad.conj()  # which torch's own Adam cannot take
            param.grad = lazy if isinstance(optimizer, olu.torch.OLU) else lazy.resolve_conj()

    beside_torch(params, conjugate_lazily)


def test_an_expanded_gradient_as_sum_gives_it():
    def expand(optimizer, step):
        for param in params_of(optimizer):
            param.grad = param.new_full((), step - 1.5).expand_as(param)

    beside_torch(weights(), expand)


def test_a_gradient_of_another_dtype():
    def narrow(optimizer, step):
        param = params_of(optimizer)[0]
        param.grad_dtype = None
        param.grad = param.grad.to(
            torch.bfloat16 if step % 2 and param.itemsize == 4 else param.dtype
        )

    beside_torch(weights(), narrow)


def test_each_parameter_counts_its_own_steps():
    def drop(optimizer, step):
        params_of(optimizer)[0].grad = None if step in (0, 1, 4) else params_of(optimizer)[0].grad

    optimizer = beside_torch(weights(), drop, steps=6)
    assert [optimizer.state[param]["step"] for param in params_of(optimizer)] == [3, 6]


def test_parameters_that_share_memory_are_stepped_in_turn():
    memory = torch.zeros(300_000)
    params = [torch.nn.Parameter(view) for view in (memory, memory[1000:], memory[-5:])]
    for param in params:
        param.grad = torch.ones_like(param)
    olu.torch.OLU(params, olu.SGD(), 1.0).step()
    assert memory[:1000].eq(-1).all() and memory[1000:-5].eq(-2).all() and memory[-5:].eq(-3).all()


def test_a_step_leaves_gradients_as_they_are_and_lets_go_of_them():
    params = weights()
    optimizer = run(olu.torch.Adam(params, maximize=True, weight_decay=1, max_grad_norm=0.1), 2)
    assert torch.equal(params[0].grad, gradient(params[0], 1))
    storage = weakref.ref(params[0].grad.untyped_storage())
    optimizer.zero_grad()
    assert storage() is None


@pytest.mark.skipif(not hasattr(mmap, "MAP_PRIVATE"), reason="needs pages that stay unallocated")
def test_more_than_two_to_the_31_elements():
    size = 2**31 + 50_000

    def zeros():  # pages that are only read stay unallocated
        memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=torch.bfloat16)

    param = torch.nn.Parameter(zeros())
    optimizer = olu.torch.OLU([param], olu.SGD(), 1.0, max_grad_norm=100.0)
    marks = [0, 2**30, 2**31 - 1, 2**31, size - 1]
    param.grad = zeros()
    param.grad[marks] = 1.0

    # Writing all of the weight would take 4 GiB, so of the real jobs keep those with a mark.
    (batch,) = optimizer._engine._held_plan(optimizer).batches
    starts, counts = (batch.tables.passes[MATRIX].table[:, column] for column in (START, COUNT))
    assert counts.sum() == size
    counts *= sum((starts <= mark) & (mark < starts + counts) for mark in marks) > 0
    optimizer.step()
    assert param[marks].tolist() == [-1.0] * 5
    assert param[[1, size - 2, size - 1 - 2**31]].tolist() == [0.0] * 3
    assert float(optimizer.grad_norm) == pytest.approx(math.sqrt(5))


def _replace_parameter(optimizer, param):
    new = torch.nn.Parameter(param.detach().clone())
    new.grad, optimizer.state[new] = param.grad, optimizer.state.pop(param)
    optimizer.param_groups[0]["params"][0] = new


def _free_and_refill(optimizer, param):
    values, storage = param.detach().clone(), param.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    param.data.copy_(values)


def _transpose_in_place(optimizer, param):
    values = param.detach().clone()
    param.data = param.data.t()
    param.data.copy_(values)


def _each_state(change):
    def disturb(optimizer, param):
        state = optimizer.state[param]
        for name, value in state.items():
            if value.ndim:
                change(state, name, value)

    return disturb


def _transpose_state_in_place(state, name, value):
    values = value.clone()
    value.t_().copy_(values)


def _rebuild_state(optimizer, param):
    optimizer.state = type(optimizer.state)(dict, {p: dict(s) for p, s in optimizer.state.items()})


def _swap_states(optimizer, param):
    other = params_of(optimizer)[1]
    optimizer.state[param], optimizer.state[other] = optimizer.state[other], optimizer.state[param]


DISTURBANCES = {
    "p.data = copy": lambda o, p: setattr(p, "data", p.data.clone()),
    "p.set_": lambda o, p: p.requires_grad_(False).set_(p.data.clone()),
    "share_memory_": lambda o, p: p.share_memory_(),
    "storage freed and refilled": _free_and_refill,
    "same address, other strides": _transpose_in_place,
    "module.double()": lambda o, p: torch.nn.ParameterList([p]).double(),
    "parameter replaced": _replace_parameter,
    "parameters reordered": lambda o, p: o.param_groups[0]["params"].reverse(),
    "all state cleared": lambda o, p: o.state.clear(),
    "groups replaced": lambda o, p: setattr(o, "param_groups", [o.param_groups[0] | {"lr": 0.5}]),
    "state cleared": lambda o, p: o.state[p].clear(),
    "state deleted": lambda o, p: o.state.pop(p),
    "state rebuilt": _rebuild_state,
    "states swapped": _swap_states,
    "state entry replaced": _each_state(lambda s, k, v: s.update({k: v.clone()})),
    "state entry transposed": _each_state(lambda s, k, v: s.update({k: v.t().contiguous().t()})),
    "state entry .data": _each_state(lambda s, k, v: setattr(v, "data", v.clone())),
    "state entry with other strides": _each_state(_transpose_state_in_place),
    "state entry zeroed": _each_state(lambda s, k, v: v.zero_()),
    "step reset": lambda o, p: o.state[p].update(step=torch.tensor(1.0)),
    "step changed in place": lambda o, p: o.state[p]["step"].add_(5),
    "a note in the state": lambda o, p: o.state.update(note=3),
}


@pytest.mark.parametrize("name", DISTURBANCES)
def test_a_change_behind_the_optimizers_back_is_noticed(name):
    def disturb(optimizer, step):
        if step == 2:
            DISTURBANCES[name](optimizer, params_of(optimizer)[0])

    params = weights([(6, 6), (6, 6)])
    if name == "parameters reordered":
        params[1].data.copy_(params[0])
    beside_torch(params, disturb)


HANDLES = {
    "the state": (lambda s, p: s, lambda held, p: held.update({p: copy.deepcopy(held[p])})),
    "an entry": (lambda s, p: s[p], lambda held, p: held.update(copy.deepcopy(held))),
    "a tensor": (lambda s, p: s[p]["exp_avg"], lambda held, p: held.set_(held.clone())),
    "a storage": (
        lambda s, p: s[p]["exp_avg"].untyped_storage(),
        lambda held, p: held.resize_(1000),
    ),
    "a view": (lambda s, p: s[p]["exp_avg"].data, lambda held, p: held.share_memory_()),
}


@pytest.mark.parametrize("name", HANDLES)
def test_a_change_through_a_reference_from_long_ago_is_noticed(name):
    (take, move), params = HANDLES[name], weights()
    optimizer = run(olu.torch.AdamW(params), 3)
    held = take(optimizer.state, params[0])
    run(optimizer, range(3, 6))
    move(held, params[0])
    del held
    assert_identical(
        snapshot(run(optimizer, range(6, 9))), snapshot(run(olu.torch.AdamW(weights()), 9))
    )


def test_state_that_is_moved_away_is_freed_at_once():
    """Offloading it between steps must give its memory back."""
    (param,) = weights([(100,)])
    optimizer = run(olu.torch.AdamW([param]), 3)
    state = optimizer.state[param]
    storages = [weakref.ref(value.untyped_storage()) for value in state.values()]
    state.update(copy.deepcopy(state))
    assert [storage() for storage in storages] == [None] * 3


def test_old_memory_is_never_written():
    (param,) = weights([(100,)])
    optimizer = run(olu.torch.AdamW([param]), 2)
    state = optimizer.state[param]
    old = [param.data, state["exp_avg"], state["step"]]
    copies = [tensor.clone() for tensor in old]
    param.data, state["exp_avg"], state["step"] = (tensor.clone() for tensor in old)
    run(optimizer, 1)
    assert_identical(old, copies)


def _shrink(tensor):
    tensor.data = tensor.data[:2]


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda s, p: _shrink(p), ValueError, "parameter 'last' has shape"),
        (lambda s, p: _shrink(p.grad), ValueError, "gradient of parameter 'last' has shape"),
        (
            lambda s, p: s.update(exp_avg=torch.zeros(2)),
            ValueError,
            "'exp_avg' of parameter 'last'",
        ),
        (lambda s, p: s.update(step=torch.zeros(2)), ValueError, "must be one number"),
        (lambda s, p: s.pop("exp_avg_sq"), ValueError, "needs"),
        (lambda s, p: s.pop("step"), ValueError, "no 'step'"),
        (lambda s, p: p.untyped_storage().resize_(0), RuntimeError, "freed"),
        (lambda s, p: p.grad.untyped_storage().resize_(0), RuntimeError, "freed"),
        (
            lambda s, p: s["exp_avg_sq"].untyped_storage().resize_(4),
            RuntimeError,
            "freed or shrunk",
        ),
        (lambda s, p: setattr(p, "data", torch.zeros(1).expand(3)), ValueError, "expanded view"),
    ],
)
def test_tensors_that_no_longer_fit_are_refused_before_any_step(spoil, error, message):
    first, last = weights()
    optimizer = run(olu.torch.AdamW([("first", first), ("last", last)]), 2)
    before = first.detach().clone()
    spoil(optimizer.state[last], last)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert torch.equal(first, before) and optimizer.state[first]["step"] == 2


@pytest.mark.parametrize("layout", ["contiguous", "with gaps"])
def test_a_step_between_forward_and_backward_is_an_error(layout, device):
    param = torch.nn.Parameter(LAYOUTS[layout](randn((2, 1, 3, 5), 0, torch.float32).to(device)))
    idle = torch.nn.Parameter(torch.ones(1, device=device))
    optimizer = run(olu.torch.AdamW([param, idle]), 1)
    idle.grad = None
    moved, unmoved = param.square().sum(), idle.square().sum()
    optimizer.step()
    unmoved.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        moved.backward()


@pytest.mark.parametrize("state", ["full", "compact"])
def test_no_state_lingers_among_the_subnormals(state):
    (param,) = weights([(64,)])
    optimizer = run(olu.torch.AdamW([param], betas=(0.7, 0.8), state=state), 1)
    param.grad.zero_()
    tiny = torch.finfo(torch.float32).tiny
    for step in range(1000):
        optimizer.step()
        if state == "full":
            values = torch.stack(
                [optimizer.state[param][name] for name in ("exp_avg", "exp_avg_sq")]
            )
            assert not ((values != 0) & (values.abs() < tiny)).any(), step
    moments = optimizer.torch_state_dict()["state"][0]
    assert not moments["exp_avg"].any() and not moments["exp_avg_sq"].any()


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_bad_gradient_skips_the_step_whole(value, device):
    def make():
        params = weights(device=device) + weights([(2,)], torch.float64, device)
        return olu.torch.AdamW(params, max_grad_norm=1.0)

    optimizer = run(make(), 1)
    params, (before, saved) = params_of(optimizer), snapshot(optimizer)
    params[-1].grad[1] = value
    optimizer.step()
    assert_identical([params, optimizer.state_dict()["state"]], [before, saved["state"]])
    assert optimizer.skipped_steps == 1 and not optimizer.grad_norm.isfinite()
    assert_identical(params_of(run(optimizer, [1])), params_of(run(make(), 2)))
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize(
    "options", [{}, {"decoupled_weight_decay": False}, {"query": "uniform", "ema": 0.9}], ids=str
)
def test_an_infinite_weight_stays_so(options):
    """Masks are kept that way, such as the forbidden transitions of a CRF."""
    param = torch.nn.Parameter(torch.tensor([-math.inf, 0.0, 1.0]))
    optimizer = olu.torch.Adam([param], **{"decoupled_weight_decay": True} | options)
    for decay in (0.0, 0.0, 0.1, 0.1):
        optimizer.param_groups[0]["weight_decay"] = decay
        optimizer.zero_grad()
        param.softmax(0)[2].backward()
        optimizer.step()
    for weight in (param.tolist(), params_of(optimizer.eval())[0].tolist()):
        assert weight[0] == -math.inf and 0 < weight[1] < weight[2] < 1


def test_without_clipping_a_nan_spreads_as_in_torch():
    (param,) = weights([(3,)])
    param.grad = torch.tensor([math.nan, 1.0, math.inf])
    olu.torch.AdamW([param]).step()
    assert wide(param).isnan().tolist() == [True, False, True]
