"""Refuse a rule whose trace depends on something other than its arguments and its constants."""

import random
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from olu.kernels.graph import TraceError
from olu.learners import Learner

_RETRIES = 8  # a draw that only picks a branch may well give the same trace twice


def require_pure(learner: Learner, first: Hashable, trace_again: Callable[[], Hashable]) -> None:
    """A kernel would hold one draw of a random number, or one reading of a clock, for ever."""
    drawn = set(_streams())
    for _ in range(_RETRIES):
        before = _streams()
        is_same = trace_again() == first
        drawn &= {name for name, state in _streams().items() if state != before.get(name)}
        if not (is_same and drawn):
            break
    # Another thread may be the one that draws, so a stream that moved is not proof enough.
    methods = (getattr(type(learner), name) for name in ("observe", "play"))
    names = {name for method in methods for name in method.__code__.co_names}
    if is_same and not (drawn and any("rand" in name for name in names)):
        return
    cause = "reads something that changes, such as a random number, a clock or a counter"
    cause = f"draws from {min(drawn)}" if drawn else cause
    raise TraceError(
        f"{type(learner).__name__} is not pure: it {cause}. A rule is traced once, so every step "
        "would get the same value. Keep what changes in the State, or in a float field."
    )


def _streams() -> dict[str, Any]:
    """The states of the global random generators."""
    _, key, position, *_ = np.random.get_state()  # noqa: NPY002
    streams: dict[str, Any] = {
        "random": random.getstate(),
        "numpy.random": (bytes(np.asarray(key)), position),
    }
    if torch := sys.modules.get("torch"):
        streams["torch's generator"] = bytes(torch.get_rng_state().numpy())
    return streams
