"""What a step needs to know about its tensors, worked out once and kept while it holds."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import compress
from typing import Any

import torch

from olu.compile.names import SQUARES
from olu.compile.step import NORM, OUTPUT, Measures, Task, key
from olu.kernels.graph import FACTORS
from olu.step.update import has_own_output
from olu.torch import distributed
from olu.torch.engine.batch import Batch, Member
from olu.torch.engine.clipping import Clipping
from olu.torch.engine.matrices.batch import MatrixBatch
from olu.torch.engine.matrices.replicas import ReplicatedMatrices
from olu.torch.engine.matrices.shards import ShardedMatrices, adopt_on_owner
from olu.torch.engine.shared import Shared
from olu.torch.engine.tables.devices import CPU, Device
from olu.torch.engine.tables.guards import NONES, gradient_of, is_sparse
from olu.torch.engine.totals import Total
from olu.torch.groups import Group, labelled
from olu.torch.parameters import Allocator, LocalParameter, is_small
from olu.torch.state.adopt import adopt, step_of
from olu.torch.state.owners import is_owned, owners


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
        routes: Mapping[torch.Tensor, Any],
        everyone: bool,
    ) -> None:
        self.groups, self.clipping, self._shared = groups, clipping, Shared(groups, clipping)
        self._kernels = [group.kernels for group in groups]
        self._others = optimizer.defaults.get("process_group")
        self._is_captured = False
        self._schedules: dict[Task, list[tuple[list[Batch], list[Total]]]] = {}
        params = [param for group in optimizer.param_groups for param in group["params"]]
        state, allocator = optimizer.state, Allocator(len(params))
        if clips := any(group.clips for group in groups):
            distributed.refuse_clipping(distributed.partitioner(params))
        has_matrices = any(group.rule.is_matrix for group in groups)
        shared_out = owners(optimizer.param_groups, groups, routes) if has_matrices else {}

        members, self.idle = [], []
        for number, param, label in labelled(optimizer.param_groups, routes):
            if param.grad is not None or state.get(param) or (everyone and param.requires_grad):
                group = groups[number]
                matrices = None if is_owned(param, group) else group.matrices(param, label)
                local = LocalParameter(param, label, allocator, matrices)
                members.append(Member(local, group, number, *shared_out.get(param, ())))
            else:
                self.idle.append(param)
        entries: dict[torch.Tensor, dict[str, Any]] = {}
        self.batches = self._batches(members, state, entries, sparse_batch)
        if self._others is not None and not self.batches:  # this rank must join in all the same
            self._shared.inputs(Device(params[0].device if params else CPU), 0)
        self._shared.write_numbers(range(len(groups)))
        self._clips = clips and bool(self._shared.devices)

        # Only now, when nothing can be refused any more. Other threads may be reading the entries.
        for param, new in entries.items():
            entry = state.setdefault(param, {})
            entry.update(new)
            for name in entry.keys() - new.keys():
                del entry[name]

    def refresh(self, param_groups: list[dict]) -> bool:
        """Take up the groups' current values. False if they need another plan."""
        if any(flags := list(map(Group.refresh, self.groups, param_groups))) or self._is_captured:
            everyone = range(len(flags))  # a replay may have put its own values in the tables
            changed = everyone if self._is_captured else list(compress(everyone, flags))
            for number in changed:
                if self.groups[number].kernels != self._kernels[number]:
                    return False
            self._shared.write_numbers(changed)
        return not self.idle or all(map(operator.is_, map(gradient_of, self.idle), NONES))

    def prepare_for_capture(self) -> None:
        """From now on a step writes all its numbers, so that a graph has its own."""
        for batch in self.batches:
            if reason := _needs_the_host(batch):
                raise RuntimeError(
                    f"a CUDA graph cannot capture the step of {batch.locals[0].label}: {reason}. "
                    "Call step() outside the graph."
                )
        self._is_captured = self.clipping.is_captured = True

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
        if self._clips:
            self._reduce(NORM, self.batches)
        if measures not in self._schedules:
            self._compile(measures, self.batches)
        self.clipping.decide(self._clips, loss_scale, found_inf)
        if self._schedules[measures]:
            self._reduce(measures, self.batches)
        for batch in self.batches:
            batch.apply(measures)

    def put_output(self, only: Container[int] | None = None) -> None:
        """Replace the weights with those to evaluate. `only` has the ids of some parameters."""
        batches = [b for b in self.batches if has_own_output(b.step.options, b.step.rule)]
        others = [p for b in batches for p in b.params if only is not None and id(p) not in only]
        kept = [param.detach().clone() for param in others]
        self._reduce(OUTPUT, batches)
        for batch in batches:
            batch.apply(OUTPUT)
        for param, values in zip(others, kept, strict=True):
            param.detach().copy_(values)

    def _reduce(self, task: Task, batches: list[Batch]) -> None:
        """Run the sweeps that end in reductions over all tensors."""
        if task not in self._schedules:
            self._compile(task, batches)
        for level, (some, totals) in enumerate(self._schedules[task]):
            for batch in some:
                batch.run(task, level)
            for total in totals:
                total()

    def _compile(self, task: Task, batches: list[Batch]) -> None:
        """All of a task's kernels, so that a failure to compile comes before any change."""
        levels: list = [([], {SQUARES._replace(source="output"): []})] if task == NORM else []
        for batch in batches:
            sweeps = batch.step.sweeps(task)
            for level, sweep in enumerate(sweeps if task == NORM else sweeps[:-1]):
                levels += [([], {})] * (level == len(levels))
                levels[level][0].append(batch)
                batch.launches(task, level)
                for name in sweep.outputs:
                    levels[level][1].setdefault(name, []).append(batch)
            if task != NORM:
                batch.launches(task)
        self._schedules[task] = [
            (
                some,
                [
                    Total(name, own, task, level, self._shared, self._others)
                    for name, own in by_name.items()
                ],
            )
            for level, (some, by_name) in enumerate(levels)
        ]

    def _batches(
        self, members: Sequence[Member], state: Mapping, entries: dict, sparse_batch: Callable
    ) -> list[Batch]:
        """Also fills `entries` with each parameter's complete state."""
        devices = {where: Device(where) for where in {m.param.weight.device for m in members}}
        waves, alike = _waves([member.param for member in members]), defaultdict(list)
        numbers = _shared_numbers(members, state)
        for member in members:
            local, param, group = member.param, member.param.param, member.group
            device, stored, make = devices[local.weight.device], state.get(param, {}), Batch
            if is_owned(param, group):
                step, entries[param] = adopt_on_owner(member, stored, device.home)
            else:
                step = step_of(local, stored, group)
                entries[param] = adopt(local, stored, step, group, device.home)
            for name in () if "step" in stored else numbers.get(group.rule, ()):
                entries[param][name].copy_(numbers[group.rule][name].reshape(-1)[0])
            if group.rule.is_matrix:
                make = ShardedMatrices if is_owned(param, group) else MatrixBatch
                make = ReplicatedMatrices if member.ranks and make is MatrixBatch else make
            else:
                is_plain = local.weight is param and param.is_contiguous() and local.size > 0
                is_worth = hasattr(param, "lazy_history") or not is_small(param)
                local.rows = is_plain and is_worth and device.backend != "eager"
            alone = is_sparse(param.grad, local) or (local.rows and hasattr(param, "lazy_history"))
            cut = distributed.is_sharded(param), distributed.peers(param), member.ranks
            kind = waves[local], device, step, sparse_batch if alone else make, alone and local, cut
            alike[kind].append(member)
        return [
            make(device, step, some, [entries[member.param.param] for member in some], self._shared)
            for (_, device, step, make, *_), some in sorted(alike.items(), key=lambda kv: kv[0][0])
        ]


