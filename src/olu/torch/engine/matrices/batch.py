"""Matrices that share a device and a step. Their blocks are stepped a stack at a time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from olu.compile.step import COUNT, NORM, OUTPUT, Step, Task
from olu.kernels.axes import Axes
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.matrices.stack import Place, Stack, layout
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.devices import Device
from olu.torch.engine.tables.launches import Launches
from olu.torch.state.adopt import step_of

SCRATCH = {"cpu": 2**24}
"""Bytes of temporaries for a stack, unless one block needs more. A CPU's stay in its cache."""
DEVICE_SCRATCH = 2**28


class MatrixBatch(Batch):
    def __init__(
        self,
        device: Device,
        step: Step,
        members: Sequence[Member],
        entries: Sequence[dict[str, Any]],
        shared: Shared,
    ) -> None:
        super().__init__(device, step, members, entries, shared)
        alike, tensor_of_each = defaultdict(list), list[int]()
        domains = {word.axes for word in step.words.values() if word.axes}
        for tensor, (member, entry) in enumerate(zip(members, entries, strict=True)):
            matrices: Any = member.param.matrices
            offsets = Counter[Axes]()
            shapes = {block.shape for block in matrices.blocks}
            steps = {shape: step_of(member.param, entry, member.group, shape) for shape in shapes}
            if any(other.words != step.words for other in steps.values()):
                raise ValueError(
                    f"{step.rule.name}'s state has another form for some blocks of "
                    f"{member.param.label} than for others. Choose a block that divides its sides."
                )
            for block in matrices.blocks:
                place = Place(
                    tensor, block.start, matrices.pitch, offsets.copy(), len(tensor_of_each)
                )
                key = steps[block.shape], block.shape, matrices.transposed, self.steps_here(member)
                alike[key].append(place)
                offsets.update({axes: block.size(axes) for axes in domains})
                tensor_of_each.append(tensor)
        self.tensor_of_each = np.array(tensor_of_each, int)

        self._stacks, where = [], self.locals[0].weight.device
        for (own, shape, transposed, is_here), places in alike.items():
            each = max(layout(sweep, shape, 1)[1] for sweep in own.sweeps(None))
            most = max(SCRATCH.get(where.type, DEVICE_SCRATCH) // max(each, 1), 1)
            size = -(-len(places) // -(-len(places) // most))  # the stacks alike, not one short
            shared.reserve(where, size * each)
            for first in range(0, len(places), size):
                some = places[first : first + size]
                self._stacks.append((Stack(self, own, shape, transposed, some, shared), is_here))

    def steps_here(self, member: Member) -> bool:
        return True

    def _bind(self, task: Task, level: int) -> Launches:
        if task == NORM:
            return super()._bind(task, level)
        launches = []
        # `eval()` may be called on one rank alone, so that rank does it all.
        for stack in (stack for stack, is_here in self._stacks if is_here or task == OUTPUT):
            cells = self._cells(task, level, np.array([place.column for place in stack.places]))
            launches += stack.bind(stack.step.sweeps(task)[level], cells)
        if level == -1 and task != OUTPUT:
            launches += self.tables.bind(self.step.sweeps(COUNT)[-1], {})
        return launches
