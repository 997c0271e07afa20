"""The task of `olu compare` when it is given none. A task file defines the same names."""

import torch

import olu
from olu.experiments import language
from olu.experiments.optimizers import muon

_TASK = language.task(size=language.Size(width=48, layers=1, heads=2, context=16, batch=16))
make_model, training_loss = _TASK.make_model, _TASK.training_loss
validation_loss = _TASK.validation_loss
steps = 200
optimizers = {"AdamW": torch.optim.AdamW, "Muon": muon, "MatrixFTRL": olu.torch.MatrixFTRL}
