"""PyTorch optimizers made from learners."""

import importlib
from typing import TYPE_CHECKING, Any

from olu.torch.optimizer import OLU
from olu.torch.presets import Adam, AdamW, BetaFTRL

if TYPE_CHECKING:
    from olu.torch.monitor import Monitor
    from olu.torch.sparse.lazy import lazy_embeddings
    from olu.torch.state.folder import load_distributed

__all__ = ["OLU", "Adam", "AdamW", "BetaFTRL", "Monitor", "lazy_embeddings", "load_distributed"]

# Loaded on first use: a dense step needs none of them.
_LAZY = {"Monitor": "monitor", "lazy_embeddings": "sparse.lazy", "load_distributed": "state.folder"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'olu.torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"olu.torch.{_LAZY[name]}"), name)
