"""The task of `olu compare` when it is given none. A task file defines the same names."""

import torch
from torch import nn

import olu
from olu.experiments import language

_TASK = language.task(size=language.Size(width=48, layers=1, heads=2, context=16, batch=16))
make_model, training_loss = _TASK.make_model, _TASK.training_loss
validation_loss = _TASK.validation_loss
steps = 200


def muon(
    model: nn.Module, lr: float = 1e-3, momentum: float = 0.95, weight_decay: float = 0.1
) -> list[torch.optim.Optimizer]:
    """Muon on the hidden matrices and AdamW on the rest, scaled so that one rate suits both."""
    hidden = {p: None for p in model.get_submodule("blocks").parameters() if p.ndim == 2}
    rest = [p for p in model.parameters() if p not in hidden]
    return [
        torch.optim.Muon(list(hidden), lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr, (momentum, 0.99), weight_decay=weight_decay),
    ]


optimizers = {"AdamW": torch.optim.AdamW, "Muon": muon, "Stride": olu.Stride()}
