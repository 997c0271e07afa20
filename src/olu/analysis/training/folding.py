"""Fold a model's repeated blocks, which show as numbers in its layers' names."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from olu.analysis.training.layers import total

_FEW = 10  # layers, which are shown as they are


class Groups(NamedTuple):
    names: list[str]
    of_layer: np.ndarray

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up an array whose last axis has the layers."""
        return total(values, self.of_layer)


def by_role(names: Sequence[str], sizes: Sequence[int] | np.ndarray) -> Groups:
    """Layers of one size, whose names differ only in their numbers.

    >>> names = [f"blocks.{n}.{part}" for n in range(6) for part in ("up", "down")] + ["head"]
    >>> by_role(names, [1] * 13).names
    ['blocks.[0-5].up', 'blocks.[0-5].down', 'head']
    """
    members = defaultdict[Hashable, list](list)
    for at, (name, size) in enumerate(zip(names, sizes, strict=True)):
        parts = name.split(".")
        pattern = [None if _is_number(part) else part for part in parts]
        if pattern[-1] is None and None in pattern[:-1]:  # a Sequential in a block
            pattern[-1] = parts[-1]
        members[(*pattern, size) if len(names) > _FEW else at].append(at)
    labels = [
        ".".join(map(_span, zip(*(names[at].split(".") for at in own), strict=True)))
        for own in members.values()
    ]
    return Groups(labels, _owners(list(members.values())))


def by_depth(names: Sequence[str], most: int) -> Groups:
    """Each block's layers, and with more than `most` blocks, runs of blocks.

    >>> names = [f"blocks.{n}.{part}" for n in range(6) for part in ("up", "down")] + ["head"]
    >>> by_depth(names, 4).names
    ['blocks.[0-1]', 'blocks.[2-3]', 'blocks.[4-5]', 'head']
    """
    members = defaultdict[str, list](list)
    for at, name in enumerate(names):
        parts = name.split(".")
        end = next((n + 1 for n, part in enumerate(parts) if _is_number(part)), None)
        members[".".join(parts[:end]) if len(names) > most else name].append(at)
    blocks, width = list(members), -(-len(members) // most)
    runs = [blocks[first : first + width] for first in range(0, len(blocks), width)]
    owners = _owners([[at for block in run for at in members[block]] for run in runs])
    return Groups(list(map(_of_run, runs)), owners)


def _of_run(blocks: list[str]) -> str:
    stems, _, ends = zip(*(block.rpartition(".") for block in blocks), strict=True)
    if len(set(stems)) == 1 and all(map(_is_number, ends)):
        return ".".join(filter(None, [stems[0], _span(ends)]))
    return " to ".join(dict.fromkeys([blocks[0], blocks[-1]]))


def _span(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    return f"[{min(parts, key=int)}-{max(parts, key=int)}]"


def _is_number(part: str) -> bool:
    return part.isdecimal() and len(part) < 10


def _owners(members: list[list[int]]) -> np.ndarray:
    owners = np.zeros(sum(map(len, members)), int)
    for number, own in enumerate(members):
        owners[own] = number
    return owners
