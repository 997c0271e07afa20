"""Decide from a model's modules which parameters are matrices, and sort them into groups."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from olu.step.options import DECLARED
from olu.torch import _compat
from olu.torch.matrices import Matrices

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_VOCABULARY = 20  # with fewer rows, a table of positions may match the classes by chance


class Route(NamedTuple):
    """What the modules say of a parameter."""

    name: str
    matrix: bool | str = False
    split: int = 1
    is_table: bool = False  # an embedding, or an output layer over a vocabulary
    replicas: Any = None  # the process group under DDP
    width: int | None = None  # of its model


def routes(models: Iterable[nn.Module]) -> dict[torch.Tensor, Route]:
    """A parameter that several modules share is a table if any of them says so."""
    found: dict[torch.Tensor, Route] = {}
    for model in models:
        modules = dict(model.named_modules())
        heads = _heads(modules.values())
        for path, module in modules.items():
            for name, param in _own_parameters(module):
                route = _route(module, name, param, is_head=module in heads)
                if route.matrix and route.split == 1 and _is_fused(path, module):
                    route = route._replace(split=3)
                full = ".".join(
                    part for part in f"{path}.{name}".split(".") if part not in ("", "_orig_mod")
                )
                known = found.setdefault(param, route._replace(name=full))
                found[param] = Route(known.name, is_table=True) if route.is_table else known
        for wrapper in modules.values():
            if isinstance(wrapper, DistributedDataParallel):
                found |= {
                    param: found[param]._replace(replicas=wrapper.process_group)
                    for name, param in wrapper.module.named_parameters()
                    if name not in wrapper.parameters_to_ignore
                }
    width = _width(found)
    return {param: route._replace(width=width) for param, route in found.items()}


def _width(found: Mapping[torch.Tensor, Route]) -> int | None:
    """The median number of inputs, over all weights in matrices."""
    sizes = Counter[int]()
    for param, route in found.items():
        if route.matrix and (inputs := _inputs(param, route.matrix)):
            sizes[inputs] += param.numel()
    widths = sorted(sizes)
    below = itertools.accumulate(sizes[width] for width in widths)
    return next((w for w, n in zip(widths, below, strict=True) if 2 * n > sizes.total()), None)


def _own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """With those behind a parametrization, such as a weight norm's, which come first this way."""
    own: list = list(module.named_parameters(recurse=False))
    if parametrize.is_parametrized(module):
        own += module.parametrizations.named_parameters(prefix="parametrizations")  # type: ignore[union-attr]
    return own


def _heads(modules: Collection[nn.Module]) -> set[Any]:
    """Those that a model names, and a last layer with an output for each row of a table."""
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    tables = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    last = (m for m in layers[-1:] if m.out_features in tables and m.out_features >= _VOCABULARY)
    return {*map(_output_layer, modules), *last}


def _is_fused(path: str, module: Any) -> bool:
    """Whether an attention layer's query, key and value are one matrix, with three equal parts."""
    sizes = [getattr(module, name, 0) for name in ("in_features", "out_features", "nx", "nf")]
    inputs, outputs = sizes[:2] if sizes[0] else sizes[2:]
    return 0 < 3 * inputs == outputs and bool(re.search("att|qkv|query", path.lower()))


def _output_layer(module: Any) -> nn.Module | None:
    """Hugging Face's models name theirs."""
    try:
        return (
            module.get_output_embeddings()
            if hasattr(type(module), "get_output_embeddings")
            else None
        )
    except (AttributeError, NotImplementedError):
        return None


