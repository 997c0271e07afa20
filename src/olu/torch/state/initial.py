"""A learner's initial state, as the tensors that a step stores."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from olu.compile.rules.tracing import ANY_SHAPE, initial_values
from olu.compile.step import Step, key
from olu.kernels.axes import MATRIX, Axes
from olu.step.formats import Format
from olu.torch.groups import Group
from olu.torch.parameters import LocalParameter
from olu.torch.state import words
from olu.torch.state.convert import MOMENTS


def initial_fields(param: LocalParameter, step: Step, group: Group, axes: Axes) -> dict[str, Any]:
    """The words of the fields in one domain."""
    format, starts = step.formats[axes], _starts(param, group)
    if axes != MATRIX:
        part, dtype = param.part(axes), getattr(torch, step.working)
        values = {field: part.new(dtype) for field in format.fields}
        blocks = param.matrices.blocks if param.matrices else []
        for field, value in values.items():
            pieces = value.view(-1).split([block.size(axes) for block in blocks])
            for piece, block in zip(pieces, blocks, strict=True):
                piece.copy_(torch.from_numpy(np.ravel(starts[block.shape][field])))
        return words.encode(part, values, format)
    start, *others = ({field: own[field] for field in format.fields} for own in starts.values())
    if any(other != start for other in others):
        raise ValueError(
            f"a field of rows by columns must start alike in all blocks of {param.label}"
        )
    state, numbers = {}, constant_words(format, step.working, start)
    for word in format.words:
        name, dtype = key(word.name), words.dtype_of(word)
        if word.per > 1:
            state[name] = param.weight.new_full(
                words.block_shape(param), numbers[name], dtype=dtype
            )
        else:
            wrap = param.like_param if name in MOMENTS else param.wrap
            state[name] = wrap(param.new(dtype).fill_(numbers[name]))
    return state


def initial_numbers(param: LocalParameter, step: Step, group: Group) -> dict[str, Any]:
    """The fields that are one number for the tensor, or for each of several blocks."""
    starts = _starts(param, group)
    shapes = [block.shape for block in param.matrices.blocks] if param.matrices else [ANY_SHAPE]
    found = {key(f): [float(starts[shape][f]) for shape in shapes] for f in step.scalar_fields}
    return {
        name: each[0] if len(each) == 1 else torch.tensor(each, dtype=torch.float64, device="cpu")
        for name, each in found.items()
    }


def constant_words(format: Format, dtype: str, values: Mapping[str, float]) -> dict[str, Any]:
    """The number that each word is, where each field is one number throughout."""
    return _constant_words(tuple(format.codes), dtype, tuple(sorted(values.items())))


@functools.lru_cache(64)
def _constant_words(codes: tuple, dtype: str, items: tuple[tuple[str, float], ...]) -> dict:
    values = {k: torch.full((1,), v, dtype=getattr(torch, dtype), device="cpu") for k, v in items}
    encoded = words.encoded(values, Format(values, dtype, codes))
    return {key(name): word.item() for name, word in encoded.items()}


def _starts(param: LocalParameter, group: Group) -> dict[tuple[int, int], dict[str, Any]]:
    blocks = param.matrices.blocks if param.matrices else []
    shapes = dict.fromkeys(block.shape for block in blocks) or [ANY_SHAPE]
    return {shape: initial_values(group.start.fields, shape) for shape in shapes}
