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
    return tuple((mesh.get_group(axis), device_of(param)) for axis in cuts)


def device_of(param: Any) -> torch.device:
    """This rank's device in a parameter's mesh. Its part may be offloaded to the CPU."""
    own, kind = local(param).device, param.device_mesh.device_type
    return own if own.type == kind else torch.device(kind, torch.accelerator.current_device_index())


def reduce_over(value: torch.Tensor, groups: tuple[Any, ...], kind: str = "sum") -> torch.Tensor:
    """Reduce over the process groups that `peers` gave."""
    for group, device in groups:
        value = value.to(device, copy=True)
        torch.distributed.all_reduce(
            value, getattr(torch.distributed.ReduceOp, kind.upper()), group
        )
    return value


def drop_gathered_copies(params: Iterable[Any]) -> None:
    """FSDP2 keeps some after a forward pass with no backward, and would not see new weights."""
    if any(map(is_sharded, params)):
        for module in _compat.fsdp_modules():  # those of other models only gather theirs again
            module.reshard()


# Each of these gives an optimizer only a part of the gradients, as plain tensors.
_PARTITIONERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeed's ZeRO",
    "deepspeed.runtime.zero.stage3": "DeepSpeed's ZeRO",
    "deepspeed.runtime.bf16_optimizer": "DeepSpeed's BF16_Optimizer",
    "deepspeed.runtime.pipe.engine": "DeepSpeed's pipeline",
    "fairscale.optim.oss": "FairScale's OSS",
    "megatron.core.optimizer.distrib_optimizer": "Megatron's DistributedOptimizer",
    "megatron.core.optimizer.optimizer": "Megatron's optimizers",
}


def partitioner(params: Iterable[Any] = ()) -> str | None:
    """The name of a known wrapper that hides a part of the model from the caller."""
    found = [
        _PARTITIONERS[frame.f_globals["__name__"]] for frame in _compat.callers(*_PARTITIONERS)
    ]
    for param in params:
        found += ["FullyShardedDataParallel"] * _compat.is_flattened(param)
        found += ["DeepSpeed's ZeRO"] * hasattr(param, "ds_id")
    return found[0] if found else None


def refuse_clipping(wrapper: str | None) -> None:
    if wrapper:
        raise ValueError(
            f"max_grad_norm cannot see all gradients under {wrapper}. Clip with that wrapper's own "
            "option, or with clip_grad_norm_ on the whole model."
        )


def as_peers(group: Any, device: torch.device) -> tuple[Any, ...]:
    """A user's process group in the form of `peers`, for tensors that are on this device."""
    if group is None:
        return ()
    is_nccl = torch.distributed.get_backend(group) == "nccl"
    return ((group, "cuda" if is_nccl and device.type != "cuda" else device),)
