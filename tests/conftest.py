import contextlib
import os
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from stand_in import StandIn

from olu.torch import parameters
from olu.torch.engine.tables import devices

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def stand_in(monkeypatch):
    """Call it with "cuda" or "mps", for a `StandIn` that lasts to the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda kind: stack.enter_context(StandIn(kind, monkeypatch))


@pytest.fixture(autouse=True)
def by_rows(request, monkeypatch):
    """Treat the tests' small tables as large ones, which are stepped row by row."""
    if not request.node.get_closest_marker("small_tables"):
        monkeypatch.setattr(parameters, "FEW_COORDINATES", {})


@pytest.fixture(params=["numba", "triton", "eager", "stand-in"])
def device(request, monkeypatch, stand_in):
    """The device to put tensors on, for each back end. Without a GPU, Triton interprets."""
    if request.param == "stand-in":
        return stand_in("cuda").device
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


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """Runs `olu SUBCOMMAND LINE` in an empty folder, for its exit status, output and errors."""
    from olu import cli  # `make gpu` must run without its libraries

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a user's file adds its folder

    def run(subcommand, line):
        monkeypatch.setattr(sys, "argv", ["olu", subcommand, *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
