"""A step in a CUDA graph."""

import gc

import pytest
import torch
from torch_support import assert_identical, gradient, params_of, snapshot, through_a_file, weights

import olu

SHAPES = ((5, 9), (5, 9))
LEARNERS = {
    "Adam": (None, {}),
    "every stage": (None, {"max_grad_norm": 1.0, "state": "8bit", "query": "uniform", "ema": 0.9}),
    "Prodigy": (olu.Prodigy(), {}),
    "Muon": (olu.Muon(), {}),
    "MatrixFTRL": (olu.MatrixFTRL(block=4), {"max_grad_norm": 1.0}),
}  # fmt: skip


def warm(device, learner=None, lr=0.25, **options):
    """An optimizer that has stepped. Its gradients stay where they are, as a graph needs."""
    # Such kernels as other tests have compiled.
    params = weights(SHAPES, torch.float64 if learner else torch.float32, device)
    learner = learner or olu.Adam()
    group = {"params": params, "matrix": isinstance(learner, olu.MatrixLearner)}
    optimizer = olu.torch.OLU([group], learner, lr, **options)
    for param in params:
        param.grad = torch.zeros_like(param)
    take(0, optimizer)
    return optimizer


def take(step, optimizer, graph=None):
    for at, param in enumerate(params_of(optimizer)):
        param.grad.copy_(gradient(param, step, at))
    graph.replay() if graph else optimizer.step()


def captured(optimizer):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


@pytest.mark.parametrize("name", LEARNERS)
def test_a_captured_step_follows_a_tensor_lr(name, cuda):
    (learner, options), lr = LEARNERS[name], torch.tensor(0.25, device=cuda)
    optimizer, twin = warm(cuda, learner, lr, **options), warm(cuda, learner, **options)
    graph = captured(optimizer)
    for step in range(1, 4):
        lr.fill_(2.0**-step)
        twin.param_groups[0]["lr"] = 2.0**-step
        take(step, optimizer, graph), take(step, twin)
    assert_identical(params_of(optimizer), params_of(twin))


@pytest.mark.parametrize("lr", [0.25, 0.5])
def test_replays_and_ordinary_steps_keep_their_own_numbers(lr, cuda):
    optimizer, twin = warm(cuda), warm(cuda)
    optimizer.param_groups[0]["lr"] = lr
    graph = captured(optimizer)
    optimizer.param_groups[0]["lr"] = 0.125
    for step in range(1, 5):
        twin.param_groups[0]["lr"] = 0.125 if step % 2 else lr
        take(step, optimizer, None if step % 2 else graph), take(step, twin)
    assert_identical(params_of(optimizer), params_of(twin))


def test_a_graph_outlives_its_plan(cuda):
    optimizer, twin = warm(cuda, max_grad_norm=1.0), warm(cuda, max_grad_norm=1.0)
    graph = captured(optimizer)
    for each in (optimizer, twin):
        each.add_param_group({"params": [torch.zeros(1, device=cuda, requires_grad=True)]})
        each.step()
        each.param_groups.pop()
    gc.collect()
    take(1, optimizer, graph), take(1, twin)
    assert_identical(params_of(optimizer), params_of(twin))


def test_a_graph_writes_to_no_freed_state(cuda):
    optimizer = warm(cuda)
    graph = captured(optimizer)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.step()
    gc.collect()
    others = [torch.zeros(shape, device=cuda) for shape in SHAPES * 4]
    take(1, optimizer, graph)
    assert not any(other.any() for other in others)


def test_a_monitor_records_no_capture(cuda):
    model = torch.nn.ParameterList(params_of(optimizer := warm(cuda)))
    monitor = olu.torch.Monitor(model, optimizer)
    take(1, optimizer)
    take(2, optimizer, captured(optimizer))
    assert len(monitor.log().gradients("0")) == 1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("SOAP", "parameter 0 of group 0: SOAP decomposes matrices"),
        ("on the CPU", "it is on cpu"),
        ("sparse", "its gradients are sparse"),
        ("no state", "Take an ordinary step before"),
        ("a new monitor", "Take an ordinary step before"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(case, message, cuda):
    optimizer = warm(
        "cpu" if case == "on the CPU" else cuda, olu.SOAP() if case == "SOAP" else None
    )
    params = params_of(optimizer)
    if case == "sparse":
        params[0].grad = params[0].grad.cpu().to_sparse(1).to(cuda)
        optimizer.step()
    elif case == "no state":
        optimizer.state.clear()
    elif case == "a new monitor":
        olu.torch.Monitor(torch.nn.ParameterList(params), optimizer)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        captured(optimizer)
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
