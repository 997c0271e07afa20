"""Make a parameter's state, or complete what is there. Tensors that fit stay the very same."""

import functools
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from olu.compile.step import Step, key
from olu.step import update
from olu.step.options import Options
from olu.step.words import Word
from olu.torch import distributed
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter, dtype_name
from olu.torch.state import words
from olu.torch.state.convert import MOMENTS, convert

_COUNTS = {torch.float32: "float32", torch.int64: "int64"}  # kernels count in these too


def step_of(param: LocalParameter, stored: Mapping[str, Any], group: Group) -> Step:
    """The step that suits a parameter, its gradient and its count."""
    gradient, dtype = param.param.grad, param.dtype
    if gradient is not None and gradient.dtype != param.local.dtype:
        dtype = dtype_name(gradient, f"the gradient of {param.label}")
    count = getattr(stored.get("step"), "dtype", None)
    return group.step(param.dtype, dtype, _COUNTS.get(count, "float64"))  # type: ignore[arg-type]


def adopt(
    param: LocalParameter, stored: Mapping[str, Any], step: Step, group: Group, home: torch.device
) -> dict[str, Any]:
    """A complete state, with its numbers at `home`. `stored` is left as it is.

    It may be empty, or of another format, dtype, layout or device.
    """
    if stored.keys() == step.words.keys() and all(
        _is_ready(param, word, stored[name], home) for name, word in step.words.items()
    ):
        return dict(stored)
    # What a stage left behind would be out of date when that stage is switched on again.
    state = {name: value for name, value in stored.items() if name not in _switched_off(step)}
    if ("average" in state) != ("average_mass" in state):
        raise ValueError(f"the state of {param.label} has only one of 'average' and 'average_mass'")
    if "step" in state:
        state["step"] = _number(param, step.words["step"], state["step"], home)
        convert(param, state, step, group)
    elif found := sorted(state.keys() & {*step.words, *MOMENTS}):
        raise ValueError(f"the state of {param.label} has {found[0]!r} but no 'step'")

    start = {} if state.keys() >= step.words.keys() else initial(step, group)
    for name, word in step.words.items():
        if name in state:
            words.refuse_rounded(param.label, word, state[name])
        if not word.per:
            state[name] = _number(param, word, state[name] if name in state else start[name], home)
        elif name not in state:
            state[name] = _filled(param, word, start[name])
        elif word.per == 1:
            state[name] = _fitting(param, word, state[name])
    return state


def initial(step: Step, group: Group) -> dict[str, Any]:
    """The number that each word starts as."""
    fields = group.learners.start(group.stored_form)
    memory = update.initial_memory(step.options, step.rule, group.settings)
    return _initial_words(step, tuple(fields.items())) | memory | {"step": 0.0}


@functools.lru_cache(64)
def _initial_words(step: Step, fields: tuple[tuple[str, float], ...]) -> dict[str, Any]:
    start, dtype = dict(fields), getattr(torch, step.working)
    values = {
        name: torch.full((1,), start[name], dtype=dtype, device="cpu") for name in step.fields
    }
    own = {name: word.item() for name, word in words.encoded(values, step.format).items()}
    own |= {name: start[name] for name in step.scalar_fields}
    return {key(name): value for name, value in own.items()}


def _is_ready(param: LocalParameter, word: Word, value: Any, home: torch.device) -> bool:
    """The usual case, told quickly."""
    if type(value) is not torch.Tensor or word.per > 1:
        return False
    if not word.per:
        return (value.dtype, value.device, value.numel()) == (words.dtype_of(word), home, 1)
    return param.weight is param.param and param.fits(value, words.dtype_of(word))


def _number(param: LocalParameter, word: Word, value: Any, home: torch.device) -> torch.Tensor:
    if _is_ready(param, word, value, home):
        return value
    if not (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Real)):
        raise ValueError(f"the {word.name!r} of {param.label} must be one number")
    return param.allocator.empty(torch.empty((), device=home), words.dtype_of(word)).fill_(
        float(value)
    )


def _filled(param: LocalParameter, word: Word, value: float) -> torch.Tensor:
    dtype = words.dtype_of(word)
    if word.per > 1:
        return param.weight.new_full(words.block_shape(param), value, dtype=dtype)
    return _wrapped(param, word, param.new(dtype).fill_(value))


def _fitting(param: LocalParameter, word: Word, value: Any) -> torch.Tensor:
    part = param.conform(value, words.dtype_of(word), repr(word.name))
    same_cut = distributed.is_sharded(value) == distributed.is_sharded(param.param)
    if same_cut and value.layout is torch.strided:
        given = distributed.local(value)
        if part is given or (given.is_complex() and part.data_ptr() == given.data_ptr()):
            return value
    return _wrapped(param, word, part.detach())


def _wrapped(param: LocalParameter, word: Word, part: torch.Tensor) -> torch.Tensor:
    return param.like_param(part) if word.name in MOMENTS else param.wrap(part)


@functools.lru_cache(512)
def _switched_off(step: Step) -> frozenset[str]:
    """The keys that only other stages than the step's use."""
    every = Options(query="uniform", ema=0.0)
    names = update.initial_memory(every, step.rule, dict.fromkeys(step.rule.settings))
    return frozenset({*names, *map(update.last_setting, step.rule.settings)} - step.words.keys())


def restart_output(state: Mapping[str, Any], step: Step, group: Group) -> None:
    """Forget where the weights have been, so that they are their own output again."""
    for name, value in update.initial_memory(step.options, step.rule, group.settings).items():
        state[name].fill_(value)
