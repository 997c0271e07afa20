"""What a step needs to know about its tensors, worked out once and kept while it holds."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import compress
from typing import Any

import torch

from olu.compile.names import LR, SQUARES, Name
from olu.compile.step import Measures
from olu.step.update import has_own_output
from olu.torch import distributed
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.clipping import Clipping
from olu.torch.engine.devices import CPU, Device, Table
from olu.torch.engine.guards import NONES, gradient_of, is_sparse
from olu.torch.engine.totals import Total
from olu.torch.groups import Group, labelled
from olu.torch.parameters import Allocator, LocalParameter
from olu.torch.state.adopt import adopt, step_of


class Plan:
    """Covers the parameters that have a state or a gradient. It gives the latter their state.

    `sparse_batch` makes the batch of a parameter that has sparse gradients, or is lazy.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        groups: list[Group],
        clipping: Clipping,
        sparse_batch: Callable[..., Batch],
        names: Mapping[int, str],
        everyone: bool,
    ) -> None:
        self.groups, self._clipping = groups, clipping
        self._kernels = [group.kernels for group in groups]
        self._names = list({LR: None} | {name: None for group in groups for name in group.numbers})
        self._numbers: dict[torch.device, Table] = {}
        clips, state = any(group.clips for group in groups), optimizer.state

        members, self.idle = [], []
        allocator = Allocator(sum(len(group["params"]) for group in optimizer.param_groups))
        for number, param, label in labelled(optimizer.param_groups, names):
            if param.grad is not None or state.get(param) or (everyone and param.requires_grad):
                local = LocalParameter(param, label, allocator)
                members.append(Member(local, groups[number], number))
            else:
                self.idle.append(param)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if clips:
            distributed.refuse_clipping(distributed.partitioner(params))
        entries: dict[torch.Tensor, dict[str, Any]] = {}
        self.batches = self._batches(members, state, entries, sparse_batch)
        self._write_numbers(range(len(groups)))
        self._norm = None
        others = optimizer.defaults.get("process_group")
        if others is not None and not clipping.tables:  # this rank must join in all the same
            clipping.columns(Device(params[0].device if params else CPU), 0)
        if clips and clipping.tables:
            parts = [(batch, batch.step.norm) for batch in self.batches]
            targets = list(clipping.tables.values())
            self._norm = Total(SQUARES._replace(source="output"), parts, targets, others)

        # Only now, when nothing can be refused any more. Other threads may be reading the entries.
        for param, new in entries.items():
            entry = state.setdefault(param, {})
            entry.update(new)
            for name in entry.keys() - new.keys():
                del entry[name]

    def refresh(self, param_groups: list[dict]) -> bool:
        """Take up the groups' current values. False if they need another plan."""
        if any(flags := list(map(Group.refresh, self.groups, param_groups))):
            changed = list(compress(range(len(flags)), flags))
            for number in changed:
                if self.groups[number].kernels != self._kernels[number]:
                    return False
            self._write_numbers(changed)
        return not self.idle or all(map(operator.is_, map(gradient_of, self.idle), NONES))

    def hold(self, state: Mapping[Any, Any], gradients: bool = True) -> bool:
        """Check every tensor, and keep its memory until `release`. False if the plan is stale."""
        for batch in self.batches:  # noqa: SIM110 (a generator would cost a tenth of a small step)
            if not batch.hold(state, gradients):
                return False
        return True

    def release(self) -> None:
        for batch in self.batches:
            batch.release()

    def step(self, measures: Measures | None, loss_scale: Any, found_inf: Any) -> None:
        for batch in self.batches[1:]:  # so that a failure to compile comes before any change
            batch.launches(batch.step.sweeps(measures)[-1])
        if self._norm:
            for batch in self.batches:
                batch.run(batch.step.norm)
            self._norm()
        self._clipping.decide(self._norm is not None, loss_scale, found_inf)
        for batch in self.batches:
            batch.apply(batch.step.sweeps(measures)[-1])

    def put_output(self, only: Container[int] | None = None) -> None:
        """Replace the weights with those to evaluate. `only` has the ids of some parameters."""
        batches = [b for b in self.batches if has_own_output(b.step.options, b.step.rule)]
        others = [p for b in batches for p in b.params if only is not None and id(p) not in only]
        kept = [param.detach().clone() for param in others]
        for batch in batches:  # so that a failure to compile comes before any change
            batch.launches(batch.step.output[-1])
        for batch in batches:
            batch.apply(batch.step.output[-1])
        for param, values in zip(others, kept, strict=True):
            param.detach().copy_(values)

    def _batches(
        self, members: Sequence[Member], state: Mapping, entries: dict, sparse_batch: Callable
    ) -> list[Batch]:
        """Also fills `entries` with each parameter's complete state."""
        devices = {where: Device(where) for where in {m.param.weight.device for m in members}}
        waves, alike = _waves([member.param for member in members]), defaultdict(list)
        for member in members:
            local, param = member.param, member.param.param
            device, stored = devices[local.weight.device], state.get(param, {})
            step = step_of(local, stored, member.group)
            entries[param] = adopt(local, stored, step, member.group, device.home)
            is_plain = local.weight is param and param.is_contiguous() and local.size > 0
            local.rows = is_plain and device.backend != "eager"
            alone = is_sparse(param.grad, local) or (local.rows and hasattr(param, "lazy_history"))
            cut = distributed.is_sharded(param), distributed.peers(param)
            alike[waves[local], device, step, local if alone else None, cut].append(member)
        batches = []
        for key in sorted(alike, key=operator.itemgetter(0)):
            (_, device, step, by_rows, _), some = key, alike[key]
            shared = self._numbers_on(device) | self._clipping.columns(device, len(some))
            own = [entries[member.param.param] for member in some]
            batches.append((sparse_batch if by_rows else Batch)(device, step, some, own, shared))
        return batches

    def _numbers_on(self, device: Device) -> dict[Name, Any]:
        """A row for each number, with its value in each group."""
        if device.home not in self._numbers:
            self._numbers[device.home] = device.floats(len(self._names), len(self.groups))
        return dict(zip(self._names, self._numbers[device.home].data, strict=True))

    def _write_numbers(self, changed: Sequence[int]) -> None:
        for table in self._numbers.values():
            for number in changed:
                table.host[:, number] = list(map(self.groups[number].numbers.get, self._names))
            table.push()
            for number in changed:
                if (lr := self.groups[number].device_lr) is not None:
                    table.tensor[0, number].copy_(lr.detach().reshape(()))


def _waves(params: Sequence[LocalParameter]) -> dict[LocalParameter, int]:
    """Parameters that share memory go in different waves, so that no two threads write to it."""
    waves: dict[LocalParameter, int] = {}
    wave = reach = 0
    for param in sorted(params, key=operator.attrgetter("extent")):
        start, end = param.extent
        wave = waves[param] = wave + 1 if start < min(reach, end) else wave * (start < reach)
        reach = max(reach, end)
    return waves
