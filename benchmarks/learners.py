"""A step of every learner on a large model, beside its peer or the same rule in eager torch."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import shapes
import torch
from harness import main
from lion_pytorch import Lion
from step import Model, fused, race

import olu
from olu import ops
from olu.compile.rules.tracing import trace


@dataclass(frozen=True)
class AdaBelief(olu.Learner):
    """A user's learner of Adam's size."""

    beta1: float = 0.9
    beta2: float = 0.999

    class State(NamedTuple):
        mean: float = 0.0
        spread: float = 0.0

    def observe(self, state, loss):
        mean = self.beta1 * state.mean + (1 - self.beta1) * loss
        return self.State(mean, self.beta2 * state.spread + (1 - self.beta2) * (loss - mean) ** 2)

    def play(self, state):
        return -state.mean / (ops.sqrt(state.spread) + 1e-8)


PEERS = {
    "SGD": {"torch fused": functools.partial(torch.optim.SGD, fused=True)},
    "OGD": {"torch fused": functools.partial(torch.optim.SGD, momentum=0.9, fused=True)},
    "AdaGrad": {"torch fused": functools.partial(torch.optim.Adagrad, fused=True)},
    "RMSProp": {"torch default": torch.optim.RMSprop},
    "AdaDelta": {"torch default": torch.optim.Adadelta},
    "Lion": {"lion-pytorch": Lion},
}


def eager(learner, params):
    states = [learner.initial() for _ in params]

    @torch.no_grad()
    def step():
        for at, param in enumerate(params):
            states[at] = learner.observe(states[at], param.grad)
            param.add_(learner.play(states[at]), alpha=1e-4)

    return step


def rows(scale):
    builtin = [getattr(olu, name)() for name in olu.learners.__all__ if "Learner" not in name]
    builtin = [learner for learner in builtin if trace(learner).needs_only_losses]
    for learner in [AdaBelief(), *builtin]:
        name, arrays = type(learner).__name__, len(trace(learner).per_coordinate)
        # A bank of experts has many times Adam's state, and would not fit ten times over.
        model = Model(shapes.t5_small(min(scale, 4)) if arrays < 4 else shapes.vit_small())
        peers = {label: make(model.params).step for label, make in PEERS.get(name, {}).items()}
        if name in ("AdaBelief", "Signum"):
            peers["eager torch"] = eager(learner, model.params)
        step = olu.torch.OLU(model.params, learner, 1e-4).step
        peers = peers or {"torch fused AdamW": fused(model)}
        yield race(f"{name}, {model.size / 1e6:.0f}M", model, step, peers, 12 + 8 * arrays, 0.5)


if __name__ == "__main__":
    main(rows)
