"""Take a learner's hyperparameters and state apart into named numbers, and put them together."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from olu.learners import Learner
from olu.learners.base import is_traced
from olu.ops import Value


def settings(learner: Learner) -> dict[str, Any]:
    """The dataclass fields that a learner is constructed from."""
    if not isinstance(learner, Learner):
        raise TypeError(f"expected an instance of olu.Learner, such as olu.Adam(), not {learner!r}")
    learner_type: type = type(learner)
    return {f.name: getattr(learner, f.name) for f in _fields(learner_type) if f.init}


def describe(learner: Learner) -> tuple[Hashable, dict[str, float]]:
    """Its kind, and its floats by names such as `betas_0`.

    Kernels read the floats at run time, so learners of one kind share them.
    """
    floats: dict[str, float] = {}
    return _mapped(learner, "", floats.__setitem__, _as_key), floats


def substitute(learner: Learner, replace: Callable[[str, float], Value]) -> Any:
    """A copy with each float replaced, made without running the constructor's checks."""
    return _mapped(learner, "", replace, _as_learner)


def _mapped(learner: Learner, prefix: str, replace: Callable, build: Callable) -> Any:
    """Its fields, and whatever `__post_init__` derived from them, which must not be compiled in."""
    if not isinstance(learner, Learner):
        settings(learner)
    learner_type: type = type(learner)
    floats = _float_fields(learner_type)

    def visit(value: Any, name: str, is_float: bool) -> Any:
        if type(value) is float:
            return replace(name, value)
        if isinstance(value, tuple | list):
            items = [visit(v, f"{name}_{i}", is_float) for i, v in enumerate(value)]
            return tuple(items) if type(value) is tuple else _like(value, items)
        if value is None or isinstance(value, bool | str):
            return value if build is _as_learner else repr(value)
        if isinstance(value, Learner):
            return _mapped(value, f"{name}_", replace, build)
        if is_traced(value) and "float" in str(value.dtype):
            return replace(name, value)
        if getattr(value, "shape", None) == ():
            return visit(value.item(), name, is_float)
        if is_float and isinstance(value, numbers.Real):  # `clip=1` must not get its own kernel
            return replace(name, float(value))
        if type(value).__hash__ is None:
            raise TypeError(
                f"a hyperparameter must be a number, a tuple, a string or None, not {value!r:.60}"
            )
        return value

    attributes = vars(learner)
    if hasattr(learner, "__slots__"):
        attributes = settings(learner) | attributes
    return build(learner, {k: visit(v, prefix + k, k in floats) for k, v in attributes.items()})


def _as_key(learner: Learner, attributes: dict[str, Any]) -> Hashable:
    return type(learner), *attributes.items()


def _as_learner(learner: Learner, attributes: dict[str, Any]) -> Learner:
    clone = object.__new__(type(learner))
    for name, value in attributes.items():
        object.__setattr__(clone, name, value)
    return clone


def flatten(state: Any) -> dict[str, Value]:
    """The numbers in a state, by names such as `total` or `experts_0_ratio`."""
    return dict(_leaves(state, ""))


def unflatten(like: Any, values: Mapping[str, Value], name: str = "") -> Any:
    """A state of the same form as `like`. Fields missing from `values` keep theirs."""
    if not isinstance(like, tuple):
        return values.get(name, like)
    return _like(like, [unflatten(v, values, inner) for inner, v in _branches(like, name)])


def _leaves(tree: Any, name: str) -> Iterator[tuple[str, Value]]:
    if isinstance(tree, tuple):
        for inner, branch in _branches(tree, name):
            yield from _leaves(branch, inner)
    else:
        yield name, tree


def _branches(tree: tuple, name: str) -> list[tuple[str, Any]]:
    keys = getattr(tree, "_fields", range(len(tree)))
    return [(f"{name}_{key}" if name else str(key), v) for key, v in zip(keys, tree, strict=True)]


def _like(model: tuple | list, items: list[Any]) -> tuple:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)  # type: ignore[return-value]


@functools.cache
def _fields(learner_type: type) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(learner_type) if dataclasses.is_dataclass(learner_type) else ()


@functools.cache
def _float_fields(learner_type: type) -> frozenset[str]:
    return frozenset(field.name for field in _fields(learner_type) if "float" in str(field.type))
