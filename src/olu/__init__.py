"""An optimizer is an online learner that picks the next update."""

import importlib
from typing import Any

from olu import ops as ops
from olu.analysis.play import play as play
from olu.analysis.play import sweep as sweep
from olu.learners import *  # noqa: F403

__version__ = "0.1.0"

# Loaded on first use, so that `import olu` costs no torch, JAX, SciPy, Matplotlib or trainer.
_LAZY = {
    "bounds": "olu.analysis.bounds",
    "regret": "olu.analysis.regret",
    "streams": "olu.analysis.streams",
    "hf": "olu.hf",
    "lightning": "olu.lightning",
    "optax": "olu.optax",
    "torch": "olu.torch",
    "tuning": "olu.tuning",
}


def __getattr__(name: str) -> Any:
    if name == "analyze":
        return importlib.import_module("olu.report.gradients").analyze
    if name == "compare":
        return importlib.import_module("olu.report.comparison").compare
    if name not in _LAZY:
        raise AttributeError(f"module 'olu' has no attribute {name!r}")
    return importlib.import_module(_LAZY[name])
