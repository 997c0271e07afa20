"""A sparse gradient as distinct rows, on the CPU."""

import math

import numpy as np
import torch

from olu.torch import _compat
from olu.torch.parameters import require_in_range
from olu.torch.sparse.rows import add_rows, number_rows


def coalesce(
    gradient: torch.Tensor, dtype: torch.dtype, unit: int, zeros: int, label: str
) -> tuple[np.ndarray, int, torch.Tensor]:
    """A COO gradient's distinct rows, their width, and their sums followed by `zeros` zeros.

    The width is a multiple of `unit`. Where the gradient's is not, rows are runs of `unit`.
    """
    listed, values = (part(gradient) for part in _compat.sparse_parts)
    leading, indices = gradient.shape[: gradient.sparse_dim()], listed.numpy(force=True)
    require_in_range(indices, leading, f"the sparse gradient of {label}")
    ids = indices[0] if len(leading) == 1 else np.ravel_multi_index(tuple(indices), leading)
    width = math.prod(gradient.shape[len(leading) :])
    values = values.detach().to(dtype).reshape(len(ids), width).contiguous()

    rows, places = number_rows(np.ascontiguousarray(ids))
    sums = values.new_empty(len(rows) * width + zeros)
    by_row, after = sums[: len(rows) * width].view(-1, width), sums[len(rows) * width :]
    after.zero_()
    add_rows(values.numpy(), places, by_row.numpy())
    if width % unit == 0:
        return rows, width, sums

    positions = (rows[:, None] * width + np.arange(width)).reshape(-1)
    runs, places = number_rows(positions // unit)
    regrouped = sums.new_zeros(len(runs) * unit + zeros)
    regrouped[torch.from_numpy(places * unit + positions % unit)] = by_row.reshape(-1)
    return runs, unit, regrouped
