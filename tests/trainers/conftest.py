import gc
import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """These libraries keep state in singletons and in the environment, and write where they run."""
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # each `train()` collects garbage, which took longer than the run itself
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="1"):
        yield
    gc.unfreeze()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def no_page():
    """Drawing takes longer than these runs."""
    with mock.patch("olu.report.recording.analyze"):
        yield
