"""A parameter as kernels see it: dense, real memory on this rank."""

import ctypes
import functools
import math
import mmap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from olu.kernels.axes import MATRIX, Axes
from olu.torch import _compat, distributed
from olu.torch.matrices import Matrices

_DTYPES = {
    torch.float64: "float64",
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}

FEW_COORDINATES = {"cpu": 2**19, "cuda": 2**24}
"""Up to this size, a pass over a table costs less than sorting out a sparse gradient's rows."""


class Allocator:
    """Makes the tensors of a state so that a step reaches them quickly.

    A step checks every tensor's header. Made `ahead` at a time, those lie together and not each
    on a page of its own. Large data gets Linux's huge pages, as NumPy's does and torch's does not.
    """

    def __init__(self, ahead: int) -> None:
        self._ahead, self._headers = min(ahead, 256), defaultdict[Any, list](list)

    def empty(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """With the shape, the device and the strides of a dense tensor."""
        if not (headers := self._headers[dtype, like.device]):
            headers += (torch.empty(0, dtype=dtype, device=like.device) for _ in range(self._ahead))
        tensor = headers.pop().resize_(like.numel()).as_strided_(like.shape, like.stride())
        if tensor.is_cpu and tensor.nbytes >= 4 * 2**20 and hasattr(mmap, "MADV_HUGEPAGE"):
            skip = -tensor.data_ptr() % mmap.PAGESIZE
            start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        return tensor

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        if (
            distributed.is_sharded(tensor)
            or tensor.layout is not torch.strided
            or not is_plain(tensor)
        ):
            return tensor.clone()
        return self.empty(tensor, tensor.dtype).copy_(tensor)


class LocalParameter:
    """One parameter. Its gradient and its state are laid out like `weight`, element for element."""

    def __init__(
        self,
        param: torch.Tensor,
        label: str,
        allocator: Allocator | None = None,
        matrices: Matrices | None = None,
    ) -> None:
        self.param, self.label, self.allocator = param, label, allocator or Allocator(1)
        self.local = local = distributed.local(param)
        if local.layout is not torch.strided or local.is_nested:
            raise TypeError(f"{label} has layout {local.layout}, and only dense weights can train")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{label} is a {type(local).__name__}, whose memory olu cannot reach")
        self.dtype = dtype_name(local, label)
        require_storage(local, label)
        # A slice with gaps, a lazily conjugated view, or a matrix whose axes lie in another order,
        # is stepped in a dense copy.
        self.matrices, order = matrices, matrices.order if matrices else None
        self.staged = not is_plain(local) or not (
            order is None or local.permute(order).is_contiguous()
        )
        if self.staged and any(
            n > 1 and s == 0 for n, s in zip(local.shape, local.stride(), strict=True)
        ):
            raise ValueError(f"{label} is an expanded view, whose elements share memory. Clone it.")
        self.dense = local
        if self.staged:
            self.dense = torch.empty_permuted(
                local.shape,
                order or list(range(local.ndim)),
                dtype=local.dtype,
                device=local.device,
            )
        self.weight = real(self.dense)
        self.size = self.weight.numel()
        self.shape = (*param.shape, *self.weight.shape[param.ndim :])  # over all ranks
        self.rows = False  # whether it can take sparse gradients as they are: the plan decides

    def new(self, dtype: torch.dtype) -> torch.Tensor:
        """Room for one value a coordinate."""
        return self.allocator.empty(self.weight, dtype)

    def part(self, axes: Axes | None) -> "LocalParameter":
        """A stand-in with the layout of a field that has these axes in each block."""
        if axes in (None, MATRIX) or self.matrices is None:
            return self
        like = self.weight.new_empty(self.matrices.state_shape(axes))
        return LocalParameter(like, self.label, self.allocator)

    def fits(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether a kernel can use a tensor as it is."""
        weight = self.weight
        if (tensor.dtype, tensor.device, tensor.layout) != (dtype, weight.device, torch.strided):
            return False
        if tensor.shape != weight.shape or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return False
        if tensor.stride() != weight.stride():
            axes = zip(tensor.shape, tensor.stride(), weight.stride(), strict=True)
            if not all(n < 2 or a == b for n, a, b in axes):
                return False
        is_virtual = tensor.is_neg() or _compat.is_zero_tensor(tensor)
        return not is_virtual and _has_storage(tensor, self.size)

    def conform(self, tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
        """This rank's part of a gradient or a state, copied only if it does not fit."""
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"the {what} of {self.label} must be a tensor, not {tensor!r:.40}")
        if tuple(tensor.shape) not in (self.shape, tuple(self.param.shape)) or (
            tensor.ndim + tensor.is_complex() != len(self.shape)
        ):
            raise ValueError(
                f"the {what} of {self.label} has shape {tuple(tensor.shape)}, not {self.shape}"
            )
        part = real(distributed.local_like(tensor, self.param).resolve_conj())
        if part.layout is not torch.strided:
            part = _dense(part, f"the sparse {what} of {self.label}")
        require_storage(part, f"the {what} of {self.label}")
        return part if self.fits(part, dtype) else self.new(dtype).copy_(part.detach())

    def wrap(self, part: torch.Tensor, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """A state as the user sees it: sharded like the parameter."""
        return distributed.wrap_like(part, self.param, self.shape if shape is None else shape)

    def like_param(self, part: torch.Tensor) -> torch.Tensor:
        """The same, but complex where the parameter is."""
        whole = torch.view_as_complex(part) if self.param.is_complex() else part
        return self.wrap(whole, tuple(self.param.shape))

    @functools.cached_property
    def extent(self) -> tuple[int, int]:
        """The addresses that the parameter's memory lies between."""
        start = self.local.data_ptr()
        return start, start + _span(self.local) * self.local.element_size()


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_small(table: torch.Tensor) -> bool:
    return table.numel() <= FEW_COORDINATES.get(table.device.type, 0)


def _dense(tensor: torch.Tensor, label: str) -> torch.Tensor:
    """Unlike `to_dense`, this checks the indices, and sums 16-bit values in float32."""
    if not tensor.is_sparse or tensor.sparse_dim() == 0:
        return tensor.to_dense()
    indices, values = (part(tensor) for part in _compat.sparse_parts)
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    if tensor.is_cpu:
        require_in_range(indices.numpy(force=True), tensor.shape, label)
    total = values.new_zeros(tensor.shape)
    if len(indices) == 1 and tensor.is_cpu:  # on a GPU, its order of sums varies
        return total.index_add_(0, indices[0], values)
    return total.index_put_(tuple(indices), values, accumulate=True)


def require_in_range(indices: np.ndarray, shape: Sequence[int], label: str) -> None:
    """`indices` has a row for each of the first axes."""
    if indices.size and (indices.min() < 0 or (indices.max(1) >= shape[: len(indices)]).any()):
        raise IndexError(f"{label} has an index out of range")


def home_of(param: LocalParameter) -> torch.device:
    """Where its per-tensor numbers live. They are float64, which some devices lack."""
    return param.weight.device if param.weight.is_cuda else torch.device("cpu")


def real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex number is a pair of real ones."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in memory order, as a view."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def dtype_name(tensor: torch.Tensor, label: str) -> str:
    dtype = tensor.dtype.to_real()
    if dtype not in _DTYPES:
        raise TypeError(f"{label} is {tensor.dtype}; olu trains {', '.join(_DTYPES.values())}")
    return _DTYPES[dtype]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the elements, as they are, fill one run of memory in some order of the axes."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return all(s == math.prod(n for _, n in axes[:at]) for at, (s, _) in enumerate(axes))


def require_storage(tensor: torch.Tensor, label: str) -> None:
    if not tensor.numel() or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return
    if not _has_storage(tensor, _span(tensor)):
        raise RuntimeError(f"the memory of {label} has been freed or shrunk")


def _has_storage(tensor: torch.Tensor, span: int) -> bool:
    needed = (int(tensor.storage_offset()) + span) * tensor.element_size()
    return not span or tensor.untyped_storage().nbytes() >= needed


def _span(tensor: torch.Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
