"""Average a module's floating-point buffers, such as batch norm's statistics, with its weights."""

from typing import Any

import torch
from torch.optim import Optimizer

from olu.step.update import averaged
from olu.torch import _compat, distributed
from olu.torch.groups import plain

_AVERAGE, _MASS, _TRAINING = "buffer_average", "buffer_mass", "training_buffers"


class Buffers:
    """They are averaged as one flat tensor, in the state of the first averaged parameter.

    Checkpoints have no other place that `torch.distributed.checkpoint` keeps.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # By their tables and names, since `Module.to` replaces the tensors.
        self.places = [place for part in module.modules() for place in _compat.saved_buffers(part)]

    def average(self, optimizer: Optimizer, is_taken: Any) -> None:
        entry, decay = self._entry(optimizer)
        if decay is None or not (buffers := self._tensors()):
            entry.pop(_AVERAGE, None), entry.pop(_MASS, None)
            return
        values = _flat(buffers)
        if _AVERAGE not in entry or entry[_AVERAGE].shape != values.shape:
            entry[_AVERAGE], entry[_MASS] = torch.zeros_like(values), values.new_zeros(())
        old = {"average": entry[_AVERAGE].to(values), "average_mass": entry[_MASS].to(values)}
        new = averaged(decay, values.nan_to_num(0, 0, 0), old)
        is_taken = is_taken.to(values.device) if torch.is_tensor(is_taken) else is_taken
        for key, name in ((_AVERAGE, "average"), (_MASS, "average_mass")):
            result = new[name] if is_taken is True else new[name].where(is_taken, old[name])
            entry[key] = old[name].copy_(result)

    def to_eval(self, optimizer: Optimizer) -> None:
        entry, decay = self._entry(optimizer)
        if decay is not None and (buffers := self._tensors()):
            if _AVERAGE not in entry:  # as a template for a distributed checkpoint
                self.average(optimizer, torch.tensor(False))
            entry[_TRAINING] = _flat(buffers)
            for buffer, value in zip(buffers, _outputs(entry, buffers), strict=True):
                buffer.copy_(value)

    def to_train(self, optimizer: Optimizer, restart: bool) -> None:
        """Buffers that the user wrote meanwhile stay, and with `restart` all do."""
        entry, buffers = self._entry(optimizer)[0], self._tensors()
        if _TRAINING not in entry:
            return
        if restart or not all(map(torch.equal, buffers, _outputs(entry, buffers))):
            entry[_MASS].zero_(), entry[_AVERAGE].zero_()
        else:
            for buffer, value in zip(buffers, _parts(entry[_TRAINING], buffers), strict=True):
                buffer.copy_(value)
        del entry[_TRAINING]

    def _tensors(self) -> list[torch.Tensor]:
        found = {id(b): b for table, name in self.places if (b := table.get(name)) is not None}
        return [distributed.local(b) for b in found.values() if b.is_floating_point()]

    def _entry(self, optimizer: Optimizer) -> tuple[dict[str, Any], float | None]:
        """The state that has the average, or will, and its decay."""
        groups = sorted(optimizer.param_groups, key=lambda group: group["ema"] is None)
        params = [param for group in groups for param in group["params"]]
        holders = (param for param in params if _MASS in optimizer.state.get(param, ()))
        holder = next(holders, None)
        if holder is None and groups[0]["ema"] is not None and self._tensors():
            holder = next((param for param in params if param.requires_grad), None)
        if holder is None:
            return {}, None
        return optimizer.state[holder], plain("ema", groups[0]["ema"])


def _flat(buffers: list[torch.Tensor]) -> torch.Tensor:
    values = torch.cat([buffer.detach().reshape(-1).to(buffers[0].device) for buffer in buffers])
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _parts(values: torch.Tensor, buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = values.split([buffer.numel() for buffer in buffers])
    return [part.view(b.shape).to(b) for part, b in zip(parts, buffers, strict=True)]


def _outputs(entry: dict[str, Any], buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    """What is not finite, such as a mask, has no average."""
    usable = (entry[_MASS] > 0) & entry[_TRAINING].isfinite()
    return _parts(entry[_AVERAGE].where(usable, entry[_TRAINING]), buffers)
