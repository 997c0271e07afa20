"""Read a parameter group: check its values, find its learner, and notice when they change."""

import copy
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from inspect import get_annotations
from typing import Any

import numpy as np
import torch

from olu.compile.names import LR, Name
from olu.compile.rules.rule import Rule
from olu.compile.rules.tracing import ANY_SHAPE, Shape, Variants, initial_state, trace, variants
from olu.compile.step import Dtypes, Step, step_for
from olu.compile.storage import Start, codes_for
from olu.learners import Learner
from olu.learners.ftrl import in_ratio_form
from olu.step import fields, options
from olu.step.formats import WITH_BLOCKS
from olu.torch.matrices import Matrices

NOTE = "olu"
"""The key of the dict that marks a group as ours, and names its learner."""

_OPTIONS = *options.DECLARED, "matrix", "split"  # `lr` is the first
_OTHERS, _FIELDS = slice(1, len(_OPTIONS)), slice(len(_OPTIONS), None)
_IMMUTABLE = frozenset([float, int, bool, str, type(None)])


class Learners:
    """An optimizer's learners by name, each with its rule as it stood when it was added."""

    def __init__(self, *learners: Learner) -> None:
        self.by_name: dict[str, Learner] = {}
        self._rules: dict[Hashable, Variants] = {}
        self._starts: dict[Hashable, Start] = {}
        for learner in learners:
            self.add(learner)

    def __reduce__(self) -> tuple:
        return Learners, tuple(self.by_name.values())

    def __deepcopy__(self, memo: dict) -> "Learners":
        twin = Learners()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def add(self, learner: Learner) -> str:
        """The name of a learner that the keys of a group can turn into this one."""
        values = learner_defaults(learner)
        self._rules.setdefault(fields.describe(learner)[0], variants(learner)).get(learner)
        self.start(learner, keep=True)
        for name, known in self.by_name.items():
            if type(known) is type(learner) and _with(known, values) == _with(learner, values):
                return name
        name = type(learner).__name__
        name += f" {len(self.by_name)}" * (name in self.by_name)
        self.by_name[name] = learner
        return name

    def rule(self, learner: Learner, first: Learner, shape: Shape = ANY_SHAPE) -> Rule:
        """Another kind or shape may need another trace. That is right if `first` gives its own."""
        kind = fields.describe(learner)[0]
        if (rule := self._rules.setdefault(kind, variants(learner)).find(shape)) is None:
            if trace(first) != self._rules[fields.describe(first)[0]].get(first):
                raise RuntimeError(
                    f"{type(first).__name__}'s code or globals have changed since the optimizer "
                    f"was made, and {learner} needs tracing anew. Make a new optimizer."
                )
            rule = self._rules[kind].get(learner, shape)
        return rule

    def start(self, learner: Learner, keep: bool = False) -> Start:
        kind, floats = fields.describe(learner)
        key = kind, *floats.values()
        start = self._starts.get(key) or Start(fields.flatten(initial_state(learner)))
        return self._starts.setdefault(key, start) if keep else start


class Group:
    """A group's values as of the last `refresh`."""

    learner: Learner
    options: options.Options  # with every float 0: those are in `numbers`
    rule: Rule
    clips: bool
    kernels: Hashable  # what in the group selects its kernels. Its floats never do.
    device_lr: torch.Tensor | None  # an lr that the host must not wait for

    def __init__(self, learners: Learners, group: Mapping[str, Any]) -> None:
        self.learners, self._first = learners, learners.by_name[group[NOTE]["learner"]]
        self._fields = tuple(learner_defaults(self._first))
        self._others = fields.settings(self._first)
        self._keys = *_OPTIONS, *self._fields
        if missing := [key for key in (*options.FIELDS, *self._fields) if key not in group]:
            raise KeyError(f"a parameter group lacks the key {missing[0]!r}")
        self._seen: tuple = ()  # empty if some value could change without being replaced
        self._kind: Hashable = None
        self.numbers: dict[Name, float] = {}  # what the kernels read at run time
        self.refresh(group)

    @property
    def stored_form(self) -> Learner:
        return in_ratio_form(self.learner) if self.options.state in WITH_BLOCKS else self.learner

    def matrices(self, param: torch.Tensor, label: str) -> Matrices | None:
        if not self.rule.is_matrix:
            return None
        if param.is_complex():
            raise TypeError(f"{label} is complex, and a matrix learner takes only real weights")
        return Matrices(param.shape, *self._layout, self.learner, label)

    def variant(self, shape: Shape) -> Rule:
        if shape not in self._variants:
            self._variants[shape] = self.learners.rule(self.learner, self._first, shape)
        return self._variants[shape]

    def step(self, dtypes: Dtypes, shape: Shape = ANY_SHAPE) -> Step:
        """For a matrix learner, that of blocks of this shape."""
        rule, codes = self.rule, self._codes
        if shape != ANY_SHAPE:
            rule = self.variant(shape)
            codes = codes_for(rule, self.options, self.settings, self.start)
        return step_for(rule, self.options, codes, dtypes)

    def refresh(self, group: Mapping[str, Any]) -> bool:
        """Read the group again. True if it may have changed."""
        if NOTE not in group:  # a wrapper has loaded torch's groups in place of ours
            raise KeyError(NOTE)
        values: tuple = tuple(map(group.get, self._keys))
        seen = self._seen
        same_options = same_fields = False
        try:
            if seen and type(values[0]) is not torch.Tensor:
                if values == seen:
                    return False
                # Schedulers change lr at every step, and some a beta.
                same_options = type(values[0]) is float and values[_OTHERS] == seen[_OTHERS]
                same_fields = values[_FIELDS] == seen[_FIELDS]
        except (ValueError, RuntimeError):  # an array has no `==`; reading it says what is wrong
            pass
        self._seen, kind, lasting = (), self._kind, True
        if not same_fields:
            lasting = self._read_learner(values[_FIELDS])
        if same_options and self._kind == kind and math.isfinite(values[0]):
            self.numbers[LR] = values[0]
        else:
            self._read_options(group)
            lasting = _is_immutable(values)
        if not (same_options and same_fields):
            self._codes = codes_for(self.rule, self.options, self.settings, self.start)
            self.kernels = self.rule, self.options, self._codes, self.clips, self._layout
        self._seen = values if lasting else ()
        return True

    def _read_learner(self, values: tuple) -> bool:
        """True if the values cannot change in place."""
        if not (lasting := _is_immutable(values)):
            values = tuple(map(plain, self._fields, values))
        self.learner = _with(self._first, zip(self._fields, values, strict=True), self._others)
        self._kind, self.settings = fields.describe(self.learner)
        for name, value in self.settings.items():
            self.numbers[("setting", name)] = value  # type: ignore[index]  # a Name, but quicker
        return lasting

    def _read_options(self, group: Mapping[str, Any]) -> None:
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True is not supported: autograd cannot see into a fused step. "
                "Use torch.optim for that."
            )
        lr = group["lr"]
        on_device = isinstance(lr, torch.Tensor) and lr.is_cuda and lr.numel() == 1
        values = {**group, "lr": 0.0} if on_device else group
        names = (name for name in options.DECLARED if name in options.FIELDS or name in group)
        given = options.checked({name: plain(name, values[name]) for name in names})
        self.numbers |= {Name("option", name): value for name, value in given.floats().items()}
        if on_device:  # unlike 0, this differs from any lr that the host gives later
            self.numbers[LR] = math.nan
        self.options = given.replace_floats(lambda _: 0.0)
        self.clips, self.device_lr = group["max_grad_norm"] is not None, lr if on_device else None
        self.rule = self.learners.rule(self.stored_form, self._first)
        self.start, self._variants = self.learners.start(self.stored_form), dict[Shape, Rule]()
        self._layout = group.get("matrix", True), plain("split", group.get("split", 1))
        if bool(group.get("matrix", self.rule.is_matrix)) != self.rule.is_matrix:
            name = type(self.learner).__name__
            raise ValueError(f'a group of {name} cannot have "matrix": {group["matrix"]!r}')


