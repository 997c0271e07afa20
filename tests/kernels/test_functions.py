"""Traced arithmetic against NumPy, on every back end."""

import functools
import math

import numpy as np
import pytest
import torch

from olu import ops
from olu.kernels.program import Array, Reduction, assemble, index, split_jobs
from olu.torch.engine.tables.devices import Column, Device, Table

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, math.inf, -math.inf, math.nan, 1e-30, 1e30]

FUNCTIONS = {
    "sqrt": (lambda x, y: ops.sqrt(x), lambda x, y: np.sqrt(x)),
    "exp": (lambda x, y: ops.exp(x), lambda x, y: np.exp(x)),
    "expm1": (lambda x, y: ops.expm1(x), lambda x, y: np.expm1(x)),
    "log": (lambda x, y: ops.log(x), lambda x, y: np.log(x)),
    "log1p": (lambda x, y: ops.log1p(x), lambda x, y: np.log1p(x)),
    "tanh": (lambda x, y: ops.tanh(x), lambda x, y: np.tanh(x)),
    "sign": (lambda x, y: ops.sign(x), lambda x, y: np.sign(x)),
    "floor": (lambda x, y: ops.floor(x), lambda x, y: np.floor(x)),
    "abs": (lambda x, y: abs(-x), lambda x, y: np.abs(x)),
    "maximum": (ops.maximum, np.maximum),
    "minimum": (ops.minimum, np.minimum),
    "hypot": (ops.hypot, lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, np.hypot(x, y))),
    "clip": (lambda x, y: ops.clip(x, -1, 2.5), lambda x, y: np.clip(x, -1, 2.5)),
    "divide": (ops.divide, lambda x, y: np.where(y == 0, 0, x / y)),
    "square": (lambda x, y: x**2, lambda x, y: x * x),
    "inverse root": (lambda x, y: abs(x) ** -0.5, lambda x, y: 1 / np.sqrt(abs(x))),
    "conditions": (
        lambda x, y: ops.where((x > 0) & ~(y >= 1) | (x != y), 1, -2) + (x <= y) - (x == y) * 0.5,
        lambda x, y: np.where((x > 0) & ~(y >= 1) | (x != y), 1, -2) + (x <= y) - (x == y) * 0.5,
    ),
}


