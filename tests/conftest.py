import os
import tarfile
from pathlib import Path

import pytest
import torch

from olu.torch.engine.tables import devices

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["numba", "triton", "eager"])
def device(request, monkeypatch):
    """The device to put tensors on, for each back end. Without a GPU, Triton interprets."""
    if request.param == "triton":
        pytest.importorskip("triton")
        if GPU:
            return torch.device("cuda")
    backend = {"numba": "cpu", "triton": "cuda", "eager": "eager"}[request.param]
    monkeypatch.setattr(devices, "backend_for", lambda device: backend)
    return torch.device("cpu")


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """The folder that `fixtures/make_format_1.py` wrote."""
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(Path(__file__).parent / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