def labelled(
    param_groups: Sequence[Mapping[str, Any]], known: Mapping[Any, Any] | None = None
) -> Iterator[tuple[int, torch.Tensor, str]]:
    """Each parameter, with its group's number and what an error should call it.

    `known` has the routes that a module gave.
    """
    seen = set()
    for number, group in enumerate(param_groups):
        names = group.get("param_names", ())
        for at, param in enumerate(group["params"]):
            name = names[at] if at < len(names) else known and param in known and known[param].name
            label = f"parameter {name!r}" if name else f"parameter {at} of group {number}"
            if id(param) in seen:
                raise ValueError(f"{label} is listed twice, and would be stepped twice")
            seen.add(id(param))
            yield number, param, label


def learner_defaults(learner: Learner) -> dict[str, Any]:
    """The fields of a learner that are keys of its groups: those that a checkpoint can hold."""
    values = {k: plain(k, v) for k, v in fields.settings(learner).items()}
    if not dataclasses.is_dataclass(learner) and (vars(learner) or get_annotations(type(learner))):
        raise TypeError(
            f"{type(learner).__name__} has settings, which become keys of param_groups. Declare "
            "them as annotated fields, under @dataclass(frozen=True)."
        )
    if taken := sorted(values.keys() & {*_OPTIONS, "params", "param_names", "learner", NOTE}):
        raise ValueError(
            f"{type(learner).__name__} has a field {taken[0]!r}, which is a key that the optimizer "
            "uses itself in param_groups. Give the field another name."
        )
    return {name: value for name, value in values.items() if _is_immutable(value)}


def refuse_idle_keys(group: Mapping[str, Any], learner: Learner) -> None:
    """A key that names one of the learner's attributes, but no field, would have no effect."""
    for key in group.keys() - learner_defaults(learner).keys():
        if isinstance(key, str) and not callable(getattr(learner, key, callable)):
            raise ValueError(
                f"a group cannot set {type(learner).__name__}'s {key!r}: only annotated dataclass "
                "fields that hold numbers, strings or None"
            )


def plain(name: str, value: Any) -> Any:
    """A Python number for a tensor or a NumPy scalar, and a tuple for any sequence."""
    if type(value) in _IMMUTABLE or hasattr(value, "_fields"):
        return value
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}")
    is_array = isinstance(value, np.ndarray) and value.size > 1
    if is_array or (isinstance(value, Sequence) and not isinstance(value, str)):
        return tuple(plain(name, item) for item in value)
    return value.item() if hasattr(value, "item") else value


def _with(learner: Learner, changes: Any, settings: dict[str, Any] | None = None) -> Learner:
    """A copy with some fields changed, which its constructor checks."""
    (values := dict(settings or fields.settings(learner))).update(changes)
    try:
        return type(learner)(**values) if values else learner
    except TypeError as error:
        raise TypeError(f"{type(learner).__name__} cannot take {values}: {error}") from error


def _is_immutable(value: Any) -> bool:
    if type(value) is not tuple:
        return type(value) in _IMMUTABLE
    return _IMMUTABLE.issuperset(map(type, value)) or all(map(_is_immutable, value))
