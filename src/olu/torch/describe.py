"""A table of what an optimizer does with each parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from olu.compile.rules.tracing import ANY_SHAPE
from olu.compile.step import Dtypes
from olu.torch.groups import Group, labelled
from olu.torch.parameters import dtype_name


class Description(str):
    """Text that a notebook or the REPL shows as it is."""

    __repr__ = str.__str__


def describe(
    param_groups: Sequence[Mapping[str, Any]], groups: Sequence[Group], routes: Mapping[Any, Any]
) -> Description:
    rows, total = {}, 0
    for number, param, label in labelled(param_groups, routes):
        group, name = groups[number], label.removeprefix("parameter ").strip("'")
        if not param.requires_grad or torch.nn.parameter.is_lazy(param):
            rows[param] = name, "frozen" if not param.requires_grad else "no shape yet", "", ""
            continue
        matrices, dtype = group.matrices(param, label), dtype_name(param, label)
        shape = (
            next((block.shape for block in matrices.blocks), ANY_SHAPE) if matrices else ANY_SHAPE
        )
        size = 0
        for word in group.step(Dtypes(dtype, dtype), shape).words.values():
            count = -(-param.numel() * (1 + param.is_complex()) // word.per) if word.per else 1
            count = math.prod(matrices.state_shape(word.axes)) if matrices and word.axes else count
            size += count * np.dtype(word.dtype).itemsize
        rows[param] = name, type(group.learner).__name__, str(matrices or ""), f"{size:,}"
        total += size
    in_order = {param: rows[param] for param in (*routes, *rows) if param in rows}
    table = [("parameter", "learner", "matrix", "state, bytes"), *in_order.values()]
    table.append(("all", "", "", f"{total:,}"))
    a, b, c, d = (max(map(len, column)) for column in zip(*table, strict=True))
    return Description("\n".join(f"{w:{a}}  {x:{b}}  {y:{c}}  {z:>{d}}" for w, x, y, z in table))
