"""A lowered program's arithmetic as a list of torch calls, which reuse a few temporaries."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from olu import ops
from olu.kernels.eager.shorter import shortened
from olu.kernels.program import Program

_INPUTS = "constant", "scalar", "array", "index"


def _flush(x: torch.Tensor, out: Any) -> torch.Tensor:
    info = torch.finfo(x.dtype)
    return torch.hardshrink(x, info.tiny * (1 - info.eps), out=out)


# Those that torch lacks, or has under another name. Only a value of scalars has `out=None`.
_PRIMITIVES: dict[str, Callable] = {
    "fma": lambda a, b, c, out: torch.addcmul(c, a, b, out=out),
    "flush": _flush,
    "finite": functools.partial(torch.nan_to_num, nan=0.0, posinf=0.0, neginf=0.0),
    "block_max": lambda x, out: x if out is None else out.copy_(ops.block_max(x)),
    "cast": lambda x, dtype, out: x.to(dtype) if out is None else out.copy_(x),
    "bitcast": lambda x, dtype, out: x.view(dtype),
    "equal": torch.eq,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
}


class Calls:
    """Computes the values at some positions of a program. `shortened` explains the two sets."""

    def __init__(
        self, program: Program, results: Sequence[int], ones: Set[int], positive: Set[int]
    ) -> None:
        instructions, place = shortened(program, ones, positive)
        self.results = [place[at] for at in results]
        # The last use of each value's memory. A bitcast has its argument's.
        last = dict.fromkeys(self.results, len(instructions))
        for at, (op, _, args, _) in reversed(list(enumerate(instructions))):
            for arg in args if at in last else ():
                last[arg] = max(last.get(arg, 0), last[at] if op == "bitcast" else at)
        self.inputs = {at: i for at in last if (i := instructions[at]).op in _INPUTS}
        self.last_read = max(
            (last[at] for at, i in self.inputs.items() if i.op == "array"), default=0
        )
        """The position from which on a call may write to the program's arrays."""
        self.dtypes: list[torch.dtype] = []  # of the temporaries
        self.slots: dict[int, int] = {}  # the temporary of each value that differs by coordinate
        self._calls, varying, free = [], set[int](), defaultdict[torch.dtype, list](list)
        ending = defaultdict[int, list](list)
        for at in sorted(last):
            op, name, args, _ = instructions[at]
            dtype = getattr(torch, name)
            for slot in ending.pop(at, ()):
                free[self.dtypes[slot]].append(slot)
            if op in ("array", "index") or not varying.isdisjoint(args):
                varying.add(at)
            if at in varying and op not in ("bitcast", "index"):
                # Arrays are gathered before the first call, so each needs a new temporary.
                is_new = op == "array" or not free[dtype]
                self.slots[at] = len(self.dtypes) if is_new else free[dtype].pop()
                self.dtypes += [dtype] * is_new
                ending[last[at]].append(self.slots[at])
            if op not in _INPUTS:
                function = _PRIMITIVES.get(op) or getattr(torch, op)
                is_cast = op in ("cast", "bitcast")
                self._calls.append(
                    (at, functools.partial(function, dtype=dtype) if is_cast else function, args)
                )

    def __call__(self, values: dict[int, Any], outs: Mapping[int, Any]) -> list[torch.Tensor]:
        """`values` has each of `inputs`, and `outs` memory for each of `slots`."""
        for at, function, args in self._calls:
            values[at] = function(*map(values.__getitem__, args), out=outs.get(at))
        return [values[at] for at in self.results]
