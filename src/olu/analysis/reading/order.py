"""Find the columns that count the rounds, and put the rounds in their order, oldest first."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from olu.analysis.reading.names import Role

_UNIX_TIME = 1e9  # Every time since 2001 is more seconds than this.


class Key(NamedTuple):
    """A column that may order the rows. Dates are in days, and NaN if they could not be read."""

    label: str
    role: Role
    values: np.ndarray


def counters(values: np.ndarray) -> np.ndarray:
    """Which columns look like an index or a clock: they never turn back, nor fall below zero.

    Whole numbers and Unix times need three values to count. Others must rise, through twenty,
    because gradients do decay. If every column is like that, only Unix times stand out.
    """
    later, earlier = values[1:], values[:-1]
    rises, falls = (later > earlier).sum(axis=0), (later < earlier).sum(axis=0)
    steady = (values >= 0).all(axis=0) & (rises * falls == 0) & (rises + falls >= 2)
    low, high = values.min(axis=0), values.max(axis=0)
    clocks = steady & (low >= _UNIX_TIME) & (high / 2 < low)
    found = clocks | (steady & (rises >= 19))
    found[steady] |= (values[:, steady] % 1 == 0).all(axis=0)
    return clocks if found.all() else found


def refuse_counter(label: str, number: int, values: np.ndarray) -> NoReturn:
    raise ValueError(
        f"{label} looks like an index or a time: it runs from {values[0]:.12g} to "
        f"{values[-1]:.12g}. Leave it out with --ignore {number}, or name the gradients with --use"
    )


def unnamed_key(label: str, values: np.ndarray) -> list[Key]:
    """A key, if a column that the user left out counts the rounds, whatever its name."""
    counts = (values % 1 == 0).all() or values.min() >= _UNIX_TIME
    steady = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
    counts = counts and steady and len(values) > 2 and values.min() >= 0
    return [Key(label, Role.TIME, values)] if counts else []


def arrange(values: np.ndarray, keys: Sequence[Key], newest_first: bool | None) -> np.ndarray:
    """The rows, oldest first. The surest keys that rise or fall decide, and shuffled steps sort."""
    if newest_first is not None:
        return values[::-1] if newest_first else values
    keys = [key for key in keys if (key.values != key.values[0]).any()]
    doubt = None
    for role in (Role.STEP, Role.TIME, Role.ROW):
        peers = [key for key in keys if key.role == role]
        rising = [key for key in peers if (np.diff(key.values) >= 0).all()]
        falling = [key for key in peers if (np.diff(key.values) <= 0).all()]
        if doubt and role == Role.ROW:
            _refuse(doubt)
        if rising and falling:
            if rising[0].label == falling[0].label:
                _refuse(f"{rising[0].label} may have the day or the month first")
            _refuse(f"{rising[0].label} rises, but {falling[0].label} falls")
        if rising:
            break
        if falling:
            return values[_reversal(falling, keys)]
        if peers and role == Role.STEP:
            orders = [np.argsort(key.values) for key in peers if _is_sortable(key.values)]
            if orders and all((order == orders[0]).all() for order in orders):
                return values[orders[0]]
            doubt = (
                f"{peers[0].label} holds dates that cannot be read"
                if np.isnan(peers[0].values).any()
                else f"{peers[0].label} turns back, as when a run is resumed or several are joined"
            )
    return values


def _reversal(falling: list[Key], keys: Sequence[Key]) -> np.ndarray:
    """A spreadsheet's sort keeps tied rows as they were, and a reversal does not."""
    tied = np.all([np.diff(key.values) == 0 for key in falling], axis=0)
    moves = [np.sign(np.diff(key.values)[tied]) for key in keys if key.role != Role.ROW]
    ways = {move[0] for move in moves if move.any() and (move == move[0]).all()}
    if tied.any() and len(ways) != 1:
        _refuse(f"{falling[0].label} falls, but nothing orders the rows that share a value")
    within = np.arange(len(tied) + 1) * (ways.pop() if ways else 1)
    return np.lexsort([within, *(key.values for key in falling)])


def _is_sortable(values: np.ndarray) -> bool:
    # Values must differ, and times by more than the hour that clocks go back each autumn.
    return bool(np.diff(np.sort(values)).min() > 1 / 24)


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"the order of the rounds is unclear: {cause}. Mend the rows, or say how they stand with "
        "--oldest-first or --newest-first"
    )
