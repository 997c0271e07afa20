"""Reduce a result for each tensor to one number, over all batches, devices and ranks."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from olu.compile.names import Name
from olu.compile.schedule import Sweep, fold
from olu.kernels.program import NEUTRAL
from olu.torch import distributed
from olu.torch.engine.batch import Batch
from olu.torch.engine.devices import Table
from olu.torch.engine.launches import fold_jobs


class Total:
    """Call it after the batches' sweeps. It fills the first cell of each of the `targets`.

    `group` is a process group whose ranks hold other tensors, or None.
    """

    def __init__(
        self, name: Name, parts: Sequence[tuple[Batch, Sweep]], targets: Sequence[Table], group: Any
    ) -> None:
        self._kind, self._targets = name.key[0], targets  # type: ignore[index]
        self._direct = len(parts) == len(targets) == 1 and not (parts[0][0].peers or group)
        self._others = distributed.as_peers(group, targets[0].tensor.device)
        self._folds, self._results = [], defaultdict(list)
        program = fold(((name._replace(source="partial"), self._kind),))
        for batch, sweep in parts:
            device, count = batch.device, batch.tables.count
            row = batch.tables.outputs(sweep).column([sweep.outputs.index(name) * count])
            result = targets[0] if self._direct else device.floats(1)
            launch = device.bind(
                program, dict(zip(program.tables, (row, result.data), strict=True))
            )
            self._folds.append((launch, device.place(fold_jobs(count))))
            self._results[batch.peers].append(result.tensor)

    def __call__(self) -> None:
        for launch, jobs in self._folds:
            launch(jobs, 0)
        if self._direct:
            return
        home, combine = self._targets[0].tensor.device, _COMBINE[self._kind]
        totals = (
            distributed.reduce_over(
                functools.reduce(combine, (part.to(home) for part in parts)), peers, self._kind
            ).to(home)
            for peers, parts in self._results.items()
        )
        total = functools.reduce(
            combine, totals, torch.full((1,), NEUTRAL[self._kind], dtype=torch.float64, device=home)
        )
        total = distributed.reduce_over(total, self._others, self._kind)
        for target in self._targets:
            target.tensor[:1].copy_(total)


_COMBINE: dict[str, Callable] = {"sum": torch.add, "max": torch.maximum}
