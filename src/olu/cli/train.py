"""`olu train`."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from olu.experiments import optimizers
from olu.experiments.corpus import Corpus
from olu.files import require_writable
from olu.step.formats import FORMATS

PLOT = "loss.png"


def train(
    file: Annotated[
        Path | None,
        typer.Argument(help="UTF-8 text. By default, Python's own documentation topics."),
    ] = None,
    optimizer: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeat it to compare several: {', '.join(optimizers.NAMES)}, "
            "or a learner of your own as my_rules.py:Mine.",
            show_default=", ".join(optimizers.RACE),
        ),
    ] = None,
    lr: Annotated[
        list[float] | None,
        typer.Option(
            help="Peak learning rate: one for all, one for each --optimizer in order, or several "
            "for a single --optimizer.",
            show_default="each optimizer's own",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Steps for each optimizer.",
            show_default=f"{optimizers.STEPS}, or without --optimizer "
            + ", ".join(map(str, optimizers.RACE.values())),
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Sets the first weights and the batches.")
    ] = 0,
    state: Annotated[
        Literal[*FORMATS],  # type: ignore[valid-type]
        typer.Option(help="How olu's optimizers store their state."),
    ] = "full",
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps and so on.")] = "cpu",
    out: Annotated[Path, typer.Option(help=f"The folder for {PLOT}.")] = Path("out"),
    monitor: Annotated[
        bool,
        typer.Option(
            "--monitor", help="Also write each optimizer's log, and a page on where the loss went."
        ),
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only a JSON list, one object an optimizer.")
    ] = False,
) -> None:
    """Train a small character-level transformer with each optimizer, and race them."""
    pairs = _paired(optimizer or [], lr or [])
    if state != "full" and {name for name, _ in pairs.values()} == {"torch-adamw"}:
        raise ValueError(f"--state {state} is for olu's optimizers, and torch-adamw is not one")
    factories = {label: optimizers.factory(*pair, state) for label, pair in pairs.items()}
    corpus = Corpus.read(file)

    from olu.experiments import language
    from olu.experiments.launch import launched
    from olu.experiments.watched import Watched
    from olu.report.curves import save_curves

    runs, logs = {}, {}
    with launched(device) as (place, rank):
        if rank == 0:
            require_writable(out)
            out.mkdir(parents=True, exist_ok=True)
        with _progress(hidden=as_json or rank != 0) as progress:
            for name, make in factories.items():
                length = steps or (optimizers.STEPS if optimizer else optimizers.RACE[name])
                task = progress.add_task(escape(name), total=length, loss=math.nan)
                watched = Watched(make, length) if monitor and rank == 0 else None
                make = watched.make_optimizer if watched else make

                def show(step: language.Step, task: Any = task, watched: Any = watched) -> None:
                    progress.update(task, completed=step.number, loss=step.loss)
                    if watched:
                        watched.hook(step)

                runs[name] = language.train(
                    make, corpus, steps=length, seed=seed, device=place, hook=show
                )
                if watched:
                    logs[name] = watched.monitor.log()
    if rank != 0:
        return
    results = [
        {
            "optimizer": pairs[name][0],
            "lr": pairs[name][1],
            "loss": _finite(run.loss),
            "steps": run.curve[-1][0],
            "seconds": run.seconds[-1],
            "step_ms": run.step_ms,
            "optimizer_ms": run.optimizer_ms,
            "state_bytes": run.state_bytes,
            "curve": [[step, _finite(loss)] for step, loss in run.curve],
        }
        for name, run in runs.items()
    ]
    if as_json:
        typer.echo(json.dumps(results))
    else:
        Console().print(_table(results))
    curves = {
        name: [(seconds, loss) for seconds, (_, loss) in zip(run.seconds, run.curve, strict=True)]
        for name, run in runs.items()
    }
    save_curves(curves, out / PLOT)
    if not as_json:
        typer.echo(f"Loss curves: {out / PLOT}")
    for name, log in logs.items():
        _report(log, out / ("monitor-" + re.sub(r"[^\w.=+-]", "-", name)), quiet=as_json)


def _paired(names: list[str], rates: list[float]) -> dict[str, tuple[str, float]]:
    """Each run's optimizer and rate, by a label that tells it from the others."""
    if len(rates) > 1 and len(names) not in (1, len(rates)):
        raise ValueError(
            f"{len(rates)} values of --lr do not pair with {len(names)} of --optimizer: give one "
            "rate for all, or one for each"
        )
    names = [optimizers.canonical(name) for name in names or optimizers.RACE]
    rates = rates or [optimizers.default_lr(name) for name in names]
    count = max(len(names), len(rates))
    pairs = dict.fromkeys((names[i % len(names)], rates[i % len(rates)]) for i in range(count))
    runs = Counter(name for name, _ in pairs)
    return {name if runs[name] == 1 else f"{name} lr={rate}": (name, rate) for name, rate in pairs}


def _report(log: Any, stem: Path, quiet: bool) -> None:
    from olu.report.training import TrainingReport

    report, archive, page = TrainingReport(log), Path(f"{stem}.npz"), Path(f"{stem}.html")
    log.save(archive)
    report.save(page)
    if not quiet:
        typer.echo(f"\n{report}\n\nPage: {page}\nLog: {archive}")


def _progress(hidden: bool) -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        "loss {task.fields[loss]:.3f}",
        console=Console(stderr=True, quiet=hidden),
        refresh_per_second=4,  # drawing holds the interpreter lock while steps are being timed
        disable=hidden,
    )


def _finite(loss: float) -> float | None:
    """JSON has no NaN."""
    return loss if math.isfinite(loss) else None


def _table(results: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("optimizer", no_wrap=True)
    titles = "lr", "steps", "seconds", "validation\nloss, nats", "step,\nms", "optimizer,\nms"
    for title in (*titles, "state,\nbytes"):
        table.add_column(title, justify="right")
    for row in results:
        table.add_row(
            escape(row["optimizer"]),
            f"{row['lr']:g}",
            f"{row['steps']:,}",
            f"{row['seconds']:.1f}",
            "diverged" if row["loss"] is None else f"{row['loss']:#.5g}",
            f"{row['step_ms']:.2f}",
            f"{row['optimizer_ms']:.3f}",
            f"{row['state_bytes']:,}",
        )
    return table
