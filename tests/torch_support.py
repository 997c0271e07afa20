"""What the tests of `olu.torch` share: seeded tensors, and ways to compare runs."""

import io
import os

import pytest
import torch

SHAPES = ((5, 7), (3,))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")


def randn(shape, seed, dtype=torch.float64):
    """The same numbers in every dtype, but for rounding."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=generator, dtype=wide).to(dtype)


def weights(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return [
        torch.nn.Parameter(randn(shape, at, dtype).to(device)) for at, shape in enumerate(shapes)
    ]


def widened(params):
    """Copies for an oracle: contiguous, on the CPU and in float64."""
    return [torch.nn.Parameter(wide(param)) for param in params]


def wide(tensor):
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    dense = tensor.detach().resolve_conj().resolve_neg()
    return dense.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradient(param, step, at=0):
    """Numbers that every float dtype holds exactly."""
    values = randn(param.shape, 1000 * (step + 1) + at, wide(param).dtype)
    parts = torch.view_as_real(values) if values.is_complex() else values
    parts.mul_(32).round_().div_(32)
    return values.to(param.device, param.dtype)


def give_gradients(params, step):
    for at, param in enumerate(params):
        param.grad = gradient(param, step, at)


def run(optimizer, steps):
    """Take the steps with these numbers. A number alone sets the gradients."""
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def assert_follows(ours, theirs, start, tolerance=1e-4):
    """Each tensor ends within `tolerance` of the distance that the oracle moved it."""
    for mine, oracle, origin in zip(ours, theirs, start, strict=True):
        error, distance = (wide(mine) - wide(oracle)).norm(), (wide(oracle) - wide(origin)).norm()
        assert distance > 0 or not mine.numel()
        assert error <= tolerance * distance, f"off by {error / distance:.3g} of the distance"


def assert_identical(ours, theirs):
    """Tensors, or containers of them, with the same dtypes and values."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_identical(mine, other)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False)
    else:
        assert ours == theirs


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    """A copy of the weights and of all that the optimizer holds."""
    params = [param.detach().clone() for param in params_of(optimizer)]
    return params, through_a_file(optimizer.state_dict())
