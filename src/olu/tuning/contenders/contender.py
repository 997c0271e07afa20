"""An optimizer as an entry in a comparison: its settings, their ranges, and how to build it."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from olu.learners import Learner
from olu.signatures import signature
from olu.torch import OLU
from olu.tuning.contenders.ranges import Range
from olu.tuning.contenders.settings import FIRST_RATE, configured, name_of, settings_of, takes_dict


class Contender:
    """An optimizer for `olu.compare`, with settings that are fixed or have ranges of your own.

    Args:
        optimizer: a learner, an optimizer class, or a function `(model, lr=..., ...)` that returns
            one optimizer or several.
        tune: False keeps every setting at its default, unless it is given here.
        schedule: `(step, steps)` to the factor on the rate. By default it is `warm_then_decay`, and
            `warm_then_hold` for an optimizer or learner with "ScheduleFree" in its class's name.
        **settings: a `Range` to search, or a value to keep. A tuple may hold both.

    >>> import torch
    >>> adam = Contender(torch.optim.AdamW, betas=(Range(0.5, 0.95), 0.99), weight_decay=0.1)
    >>> adam.start
    {'lr': 0.001, 'betas[0]': 0.9}
    >>> adam.settings(adam.start)
    {'lr': 0.001, 'betas': (0.9, 0.99), 'weight_decay': 0.1}
    """

    def __init__(
        self,
        optimizer: Any,
        /,
        *,
        tune: bool = True,
        schedule: Callable[[int, int], float] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(optimizer, functools.partial) and not optimizer.args:
            optimizer, settings = optimizer.func, optimizer.keywords | settings
        if isinstance(optimizer, type) and issubclass(optimizer, Learner):
            optimizer = optimizer()
        if not isinstance(optimizer, Learner) and not callable(optimizer):
            raise TypeError(
                "an optimizer to compare is a learner, an optimizer class or a function of the "
                f"model and settings, not a {type(optimizer).__name__}"
            )
        self.optimizer, self.schedule = optimizer, schedule
        self.ranges: dict[str, Range] = {}
        self.start: dict[str, float] = {}  # the first trial's values
        self._settings: dict[str, Any] = {}
        declared = settings_of(optimizer, settings)
        for name, (default, ranges, required) in declared.items():
            known = len(self.ranges)
            if name in settings:
                self._settings[name] = self._take(name, settings[name], default)
            else:
                setting = self._take(name, ranges if tune else None, default, own=True)
                if len(self.ranges) > known or required or name == "lr":
                    self._settings[name] = setting
        for name in [name for name in settings if name not in declared]:
            self._settings[name] = self._take(name, settings[name], None)

    def _take(self, name: str, given: Any, default: Any, own: bool = False) -> Any:
        """Note each range in `given`. With `own` it holds only ranges, or None for a default."""
        if type(given) in (tuple, list):
            olds = default if isinstance(default, tuple | list) else ()
            olds = [*olds, *[None] * len(given)]
            return tuple(self._take(f"{name}[{i}]", v, olds[i], own) for i, v in enumerate(given))
        if not isinstance(given, Range):
            return default if own else given
        limits = self.ranges[name] = given.for_setting(name)
        if not isinstance(default, numbers.Real):
            self.start[name] = limits.clip(FIRST_RATE) if name == "lr" else limits.at(0.5)
        else:
            self.start[name] = float(default) if own else limits.clip(float(default))
        return limits

    def settings(self, values: Mapping[str, float]) -> dict[str, Any]:
        """The searched and the fixed settings, as keyword arguments."""

        def fill(name: str, setting: Any) -> Any:
            if type(setting) is tuple:
                return tuple(fill(f"{name}[{i}]", part) for i, part in enumerate(setting))
            return values.get(name, setting)

        return {name: fill(name, setting) for name, setting in self._settings.items()}

    def build(self, model: nn.Module, values: Mapping[str, float]) -> list[Optimizer]:
        """The optimizers that together train this model."""
        make, settings = self.optimizer, self.settings(values)
        if isinstance(make, Learner):
            learner, options = configured(make, settings)
            return [OLU(model, learner, **options)]
        first = next(iter(signature(make).parameters))
        if isinstance(make, type):
            takes_module = issubclass(make, OLU) or first in ("model", "module")
        else:
            takes_module = first not in ("params", "parameters")
        target = model if takes_module else model.parameters()
        made = make(target, settings) if takes_dict(make) else make(target, **settings)
        optimizers = list(made) if isinstance(made, tuple | list) else [made]
        if not optimizers or not all(hasattr(one, "param_groups") for one in optimizers):
            raise TypeError(
                f"{name_of(make)} must return one optimizer or several, not {made!r:.60}"
            )
        return optimizers
