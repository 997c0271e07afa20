"""Read delimited text into a data frame. pandas parses, once it is told where the table is."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from olu.analysis.reading import limits
from olu.analysis.reading.names import is_index
from olu.analysis.reading.tables import DATE, NO_VALUE

_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I)
_TYPO = re.compile(r"[-+(]?[.,]?\d(?!.*[^\W\d]{2}).*")  # 1.2.3 or (0.5), but not 0.weight
_SPOILT = re.compile(r"[^\d\s]+ ?[-+]?\d+[.,]\d+\W?")  # about 0.5
_PAIR = re.compile(r"[-+]?\d+(,\d+(e[-+]?\d+)?)?", re.I)  # 1,5
_HEAD_LINES, _HEAD_CHARACTERS = 200, 2**18
# Before 3.1, pandas can miss a float's last bit unless it is asked not to.
_EXACT = {} if np.lib.NumpyVersion(pd.__version__) >= "3.1.0" else {"float_precision": "round_trip"}


def read_table(text: str, header: bool | None, decimal: str | None) -> pd.DataFrame:
    """The table, with line numbers for an index. A column with no heading is named ""."""
    if "\0" in text:
        raise ValueError("this is not UTF-8 text. Save it as CSV UTF-8")
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', not {decimal!r}")
    if (count := text.count("\n")) > 3 * limits.MAX_ROUNDS:  # Some of them may be empty.
        limits.require_size((count,))
    lines = text.replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ").split("\n")
    del text  # Each copy goes as the next is made, since a file may be large.
    separator = _separator(lines, decimal)
    padding = separator + " \t"
    filled = np.flatnonzero([bool(s.strip(padding)) and not _is_comment(s) for s in lines])
    names, first = _heading(lines, filled, separator, header)
    filled = filled[filled >= first]
    limits.require_size((len(filled), len(names)))
    lines = [lines[i].lstrip(" ").rstrip(padding) for i in filled.tolist()]
    unsure = separator == "," and not decimal and len(names) == 2 and not all(names)
    if unsure and all(map(_PAIR.fullmatch, lines)):
        raise ValueError(
            f"line {first + 1}: {lines[0]!r:.60} may be two columns, or one with a decimal comma. "
            "Pass --decimal . or --decimal ,"
        )
    # pandas takes the width from its first row, which is therefore one of ours.
    body = "\n".join([separator.join("0" * len(names)), *lines])
    del lines
    decimal, stream = decimal or _decimal(body, separator), io.BytesIO(body.encode())
    del body
    table = _parse(stream, filled + 1, separator, decimal)
    table.columns = names
    return table.dropna(how="all") if len(names) > 1 else table  # A lone "" is a missing value.


def _parse(stream: io.BytesIO, lines: np.ndarray, separator: str, decimal: str) -> pd.DataFrame:
    try:
        table = pd.read_csv(
            stream, sep=separator, decimal=decimal, header=None,
            skipinitialspace=True, skip_blank_lines=False, keep_default_na=False, na_values=[""],
            low_memory=False, **_EXACT,
        )[1:]  # fmt: skip
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            width, row, seen = map(int, found.groups())
            raise ValueError(
                f"line {lines[row - 2]} is ragged: it has {seen} columns, not {width}"
            ) from None
        if found := re.search(r"inside string starting at row (\d+)", str(error)):
            raise ValueError(f"line {lines[int(found[1]) - 1]} leaves a quote open") from None
        raise
    table = table.copy()  # This joins the columns into blocks, which a wide table needs for speed.
    breaks = np.zeros(len(table), int)  # Quoted text can hold line breaks.
    for j in table.select_dtypes(exclude="number"):
        cells = table[j].astype("string").fillna("")
        if len(table) < len(lines):
            breaks += cells.str.count("\n").to_numpy(int)
        # One word makes pandas keep a whole column as text. A point among commas is no number.
        plain = cells if decimal == "." else cells.str.replace(".", "?").str.replace(",", ".")
        numbers = pd.to_numeric(plain.astype(object), errors="coerce")
        table[j] = table[j].astype(object).mask(numbers.notna(), numbers)
    table.index = pd.Index(lines[np.arange(len(table)) + breaks.cumsum() - breaks], name="line")
    table.attrs["decimal"] = decimal
    return table


def _is_comment(line: str) -> bool:
    return line.lstrip()[:2] in ("#", "# ", "``") and line.count('"') % 2 == 0


def _separator(lines: Sequence[str], decimal: str | None) -> str:
    numeric = (line.strip(" ")[:2000] for line in lines if re.search(r"\d", line))
    head = list(itertools.islice((line for line in numeric if line[0] != "#"), _HEAD_LINES))
    # Two whole numbers are never written as -0,5 or 1,05, so this is one column.
    if any(re.fullmatch(r"-0,\d+|[-+]?\d+,0\d+", line) for line in head):
        return ";"
    head = head[len(head) // 2 :]  # Below any title.
    for separator in "\t;|":
        if 2 * sum(separator in line.strip() for line in head) > len(head):
            return separator

    def numeric_share(separator: str) -> float:
        cells = [cell for line in head for cell in _cells(line, separator) if cell]
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / max(len(cells), 1)

    return max("; ," if decimal == "," else ", ", key=numeric_share)


def _cells(line: str, separator: str) -> list[str]:
    """One line's cells, without the empty ones at its end."""
    line = line.rstrip(separator + " \t")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # One cell of a great length.
        cells = [line]
    return [cell.strip() for cell in cells]


