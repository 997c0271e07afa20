"""Steps on CUDA, the most basic first."""

import contextlib
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    params_of,
    run,
    weights,
    widened,
)

import olu
from olu.torch import distributed
from olu.torch.engine.tables import devices

needs_a_device = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SHAPES = ((300, 257), (64, 32), (3,), ())
OPTIONS = [
    {},
    {"max_grad_norm": 1.0},
    {"max_grad_norm": 1.0, "state": "8bit", "query": "uniform", "ema": 0.9},
]


def adamw(device, **options):
    return olu.torch.AdamW(weights(SHAPES, device=device), **options)


@contextlib.contextmanager
def no_waiting():
    """The stand-in checks every step by itself."""
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default")


def test_triton_can_build_kernels(cuda):
    """Otherwise the other tests would pass or fail on the unfused path."""
    assert devices.backend_for(cuda) == "cuda"


def test_a_step_is_torchs(cuda):
    ours, start = adamw(cuda, lr=0.01), widened(weights(SHAPES))
    theirs = torch.optim.AdamW(widened(start), lr=0.01, foreach=False)
    assert_follows(params_of(run(ours, 10)), params_of(run(theirs, 10)), start)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_step_never_waits_for_the_device(options, cuda):
    optimizer, twin = run(adamw(cuda, **options), 2), run(adamw(cuda, **options), 2)
    give_gradients(params_of(optimizer), 2)
    optimizer.param_groups[0]["lr"] = twin.param_groups[0]["lr"] = 0.5
    with no_waiting():
        optimizer.step()
    assert_identical(params_of(optimizer), params_of(run(twin, [2])))


def test_nor_does_one_that_gains_or_loses_a_loss_scale(cuda):
    optimizer, twin = (run(adamw(cuda, max_grad_norm=1.0), 1) for _ in range(2))
    for step, scale in enumerate([4.0, None, 8.0], 1):
        give_gradients(params_of(optimizer), step)
        for param in params_of(optimizer):
            param.grad *= scale or 1
        optimizer.grad_scale = scale and torch.full((), scale, device=cuda)
        optimizer.found_inf = torch.zeros((), device=cuda) if step < 3 else None
        with no_waiting():
            optimizer.step()
    assert_identical(params_of(optimizer), params_of(run(twin, [1, 2, 3])))


def test_an_lr_of_zero_follows_one_on_the_device(cuda):
    optimizer = run(adamw(cuda, lr=torch.tensor(0.25, device=cuda)), 2)
    assert_identical(params_of(optimizer), params_of(twin := run(adamw(cuda, lr=0.25), 2)))
    optimizer.param_groups[0]["lr"] = 0.0
    assert_identical(params_of(run(optimizer, [2])), params_of(twin))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("width", "state"), [(5, "full"), (12, "8bit"), (8200, "full")])
@pytest.mark.filterwarnings("ignore:steps visit every row")
def test_a_sparse_step_is_the_dense_one_and_never_waits(lazy, width, state, cuda):
    """With repeated ids, no ids, and a step that is skipped."""
    batches = [[4, 1, 4], [0], [], [6, 6, 2], [1, 0, 6], [3], [4, 5]]

    def train(sparse):
        torch.manual_seed(0)
        table = torch.nn.Embedding(7, width, sparse=sparse).to(cuda)
        optimizer = olu.torch.AdamW(table.parameters(), lr=0.1, max_grad_norm=1e9, state=state)
        if sparse and lazy:
            olu.torch.lazy_embeddings(table, optimizer)
        for step, ids in enumerate(torch.tensor(ids, device=cuda).long() for ids in batches):
            optimizer.zero_grad()
            (table(ids) * (torch.inf if step == 3 else step - 1.5)).sum().backward()
            with no_waiting() if step else contextlib.nullcontext():
                optimizer.step()
        is_behind = getattr(table.weight, "lazy_history", None) is not None
        assert is_behind == (sparse and lazy and state == "full")
        assert optimizer.skipped_steps == 1
        return table.weight.detach().cpu()

    torch.testing.assert_close(train(sparse=True), train(sparse=False), rtol=0, atol=2e-6)


@pytest.mark.parametrize("row", [-1, 7])
def test_a_sparse_index_out_of_range_is_an_error(row, stand_in):
    """A real device would fail an assertion, which ends its use by the process."""
    device = stand_in("cuda").device
    (param,) = weights([(7, 3)], device=device)
    gradient = torch.sparse_coo_tensor([[row]], torch.ones(1, 3), (7, 3), check_invariants=False)
    param.grad = gradient.to(device)
    with pytest.raises(RuntimeError, match="parameter 0 of group 0 has an index out of range"):
        olu.torch.AdamW([param]).step()
    assert_identical([param], weights([(7, 3)]))


@pytest.mark.parametrize("error", [ImportError("triton"), RuntimeError("no C compiler")])
def test_without_triton_a_step_is_unfused_and_says_so_once(error, stand_in):
    def check(device):
        raise error

    (place := stand_in("cuda")).triton.check = check
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours, _ = (run(adamw(place.device, max_grad_norm=1.0), 3) for _ in range(2))
    assert len(said) == 1 and str(error) in str(said[0].message)
    theirs = run(adamw("cpu", max_grad_norm=1.0), 3)
    assert_follows(params_of(ours), params_of(theirs), weights(SHAPES))
    graph = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(RuntimeError, match="Triton is not available"), graph:
        ours.step()


def test_the_unfused_path_runs_there_too(cuda, monkeypatch):
    fused = run(adamw(cuda, max_grad_norm=1.0), 3)
    monkeypatch.setattr(devices, "backend_for", lambda device: "eager")
    unfused = run(adamw(cuda, max_grad_norm=1.0), 3)
    assert_follows(params_of(unfused), params_of(fused), weights(SHAPES))


def test_ranks_reduce_on_their_own_devices(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    mesh = SimpleNamespace(device_type="cuda")
    for own, expected in [("cuda:2", "cuda:2"), ("cpu", "cuda:3")]:  # the latter is offloaded
        param = SimpleNamespace(device=torch.device(own), device_mesh=mesh)
        assert distributed.device_of(param) == torch.device(expected)


def test_one_norm_covers_the_cpu_and_the_gpu(stand_in):
    if not torch.cuda.is_available():
        stand_in("cuda").may_wait = True
    params = weights(device="cuda") + weights()
    ours, start = olu.torch.OLU(params, olu.SGD(), 0.1, max_grad_norm=1.0), widened(params)
    theirs = olu.torch.OLU(widened(params), olu.SGD(), 0.1, max_grad_norm=1.0)
    assert_follows(params_of(run(ours, 3)), params_of(run(theirs, 3)), start)


@needs_a_device
def test_a_step_goes_on_the_current_stream(cuda):
    stream, optimizer = torch.cuda.Stream(), adamw(cuda)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(optimizer, 5)
    stream.synchronize()
    assert_identical(params_of(optimizer), params_of(run(adamw(cuda), 5)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_step_goes_on_the_parameters_device():
    assert_identical(params_of(run(adamw("cuda:1"), 3)), params_of(run(adamw("cuda:0"), 3)))
