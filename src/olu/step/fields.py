"""Take a learner's hyperparameters and state apart into named numbers, and put them together."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from olu.learners import Learner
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

    def note(name: str, value: float) -> type:
        floats[name] = value
        return float

    return _frozen(substitute(learner, note)), floats


def substitute(learner: Learner, replace: Callable[[str, float], Value], prefix: str = "") -> Any:
    """A copy with each float replaced, made without running the constructor's checks."""
    learner_type: type = type(learner)
    attributes, floats = _attributes(learner), _float_fields(learner_type)

    def visit(value: Any, name: str, is_float: bool) -> Any:
        if type(value) is float or getattr(value, "weak", None) is True:  # or traced already
            return replace(name, value)
        if isinstance(value, Learner):
            return substitute(value, replace, f"{name}_")
        if isinstance(value, tuple | list):
            return _like(value, [visit(v, f"{name}_{i}", is_float) for i, v in enumerate(value)])
        if getattr(value, "shape", None) == ():
            return visit(value.item(), name, is_float)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        # `clip=1` means 1.0, and must not get a kernel of its own.
        return replace(name, float(value)) if is_number and is_float else value

    clone = object.__new__(type(learner))
    for name, value in attributes.items():
        object.__setattr__(clone, name, visit(value, prefix + name, name in floats))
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


def _attributes(learner: Learner) -> dict[str, Any]:
    """Fields, and whatever `__post_init__` derived from them: that must not be compiled in."""
    return settings(learner) | vars(learner)


@functools.cache
def _fields(learner_type: type) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(learner_type) if dataclasses.is_dataclass(learner_type) else ()


@functools.cache
def _float_fields(learner_type: type) -> frozenset[str]:
    return frozenset(field.name for field in _fields(learner_type) if "float" in str(field.type))


def _frozen(value: Any) -> Any:
    if isinstance(value, Learner):
        return type(value), tuple(vars(value)), _frozen(tuple(vars(value).values()))
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
    if type(value).__hash__ is None:
        raise TypeError(
            f"a hyperparameter must be a number, a tuple, a string or None, not {value!r:.60}"
        )
    return value
