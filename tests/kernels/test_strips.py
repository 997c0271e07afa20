"""The CPU's loops differ with the width of its registers. Their results must not."""

import pytest
import torch
from torch_support import assert_identical, params_of, randn, run, weights

import olu
from olu.kernels.cpu import launch as cpu
from olu.kernels.cpu import strips

SHAPES = [(1,), (15,), (16,), (191,), (193,), (1000,)]


def steps():
    options = {"lr": 0.1, "state": "8bit", "ema": 0.5, "query": "uniform"}
    optimizers = [olu.torch.AdamW(weights(SHAPES)), olu.torch.AdamW(weights(SHAPES), **options)]
    return [params_of(run(optimizer, 3)) for optimizer in optimizers]


def play():
    return torch.from_numpy(olu.play(olu.Adam(), randn((70, 77), 0, torch.float32)))


@pytest.mark.parametrize("work", [steps, play])
def test_avx2_and_avx512_strips_give_the_same_bits(work, monkeypatch, request):
    request.addfinalizer(cpu.compile_kernel.cache_clear)
    results = []
    for width in (32, 64):
        monkeypatch.setattr(strips, "REGISTER_BYTES", width)
        cpu.compile_kernel.cache_clear()
        olu.analysis.play._kept_player.cache_clear()
        results.append(work())
    assert_identical(*results)
