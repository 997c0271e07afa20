"""What the optimizer needs to know about DTensors, as FSDP2 and tensor parallelism make them."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from olu.torch import _compat


def is_running() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part."""
    return _compat.local_tensor(tensor) if is_sharded(tensor) else tensor


def local_like(tensor: Any, param: Any) -> torch.Tensor:
    """This rank's part of a gradient or a state, when it is cut up as the parameter is."""
    if not is_sharded(param):
        return local(tensor)
    if not is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    elif tensor.placements != param.placements:
        tensor = tensor.redistribute(param.device_mesh, param.placements)
    return local(tensor)


def wrap_like(part: torch.Tensor, param: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """A rank's part as a tensor of the global `shape`, cut up as the parameter is."""
    if not is_sharded(param):
        return part
    stride = torch.empty(shape, device="meta").stride()
    wrapped = type(param).from_local(
        part, param.device_mesh, param.placements, shape=torch.Size(shape), stride=stride
    )
    _compat.set_local_tensor(wrapped, part)  # `from_local` moves an offloaded part to the device
    return wrapped


def offset(param: Any) -> int:
    """The position of this rank's first element in the whole parameter."""
    if not is_sharded(param):
        return 0
    return sum(at * step for at, step in zip(_compat.corner(param), param.stride(), strict=False))


def is_cut_by_rows(param: Any) -> bool:
    """Whether each rank holds whole rows."""
    return not is_sharded(param) or all(getattr(p, "dim", 0) == 0 for p in param.placements)


def peers(param: Any) -> tuple[Any, ...]:
    """The process groups over which a parameter's parts add up to the whole."""
    if not is_sharded(param):
        return ()
    mesh = param.device_mesh
    cuts = (axis for axis, placement in enumerate(param.placements) if not placement.is_replicate())
    return tuple((mesh.get_group(axis), mesh.device_type) for axis in cuts)


def reduce_over(value: torch.Tensor, groups: tuple[Any, ...], kind: str = "sum") -> torch.Tensor:
    """Reduce over the process groups that `peers` gave."""
    for group, device_type in groups:
        value = value.to(device_type, copy=True)
        torch.distributed.all_reduce(
            value, getattr(torch.distributed.ReduceOp, kind.upper()), group
        )
    return value


def drop_gathered_copies(params: Iterable[Any]) -> None:
    """FSDP2 keeps some after a forward pass with no backward, and would not see new weights."""
    if any(map(is_sharded, params)):
        for module in _compat.fsdp_modules():  # those of other models only gather theirs again
            module.reshard()
