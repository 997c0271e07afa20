"""Tables and launches on a device, the same for every back end."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from olu.kernels.program import Program

CPU = torch.device("cpu")

Launch = Callable[[Any, int], None]
"""Takes a table of jobs, and about how many coordinates they visit."""


def backend_for(device: torch.device) -> str:
    """The name of the module in `olu.kernels` that serves a device."""
    if device.type == "cuda":
        return "cuda" if _has_triton(device) else "eager"
    return "cpu" if device.type == "cpu" else "eager"


@functools.cache
def _has_triton(device: torch.device) -> bool:
    try:
        _module("cuda").check(device)
    except Exception as error:  # Triton, its C compiler and the assembler each have their own
        warnings.warn(
            f"Triton cannot build kernels for {device}, so olu steps it with plain torch calls, "
            f"which are slower. Install Triton and a C compiler. The cause: {error!r}",
            stacklevel=1,
        )
        return False
    return True


def is_capturing() -> bool:
    """Whether a CUDA graph is recording this thread's work, none of which runs meanwhile."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_new_in_capture() -> None:
    """Each replay would start it afresh, and until the first it would be uninitialised memory."""
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph cannot capture a step that must first make state or tables. Take an "
            "ordinary step before, with the same parameters, gradients, options and monitor."
        )


class Table:
    """Numbers that kernels read or write: `host` is for filling in, and `data` is what they see."""

    def __init__(self, values: Any, device: "Device", dtype: type = int) -> None:
        self.host: np.ndarray = np.array(values, dtype)
        self.device = device
        self._mirror = torch.from_numpy(self.host)
        self._remote = device.home.type != "cpu"
        self.tensor = self._mirror
        if self._remote:
            refuse_new_in_capture()
            self.tensor = torch.empty_like(self._mirror, device=device.home)
        self.data: Any = self.tensor if device.backend == "cuda" else self.host
        self._pushed, self._pulls = b"", 0
        self._pulled: torch.Tensor | None = None
        self._captured: list[torch.Tensor] = []
        self.push()

    def push(self) -> None:
        """Make `data` follow `host`, without waiting for the device."""
        if not self._remote:
            return
        capturing = is_capturing()
        if not (capturing or self._captured) and self._pushed == self.host.tobytes():
            return
        # A fresh pinned copy each time, as the device may not have read the last one yet.
        self._pushed, pinned = self.host.tobytes(), self._mirror.pin_memory()
        self.tensor.copy_(pinned, non_blocking=True)
        if capturing:  # each replay of the graph copies from it again
            self._captured.append(pinned)

    def recent(self) -> np.ndarray:
        """What `data` held some calls ago, without waiting for the device."""
        if not self._remote:
            return self.host
        if self._pulled is None:
            self._pulled = torch.zeros_like(self._mirror).pin_memory()
        self._pulls += 1
        if self._pulls % 16 == 0 and not is_capturing():
            self._pulled.copy_(self.tensor, non_blocking=True)
        return self._pulled.numpy()

    def row(self, at: int, dtype: str) -> Any:
        """The memory of one row of `data`, read as another dtype."""
        row = self.data[at]
        return row.view(getattr(torch, dtype) if isinstance(row, torch.Tensor) else dtype)

    def column(self, positions: Any) -> "Column":
        """The given elements of `data`, as an array of each tensor."""
        addresses = self.tensor.data_ptr() + np.asarray(positions, np.int64) * self.host.itemsize
        return Column(addresses, self.device, owner=self)


class Column:
    """One array across the tensors of a batch, as the table of its addresses."""

    def __init__(self, addresses: Any, device: "Device", owner: Table | None = None) -> None:
        self.table, self.owner = Table(addresses, device), owner
        self.tensors: Any = ()  # during a launch, for the eager back end

    @classmethod
    def of(cls, tensor: torch.Tensor, count: int, device: "Device") -> "Column":
        """One tensor, as the array of each of so many."""
        column = cls(np.full(count, tensor.data_ptr()), device)
        column.tensors = [tensor] * count
        return column

    def picked(self, places: Any, offsets: Any = 0, itemsize: int = 0) -> "Column":
        """The arrays at these places, each from an offset on."""
        addresses = self.table.host[places] + np.multiply(offsets, itemsize)
        column = Column(addresses, self.table.device, self.owner)
        column.tensors = _Picked(self, places, np.broadcast_to(offsets, len(places)))
        return column


class _Picked:
    def __init__(self, column: Column, places: Any, offsets: Any) -> None:
        self._column, self._places, self._offsets = column, places, offsets

    def __getitem__(self, at: int) -> torch.Tensor:
        return self._column.tensors[self._places[at]].view(-1)[self._offsets[at] :]


class Device:
    """A torch device and its back end. Tables and per-tensor state live at its `home`."""

    def __init__(self, device: torch.device) -> None:
        self.backend = backend_for(device)
        self.home = CPU if self.backend == "eager" else device
        self.job_size: int = _module(self.backend).JOB_SIZE

    def floats(self, *shape: int) -> Table:
        return Table(np.zeros(shape), self, np.float64)

    def place(self, jobs: np.ndarray) -> Any:
        """A table of jobs as the back end takes it."""
        return Table(jobs, self).data if self.backend == "cuda" else jobs

    def bind(self, program: Program, inputs: Mapping[Any, Any], **options: int) -> Launch:
        """`inputs` has a `Column` for each array, and the `data` for each scalar or reduction."""
        inputs = {name: inputs[name] for name in program.tables}
        # Heads and folds work on tables, which the eager back end has on the host.
        on_tables = program.narrow or all(inputs[a.name].owner for a in program.arrays)
        if self.backend == "eager" and not on_tables:
            return _module("eager").Launch(program, inputs)
        tables = {k: v.table.data if isinstance(v, Column) else v for k, v in inputs.items()}
        if self.backend == "cuda":
            return _module("cuda").Launch(program, tables, keep=inputs, **options)
        return _module("cpu").Launch(program, tables, keep=inputs)


@functools.cache
def _module(backend: str) -> Any:
    """Imported late: Numba takes a while, and Triton comes only with CUDA builds of torch."""
    return importlib.import_module(f"olu.kernels.{backend}.launch")
