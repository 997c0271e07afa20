"""Traced values: arithmetic on them is recorded, not done."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from olu.kernels import axes as shapes
from olu.kernels.axes import MATRIX, ONE, SCALAR, Axes, TraceError

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
REDUCTIONS = ("sum", "max", "mean", "norm")
FACTORS = ("eigenvalues", "eigenvectors", "q", "r")
_REAL = ("sqrt", "floor", "flush", "hypot", "exp", "expm1", "log", "log1p", "tanh", "power")


class Sizes:
    """The matrix that a rule is being traced for. The rule may branch on its sizes."""

    def __init__(self, decide: Callable[["Node"], bool], strict: bool) -> None:
        self.decide, self.strict = decide, strict


sizes: ContextVar[Sizes | None] = ContextVar("sizes", default=None)


def _binary(op: str, swap: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Node:
    """One value of a traced function. Its `op` is a NumPy function's name, where there is one.

    A `weak` value derives from hyperparameters and counters alone. It is computed in float64, and
    takes the precision of the first per-coordinate value that it meets.
    """

    __slots__ = ("args", "axes", "dtype", "op", "real", "value", "weak")

    def __init__(
        self,
        op: str,
        dtype: str,
        *args: "Node",
        value: Any = None,
        weak: bool | None = None,
        axes: Axes | None = None,
    ) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        self.weak: bool = all(arg.weak for arg in args) if weak is None else weak
        own = axes or next((arg.axes for arg in args if not arg.weak), MATRIX)
        self.axes: Axes = SCALAR if self.weak else own
        # The float type that a condition or an integer turns into in arithmetic.
        inherited = (arg.real for arg in args if not arg.weak)
        default = "float64" if self.weak else "float32"
        self.real: str = dtype if dtype in ("float32", "float64") else next(inherited, default)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swap=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swap=True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", swap=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", swap=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", swap=True)
    __hash__ = object.__hash__

    def __pos__(self) -> "Node":
        return self

    def __neg__(self) -> "Node":
        if self.dtype == "bool":  # Python would count it, and NumPy and JAX refuse
            raise TraceError("a condition has no negative: write ops.where(condition, -1.0, 0.0)")
        return apply("negative", self) if is_float(self.dtype) else 0 - self

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __invert__(self) -> "Node":
        return self ^ (True if self.dtype == "bool" else -1)

    def __floordiv__(self, other: Any) -> "Node":
        return apply("floor", self / other)

    def __rfloordiv__(self, other: Any) -> "Node":
        return apply("floor", other / self)

    def __mod__(self, other: Any) -> "Node":
        return self - self // other * other

    def __rmod__(self, other: Any) -> "Node":
        return other - other // self * self

    def __matmul__(self, other: Any) -> "Node":
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Node":
        return matmul(other, self)

    @property
    def mT(self) -> "Node":
        """The transpose."""
        if self.weak or self.op in ("transpose", "eye"):
            return self.args[0] if self.op == "transpose" else self
        if self.dtype == "bool":
            return apply("where", self, 1.0, 0.0).mT != 0
        return Node("transpose", self.dtype, self, axes=shapes.flipped(self.axes))

    T = mT

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its sizes, which are traced too, but may be branched on."""
        return tuple(1 if name == ONE else size(name) for name in self.axes)

    def astype(self, dtype: str) -> "Node":
        """The same number in another dtype."""
        if self.dtype == dtype:
            return self
        if self.op == "constant":
            return constant(self.value, dtype)
        return Node("cast", dtype, self)

    @property
    def name(self) -> Any:
        """Of an input."""
        return self.value if self.op == "scalar" else self.value.name

    def with_args(self, args: Iterable["Node"]) -> "Node":
        """The same operation on other arguments."""
        return Node(self.op, self.dtype, *args, value=self.value, weak=self.weak, axes=self.axes)

    def view(self, dtype: str) -> "Node":
        """The same bits in another dtype."""
        if np.dtype(dtype).itemsize != np.dtype(self.dtype).itemsize:
            raise TraceError(f"cannot read the bits of {self.dtype} as {dtype}")
        if self.op == "constant":
            return constant(np.array(self.value, self.dtype).view(dtype), dtype)
        return self if self.dtype == dtype else Node("bitcast", dtype, self)

    def __array_namespace__(self) -> Any:
        return _NAMESPACE

    def __bool__(self) -> bool:
        leaves = {node.op for node in walk([self]) if not node.args}
        if leaves <= {"size", "constant"} and (matrix := sizes.get()):
            return matrix.decide(self)
        raise TraceError(
            "a learner cannot branch on a loss, its state or a float hyperparameter, because one "
            "kernel serves all their values. Instead of `if`, write ops.where(condition, a, b); "
            "instead of max() and min(), ops.maximum and ops.minimum; instead of `and`, `or` and "
            "`not`, &, | and ~. Hyperparameters that are None, bool or int may be branched on, "
            "and so may a matrix's shape."
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a learner's values are traced, so math.sqrt, float(), NumPy and torch cannot take "
            "them. Use olu.ops instead: ops.sqrt, ops.exp, ops.abs, ops.sum, ops.norm and so on."
        )

    __index__ = __round__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a traced value has no .{name}. Use operators and olu.ops, such "
            "as ops.sqrt(x) and ops.sum(x). "
            "The methods are observe(self, state, loss) and play(self, state)."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        raise TraceError(
            "a traced value cannot be indexed. ops.sum(x, axis=-1) keeps its axis, .mT turns a row "
            "into a column, and x * ops.eye(x.shape[-1]) is a diagonal."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__float__()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        constant(0, "bool").__float__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> "Node":
        # A NumPy scalar on the left of an operator arrives here.
        if ufunc not in _OPERATORS or not isinstance(inputs[0], np.generic | np.ndarray):
            self.__float__()
        return _OPERATORS[ufunc](inputs[0].item(), self)


_OPERATORS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def constant(value: Any, dtype: str) -> Node:
    with np.errstate(all="ignore"):
        return Node("constant", dtype, value=np.array(value).astype(dtype).item())


def lift(value: Any) -> Node:
    """A traced value for a traced value or a plain number."""
    if isinstance(value, Node):
        return value
    if not isinstance(value, bool | int | float | np.number | np.bool_):
        raise TraceError(f"expected one number or a traced value, and got {type(value).__name__}")
    kind = np.dtype(type(value)).kind
    return constant(value, "bool" if kind == "b" else "float64" if kind == "f" else "int64")


def is_constant(node: Node, value: float) -> bool:
    return node.op == "constant" and node.value == value


def apply(op: str, *values: Any) -> Node:
    """Record one primitive."""
    args = [lift(value) for value in values]
    if op in ("add", "subtract") and all(arg.dtype == "bool" for arg in args):
        # Python would count them, and NumPy and JAX take their `or`.
        raise TraceError("conditions cannot be added or subtracted: use ops.where(a, 1.0, 0.0)")
    if op == "where":
        condition = args[0] if args[0].dtype == "bool" else args[0] != 0
        dtype = _common_dtype(op, args[1:], condition)
        args = [condition, args[1].astype(dtype), args[2].astype(dtype)]
    else:
        dtype = _common_dtype(op, args)
        args = [arg.astype(dtype) for arg in args]
    if op in BITWISE and is_float(dtype):
        raise TraceError("&, | and ~ join conditions. Put each in brackets: (a > 0) & (b > 0)")
    dtype = "bool" if op in COMPARISONS else dtype
    axes = shapes.joined({arg.axes: None for arg in args})
    simpler = _simplify(op, dtype, args)
    if simpler is not None and (simpler.weak or simpler.axes == axes):
        return simpler
    return Node(op, dtype, *(arg if arg.weak else broadcast(arg, axes) for arg in args))


def broadcast(value: Node, axes: Axes) -> Node:
    if value.axes == axes:
        return value
    if value.dtype == "bool" and not value.weak:  # what passes between kernels is a float
        return broadcast(apply("where", value, 1.0, 0.0), axes) != 0
    return Node("broadcast", value.dtype, value, weak=False, axes=axes)


def reduce(op: str, value: Any, over: Any) -> Node:
    """One of `REDUCTIONS`: along axis -1 or -2, or over a "tensor" or this process's "shard" of it.

    Any other `over` names a reduction over all tensors.
    """
    term = lift(value)
    term = term.astype(term.real)
    if isinstance(over, int):
        if (axes := shapes.reduced(term.axes, over)) == term.axes:
            return term
        if axes != SCALAR and op == "mean":
            return reduce("sum", term, over) / term.shape[over]
        if axes != SCALAR:
            return Node(f"{op} along", term.dtype, term, value=over, axes=axes)
        over = "tensor"
    if term.weak and over in ("tensor", "shard"):
        return abs(term) if op == "norm" else term
    return Node(op, "float64", term, value=over, weak=True)


def matmul(left: Any, right: Any, value: Any = None) -> Node:
    a, b, matrix = lift(left), lift(right), sizes.get()
    if any(x.op == "constant" and x.value == 0 for x in (a, b)):
        return lift(0.0)
    axes = shapes.product(a.axes, b.axes, matrix is None or matrix.strict)
    if axes == SCALAR:
        return reduce("sum", a.mT * b, "tensor")
    if ONE in (a.axes[1], b.axes[0]):  # a column times a row
        return broadcast(a * b, axes) if a.axes[1] == b.axes[0] else broadcast(lift(0.0), axes)
    dtype = max(a.real, b.real)
    return Node("matmul", dtype, a.astype(dtype), b.astype(dtype), value=value, axes=axes)


def size(name: str) -> Node:
    return Node("size", "float64", value=name, weak=True)


def _eye(count: Node) -> Node:
    if count.op != "size":
        raise TraceError("ops.eye takes the rows or the columns, as in ops.eye(x.shape[-1])")
    return Node("eye", "float64", weak=False, axes=(count.value, count.value))


def _eigh(x: Node) -> tuple[Node, Node]:
    if x.axes[0] != x.axes[1] and ONE not in x.axes:
        raise TraceError(
            f"ops.eigh needs a square matrix such as x @ x.mT, not {shapes.spelled(x.axes)}"
        )
    if x.weak:
        return x, lift(1.0)
    return Node("eigenvalues", x.dtype, x, axes=(ONE, x.axes[1])), Node("eigenvectors", x.dtype, x)


def _qr(x: Node) -> tuple[Node, Node]:
    if ONE in x.axes:  # as a field may be, before its shape is known
        if (matrix := sizes.get()) is None or matrix.strict:
            raise TraceError(f"ops.qr needs a matrix, not {shapes.spelled(x.axes)}")
        return x, x
    (height, width), (rows, columns) = x.axes, x.shape
    least = width if height == width or rows >= columns else height
    return Node("q", x.dtype, x, axes=(height, least)), Node("r", x.dtype, x, axes=(least, width))


_FUNCTIONS = (*_REAL, "where", "fma", "abs", "sign", "minimum", "maximum", "block_max")
_NAMESPACE = SimpleNamespace(__name__="traced", reduce=reduce, eye=_eye, eigh=_eigh, qr=_qr)
vars(_NAMESPACE).update({op: functools.partial(apply, op) for op in _FUNCTIONS})


def walk(roots: Iterable[Any], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every value that the roots depend on, each after its arguments, but none behind a `stop`."""
    done: dict[Node, None] = {}
    stack = [lift(root) for root in roots][::-1]
    while stack:
        args = () if stack[-1] in done or stop(stack[-1]) else stack[-1].args
        if waiting := [arg for arg in args if arg not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def rewrite(roots: Iterable[Any], visit: Callable[[Node, list], Any]) -> list[Any]:
    """The roots, with each value replaced by `visit(value, its replaced arguments)`."""
    nodes, new = [lift(root) for root in roots], dict[Node, Any]()
    for node in walk(nodes):
        new[node] = visit(node, [new[arg] for arg in node.args])
    return [new[node] for node in nodes]


def _common_dtype(op: str, args: list[Node], *context: Node) -> str:
    """Per-coordinate values set the dtype; failing those, weak ones; failing those, constants."""
    if all(arg.dtype == "bool" for arg in args) and op in (*BITWISE, *COMPARISONS, "where"):
        return "bool"
    traced = [arg for arg in (*args, *context) if arg.op != "constant"]
    leaders = [arg for arg in traced if not arg.weak] or traced or args
    numbers = [arg.dtype for arg in leaders if arg.dtype != "bool"]
    if floats := [dtype for dtype in numbers if is_float(dtype)]:
        return max(floats)
    if op not in ("divide", *_REAL) and not any(is_float(arg.dtype) for arg in args):
        integers = numbers or [arg.dtype for arg in traced if arg.dtype != "bool"]
        if integers:
            return max(integers, key=lambda dtype: np.dtype(dtype).itemsize)
    return leaders[0].real


def _simplify(op: str, dtype: str, args: list[Node]) -> Node | None:
    """Fold constants. A literal 0 also silences its factor, which drops that state field."""
    a, b, c = (*args, args[0], args[0])[:3]
    if op == "fma" and any(is_constant(x, 0) or is_constant(x, 1) for x in (a, b)):
        return a * b + c
    if op == "fma" and (is_constant(c, 0) or all(x.op == "constant" for x in args)):
        return a * b + c
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            arrays = (np.array(arg.value, arg.dtype) for arg in args)
            if op == "flush":
                return a if abs(a.value) >= np.finfo(dtype).tiny else constant(0, dtype)
            return a if op == "block_max" else constant(getattr(np, op)(*arrays), dtype)
    if op in ("abs", "flush") and a.op == op:
        return a
    if op == "hypot" and (is_constant(a, 0) or is_constant(b, 0)):
        return abs(a) + abs(b)
    if op == "power" and b.op == "constant" and 2 * b.value in range(-16, 17):
        whole, half = divmod(abs(int(2 * b.value)), 2)
        product = math.prod([a] * whole, start=apply("sqrt", a) if half else lift(1.0))
        return product if b.value >= 0 else 1 / product
    if op == "where" and a.op == "constant":
        return b if a.value else c
    if op == "where" and (b is c or (b.op == "constant" and is_constant(c, b.value))):
        return b
    if op in ("multiply", "divide", "bitwise_and") and is_constant(a, 0):
        return a
    if op in ("multiply", "bitwise_and") and is_constant(b, 0):
        return b
    if op == "bitwise_and" and a.op == "equal" and b.weak and not a.weak:
        value, target = a.args  # nothing equals NaN, so one comparison does for both conditions
        if target.weak and is_float(target.dtype):
            return value == apply("where", b, target, np.nan)
    neutral = 1 if op in ("multiply", "divide") or (op, dtype) == ("bitwise_and", "bool") else 0
    if op in ("add", "multiply", "bitwise_and", "bitwise_or") and is_constant(a, neutral):
        return b
    if op in ("add", "subtract", "multiply", "divide", *BITWISE) and is_constant(b, neutral):
        return a
    return None
