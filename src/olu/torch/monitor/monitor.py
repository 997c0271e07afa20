"""The monitor that users hold."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from olu.analysis.training.log import MEASURES, NO_LEDGER, Log
from olu.learners.base import require
from olu.torch import _compat
from olu.torch.monitor.history import History
from olu.torch.monitor.pending import Pending
from olu.torch.monitor.probing.probe import Probe, Prober
from olu.torch.monitor.roster import Roster
from olu.torch.monitor.watching.fused import FusedWatcher
from olu.torch.monitor.watching.hooked import HookedWatcher
from olu.torch.monitor.watching.inspector import Inspector
from olu.torch.optimizer import OLU


class Monitor:
    """Records each step of each parameter, and keeps a ledger of the change in loss.

    `F(w + d) - F(w)` is the mean over `s` in [0, 1] of `<grad F(w + s d), d>` (Theorem 4.1),
    which splits by parameter. With `query="uniform"` the training gradients are draws of it.
    Otherwise call `probe` now and then. Watching changes no bit of the run.

    Args:
        model: gives the parameters their names. It may be under DDP or `fully_shard`.
        optimizer: an olu optimizer is measured at every step, and any other at every twentieth.
        probes: whether to copy the weights now, so that the first probe starts from here. By
            default it does, unless the queries are uniform.

    >>> import olu, torch
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> optimizer = olu.torch.OLU(model.parameters(), olu.SGD(), lr=0.25)
    >>> monitor = olu.torch.Monitor(model, optimizer)
    >>> def loss():
    ...     return model(torch.ones(1)).square().sum()
    >>> loss().backward()
    >>> optimizer.step()
    >>> monitor.probe(loss)
    Probe(loss=0.25, change=-0.75, remainder=0.0, evaluations=3)
    >>> monitor.loss_change()
    {'weight': -0.75}
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        probes: bool | None = None,
    ) -> None:
        # Accelerate and Lightning wrap the optimizer that does the work.
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = inner
        if not isinstance(model, torch.nn.Module) or not isinstance(
            optimizer, torch.optim.Optimizer
        ):
            given = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise TypeError(f"Monitor takes a module and an optimizer, not {given}")
        self._model, self._optimizer = model, optimizer
        self._roster = roster = Roster(model, optimizer)
        self._pending = Pending(History(roster.sizes, roster.owners, roster.rounds))
        self._prober: Prober | None = None
        self._probed = self._closed = False
        self._watcher: FusedWatcher | HookedWatcher
        self._inspector = Inspector(model, roster, self._pending)
        parts = roster, self._pending, self._inspector, self._cover
        if isinstance(optimizer, OLU):
            self._watcher = FusedWatcher(optimizer, *parts)
        else:
            self._watcher = HookedWatcher(optimizer, *parts)
        self._from_start = not self._watcher.uniform if probes is None else probes
        if self._from_start:
            self._prober = self._new_prober()

    @_compat.uncompiled
    def probe(
        self, closure: Callable[[], Any], *, tolerance: float = 0.03, max_evaluations: int = 33
    ) -> Probe:
        """Enter the whole move since the last probe in the ledger.

        `closure()` returns the loss on a batch, which must stay the same within one probe. It runs
        with a backward pass at three points of the move, and at more until the shares add up to
        within `tolerance` of the true change. Under DDP or FSDP2, call it on every rank.
        """
        if not callable(closure):
            raise TypeError("probe takes a function that computes the loss, not the loss itself")
        require("tolerance", tolerance, 0)
        require("max_evaluations", max_evaluations, 3)
        if self._closed or not (self._prober or self._watcher.uniform):
            why = "is closed" if self._closed else "has no copy of the weights: pass probes=True"
            raise RuntimeError(f"cannot probe, because the monitor {why}")
        if not self._prober:
            warnings.warn(
                "with uniform queries the monitor keeps no copy of the weights, so this first "
                "probe sees no move. Pass probes=True to start from when it is made.",
                stacklevel=4,
            )
            self._prober = self._new_prober()
        shares, change, loss, evaluations = self._prober.run(closure, tolerance, max_evaluations)
        self._pending.settled().add_probe(self._pending.steps, shares, change, loss)
        self._probed = True
        return Probe(float(loss), float(change), float(change) - sum(shares.tolist()), evaluations)

    def loss_change(self) -> dict[str, float]:
        """Each parameter's share of the change in loss: up to the last probe, or the last query."""
        if self._source == "none" and not self._watcher.uniform:
            raise RuntimeError(NO_LEDGER)
        shares = self._pending.settled().ledger(self._source)["ledger"].sum(0)
        return dict(zip(self._roster.names, shares.tolist(), strict=True))

    def scalars(self) -> dict[str, float]:
        """The latest measures and the ledger so far, by keys such as `update_norm/head.bias`.

        What was not measured, or is not finite for want of a denominator, is left out.
        """
        history, scalars = self._pending.settled(), dict[str, float]()
        latest = history.latest()
        for measure in MEASURES if len(latest["steps"]) else ():
            if measure == "gradient_peak":  # of one step, it is the norm
                continue
            rows = zip(
                self._roster.names, latest[measure][0].tolist(), latest["measured"][0], strict=True
            )
            scalars |= {
                f"{measure}/{name}": value
                for name, value, measured in rows
                if measured and (math.isfinite(value) or measure.endswith("_norm"))
            }
        if self._source != "none":
            shares = self.loss_change()
            scalars |= {f"loss_change/{name}": share for name, share in shares.items()}
            scalars["ledger/total"] = total = sum(shares.values())
            if self._source == "probes":
                change = float(history.ledger("probes")["true_change"].sum())
                scalars["ledger/remainder"] = change - total
        return scalars

    def log(self) -> Log:
        """Everything so far, as NumPy arrays. `olu.analyze` makes a report of it."""
        history, params = self._pending.settled(), self._roster.params
        groups = self._optimizer.param_groups
        optimized = {id(param) for group in groups for param in group["params"]}
        return Log(
            names=np.array(self._roster.names),
            sizes=history.sizes,
            trainable=np.array([param.requires_grad for param in params]),
            optimized=np.array([id(param) in optimized for param in params]),
            optimizer=np.array(_described(self._optimizer)),
            maximize=np.array(all(group.get("maximize") for group in groups)),
            **history.measures(),
            **history.ledger(self._source),
            **history.sample(),
            **self._inspector.arrays(),
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write `log()` atomically, as an `.npz` archive that `olu analyze` and NumPy read."""
        self.log().save(path)

    def close(self) -> None:
        """Stop watching, and free the copy of the weights. What was recorded stays."""
        self._watcher.close()
        self._prober, self._closed = None, True

    @property
    def _source(self) -> str:
        if self._probed and self._from_start:
            return "probes"
        return "uniform" if self._watcher.uniform and self._pending.steps else "none"

    def _new_prober(self) -> Prober:
        prober = Prober(self._model, self._roster.params)
        prober.cover(at for at, param in enumerate(self._roster.params) if param.requires_grad)
        return prober

    def _cover(self, columns: Iterable[int]) -> None:
        if self._prober:
            self._prober.cover(columns)


def _described(optimizer: torch.optim.Optimizer) -> str:
    kind = type(optimizer)
    if isinstance(optimizer, OLU) and kind is OLU:
        return f"olu's {optimizer.learner!r}"
    return f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
