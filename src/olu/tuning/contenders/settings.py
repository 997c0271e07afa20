"""Read what settings an optimizer has, from its signature or its dataclass fields."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from olu.learners import Learner
from olu.signatures import signature
from olu.torch import OLU
from olu.tuning.contenders.ranges import Range, usual_range

FIRST_RATE = 1e-3  # for an optimizer that has no default
_FIRST = {
    "lr": FIRST_RATE,
    "weight_decay": 0.0,
    "betas": (0.9, 0.999),
    "beta": 0.9,
    "momentum": 0.9,
}


class Setting(NamedTuple):
    """`ranges` is a range, None, or a tuple of those for a tuple."""

    default: Any
    ranges: Any
    required: bool = False


def settings_of(optimizer: Any, given: Iterable[str]) -> dict[str, Setting]:
    """The settings that it declares, the rate first. Raises if it cannot take those `given`."""
    is_learner = isinstance(optimizer, Learner)
    found = _of_learner(optimizer) if is_learner else _of_callable(optimizer)
    options, takes_any = _defaults(OLU if is_learner else optimizer)
    if is_learner or not (takes_any or takes_dict(optimizer)):
        for name in set(given) - found.keys() - options.keys():
            raise TypeError(
                f"{name_of(optimizer)} has no setting {name!r}: it has {', '.join(found)}"
            )
    for name in found.keys() - set(given):
        if found[name].default is Parameter.empty:
            raise TypeError(f"{name_of(optimizer)}'s {name} needs a default, a value or a Range")
    return dict(sorted(found.items(), key=lambda item: item[0] != "lr"))


def _of_learner(learner: Learner) -> dict[str, Setting]:
    found = {}
    for name, value, about in fields_of(learner):
        own = "range" in about
        found[name] = (
            Setting(value, _declared(name, about["range"], about.get("scale")))
            if own
            else _usual(name, value)
        )
    return found | {
        "lr": _usual("lr", Parameter.empty),
        "weight_decay": _usual("weight_decay", 0.0),
    }


def _of_callable(maker: Callable) -> dict[str, Setting]:
    if not signature(maker).parameters:
        raise TypeError(f"{name_of(maker)} must take the model, and then its settings")
    if takes_dict(maker):
        return {"lr": _usual("lr", Parameter.empty)}
    defaults, passes_on = _defaults(maker)
    # A class that passes keywords on has its parent's rate and decay, or with no settings all.
    for parent in getattr(maker, "__mro__", ())[1:]:
        if passes_on and "__init__" in vars(parent) and parent is not object:
            theirs, passes_on = _defaults(parent)
            names = theirs.keys() & {"lr", "weight_decay"} if defaults else theirs.keys()
            defaults |= {
                name: value
                for name, value in theirs.items()
                if name in names - defaults.keys()
                and (name in _FIRST or value is not Parameter.empty)
            }
    if passes_on:
        defaults.setdefault("lr", Parameter.empty)
    return {name: _usual(name, default) for name, default in defaults.items()}


def _defaults(maker: Callable) -> tuple[dict[str, Any], bool]:
    """The defaults of its arguments after the first, and whether it takes other keywords too."""
    given = list(signature(maker).parameters.values())
    rest = given[1:]
    named = {p.name: p.default for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return named, any(p.kind is p.VAR_KEYWORD for p in given)


def takes_dict(maker: Callable) -> bool:
    """Whether it is `(model, settings)`."""
    return list(_defaults(maker)[0]) == ["settings"]


def _usual(name: str, default: Any) -> Setting:
    if required := default is Parameter.empty:
        default = _FIRST.get(name, default)
    if type(default) in (tuple, list):
        ranges = tuple(usual_range(f"{name}[{i}]", part) for i, part in enumerate(default))
        return Setting(default, ranges, required)
    return Setting(default, usual_range(name, default), required)


def _declared(name: str, ends: Any, scale: Any) -> Any:
    if ends is None or isinstance(ends, Range):
        return ends
    if not isinstance(ends, tuple | list):
        raise TypeError(f"the range of {name} must be (low, high) or None, not {ends!r}")
    if len(ends) == 2 and all(isinstance(end, numbers.Real) for end in ends):
        return Range(ends[0], ends[1], scale)
    return tuple(_declared(name, part, scale) for part in ends)


def fields_of(learner: Any, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Name, value and metadata. A learner within a learner gives names such as `base.betas`."""
    for field in dataclasses.fields(learner) if dataclasses.is_dataclass(learner) else ():
        if field.init:
            value = getattr(learner, field.name)
            yield prefix + field.name, value, field.metadata
            if isinstance(value, Learner) and field.metadata.get("range", True) is not None:
                yield from fields_of(value, f"{prefix}{field.name}.")


def configured(learner: Any, settings: Mapping[str, Any]) -> tuple[Learner, dict[str, Any]]:
    """The learner with these settings, and those among them that are not its own."""
    rest, changes = dict(settings), {}
    for name, value, _ in fields_of(learner):
        if "." not in name:
            value = rest.pop(name, value)
            inner = [key for key in rest if key.startswith(f"{name}.")]
            if inner:
                value, _ = configured(value, {k.partition(".")[2]: rest.pop(k) for k in inner})
            changes[name] = value
    return dataclasses.replace(learner, **changes) if changes else learner, rest


def name_of(optimizer: Any) -> str:
    return getattr(optimizer, "__name__", type(optimizer).__name__)
