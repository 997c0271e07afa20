"""Every kind of kernel builds for an H100. One process cannot both interpret and compile."""

import os
import re
import subprocess
import sys

import pytest


def test_kernels_build_for_sm90():
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def ptx(program, lanes=None):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from olu.kernels.cuda import launch as cuda
    from olu.kernels.functions import lower

    kernel = cuda.compile_kernel(program := lower(program))
    pointers = {"int64": "*i64", "int32": "*i32", "float32": "*fp32", "float64": "*fp64"}
    dtypes = {array.name: "int64" for array in program.arrays} | program.scalars
    tables = [pointers[dtypes.get(name, "float64")] for name in program.tables]
    signature = dict(zip(kernel.arg_names, ["*i64", "i32", *tables, "constexpr"], strict=True))
    options = cuda.launch_options(program, lanes or cuda.LANES)
    source = ASTSource(kernel, signature, {"LANES": options.pop("LANES")})
    return triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]


def main():
    import torch

    import olu
    from olu.compile.catch_up import derive
    from olu.compile.schedule import fold
    from olu.torch.monitor.measures import in_kernel

    def step_of(learner, dtype="float32", **options):
        optimizer = olu.torch.OLU([torch.zeros(1)], learner, 0.1, **options)
        return optimizer._engine.groups(optimizer)[0].step(dtype, dtype)

    def kernels(*sweeps):
        return [program for s in sweeps for stage in s.stages for program in stage[:2] if program]

    adam = step_of(olu.Adam())
    text = ptx(kernels(*adam.sweeps(None))[-1])
    assert re.search(r"ld\.global\.v4\.[bf]32", text) and re.search(r"st\.global\.v4\.[bf]32", text)
    assert "div.rn.f32" in text and "sqrt.rn" in text and ".approx" not in text
    # Without contraction, the only fused operations are those that the rule asks for.
    assert "mul.rn.f32" in text and "add.rn.f32" in text

    precise = step_of(olu.Adam(), "float64")
    replay = derive(adam, precise, frozenset())
    programs = [replay.head, fold(((adam.weight.name, "max"),))]
    programs += kernels(adam.norm, *adam.sweeps(in_kernel), *precise.sweeps(None))
    short = step_of(olu.Adam(), "bfloat16", state="8bit", query="exponential")
    rich = step_of(olu.Adam(), "float16", state="compact", query="uniform", ema=0.9)
    programs += kernels(*short.sweeps(None), *rich.sweeps(None), *rich.output)
    for name in sorted(set(olu.learners.__all__) - {"Learner"}):
        programs.append(kernels(*step_of(getattr(olu, name)()).sweeps(None))[-1])
    for program in programs:
        assert ".target sm_90" in ptx(program)
    assert ".target sm_90" in ptx(replay.body, lanes=64)


if __name__ == "__main__":
    main()
