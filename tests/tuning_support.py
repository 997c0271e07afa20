"""Tasks that train in milliseconds."""

import torch
from torch import nn

from olu.tuning import Task


class Point(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=torch.float64))


def downhill(model, step=0):
    """Its gradient is always -1, so SGD ends at minus the sum of its rates."""
    return -model.weight.sum()


SLOPE = Task(Point, downhill, downhill)

_random = torch.Generator().manual_seed(0)
INPUTS = torch.randn(256, 8, generator=_random) * torch.logspace(-1, 0.5, 8)
TARGETS = INPUTS @ torch.randn(8, 1, generator=_random) + 0.1 * torch.randn(
    256, 1, generator=_random
)


def make_model():
    return nn.Linear(8, 1)


def training_loss(model, step):
    rows = torch.randint(192, (8,))
    return (model(INPUTS[rows]) - TARGETS[rows]).square().mean()


def validation_loss(model):
    return (model(INPUTS[192:]) - TARGETS[192:]).square().mean().item()


REGRESSION = Task(make_model, training_loss, validation_loss)
