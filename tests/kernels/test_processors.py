"""The CPU's kernels compile to vector instructions for other processors than this one."""

import re

import pytest
import torch
from llvmlite import binding, ir

import olu
from olu.compile.step import Dtypes
from olu.kernels.cpu import loops, strips, vectors
from olu.kernels.functions import lower

X86 = {"divide": r"\bdivps\b", "root": r"\bsqrtps\b", "product": r"\bmulps\b"}
ARM = {"divide": r"\bfdiv\b.*\.4s", "root": r"\bfsqrt\b.*\.4s", "product": r"\bfmla\b.*\.4s"}
TARGETS = {
    "x86_64-unknown-linux-gnu": ("x86-64", X86, r"\b(divss|sqrtss)\b"),
    "x86_64-pc-windows-msvc": ("x86-64", X86, r"\b(divss|sqrtss)\b"),
    "aarch64-unknown-linux-gnu": ("generic", ARM, r"\b(fdiv|fsqrt)\s+s\d"),
    "arm64-apple-darwin": ("apple-m1", ARM, r"\b(fdiv|fsqrt)\s+s\d"),
}


def assembly(program, triple):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vectors.I64]), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    loops.JobLoop(builder, lower(program, "x86" not in triple), function.args[0]).emit()
    builder.ret_void()
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(TARGETS[triple][0], opt=1)
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize("triple", TARGETS)
def test_adamw_is_vectorised_and_needs_no_library_that_numba_lacks(triple, monkeypatch):
    monkeypatch.setattr(vectors, "FLUSHES", "x86" in triple)
    monkeypatch.setattr(strips, "REGISTER_BYTES", 32)
    _, wanted, scalar = TARGETS[triple]
    for dtype in ("float32", "float16"):
        optimizer = olu.torch.AdamW([torch.zeros(1)])
        step = optimizer._engine.groups(optimizer)[0].step(Dtypes(dtype, dtype))
        text = assembly(step.sweeps(None)[0].stages[0].passes[0].program, triple)
        assert all(re.search(pattern, text) for pattern in wanted.values())
        assert not re.search(scalar, text)
        assert ("ldmxcsr" in text) == ("x86" in triple)
        # SSE2 has no rounding down, which 16-bit floats need. Every C library has.
        called = set(re.findall(r"\b(?:callq?|bl)\s+(\w+)", text))
        assert called <= ({"floorf"} if dtype == "float16" and "x86" in triple else set())
