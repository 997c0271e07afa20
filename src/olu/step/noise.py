"""Random bits that are a pure function of the seed, the step and a coordinate's position.

So replicas agree, a resumed run repeats them, and no random stream of the user's is touched.
"""

from typing import NamedTuple

from olu import ops
from olu.ops import Value

_GOLDEN = -1640531527  # 2^32 / the golden ratio, as an int32


class Noise(NamedTuple):
    """The random numbers of one step. Each `use`, a small integer, gets its own."""

    seed: Value  # int32, like the others
    step: Value
    position: Value
    shift: Value = 0  # of every position

    def key(self, use: int) -> Value:
        """32 random bits that all coordinates share."""
        return _scramble(_scramble(_scramble(self.seed + use) ^ self.step) + self.seed)

    def fraction(self, use: int) -> Value:
        """A number in (0, 1) that all coordinates share."""
        return ops.cast(self.key(use), "float64") * 2.0**-32 + (0.5 + 2.0**-33)

    def bits(self, use: int) -> Value:
        """32 bits for each coordinate, uniform and independent from step to step.

        Neighbours are spread evenly rather than independently, which costs one addition. Take
        the high bits.
        """
        return self.position * _GOLDEN + (self.shift * _GOLDEN + self.key(use))

    def below(self, use: int, bits: int) -> Value:
        """An integer in [0, 2^bits) for each coordinate."""
        return self.bits(use) >> 32 - bits & (1 << bits) - 1


def _scramble(x: Value) -> Value:
    """MurmurHash3's finaliser. The masks turn arithmetic shifts into logical ones."""
    x = (x ^ x >> 16 & 0xFFFF) * -2048144789
    x = (x ^ x >> 13 & 0x7FFFF) * -1028477387
    return x ^ x >> 16 & 0xFFFF
