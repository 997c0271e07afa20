"""Load an optimizer from a `torch.distributed.checkpoint` folder, by the keys that it has."""

import functools
import os
from collections import defaultdict
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from olu.torch import distributed


def load_distributed(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    folder: str | os.PathLike,
    key: str = "optimizer",
) -> None:
    """Load what `get_state_dict` gave and `dcp.save` wrote under `key`. Call it on every rank.

    `dcp.load` reads only the keys that the new optimizer has. This reads those of the checkpoint,
    so it also takes another `state`, `ema` or mode, and format 1. Like `dcp.load`, it trusts the
    folder: torch unpickles its metadata.

    >>> import olu, tempfile, torch
    >>> model = torch.nn.Linear(2, 1)
    >>> saved = get_optimizer_state_dict(model, olu.torch.AdamW(model.parameters(), lr=0.5))
    >>> optimizer = olu.torch.AdamW(model.parameters(), state="compact")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = dcp.save({"optimizer": saved}, checkpoint_id=folder, no_dist=True)
    ...     olu.torch.load_distributed(model, optimizer, folder)
    >>> optimizer.param_groups[0]["lr"]
    0.5
    """
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    if not any(name.startswith(f"{key}.param_groups.") for name in stored):
        tops = sorted({name.partition(".")[0] for name in stored})
        raise ValueError(f"{folder} has no optimizer under the key {key!r}. It has {tops}.")
    template: Any = get_optimizer_state_dict(model, optimizer)
    names = [group["params"] for group in template["param_groups"]]
    params = {
        f"{key}.state.{name}": param
        for some, group in zip(names, optimizer.param_groups, strict=True)
        for name, param in zip(some, group["params"], strict=True)
    }
    values = {
        name: _room(about, params.get(name.rpartition(".")[0]))
        for name, about in stored.items()
        if name.startswith(f"{key}.")
    }
    dcp.load(values, checkpoint_id=folder, no_dist=not distributed.is_running())

    state: dict[str, dict] = defaultdict(dict)
    for name, value in values.items():
        if name.startswith(f"{key}.state."):
            owner, _, word = name.removeprefix(f"{key}.state.").rpartition(".")
            state[owner][word] = value
    if strangers := state.keys() - {name for some in names for name in some}:
        raise ValueError(f"{folder} has the state of {min(strangers)!r}, which the optimizer lacks")
    groups = [
        # A flattened checkpoint has a group's values under each of its parameters.
        _nested(values, [f"{key}.param_groups.{label}." for label in (*some[:1], number)])
        | {"params": some}
        for number, some in enumerate(names)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _room(about: Any, param: Any) -> Any:
    """For a stored value. Each rank reads only its own rows."""
    if not isinstance(about, dcp.TensorStorageMetadata):
        return None
    room = torch.empty(about.size, dtype=about.properties.dtype)
    if not distributed.is_sharded(param) or room.shape[:1] != param.shape[:1]:
        return room
    return distributed.wrap_like(distributed.local_like(room, param), param, room.shape)


def _nested(values: dict[str, Any], prefixes: list[str]) -> dict[str, Any]:
    """The values under the first prefix that has any, as dicts within dicts."""
    tree: dict[str, Any] = {}
    for prefix in prefixes:
        for name in () if tree else [name for name in values if name.startswith(prefix)]:
            *path, last = name.removeprefix(prefix).split(".")
            functools.reduce(lambda at, key: at.setdefault(key, {}), path, tree)[last] = values[
                name
            ]
    return tree
