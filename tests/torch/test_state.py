"""Pruning, resets and loggers reach into `optimizer.state`. Each gets what torch gives."""

import copy
import threading

import pytest
import torch
from torch_support import (
    assert_identical,
    give_gradients,
    needs_fork,
    params_of,
    run,
    snapshot,
    through_a_file,
    weights,
)

import olu


def pair(**options):
    makers = olu.torch.AdamW, torch.optim.AdamW
    return [make(weights(dtype=torch.float64), lr=0.1, **options) for make in makers]


def first_entry(optimizer):
    return optimizer.state[params_of(optimizer)[0]]


def through_an_old_reference(optimizer):
    held = first_entry(optimizer)["exp_avg"]
    run(optimizer, 4)
    held.zero_()


def through_items(optimizer):
    for _, value in first_entry(optimizer).items():
        value.mul_(2)


def after_a_deep_copy(optimizer):
    twin = copy.deepcopy(optimizer)
    first_entry(twin)["exp_avg"].zero_()
    return twin


def splat(optimizer):
    """Cut and extend a parameter with every tensor in its state but the count."""
    group = optimizer.param_groups[0]
    old = group["params"][0]
    group["params"][0] = new = torch.nn.Parameter(torch.cat([old.data[2:], old.data[:3]]))
    optimizer.state[new] = entry = optimizer.state.pop(old)
    for name in entry.keys() - {"step"}:
        entry[name] = torch.cat([entry[name][2:], torch.zeros_like(entry[name][:3])])


def prune_in_place(optimizer):
    for param in params_of(optimizer):
        param.data, param.grad = param.data[1:].clone(), None
        for name in ("exp_avg", "exp_avg_sq"):
            optimizer.state[param][name] = optimizer.state[param][name][1:]


CHANGES = {
    "an old reference": through_an_old_reference,
    "items": through_items,
    "setdefault": lambda o: first_entry(o).setdefault("exp_avg", None).zero_(),
    "a deep copy": after_a_deep_copy,
    "a state_dict": lambda o: o.state_dict()["state"][0]["exp_avg"].zero_(),
    "a state_dict's entry": lambda o: o.state_dict()["state"][1].update(
        exp_avg=torch.ones(3).double()
    ),
    "assignment": lambda o: first_entry(o).update(exp_avg_sq=torch.ones(5, 7).double()),
    "splatting": splat,
    "pruning": prune_in_place,
    "a key of the user's": lambda o: first_entry(o).update(scale=torch.ones(5, 7), ratio=3),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("history", ["stepped", "loaded"])
def test_the_next_step_uses_a_change(change, history):
    results = []
    for optimizer in pair():
        run(optimizer, 3)
        if history == "loaded":
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        result = CHANGES[change](optimizer)
        optimizer = result if isinstance(result, torch.optim.Optimizer) else optimizer
        results.append(params_of(run(optimizer, range(3, 6))))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_the_state_is_torchs_in_plain_dicts(amsgrad, dtype):
    ours, theirs = (
        run(make(weights(dtype=dtype), amsgrad=amsgrad), 5).state_dict()["state"]
        for make in (olu.torch.AdamW, torch.optim.AdamW)
    )
    assert {type(entry) for entry in ours.values()} == {dict}
    torch.testing.assert_close(ours, theirs, check_dtype=False)
    assert ours[0]["exp_avg"].dtype is dtype


def test_reading_changes_nothing_even_of_a_parameter_that_has_not_stepped():
    def train(read):
        params = weights([(5, 7), (3,), (2,)])
        optimizer = olu.torch.AdamW(params)
        for step in range(4):
            give_gradients(params[:2], step)
            optimizer.step()
            for param in params * read:
                assert (optimizer.state[param].get("exp_avg") is None) == (param is params[2])
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return snapshot(run(optimizer, 1))

    assert_identical(train(read=True), train(read=False))


def test_after_a_gradient_whose_square_overflows():
    results = []
    for make in (olu.torch.AdamW, torch.optim.AdamW):
        optimizer = make(weights([(3,)]))
        params_of(optimizer)[0].grad = torch.tensor([1e21, 1e20, 1.0])
        optimizer.step()
        results.append([params_of(run(optimizer, 2)), first_entry(optimizer)])
    assert results[0][1]["exp_avg_sq"][0] == torch.inf
    torch.testing.assert_close(*results, check_dtype=False)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("made_by", ["olu", "the user"])
def test_forked_workers_share_a_state_in_shared_memory(made_by):
    ours, theirs = pair()
    for param in params_of(ours) if made_by == "the user" else ():
        moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
        ours.state[param] = {"step": torch.zeros(1), **moments}
    for param in params_of(run(ours, 1)):
        for tensor in (param, *ours.state[param].values()):
            tensor.share_memory_()
    for step in (1, 2):
        worker = torch.multiprocessing.get_context("fork").Process(target=run, args=(ours, [step]))
        worker.start()
        worker.join()
    assert first_entry(ours)["step"] == 3
    torch.testing.assert_close(params_of(run(ours, [3])), params_of(run(theirs, 4)))


def beside(work, steps):
    """Do the steps while another thread repeats some work."""
    done, failures = threading.Event(), []

    def repeat():
        try:
            while not done.wait(1e-4):
                work()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        steps()
    finally:
        done.set()
        thread.join()
    assert not failures


SIZES = [(300, 300)] * 3


def test_a_logging_thread_changes_nothing():
    optimizer = olu.torch.AdamW(weights(SIZES))

    def log():
        for param in params_of(optimizer):
            if "exp_avg" in optimizer.state[param]:
                assert optimizer.state[param]["exp_avg"].norm().isfinite()

    beside(log, lambda: run(optimizer, 60))
    assert_identical(snapshot(optimizer), snapshot(run(olu.torch.AdamW(weights(SIZES)), 60)))


@pytest.mark.parametrize("how", ["assign", "data", "clear", "gradient"])
def test_a_launch_holds_the_memory_that_another_thread_lets_go_of(how):
    """Tensors of this size are unmapped when they are freed, so a stray write would crash."""
    (param,) = weights([(9_000_000,)])
    param.grad = torch.ones_like(param)
    optimizer = olu.torch.AdamW([param])
    optimizer.step()

    def replace():
        entry = optimizer.state[param]
        if how == "assign":
            entry["exp_avg"] = torch.zeros_like(param)
        elif how == "data":
            entry["exp_avg"].data = torch.zeros_like(param)
        elif how == "clear":
            optimizer.state.clear()
        else:
            param.grad.data = torch.ones_like(param)

    beside(replace, lambda: [optimizer.step() for _ in range(12)])
    assert param.isfinite().all()


def test_two_threads_step_one_optimizer_in_turn():
    optimizer, alone = (run(olu.torch.AdamW(weights(SIZES)), 1) for _ in range(2))
    beside(optimizer.step, lambda: [optimizer.step() for _ in range(100)])
    for _ in range(int(first_entry(optimizer)["step"]) - 1):
        alone.step()
    assert_identical(snapshot(optimizer), snapshot(alone))
