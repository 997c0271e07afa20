"""An interrupt lands before a step, a catch-up or a swap, or after it."""

import contextlib
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_support import assert_identical, params_of, run, weights

import olu

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs Unix's timers")
ROWS = 300


@pytest.fixture
def interrupted():
    """A context that a timer interrupts at a random moment, as Ctrl-C would."""
    draw, count = random.Random(0), [0]
    former = signal.signal(signal.SIGALRM, signal.default_int_handler)

    def attempt(work, within):
        try:
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-6, within))
            work()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            count[0] += 1

    yield attempt
    signal.signal(signal.SIGALRM, former)
    assert count[0] > 20


def table(lazy):
    torch.manual_seed(0)
    model = torch.nn.Embedding(ROWS, 32, sparse=True, dtype=torch.float64)
    optimizer = olu.torch.AdamW(model, 0.05, weight_decay=0.3, ema=0.9)
    if lazy:
        olu.torch.lazy_embeddings(model, optimizer)
    return model, optimizer


def gradient(step):
    generator = torch.Generator().manual_seed(step)
    rows, values = torch.randint(ROWS, (1, 20), generator=generator), torch.ones(20, 32).double()
    return torch.sparse_coo_tensor(rows, values, (ROWS, 32), check_invariants=True)


def step(model, optimizer, number):
    model.weight.grad, optimizer.param_groups[0]["lr"] = gradient(number), 0.05 / (1 + number % 3)
    optimizer.step()


def assert_equals_a_calm_run(model, optimizer):
    calm = table(lazy=False)
    for number in range(int(optimizer.state[model.weight]["step"])):
        step(*calm, number)
    for mode in (True, False):
        optimizer.train(mode), calm[1].train(mode)
        torch.testing.assert_close(model.weight.data, calm[0].weight.data, rtol=1e-9, atol=1e-9)


def test_a_lazy_table(interrupted):
    model, optimizer = table(lazy=True)
    step(model, optimizer, 0)
    count, ids = optimizer.state[model.weight]["step"], torch.arange(0, ROWS, 3)
    for turn in range(400):
        interrupted(lambda: [step(model, optimizer, int(count)) for _ in range(3)], 1e-3)
        interrupted(lambda: model(ids), 1e-4)
        if turn % 10 == 0:
            interrupted(model.state_dict, 3e-4)
            interrupted(optimizer.eval, 1e-3)
            interrupted(optimizer.train, 1e-3)
            optimizer.train()
    assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled()
    assert_equals_a_calm_run(model, optimizer)


def test_a_step_of_several_batches_is_whole(interrupted):
    def make():
        params = weights() + weights(dtype=torch.float64)
        return run(olu.torch.AdamW(params, max_grad_norm=1.0), 1)

    optimizer, calm = make(), make()
    for _ in range(300):
        interrupted(lambda: [optimizer.step() for _ in range(5)], 2e-4)
    for _ in range(int(optimizer.state[params_of(optimizer)[0]]["step"]) - 1):
        calm.step()
    assert_identical(params_of(optimizer), params_of(calm))


def test_a_handler_runs_once_after_the_step_and_is_put_back():
    optimizer, seen = run(olu.torch.AdamW(weights()), 1), []

    class Signalling:
        def before_step(self, plan):
            signal.raise_signal(signal.SIGTERM)

        def after_step(self, plan):
            assert not seen

    def save(*_):
        seen.append(int(optimizer.state_dict()["state"][0]["step"]))

    former, optimizer.observer = signal.signal(signal.SIGTERM, save), Signalling()
    optimizer.step()
    assert signal.signal(signal.SIGTERM, former) is save and seen == [2]


def test_a_second_thread_reads_a_lazy_table():
    (model, optimizer), done = table(lazy=True), threading.Event()

    def read():
        while not done.wait(1e-4):
            with torch.no_grad():
                assert model(torch.arange(ROWS // 2)).isfinite().all()
                assert random.random() < 0.8 or model.weight.norm().isfinite()

    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        reader = stack.enter_context(ThreadPoolExecutor(1)).submit(read)
        stack.callback(done.set)
        for number in range(400):
            step(model, optimizer, number)
    reader.result()
    assert_equals_a_calm_run(model, optimizer)
