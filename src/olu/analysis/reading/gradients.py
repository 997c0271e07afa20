"""Read a user's gradients from `.npy`, `.npz` or delimited text. A row is a round."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from olu.analysis.inputs import as_rounds
from olu.analysis.reading import limits, order
from olu.analysis.reading import names as naming
from olu.analysis.reading.arrays import DamageError, Stored, open_archive


class Gradients(NamedTuple):
    """A (T, d) array, oldest round first, and the columns or arrays that were left out of it."""

    values: np.ndarray
    left_out: list[str]


def read_gradients(
    path: str | os.PathLike,
    *,
    use: Sequence[str] = (),
    ignore: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    newest_first: bool | None = None,
) -> Gradients:
    """Read a file, or raise a ValueError that names it and the place in it.

    `use` and `ignore` pick an archive's arrays by name, or columns by name or by number from 1.
    `header` and `decimal` settle what a text file leaves open. The file's steps or dates order
    the rows, unless `newest_first` says how they stand.
    """
    path = Path(path)
    kind = path.suffix.lower()
    try:
        if kind == ".npy":
            values, left_out, keys = _read_array(Stored.at(path), use, ignore)
        elif kind == ".npz":
            with open_archive(path) as arrays:
                values, left_out, keys = _read_archive(arrays, use, ignore)
        elif kind in (".csv", ".tsv", ".txt"):
            from olu.analysis.reading import tables, text  # pandas is slow to load.

            if (size := path.stat().st_size) > limits.MAX_TEXT_BYTES:
                raise ValueError(
                    f"{size:,} bytes is past the limit of {limits.MAX_TEXT_BYTES:,} for text. Save "
                    "the gradients with numpy.save, or keep a sample of the columns"
                )
            table = text.read_table(path.read_text("utf-8-sig", "replace"), header, decimal)
            values, left_out, keys = tables.select(table, use, ignore, newest_first is not None)
        else:
            raise ValueError(
                "expected a .npy, .npz, .csv, .tsv or .txt file. Save the gradients with numpy.save"
            )
        values = order.arrange(values, keys, newest_first)
        return Gradients(np.require(values, requirements=["C", "W"]), left_out)
    except DamageError as error:
        raise ValueError(f"{path}: not a readable .npz archive ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


_Found = tuple[np.ndarray, list[str], list[order.Key]]


def _shape(stored: Stored) -> tuple[int, ...]:
    """Judge an array by its header, before any of its data is read."""
    shape, dtype = stored.header()
    if dtype.kind not in "biuf":
        raise ValueError(f"{stored.name} must hold real numbers, not {dtype}")
    if not shape or not math.prod(shape):
        raise ValueError(f"{stored.name} holds no rounds: its shape is {shape}")
    limits.require_size(shape)
    return shape


def _rounds(stored: Stored) -> np.ndarray:
    rounds = _shape(stored)[0]
    return as_rounds(stored.read(), stored.name, keep_float32=True).reshape(rounds, -1)


def _read_array(stored: Stored, use: Sequence[str], ignore: Sequence[str]) -> _Found:
    values, keys = _rounds(stored), []
    kept: Sequence[int] = range(width := values.shape[1])
    if use or ignore:
        kept = naming.choose([""] * width, use, ignore)
        for j in sorted({0, width - 1} - {kept[0], kept[-1]}):
            keys += order.unnamed_key(f"column {j + 1}", values[:, j])
        values = values[:, kept]
    for i in [] if use else _counters_at_edges([values]):
        order.refuse_counter(f"column {kept[i] + 1}", kept[i] + 1, values[:, i])
    return values, [], keys


def _read_archive(stored: dict[str, Stored], use: Sequence[str], ignore: Sequence[str]) -> _Found:
    if not (names := list(stored)):
        raise ValueError("the archive is empty")
    chosen = [names[i] for i in naming.choose(names, use, ignore, "array")]
    left_out = [] if use else [name for name in chosen if naming.is_index(name)]
    kept = [name for name in chosen if name not in left_out]
    if not kept or (len(kept) > 1 and not (use or ignore)):
        raise ValueError(
            f"which arrays are gradients? It holds {naming.listing(names)}. Name each with "
            "--use, or the others with --ignore"
        )
    shapes = [_shape(stored[name]) for name in kept]
    rounds = shapes[0][0]
    for name, shape in zip(kept, shapes, strict=True):
        if shape[0] != rounds:
            raise ValueError(f"{name!r} has {shape[0]} rounds, but {kept[0]!r} has {rounds}")
    limits.require_size((rounds, sum(math.prod(shape[1:]) for shape in shapes)))
    arrays = [_rounds(stored[name]) for name in kept]
    for j in [] if use else _counters_at_edges(arrays):
        name = kept[np.searchsorted(np.cumsum([a.shape[1] for a in arrays]), j, "right")]
        raise ValueError(
            f"a column of {name!r} looks like an index or a time. Save the gradients without it, "
            f"or pass --use {name!r} if it is a gradient"
        )
    keys = []
    for name in sorted({*names} - {*kept}):
        if (role := naming.role(name)) and naming.is_index(name):
            with contextlib.suppress(ValueError):  # What is not read need not be readable.
                shape, dtype = stored[name].header()
                if shape == (rounds,) and dtype.kind in "iufmM":
                    keys.append(order.Key(repr(name), role, stored[name].read().astype(float)))
    return np.hstack(arrays) if len(arrays) > 1 else arrays[0], left_out, keys


def _counters_at_edges(arrays: list[np.ndarray]) -> list[int]:
    """Counters that were stacked onto a side of an array, numbered across all the arrays.

    Inner columns are not judged: among a million gradients, some will look like anything.
    """
    sampled, edges, first = [], [], 0
    for array in arrays:
        width = array.shape[1]
        for j in sorted({0, width // 2, width - 1}):
            sampled.append(array[:, j])
            edges.append(first + j if j in (0, width - 1) else None)
        first += width
    found = np.flatnonzero(order.counters(np.stack(sampled, axis=1)))
    return [j for i in found if (j := edges[i]) is not None]
