"""Short codes for state fields, from which the formats are put together.

All round at random, so that changes smaller than a code's spacing count in full on average. All
keep 0 exact, and read back what was not finite as not finite. They work on a float32's own bits,
which are a piecewise linear logarithm that costs nothing.
"""

import math
from collections.abc import Sequence

from olu import ops
from olu.ops import Value
from olu.step import precision
from olu.step.noise import Noise
from olu.step.words import Word

_SIGN = -(2**31)
_MAGNITUDE = 2**31 - 1
_ONE = 0x3F800000
_NAN = 0x7FC00000
_INFINITY = 0x7F800000
_SMALLEST_NORMAL = 0x00800000


class Code:
    """Stores `fields`, as float32 values in that order, in `words`."""

    fields: Sequence[str]
    words: Sequence[Word]
    errors: Sequence[float]  # what one rounding of each field adds to an update's, as measured

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.words == other.words

    def __hash__(self) -> int:
        return hash(self.words[0])

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        raise NotImplementedError

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        raise NotImplementedError


class Float24(Code):
    """Any field, in 3 bytes: float32's range, with 16 significant bits."""

    errors = (1e-5,)

    def __init__(self, field: str) -> None:
        self.fields = [field]
        self.words = [Word(f"{field}_high", "int16"), Word(f"{field}_low", "uint8")]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        return [_float(ops.cast(words[0], "int32") << 16 | ops.cast(words[1], "int32") << 8)]

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        bits = precision.nudged(ops.flush(values[0]), noise.below(use, 8))
        return ops.cast(bits >> 16, "int16"), ops.cast(bits >> 8 & 0xFF, "uint8")


class BFloat16(Code):
    """Any field, in 2 bytes: float32's range, with 8 significant bits."""

    errors = (0.0025,)

    def __init__(self, field: str) -> None:
        self.fields = [field]
        self.words = [Word(f"{field}_bfloat16", "int16")]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        return [precision.widen(words[0], "bfloat16")]

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        own = noise._replace(seed=noise.key(use))
        return [precision.narrow(ops.flush(values[0]), "bfloat16", own)]


class Moments(Code):
    """In one int32: the mean's sign, the mean square's top 18 bits, and 13 for the mean's size.

    Those 13 count the floats from `knee` to `knee + |mean|`, so they are evenly spaced under the
    knee and logarithmic above it, up to 255 knees. The knee is about a quarter of the root of the
    mean square, which halving that one's bits gives with no root and no division.
    """

    errors = 0.0005, 0.00012
    _MEAN = 0x1FFF
    _SQUARE = _MAGNITUDE ^ _MEAN
    _QUARTER = (_ONE >> 1) - (2 << 23)

    def __init__(self, mean: str, square: str) -> None:
        self.fields = [mean, square]
        self.words = [Word(f"{mean}_and_{square}", "int32")]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        (word,) = words
        knee = (word >> 1 & (_SIGN | self._SQUARE >> 1)) + self._QUARTER  # with the mean's sign
        mean = _float(knee + ((word & self._MEAN) << 13)) - _float(knee)
        return mean, _float(word & self._SQUARE)

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        mean, square = values
        noise = _even_in_time(noise)
        # A NaN may have any bits, and a carry must not turn it into a number.
        top = _bits(ops.where(square < math.inf, square, math.inf))
        top = top + (noise.bits(use) & self._MEAN) & self._SQUARE
        knee = (top >> 1) + self._QUARTER
        count = _bits(ops.abs(mean) + _float(knee)) - knee + noise.below(use, 13) >> 13
        return [_bits(mean) & _SIGN | top | ops.minimum(count, self._MEAN)]


class RatioAndScale(Code):
    """Both in one int32: the ratio's sign, the scale's top 19 bits, and 12 for the ratio's size.

    Those 12 divide `z = KNEE / (KNEE + |ratio|)` evenly, so they are densest near 0 and still
    reach far. Subtracting a float's bits from a constant stands in for the division: it is linear
    between powers of two, and its own exact inverse.
    """

    errors = 0.0007, 0.00012
    KNEE = 0.75  # between Adam's usual ratio, 0.2, and that of its first steps, 3 to 6
    _REACH = 2048.0  # the largest 1 / z, so ratios are cut at 1535.25
    _FLIP = 2 * _ONE
    _GRID = 3072.0  # from here on floats are 2^-12 apart, and count in their 12 lowest bits
    _GRID_BITS = 0x45400000
    _RATIO = 0xFFF
    _SCALE = _MAGNITUDE ^ _RATIO

    def __init__(self, ratio: str, scale: str) -> None:
        self.fields = [ratio, scale]
        self.words = [Word(f"{ratio}_and_{scale}", "int32")]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        (word,) = words
        z = (self._GRID + 1) - _float(word & self._RATIO | self._GRID_BITS)
        size = ops.fma(_float(self._FLIP - _bits(z)), self.KNEE, -self.KNEE)
        return _float(_bits(size) | word & _SIGN), _float(word & self._SCALE)

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        ratio, scale = values
        random = _even_in_time(noise).bits(use)
        shifted = ops.fma(ops.abs(ratio), 1 / self.KNEE, 1.0)
        z = _float(self._FLIP - _bits(ops.where(shifted < self._REACH, shifted, self._REACH)))
        dithered = ops.fma(ops.cast(random, "float32"), 2.0**-44, z)
        word = _bits((self._GRID + 1) - dithered) & self._RATIO | _bits(ratio) & _SIGN
        word = word | _bits(scale) + (random & self._RATIO) & self._SCALE
        return [ops.where(shifted + scale < math.inf, word, _NAN)]


