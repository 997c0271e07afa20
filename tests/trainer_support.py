import importlib.util
from pathlib import Path

import torch


def example(name):
    path = Path(__file__).parents[1] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def assert_same_path(got, expected, start):
    assert (got - expected).norm() <= 1e-4 * (expected - start).norm() > 0
