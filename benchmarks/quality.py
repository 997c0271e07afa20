"""How soon does each optimizer reach tuned AdamW's loss? `olu.compare` on seven tasks.

    python benchmarks/quality.py [TASK ...] [--out out/quality]

It runs on one thread. Run it again to resume, or in a second shell to share the work.
"""

import argparse
from pathlib import Path

import heavyball
import peers
import torch
from quality_tasks import CASES
from schedulefree import AdamWScheduleFree

import olu
from olu.tuning import Contender, Range

LONGEST = 1.3


def muon(model, lr=0.004, momentum=0.95, weight_decay=0.1, rest=1.0):
    """Muon on the hidden matrices, and AdamW at `rest` times the rate on all else."""
    hidden = [p for p in model.blocks.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if all(p is not q for q in hidden)]
    flat = [p.detach().flatten(1) for p in hidden]  # torch's Muon takes no convolution
    matrices = peers.Muon(flat, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")

    def take_gradients(*_):
        for view, param in zip(flat, hidden, strict=True):
            view.grad, param.grad = param.grad.flatten(1), None

    matrices.register_step_pre_hook(take_gradients)
    options = {"betas": (momentum, 0.98), "weight_decay": weight_decay, "fused": True}
    return [matrices, torch.optim.AdamW(others, rest * lr, **options)]


def soap(model, lr=0.003, betas=(0.9, 0.95), weight_decay=0.01):
    """With new bases every ten steps, as in SOAP's paper, and none for a side above 1,024."""
    options = {"weight_decay": weight_decay, "precondition_frequency": 10, "max_precond_dim": 1024}
    return heavyball.SOAP(model.parameters(), lr, betas, **options)


OPTIMIZERS = {
    "AdamW": Contender(torch.optim.AdamW, fused=True),
    "Muon": Contender(muon, rest=Range(0.1, 4.0)),
    "SOAP": soap,
    "Schedule-Free": AdamWScheduleFree,
    "MatrixFTRL": olu.torch.MatrixFTRL,
    "untuned": Contender(olu.torch.MatrixFTRL, tune=False),
}


def compared(name, out, optimizers=OPTIMIZERS):
    make, steps, trials = CASES[name]
    task, options = make(), {"steps": steps, "trials": trials, "longest": LONGEST}
    functions = task.make_model, task.training_loss, task.validation_loss
    return olu.compare(*functions, optimizers, folder=out / name, **options)


def table(results):
    """A cell is the loss, and then AdamW's steps and seconds over this optimizer's."""

    def cell(result, name):
        row, ratios = (
            result.rows[name],
            [result.speedup(name, unit=u) for u in ("steps", "seconds")],
        )
        speed = ", ".join(f"{ratio:.2f}x" for ratio in ratios if ratio) or "not reached"
        return f"{row.loss:.3f} ± {row.spread:.3f}" + f"; {speed}" * (name != result.yardstick)

    lines = [["Task", *OPTIMIZERS], ["---"] * (len(OPTIMIZERS) + 1)]
    lines += [[task, *(cell(result, n) for n in OPTIMIZERS)] for task, result in results.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--out", type=Path, default=Path("out/quality"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(table({name: compared(name, arguments.out) for name in arguments.tasks or CASES}))
