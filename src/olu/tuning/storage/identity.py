"""Tell whether stored runs are of this task, and of this optimizer as it is now.

Code alone cannot say, since data and globals change too. So each is run briefly, and known by the
figures that come out.
"""

import functools
import hashlib
import inspect
import itertools
import math
import numbers
import platform
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from olu.learners import Learner
from olu.tuning.contenders.contender import Contender
from olu.tuning.storage.log import Log
from olu.tuning.training import Randomness, Task, Training

REHEARSAL_STEPS = 6
TOLERANCE = 1e-3  # other hardware rounds otherwise


def examine(task: Task, steps: int) -> dict[str, Any]:
    """Check that the task can be trained, and describe it. Figures that do not repeat are None."""
    (model, figures), (twin, again) = _probe(task, steps), _probe(task, steps)
    if {p.data_ptr() for p in _trained(model)} & {p.data_ptr() for p in _trained(twin)} - {0}:
        raise ValueError("make_model must return a fresh module each time, with weights of its own")
    shapes = [(name, tuple(p.shape), p.dtype) for name, p in model.named_parameters()]
    return {
        "steps": steps,
        "model": _digest(shapes),
        "untrained": figures[0],
        "figures": [a if _close(a, b, 1e-5) else None for a, b in zip(figures, again, strict=True)],
    }


def _probe(task: Task, steps: int) -> tuple[nn.Module, list[float]]:
    with Randomness(0).in_use(), torch.enable_grad():
        model = task.make_model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"make_model must return a torch.nn.Module, not {model!r:.60}")
        if not (weights := _trained(model)):
            raise ValueError("the model has no parameter to train")
        figures = [task.validate(model)]
        for step in (0, steps // 2, steps - 1):
            loss = task.training_loss(model, step)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise TypeError(
                    f"training_loss must return a scalar tensor with a gradient, not {loss!r:.60}"
                )
            model.zero_grad()
            loss.backward()
            if not (gradients := [p.grad for p in weights if p.grad is not None]):
                raise ValueError("training_loss must use the model that it is given")
            figures += [loss.item(), _norm(gradients)]
    model.zero_grad()
    if not all(map(math.isfinite, figures)):
        raise ValueError("the untrained model's losses and gradients must be finite")
    return model, figures


def require_same_task(log: Log, task: dict[str, Any], place: str) -> dict[str, Any]:
    """The task as the log first recorded it. Raises if this is another."""
    stored = log.record("task", task)
    pairs = zip(stored["figures"], task["figures"], strict=True)
    if stored["steps"] != task["steps"]:
        reason = f"its runs have {stored['steps']} steps, not {task['steps']}"
    elif stored["model"] != task["model"]:
        reason = "the model's parameters differ"
    elif not all(None in pair or _close(*pair, TOLERANCE / 10) for pair in pairs):
        reason = "the untrained model's losses or gradients differ"
    else:
        return stored
    raise ValueError(f"{place} holds runs of another task: {reason}. Choose another, or delete it")


def key_of(log: Log, task: Task, name: str, contender: Contender, steps: int) -> str:
    """What this optimizer's runs are stored under. An optimizer that has changed gets a new key."""
    (made, moves), (_, again) = _rehearse(task, contender, steps), _rehearse(task, contender, steps)
    settings = _plain(list(contender.settings(contender.start).items()))
    stem = f"{name} {_digest([made, settings, list(contender.ranges.items())])}"
    repeats = _alike(moves, again, TOLERANCE / 10)
    for version in itertools.count():
        stored = log.record(f"{stem} {version}", moves)
        if not repeats or _alike(stored, moves, TOLERANCE):
            break
    return f"{stem} {version}"


@functools.cache
def of_clock(machine: str) -> str:
    """Seconds, unlike losses, hold only on this host and for this very source of the library."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return _digest([machine, platform.node(), [file.read_bytes() for file in files]])


def _rehearse(task: Task, contender: Contender, steps: int) -> tuple[list, list[float]]:
    """What the optimizer is made of, and how a few steps move the weights."""
    made: list = [list(_code(contender.optimizer))]
    try:
        training = Training(task, contender, contender.start, 0, steps)
        made.append([round(training.schedule(steps * k // 16, steps), 9) for k in range(16)])
        for one in training.optimizers:
            made.append([*_code(type(one)), *_code(getattr(one, "learner", None))])
            made.append([_plain(sorted(group.items())) for group in one.param_groups])
        before = [p.detach().clone() for p in _trained(training.model)]
        training.advance(min(steps, REHEARSAL_STEPS))
    except Exception as error:  # its trials will record the cause
        return [*made, type(error).__name__], [0.0, 0.0]
    moves = [p.detach() - old for p, old in zip(_trained(training.model), before, strict=True)]
    figures = [_norm(moves), _norm([move.real.clamp(min=0) for move in moves])]
    return made, [figure if math.isfinite(figure) else -1.0 for figure in figures]


def _code(thing: Any) -> Iterator[Any]:
    """The instructions of a function, a learner or an optimizer class, without their places."""
    if isinstance(thing, CodeType):
        yield thing.co_code.hex(), thing.co_names
        for constant in thing.co_consts:
            yield from _code(constant) if isinstance(constant, CodeType) else [_plain(constant)]
    elif isinstance(thing, Learner):
        yield _plain(thing)
        for kind in type(thing).__mro__:
            for name, member in vars(kind).items():
                yield from () if name.startswith("__") else _code(member)
        for inner in vars(thing).values():
            yield from _code(inner)
    elif isinstance(thing, type):
        yield thing.__name__
        yield from _code(getattr(thing, "step", None))
    elif isinstance(thing, functools.partial):
        yield from _code(thing.func)
    elif code := getattr(inspect.unwrap(thing), "__code__", None):
        yield from _code(code)


def _plain(value: Any) -> Any:
    """A value as every process would write it: with no address, and in no hash's order."""
    if isinstance(value, Learner):
        return type(value).__name__, _plain(sorted(vars(value).items()))
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if value is None or isinstance(value, numbers.Number | str | torch.dtype):
        return str(value)
    return type(value).__name__


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def _norm(tensors: list[Tensor]) -> float:
    parts = (t.coalesce().values() if t.is_sparse else t for t in tensors)
    return math.hypot(*(float(part.abs().float().norm()) for part in parts))


def _close(a: float, b: float, tolerance: float) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


def _alike(first: list[float], second: list[float], tolerance: float) -> bool:
    return all(_close(a, b, tolerance) for a, b in zip(first, second, strict=True))


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
