"""A device that is not there. Its tensors lie in host memory of their own, and say "cuda" or "mps".

olu takes the same branches as on the real one, except that Numba runs the kernels. It fails where
tensors of two devices meet, where a kernel gets an address that is not of live device memory, where
a CUDA step makes the host wait, and on what MPS lacks. It shows nothing of streams or of speed.
"""

import contextlib
import ctypes
import functools
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from olu.kernels.cpu import launch as cpu
from olu.kernels.program import TENSOR
from olu.torch import _compat
from olu.torch.engine.engine import Engine
from olu.torch.engine.matrices import stack
from olu.torch.engine.tables import devices
from olu.torch.sparse.history import History

HOST = torch.device("cpu")
unseen = torch._C.DisableTorchFunction
# These need a value on the host, if only for the size of their result.
WAITING = {
    "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero", "unique",
    "coalesce", "masked_select", "bincount", "linalg_eigh",
}  # fmt: skip
NOT_ON_MPS = {"take", "linalg_eigh"}  # as in torch's native_functions.yaml
UNTOUCHED = {
    "data_ptr", "untyped_storage", "storage_offset", "numel", "shape", "dtype", "stride", "data",
    "__len__", "_parse_to", "_has_compatible_shallow_copy_type", "is_complex", "layout", "ndim",
}  # fmt: skip
IN_PLACE = {"__setitem__", "__iadd__", "__imul__", "__isub__"}


def name_of(function):
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def storages_of(tensor):
    with unseen():
        parts = (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)
        return [part.untyped_storage() for part in parts if part.layout is torch.strided]


def _unseen(function, *args):
    with unseen():
        return function(*args)


