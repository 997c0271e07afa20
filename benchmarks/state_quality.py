"""What the compact storage formats cost in accuracy: `error`, `gpt2` or `loss`.

The error is the norm of an update's difference from the float32 update, over that update's norm.
Every format sees the same gradients: those of a model that float32 Adam trains.
"""

import argparse
import statistics
from collections import defaultdict

import torch

import olu
from olu.experiments import optimizers
from olu.experiments.findings.training import SIZE
from olu.experiments.language import Corpus, train

FORMATS = ("full", "compact", "8bit")
LEARNERS = {
    "Adam()": olu.Adam(),
    "Adam((0.9, 0.95))": olu.Adam((0.9, 0.95)),
    "Adam(amsgrad=True)": olu.Adam(amsgrad=True),
    "BetaFTRL(0.9, eps=1e-8)": olu.BetaFTRL(0.9, eps=1e-8),
    "BetaFTRL(0.99, eps=1e-8)": olu.BetaFTRL(0.99, eps=1e-8),
    "ScaleFreeFTRL()": olu.ScaleFreeFTRL(),
}


class Errors:
    """Feeds a sample of a model's gradient to each learner in each format."""

    def __init__(self, learners, every):
        self.learners, self.every = learners, every
        self.shadows, self.errors = {}, defaultdict(list)

    def record(self, model):
        blocks = [p.grad.view(-1, 32) for p in model.parameters() if p.numel() % 32 == 0]
        gradient = torch.cat([b[self.every // 2 :: self.every] for b in blocks]).flatten()
        for name, learner in self.learners.items():
            exact = self.update(name, learner, "full", gradient)
            for state in FORMATS[1:]:
                difference = self.update(name, learner, state, gradient) - exact
                self.errors[name, state].append((difference.norm() / exact.norm()).item())

    def update(self, name, learner, state, gradient):
        if (name, state) not in self.shadows:
            weight = torch.zeros_like(gradient)
            self.shadows[name, state] = weight, olu.torch.OLU([weight], learner, 1.0, state=state)
        weight, optimizer = self.shadows[name, state]
        weight.zero_().grad = gradient
        optimizer.step()
        return weight

    def show(self):
        print("| Learner | Format | First tenth | Fifth tenth | Last tenth | Worst step |")
        print("|---|---|---|---|---|---|")
        for (name, state), errors in self.errors.items():
            tenths = torch.tensor(errors).tensor_split(10)
            cells = [*(tenths[i].mean() for i in (0, 4, 9)), max(errors)]
            print(f"| `{name}` | {state} | {' | '.join(f'{cell:.4f}' for cell in cells)} |")


def error(steps=10_000):
    """A small character transformer, at a constant learning rate."""
    errors = Errors(LEARNERS, every=3)
    train(
        optimizers.factory("adamw", 0.002),
        steps=steps,
        size=SIZE,
        schedule=lambda done, _: min(1, (done + 1) / 100),
        hook=lambda step: errors.record(step.model),
    )
    errors.show()


def gpt2(steps=300):
    """Fine-tuning all of distilgpt2, which is downloaded."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    name, corpus = "distilbert/distilgpt2", Corpus.read()
    text = " ".join("".join(corpus.alphabet[i] for i in corpus.training).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)
    windows = tokens.input_ids[0].unfold(0, 32, 1)
    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer, errors = (
        olu.torch.AdamW(model.parameters(), 3e-5),
        Errors({"Adam()": olu.Adam()}, 97),
    )
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (4,))]
        optimizer.zero_grad(set_to_none=False)
        model(batch, labels=batch).loss.backward()
        errors.record(model)
        optimizer.step()
    errors.show()


def loss(steps=1000):
    """Its final losses under AdamW, from three seeds."""
    print("| Format | Training loss, last 100 steps | Mean | Validation loss | Mean |")
    print("|---|---|---|---|---|")
    for state in FORMATS:
        make = optimizers.factory("adamw", optimizers.default_lr("adamw"), state)
        runs = [train(make, steps=steps, seed=seed, size=SIZE, evaluations=1) for seed in range(3)]
        training = [statistics.mean(run.training_losses[-100:]) for run in runs]
        cells = [
            f"{', '.join(f'{x:.3f}' for x in losses)} | {statistics.mean(losses):.3f}"
            for losses in (training, [run.loss for run in runs])
        ]
        print(f"| {state} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (error, gpt2, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    tables[options.pop("table")](**options)