def _route(module: Any, name: str, param: torch.Tensor, is_head: bool) -> Route:
    is_lazy = nn.parameter.is_lazy(param)
    shape = (2, 2, 2) if is_lazy and name == "weight" else () if is_lazy else param.shape
    if len(shape) < 2 or param.is_complex():
        return Route(name)
    if is_head or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Route(name, is_table=True)
    if name.endswith(("original0", "weight_g")) and min(shape[1:]) == max(shape[1:]) == 1:
        return Route(name)  # a weight norm's lengths
    if isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
        is_depthwise = 1 < module.groups == module.in_channels
        layout = "convolution" if isinstance(module, _CONVOLUTIONS) else "transposed convolution"
        return Route(name, False if is_depthwise else layout)
    if isinstance(module, nn.MultiheadAttention) and name.endswith("weight"):
        return Route(name, True, 3 if name == "in_proj_weight" else 1)
    if type(module).__name__ == "Conv1D":  # Hugging Face's linear layer of inputs by outputs
        return Route(name, "transposed")
    if "Expert" in type(module).__name__ and len(shape) == 3:
        return Route(name, "transposed" if getattr(module, "is_transposed", False) else True)
    is_linear = isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase)
    return Route(name, is_linear or (hasattr(module, "in_features") and name == "weight"))


def unpacked(given: Any) -> tuple[list[nn.Module], Any]:
    """The modules in a constructor's first argument, and that argument with their parameters.

    In a list, a module stands for those of its parameters that no group in the list has.
    """
    if isinstance(given, torch.Tensor | set):  # torch says what is wrong with it
        return [], given
    items = [given] if isinstance(given, nn.Module) else list(given)
    models = [item for item in items if isinstance(item, nn.Module)]
    groups = [item for item in items if isinstance(item, dict)]
    if not (models or groups) or len(models) + len(groups) < len(items):
        return [], items
    for group in groups:
        if isinstance(params := group.get("params"), nn.Module):
            models.append(params)
            group["params"] = params.parameters()
        if not isinstance(group.get("params"), torch.Tensor | set | None):
            group["params"] = list(group["params"])
    taken = {param for group in groups for _, param in named(group)} if models else set()
    whole = (item for item in items if isinstance(item, nn.Module))
    others = dict.fromkeys(p for model in whole for p in model.parameters() if p not in taken)
    return models, [{"params": list(others)}] * bool(others) + groups


def sort(
    group: Mapping[str, Any],
    known: Mapping[torch.Tensor, Route],
    as_matrix: Callable[[Route], Mapping[str, Any]],
    as_rest: Callable[[Route], Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """A matrix learner's group, as one for each layout and for each kind of other parameter."""
    found: dict[str, dict[str, Any]] = {}
    for item, param in named(group):
        route = known.get(param, Route(""))
        if "matrix" not in group and param not in known and param.ndim > 1:
            raise ValueError(
                "a matrix learner cannot tell an embedding from a weight. Give the optimizer the "
                'module in place of its parameters, or groups with "matrix": True or False.'
            )
        if _compat.is_flattened(param) or hasattr(param, "ds_id"):
            raise ValueError(
                "a matrix learner cannot see the matrices that FullyShardedDataParallel and "
                "DeepSpeed have flattened. Use fully_shard."
            )
        layout = group.get("matrix", route.matrix)
        layout = (route.matrix or True) if layout is True else layout
        route = route._replace(width=route.width or _inputs(param, layout))
        if layout is False:
            # A field such as `betas` is meant for the matrices, unless the group has none.
            kept = (k for k in group if k in DECLARED or "matrix" in group)
            keys = {**group, **as_rest(route)}
            keys |= {key: group[key] for key in kept if key not in ("learner", "matrix")}
        else:
            keys = {"split": route.split, **as_matrix(route), **group, "matrix": layout}
        own = repr(
            [keys.get(key) for key in ("matrix", "split", "lr_factor", "weight_decay", "learner")]
        )
        found.setdefault(own, keys | {"params": []})["params"].append(item)
    return sorted(found.values(), key=lambda keys: not keys["matrix"])


def _inputs(param: torch.Tensor, layout: Any) -> int | None:
    if nn.parameter.is_lazy(param) or param.ndim < 2:
        return None
    return Matrices(param.shape, layout or True, 1, None, "").inputs


def named(group: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each item of a group, which may have a name, with its parameter."""
    items = [params] if isinstance(params := group["params"], torch.Tensor) else params
    return [(item, item[1] if isinstance(item, tuple) else item) for item in items]
