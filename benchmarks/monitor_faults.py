"""Does the monitor name planted faults, and say nothing of healthy runs?

Each run's log is saved once under `--logs`, so scoring other thresholds trains nothing. Thresholds
are set on the "tuning" part only. The "unseen" part has other models, seeds and some optimizers.
After a change to a rule, score it with a `--seed` that has not been used.
"""

import argparse
import copy
import dataclasses
import json
import math
from collections import defaultdict
from pathlib import Path

import torch
from monitor_tasks import PARTS

import olu
from olu.analysis.training.findings import findings
from olu.analysis.training.log import read_log

STEPS, PROBE_EVERY = 200, 25
GOOD = 0.8  # of the best rate's fall in loss. A rate that gets less has done harm.

# Each with a first guess at its rate. An olu optimizer takes the model among its groups.
OPTIMIZERS = {
    "AdamW": (lambda model, groups, lr: olu.torch.AdamW(groups, lr), 1e-2),
    "torch AdamW": (lambda model, groups, lr: torch.optim.AdamW(groups, lr), 1e-2),
    "torch SGD": (lambda model, groups, lr: torch.optim.SGD(groups, lr, momentum=0.9), 1e-1),
    "Muon": (lambda model, groups, lr: olu.torch.Muon([model, *groups], lr), 1e-2),
    "MatrixFTRL": (lambda model, groups, lr: olu.torch.MatrixFTRL([model, *groups], lr), 1e-2),
    "SOAP": (lambda model, groups, lr: olu.torch.OLU([model, *groups], olu.SOAP(), lr), 1e-2),
    "torch RMSprop": (lambda model, groups, lr: torch.optim.RMSprop(groups, lr), 1e-2),
    "LAMB": (lambda model, groups, lr: olu.torch.OLU(groups, olu.LAMB(), lr), 1e-2),
    "Adafactor": (
        lambda model, groups, lr: olu.torch.OLU([model, *groups], olu.Adafactor(), lr),
        1e-2,
    ),
}


