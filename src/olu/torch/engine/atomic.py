"""Run a change to weights or state whole: signals wait for it, and so do other threads."""

import _signal  # `signal` wraps it in conversions that cost a fifth of a small step
import os
import threading
import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any

# Ctrl-C, timeouts, and what schedulers send before they end a job, whose handlers often save it.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


class Atomic:
    """A lock. Call it with a function and its arguments."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all.add(self)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != threading.main_thread().ident:  # only that one runs handlers
            with self.lock:
                return function(*args)
        handlers = list(map(_signal.getsignal, _SIGNALS))
        handled = dict(compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers)))
        waiting: list[tuple[int, Any]] | None = []

        def wait(number: int, frame: Any) -> None:
            # A signal may cut short the putting back, which leaves this in a handler's place.
            handled[number](number, frame) if waiting is None else waiting.append((number, frame))

        try:
            for number in handled:
                _signal.signal(number, wait)
            with self.lock:
                return function(*args)
        finally:
            arrived, waiting = waiting, None
            for number, handler in handled.items():
                _signal.signal(number, handler)
            for number, frame in arrived:  # type: ignore[union-attr]
                handled[number](number, frame)


_all: weakref.WeakSet[Atomic] = weakref.WeakSet()


def _after_fork() -> None:
    for atomic in _all:  # the thread that held it does not exist here
        atomic.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
