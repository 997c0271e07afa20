"""Storage formats: how a learner's per-coordinate state is kept between steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from olu import ops
from olu.ops import Value
from olu.step import codes
from olu.step.noise import Noise
from olu.step.words import Word

_FIRST_USE = 2  # of the noise: the rounding of the weight and the query point come before

Kinds: TypeAlias = Mapping[str, str | None]
"""The stored fields, each with its kind from `olu.learners.kinds`, or None."""


class Format:
    """The fields that `chosen` covers in those codes, and the others as floats of `dtype`."""

    def __init__(self, fields: Collection[str], dtype: str, chosen: Sequence[codes.Code]) -> None:
        covered = {field for code in chosen for field in code.fields}
        self.codes, self._dtype = chosen, dtype
        self._full = [field for field in fields if field not in covered]
        self.words = [word for code in chosen for word in code.words]
        self.words += [Word(field, dtype) for field in self._full]

    def decode(self, words: Mapping[str, Value]) -> dict[str, Value]:
        fields = {field: words[field] for field in self._full}
        for code in self.codes:
            values = code.decode([words[word.name] for word in code.words])
            fields |= zip(code.fields, (ops.cast(v, self._dtype) for v in values), strict=True)
        return fields

    def encode(self, fields: Mapping[str, Value], noise: Noise) -> dict[str, Value]:
        words = {field: ops.flush(fields[field]) for field in self._full}
        for use, code in enumerate(self.codes, _FIRST_USE):
            values = code.encode([ops.cast(fields[f], "float32") for f in code.fields], noise, use)
            words |= zip((word.name for word in code.words), values, strict=True)
        return words


def _compact(kinds: Kinds) -> list[codes.Code]:
    """A ratio and a scale share 4 bytes. A scale alone needs more than 2, and stays in full."""
    ratios, scales, others = _by_kind(kinds)
    pairs: list[codes.Code] = [*map(codes.RatioAndScale, ratios, scales)]
    return [*pairs, *map(codes.BFloat16, ratios[len(scales) :] + others)]


def _eight_bit(kinds: Kinds) -> list[codes.Code]:
    """A byte for a ratio or a scale. Others get 2: a field that is a divisor must not become 0."""
    ratios, scales, others = _by_kind(kinds)
    blocks: list[codes.Code] = [*map(codes.LinearBlock, ratios)]
    return [*blocks, *map(codes.LogarithmicBlock, scales), *map(codes.BFloat16, others)]


def _by_kind(kinds: Kinds) -> list[list[str]]:
    return [[f for f in kinds if kinds[f] == wanted] for wanted in ("ratio", "scale", None)]


FORMATS: dict[str, Callable[[Kinds], list[codes.Code]]] = {
    "full": lambda kinds: [],
    "compact": _compact,
    "8bit": _eight_bit,
}
"""By the name that `state=` takes, the codes for a learner's fields."""


def found_in(keys: Collection[str], kinds: Kinds, dtype: str) -> Format:
    """The format of a state that has these keys. It leaves out the fields that the state lacks."""
    found = {
        code.words[0].name: code
        for choose in FORMATS.values()
        for code in choose(kinds)
        if all(word.name in keys for word in code.words)
    }
    return Format([field for field in kinds if field in keys], dtype, list(found.values()))
