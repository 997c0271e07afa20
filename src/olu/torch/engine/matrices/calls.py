"""The operations on stacks of matrices that kernels leave to torch, and so to its BLAS."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from olu import ops
from olu.compile.schedule.stages import Call

# From this side on, a CPU's symmetric product saves more than the copying of its triangle costs.
_SYMMETRIC_FROM, _STRIP = 512, 256


def bind(
    call: Call, results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor], needed: Any
) -> Callable[[], Any]:
    """`needed` has a flag for each matrix, or is None."""
    out, x = results[0], operands[0]
    run: Callable[[], Any]
    if call.op == "matmul":
        a, b = operands
        if not out.is_contiguous():  # it is stored as its transpose
            a, b, out = b.mT, a.mT, out.mT
        is_split = call.value and out.shape[-1] >= _SYMMETRIC_FROM and out.is_cpu
        run = _symmetric(a, b, out) if is_split else functools.partial(torch.bmm, a, b, out=out)
    elif call.op == "outer":
        run = functools.partial(torch.mul, *operands, out=out)
    elif call.op in ("broadcast", "transpose"):
        run = functools.partial(out.copy_, x)
    elif call.op.endswith(" along"):
        reduce: Callable = torch.sum if call.op == "sum along" else torch.amax
        run = functools.partial(reduce, x, call.value, True, out=out)
    else:
        run = functools.partial(_decompose, call.op.split(" and "), results, x, needed)
    return run if needed is None else lambda: needed.any() and run()


def _symmetric(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Callable[[], None]:
    """Compute the strips from the diagonal on, and mirror them. torch has no `syrk`."""
    size = out.shape[-1]
    height = -(-size // min(4, size // _STRIP))
    calls: list[Callable] = []
    for left, right, whole in zip(a, b, out, strict=True):
        for first in range(0, size, height):
            last = first + height
            strip = whole[first:last, first:]
            calls.append(functools.partial(torch.mm, left[first:last], right[:, first:], out=strip))
            calls.append(
                functools.partial(whole[last:, first:last].copy_, whole[first:last, last:].mT)
            )

    def run() -> None:
        for call in calls:
            call()

    return run


def _decompose(
    names: list[str], results: Sequence[torch.Tensor], x: torch.Tensor, needed: Any
) -> None:
    """Only the matrices that need it: the others hold whatever was last in that memory."""
    chosen = slice(None) if needed is None or needed.all() else torch.as_tensor(needed != 0)
    # MPS has no `eigh`, and its error would pass for a failure to converge.
    matrices = x[chosen] if x.is_cuda else x[chosen].cpu()
    factors = ops.qr(matrices) if names[0] in ("q", "r") else ops.eigh(matrices)
    for name, result in zip(names, results, strict=True):
        result[chosen] = factors[name in ("r", "eigenvectors")].to(x.device)
