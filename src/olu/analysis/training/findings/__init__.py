"""What is wrong with a run. `benchmarks/monitor_faults.py` scores these rules' thresholds."""

import numpy as np

from olu.analysis.training.findings import gradients, ledger, rates
from olu.analysis.training.findings.finding import Finding
from olu.analysis.training.layers import by_layer
from olu.analysis.training.log import Log

__all__ = ["Finding", "findings"]

_CHECKS = (
    rates.check, gradients.missing, ledger.wrong_sign, ledger.harm, rates.explosion,
    gradients.not_finite, gradients.dead_units, gradients.stopped, ledger.remainder,
)  # fmt: skip


@np.errstate(all="ignore")
def findings(log: Log) -> list[Finding]:
    """Causes come before their likely effects."""
    layers = by_layer(log)
    return [finding for check in _CHECKS for finding in check(log, layers)]
