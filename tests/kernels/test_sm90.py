"""Kernels build for an H100, through Triton's own launch, with a driver that runs nothing.

One process cannot both interpret and compile, so this file is also the script that compiles.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from learner_support import ON_COORDINATES
from torch_support import run, weights

import olu
from olu.compile.schedule.stages import fold
from olu.compile.sparse.catch_up import derive
from olu.compile.step import NORM, OUTPUT, Dtypes
from olu.torch.engine.tables import devices
from olu.torch.monitor.measures import in_kernel


def test_kernels_build_for_sm90():
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=environment, check=True)


class Driver:
    """As much of Triton's CUDA driver as a launch asks for."""

    def __init__(self):
        self.loaded, self.grids = [], []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 232_448},
            load_binary=self.load_binary,
            unload_module=lambda module: None,
        )

    def load_binary(self, name, binary, shared, device):
        self.loaded.append(binary)
        return object(), object(), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda jobs, *_: self.grids.append(jobs)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)


def compiled(program, lanes=0):
    from olu.kernels.cuda.launch import Launch

    dtypes = {array.name: "int64" for array in program.arrays} | program.scalars
    tables = {
        name: torch.empty(1, dtype=getattr(torch, dtypes.get(name, "float64")))
        for name in program.tables
    }
    launch = Launch(program, tables, lanes=lanes)
    jobs = torch.empty(0, dtype=torch.int64)
    return launch._kernel[(0,)](jobs, *launch._arguments, **launch._options)


def resources(kernel):
    """A thread's registers, and the bytes of its stack, where spills go."""
    import triton

    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return int(found[1]), int(found[2])


def step_of(learner, dtype="float32", **options):
    is_matrix = isinstance(learner, olu.MatrixLearner)
    group = {"params": [torch.zeros(1)], "matrix": is_matrix}
    optimizer = olu.torch.OLU([group], learner, 0.1, **options)
    dtypes = Dtypes(dtype, dtype, products="bfloat16" if is_matrix else None)
    return optimizer._engine.groups(optimizer)[0].step(dtypes)


def kernels(*sweeps):
    stages = [stage for sweep in sweeps for stage in sweep.stages]
    return [p for s in stages for p in (s.head, *(part.program for part in s.passes)) if p]


def check_adamw():
    """It prints the table in docs/devices.md."""
    for dtype, state in [("float32", "full"), ("bfloat16", "full"), ("float32", "compact"),
                         ("bfloat16", "8bit")]:  # fmt: skip
        optimizer = olu.torch.AdamW([torch.zeros(1)], state=state)
        step = optimizer._engine.groups(optimizer)[0].step(Dtypes(dtype, dtype))
        registers, stack = resources(kernel := compiled(kernels(*step.sweeps(None))[-1]))
        print(f"AdamW, {dtype}, {state} state: {registers} registers, {stack} bytes of stack")
        assert stack == 0
        if (dtype, state) == ("float32", "full"):
            assert registers <= 64
            text = kernel.asm["ptx"]
    assert re.search(r"ld\.global\.v4\.[bf]32", text) and re.search(r"st\.global\.v4\.[bf]32", text)
    assert "div.rn.f32" in text and "sqrt.rn" in text and ".approx" not in text
    # Without contraction, the only fused operations are those that the rule asks for.
    assert "mul.rn.f32" in text and "add.rn.f32" in text and ".f64" not in text


def check_the_norm():
    """Of float64, a job has only the sum of its strips' and its tail's totals, at each scale."""
    text = compiled(kernels(*step_of(olu.Adam()).sweeps(NORM))[1]).asm["ptx"]
    arithmetic = re.findall(r"\b(?:add|mul|fma)\.rn\.f64", text)
    assert arithmetic == ["add.rn.f64"] * 3 and "mul.rn.f32" in text


def check_every_kind():
    adam, precise = step_of(olu.Adam()), step_of(olu.Adam(), "float64")
    replay = derive(adam, precise, frozenset())
    programs = [replay.head, fold(((adam.weight.name, "max"),))]
    programs += kernels(*adam.sweeps(NORM), *adam.sweeps(in_kernel), *precise.sweeps(None))
    short = step_of(olu.Adam(), "bfloat16", state="8bit", query="exponential")
    rich = step_of(olu.Adam(), "float16", state="compact", query="uniform", ema=0.9)
    programs += kernels(*short.sweeps(None), *rich.sweeps(None), *rich.sweeps(OUTPUT))
    programs += [kernels(*step_of(learner).sweeps(None))[-1] for learner in ON_COORDINATES]
    programs += kernels(*step_of(olu.MatrixFTRL()).sweeps(None), *step_of(olu.LAMB()).sweeps(None))
    for program in programs:
        assert ".target sm_90" in compiled(program).asm["ptx"]
    assert ".target sm_90" in compiled(replay.body, lanes=64).asm["ptx"]


def check_that_building_comes_first(driver):
    """If a kernel fails to build or load, none of the step's has been launched."""
    devices.backend_for = lambda device: "cuda"
    optimizer, load = olu.torch.AdamW(weights(dtype=torch.float16)), driver.utils.load_binary

    def load_one(*args):
        driver.utils.load_binary = lambda *_: 1 / 0
        return load(*args)

    driver.utils.load_binary = load_one
    with pytest.raises(ZeroDivisionError):
        run(optimizer, 1)
    assert not any(driver.grids)
    driver.utils.load_binary = load
    run(optimizer, 1)
    assert sum(map(bool, driver.grids)) == 2  # the head and the pass


if __name__ == "__main__":
    import triton

    triton.runtime.driver.set_active(driver := Driver())
    check_that_building_comes_first(driver)
    check_adamw()
    check_the_norm()
    check_every_kind()
