"""A log by layer: a module's `weight` and `bias` count as one."""

from typing import NamedTuple

import numpy as np

from olu.analysis.training.log import Log


class Layers(NamedTuple):
    """Each array has a column a layer, and those of two axes have the log's rows."""

    names: list[str]
    of_parameter: np.ndarray
    sizes: np.ndarray
    ledger: np.ndarray
    gradient_norm: np.ndarray
    update_norm: np.ndarray
    weight_norm: np.ndarray
    measured_size: np.ndarray  # the coordinates that those three norms cover

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up an array whose last axis has the parameters."""
        return total(values, self.of_parameter)


def layer_of(parameter: str) -> str:
    """
    >>> [layer_of(name) for name in ("blocks.0.norm.bias", "weight", "tables.3")]
    ['blocks.0.norm', 'weight', 'tables.3']
    """
    module, _, last = parameter.rpartition(".")
    return module if module and last in ("weight", "bias") else parameter


@np.errstate(all="ignore")
def by_layer(log: Log) -> Layers:
    numbers: dict[str, int] = {}
    owner = np.array([numbers.setdefault(layer_of(n), len(numbers)) for n in log.names.tolist()])
    measured = log.measured > 0
    weights = np.nan_to_num(log.update_norm / log.update_ratio)  # unknown where a step was 0
    norms = (
        np.sqrt(total(np.where(measured, norm, 0) ** 2, owner))
        for norm in (log.gradient_norm, log.update_norm, weights)
    )
    sizes, ledger, covered = (
        total(x, owner) for x in (log.sizes, log.ledger, measured * log.sizes)
    )
    return Layers(
        list(numbers), owner, sizes, ledger, next(norms), next(norms), next(norms), covered
    )


@np.errstate(all="ignore")
def total(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Add up the columns that have the same owner. Owners are numbered from 0, with no gap."""
    order = np.argsort(owner, kind="stable")
    starts = np.flatnonzero(np.diff(owner[order], prepend=-1))
    return np.add.reduceat(values[..., order], starts, axis=-1, dtype=np.result_type(values, 0))
