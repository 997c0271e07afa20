"""Reduce a result for each tensor to one number, over all batches, devices and ranks."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from olu.compile.names import Name
from olu.compile.schedule.stages import fold
from olu.compile.step import NORM, Task
from olu.kernels.program import NEUTRAL
from olu.torch import distributed
from olu.torch.engine.batch import Batch
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.launches import fold_jobs


class Total:
    """Call it after the batches have run a task's sweep. It fills the "overall" input of its name.

    `group` is a process group whose ranks hold other tensors, or None.
    """

    def __init__(
        self,
        name: Name,
        batches: Sequence[Batch],
        task: Task,
        level: int,
        shared: Shared,
        group: Any,
    ) -> None:
        self._kind, overall = name.key[0], name._replace(source="overall")  # type: ignore[index]
        self._targets = [shared.overall(overall, device) for device in shared.devices.values()]
        self._others = distributed.as_peers(group, self._targets[0].tensor.device)
        peers = [batch.peers if task == NORM else batch.sums_over for batch in batches]
        self._direct = len(batches) == len(self._targets) == 1 and not (peers[0] or group)
        self._folds, self._results = [], defaultdict(list)
        program = fold(((name._replace(source="partial"), self._kind),))
        for batch, ranks in zip(batches, peers, strict=True):
            device, table = batch.device, batch.outputs(task, level)
            at, count = batch.step.sweeps(task)[level].outputs.index(name), table.host.shape[1]
            table.host[at] = NEUTRAL[self._kind]  # for the blocks that other ranks step
            table.push()
            result = self._targets[0] if self._direct else device.floats(1)
            tables = table.column([at * count]), result.data
            launch = device.bind(program, dict(zip(program.tables, tables, strict=True)))
            self._folds.append((launch, device.place(fold_jobs(count))))
            self._results[ranks].append(result.tensor)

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
