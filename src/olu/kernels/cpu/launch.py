"""Compile a program for the CPU, and bind it to its tables."""

import ctypes
import functools
import hashlib
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from olu.kernels.cpu import cache, loops, strips, threads, vectors
from olu.kernels.functions import lower
from olu.kernels.program import Program

JOB_SIZE = 16_384
"""Coordinates in a job: enough to hide its set-up, and few enough to share out evenly."""

_SIGNATURE = numba.void(numba.int64)


class Launch:
    """A program bound to its tables, which are NumPy arrays. Refill them, and call again."""

    def __init__(
        self, program: Program, tables: Mapping[Any, np.ndarray], stride: int = 0, keep: Any = None
    ) -> None:
        lowered = lower(program, vectors.CONVERTS_FLOAT16)
        self._kernel = compile_kernel(lowered)
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self._kernel.address)
        bound = [tables[program.tables[at]] for at in lowered.tables]
        self._keep = keep, bound  # the frame has only their addresses
        self._frame = np.array([0, 0, 0, 0, stride, *(table.ctypes.data for table in bound)])
        self._address, self._cells = self._frame.ctypes.data, self._frame.data
        self._jobs: np.ndarray | None = None

    def __call__(self, jobs: np.ndarray, work: int) -> None:
        """Run the jobs. `work` is about how many coordinates they visit, over all their rounds."""
        cells, count = self._cells, len(jobs)
        if jobs is not self._jobs:
            self._jobs, cells[loops.JOBS], cells[loops.LAST] = jobs, jobs.ctypes.data, count
        cells[loops.CLAIMED] = 0
        if count > 1 and (workers := threads.worth(work, count)) > 1:
            cells[loops.RUN] = max(1, count // (32 * workers))  # a slow thread holds nobody up
            threads.run(self._call, self._address, workers)
        else:
            cells[loops.RUN] = count
            self._call(self._address)


def _kernel(frame: int) -> None:
    run_jobs(frame)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def compile_kernel(program: Program) -> Any:
    """The C function that runs a lowered program. Threads may call it with one frame at once."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        loops.JobLoop(builder, program, args[0]).emit()
        return context.get_dummy_value()

    @intrinsic
    def run_jobs(context: Any, frame: Any) -> tuple[Any, Callable]:
        return _SIGNATURE, emit

    # Numba names a function's cache files after it. With a name of its own for each program and
    # processor, processes that compile at the same time never write different code to one file.
    text = repr((program, _generator_digest(), cache.PROCESSOR, strips.shape_for(program)))
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    function = types.FunctionType(_kernel.__code__, {"__name__": __name__, "run_jobs": run_jobs})
    function.__name__ = function.__qualname__ = name
    return cache.cfunc(function, _SIGNATURE)


@functools.cache
def _generator_digest() -> str:
    """Numba notices edits to this file only, and its neighbours shape the kernels too."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
