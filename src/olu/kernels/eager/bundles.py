"""Short jobs, laid end to end so that one torch call serves them all."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from olu.kernels.program import COUNT, END, PITCH, ROUND, START, STREAM, TENSOR, Array, Program
from olu.ops import BLOCK


def bundles(program: Program, jobs: np.ndarray, numbers: np.ndarray, most: int) -> list["Bundle"]:
    """The jobs with these numbers, in bundles of at most so many coordinates."""
    jobs = jobs.copy()
    jobs[:, END] = jobs[:, END] if program.lined else 1
    sizes = (jobs[:, END] * jobs[:, COUNT]).tolist()
    groups, room = list[list[int]](), 0
    for number in sorted(numbers.tolist(), key=sizes.__getitem__):
        size = sizes[number]
        is_long = size > most // 8  # copying it would cost more than its own calls
        if is_long or size > room or not groups:
            groups.append([])
            room = most
        groups[-1].append(number)
        is_last = is_long or (program.has_blocks and size % BLOCK)
        room = -1 if is_last else room - size
    return [Bundle(jobs[group], group) for group in groups]


class Bundle:
    """Its values are flat tensors, with the coordinates of one job after another."""

    def __init__(self, jobs: np.ndarray, numbers: list[int]) -> None:
        self.numbers, self.rounds = numbers, jobs[:, ROUND]
        self._table, self._jobs = jobs, jobs.tolist()
        self._sizes: list[int] = (jobs[:, END] * jobs[:, COUNT]).tolist()
        self.size, self._has_lines = sum(self._sizes), bool((jobs[:, END] > 1).any())
        self.is_one_run = len(jobs) == 1 and not self._has_lines
        self._runs = [(len(list(run)), size) for size, run in itertools.groupby(self._sizes)]
        self._placed: list[torch.Tensor] = []

    def views(self, array: Array, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each job's part of an array."""
        views = []
        for job in self._jobs:
            tensor, count = tensors[job[TENSOR]], -(-job[COUNT] // array.per)
            first = job[STREAM] if array.streamed else job[START] // array.per
            first += tensor.storage_offset()
            if job[END] == 1:
                views.append(tensor.as_strided((count,), (1,), first))
            else:
                pitch = count if array.streamed else job[PITCH]
                views.append(tensor.as_strided((job[END], count), (pitch, 1), first))
        return views

    def load(
        self, array: Array, views: list[torch.Tensor], out: torch.Tensor, must_copy: bool
    ) -> torch.Tensor:
        """The array's values: its own memory if that will do, or else `out`."""
        if array.per > 1:
            blocks = torch.cat(views).view(out.dtype)[:, None]
            return out.copy_(blocks.expand(-1, array.per).reshape(-1)[: self.size])
        if self.is_one_run and not must_copy:
            return views[0].view(out.dtype)
        flat = [view.reshape(-1) for view in views] if self._has_lines else views
        torch.cat(flat, out=out.view(views[0].dtype))
        return out

    def store(self, array: Array, views: list[torch.Tensor], values: torch.Tensor) -> None:
        if self.is_one_run and values.data_ptr() == views[0].data_ptr():
            return  # it was computed in place
        values = values.view(views[0].dtype).expand(self.size)[:: array.per]
        sizes = self._sizes if array.per == 1 else [view.numel() for view in views]
        if self._has_lines:
            for view, part in zip(views, values.split(sizes), strict=True):
                view.copy_(part.view(view.shape))
        else:
            torch.split_with_sizes_copy(values.contiguous(), sizes, out=views)

    def reduced(self, kind: str, values: torch.Tensor) -> Iterator[torch.Tensor]:
        """A number for each job. Jobs of one size lie together, and take one call."""
        reduce = torch.sum if kind == "sum" else torch.amax
        parts = values.expand(self.size).split([count * size for count, size in self._runs])
        return (reduce(part.view(run), 1) for part, run in zip(parts, self._runs, strict=True))

    def spread(self, numbers: np.ndarray, device: torch.device) -> torch.Tensor:
        """From a number for each job, to one for each coordinate."""
        each = torch.from_numpy(numbers).to(device)
        return each.repeat_interleave(self._on(device)[0], output_size=self.size)

    def positions(self, device: torch.device) -> torch.Tensor:
        """The low 32 bits of each coordinate's position in its tensor."""
        positions = torch.arange(self.size, dtype=torch.int32, device=device)
        if self.is_one_run:
            return positions.add_(int(self._table[:, START].astype(np.int32)[0]))
        _, counts, shifts = self._on(device)
        return positions.add_(shifts.repeat_interleave(counts, output_size=self.size))

    def _on(self, device: torch.device) -> list[torch.Tensor]:
        """Each job's size. Then each line's, and how far it lies from its place in the bundle."""
        if not self._placed:
            lines = [(j[COUNT], j[START] + j[PITCH] * n) for j in self._jobs for n in range(j[END])]
            counts, starts = np.array(lines).T
            shifts = (starts - (counts.cumsum() - counts)).astype(np.int32)
            self._placed = [torch.tensor(x, device=device) for x in (self._sizes, counts, shifts)]
        return self._placed
