"""Annotations for `State` fields, which let compact storage spend its bits well.

They are optional, and change nothing in a learner's arithmetic.

>>> from typing import NamedTuple
>>> class State(NamedTuple):
...     norm: Scale = 0.0
...     total: float = 0.0
>>> declared(State())
{'norm': 'scale'}
"""

import sys
import typing
from typing import Annotated, Any

Ratio = Annotated[float, "ratio"]
"""Signed, and near 1 in size however large or small the losses are."""

Scale = Annotated[float, "scale"]
"""Never negative, and of any size. Its relative error is what matters."""

Mean = Annotated[float, "mean"]
"""A moving average of some values, beside the `MeanSquare` of the same values."""

MeanSquare = Annotated[float, "mean square"]
"""A moving average of their squares."""

Exact = Annotated[float, "exact"]
"""Never compressed. For counts, and for sums that must not forget. `int` means this too."""


def of_each(state: Any, outer: str | None = None) -> Any:
    """A state of the same form, with each number's kind, or None, in its place."""
    if not isinstance(state, tuple):
        return outer
    if not hasattr(state, "_fields"):
        return tuple(of_each(item, outer) for item in state)
    own = declared(state)
    return type(state)(*(of_each(getattr(state, f), own.get(f, outer)) for f in state._fields))


def declared(state: Any) -> dict[str, str]:
    """The kinds of a NamedTuple's own annotated fields. `tuple[Ratio, ...]` counts as `Ratio`."""
    if not hasattr(state, "_fields"):
        return {}
    # NamedTuple keeps postponed annotations as text, which is resolved in the class's module.
    module = getattr(sys.modules.get(type(state).__module__), "__dict__", {})
    try:
        hints = typing.get_type_hints(type(state), globals() | module, include_extras=True)
    except NameError:
        return {}
    return {name: kind for name, hint in hints.items() if (kind := _kind(hint))}


def _kind(hint: Any) -> str | None:
    if hint is int:
        return "exact"
    if hint in (Ratio, Scale, Mean, MeanSquare, Exact):
        return hint.__metadata__[0]
    return _kind(typing.get_args(hint)[0]) if typing.get_origin(hint) is tuple else None
