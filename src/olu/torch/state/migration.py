"""Open what format 1 stored. `convert` turns Adam's ratio and scale into torch's moments."""

import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from olu.step.options import FIELDS, OURS
from olu.torch.groups import NOTE, Group, Learners, labelled
from olu.torch.parameters import LocalParameter, home_of
from olu.torch.state.adopt import adopt, step_of

# A learner's field with one of these names was stored with a trailing underscore.
_ONCE_RESERVED = (
    "exp_avg", "exp_avg_sq", "lr", "weight_decay", "ema", "max_grad_norm", "sign", "seed",
)  # fmt: skip

# Its pickles name this class as the one that makes a parameter's state.
sys.modules["olu.torch.entry"] = types.ModuleType("olu.torch.entry")
vars(sys.modules["olu.torch.entry"])["Entry"] = dict


def of_state(stored: Mapping[str, Any], group: Group) -> dict[str, Any]:
    renamed = {f"{name}_": name for name in _ONCE_RESERVED if name in group.rule.kinds}
    return {renamed.get(name, name): value for name, value in stored.items()}


@torch.no_grad()
def of_pickle(pickled: Mapping[str, Any], version: int, with_learner: bool) -> dict[str, Any]:
    """An optimizer's attributes as they are pickled today."""
    attributes = dict(pickled)
    if (learner := attributes.pop("learner", None)) is None:
        return attributes
    defaults, groups, state = (attributes[name] for name in ("defaults", "param_groups", "state"))
    defaults |= {name: field.default for name, field in FIELDS.items() if name not in defaults}
    if with_learner:
        defaults["learner"] = learner
        defaults.pop("differentiable", None)
    learners, given = Learners(learner), {name: defaults[name] for name in OURS}
    for group in groups:
        group |= {name: defaults[name] for name in FIELDS if name not in group}
        group[NOTE] = group[NOTE] | {"version": version, "constructor": given}
    parsed = [Group(learners, group) for group in groups]
    for number, tensor, label in labelled(groups):
        if "step" in (stored := of_state(state.get(tensor, {}), group := parsed[number])):
            param = LocalParameter(tensor, label)
            step = step_of(param, stored, group)
            state[tensor] = adopt(param, stored, step, group, home_of(param))
    return attributes | {"learners": learners, "_given": given}
