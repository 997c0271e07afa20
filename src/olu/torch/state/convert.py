"""Bring a learner's fields from whatever format or form they are in, into a step's own."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch

from olu import learners
from olu.compile.rules.tracing import trace
from olu.compile.step import Step, key
from olu.kernels.axes import Axes, domain
from olu.learners.ftrl import DiscountedFTRL, RatioAdam
from olu.step import formats
from olu.step.formats import Format
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter
from olu.torch.state import words

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def convert(param: LocalParameter, state: dict[str, Any], step: Step, group: Group) -> None:
    """Change `state`, which is a copy, but none of its tensors."""
    if type(group.learner) is learners.Adam and _changes_form(state, step):
        moments = take_moments(param, state, step, group.learner)
        state |= _from_moments(param, moments, step, group.learner)
        return
    _require(param, (), state, [key(name) for name in step.scalar_fields])
    for axes in step.formats:
        _convert_fields(param.part(axes), state, step, group, axes)


def _convert_fields(
    param: LocalParameter, state: dict[str, Any], step: Step, group: Group, axes: Axes
) -> None:
    """Those of one domain, which `param` is laid out for."""
    rule, target = step.rule, step.formats[axes]
    kinds = {f: rule.kinds[f] for f in rule.stored(True)[0] if domain(rule.axes[f]) == axes}
    source = formats.found_in(_fields_in(state), kinds, step.working)
    # Codes that stay keep their words, which another encoding would round again.
    same = [code for code in target.codes if code in source.codes]
    if not words.gather_blocks(param, state, Format((), step.working, same)):
        same = [code for code in same if all(word.per == 1 for word in code.words)]
    kept = {field for code in same for field in code.fields}
    kept |= set(source.full) & set(target.full)
    values = _take(param, state, source.without(kept))
    # Only uniform queries need the other fields, and they can start from scratch.
    _require(param, state, {*values, *kept}, kinds.keys() & rule.per_coordinate)
    for field in target.fields - values.keys() - kept:
        start = group.start.fields[field]
        values[field] = param.new(getattr(torch, step.working)).fill_(start)
    state |= words.encode(param, values, target.without(kept))


def _changes_form(state: Collection[str], step: Step) -> bool:
    """Whether Adam's state must go through its moments. A ratio is relative to any peak."""
    if "epsilon" not in step.words:
        coded = formats.found_in(state, _kinds(learners.Adam), step.working).codes
        is_overridden = any(field in state for code in coded for field in code.fields)
        return "epsilon" in state or is_overridden or set(coded) != set(step.format.codes)
    source = formats.found_in(state, _kinds(RatioAdam), step.working)
    is_same = ("peak" in source.fields) == ("peak" in step.fields)
    return "epsilon" not in state or any(name in state for name in MOMENTS) or not is_same


def take_moments(
    param: LocalParameter, state: dict[str, Any], step: Step, learner: learners.Adam
) -> learners.Adam.State:
    """Take Adam's fields out of a state. Moments under torch's keys win over any other form."""
    values, count = dict[str, Any](), float(state["step"])
    if "epsilon" in state:
        stored = _take(param, state, formats.found_in(state, _kinds(RatioAdam), step.working))
        _require(param, state, stored, ("ratio", "scale"))
        # The ratio is relative to the peak if there is one, even if `amsgrad` is now off.
        former = dataclasses.replace(learner, amsgrad="peak" in stored)
        old = DiscountedFTRL.State(**stored, epsilon=float(state.pop("epsilon")), step=count)
        values = dict(zip(MOMENTS[: len(stored)], former.from_ratio_form(old), strict=False))
    coded = formats.found_in(state, _kinds(learners.Adam), step.working).codes
    values |= _take(param, state, Format((), step.working, coded))
    values |= _take(param, state, Format([m for m in MOMENTS if m in state], step.working, []))
    _require(param, state, values, MOMENTS[: 2 + learner.amsgrad])
    return learners.Adam.State(**values, step=count)


def _from_moments(
    param: LocalParameter, moments: learners.Adam.State, step: Step, learner: learners.Adam
) -> dict[str, Any]:
    new: Any = learner.to_ratio_form(moments) if "epsilon" in step.words else moments
    as_torch = [name for name in step.format.full if name in MOMENTS]
    others, dtype = step.format.without(as_torch), getattr(torch, step.working)
    values = {name: param.new(dtype).copy_(getattr(new, name)) for name in others.fields}
    state = {name: param.like_param(getattr(new, name)) for name in as_torch}
    state |= {name: getattr(new, name) for name in step.scalar_fields}
    return state | words.encode(param, values, others)


@functools.cache
def _kinds(form: type[RatioAdam]) -> formats.Kinds:
    rule = trace(form(amsgrad=True))
    return {field: rule.kinds[field] for field in rule.per_coordinate}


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
    if missing := sorted(name for name in needed if name not in found):
        has = sorted(map(str, [*others, *found]))
        raise ValueError(f"the state of {param.label} has {has}, but needs {missing}")
