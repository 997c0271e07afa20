"""Storage formats: how a learner's per-coordinate state is kept between steps."""

import math
from collections.abc import Collection, Mapping, Sequence

from olu import ops
from olu.ops import Value
from olu.step import codes
from olu.step.noise import Noise
from olu.step.words import Word

_FIRST_USE = 2  # of the noise: the rounding of the weight and the query point come before

type Kinds = Mapping[str, str | None]
"""The stored fields, each with its kind from `olu.learners.kinds`, or None."""


class Format:
    """The fields that `chosen` covers in those codes, and the others as floats of `dtype`."""

    def __init__(self, fields: Collection[str], dtype: str, chosen: Sequence[codes.Code]) -> None:
        covered = {field for code in chosen for field in code.fields}
        self.codes, self._dtype = chosen, dtype
        self.full = [field for field in fields if field not in covered]
        self.fields = {*covered, *self.full}
        self.words = [word for code in chosen for word in code.words]
        self.words += [Word(field, dtype) for field in self.full]

    def without(self, fields: Collection[str]) -> "Format":
        """The format of the other fields."""
        others = [code for code in self.codes if code.fields[0] not in fields]
        return Format([field for field in self.full if field not in fields], self._dtype, others)

    def decode(self, words: Mapping[str, Value]) -> dict[str, Value]:
        fields = {field: words[field] for field in self.full}
        for code in self.codes:
            values = code.decode([words[word.name] for word in code.words])
            fields |= zip(code.fields, (ops.cast(v, self._dtype) for v in values), strict=True)
        return fields

    def encode(self, fields: Mapping[str, Value], noise: Noise) -> dict[str, Value]:
        words = {field: ops.flush(fields[field]) for field in self.full}
        for use, code in enumerate(self.codes, _FIRST_USE):
            values = code.encode([ops.cast(fields[f], "float32") for f in code.fields], noise, use)
            words |= zip((word.name for word in code.words), values, strict=True)
        return words


FORMATS = {"full": 0.0, "compact": 0.005, "8bit": 0.04}
"""By the name that `state=` takes, the error of an update as a share of its norm."""
WITH_BLOCKS = ("8bit",)
"""The formats in which neighbouring coordinates may share a scale."""


def choose(
    name: str, kinds: Kinds, memory: Mapping[str, float], jumps: bool, blocks: bool = True
) -> tuple[codes.Code, ...]:
    """The shortest codes that keep within a format's error. The other fields stay in full.

    Rounding errors add up as a random walk over a field's `memory`, in steps. If the rule `jumps`,
    as a sign does, an error `e` flips a share of about `e` of the updates, which is `sqrt(e)`.
    """
    allowed = FORMATS[name] ** 2 / 2 if jumps else FORMATS[name]
    chosen, left = [], {field for field, kind in kinds.items() if kind != "exact"}
    allowed /= math.sqrt(max(len(left), 1))
    for code in _candidates(kinds, blocks and name in WITH_BLOCKS):
        errors = zip(code.fields, code.errors, strict=True)
        if all(f in left and error * math.sqrt(memory[f]) <= allowed for f, error in errors):
            chosen.append(code)
            left -= set(code.fields)
    return tuple(chosen)


def of_kinds(kinds: Kinds, *wanted: str) -> list[list[str]]:
    """The fields of each of these kinds."""
    return [[field for field in kinds if kinds[field] == kind] for kind in wanted]


def _candidates(kinds: Kinds, blocks: bool) -> list[codes.Code]:
    """Shortest first. A field of no kind gets no block code: it may divide, and must not be 0."""
    ratios, scales = of_kinds(kinds, "ratio", "scale")
    special: list[codes.Code] = [*map(codes.RatioAndScale, ratios, scales)]
    special += map(codes.Moments, *of_kinds(kinds, "mean", "mean square"))
    if blocks:
        special[:0] = [*map(codes.LinearBlock, ratios), *map(codes.LogarithmicBlock, scales)]
    return [*special, *map(codes.BFloat16, kinds), *map(codes.Float24, kinds)]


def found_in(keys: Collection[str], kinds: Kinds, dtype: str) -> Format:
    """The format of a state that has these keys. It leaves out the fields that the state lacks."""
    found = [c for c in _candidates(kinds, blocks=True) if all(w.name in keys for w in c.words)]
    return Format([field for field in kinds if field in keys], dtype, found)