def _needs_the_host(batch: Batch) -> str | None:
    """Why a replay, which runs only the device's part of a step, would be wrong."""
    if batch.device.backend != "cuda":
        where = batch.locals[0].weight.device
        return "Triton is not available" if where.type == "cuda" else f"it is on {where}"
    if not batch.has_dense_gradients:
        return "its gradients are sparse"
    calls = (call for sweep in batch.step.sweeps(None) for s in sweep.stages for call in s.calls)
    if any(op in FACTORS for call in calls for op in call.op.split(" and ")):
        return f"{batch.step.rule.name} decomposes matrices, and the host must wait for that"
    return None


def _shared_numbers(members: Sequence[Member], state: Mapping) -> dict[Any, dict[str, Any]]:
    """By rule, the numbers that its tensors have alike. One that starts late gets them too."""
    return {
        member.group.rule: {key(field): stored[key(field)] for field in member.group.rule.shared}
        for member in members
        if member.group.rule.shared and "step" in (stored := state.get(member.param.param, {}))
        if all(
            torch.is_tensor(x := stored.get(key(f))) and x.numel() for f in member.group.rule.shared
        )
    }


def _waves(params: Sequence[LocalParameter]) -> dict[LocalParameter, int]:
    """Parameters that share memory go in different waves, so that no two threads write to it."""
    waves: dict[LocalParameter, int] = {}
    wave = reach = 0
    for param in sorted(params, key=operator.attrgetter("extent")):
        start, end = param.extent
        wave = waves[param] = wave + 1 if start < min(reach, end) else wave * (start < reach)
        reach = max(reach, end)
    return waves
