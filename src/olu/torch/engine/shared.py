"""What all the batches of a plan share on each device: numbers, totals and scratch memory."""

from collections.abc import Sequence
from typing import Any

import torch

from olu.compile.names import LR, SQUARES, Name
from olu.torch.engine.clipping import Clipping
from olu.torch.engine.tables.devices import Device, Table
from olu.torch.groups import Group


class Shared:
    def __init__(self, groups: Sequence[Group], clipping: Clipping) -> None:
        self._groups, self._clipping = groups, clipping
        self._names = list({LR: None} | {name: None for group in groups for name in group.numbers})
        self.devices: dict[torch.device, Device] = {}  # by their homes
        self._numbers: dict[torch.device, Table] = {}
        self._overall: dict[tuple[Name, torch.device], Table] = {}
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._wanted: dict[torch.device, int] = {}

    def inputs(self, device: Device, count: int) -> dict[Name, Any]:
        """For `count` tensors: a row of each number by group, and the columns of `Clipping`."""
        if device.home not in self._numbers:
            self.devices[device.home] = device
            self._numbers[device.home] = device.floats(len(self._names), len(self._groups))
        rows = zip(self._names, self._numbers[device.home].data, strict=True)
        return dict(rows) | self._clipping.columns(device, count)

    def write_numbers(self, changed: Sequence[int]) -> None:
        """Of the groups at these positions."""
        for table in self._numbers.values():
            for number in changed:
                table.host[:, number] = list(map(self._groups[number].numbers.get, self._names))
            table.push()
            for number in changed:
                if (lr := self._groups[number].device_lr) is not None:
                    table.tensor[0, number].copy_(lr.detach().reshape(()))

    def overall(self, name: Name, device: Device) -> Table:
        """Its first cell has a reduction over all tensors."""
        if name == SQUARES:
            return self._clipping.tables[device.home]
        if (name, device.home) not in self._overall:
            self._overall[name, device.home] = device.floats(1)
        return self._overall[name, device.home]

    def reserve(self, device: torch.device, size: int) -> None:
        """Say beforehand what `scratch` will be asked for, so that it is allocated once."""
        self._wanted[device] = max(self._wanted.get(device, 0), size)

    def scratch(self, device: torch.device, size: int) -> torch.Tensor:
        """So many bytes, which stacks of matrices use in turn."""
        self.reserve(device, size)
        if device not in self._scratch or len(self._scratch[device]) < size:
            self._scratch[device] = torch.zeros(
                self._wanted[device], dtype=torch.uint8, device=device
            )
        return self._scratch[device][:size]
