"""Every use of a private part of torch. `tests/torch/test_compat.py` fails if torch changes one."""

import contextlib
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.optim import optimizer as _optimizer
from torch.utils._pytree import tree_leaves as tree_leaves

# The step

uncompiled = torch._disable_dynamo  # the public `torch.compiler.disable` takes a second to import
plain_tensors = torch._C.DisableTorchFunctionSubclass
no_inference_mode = functools.partial(torch._C._InferenceMode, False)
no_autocast = torch._C._DisableAutocast
increment_version = torch._C._increment_version  # the public one only adds a Python call
version_of = operator.attrgetter("_version")
is_zero_tensor = torch.Tensor._is_zerotensor
sparse_parts = torch.Tensor._indices, torch.Tensor._values  # the public ones need it coalesced
assert_on_device = torch._assert_async  # it fails a later call, so the host need not wait
guard_holds = TensorGuards.check


def guard(*tensors: torch.Tensor) -> Any:
    """Its `check` tells whether tensors have the same types, dtypes, devices and layouts."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def hooks_if_any(step: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper for hooks and the profiler, skipped if there are none: it is slow."""
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        needed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _optimizer._global_optimizer_pre_hooks
            or _optimizer._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        # torch wraps a subclass's own `step`, and the hooks must not run twice.
        return (wrapped if needed and type(self).step is wrapper else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper


def callers(*modules: str) -> Iterator[Any]:
    """The frames of these modules' code among the callers. Wrappers give no other sign."""
    frame = sys._getframe(1) if any(map(sys.modules.__contains__, modules)) else None
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def tell_accelerate(was_skipped: Callable[[], bool]) -> None:
    """Its wrapper takes every call of `step` for a step, and its scheduler would move on."""
    for frame in callers("accelerate.optimizer"):
        if (wrapper := frame.f_locals.get("self")) is not None:
            wrapper._is_overflow = skipped = was_skipped()
            wrapper._accelerate_step_called = not skipped


def saved_buffers(module: torch.nn.Module) -> list[tuple[dict, str]]:
    """The table and the name of each of a module's own buffers that its `state_dict` has."""
    passing = module._non_persistent_buffers_set
    return [(module._buffers, name) for name in module._buffers if name not in passing]


# Distributed training

local_tensor = operator.attrgetter("_local_tensor")  # `to_local` costs more than a small step


def set_local_tensor(tensor: Any, part: torch.Tensor) -> None:
    tensor._local_tensor = part


def corner(param: Any) -> tuple[int, ...]:
    """The indices in a DTensor of this rank's first element."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as find

    return find(param.shape, param.device_mesh, param.placements)[1]


def is_flattened(param: torch.Tensor) -> bool:
    """Whether the first FSDP has made this parameter a plain tensor that holds only a part."""
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def fsdp_modules() -> list[Any]:
    """All that `fully_shard` was called on. A parameter does not know its module."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    return [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)]


def fsdp_progress(module: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """FSDP2's objects, each with the attributes that make it reduce a pass's gradients at once."""
    state = module._get_fsdp_state()
    yield state, {"_training_state": state._training_state}  # a pass that raises leaves it set
    yield state._comm_ctx, {"active_gradient_reduction": None}
    manual = {"manual_backward_finalization": False, "manual_backward_finalization_active": None}
    yield state._state_ctx, manual | {"gradient_reduction_pending": False}
    yield state._state_ctx, {"is_last_backward": True, "iter_forward_root": None}
    for group in state._fsdp_param_groups:
        flags = dict.fromkeys(["reduce_grads", "all_reduce_grads", "reshard_after_backward"], True)
        yield group, flags | {"_training_state": group._training_state}
        yield group, {"_partial_reduce_output": None, "_partial_reduce_output_layout": {}}
        yield group, {"_post_backward_pending": False}
        for param in group.fsdp_params:  # where gradients gather until they are reduced
            if hasattr(param, "_unsharded_param"):
                yield param._unsharded_param, {"grad": None}


def reset_fsdp(module: Any) -> None:
    """After a pass that raised."""
    if module._get_fsdp_state()._is_root:
        module.reset_iter_state()


class WithExtras(dict):
    """Part of a checkpoint, with keys that `torch.distributed.checkpoint` must pass over.

    It refuses to load a checkpoint that lacks any key of ours, as one of torch's does. It ignores
    empty dicts, so those are what it gets. For everyone else, and in a file, this is a plain dict.
    """

    extras: Collection[str] = ()

    def items(self) -> Any:
        readers = "_traverse_obj", "_flatten_optim_state_dict", "_flatten_state_nested_dict"
        if sys._getframe(1).f_code.co_name not in readers:
            return super().items()
        return [(key, {} if key in self.extras else value) for key, value in super().items()]

    def __reduce__(self) -> tuple:  # `weights_only=True` cannot make a `dict` this way
        return OrderedDict, (), None, None, iter(super().items())


# The monitor

buffers = operator.attrgetter("_buffers")
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

# Lazy tables. `__torch_function__` misses reads by `torch.tensor(x)`, `torch.func` and
# more. A dispatch key on the tensor does not, and costs other tensors nothing. `__torch_dispatch__`
# has such a key, but only a new tensor can get it, which DDP would not follow. So lazy tables
# borrow the key that torch reserves for torchdistx's deferred initialisation, and never uses.

_KEY = "DeferredInit"
_INTERCEPTED = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(_KEY))  # type: ignore[arg-type]
not_intercepted = functools.partial(torch._C._ExcludeDispatchKeyGuard, _INTERCEPTED)
BAG_BACKWARD = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


@functools.cache
def claim_dispatch_key(handler: Callable[..., Any]) -> list[torch.library.Library]:
    """Have `handler(operator, *args, **kwargs)` run in place of operators on marked tensors."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(handler, _KEY)

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        return handler(operator, *args, **kwargs)

    # Where an argument has `__torch_dispatch__`, as a nested tensor does, torch finds no fallback.
    for qualified in torch._C._dispatch_get_all_op_names():
        if (name := qualified.removeprefix("aten::")) != qualified:
            aten.impl(name, functools.partial(call, name), _KEY)
    return [others, aten]  # the cache keeps them, and so the registrations, alive


def intercept(tensor: torch.Tensor, on: bool) -> None:
    """Set or clear the key in place. Clear it before making a view, which would inherit it."""
    with unobserved():
        keys = _INTERCEPTED if on else None
        alias = torch.Tensor._make_wrapper_subclass(
            _Alias, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=keys
        )
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = alias  # takes its keys, but for the Python one


class _Alias(torch.Tensor):
    """Only a wrapper subclass can be made with an extra key."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide from whatever mode, transform or tracer the reader of a table runs under."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        not_intercepted(),
    ):
        yield


def is_observed() -> bool:
    """Whether a tracer or a transform would get in the way of reading a tensor's values."""
    modes = torch._C._len_torch_dispatch_stack()
    return bool(modes or torch._C._are_functorch_transforms_active())


def has_views(tensor: torch.Tensor) -> bool:
    """Whether another tensor, or a storage object, can read this one's memory."""
    return _users(tensor) != _ALONE


def _users(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_ALONE = _users(torch.empty(1, device="cpu"))
