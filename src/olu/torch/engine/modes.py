"""Swap the weights to evaluate into the model, and out again. Each needs a plan that is held."""

from collections.abc import Mapping
from typing import Any

import torch

from olu.compile.step import TRAINING_WEIGHT
from olu.step.update import has_own_output
from olu.torch import _compat, distributed
from olu.torch.engine.plan import Plan
from olu.torch.state.adopt import restart_output


def to_eval(plan: Plan, state: Mapping[Any, Any]) -> dict[int, int]:
    """Returns each swapped parameter's version, by its id."""
    params = [
        p for b in plan.batches if has_own_output(b.step.options, b.step.rule) for p in b.params
    ]
    spares = [param.detach().clone() for param in params]  # first: memory may run out
    distributed.drop_gathered_copies(params)
    plan.put_output()
    for param, spare in zip(params, spares, strict=True):
        state[param][TRAINING_WEIGHT] = spare
    return {id(param): _compat.version_of(param) for param in params}


def to_train(plan: Plan, state: Mapping[Any, Any], versions: Mapping[int, int]) -> bool:
    """Put the training weights back, but keep any that the user has written meanwhile.

    Writes through `.data` move no version, and loading a checkpoint moves all. So the weights are
    also compared with what `eval()` gives. True if all were written.
    """
    members = [(b, m) for b in plan.batches for m in b.members]
    members = [(b, m) for b, m in members if TRAINING_WEIGHT in state[m.param.param]]
    params = [member.param.param for _, member in members]
    moved = [id(p) in versions and versions[id(p)] != _compat.version_of(p) for p in params]
    spares = [state[param][TRAINING_WEIGHT] for param in params]
    found = [param.detach().clone() for param in params]
    distributed.drop_gathered_copies(params)
    for param, spare in zip(params, spares, strict=True):
        param.detach().copy_(spare)
    plan.put_output(only={id(param) for param in params})
    written = 0
    for (batch, member), was_moved, spare, now in zip(members, moved, spares, found, strict=True):
        param = member.param.param
        is_written = was_moved
        if has_own_output(batch.step.options, batch.step.rule):
            differs = _differs(*map(distributed.local, (now, param.detach(), spare))) | was_moved
            is_written = bool(distributed.reduce_over(differs.float(), batch.peers, "max"))
        param.detach().copy_(now if is_written else spare)
        del state[param][TRAINING_WEIGHT]
        if is_written:
            restart_output(state[param], batch.step, member.group)
            written += 1
    return written == len(members)


def _differs(found: torch.Tensor, expected: torch.Tensor, training: torch.Tensor) -> torch.Tensor:
    """By more than rounding: a checkpoint may have come from another device, format or dtype."""
    if not found.numel():
        return found.new_zeros((), dtype=torch.bool)
    training = training.to(expected.device)
    rounding = 2 * max(torch.finfo(x.dtype).eps for x in (found, training))
    slack = 1e-3 * (expected - training).abs().nan_to_num(0, 0).max()
    return ((found - expected).abs() > rounding * expected.abs() + slack).any() | (
        found.isfinite() != expected.isfinite()
    ).any()