def _is_text(cells: Sequence[str]) -> bool:
    """Whether a row can be a title or a header."""
    return any(cells) and not any(
        _NUMBER.fullmatch(c) or NO_VALUE.fullmatch(c) or (_TYPO.fullmatch(c) and not DATE.match(c))
        for c in cells
    )


def _heading(
    lines: list[str], filled: np.ndarray, separator: str, header: bool | None
) -> tuple[list[str], int]:
    """The columns' names, and the line where their values start."""
    size = np.cumsum([len(lines[i]) for i in filled[:_HEAD_LINES]])
    head = filled[: max(5, int(np.searchsorted(size, _HEAD_CHARACTERS)))].tolist()
    rows = [_cells(lines[i], separator) for i in head]
    # The values start below the last text that precedes their usual pattern of numbers.
    shapes = [tuple(bool(_NUMBER.fullmatch(cell)) for cell in row) for row in rows]
    usual = collections.Counter(shape for shape in shapes[::-1] if any(shape)).most_common(1)
    if not usual:
        last = f". Line {head[-1] + 1} reads {lines[head[-1]]!r:.60}" if head else ""
        raise ValueError(f"found no rows of numbers{last}")
    start, width = shapes.index(usual[0][0]), len(usual[0][0])
    while start and not _is_text(rows[start - 1]):
        start -= 1
    first = head[start]

    def fits(cells: list[str]) -> bool:
        if len(cells) > width:  # The last columns are empty, or this is a title with separators.
            room = max(len(_cells(lines[i].rstrip(" ") + "x", separator)) for i in head[start:])
            prose = separator == " " or " " in "".join(cells)
            return len(cells) <= room or is_index(cells[0]) or not prose
        # R names every column but its row numbers.
        return len(cells) == width or (len(cells) == width - 1 > 1 and rows[start][0].isdigit())

    # The header is the last text that is not units, or else numpy.savetxt's comment.
    texts = [row for row in rows[:start] if any(re.match(r"[^-(\[]", cell) for cell in row)][-1:]
    apart = start and not lines[head[start - 1] + 1].strip()
    if apart and separator == " " and first + 1 in head:
        texts = []  # Any title splits into words, so only the gap below tells it from a header.
    if first and _is_comment(lines[first - 1]):
        texts.insert(0 if apart else 1, _cells(lines[first - 1][2:], separator))
    names = next(filter(fits, texts), [])
    if header is None and len(names) == 1 and start and _SPOILT.fullmatch(names[0]):
        raise ValueError(
            f"line {head[start - 1] + 1}: {names[0]!r:.60} may be a heading or a spoilt number. "
            "Mend it, or pass --header"
        )
    if names and header is not False:
        return [""] * (width - len(names)) + names, first
    if len(rows) > start + 1 and (header or (header is None and _is_numbered(rows[start:]))):
        return rows[start], head[start + 1]
    return [""] * width, first


def _is_numbered(rows: list[list[str]]) -> bool:
    """Whether the first row is 0, 1, 2, ..., which is how pandas heads unnamed columns."""
    cells = rows[0]
    labelled = len(cells) > 1 and (not cells[0] or _is_text(cells[:1])) and not DATE.match(cells[0])
    if cells[labelled:] != [str(j) for j in range(len(cells) - labelled)]:
        return False
    whole = any(re.fullmatch(r"-?\d+", cell) for row in rows[1:] for cell in row)
    indexed = is_index(cells[0]) or (not cells[0] and rows[1][0])
    if not indexed and (len(cells) == 1 or whole):
        raise ValueError(
            f"the first row reads {' '.join(cells):.30}, which may number the columns or be the "
            "first round. Pass --header or --no-header"
        )
    return True


def _decimal(body: str, separator: str) -> str:
    """The mark in the first fraction that is no Unix time, and cannot be thousands as 1,500 can."""
    if ('"' if separator == "," else ",") not in body:
        return "."
    edge = rf'[\s"{separator}]'
    whole = r"(?![-+]?[1-9]\d{0,2}[.,]\d{3}(?![\de]))[-+]?\d{0,9}"
    mark = r'(\.|,(?=[-+\de]+"))' if separator == "," else r"([.,])"
    if found := re.search(rf"{edge}{whole}{mark}\d+(e[-+]?\d+)?({edge}|$)", body, re.I):
        return found[1]
    return "," if separator == ";" and "," in body and "." not in body else "."
