"""Bring a learner's fields from whatever format or form they are in, into a step's own."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch

from olu import learners
from olu.compile.rule import trace
from olu.compile.step import Step, key
from olu.learners.ftrl import DiscountedFTRL, RatioAdam
from olu.step import formats
from olu.step.formats import Format
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter
from olu.torch.state import words

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def convert(param: LocalParameter, state: dict[str, Any], step: Step, group: Group) -> None:
    """Change `state`, which is a copy, but none of its tensors."""
    keys = _fields_in(state)
    if type(group.learner) is learners.Adam:
        other_form = "epsilon" in state if MOMENTS[0] in step.words else keys & set(MOMENTS)
        if other_form or not _is_ready(param, state, step, _adam_format(keys, step)):
            moments = take_moments(param, state, step, group.learner)
            state |= _from_moments(param, moments, step, group.learner)
        return
    if missing := [name for name in step.scalar_fields if key(name) not in state]:
        raise ValueError(f"the state of {param.label} lacks {missing[0]!r}")
    kinds = {field: step.rule.kinds[field] for field in step.rule.stored(replayable=True)[0]}
    source = formats.found_in(keys, kinds, step.working)
    if not _is_ready(param, state, step, source):
        values = _take(param, state, source)
        # Only uniform queries need the other fields, and they can start from scratch.
        _require(param, state, values, step.rule.per_coordinate)
        start, dtype = group.learners.start(group.learner), getattr(torch, step.working)
        values |= {f: param.new(dtype).fill_(start[f]) for f in step.fields if f not in values}
        state |= words.encode(param, values, step.format)


def take_moments(
    param: LocalParameter, state: dict[str, Any], step: Step, learner: learners.Adam
) -> learners.Adam.State:
    """Take Adam's fields out of a state. Moments under torch's keys win over any ratio form."""
    values, count = dict[str, Any](), float(state["step"])
    if "epsilon" in state:
        stored = _take(param, state, _adam_format(state.keys(), step))
        _require(param, state, stored, ("ratio", "scale"))
        # The ratio is relative to the peak if there is one, even if `amsgrad` is now off.
        former = dataclasses.replace(learner, amsgrad="peak" in stored)
        old = DiscountedFTRL.State(**stored, epsilon=float(state.pop("epsilon")), step=count)
        values = dict(zip(MOMENTS[: len(stored)], former.from_ratio_form(old), strict=False))
    values |= _take(param, state, Format([m for m in MOMENTS if m in state], step.working, []))
    _require(param, state, values, MOMENTS[: 2 + learner.amsgrad])
    return learners.Adam.State(**values, step=count)


def _from_moments(
    param: LocalParameter, moments: learners.Adam.State, step: Step, learner: learners.Adam
) -> dict[str, Any]:
    if MOMENTS[0] in step.words:
        return {name: param.like_param(getattr(moments, name)) for name in step.fields}
    new = learner.to_ratio_form(moments)
    dtype = getattr(torch, step.working)
    values = {name: param.new(dtype).copy_(getattr(new, name)) for name in step.fields}
    return words.encode(param, values, step.format) | {"epsilon": new.epsilon}


def _adam_format(keys: Collection[str], step: Step) -> Format:
    if "epsilon" not in keys:
        return Format([name for name in step.fields if name in keys], step.working, [])
    return formats.found_in(keys, _ratio_kinds(), step.working)


@functools.cache
def _ratio_kinds() -> formats.Kinds:
    rule = trace(RatioAdam(amsgrad=True))
    return {field: rule.kinds[field] for field in rule.per_coordinate}


def _is_ready(param: LocalParameter, state: dict[str, Any], step: Step, source: Format) -> bool:
    same = set(source.words) == set(step.format.words)
    return same and words.gather_blocks(param, state, step.format)


def _fields_in(state: Collection[Any]) -> set[str]:
    """The names that a learner's words would have, under these keys."""
    names = {name for name in state if isinstance(name, str)}
    return {name for name in names | {name[:-1] for name in names} if key(name) in names}


def _take(param: LocalParameter, state: dict[str, Any], format: Format) -> dict[str, Any]:
    values = words.decode(param, state, format)
    for word in format.words:
        del state[key(word.name)]
    return values


def _require(
    param: LocalParameter, others: Collection, found: Collection, needed: Collection[str]
) -> None:
    if missing := [name for name in needed if name not in found]:
        has = sorted(map(str, [*others, *found]))
        raise ValueError(f"the state of {param.label} has {has}, but needs {missing}")
