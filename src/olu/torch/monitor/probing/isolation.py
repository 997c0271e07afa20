"""Put back everything but the weights that a forward and a backward pass can change.

Each function registers its undoing on an `ExitStack`.
"""

import random
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from olu.torch import _compat, distributed


def hold(stack: ExitStack, owner: Any, **values: Any) -> None:
    """Give attributes these values until the stack unwinds."""
    for name, value in values.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def set_gradients_aside(stack: ExitStack, leaves: Iterable[torch.Tensor]) -> None:
    """Also silence the user's gradient hooks, which may alter gradients or step an optimizer."""
    for leaf in leaves:
        hold(stack, leaf, grad=None)
        for hooks in _compat.gradient_hooks(leaf):
            if hooks:  # autograd holds this very dictionary
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()


def keep_rows_behind(stack: ExitStack, params: Iterable[torch.Tensor]) -> None:
    """Reading a lazy table catches its rows up early, which would change how they are rounded."""
    for param in params:
        if history := getattr(param, "lazy_history", None):
            stack.callback(history.snapshot())


def leaves_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass would write to."""
    seen, waiting = {loss.grad_fn, None}, [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node not in seen:
                seen.add(node)
                waiting.append(node)  # type: ignore[arg-type]
    return [node.variable for node in seen if hasattr(node, "variable")]  # type: ignore[union-attr]


def remember(modules: Sequence[torch.nn.Module], devices: set[torch.device]) -> Callable[[], None]:
    """A call that restores the buffers, the training flags and the random streams as they are."""
    flags = [(module, module.training) for module in modules]
    tables = [(table, dict(table)) for table in map(_compat.buffers, modules) if table]
    buffers = {b: None for _, table in tables for b in table.values() if b is not None}
    copies = [(b, b.data, b.detach().clone()) for b in buffers if b.layout is torch.strided]
    streams: list[tuple[Callable[..., Any], tuple]] = [
        (torch.set_rng_state, (torch.get_rng_state(),)),
        (random.setstate, (random.getstate(),)),
        (np.random.set_state, (np.random.get_state(legacy=False),)),  # noqa: NPY002
    ]
    for device in devices - {torch.device("cpu")}:
        library = torch.get_device_module(device)
        streams.append((library.set_rng_state, (library.get_rng_state(device), device)))

    def restore() -> None:
        for module, training in flags:
            if module.training != training:
                module.training = training
        for table, saved in tables:
            table.update(saved)
        for buffer, data, values in copies:
            if not torch.equal(buffer, values):
                buffer.data = data
                data.copy_(values)
        for put, arguments in streams:
            put(*arguments)

    return restore


def unhook_replicas(stack: ExitStack, modules: Sequence[torch.nn.Module]) -> list[Any]:
    """Keep DDP from reducing gradients and broadcasting buffers.

    The list that is returned gains the process group of each wrapper that then runs.
    """
    groups: list[Any] = []

    def quieten(module: torch.nn.Module, _: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            hold(stack, module, require_backward_grad_sync=False, require_forward_param_sync=False)
            group = module.process_group, module.device
            groups.extend([group] * (group not in groups))

    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    for wrapper in wrappers:
        stack.enter_context(wrapper.register_forward_pre_hook(quieten))
    if not wrappers and distributed.is_running():
        # The closure may call a wrapper that the monitor was not given.
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(quieten))
    return groups


def settle_shards(stack: ExitStack, modules: Sequence[torch.nn.Module]) -> None:
    """Make FSDP2 gather the weights afresh for each pass, and reduce its gradients at once."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]
    for module in sharded:
        module.reshard()
        stack.callback(module.reshard)
        for owner, values in _compat.fsdp_progress(module):
            hold(stack, owner, **values)

    def recover(failure: Any, *_: Any) -> None:
        for module in sharded if failure else ():
            _compat.reset_fsdp(module)

    stack.push(recover)