class StandIn(TorchFunctionMode):
    def __init__(self, kind, patch):
        """`patch` is pytest's `monkeypatch`."""
        super().__init__()
        self.device, self.calls = torch.device(kind, 0), []
        self.waits = []  # where the host waited, since the last step began
        self.may_wait = False  # a decomposition sets it
        self._memory, self._pinned = weakref.WeakSet(), weakref.WeakSet()
        self._graph, self._is_first = None, False
        self._patch_steps(patch)
        if kind == "cuda":
            self._patch_cuda(patch)

    def _patch_steps(self, patch):
        step, new_plan = Engine._step, Engine._new_plan

        def checked_step(engine, *args):
            self.waits, self.calls, self._is_first = [], [], False
            step(engine, *args)
            is_fused = devices.backend_for(self.device) == "cuda"
            if is_fused and not (self._is_first or self.may_wait):
                assert not self.waits, f"the step waited for the device at {self.waits}"

        def first_step(*args, **kwargs):
            self._is_first = True
            return new_plan(*args, **kwargs)

        patch.setattr(Engine, "_step", checked_step)
        patch.setattr(Engine, "_new_plan", first_step)
        patch.setattr(stack, "_identity", stack._identity.__wrapped__)  # none of another stand-in's

    def _patch_cuda(self, patch):
        module = devices._module
        self.triton = SimpleNamespace(JOB_SIZE=8192, Launch=self._bind, check=lambda device: None)
        patch.setattr(
            devices, "_module", lambda name: self.triton if name == "cuda" else module(name)
        )
        patch.setattr(devices, "_has_triton", functools.cache(devices._has_triton.__wrapped__))
        for name, value in {
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: self._graph is not None,
            "get_device_capability": lambda device: (7, 0),
            "CUDAGraph": Graph,
            "graph": self._capture,
        }.items():
            patch.setattr(torch.cuda, name, value)
        # Lazy tables hide from modes, and a real device is none.
        for name in ("look_up", "catch_up_all"):
            patch.setattr(History, name, self._seeing(getattr(History, name)))
        patch.setattr(_compat, "intercept", functools.partial(_unseen, _compat.intercept))
        patch.setattr(torch._C, "DisableTorchFunction", torch._C.DisableTorchFunctionSubclass)

    def _seeing(self, function):
        """torch turns a mode off inside the calls that it handles."""

        def seen(*args):
            with contextlib.nullcontext() if torch._C._len_torch_function_stack() else self:
                return function(*args)

        return seen

    def holds(self, tensor):
        return any(storage in self._memory for storage in storages_of(tensor))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = name_of(function), dict(kwargs or {})
        if name in UNTOUCHED or function is torch.device:
            return function(*args, **kwargs)
        if name == "pin_memory":
            self._pinned.update(storages_of(pinned := args[0].clone()))
            return pinned
        if name in ("to", "cpu"):
            return self._moved(function, args, kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        here = list(map(self.holds, tensors))
        asked = kwargs.get("device")
        if not (any(here) if asked is None else self._is_own(asked)):
            if any(here) and name in ("tensor", "as_tensor"):
                return self._moved(torch.Tensor.to, (args[0], HOST), {})
            return function(*args, **kwargs)
        if name in ("device", "is_cpu", "is_cuda", "is_mps"):
            return self.device if name == "device" else name == f"is_{self.device.type}"
        if asked is not None:
            kwargs["device"] = HOST
        if name in ("tensor", "as_tensor") and not any(here):
            return self._moved(torch.Tensor.to, (function(*args, **kwargs), self.device), {})
        if name == "numpy":
            assert kwargs.get("force"), "NumPy cannot read a device's memory"
            self._wait()
            return function(*args, **kwargs).copy()
        self._check(
            name, args, kwargs, [x for x, own in zip(tensors, here, strict=True) if not own]
        )
        return self._run(name, function, args, kwargs)

    def _check(self, name, args, kwargs, on_host):
        self.may_wait |= name.startswith("linalg_")
        if self.device.type == "mps" and name in NOT_ON_MPS:
            raise NotImplementedError(f"the operator {name} is not implemented for MPS")
        if name == "copy_" and on_host:
            self._require_dtype(on_host[0])
            self._cross(on_host[0], kwargs.get("non_blocking"))
        elif name in ("__getitem__", "__setitem__", "index_put_"):
            indices = [x for x in tree_leaves(args[1]) if isinstance(x, torch.Tensor)]
            assert self.holds(args[0]) or not any(map(self.holds, indices)), "indices on the device"
            is_number = name == "__setitem__" and not isinstance(args[2], torch.Tensor)
            if on_host or is_number or any(x.dtype == torch.bool or not x.ndim for x in indices):
                self._wait()
        elif name in WAITING or (
            name == "repeat_interleave" and torch.is_tensor(args[-1]) and not kwargs
        ):
            self._wait()
        elif not name.endswith("_like"):
            assert not any(x.ndim for x in on_host), f"{name} got tensors of two devices"

    def _run(self, name, function, args, kwargs):
        target = kwargs.get("out")
        if name in IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            target = args[0]
        if self._graph is not None and target is not None:
            self._graph.work.append(lambda: function(*args, **kwargs))
            return target
        result = function(*args, **kwargs)
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not self.holds(x)]
        self.calls += [name] * (target is not None or bool(made))
        for tensor in made if target is None else ():
            self._require_dtype(tensor)
            self._memory.update(storages_of(tensor))
            if self._graph is not None:
                self._graph.work.append(lambda: result.copy_(function(*args, **kwargs)))
        return result

    def _moved(self, function, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *((HOST,) if name_of(function) == "cpu" else args[1:]), **kwargs
        )
        is_from = self.holds(tensor)
        is_to = is_from if device is None else self._is_own(device)
        if len(args) > 1 and isinstance(args[1], torch.Tensor):
            is_to = self.holds(args[1])
        if not (is_from or is_to):
            return function(*args, **kwargs, **{"copy": True} if copy else {})
        options = {"copy": copy or is_from != is_to, "memory_format": kwargs.get("memory_format")}
        if is_from != is_to:
            self._cross(tensor, non_blocking)
        if is_to:
            return self._run("to", torch.Tensor.to, (tensor, HOST, dtype), options)
        return tensor.to(HOST, dtype, **options)

    def _is_own(self, device):
        return torch.device(device).type == self.device.type

    def _require_dtype(self, tensor):
        if tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("MPS has no float64")

    def _cross(self, on_host, non_blocking):
        if not (non_blocking and storages_of(on_host)[0] in self._pinned):
            self._wait()

    def _wait(self):
        assert self._graph is None, "the host waited for the device during a capture"
        frames = [f for f in traceback.extract_stack(limit=12) if f.filename != __file__]
        self.waits.append(f"{frames[-1].filename}:{frames[-1].lineno}")

    @contextlib.contextmanager
    def _capture(self, graph):
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None

    def _bind(self, program, tables, stride=0, lanes=0, keep=None):
        """As a CUDA launch does, a graph's keeps no memory alive."""
        assert all(map(self.holds, tables.values())), "a kernel got a table on the host"
        raw = {name: Raw(table) for name, table in tables.items()}
        kernel = cpu.Launch(program, {name: table.array for name, table in raw.items()}, stride)

        def run(jobs):
            assert all(table.storage() is not None for table in (jobs, *raw.values())), (
                "a table was freed"
            )
            live = [(0, 1), *((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in self._memory)]
            starts, ends = np.array(sorted(live)).T
            for array in program.arrays:
                addresses = raw[array.name].array[jobs.array[:, TENSOR]]
                is_inside = addresses <= ends[starts.searchsorted(addresses, "right") - 1]
                assert is_inside.all(), f"{array.name} is not in the device's live memory"
            kernel(jobs.array, 0)

        def launch(jobs, work, alive=(tables, keep)):
            assert self.holds(jobs), "a kernel got jobs on the host"
            self.calls.append("kernel")
            call = functools.partial(run, Raw(jobs))
            call() if self._graph is None else self._graph.work.append(call)

        return launch


class Raw:
    """A tensor's memory by its address, which does not keep it alive."""

    def __init__(self, tensor):
        with unseen():
            assert tensor.is_contiguous()
            memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            self.array = np.frombuffer(memory, str(tensor.dtype)[6:]).reshape(tensor.shape)
        self.storage = weakref.ref(storages_of(tensor)[0])


class Graph:
    """What was queued during a capture. None of it ran then."""

    def __init__(self):
        self.work = []

    def replay(self):
        with unseen():
            for work in self.work:
                work()
