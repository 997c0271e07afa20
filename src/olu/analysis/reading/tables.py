"""Which columns of a table are gradients. The table is a user's data frame, or was read as text."""

import re
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from olu.analysis.reading import names as naming
from olu.analysis.reading import order
from olu.analysis.reading.limits import require_size
from olu.analysis.reading.names import Role, label

DATE = re.compile(
    r"(\w{3,9},? )?(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|\d\d?:\d\d|\d{4}-\d\d$"
    r"|\d\d?[- ][a-z]{3,9}[- ,]+\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})",
    re.I,
)
NO_VALUE = re.compile(r"#?n/?a|nan|null|none|#\S+[!?]", re.I)
_TOTAL = re.compile(r"(grand )?totals?:?|sum|mean|average", re.I)
_DIGIT = re.compile(r"\d")
_EDGE = 8  # A counter with an unknown name is sought among this many columns at each side.


def from_frame(frame: Any) -> np.ndarray:
    """The gradients in a data frame or a series. An index of dates or steps orders its rows."""
    if not isinstance(frame, pd.DataFrame | pd.Series):
        frame = {name: np.asarray(frame[name]) for name in frame.columns}
    table = pd.DataFrame(frame)
    require_size(table.shape)
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    for level in map(table.index.get_level_values, range(table.index.nlevels)):
        if level.dtype.kind == "M" or naming.is_index(str(level.name)):
            table.insert(table.shape[1], str(level.name or ""), level, allow_duplicates=True)
    try:
        values, _, keys = select(table.set_axis(pd.RangeIndex(len(table), name="row")))
        return order.arrange(values, keys, None)
    except ValueError as error:  # What follows the cause is about the command's options.
        cause = re.sub(r"\. [^.]*--.*", "", str(error))
        raise ValueError(f"{cause}. Mend the frame, or pass its gradients as an array") from None


def select(
    table: pd.DataFrame, use: Sequence[str] = (), ignore: Sequence[str] = (), ordered: bool = False
) -> tuple[np.ndarray, list[str], list[order.Key]]:
    """The gradients, the columns that were left out, and the keys that order the rows.

    `ordered` is the user's word that every row is a round of one series.
    """
    if table.empty:
        raise ValueError("found no rows of numbers")
    names = list(table.columns)
    chosen = naming.choose(names, use, ignore)
    twins, roles = naming.twins(names), _roles(table)
    margins = {j for j in np.flatnonzero(table.isna().all()).tolist() if not names[j]}
    kept = chosen if use else [j for j in chosen if j not in roles and j not in twins]
    kept = [j for j in kept if use or j not in margins]
    left_out = [label(names, j) for j in sorted({*chosen} - {*kept} - margins)]
    if not kept:
        raise ValueError(f"no gradients, only {', '.join(left_out)}. Name them with --use")
    others = sorted({*range(len(names))} - {*kept} - twins - margins)
    keys = _keys(table, others, roles)

    values = _numbers(table, kept)
    if not use:
        for i in np.flatnonzero(order.counters(values)):
            order.refuse_counter(label(names, kept[i]), kept[i] + 1, values[:, i])
        _require_no_metric(names, kept)
    if not ordered:
        _require_one_series(table, [j for j in others if roles.get(j) == Role.LABEL], keys)
    return values, left_out, keys


def _roles(table: pd.DataFrame) -> dict[int, Role]:
    """The columns that are no gradients, by their names and what they hold."""
    names, roles = list(table.columns), {}
    for j, (name, dtype) in enumerate(zip(names, table.dtypes, strict=True)):
        role = naming.role(name)
        numeric, cornered = dtype.kind in "iuf", j == 0 and not name and any(names)
        if numeric and not role and not cornered:
            continue
        column = table.iloc[:, j].dropna()
        head = [str(cell).strip() for cell in column[:200]]
        if numeric and cornered:  # pandas and R leave the heading of their row numbers empty.
            whole = dtype.kind != "f" or (len(column) and column.is_unique)
            role = Role.ROW if whole and (column.abs().round() == column).all() else None
        elif numeric or any(re.match(r"-[\d.]+(e|$)", cell) for cell in head):
            # Whatever its name, a column with a negative number may be a gradient. But some
            # loops log a step or an epoch -1 before they train.
            least = -1 if role == Role.STEP else 0
            role = role if numeric and not (column < least).any() else None
        elif dtype.kind in "mM" or 2 * sum(bool(DATE.match(cell)) for cell in head) > len(head):
            role = Role.TIME if re.match(r"\d+:|-?\d+ days", "".join(head)) else Role.STEP
        elif not _DIGIT.search("".join(map(str, column.unique()))):
            role = role or (None if all(map(NO_VALUE.fullmatch, head)) else Role.LABEL)
        if role:
            roles[j] = role
    return roles


