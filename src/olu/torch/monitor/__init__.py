"""Watch a training run: measures of each step, and a ledger of where the loss went."""

from olu.torch.monitor.monitor import Monitor
from olu.torch.monitor.probing.probe import Probe

__all__ = ["Monitor", "Probe"]
