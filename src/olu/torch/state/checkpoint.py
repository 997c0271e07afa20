"""Checkpoints: what olu adds to torch's `state_dict`, and the way to and from torch's Adam."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from olu import learners
from olu.compile.step import TRAINING_WEIGHT, Dtypes
from olu.step.formats import WITH_BLOCKS
from olu.step.options import OURS
from olu.step.update import has_own_output
from olu.torch import _compat, distributed
from olu.torch.groups import NOTE, Group, labelled, plain
from olu.torch.parameters import Allocator, LocalParameter, home_of
from olu.torch.state import migration, owners, words
from olu.torch.state.adopt import adopt, step_of
from olu.torch.state.convert import MOMENTS, take_moments

VERSION = 2

ARGUMENTS = "learner", "rest", "rest_lr", "process_group"
"""Keys of `defaults` that stay out of the groups, because no checkpoint can hold them."""

_NOT_IN_MUON = "matrix", "split", "maximize", "decoupled_weight_decay"
_NOT_GIVEN = "not given"
_TORCH_KEYS = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


class Loaded(NamedTuple):
    groups: list[dict[str, Any]]
    state: dict[Any, Any]
    skipped: int


def note(learner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A group's `NOTE`. `given` has the options of ours that the user named."""
    constructor = {name: plain(name, given.get(name, _NOT_GIVEN)) for name in OURS}
    return {"version": VERSION, "learner": learner, "constructor": constructor}


def finish(saved: dict[str, Any], groups: Sequence[Group], optimizer: Any, skipped: int) -> None:
    """Complete the result of `Optimizer.state_dict`."""
    for number, (packed, group) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        for name in ARGUMENTS:  # ZeroRedundancyOptimizer copies its arguments here
            packed.pop(name, None)
        for name, value in packed.items():
            if isinstance(value, Sequence) and not isinstance(value, str | tuple | list):
                packed[name] = plain(name, value)  # such as OmegaConf's, which would not load
        entries = {index: saved["state"].get(index) for index in packed["params"]}
        packed[NOTE] = packed[NOTE] | {"skipped_steps": skipped, "eval": in_eval_mode(entries)}
        if _is_torchs(group):
            saved["param_groups"][number] = _hiding(
                packed, NOTE, *OURS, *_NOT_IN_MUON * group.rule.is_matrix
            )
    if any(group.rule.is_matrix for group in groups):
        shared = owners.owners(optimizer.param_groups, groups, {})
        for index, param, stored, group in _entries(saved, groups, optimizer):
            if param.param in shared:
                saved["state"][index] = stored = owners.exported(
                    param.param, stored, *shared[param.param]
                )
            # Only the rounding of 16-bit weights reads Muon's count.
            if group.rule.is_matrix and _is_torchs(group) and param.weight.element_size() > 2:
                saved["state"][index] = _hiding(stored, "step")
    if any(group.options.state in WITH_BLOCKS for group in groups):
        for index, param, stored, group in _entries(saved, groups, optimizer):
            if group.rule.is_matrix:  # it has no codes with blocks
                continue
            step = step_of(param, stored, group)
            saved["state"][index] = state = adopt(param, stored, step, group, home_of(param))
            for name in (name for name, word in step.words.items() if word.per > 1):
                state[name] = words.exported_blocks(param, state[name])


def _is_torchs(group: Group) -> bool:
    """Whether torch has an optimizer with the very same state."""
    is_plain = group.options.state == "full" and not has_own_output(group.options, group.rule)
    return is_plain and type(group.learner) in (learners.Adam, learners.Muon)


