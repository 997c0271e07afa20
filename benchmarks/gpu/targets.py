"""Time five steps on this machine's GPU beside their targets, which are set for an H100.

Each turn queues ten steps and then waits, so a step costs its time on the host or on the device,
whichever is more. Each row has a process of its own, and 90 seconds.
"""

import argparse
import subprocess
import sys

import report
import shapes
import torch
from harness import interleave

import olu
from olu.experiments.transformer import Size, Transformer
from olu.torch.engine.tables.devices import backend_for

REHEARSES = "--rehearse" in sys.argv
DEVICE = torch.device("cpu" if REHEARSES else "cuda")
TOKENS = 2**19


def parameters(sizes):
    sizes = [[min(side, 64) for side in size] for size in sizes[:8]] if REHEARSES else sizes
    params = [torch.nn.Parameter(torch.randn(size, device=DEVICE) * 0.02) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param) * 0.02
    return params


def seconds(*runs):
    def turn(run):
        for _ in range(10):
            run()
        torch.get_device_module(DEVICE).synchronize()

    times = interleave({at: lambda run=run: turn(run) for at, run in enumerate(runs)}, budget=2)
    return [time / 10 for time in times.values()]


def speedup(ours, theirs, target):
    ours, theirs = seconds(ours, theirs)
    return ours, theirs, f"{theirs / ours:.2f}x", theirs / ours >= target


def many_tensors():
    params = parameters(shapes.lora())
    return speedup(olu.torch.AdamW(params).step, torch.optim.AdamW(params, fused=True).step, 2)


def bandwidth():
    """A step moves 28 bytes a parameter, and so does this copy."""
    params = parameters(shapes.gpt2())
    source, target = torch.ones(2, sum(map(torch.numel, params)) * 7 // 2, device=DEVICE)
    ours, copy = seconds(olu.torch.AdamW(params).step, lambda: target.copy_(source))
    return ours, copy, f"{copy / ours:.0%}", copy / ours >= 0.9


def clipped():
    ours = olu.torch.AdamW(parameters(shapes.gpt2()), max_grad_norm=1.0, state="compact")
    theirs = torch.optim.AdamW(params := parameters(shapes.gpt2()), fused=True)
    return speedup(
        ours.step, lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), theirs.step()), 1.6
    )


def muon():
    params = parameters([size for size in shapes.gpt2()[2:] if len(size) == 2])
    return speedup(olu.torch.Muon(params).step, torch.optim.Muon(params).step, 2)


def matrix_ftrl():
    """The iteration is one small batch's time, in bfloat16 and not compiled, times their number."""
    symbols, size = (
        (64, Size(32, 1, 2, 8, 2)) if REHEARSES else (50_304, Size(768, 12, 12, 1024, 8))
    )
    model = Transformer(symbols, size).to(DEVICE)
    model.head.weight = model.characters.weight
    windows = torch.randint(symbols, (size.batch, size.context + 1), device=DEVICE)

    def backward():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(windows)
        loss.backward()

    batch, step = seconds(backward, olu.torch.MatrixFTRL(model, lr=1e-4).step)
    whole = batch * TOKENS / (size.batch * size.context) + step
    return step, whole, f"{step / whole:.2%}", step / whole < 0.03


ROWS = [
    (many_tensors, "AdamW, 448 LoRA tensors", "torch fused", "2x"),
    (bandwidth, "AdamW, 124M", "a device copy", "90%"),
    (clipped, "AdamW, 124M, clipped and compact", "clip_grad_norm_ and fused", "1.6x"),
    (muon, "Muon, 48 matrices", "torch.optim.Muon", "2x"),
    (matrix_ftrl, "MatrixFTRL, 124M, 0.5M tokens", "the whole iteration", "under 3%"),
]


def measured(number):
    """A row's last cells, and whether it ran."""
    command = [sys.executable, __file__, "--row", str(number), *["--rehearse"] * REHEARSES]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    except subprocess.TimeoutExpired:
        return "| | out of time |", False
    if done.returncode:
        cause = (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
        return f"| | `{cause[:200]}` |", False
    return done.stdout.splitlines()[-1], True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", type=int, help="measure only this one, from 0")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU")
    row = parser.parse_args().row
    if not (REHEARSES or torch.cuda.is_available()):
        sys.exit("torch sees no CUDA device")
    if row is not None:
        ours, theirs, result, is_met = ROWS[row][0]()
        return print(
            f"{1e3 * ours:.4g} | {1e3 * theirs:.4g} | {result} | {'yes' if is_met else 'no'}"
        )
    lines = [f"Back end: {backend_for(DEVICE)}." + " A rehearsal, at tiny sizes." * REHEARSES, ""]
    lines += ["| Step | Against | Target | olu, ms | Peer, ms | Result | Met |", "|---" * 7 + "|"]
    failures = 0
    for number, (_, *names) in enumerate(ROWS):
        cells, has_run = measured(number)
        lines.append(f"| {' | '.join(names)} | {cells} |")
        print(lines[-1], flush=True)
        failures += not has_run
    report.write("gpu-bench", lines)
    sys.exit(failures)


if __name__ == "__main__":
    main()
