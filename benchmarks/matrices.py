"""A step of each learner that sees a tensor or a matrix, on the hidden matrices of four models."""

import heavyball
import peers
import shapes
import torch
from harness import Row, interleave, main
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from step import Model, race

import olu
from olu.experiments.transformer import Size, Transformer


def transformer(width, layers):
    return [shape for shape in shapes.transformer_block(width) if len(shape) == 2] * layers


def resnet18():
    """Its convolutions, flattened, since torch's Muon takes no others."""
    widths = [64, 128, 256, 512]
    found = [(width, 9 * width) for width in widths for _ in range(3)] + [(64, 576)]
    return found + [(2 * width, size * width) for width in widths[:3] for size in (1, 9)]


def ours(params, learner):
    group = {"params": params, "matrix": isinstance(learner, olu.MatrixLearner)}
    return olu.torch.OLU([group], learner, 1e-4, weight_decay=0.01).step


def lamb(params):
    moments = [(torch.zeros_like(param), torch.zeros_like(param)) for param in params]

    @torch.no_grad()
    def step():
        for param, (m, v) in zip(params, moments, strict=True):
            m.lerp_(param.grad, 0.1), v.mul_(0.999).addcmul_(param.grad, param.grad, value=0.001)
            update = m.div(v.sqrt().add_(1e-6)).add_(param, alpha=0.01)
            param.sub_(update.mul_(param.norm() / update.norm()), alpha=1e-4)

    return step


def schedule_free(params):
    optimizer = AdamWScheduleFree(params, 1e-4, weight_decay=0.01)
    optimizer.train()
    return optimizer.step


def torch_muon(params):
    return peers.Muon(params, 1e-4).step


def heavyball_muon(params):
    """Its products are in bfloat16 too."""
    return heavyball.Muon(params, 1e-4).step


PEERS = {
    "Muon": {"torch": torch_muon} | ({"HeavyBall": heavyball_muon} if peers.HAS_BFLOAT16 else {}),
    "MatrixFTRL": {"torch Muon": torch_muon},
    "SOAP": {"HeavyBall": lambda p: heavyball.SOAP(p, 1e-4, precondition_frequency=10).step},
    "LAMB": {"eager torch": lamb},
    "Adafactor": {"torch": lambda p: torch.optim.Adafactor(p, 1e-4, weight_decay=0.01).step},
    "Prodigy": {"prodigyopt": lambda p: Prodigy(p, 1e-4, weight_decay=0.01).step},
    "ScheduleFree": {"schedulefree": schedule_free},
}


def cycle(step, params):
    """Ten steps, so that each turn has one of SOAP's decompositions."""

    def run():
        gradients = [param.grad for param in params]
        for _ in range(10):
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient.roll(1)  # HeavyBall takes them away
            step()

    return run


def share_of_an_iteration():
    model, windows = Transformer(100, Size(128, 2, 4, 64, 48)), torch.randint(100, (48, 65))
    runs = {"passes": lambda: model(windows).backward(), "step": olu.torch.MatrixFTRL(model).step}
    passes, step = interleave(runs).values()
    note = f"{step / (passes + step):.1%} of an iteration"
    return Row("MatrixFTRL, width 128, 3,072 tokens", step, {}, note)


def rows(scale):
    every = {
        "width 128": transformer(128, 4 * scale),
        "LoRA": shapes.lora(scale),
        "width 768": transformer(768, 2),
        "ResNet-18": resnet18(),
    }
    for label in list(every)[: 4 if scale == 1 else 2]:
        model = Model(every[label])
        for name in PEERS:
            if name == "SOAP" and label != "width 128":
                continue  # HeavyBall's takes minutes a turn
            steps = {peer: make(model.params) for peer, make in PEERS[name].items()}
            steps["olu"] = ours(model.params, getattr(olu, name)())
            if name == "SOAP":
                steps = {key: cycle(step, model.params) for key, step in steps.items()}
            if (name, label, scale, peers.HAS_BFLOAT16) == ("Muon", "width 128", 1, False):
                steps["torch in bfloat16"] = torch.optim.Muon(model.params, 1e-4).step
            yield race(f"{name}, {label}", model, steps.pop("olu"), steps, budget=0.5)
    if scale == 1:
        yield share_of_an_iteration()


if __name__ == "__main__":
    main(rows)
