"""Every kind of kernel builds for an H100. One process cannot both interpret and compile."""

import os
import re
import subprocess
import sys

import pytest


def test_kernels_build_for_sm90():
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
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
    from learner_support import ON_COORDINATES

    import olu
    from olu.compile.schedule.stages import fold
    from olu.compile.sparse.catch_up import derive
    from olu.compile.step import NORM, OUTPUT, Dtypes
    from olu.torch.monitor.measures import in_kernel

    def step_of(learner, dtype="float32", **options):
        is_matrix = isinstance(learner, olu.MatrixLearner)
        group = {"params": [torch.zeros(1)], "matrix": is_matrix}
        optimizer = olu.torch.OLU([group], learner, 0.1, **options)
        dtypes = Dtypes(dtype, dtype, products="bfloat16" if is_matrix else None)
        return optimizer._engine.groups(optimizer)[0].step(dtypes)

    def kernels(*sweeps):
        stages = [stage for sweep in sweeps for stage in sweep.stages]
        return [p for s in stages for p in (s.head, *(part.program for part in s.passes)) if p]

    adam = step_of(olu.Adam())
    text = ptx(kernels(*adam.sweeps(None))[-1])
    assert re.search(r"ld\.global\.v4\.[bf]32", text) and re.search(r"st\.global\.v4\.[bf]32", text)
    assert "div.rn.f32" in text and "sqrt.rn" in text and ".approx" not in text
    # Without contraction, the only fused operations are those that the rule asks for.
    assert "mul.rn.f32" in text and "add.rn.f32" in text

    precise = step_of(olu.Adam(), "float64")
    replay = derive(adam, precise, frozenset())
    programs = [replay.head, fold(((adam.weight.name, "max"),))]
    programs += kernels(*adam.sweeps(NORM), *adam.sweeps(in_kernel), *precise.sweeps(None))
    short = step_of(olu.Adam(), "bfloat16", state="8bit", query="exponential")
    rich = step_of(olu.Adam(), "float16", state="compact", query="uniform", ema=0.9)
    programs += kernels(*short.sweeps(None), *rich.sweeps(None), *rich.sweeps(OUTPUT))
    programs += [kernels(*step_of(learner).sweeps(None))[-1] for learner in ON_COORDINATES]
    programs += kernels(*step_of(olu.MatrixFTRL()).sweeps(None), *step_of(olu.LAMB()).sweeps(None))
    for program in programs:
        assert ".target sm_90" in ptx(program)
    assert ".target sm_90" in ptx(replay.body, lanes=64)


if __name__ == "__main__":
    main()
