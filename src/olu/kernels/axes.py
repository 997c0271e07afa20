"""The shapes of traced values. Each has two axes, and a size is known only by its name."""

from collections.abc import Iterable

type Axes = tuple[str, str]

ONE, ROWS, COLUMNS = "1", "rows", "columns"
SCALAR, MATRIX = (ONE, ONE), (ROWS, COLUMNS)


class TraceError(TypeError):
    """A rule did something to a traced value that cannot become a kernel."""


def spelled(axes: Axes) -> str:
    return "one number" if axes == SCALAR else " by ".join(axes)


def flipped(axes: Axes) -> Axes:
    return axes[1], axes[0]


def domain(axes: Axes) -> Axes:
    """A value and its transpose lie in the same memory, unless they are square."""
    return max(axes, flipped(axes))


def joined(shapes: Iterable[Axes]) -> Axes:
    """As NumPy broadcasts them."""
    result = SCALAR
    for axes in shapes:
        if any(ONE not in pair and pair[0] != pair[1] for pair in zip(result, axes, strict=True)):
            raise TraceError(
                f"cannot combine {spelled(result)} with {spelled(axes)}, coordinate by coordinate. "
                "Transpose one with .mT, or multiply them as matrices with @."
            )
        result = max(result[0], axes[0]), max(result[1], axes[1])  # a name sorts after ONE
    return result


def product(a: Axes, b: Axes, strict: bool) -> Axes:
    """Unless `strict`, a size of one may be that of a field whose shape is not yet known."""
    if a[1] != b[0] and (strict or ONE not in (a[1], b[0])):
        raise TraceError(
            f"cannot multiply {spelled(a)} @ {spelled(b)}. Transpose one with .mT: x @ x.mT is "
            "rows by rows, and x.mT @ x columns by columns. To scale by a number, write *."
        )
    return a[0], b[1]


def reduced(axes: Axes, axis: object) -> Axes:
    if axis not in (-1, -2):
        raise TraceError(f"a rule is written for one matrix, so axis is -1 or -2, not {axis!r}")
    return (axes[0], ONE) if axis == -1 else (ONE, axes[1])
