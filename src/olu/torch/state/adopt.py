"""Make a parameter's state, or complete what is there. Tensors that fit stay the very same."""

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from olu import learners
from olu.compile.rules.tracing import ANY_SHAPE, Shape, initial_values
from olu.compile.step import Dtypes, Step, key
from olu.step import update
from olu.step.options import Options
from olu.step.words import Word
from olu.torch import distributed
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter, dtype_name
from olu.torch.state import words
from olu.torch.state.convert import MOMENTS, convert
from olu.torch.state.initial import constant_words, initial_fields, initial_numbers

# Kernels count in these too.
_COUNTS: dict[Any, str] = {torch.float32: "float32", torch.int64: "int64"}
_SMALL = 64 * 64  # a CPU multiplies such matrices in less time than it sets up a bfloat16 product


def step_of(
    param: LocalParameter, stored: Mapping[str, Any], group: Group, shape: Shape | None = None
) -> Step:
    """The step for a parameter, its gradient and its count; by default for its first block."""
    gradient, dtype = param.param.grad, param.dtype
    if gradient is not None and gradient.dtype != param.local.dtype:
        dtype = dtype_name(gradient, f"the gradient of {param.label}")
    count = _COUNTS.get(getattr(stored.get("step"), "dtype", None), "float64")
    if param.matrices is None:
        return group.step(Dtypes(param.dtype, dtype, count))
    products = "float64" if param.dtype == "float64" else group.options.products
    shape = shape or next((block.shape for block in param.matrices.blocks), ANY_SHAPE)
    if products == "fastest":
        is_small = param.weight.is_cpu and math.prod(shape) <= _SMALL
        is_short = not is_small and multiplies_bfloat16(param.weight.device)
        products = "bfloat16" if is_short else "float32"
    return group.step(Dtypes(param.dtype, dtype, count, products), shape)


@functools.cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether a device has instructions for it. Without them it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    from olu.kernels.cpu.cache import PROCESSOR  # Numba takes a while to import

    has_them = not {"+avx512bf16", "+amx-bf16", "+bf16"}.isdisjoint(PROCESSOR[2].split(","))
    return device.type == "cpu" and has_them and torch.backends.mkldnn.is_available()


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
    if (
        type(group.learner) is learners.Muon
        and "momentum_buffer" in state
        and not torch.is_tensor(state.get("step"))
    ):
        state["step"] = 0  # torch's has no count
    if "step" in state:
        state["step"] = _number(param, step.words["step"], state["step"], home)
        convert(param, state, step, group)
    elif found := sorted(state.keys() & {*step.words, *MOMENTS}):
        raise ValueError(f"the state of {param.label} has {found[0]!r} but no 'step'")

    for name in step.words.keys() & state.keys():
        words.refuse_rounded(param.label, step.words[name], state[name])
    for axes, format in step.formats.items():
        if any(key(word.name) not in state for word in format.words):
            state = initial_fields(param, step, group, axes) | state
    memory: dict[str, Any] = {"step": 0.0}
    memory |= update.initial_memory(step.options, step.rule, group.settings)
    for name, word in step.words.items():
        if not word.per:
            if name not in state and name not in memory:
                memory |= initial_numbers(param, step, group)
            state[name] = _number(param, word, state[name] if name in state else memory[name], home)
        elif name not in state:
            state[name] = param.wrap(param.new(words.dtype_of(word)).fill_(memory[name]))
        elif word.per == 1:
            state[name] = _fitting(param.part(word.axes), word, state[name])
    return {name: state[name] for name in (*step.words, *state)}


def _is_ready(param: LocalParameter, word: Word, value: Any, home: torch.device) -> bool:
    """The usual case, told quickly."""
    if type(value) is not torch.Tensor or word.per > 1 or (word.per and word.axes):
        return False
    if not word.per:
        count = len(param.matrices.blocks) if param.matrices and word.axes else 1
        same = (value.dtype, value.device, value.numel()) == (words.dtype_of(word), home, count)
        return same and value.is_contiguous()
    return param.weight is param.param and param.fits(value, words.dtype_of(word))


def _number(param: LocalParameter, word: Word, value: Any, home: torch.device) -> torch.Tensor:
    """One number, or one for each block of a matrix."""
    if _is_ready(param, word, value, home):
        return value
    shape = param.matrices.state_shape(word.axes) if param.matrices and word.axes else ()
    if (value.numel() if torch.is_tensor(value) else isinstance(value, Real)) != math.prod(shape):
        count = f"{shape[0]} numbers" if shape else "one number"
        raise ValueError(f"the {word.name!r} of {param.label} must be {count}")
    room = param.allocator.empty(torch.empty(shape, device=home), words.dtype_of(word))
    if shape:
        return room.copy_(value.reshape(shape))
    return room.fill_(float(value))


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
    return frozenset(
        {*names, "last_move", *map(update.last_setting, step.rule.settings)} - step.words.keys()
    )


def restart_output(state: Mapping[str, Any], step: Step, group: Group) -> None:
    """Forget where the weights have been, so that they are their own output again."""
    values = update.initial_memory(step.options, step.rule, group.settings)
    start = initial_values(group.start.fields, ANY_SHAPE)
    read = {field for field in step.rule.fields_of_output() if isinstance(start[field], float)}
    values |= {key(field): start[field] for field in read.intersection(step.scalar_fields)}
    format = step.format.without(step.format.fields - read)
    values |= constant_words(format, step.working, {field: start[field] for field in format.fields})
    for name, value in values.items():
        state[name].fill_(value)
