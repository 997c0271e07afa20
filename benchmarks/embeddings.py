"""Forward, backward and step on a big embedding table, with the catch-up, in steady state.

Times are means over one whole length of the table's history, at the end of which all rows catch up.
"""

import statistics
import time

import torch
from harness import Row, compare, main

import olu

IDS, WARM_STEPS, TURNS, PEER_STEPS = 8192, 400, 20, 12


def batches(rows, uniform):
    """Uniform ids, or ids whose frequency falls as 1 / rank, scattered over the table."""
    scatter = torch.randperm(rows)
    while True:
        draws = torch.rand(IDS, dtype=torch.float64)
        yield scatter[(draws * rows if uniform else rows**draws - 1).long()]


def trainer(rows, width, optimizer_type, **options):
    table = torch.nn.Embedding.from_pretrained(torch.full((rows, width), 0.1), False, sparse=True)
    optimizer = optimizer_type(table.parameters(), **options)
    if isinstance(optimizer, olu.torch.OLU):
        olu.torch.lazy_embeddings(table, optimizer)
    upstream = torch.randn(IDS, width) / IDS  # as of a mean loss, so that eps matters

    def step(ids):
        start = time.perf_counter()
        optimizer.zero_grad()
        table(ids).backward(upstream)
        optimizer.step()
        return time.perf_counter() - start

    return step, table


def case(name, rows=1_000_000, width=64, uniform=False, optimizer=olu.torch.AdamW, **options):
    ours, table = trainer(rows, width, optimizer, **options)
    theirs, _ = trainer(rows, width, torch.optim.SparseAdam)
    ids = batches(rows, uniform)
    for _ in range(WARM_STEPS):  # SparseAdam's cost does not depend on the past
        ours(next(ids))
    mine, peer = [], []
    for _ in range(TURNS):
        mine += [ours(next(ids)) for _ in range(-(-table.weight.lazy_history.length // TURNS))]
        peer += [theirs(next(ids)) for _ in range(PEER_STEPS)][2:]  # once its caches are warm
    peers = {"SparseAdam": statistics.mean(peer)}
    return Row(f"{name}, {rows // 10**6}M x {width}", statistics.mean(mine), peers)


def small(rows, width, count):
    """Beside torch's AdamW on a dense gradient."""

    def stepper(kind, **options):
        table = torch.nn.Embedding(rows, width, sparse=kind is olu.torch.AdamW)
        optimizer, upstream = kind(table.parameters(), **options), torch.randn(count, width) / count
        if table.sparse:
            olu.torch.lazy_embeddings(table, optimizer)

        def step():
            optimizer.zero_grad()
            table(torch.randint(rows, (count,))).backward(upstream)
            optimizer.step()

        return step

    peers = {"dense fused": stepper(torch.optim.AdamW, fused=True)}
    peers["dense default"] = stepper(torch.optim.AdamW)
    return compare(f"Lazy AdamW, {count} ids, {rows} x {width}", stepper(olu.torch.AdamW), peers)


def rows(scale):
    yield small(1000 * scale, 16, 256)
    yield small(10_000 * scale, 32, 1024)
    million = 1_000_000 * scale
    yield case("Lazy AdamW, heavy-tailed ids", million)
    yield case("Lazy AdamW, uniform ids", million, uniform=True)
    yield case("Lazy AdamW, heavy-tailed ids", million, width=16)
    if scale == 1:
        yield case("Lazy AdamW, heavy-tailed ids", million, width=256)  # ten of it need 60 GB
        yield case("Lazy AdamW, betas (0.9, 0.95)", million, betas=(0.9, 0.95))
        yield case("Lazy beta-FTRL, eps = 0", optimizer=olu.torch.BetaFTRL, lr=1e-3, eps=0.0)


if __name__ == "__main__":
    main(rows)
