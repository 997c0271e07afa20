"""Each test here takes the real device if there is one, and else its stand-in."""

import pytest
import torch


@pytest.fixture
def cuda(stand_in):
    return torch.device("cuda", 0) if torch.cuda.is_available() else stand_in("cuda").device


@pytest.fixture
def mps(stand_in):
    return torch.device("mps", 0) if torch.backends.mps.is_available() else stand_in("mps").device
