"""Bind a program to its tensors. Its tables of numbers stay on the host."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from olu.kernels.eager.bundles import Bundle, bundles
from olu.kernels.eager.calls import Calls
from olu.kernels.functions import lower
from olu.kernels.program import NEUTRAL, ROUND, Program, constant_value

JOB_SIZE = 2**20
"""Coordinates in a job, or in a bundle of short ones. It bounds the temporaries."""

_HOST, _NONE = torch.device("cpu"), frozenset[int]()
_TINY = float(np.finfo(np.float32).tiny)
_calls = functools.lru_cache(1024)(Calls)


class Launch:
    """A program that does not repeat. Each array's input has `tensors`, to index by a job's."""

    def __init__(self, program: Program, inputs: Mapping[Any, Any]) -> None:
        self._tables = [inputs[name] for name in program.tables]
        self._program = program = lower(program)
        self._results = tuple(at for *_, at in program.reductions + program.stores)
        self._scalars = {
            at: self._tables[i.value]
            for at, i in enumerate(program.instructions)
            if i.op == "scalar"
        }
        self._jobs: np.ndarray | None = None
        self._wanted, self._bundles = b"", list[Bundle]()

    @torch.no_grad()
    def __call__(self, jobs: np.ndarray, work: int) -> None:
        """With reductions, it waits once for the device."""
        program = self._program
        for name, kind, _ in program.reductions:
            self._tables[name][: len(jobs)] = NEUTRAL[kind]
        wanted = self._is_wanted(jobs)
        if jobs is not self._jobs or wanted.tobytes() != self._wanted:
            self._bundles = bundles(program, jobs, np.flatnonzero(wanted), JOB_SIZE)
            self._jobs, self._wanted = jobs, wanted.tobytes()
        size = max((bundle.size for bundle in self._bundles), default=0)
        filled, scratch = (
            functools.cache(_filled),
            functools.cache(functools.partial(_scratch, size)),
        )
        found = [self._run(bundle, filled, scratch) for bundle in self._bundles]
        if parts := [
            part for totals in zip(*found, strict=True) for some in totals for part in some
        ]:
            numbers = [number for bundle in self._bundles for number in bundle.numbers]
            totals = torch.cat(parts).numpy(force=True).reshape(-1, len(numbers))
            for (name, _, _), row in zip(program.reductions, totals, strict=True):
                self._tables[name][numbers] = row

    def _is_wanted(self, jobs: np.ndarray) -> np.ndarray:
        if self._program.when is None:
            return np.ones(len(jobs), bool)
        calls = _calls(self._program, (self._program.when,), _NONE, _NONE)
        values = {
            at: torch.from_numpy(self._scalars[at][jobs[:, ROUND]])
            if op == "scalar"
            else _constant(value, dtype, _HOST)
            for at, (op, dtype, _, value) in calls.inputs.items()
        }
        return calls(values, {})[0].expand(len(jobs)).numpy()

    def _run(self, bundle: Bundle, filled: Callable, scratch: Callable) -> list[list[torch.Tensor]]:
        """Returns each reduction's results, in parts."""
        program, values = self._program, {}
        numbers = {at: table[bundle.rounds] for at, table in self._scalars.items()}
        alike = {at: x[0] for at, x in numbers.items() if x.tobytes() == x[:1].tobytes() * len(x)}
        ones = frozenset(at for at, x in alike.items() if x == 1)
        calls = _calls(
            program, self._results, ones, frozenset(at for at, x in alike.items() if x >= _TINY)
        )

        views = {a: bundle.views(a, self._tables[a.name].tensors) for a in program.arrays}
        device = views[program.arrays[0]][0].device
        temporaries = scratch(calls, device)
        if temporaries and len(temporaries[0]) != bundle.size:
            temporaries = [memory[: bundle.size] for memory in temporaries]
        outs = {at: temporaries[slot] for at, slot in calls.slots.items()}
        for at, (op, dtype, _, value) in calls.inputs.items():
            if op == "array":
                # A result that is a mere copy must not change when another is stored.
                must_copy = calls.last_read == len(program.instructions)
                values[at] = bundle.load(value, views[value], outs[at], must_copy)
            elif op == "index":
                values[at] = bundle.positions(device)
            elif op == "constant":
                values[at] = _constant(value, dtype, device)
            elif at in alike:
                values[at] = filled(alike[at].tobytes(), dtype, device)
            else:
                values[at] = bundle.spread(numbers[at], device)
        stored = calls.results[len(program.reductions) :]
        for (array, _), at in zip(program.stores, stored, strict=True):
            if bundle.is_one_run and array.per == 1 and at >= calls.last_read and at in outs:
                outs[at] = views[array][0].view(outs[at].dtype)

        results = iter(calls(values, outs))
        totals = [list(bundle.reduced(kind, next(results))) for _, kind, _ in program.reductions]
        for array, _ in program.stores:
            bundle.store(array, views[array], next(results))
        return totals


def _scratch(size: int, calls: Calls, device: torch.device) -> list[torch.Tensor]:
    """The temporaries, from one allocation that all bundles use in turn."""
    room = size + -size % 64
    lengths = [room * dtype.itemsize for dtype in calls.dtypes]
    parts = torch.empty(sum(lengths), dtype=torch.uint8, device=device).split(lengths)
    return [part.view(dtype)[:size] for part, dtype in zip(parts, calls.dtypes, strict=True)]


def _filled(bits: bytes, dtype: str, device: torch.device) -> torch.Tensor:
    """A number on a device. Unlike a copy, this does not make the host wait."""
    return torch.full((), constant_value(dtype, bits), dtype=getattr(torch, dtype), device=device)


_constant = functools.lru_cache(1024)(_filled)
