"""Interleaved timing. A benchmark module defines `rows(scale)`, which yields `Row`s.

`scale` is 1 for the usual sizes and 10 for ten times those.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass
class Row:
    """One case: the median seconds of `olu` and of each peer."""

    case: str
    seconds: float
    peers: dict[str, float]
    note: str = ""

    @property
    def ratio(self):
        """How many times faster than the fastest peer."""
        return min(self.peers.values()) / self.seconds if self.peers else None

    def __str__(self):
        peers = ", ".join(f"{name} {1e3 * s:.4g}" for name, s in self.peers.items())
        ratio = f"{self.ratio:.2f}x" if self.peers else ""
        return f"| {self.case} | {1e3 * self.seconds:.4g} | {peers} | {ratio} | {self.note} |"


HEADER = "| Case | olu, ms | Peers, ms | Against the fastest | Note |\n|---|---|---|---|---|"


def interleave(runs: dict[str, Callable], *, before=None, warmup=2, budget=1.0, least=5):
    """Median seconds of each run. They take turns, so that noise falls on all alike.

    `before(name)` runs ahead of each call, off the clock. Turns go on for `budget` seconds.
    """
    times = {name: [] for name in runs}

    def turn():
        for name, run in runs.items():
            if before:
                before(name)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)

    for _ in range(warmup):
        turn()
    deadline, turns = time.perf_counter() + budget, 0
    while turns < least or time.perf_counter() < deadline:
        turn()
        turns += 1
    return {name: statistics.median(samples[warmup:]) for name, samples in times.items()}


def compare(case: str, olu: Callable, peers: dict[str, Callable], note="", **options) -> Row:
    """Time `olu` beside its peers. The options are those of `interleave`."""
    seconds = interleave({"olu": olu, **peers}, **options)
    return Row(case, seconds.pop("olu"), seconds, note)


def main(rows: Callable[[int], Iterable[Row]]):
    """Print one module's table."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=1)
    print(HEADER)
    for row in rows(parser.parse_args().scale):
        print(row, flush=True)
        gc.collect()  # an optimizer has cycles, and two large cases do not fit in memory
