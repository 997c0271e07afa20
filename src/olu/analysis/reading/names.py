"""What a column's or an array's name says about it, and which ones the user chose."""

import enum
import re
from collections.abc import Sequence

_NAMES_SHOWN = 8


class Role(enum.IntEnum):
    """What a column holds, if not gradients. The first three can order the rows, surest first."""

    STEP = 1  # a step or a date
    TIME = 2  # a clock or a count, which may also be a duration or a sample's number
    ROW = 3  # row numbers, which may have been given after the rows were sorted
    METRIC = 4
    LABEL = 5


_OF = r"(global|train|training|trainer|trainerglobal|optimizer|wall|run|elapsed|relative|unix)?"
_UNIT = r"(s|ms|sec|seconds|utc|no|num|number|id|idx|wall|process)?"
_INDICES = {
    Role.STEP: re.compile(
        rf"{_OF}(step|iter|iteration|round|epoch|timestamp|date|datetime|(?<=wall)time){_UNIT}"
    ),
    Role.TIME: re.compile(rf"{_OF}(t|time|timestep|batch|day|year|elapsed|seconds){_UNIT}"),
    Role.ROW: re.compile(rf"{_OF}(?<!run)(#|id|idx|index|row|unnamed\d+|level0){_UNIT}"),
}
_METRIC = re.compile(
    r"(.* )?(loss|acc|accuracy|perplexity|ppl|lr|learning ?rate)( step| epoch)?"
    r"|(.* )?grad(ient)? ?norm|lr (?!.*(grad|weight|bias))[a-z].*"
)
_LABEL = re.compile(r"(run|seed|rank|layer)( ?id)?")


def role(name: str) -> Role | None:
    """The role that a name states. Weights & Biases puts the run's name and " - " before it.

    >>> [getattr(role(name), "name", None) for name in ("a - _step", "Time (s)", "train/loss", "w")]
    ['STEP', 'TIME', 'METRIC', None]
    """
    words = re.findall(r"[^\W_]+|^#$", name.casefold().rpartition(" - ")[2])
    for found, pattern in _INDICES.items():
        if pattern.fullmatch("".join(words)):
            return found
    if _METRIC.fullmatch(" ".join(words)):
        return Role.METRIC
    return Role.LABEL if _LABEL.fullmatch(" ".join(words)) else None


def is_index(name: str) -> bool:
    """Whether a name says that its column counts or dates the rounds."""
    return role(name) in _INDICES


def twins(names: Sequence[str]) -> set[int]:
    """The `__MIN` and `__MAX` columns that Weights & Biases puts beside each series.

    >>> twins(["g", "g__MIN", "g__MAX", "h__max"])
    {1, 2}
    """
    folded = [name.casefold() for name in names]
    stems = set(folded)
    return {j for j, n in enumerate(folded) if n.endswith(("__min", "__max")) and n[:-5] in stems}


def label(names: Sequence[str], j: int) -> str:
    """A column, for a message."""
    return f"column {j + 1}" + (f" ({names[j]!r:.40})" if names[j] else "")


def choose(
    names: Sequence[str], use: Sequence[str], ignore: Sequence[str], noun: str = "column"
) -> list[int]:
    """The positions in `use`, or all, less those in `ignore`.

    Each is a name in any letter case, a number from 1, or a range of numbers.

    >>> choose(["Step", "a", "b", "c"], use=["step", "3-4"], ignore=["c"])
    [0, 2]
    """
    wanted = {i for key in use for i in _find(names, key, noun)} if use else set(range(len(names)))
    kept = sorted(wanted - {i for key in ignore for i in _find(names, key, noun)})
    if not kept:
        raise ValueError(f"--use and --ignore leave no {noun}")
    return kept


def listing(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.40}" for name in names[:_NAMES_SHOWN]) + more


def _find(names: Sequence[str], key: str, noun: str) -> Sequence[int]:
    for fold in (str, str.casefold):
        if found := [i for i, name in enumerate(names) if fold(name) == fold(key)]:
            return found
    if span := re.fullmatch(r"(\d+)(?:-(\d+))?", key):
        first, last = int(span[1]), int(span[2] or span[1])
        if 1 <= first <= last <= len(names):
            return range(first - 1, last)
    named = f": {listing(names)}" if any(names) else ""
    raise ValueError(
        f"there is no {noun} {key!r}. The {noun}s are numbered 1 to {len(names)}{named}"
    )
