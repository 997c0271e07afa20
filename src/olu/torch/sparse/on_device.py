"""Sort out a sparse gradient's rows on its device, so that the host need not wait for it.

The host cannot know how many rows are distinct. So there is a job for every id, and those of
repeated ids are empty.
"""

import math
from typing import Any

import torch

from olu.kernels.program import COUNT, END, JOB_WIDTH, ROUND, START, STREAM
from olu.torch import _compat


def coalesce(
    gradient: torch.Tensor, dtype: torch.dtype, unit: int, zeros: int, label: str
) -> tuple[torch.Tensor, int, torch.Tensor]:
    """A COO gradient's sorted rows, their width, and their sums followed by `zeros` zeros.

    A repeated row has its sum at its first place. Rows are joined until `unit` divides their width.
    """
    indices, values = (part(gradient) for part in _compat.sparse_parts)
    ids, width = indices.new_zeros(len(values)), math.prod(gradient.shape[len(indices) :])
    for size, index in zip(gradient.shape, indices, strict=False):
        inside = index.clamp(0, size - 1)
        message = f"the sparse gradient of {label} has an index out of range"
        _compat.assert_on_device((inside == index).all(), message)
        ids = ids * size + inside
    joined = unit // math.gcd(width, unit)
    rows = (ids // joined).sort().values
    sums = values.new_zeros(len(ids) * joined * width + zeros, dtype=dtype)
    places = torch.searchsorted(rows, ids // joined) * joined + ids % joined
    # Unlike `index_add_`, this adds in the same order every time.
    sums[:-zeros].view(-1, width).index_put_(
        (places,), values.detach().to(dtype).reshape(-1, width), accumulate=True
    )
    return rows, joined * width, sums


def is_first(rows: torch.Tensor) -> torch.Tensor:
    """Of sorted rows, the ones that do not repeat the one before."""
    return rows.diff(prepend=rows[:1] - 1) != 0 if len(rows) else rows != 0


def row_jobs(
    rows: torch.Tensor, wanted: torch.Tensor, width: int, size: int, rounds: Any = None
) -> torch.Tensor:
    """As `rows.row_jobs`, but empty where a row is not `wanted`. `rounds` is a first and an end."""
    offsets = torch.arange(0, width, size, device=rows.device)
    jobs = rows.new_zeros(len(rows), len(offsets), JOB_WIDTH)
    jobs[..., START] = rows[:, None] * width + offsets
    jobs[..., STREAM] = torch.arange(len(rows), device=rows.device)[:, None] * width + offsets
    jobs[..., COUNT] = (width - offsets).clamp(max=size)
    if rounds:
        jobs[..., ROUND], jobs[..., END] = rounds[0][:, None], rounds[1]
    return jobs.mul_(wanted[:, None, None]).view(-1, JOB_WIDTH)


def all_jobs(rows: torch.Tensor, width: int, total: int, size: int) -> torch.Tensor:
    """Jobs for all coordinates. Those of other rows stream the zeros after the sums."""
    grid = torch.arange(0, total + size, size, device=rows.device)
    cuts = torch.cat([grid, rows * width, (rows + 1) * width]).clamp_(max=total).sort().values
    starts, listed = cuts[:-1], torch.cat([rows, rows.new_full((1,), total + 1)])
    places = torch.searchsorted(listed, starts // width)
    jobs = rows.new_zeros(len(starts), JOB_WIDTH)
    jobs[:, START], jobs[:, COUNT] = starts, cuts.diff()
    is_listed = listed[places] == starts // width
    jobs[:, STREAM] = (places * width + starts % width).where(is_listed, len(rows) * width)
    return jobs
