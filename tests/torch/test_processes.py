"""Threads, forks, and the kernels' cache on disk."""

import os
import shutil
import subprocess
import sys

from torch_support import needs_fork

import olu

# Each check runs in a new process with two threads, on enough coordinates to use both.
PRELUDE = """
import os, threading, torch, olu

def train(steps=20):
    param = torch.nn.Parameter(torch.zeros(400_000))
    param.grad = torch.ones(400_000)
    optimizer = olu.torch.OLU([param], olu.SGD(), 1.0)
    for _ in range(steps):
        optimizer.step()
    assert (param.detach().numpy() == -steps).all()
    return steps
"""

THREADS_AND_FORKS = """
from concurrent.futures import ThreadPoolExecutor

def count():
    with ThreadPoolExecutor(1) as pool:  # OpenMP keeps a count for each thread
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()

torch.set_num_threads(2)
with ThreadPoolExecutor(3) as pool:  # they compile at once, too
    assert list(pool.map(train, [300] * 3)) == [300] * 3
train()
assert count() == (2, 2)
torch.set_num_threads(1)
train()
assert count() == (1, 1)
torch.set_num_threads(2)

class Trains(torch.utils.data.Dataset):
    __len__ = lambda self: 4
    __getitem__ = lambda self, at: train(at + 1)

loader = torch.utils.data.DataLoader(Trains(), num_workers=2, multiprocessing_context="fork")
assert [train(int(steps)) for steps in loader] == [1, 2, 3, 4]
"""

EIGHT_AT_ONCE = """
import olu.kernels.cpu.launch, torch._dynamo  # imported once for all

children = []
for _ in range(8):
    if not (pid := os.fork()):
        torch.set_num_threads(1)
        train()
        os._exit(0)
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8

from numba.core import event
with event.install_recorder("numba:run_pass") as compiled:
    torch.set_num_threads(1)
    train()
assert not compiled.buffer, "what they cached was not found"
"""


def python(script, cwd=None, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "4"} | environment
    command = [sys.executable, "-c", PRELUDE + script]
    result = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


@needs_fork
def test_eight_processes_compile_at_once_and_then_threads_and_forks_run(tmp_path):
    python(EIGHT_AT_ONCE + THREADS_AND_FORKS, NUMBA_CACHE_DIR=str(tmp_path))


@needs_fork
def test_no_cache_folder_can_be_written_and_torch_has_no_openmp(tmp_path):
    shutil.copytree(olu.__path__[0], tmp_path / "olu", ignore=shutil.ignore_patterns("__pycache__"))
    # Numba tries three folders in turn, and not even root can make one where a file is.
    file = tmp_path / "olu" / "kernels" / "cpu" / "__pycache__"
    file.touch()
    script = f"assert olu.__path__ == [{str(tmp_path / 'olu')!r}]\n"
    script += f"import olu.kernels.cpu.threads as t; t._openmp = lambda: None\n{THREADS_AND_FORKS}"
    folders = {"NUMBA_CACHE_DIR": str(file), "XDG_CACHE_HOME": str(file)}
    python(script, tmp_path, **folders)
    assert not list(tmp_path.rglob("*.nbi"))


DAMAGED = """
import pathlib, olu.kernels.cpu.launch, olu.torch.sparse.batch, torch._dynamo

def in_a_child():
    if not (pid := os.fork()):
        torch.set_num_threads(1)
        train()
        olu.torch.sparse.rows.number_rows(torch.arange(3).numpy())
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

in_a_child()
for ending, damage in [
    ("nbi", lambda data: data[:20]),
    ("nbc", lambda data: data[: len(data) // 2]),
    ("nbc", lambda data: data[:300] + bytes(255 - x for x in data[300:-300]) + data[-300:]),
]:
    files = list(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob(f"*.{ending}"))
    damaged = [damage(file.read_bytes()) for file in files]
    for file, data in zip(files, damaged):
        file.write_bytes(data)
    in_a_child()
    assert files and all(file.read_bytes() != data for file, data in zip(files, damaged))
"""


def test_damaged_files_in_the_cache_are_rebuilt(tmp_path):
    python(DAMAGED, NUMBA_CACHE_DIR=str(tmp_path))


def test_float16_on_a_processor_that_cannot_convert_it():
    script = """
every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
for by in (0.0, 2.0**-25, 2.0**-11, 0.3, 16.0):
    param = every.clone()
    param.grad = torch.full_like(param, -1)
    olu.torch.OLU([param], olu.SGD(), by, rounding="nearest").step()
    torch.testing.assert_close(param, (every.float() + by).half(), rtol=0, atol=0, equal_nan=True)
for state in ("full", "8bit"):
    param = torch.ones(1000, dtype=torch.float16)
    param.grad = torch.ones_like(param)
    olu.torch.AdamW([param], 0.1, weight_decay=0, state=state, max_grad_norm=1).step()
    assert abs(param.double().mean() - 0.9) < 1e-4
"""
    python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@needs_fork
def test_forked_workers_may_use_numbas_threads_after_a_step():
    script = """
import numba, numpy
train()
olu.play(olu.SGD(), numpy.ones((1000, 1000)))

@numba.njit(parallel=True)
def total(count):
    result = 0
    for at in numba.prange(count):
        result += at
    return result

class Sums(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, at: total(100)

loader = torch.utils.data.DataLoader(Sums(), num_workers=1, multiprocessing_context="fork")
assert [int(x) for x in loader] == [4950]
"""
    python(script)
