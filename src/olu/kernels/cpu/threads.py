"""Run a kernel on several threads: torch's own OpenMP threads, or else a pool of ours.

Numba's threads are never started. Once they have been, a forked child that uses them, such as a
`DataLoader` worker with Numba code of its own, is killed.
"""

import ctypes
import functools
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numba

_MOST: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
# Coordinates that repay waking a thread. OpenMP's are still spinning after torch's last call.
_OPENMP_WORK, _POOL_WORK = 24_576, 131_072


def _after_fork() -> None:
    global _MOST
    _MOST = 1  # a child has none of its parent's threads, and would wait for them for ever


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def worth(work: int, jobs: int) -> int:
    """How many threads to use for so many coordinates, in so many jobs."""
    if work < 2 * _OPENMP_WORK:
        return 1
    torch = sys.modules.get("torch")
    least = _OPENMP_WORK if torch and _openmp() else _POOL_WORK
    return min(jobs, work // least, _MOST, torch.get_num_threads() if torch else _MOST)


def run(kernel: Any, frame: int, workers: int) -> None:
    """Call `kernel(frame)` on each of so many threads, and return when all have."""
    if "torch" in sys.modules and (parallel := _openmp()):
        # All of torch's: GNU OpenMP ends the threads that a smaller team leaves out.
        return parallel(kernel, frame, min(_MOST, sys.modules["torch"].get_num_threads()), 0)
    others: list[Future] = []
    try:
        others += (_pool().submit(kernel, frame) for _ in range(workers - 1))
        kernel(frame)
    finally:  # also after Ctrl-C: the caller may free the memory next
        for other in others:
            other.cancel() or other.result()


@functools.cache
def _openmp() -> Any:
    """The entry to the OpenMP library that torch loaded. GNU's and LLVM's both have this one."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    if hasattr(os, "register_at_fork") and hasattr(library, "omp_pause_resource_all"):
        # End its threads before a fork, or any use of OpenMP in the child would wait for them.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, 1))
    if parallel := getattr(library, "GOMP_parallel", None):
        parallel.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST, "olu")
