"""The monitor under DDP and FSDP2, in two real processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from monitor_support import FIXED, OPTIMIZERS, batch, fit, loss_on, network
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_support import assert_identical

import olu


def mine(data):
    return [values.chunk(2)[distributed.get_rank()] for values in data]


def replicated(model, **options):
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    fully_shard(model.second, mesh=mesh)
    return fully_shard(model, mesh=mesh)  # the head has one row, so one shard of it is empty


def run(wrap, kind, watch, inner=False, **middle):
    """Eight steps of two passes, with probes after the steps and between the passes."""
    model = wrap(network(**middle))
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor = olu.torch.Monitor(model.module if inner else model, optimizer) if watch else None

    def sync(on):
        if isinstance(model, DistributedDataParallel):
            model.require_backward_grad_sync = on
        else:
            model.set_requires_gradient_sync(on)

    def fail(*_):
        raise ZeroDivisionError

    def probe():
        if monitor:
            monitor.probe(lambda: loss_on(model, mine(FIXED)))
            last = list(model.modules())[-1]
            with last.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
                monitor.probe(lambda: loss_on(model, mine(FIXED)))

    for step in range(1, 9):
        optimizer.zero_grad()
        for half, data in enumerate(zip(*(x.chunk(2) for x in mine(batch(step))), strict=True)):
            sync(half == 1)
            (loss_on(model, data) / 2).backward()
            if step == 3 and half == 0:
                probe()
        optimizer.step()
        if step % 4 == 0:
            probe()
    states = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [
        *model.parameters(),
        *model.buffers(),
        *(p.grad for p in model.parameters()),
        *states,
    ]
    return [getattr(t, "_local_tensor", t) for t in tensors] + [torch.rand(2)], monitor


def alone(kind):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor, steps = olu.torch.Monitor(model, optimizer), iter(range(1, 9))

    def between():
        if next(steps) == 3:
            monitor.probe(lambda: loss_on(model, FIXED))

    fit(model, optimizer, 8, monitor, every=4, before_step=between)
    return monitor.log()


def with_matrices(wrap):
    """Every rank has the same batch. The dead units lie in both shards."""
    model = network()
    model.second.bias.data = torch.tensor([2.0] * 6 + [-100.0] * 5 + [2.0] * 5)
    optimizer = olu.torch.Muon(model := wrap(model), 0.01, products="float32")
    monitor = olu.torch.Monitor(model, optimizer)
    fit(model, optimizer, 41)
    return monitor.log()


def worker(rank, store):
    torch.set_num_threads(1)
    expected = {kind: alone(kind) for kind in ("olu", "uniform", "torch")}
    whole = with_matrices(lambda model: model)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for wrap in (replicated, sharded):
        for kind, oracle in expected.items():
            tensors, monitor = run(wrap, kind, watch=True)
            assert_identical(tensors, run(wrap, kind, watch=False)[0])
            if rank == 0 or kind == "olu":  # reading involves no other rank
                log = monitor.log()
                assert log.names.tolist() == oracle.names.tolist()
                for name in ("ledger", "gradient_norm", "update_norm", "update_ratio", "m_beta"):
                    found, wanted = getattr(log, name), getattr(oracle, name)
                    np.testing.assert_allclose(found, wanted, 1e-3, 1e-6, err_msg=f"{kind} {name}")

    for wrap in (replicated, sharded):
        log, oracle = with_matrices(wrap), whole
        assert oracle.dead_units[-1, 2] == 5 and np.isfinite(oracle.update_spectrum).all()
        for name in ("lr", "update_norm", "dead_units", "gradient_spectrum", "update_spectrum"):
            np.testing.assert_allclose(
                getattr(log, name), getattr(oracle, name), 1e-2, 1e-3, True, name
            )

    def unused(model):
        return replicated(model, find_unused_parameters=True)

    for wrap, inner in [(replicated, False), (replicated, True), (unused, False), (sharded, False)]:
        runs = [
            run(wrap, "olu", watch, inner, norm=nn.BatchNorm1d(16), drop=nn.Dropout())[0]
            for watch in (True, False)
        ]
        assert_identical(*runs)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_match_one_process_and_keep_their_bits(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-P", __file__, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait() for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    worker(int(sys.argv[2]), sys.argv[1])