def run(device, results, inputs, reductions=None):
    """The stores and the reductions of a program over one tensor's coordinates."""
    target, size = Device(device), len(next(iter(inputs.values())))
    tensors = {name: torch.tensor(values, device=device) for name, values in inputs.items()}
    for array in results:
        count, dtype = -(-size // array.per), getattr(torch, array.dtype)
        tensors[array.name] = torch.full((count + 1,), 7, dtype=dtype, device=device)
    jobs = split_jobs(0, 0, size, 2048)
    totals = {name: Table(np.zeros(len(jobs)), target, np.float64) for name in reductions or {}}
    columns = {name: Column([tensor.data_ptr()], target) for name, tensor in tensors.items()}
    for name, column in columns.items():
        column.tensors = [tensors[name]]
    tables = {name: table.data for name, table in totals.items()}
    target.bind(assemble(results, reductions), columns | tables)(target.place(jobs), size)
    assert all(tensors[array.name][-1] == 7 for array in results), "wrote past the end"
    stored = {array.name: tensors[array.name][:-1].cpu().numpy() for array in results}
    return stored | {name: table.tensor.cpu().numpy() for name, table in totals.items()}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_within_a_few_roundings(device, dtype):
    random = np.random.default_rng(0)
    wide = random.normal(size=(2, 500)) * 10.0 ** random.uniform(-17, 17, (2, 500))
    moderate = random.normal(size=(2, 500)) * 10.0 ** random.uniform(-3, 1.3, (2, 500))
    pairs = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    x, y = np.concatenate([wide, moderate, pairs], axis=1).astype(dtype)
    traced = Array("x", dtype).read(), Array("y", dtype).read()
    results = {Array(name, dtype): ours(*traced) for name, (ours, _) in FUNCTIONS.items()}
    got = run(device, results, {"x": x, "y": y})
    for name, (_, oracle) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = oracle(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
        limits = np.finfo(dtype)
        np.testing.assert_allclose(got[name], expected, 4 * limits.eps, limits.tiny, err_msg=name)


def test_powers(device):
    x, y = np.reshape(np.meshgrid([0, 1, 0.999, 2.5, -2], [0, 1, 2, 3, 0.3, -1.5, 200]), (2, -1))
    power = Array("x", "float64").read() ** Array("y", "float64").read()
    with np.errstate(all="ignore"):
        got = run(device, {Array("power", "float64"): power}, {"x": x, "y": y})["power"]
        np.testing.assert_allclose(got, x**y, rtol=1e-13)


@pytest.mark.parametrize("size", [1, 31, 33, 64, 1025, 4200])
def test_reductions_blocks_and_positions(device, size):
    x = np.random.default_rng(size).normal(size=size).astype(np.float32) - 2
    value = Array("x", "float32").read()
    got = run(
        device,
        {Array("peaks", "float32", ops.BLOCK): ops.block_max(value), Array("at", "int32"): index()},
        {"x": x},
        {"sum": Reduction("sum", value + 1), "max": Reduction("max", value - 9)},
    )
    assert got["peaks"].tolist() == [x[at : at + 32].max() for at in range(0, size, 32)]
    assert got["at"].tolist() == list(range(size))
    assert got["sum"].sum() == pytest.approx(math.fsum(x + 1), rel=1e-6)
    assert got["max"].max() == (x - 9).max()


@pytest.mark.parametrize("size", [7, 100, 4200])
def test_counts_and_the_largest_size(device, size):
    x, y = np.random.default_rng(size).normal(size=(2, size)).astype(np.float32)
    y[size // 2] = -np.nan
    a, b = (Array(name, "float32").read() for name in "xy")
    wanted = {"count": ("sum", a <= 0), "size": ("max", abs(a - 1)), "lost": ("max", abs(b))}
    got = run(device, {}, {"x": x, "y": y}, {k: Reduction(*v) for k, v in wanted.items()})
    assert (got["count"].sum(), got["size"].max()) == ((x <= 0).sum(), np.abs(x - 1).max())
    assert np.isnan(got["lost"].max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exponentials_to_the_ends_of_their_range(device, dtype):
    limits = np.finfo(dtype)
    x = np.linspace(1.02 * np.log(limits.tiny), 1.02 * np.log(limits.max), 2000).astype(dtype)
    names = "exp", "expm1"
    results = {Array(name, dtype): getattr(ops, name)(Array("x", dtype).read()) for name in names}
    with np.errstate(all="ignore"):
        got = run(device, results, {"x": x})
        for name in names:  # within a factor 2 of the subnormals, it may flush too
            expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
            np.testing.assert_allclose(got[name], expected, 4 * limits.eps, 2 * limits.tiny)


def test_the_flush_of_a_long_chain_of_maxima(device):
    """Each maximum uses the one before twice, so a walk that forgets would never end."""
    x, value = np.array([-1, 0, 2], np.float32), Array("x", "float32").read()
    largest = functools.reduce(ops.maximum, [value * k for k in range(2, 50)])
    got = run(device, {Array("y", "float32"): ops.flush(largest)}, {"x": x})
    assert got["y"].tolist() == [-2, 0, 98]


def test_flush_and_the_callers_own_subnormals(device):
    x = np.array([1e-40, -1e-40, 1e-37, 1e-20], np.float32)
    value = Array("x", "float32").read()
    results = {Array("a", "float32"): ops.flush(value), Array("b", "float32"): ops.flush(value**2)}
    got = run(device, results, {"x": x})
    assert got["a"].tolist() == [0, 0, *x[2:]]
    assert got["b"].tolist() == [0, 0, 0, 0]
    assert (x * x)[3] > 0


@pytest.mark.parametrize("library", ["float", "numpy", "torch", "jax"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_ops_work_on_every_kind_of_value(library, name):
    if library == "jax":
        convert = pytest.importorskip("jax.numpy").array
    else:
        convert = {"float": float, "numpy": np.array, "torch": torch.tensor}[library]
    ours, oracle = FUNCTIONS[name]
    if name == "conditions":  # `~` on a Python bool, and `-` on torch's, are not what they seem
        ours, oracle = (lambda x, y: ops.where((x > 0) & (y < 0), x, 2.0)), (lambda x, y: x)
    assert float(ours(convert(0.75), convert(-2.0))) == pytest.approx(oracle(0.75, -2.0), rel=1e-6)