def _hiding(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    hidden = _compat.WithExtras(values)
    hidden.extras = keys
    return hidden


def for_torch(saved: dict[str, Any], groups: Sequence[Group], optimizer: Any) -> dict[str, Any]:
    """The result of `Optimizer.state_dict` as torch.optim.Adam and AdamW have it."""
    if others := [g.learner for g in groups if type(g.learner) is not learners.Adam]:
        name = type(others[0]).__name__
        raise ValueError(f"torch's Adam and AdamW cannot continue a run of {name}")
    if in_eval_mode(saved["state"]):
        raise RuntimeError("call optimizer.train() first: torch cannot put the weights back")
    converted = {}
    for index, param, stored, group in _entries(saved, groups, optimizer):
        adam: Any = group.learner
        moments = take_moments(param, dict(stored), step_of(param, stored, group), adam)
        converted[index] = {"step": torch.tensor(moments.step, dtype=torch.float32)} | {
            name: param.like_param(getattr(moments, name)) for name in MOMENTS[: 2 + adam.amsgrad]
        }
    packed = [
        _TORCH_KEYS | {k: v for k, v in g.items() if k not in (NOTE, *OURS)}
        for g in saved["param_groups"]
    ]
    return {"state": converted, "param_groups": packed}


def in_eval_mode(state: Mapping[Any, Any]) -> bool:
    return any(isinstance(entry, dict) and TRAINING_WEIGHT in entry for entry in state.values())


def refuse_rounded(state: Mapping[Any, Any], groups: Sequence[Group], optimizer: Any) -> None:
    """Raise if torch's own loader has destroyed a part of this state."""
    for number, param, label in labelled(optimizer.param_groups):
        for name, value in state.get(param, {}).items():
            if word := groups[number].step(Dtypes("float32", "float32")).words.get(name):
                words.refuse_rounded(label, word, value)


@torch.inference_mode(False)
@torch.no_grad()
def read(saved: Mapping[str, Any], current: Sequence[Group], optimizer: Any) -> Loaded:
    """What a checkpoint holds, checked and copied. It changes nothing."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("this is no optimizer checkpoint: it needs 'state' and 'param_groups'")
    if len(packed := saved["param_groups"]) != len(current):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(packed)}, not {len(current)}"
        )
    groups = [_group(*both) for both in zip(packed, optimizer.param_groups, strict=True)]
    parsed = [Group(old.learners, group) for old, group in zip(current, groups, strict=True)]
    notes = [group.get(NOTE) or {} for group in packed]

    state, allocator = dict(saved["state"]), Allocator(len(saved["state"]))
    shared = owners.owners(groups, parsed, {})
    indices = [index for group in packed for index in group["params"]]
    for index, (number, param, label) in zip(indices, labelled(groups), strict=True):
        if stored := state.pop(index, None):
            if notes[number].get("version") == 1:
                stored = migration.of_state(stored, parsed[number])
            group, strict = parsed[number], not notes[number] and "amsgrad" not in packed[number]
            if param in shared:
                state[param] = _owned_state(param, label, stored, group, allocator, *shared[param])
            else:
                local = LocalParameter(param, label, allocator, group.matrices(param, label))
                state[param] = _state(local, stored, group, strict)
    if any(note.get("eval") for note in notes) and not in_eval_mode(state):
        raise ValueError(
            "the checkpoint was taken in eval mode, but its training weights were not loaded. "
            "With torch.distributed.checkpoint, call optimizer.eval() before get_state_dict()."
        )
    return Loaded(groups, state, max((note.get("skipped_steps", 0) for note in notes), default=0))


def _group(packed: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    packed = {k: v for k, v in packed.items() if k not in (NOTE, *OURS, *_NOT_IN_MUON) or v != {}}
    theirs, ours = packed.get(NOTE, {}), current[NOTE]
    if theirs.get("version", 0) > VERSION:
        raise ValueError(
            f"the checkpoint has format version {theirs['version']}, and this olu reads up to "
            f"{VERSION}. Upgrade olu."
        )
    foreign = "Adam" if "betas" in packed else "Muon" if "ns_steps" in packed else None
    learner = theirs.get("learner", foreign or "another optimizer")
    if learner != ours["learner"]:
        raise ValueError(f"the checkpoint is of {learner}, but this learner is {ours['learner']}")
    if len(packed["params"]) != len(current["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: {len(packed['params'])} parameters, not {len(current['params'])}"
        )
    # Whoever adds clipping to a run that diverged, and resumes it, must get the clipping. But the
    # same script must go on with whatever the saved run had since changed.
    before = theirs.get("constructor", {})
    asked = [k for k, v in ours["constructor"].items() if v not in (_NOT_GIVEN, before.get(k, ()))]
    kept = {key: current[key] for key in ("params", NOTE, *asked)}
    needed = {k: v for k, v in current.items() if k != "initial_lr"}  # a scheduler's mark
    return needed | copy.deepcopy(packed) | kept


def _state(
    param: LocalParameter, stored: Mapping[str, Any], group: Group, strict: bool
) -> dict[str, Any]:
    """`strict` is for an unknown optimizer's state, in which any other tensor may be a moment."""
    step = step_of(param, {}, group)
    tensors = {name for name, value in stored.items() if isinstance(value, torch.Tensor)}
    if (strict or "step" not in stored) and (unknown := tensors - {*step.words, *MOMENTS}):
        raise ValueError(
            f"the state of {param.label} has {sorted(unknown)}: it is of another optimizer"
        )
    state = adopt(param, stored, step, group, home_of(param))
    if not 0 <= (count := float(state["step"])) < float("inf"):
        raise ValueError(f"the 'step' of {param.label} is {count}, which is no count")
    if TRAINING_WEIGHT in state:
        part = param.conform(state[TRAINING_WEIGHT], param.weight.dtype, repr(TRAINING_WEIGHT))
        state[TRAINING_WEIGHT] = param.like_param(part)
    # Two optimizers that load one checkpoint must not step the same memory.
    given = {_address(stored[name]) for name in tensors}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and _address(value) in given:
            state[name] = param.allocator.clone(value)
    return state


def _owned_state(
    param: torch.Tensor,
    label: str,
    stored: Mapping[str, Any],
    group: Group,
    allocator: Allocator,
    ranks: Any,
    owner: int,
) -> dict[str, Any]:
    """Every rank checks the whole state, so that all refuse it or none does."""
    whole, values = owners.whole(param, label, group, allocator), owners.gathered(stored)
    spare = values.pop(TRAINING_WEIGHT, None)
    state = _state(whole, values, group, strict=False)
    if ranks.rank() != owner:
        state = owners.emptied(state, step_of(whole, {}, group).words, param)
    if spare is not None:
        part = distributed.local_like(spare, param).to(distributed.local(param), copy=True)
        state[TRAINING_WEIGHT] = distributed.wrap_like(part, param, param.shape)
    return state


def _address(tensor: torch.Tensor) -> int:
    return distributed.local(tensor).data_ptr() if tensor.layout is torch.strided else -1


def _entries(
    saved: Mapping[str, Any], groups: Sequence[Group], optimizer: Any
) -> Iterator[tuple[int, LocalParameter, dict[str, Any], Group]]:
    """Each parameter that has been stepped, with its index and its state."""
    indices = (index for packed in saved["param_groups"] for index in packed["params"])
    for index, (at, param, label) in zip(indices, labelled(optimizer.param_groups), strict=True):
        if "step" in (stored := saved["state"].get(index, ())):
            yield index, LocalParameter(param, label), stored, groups[at]
