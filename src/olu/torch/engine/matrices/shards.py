"""Under FSDP2, each matrix goes to its owner with its gradient, and comes back stepped.

The matrices travel in rounds of bounded size, with one collective each way for a round.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from olu.compile.step import NORM, Step, Task
from olu.torch import distributed
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.matrices.batch import MatrixBatch
from olu.torch.engine.matrices.replicas import buckets
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.devices import Device
from olu.torch.engine.tables.launches import Launches
from olu.torch.state import owners
from olu.torch.state.adopt import adopt, step_of


def adopt_on_owner(member: Member, stored: Mapping, home: torch.device) -> tuple[Step, dict]:
    """Every rank gets the same step, and only the owner a state."""
    param, group = member.param.param, member.group
    whole = owners.whole(param, member.param.label, group, member.param.allocator)
    step = step_of(whole, {}, group)
    if any(map(distributed.is_sharded, map(stored.get, step.words))):
        raise ValueError(
            f"the state of {whole.label} lives whole on one rank, so it cannot be assigned in "
            "shards. Use the optimizer's load_state_dict."
        )
    if member.owner != member.ranks.rank():
        return step, owners.emptied(stored, step.words, param)
    return step, adopt(whole, stored, step, group, home)


class _Round(NamedTuple):
    places: list[int]  # in the batch, in the order of their owners
    own: dict[int, torch.Tensor]  # this rank's: the weight and the gradient, stacked
    batch: MatrixBatch | None


class ShardedMatrices(Batch):
    """Its own kernels only take the norm of the shards. It has a batch of wholes for each round."""

    has_words = False

    def __init__(
        self,
        device: Device,
        step: Step,
        members: Sequence[Member],
        entries: Sequence[dict[str, Any]],
        shared: Shared,
    ) -> None:
        super().__init__(device, step, members, entries, shared)
        self._ranks, self._rounds = members[0].ranks, list[_Round]()
        self._found: list[Any] = []  # the gradients, while it is held
        by_owner: list[list[int]] = [[] for _ in range(self._ranks.size())]
        for at, member in enumerate(members):
            by_owner[member.owner].append(at)
        sizes = [2 * param.numel() * param.element_size() for param in self.params]
        turns = [list(buckets(places, [sizes[at] for at in places])) for places in by_owner]
        mine = turns[self._ranks.rank()]
        room = max((sum(self.params[at].numel() for at in some) for some in mine), default=0)
        memory = self.locals[0].weight.new_zeros(2, room)  # the rounds use it in turn
        for turn in range(max(map(len, turns))):
            places = mine[turn] if turn < len(mine) else []
            counts = [self.params[at].numel() for at in places]
            parts = zip(
                places, memory[:, : sum(counts)].split(counts, 1) if places else (), strict=True
            )
            own = {at: part.unflatten(1, self.params[at].shape) for at, part in parts}
            wholes = [self._whole(members[at], pair[0]) for at, pair in own.items()]
            batch = (
                MatrixBatch(device, step, wholes, [entries[at] for at in own], shared)
                if own
                else None
            )
            everyones = [at for some in turns if turn < len(some) for at in some[turn]]
            self._rounds.append(_Round(everyones, own, batch))
        stepped = [np.array(list(r.own))[r.batch.tensor_of_each] for r in self._rounds if r.batch]
        self.tensor_of_each = np.concatenate([np.arange(0), *stepped])
        self.sums_over = self.peers[:1]

    @staticmethod
    def _whole(member: Member, memory: torch.Tensor) -> Member:
        local = member.param
        return Member(
            owners.whole(local.param, local.label, member.group, local.allocator, memory),
            *member[1:3],
        )

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        if not super().hold(state, gradients=False):
            return False
        self._found = [p.grad if gradients else None for p in self.params]
        for _, own, batch in self._rounds:
            if batch:
                for param, (at, pair) in zip(batch.params, own.items(), strict=True):
                    param.grad = None if self._found[at] is None else pair[1]
                entries = {
                    p: state[self.params[at]] for p, at in zip(batch.params, own, strict=True)
                }
                if not batch.hold(entries, gradients=False):
                    return False
        return super().hold(state, gradients)

    def release(self) -> None:
        self._found = []
        super().release()
        for batch in filter(None, (r.batch for r in self._rounds)):
            batch.release()

    def _bind(self, task: Task, level: int) -> Launches:
        if task == NORM:
            return super()._bind(task, level)
        for batch in filter(None, (r.batch for r in self._rounds)):
            batch.launches(task, level)
        return [(functools.partial(self._step_wholes, task, level), self.tables.heads)]

    def _step_wholes(self, task: Task, level: int, *_: Any) -> None:
        outputs = []
        for turn in self._rounds:
            self._gather(turn)
            if batch := turn.batch:
                batch.hold_gradients()  # only now, since one that does not fit is copied
                batch.apply(task) if level == -1 else batch.run(task, level)
                outputs.append(batch.outputs(task, level).tensor)
            if level == -1:
                self._scatter(turn)
        if outputs:
            torch.cat(outputs, 1, out=self.outputs(task, level).tensor)

    def _gather(self, turn: _Round) -> None:
        parts, sent = [], [0] * self._ranks.size()
        for at in turn.places:
            param, gradient = self.params[at], self._found[at]
            weight = distributed.along_one_axis(param.detach(), param)
            gradient = weight if gradient is None else distributed.along_one_axis(gradient, param)
            parts += [weight.reshape(-1), gradient.reshape(-1).to(weight.dtype)]
            sent[self.members[at].owner] += 2 * weight.numel()
        self._exchange(parts, sent, self._pieces(turn, slice(None)))

    def _scatter(self, turn: _Round) -> None:
        pieces = self._pieces(turn, 0)
        shards = [distributed.empty_along_one_axis(self.params[at]) for at in turn.places]
        by_owner = [
            [
                shard
                for at, shard in zip(turn.places, shards, strict=True)
                if self.members[at].owner == rank
            ]
            for rank in range(self._ranks.size())
        ]
        sent = [sum(piece.numel() for piece in some) for some in pieces]
        self._exchange([piece.reshape(-1) for some in pieces for piece in some], sent, by_owner)
        for at, shard in zip(turn.places, shards, strict=True):
            self.locals[at].dense.detach().copy_(distributed.from_one_axis(shard, self.params[at]))

    def _pieces(self, turn: _Round, which: Any) -> list[list[torch.Tensor]]:
        """For each rank, its shards of the wholes that this one owns."""
        return [
            [
                distributed.shard_of(pair, self.params[at], rank)[which]
                for at, pair in turn.own.items()
            ]
            for rank in range(self._ranks.size())
        ]

    def _exchange(self, parts: list, sent: list[int], targets: list[list[torch.Tensor]]) -> None:
        """Send so many values of `parts` to each rank, and fill each rank's `targets` from it."""
        device, like = distributed.device_of(self.params[0]), self.locals[0].weight.detach()
        received = [sum(target.numel() for target in some) for some in targets]
        message = torch.cat([like.new_empty(0), *parts]).to(device)
        answer = message.new_empty(sum(received))
        torch.distributed.all_to_all_single(answer, message, received, sent, self._ranks)
        every = [target for some in targets for target in some]
        for target, values in zip(
            every, answer.split([t.numel() for t in every]) if every else (), strict=True
        ):
            target.copy_(values.view(target.shape))
