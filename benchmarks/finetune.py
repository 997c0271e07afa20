"""A whole iteration of `examples/hf_trainer.py`, and its peak memory, beside torch's fused AdamW.

It downloads distilgpt2. `--all` trains every weight in place of the LoRA adapters.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

CONTENDERS = {
    "torch fused": None,
    "olu": {},
    "olu compact": {"state": "compact"},
    "olu 8bit": {"state": "8bit"},
}
WARMUP = 2


def work(name, lora, steps, pipe):
    """Take a step whenever told to. A process of its own gives each contender its own peak."""
    import hf_trainer
    import torch
    import transformers

    import olu

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            pipe.recv()
            self.start = now()

        def on_pre_optimizer_step(self, *args, **kwargs):
            self.before = now()

        def on_optimizer_step(self, *args, **kwargs):
            self.after = now()

        def on_step_end(self, *args, **kwargs):
            pipe.send((now() - self.start, self.after - self.before, peak()))

    def now():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak():
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    model, rows = hf_trainer.load()
    with tempfile.TemporaryDirectory() as folder:
        trainer = hf_trainer.make_trainer(
            hf_trainer.with_lora(model) if lora else model,
            rows,
            folder,
            learning_rate=1e-4,
            optim="adamw_torch_fused",
            max_steps=steps,
            disable_tqdm=True,
            **dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], "no"),
        )
        if CONTENDERS[name] is not None:
            olu.hf.use(trainer, **CONTENDERS[name])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Turns())
        trainer.train()


def main(lora, steps):
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for name in CONTENDERS:
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(name, lora, steps, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    samples = {name: [] for name in CONTENDERS}
    for _ in range(steps):
        for name, pipe in pipes.items():
            pipe.send("go")
            samples[name].append(pipe.recv())
    for worker in workers:
        worker.join()
    print("| Optimizer | Iteration, ms | Its step, ms | Peak memory, MB |\n|---|---|---|---|")
    for name, rows in samples.items():
        iteration, step, _ = map(statistics.median, zip(*rows[WARMUP:], strict=True))
        print(f"| {name} | {1e3 * iteration:.0f} | {1e3 * step:.3g} | {rows[-1][2] / 1e6:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    main(not options.all, options.steps)
