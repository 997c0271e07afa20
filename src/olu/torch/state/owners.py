"""The state of a sharded matrix, which lives whole on one rank: its owner.

The others keep the same keys with empty tensors. In a checkpoint each rank has its own rows.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from olu.compile.step import TRAINING_WEIGHT
from olu.torch import distributed
from olu.torch.groups import Group, labelled
from olu.torch.parameters import Allocator, LocalParameter


def is_owned(param: torch.Tensor, group: Group) -> bool:
    return group.rule.is_matrix and bool(distributed.peers(param))


def owners(
    param_groups: Sequence[Mapping[str, Any]], groups: Sequence[Group], known: Mapping[Any, Any]
) -> dict[torch.Tensor, tuple[Any, int]]:
    """For each matrix that ranks share, their process group and the rank in it that steps it.

    Each goes to the rank with the least work so far, so later parameters move no earlier one.
    """
    found, work = {}, defaultdict[Any, dict[int, float]](dict)
    for number, param, label in labelled(param_groups):
        group = groups[number]
        ranks = known[param].replicas if param in known and not group.rule.sums_over_all else None
        ranks = distributed.peers(param)[0][0] if is_owned(param, group) else ranks
        if (
            ranks is None
            or (ranks.size() == 1 and not distributed.is_sharded(param))
            or not group.rule.is_matrix
        ):
            continue
        done = work[ranks] = work[ranks] or dict.fromkeys(range(ranks.size()), 0.0)
        found[param] = ranks, (owner := min(done, key=done.__getitem__))
        blocks = group.matrices(param, label).blocks  # type: ignore[union-attr]
        done[owner] += sum(math.prod(block.shape) * min(block.shape) for block in blocks)
    return found


def whole(
    param: Any, label: str, group: Group, allocator: Allocator, memory: torch.Tensor | None = None
) -> LocalParameter:
    """A stand-in for a sharded parameter, as its owner sees it."""
    if memory is None:
        memory = distributed.local(param).new_empty(param.shape)
    return LocalParameter(memory, label, allocator, group.matrices(param, label))


def emptied(state: Mapping[str, Any], words: Any, like: torch.Tensor) -> dict[str, Any]:
    """What the other ranks keep."""
    return {**state, **{name: distributed.local(like).new_empty(0) for name in words}}


def gathered(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, whole. All ranks must call it."""
    return {
        name: value.full_tensor()
        if distributed.is_sharded(value) and name != TRAINING_WEIGHT
        else value
        for name, value in stored.items()
    }


def exported(param: Any, state: Mapping[str, Any], ranks: Any, owner: int) -> dict[str, Any]:
    """The owner's state, cut by rows for a checkpoint. All ranks must call it."""
    is_owner, device = ranks.rank() == owner, distributed.device_of(param)
    plain = (k for k, v in state.items() if type(v) is torch.Tensor and k not in _EVERY_RANKS)
    about: list[Any] = [{name: (state[name].shape, state[name].dtype) for name in plain}]
    torch.distributed.broadcast_object_list(about, group=ranks, group_src=owner)
    result = dict(state)
    for name, (shape, dtype) in about[0].items():
        value = (
            state[name].to(device).contiguous()
            if is_owner
            else torch.empty(shape, dtype=dtype, device=device)
        )
        torch.distributed.broadcast(value, group=ranks, group_src=owner)
        result[name] = distributed.cut_like(value, param) if value.ndim else value
    return result


_EVERY_RANKS = "buffer_average", "buffer_mass", "training_buffers"