def train(task, optimizer, lr, seed, decay, plant=None, factor=1, steps=STEPS, **options):
    """The log, and the model. `factor` multiplies the middle layer's rate."""
    torch.manual_seed(seed)
    model = options.get("model") or task()
    if options.get("frozen"):
        next(model.parameters()).requires_grad_(False)
    middle = list(model.get_submodule(task.middle).parameters())
    others = [p for p in model.parameters() if all(p is not own for own in middle)]
    groups = [{"params": others}, {"params": middle, "lr": lr * factor}]
    optimizer = OPTIMIZERS[optimizer][0](model, groups, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 20, 1 - done / steps) if decay else 1
    )
    monitor, random = olu.torch.Monitor(model, optimizer), torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        if plant:
            plant(model, step)
        optimizer.zero_grad()
        model(random, options.get("batch", task.batch)).backward()
        optimizer.step()
        schedule.step()
        if step % (steps * PROBE_EVERY // STEPS) == 0:
            probe = monitor.probe(lambda: model(torch.Generator().manual_seed(0), 4 * task.batch))
            if math.isnan(probe.loss):
                break
    return monitor.log(), model


def scale_gradient(factor, first):
    def plant(model, step):
        for param in model.get_submodule(model.middle).parameters() if step == first else ():
            param.register_hook(lambda gradient: gradient * factor)

    return plant


def kill_units(count, first):
    def kill(module, inputs, output, axis):
        shift = -1e4 * (torch.arange(output.shape[axis]) < count)
        return (output.movedim(axis, -1) + shift).movedim(-1, axis)

    def plant(model, step):
        if step == first:
            _, before, axis = model.relu
            model.get_submodule(before).register_forward_hook(lambda *call: kill(*call, axis))

    return plant


def record(task, optimizer, seed, decay, folder):
    """Train one model's cases under one optimizer. Gives each log's name and what it should say."""
    cases, falls = {}, {}

    def run(name, case, lr, expected=None, **options):
        log, model = train(task, optimizer, lr, **{"seed": seed, "decay": decay} | options)
        log.save(folder / f"{name}.npz")
        cases[name] = {"case": case, "expected": expected}
        return log, model

    def rate(rung):
        return OPTIMIZERS[optimizer][1] * 10 ** (rung / 2)

    def fall(rung):
        if rung not in falls:
            change = run(f"rung {rung}", None, rate(rung))[0].true_change.sum()
            falls[rung] = -change if math.isfinite(change) else -math.inf
        return falls[rung]

    best = 0
    while (better := max([best, best - 1, best + 1], key=fall)) != best:
        best = better
    for rung in (best - 6, best - 4, best + 4, best + 6):
        fall(rung)
    for rung, got in falls.items():
        factor, is_good = 10 ** (abs(rung - best) / 2), got >= GOOD * falls[best]
        side = "high" if rung > best else "low"
        if factor < 4 and is_good:
            cases[f"rung {rung}"]["case"] = "Healthy: the best rate, or 3 times off"
        elif factor >= 100 and not is_good:
            expected = [f"rate too {side}", None, ""]
            cases[f"rung {rung}"] = {"case": f"Rate {factor:,.0f} times too {side}"}
            cases[f"rung {rung}"]["expected"] = expected

    lr, middle, relu = rate(best), task.middle, task.relu[0]
    safe = rate(best - 1)  # what changes the noise or the schedule may lower the best rate
    _, model = run("other", "Healthy: the other schedule", safe, decay=not decay, seed=seed + 1)
    tuned = {
        name: run(name, None, lr, model=copy.deepcopy(model), seed=seed + 2)[0].true_change.sum()
        for name, lr in {"tuned": safe, "tuned slowly": safe / 10}.items()
    }
    cases[min(tuned, key=tuned.get)]["case"] = "Healthy: fine-tuning, at the better of two rates"
    run("frozen", "Healthy: a frozen first layer", safe, frozen=True, seed=seed + 3)
    run("small", "Healthy: batches of 2", safe / 3, batch=2, seed=seed + 4)

    stopped = "gradient stopped", middle
    run("zero", "Gradient zero from step 171", lr, [*stopped, "171"], plant=scale_gradient(0, 171))
    faded = scale_gradient(1e-8, 141)
    run("faded", "Gradient 1e-8 of itself from step 141", lr, [*stopped, "141"], plant=faded)
    weight = task().get_submodule(relu)
    units = getattr(weight, "out_channels", None) or len(weight.weight)
    for name, case, count, first in [
        ("dead", "All but 2 of a layer's units dead", units - 2, 1),
        ("dying", "7 in 8 of them dead from step 101", units * 7 // 8, 101),
    ]:
        run(name, case, lr, ["dead units", relu, count], plant=kill_units(count, first))
    run("layer", "One layer's rate 100 times too high", lr, ["large steps", middle, ""], factor=100)
    negated = scale_gradient(-1, 1)
    run("negated", "One gradient negated", lr, ["raised the loss", middle, ""], plant=negated)
    return cases


def runs(part, logs, first_seed):
    """Each run's path, its case and what is expected. Those not yet saved are trained."""
    names = list(OPTIMIZERS)[: 5 if part == "tuning" else None]
    for number, task in enumerate(PARTS[part]):
        for turn in range(3 * number, 3 * number + 3):
            optimizer, seed = names[turn % len(names)], first_seed + 10 * turn
            folder = logs / f"{part}, seed {first_seed}" / f"{task.__name__}, {optimizer}"
            if not (index := folder / "cases.json").exists():
                index.write_text(json.dumps(record(task, optimizer, seed + 1, turn % 2, folder)))
            for name, about in json.loads(index.read_text()).items():
                yield folder / f"{name}.npz", about["case"], about["expected"]


def is_right(finding, expected, log):
    """The kind and the layer, and the step or the count. More units may die than were killed."""
    kind, layer, detail = expected
    if finding.kind != kind or (layer and finding.layers != [layer]):
        return False
    if kind == "dead units":
        return int(finding.text.split()[0]) >= detail
    return not detail or f"step {detail}" in finding.text


def without_probes(log):
    entries = ("ledger_steps", "ledger", "true_change", "loss")
    return dataclasses.replace(
        log, ledger_source="none", **{name: getattr(log, name)[:0] for name in entries}
    )


def score(part, logs, seed, verbose):
    table = defaultdict(lambda: [0] * 4)
    for path, case, expected in runs(part, logs, seed):
        if case is None:  # a rate that is neither clearly good nor far off
            continue
        log = read_log(path)
        found, unprobed = findings(log), findings(without_probes(log))
        right = [not found, not found, not unprobed]
        if expected:
            lists = found, found[:1], unprobed
            right = [any(is_right(one, expected, log) for one in some) for some in lists]
        table[case] = [sum(pair) for pair in zip(table[case], [1, *right], strict=True)]
        if verbose and not all(right):
            print(path.parent.name, path.stem, case, right, *(one[:2] for one in found), sep=" | ")
    print("| Case | Runs | Right | Right, and first | Right without probes |\n" + "|---" * 5 + "|")
    for case, counts in sorted(table.items()):
        print(f"| {case} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0, help="the first of about 200")
    parser.add_argument("--logs", type=Path, default=Path("out/monitor-faults"))
    parser.add_argument("--verbose", action="store_true", help="list each miss and false alarm")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    score(arguments.part, arguments.logs, arguments.seed, arguments.verbose)