class LinearBlock(Code):
    """A signed field in 1 byte: a whole multiple of a step that a block of coordinates shares."""

    errors = (0.007,)
    _LEVELS = 126  # one spare, for the slack in rounding the step
    _GRID = 384.0  # near it, a float's 15 lowest bits are its fraction

    def __init__(self, field: str) -> None:
        self.fields = [field]
        self.words = [
            Word(f"{field}_multiple", "int8"),
            Word(f"{field}_unit", "int16", ops.BLOCK),
        ]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        multiple, unit = words
        return [ops.cast(multiple, "float32") * precision.widen(unit, "bfloat16")]

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        (value,) = values
        peak = _float(ops.block_max(_bits(value) & _MAGNITUDE))
        needed = ops.clip(_bits(peak * (1 / self._LEVELS)), _SMALLEST_NORMAL, _NAN)
        # Upwards, but not for float32's own error, or a block at rest would never settle.
        unit = needed + (0xFFFF - 8) >> 16
        fixed = _bits(value / _float(unit << 16) + self._GRID)
        multiple = (fixed + noise.below(use, 15) >> 15) - 128
        return ops.cast(multiple, "int8"), ops.cast(unit, "int16")


class LogarithmicBlock(Code):
    """A positive field in 1 byte: 0, or one of 255 levels down from the largest in its block.

    A slow average moves far less than one level in a step, so its error is a random walk, with a
    variance in proportion to the spacing. So the levels reach only as far as the block's least
    value, the top is kept precisely enough not to shake them, and the dither is even over time.
    """

    errors = (0.0011,)
    _STEPS = 254
    _DEPTH = 0xFF  # of the block's word: 5 bits of exponent and 3 of mantissa. The rest is the top.

    def __init__(self, field: str) -> None:
        self.fields = [field]
        self.words = [
            Word(f"{field}_level", "uint8"),
            Word(f"{field}_range", "int32", ops.BLOCK),
        ]

    def decode(self, words: Sequence[Value]) -> Sequence[Value]:
        level, top = ops.cast(words[0], "int32"), words[1] & ~self._DEPTH
        # Half the drop, twice, because the whole may be past an int32.
        spacing = _float(((words[1] & self._DEPTH) << 20) + _ONE) * (0.5 / self._STEPS)
        bits = top - (ops.cast(ops.cast(255 - level, "float32") * spacing, "int32") << 1)
        # The lowest level may lie under the least float, and levels under an infinity mean nothing.
        bits = ops.where(level == 0, 0, ops.maximum(bits, _SMALLEST_NORMAL))
        return [_float(ops.where(top < _INFINITY, bits, _NAN))]

    def encode(self, values: Sequence[Value], noise: Noise, use: int) -> Sequence[Value]:
        bits = ops.minimum(_bits(values[0]) & _MAGNITUDE, _NAN)
        zero = bits < _SMALLEST_NORMAL
        top = ops.block_max(bits) + self._DEPTH & ~self._DEPTH
        drop = ops.cast(ops.where(zero, 0, top - bits), "float32")
        depth = ops.maximum(ops.block_max(_bits(drop)), _ONE) + 0xFFFFF & ~0xFFFFF
        steps = ops.cast(drop / _float(depth) * (self._STEPS << 15), "int32")
        level = 255 - (steps + _even_in_time(noise).below(use, 15) >> 15)
        return ops.cast(ops.where(zero, 0, level), "uint8"), top | depth - _ONE >> 20


def _even_in_time(noise: Noise) -> Noise:
    """Noise that is a golden-ratio sequence over the steps, so a steady decay's errors cancel."""
    return noise._replace(step=0 * noise.step, shift=noise.step)


def _bits(x: Value) -> Value:
    return ops.bitcast(x, "int32")


def _float(bits: Value) -> Value:
    return ops.bitcast(bits, "float32")
