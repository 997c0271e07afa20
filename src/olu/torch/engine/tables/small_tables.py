"""Make a small table's sparse gradient dense on the CPU, sooner than torch's calls do."""

import numpy as np
import torch

from olu.kernels.cpu.cache import njit
from olu.torch import _compat
from olu.torch.parameters import LocalParameter, is_small, require_in_range


class DenseRows:
    """Room for one parameter's gradient, which is zero but for the rows of the last one."""

    def __init__(self, param: LocalParameter) -> None:
        self._label, self._ids = param.label, np.arange(0)
        self._dense = param.new(param.weight.dtype).zero_()
        self._rows = self._dense.numpy().reshape(len(self._dense), -1)

    @staticmethod
    def takes(param: LocalParameter, gradient: torch.Tensor) -> bool:
        weight = param.weight
        return (
            weight is param.param
            and weight.is_cpu
            and weight.is_contiguous()
            and param.dtype in ("float32", "float64")
            and param.size > 0
            and is_small(weight)
            and (gradient.shape, gradient.dtype) == (weight.shape, weight.dtype)
            and gradient.is_cpu
            and gradient.sparse_dim() == 1
        )

    def of(self, gradient: torch.Tensor) -> torch.Tensor:
        """It is valid until the next call."""
        ids, values = (part(gradient).numpy(force=True) for part in _compat.sparse_parts)
        ids = ids[0].copy()
        values = np.ascontiguousarray(values).reshape(len(ids), self._rows.shape[1])
        _clear(self._rows, self._ids)
        self._ids = ids
        if not _add(self._rows, ids, values):  # only then: the check takes as long as the sum
            require_in_range(ids[None], gradient.shape, f"the sparse gradient of {self._label}")
        return self._dense


@njit
def _clear(rows: np.ndarray, ids: np.ndarray) -> None:
    for row in ids:
        if 0 <= row < len(rows):
            rows[row] = 0


@njit
def _add(rows: np.ndarray, ids: np.ndarray, values: np.ndarray) -> bool:
    """False at an id out of range."""
    for at, row in enumerate(ids):
        if not 0 <= row < len(rows):
            return False
        total, term = rows[row], values[at]
        for column in range(len(term)):
            total[column] += term[column]
    return True