def _keys(table: pd.DataFrame, others: list[int], roles: dict[int, Role]) -> list[order.Key]:
    """What orders the rows, among the columns that are not read. Refuses a row of totals."""
    keys, names = [], list(table.columns)
    for j in others:
        role, name = roles.get(j), label(names, j)
        if role == Role.METRIC or (role is None and _EDGE <= j < len(names) - _EDGE):
            continue
        column = table.iloc[:, j]
        last = str(column.iloc[-1]).strip()
        if role == Role.LABEL:
            if _TOTAL.fullmatch(last) and (column == column.iloc[-1]).sum() == 1:
                raise ValueError(f"{_row(table, -1)} is not a round: {name} reads {last!r}")
        elif role is None:
            if column.dtype.kind in "iuf" and np.isfinite(column).all():
                keys += order.unnamed_key(name, column.to_numpy(float))
        elif column.notna().any():
            keys += [order.Key(name, role, values) for values in _readings(column, role)]
    indices = table.iloc[:, [j for j in others if roles.get(j, Role.LABEL) <= Role.ROW]]
    indices = indices.dropna(axis=1, how="all")
    if indices.size:
        words = indices.select_dtypes(exclude=["number", "datetime", "datetimetz"]).map(
            lambda cell: isinstance(cell, str) and not _DIGIT.search(cell)
        )
        words = words.loc[:, ~words.all()]
        if (bad := (words.any(axis=1) | indices.isna().all(axis=1)).to_numpy()).any():
            raise ValueError(f"{_row(table, bad.argmax())} is not a round: it has no step or time")
    return keys


def _readings(column: pd.Series, role: Role) -> list[np.ndarray]:
    """An index column as numbers. 01/02/2024 has two readings."""
    column = column.ffill().bfill()
    if column.dtype.kind in "iufm":
        return [pd.to_numeric(column).to_numpy(float)]
    column = column if column.dtype.kind == "M" else column.astype(str).str.strip()
    first = str(column.iloc[0])
    if not DATE.match(first):  # Such as "step 7" or "1,000".
        digits = column.str.replace(r"(?<=\d)(\.0$|[., ](?=\d{3}\b))", "", regex=True)
        return [digits.str.extract(r"(\d+\.?\d*)")[0].to_numpy(float)]
    layouts: list[dict[str, Any]] = [{"format": "ISO8601"}]
    if not re.match(r"\d{4}-", first):
        layouts = [{}, {"dayfirst": True}] if re.match(r"\d\d?[-/.]\d", first) else [{}]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # pandas' own doubts
        dates = [pd.to_datetime(column, errors="coerce", utc=True, **way) for way in layouts]
    days = [(date - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1) for date in dates]
    return [day.to_numpy(float) for day in [day for day in days if day.notna().all()] or days[:1]]


def _numbers(table: pd.DataFrame, kept: list[int]) -> np.ndarray:
    """The kept columns as floats, or an error that names the first cell with no number."""
    part = table.iloc[:, kept]
    for i, dtype in enumerate(part.dtypes):
        if dtype.kind not in "iuf":
            numbers = [c if isinstance(c, Real) else np.nan for c in part.iloc[:, i]]
            part.isetitem(i, np.array(numbers, float))
    narrow = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in part.dtypes)
    values = part.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)
    if (finite := np.isfinite(values)).all():
        return values
    t, i = divmod(int(finite.argmin()), len(kept))
    cell, name = table.iat[t, kept[i]], label(list(table.columns), kept[i])
    place, escape = f"{_row(table, t)}, {name}", f"leave the column out with --ignore {kept[i] + 1}"
    if table.iloc[:, kept[i]].isna().all():
        raise ValueError(f"{name} is empty: every value is missing. Export it again, or {escape}")
    if pd.isna(cell):
        raise ValueError(f"{place}: the value is missing. Fill it in, delete the row, or {escape}")
    if str(cell).strip().lower() in ("nan", "inf", "-inf"):
        raise ValueError(f"{place} is {str(cell).strip().lower()}: every value must be finite")
    if table.attrs.get("decimal") == ",":
        raise ValueError(
            f"{place}: {cell!r:.60} is not a number with a decimal comma. Mend it, or {escape}"
        )
    if re.fullmatch(r"[-+]?\d+,\d{3}", str(cell)):
        raise ValueError(
            f"{place}: the comma in {cell!r} may mark decimals or thousands. Pass --decimal , or "
            "save the numbers without thousands separators"
        )
    raise ValueError(f"{place}: {cell!r:.60} is not a number. Mend it, or {escape}")


def _require_no_metric(names: Sequence[str], kept: list[int]) -> None:
    """A signed `loss` alone is a sequence of losses. Beside other columns, it may be a metric."""
    metrics = [j for j in kept if naming.role(names[j]) == Role.METRIC]
    if 0 < len(metrics) < len(kept):
        raise ValueError(
            f"{label(names, metrics[0])} may be a logged metric or a gradient. Leave it out with "
            f"--ignore {metrics[0] + 1}, or name the gradients with --use"
        )


def _require_one_series(table: pd.DataFrame, labels: list[int], keys: list[order.Key]) -> None:
    """Refuse a long table, where each step has a row for every run, layer or tag."""
    for key in (key for key in keys if labels and key.role <= Role.TIME):
        steps = pd.Series(key.values)
        for j in labels:
            series, kinds = pd.factorize(table.iloc[:, j])
            if (
                1 < len(kinds) <= min(steps.value_counts().max(), len(steps) / 2)
                and series.min() >= 0
                and not pd.DataFrame({"step": steps, "series": series}).duplicated().any()
            ):
                raise ValueError(
                    f"{key.label} repeats for each value of {label(list(table.columns), j)}, so "
                    "the rows mix several series. Give each series a column of its own, or pass "
                    "--oldest-first if every row is a round"
                )


def _row(table: pd.DataFrame, t: int) -> str:
    return f"{table.index.name} {table.index[t]}"
