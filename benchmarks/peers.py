"""Other libraries' matrix optimizers, as fast as they can be had on this CPU.

HeavyBall runs without `torch.compile`, which takes minutes, unless OLU_BENCH_COMPILE is set.
"""

import os
from unittest import mock

import heavyball
import torch

from olu.torch.state.adopt import multiplies_bfloat16

if not os.environ.get("OLU_BENCH_COMPILE"):
    heavyball.utils.compile_mode = None

HAS_BFLOAT16 = multiplies_bfloat16(torch.device("cpu"))


class Float32Muon(torch.optim.Muon):
    """Without instructions for bfloat16, torch's Muon is some 20 times as fast in float32."""

    def step(self):
        with mock.patch.object(torch, "bfloat16", torch.float32):
            return super().step()


Muon = torch.optim.Muon if HAS_BFLOAT16 else Float32Muon
