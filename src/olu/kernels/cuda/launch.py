"""Compile a program with Triton, which caches it on disk, and bind it to its tables."""

import functools
import hashlib
import linecache
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from olu.kernels.cuda.source import source
from olu.kernels.functions import lower
from olu.kernels.program import JOB_WIDTH, Array, Program, assemble

JOB_SIZE = 8192
"""Coordinates in a job: few enough that a small model fills a GPU. A job is 56 bytes of table."""

LANES, PER_THREAD = 512, 4
"""Coordinates in a strip, and those of one thread: a 16-byte word of float32."""


def launch_options(program: Program, lanes: int) -> dict[str, Any]:
    lanes = 1 if program.narrow else lanes
    warps = max(1, lanes // (32 * PER_THREAD))
    tail = min(lanes, 32 * warps)  # a coordinate for each thread
    # Without fusion a rule rounds alike in every kernel that it is part of.
    return {"LANES": lanes, "TAIL": tail, "num_warps": warps, "enable_fp_fusion": False}


class Launch:
    """A program bound to its tables, which are tensors on one device."""

    def __init__(
        self,
        program: Program,
        tables: Mapping[Any, torch.Tensor],
        stride: int = 0,
        lanes: int = 0,
        keep: Any = None,
    ) -> None:
        lowered = lower(program)
        self._tables = [tables[program.tables[at]] for at in lowered.tables]
        self._keep = keep  # whatever owns the memory that the tables point to
        self._device, options = self._tables[0].device, launch_options(program, lanes or LANES)
        self._kernel, self._options = compile_kernel(lowered), options
        self._arguments: tuple = (stride, *self._tables)
        # Triton builds and loads a kernel at its first launch. With an empty one, any failure comes
        # now, before a step has changed anything.
        jobs = self._tables[0].new_empty((0, JOB_WIDTH), dtype=torch.int64)
        with torch.cuda.device(self._device if jobs.is_cuda else -1):
            built = self._kernel[(0,)](jobs, *self._arguments, **options)
        if jobs.is_cuda:  # and not Triton's interpreter
            # Looking the kernel up by its arguments would cost several times the launch itself.
            addresses = (table.data_ptr() for table in self._tables)
            self._kernel, self._options = built, {}
            self._arguments = (stride, *addresses, options["LANES"], options["TAIL"])

    def __call__(self, jobs: torch.Tensor, work: int) -> None:
        """Queue the jobs on their device's current stream."""
        if not (count := jobs.shape[0]):
            return
        if jobs.is_cuda and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):  # Triton launches on the current one
                return self(jobs, work)
        self._kernel[count, 1, 1](jobs, *self._arguments, **self._options)


def check(device: torch.device) -> None:
    """Raise if Triton cannot build and load a kernel here, as for want of a C compiler."""
    array = Array("cell", "float32")
    addresses = torch.empty(0, dtype=torch.int64, device=device)
    Launch(assemble({array: array.read() + 1}, narrow=True), {array.name: addresses})


@functools.cache
def compile_kernel(program: Program) -> Any:
    """The Triton function for a lowered program."""
    text = source(program)
    # Triton reads a kernel's source back through `inspect`, which looks in `linecache`.
    filename = f"olu-kernel-{hashlib.sha256(text.encode()).hexdigest()[:32]}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(text, filename, "exec"), namespace)
    # Triton would otherwise build anew for each pattern of alignment among the tables.
    arguments = list(range(2 + len(program.tables)))
    return triton.jit(namespace["kernel"], do_not_specialize=arguments)
