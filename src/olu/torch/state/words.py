"""A format's words as tensors: check them, decode them and encode them."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from olu.compile.step import key
from olu.ops import BLOCK
from olu.step.formats import Format
from olu.step.noise import Noise
from olu.step.words import Word
from olu.torch import distributed
from olu.torch.parameters import LocalParameter, flat


def dtype_of(word: Word) -> torch.dtype:
    """An int16 holds a bfloat16's bits, and is kept as one: gloo and NCCL cannot send int16."""
    return torch.bfloat16 if word.dtype == "int16" else getattr(torch, word.dtype)


def refuse_rounded(label: str, word: Word, value: Any) -> None:
    """`torch.optim.Optimizer.load_state_dict` casts every tensor to the parameter's dtype."""
    if not isinstance(value, torch.Tensor) or value.dtype == dtype_of(word) or word.name == "step":
        return
    is_packed, is_short = not dtype_of(word).is_floating_point, value.element_size() == 2
    if is_packed or (is_short and (not word.per or word.dtype == "int16")):
        raise ValueError(
            f"the {word.name!r} of {label} has been cast to {value.dtype}, which destroys it. "
            "torch.optim.Optimizer.load_state_dict does that: a wrapper must call the olu "
            "optimizer's own load_state_dict."
        )


def decode(param: LocalParameter, state: Mapping[str, Any], format: Format) -> dict[str, Any]:
    """The fields, laid out like the weight."""
    words = {
        word.name: _per_coordinate(param, state, format, word).view(getattr(torch, word.dtype))
        for word in format.words
    }
    return format.decode(words)


def encode(param: LocalParameter, values: Mapping[str, Any], format: Format) -> dict[str, Any]:
    """The state's tensors, from fields that are laid out like the weight."""
    codes, state = encoded({name: flat(value) for name, value in values.items()}, format), {}
    for word in format.words:
        if word.per > 1:
            value = codes[word.name][::BLOCK].reshape(block_shape(param)).clone()
        else:
            flat(value := param.new(dtype_of(word))).copy_(codes[word.name])
        state[key(word.name)] = value if word.per > 1 else param.wrap(value)
    return state


def encoded(values: Mapping[str, torch.Tensor], format: Format) -> dict[str, torch.Tensor]:
    """Each word at each coordinate, from flat fields."""
    like = next(iter(values.values()), torch.empty(0))
    positions = torch.arange(len(like), device=like.device).to(torch.int32)
    words = format.encode(values, Noise(zero := positions.new_zeros(()), zero, positions))
    return {word.name: words[word.name].view(dtype_of(word)) for word in format.words}


def block_shape(param: LocalParameter) -> tuple[int, ...]:
    if _has_whole_blocks(param):
        return param.weight.shape[0], math.prod(param.shape[1:]) // BLOCK
    return (-(-param.size // BLOCK),)


def gather_blocks(param: LocalParameter, state: dict[str, Any], format: Format) -> bool:
    """Give block words the parameter's blocks. False if those cut across the stored ones."""
    gathered = {}
    for word in (word for word in format.words if word.per > 1):
        value, codes = state[key(word.name)], _codes(state, format)
        ready = (type(value), value.shape) == (torch.Tensor, block_shape(param))
        if ready and param.fits(distributed.local(codes), codes.dtype):
            gathered[key(word.name)] = value.to(codes.device, dtype_of(word)).contiguous()
            continue
        each = _per_coordinate(param, state, format, word)
        blocks = flat(each)[::BLOCK].contiguous()
        if not torch.equal(_spread(blocks, each), each):
            return False
        gathered[key(word.name)] = blocks.reshape(block_shape(param))
    state |= gathered
    return True


def exported_blocks(param: LocalParameter, blocks: torch.Tensor) -> torch.Tensor:
    """For a checkpoint. Under torch.distributed it must be fit to cut up anew."""
    if _has_whole_blocks(param):
        return param.wrap(blocks, (param.shape[0], blocks.shape[1]))
    return param.wrap(_spread(blocks, param.weight)) if distributed.is_running() else blocks


def _has_whole_blocks(param: LocalParameter) -> bool:
    """Whether each row is a whole number of blocks, so that cutting by rows keeps the blocks."""
    row = math.prod(param.shape[1:])
    in_order = param.weight.is_contiguous() and distributed.is_cut_by_rows(param.param)
    return in_order and row > 0 and row % BLOCK == 0


def _spread(blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A value for each coordinate, from one for each block in the memory order of `like`."""
    values = blocks.reshape(-1).repeat_interleave(BLOCK)[: like.numel()]
    return values.as_strided(like.shape, like.stride())


def _codes(state: Mapping[str, Any], format: Format) -> torch.Tensor:
    """A word with a value for each coordinate, whose layout the blocks follow."""
    return next(state[key(word.name)] for word in format.words if word.per == 1)


def _per_coordinate(
    param: LocalParameter, state: Mapping[str, Any], format: Format, word: Word
) -> torch.Tensor:
    """A word's value at each of this rank's coordinates."""
    refuse_rounded(param.label, word, value := state[key(word.name)])
    if word.per > 1 and tuple(value.shape) != param.shape:
        codes = _codes(state, format)
        if distributed.is_sharded(codes) and not distributed.is_sharded(value):  # this rank's own
            codes = distributed.local(codes)
        elif distributed.is_sharded(codes):
            value, codes = (distributed.local_like(x, param.param) for x in (value, codes))
        if value.numel() != -(-codes.numel() // BLOCK):
            raise ValueError(f"the {word.name!r} of {param.label} has the wrong size")
        value = _spread(value, codes if value.ndim == 1 else codes.contiguous())
        if value.shape == param.weight.shape:
            value = param.wrap(value)
    return param.conform(value, dtype_of(word), repr(word.name)).detach()
