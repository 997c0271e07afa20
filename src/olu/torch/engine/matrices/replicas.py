"""Under DDP, each rank steps some of the matrices, and sends the others their weights and state.

Every rank's state thus stays whole, so any one of them can take a checkpoint by itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from olu.compile.step import OUTPUT, Task
from olu.torch.engine.batch import Member
from olu.torch.engine.matrices.batch import MatrixBatch
from olu.torch.engine.tables.launches import Launches
from olu.torch.parameters import flat

BUCKET = 2**25
"""Bytes in a message, unless one tensor has more."""


class ReplicatedMatrices(MatrixBatch):
    _entries: Sequence[Any] = ()

    def steps_here(self, member: Member) -> bool:
        return member.owner == member.ranks.rank()

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        self._entries = list(map(state.get, self.params))
        return super().hold(state, gradients)

    def release(self) -> None:
        self._entries = ()
        super().release()

    def _bind(self, task: Task, level: int) -> Launches:
        launches = super()._bind(task, level)
        is_step = level == -1 and task != OUTPUT
        return [*launches, (self._send, self.tables.heads)] if is_step else launches

    def _send(self, *_: Any) -> None:
        ranks = self.members[0].ranks
        names = [name for name, word in self.step.words.items() if word.per or word.axes]
        for owner in range(ranks.size()):
            tensors = [
                flat(tensor).view(torch.uint8)
                for member, entry in zip(self.members, self._entries, strict=True)
                if member.owner == owner
                for tensor in (member.param.weight, *(entry[name] for name in names))
            ]
            for bucket in buckets(tensors, list(map(len, tensors))):
                sizes = list(map(len, bucket))
                message = (
                    torch.cat(bucket) if ranks.rank() == owner else bucket[0].new_empty(sum(sizes))
                )
                torch.distributed.broadcast(message, group=ranks, group_src=owner)
                if ranks.rank() != owner:
                    torch.split_with_sizes_copy(message, sizes, out=bucket)


def buckets(items: Sequence[Any], sizes: Sequence[int]) -> Iterator[list[Any]]:
    bucket, total = list[Any](), 0
    for item, size in zip(items, sizes, strict=True):
        if bucket and total + size > BUCKET:
            yield bucket
            bucket, total = [], 0
        bucket.append(item)
        total += size
    if bucket:
        yield bucket
