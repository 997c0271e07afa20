"""The back end for other devices, such as MPS: a program's instructions as torch calls."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from olu import ops
from olu.kernels.functions import lower
from olu.kernels.program import NEUTRAL, Program, constant_value

JOB_SIZE = 2**22
"""Coordinates in a job, which bounds the temporaries."""

_PRIMITIVES: dict[str, Callable] = {
    "fma": ops.fma,
    "flush": ops.flush,
    "block_max": ops.block_max,
    "equal": torch.eq,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
}


def evaluate(
    program: Program, inputs: Mapping[Any, Any], device: torch.device, positions: range
) -> list[torch.Tensor]:
    """Every instruction's value. Inputs are numbers, or flat tensors with a value a coordinate."""
    values: list[torch.Tensor] = []
    for instruction in program.instructions:
        op, args = instruction.op, [values[at] for at in instruction.args]
        dtype = getattr(torch, instruction.dtype)
        if dtype is torch.float64 and device.type == "mps":  # which has no float64
            dtype = torch.float32
        if op == "constant":
            value = torch.full(
                (), constant_value(instruction.dtype, instruction.value), dtype=dtype, device=device
            )
        elif op in ("array", "scalar"):
            name = instruction.value.name if op == "array" else instruction.value
            value = torch.as_tensor(inputs[name], dtype=dtype, device=device)
        elif op == "index":
            value = torch.arange(positions.start, positions.stop, device=device).to(dtype)
        elif op in ("cast", "bitcast"):
            value = args[0].to(dtype) if op == "cast" else args[0].view(dtype)
        else:
            value = (_PRIMITIVES.get(op) or getattr(torch, op))(*args)
        values.append(value)
    return values


class Launch:
    """A program that does not repeat, bound to a list of tensors for each array."""

    def __init__(self, program: Program, inputs: Mapping[Any, Any]) -> None:
        self._tables = [inputs[name] for name in program.tables]
        self._program = program = lower(program)
        when = program.when
        condition = program.instructions[: 0 if when is None else when + 1]
        self._condition = Program(condition, (), (), None, None, None, False, False)

    def __call__(self, jobs: np.ndarray, work: int) -> None:
        program = self._program
        for number, (tensor, start, count, _, row, _) in enumerate(jobs.tolist()):
            inputs = {name: self._tables[name][row].item() for name in program.scalars}
            for name, kind, _ in program.reductions:
                self._tables[name][number] = NEUTRAL[kind]
            if not all(evaluate(self._condition, inputs, torch.device("cpu"), range(0))[-1:]):
                continue
            views = {}
            for array in program.arrays:
                whole = self._tables[array.name].tensors[tensor].detach()
                whole = whole.as_strided((whole.numel(),), (1,)).view(getattr(torch, array.dtype))
                views[array] = view = whole[start // array.per : -(-(start + count) // array.per)]
                inputs[array.name] = view.repeat_interleave(array.per)[:count]
            values = evaluate(program, inputs, view.device, range(start, start + count))
            for array, at in program.stores:
                views[array].copy_(values[at].expand(count)[:: array.per])
            for name, kind, at in program.reductions:
                self._tables[name][number] = getattr(values[at].expand(count), kind)().item()
