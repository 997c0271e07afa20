"""Test olu on this machine's GPU, the most basic cases first, and report in under five minutes."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import report
import torch

SANITIZER = "compute-sanitizer"
# Each part's files, and the tests to take from them. A fault on a device spoils its whole process,
# so each part has its own.
PARTS = {
    "steps": ("gpu/test_cuda.py", ""),
    "arithmetic": ("kernels/test_functions.py", "triton"),
    "rules on coordinates": ("torch/test_contract.py", "triton and decay_plus"),
    "rules on tensors and matrices": ("torch/test_contract.py", "triton and not decay_plus"),
    "CUDA graphs": ("gpu/test_graphs.py", ""),
    "layouts": ("torch/test_tensors.py", "triton"),
    "16-bit weights": ("torch/test_precision.py", "triton"),
    "compact state": ("step/test_formats.py", "triton"),
    "sparse gradients": ("torch/test_sparse.py", "triton"),
    "the monitor": ("torch/**/test_*measures.py", "triton"),
    SANITIZER: ("torch/test_tensors.py", "triton and tiny_empty_and_long"),
}
ON_MPS = {"MPS": ("gpu/test_unfused.py", "")}


def run(name, pattern, chosen, deadline):
    """The outcome in words, whether all went well, and the failures."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=line", "-p", "no:cacheprovider"]
    command += ["-k", chosen, *map(str, (report.ROOT / "tests").glob(pattern))]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "COLUMNS": "200", "PYTHONUNBUFFERED": "1"}
    if name == SANITIZER:
        if not shutil.which(SANITIZER):
            return f"skipped: needs {SANITIZER}", True, []
        command = [SANITIZER, "--error-exitcode", "1", *command]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if (left := deadline - time.monotonic()) < 1:
        return "not run: out of time", False, []
    try:
        done = subprocess.run(
            command, cwd=report.ROOT, env=environment, capture_output=True, timeout=left
        )
        output, status = (done.stdout + done.stderr).decode(errors="replace"), done.returncode
    except subprocess.TimeoutExpired as late:
        output, status = (late.stdout or b"").decode(errors="replace"), None
    missing = re.search(r"ModuleNotFoundError: No module named '(?!olu)(\w+)", output)
    if missing and "error during collection" in output:
        return f"skipped: needs {missing[1]}", True, []
    outcomes = re.findall(r"^\S+::(.+?) (PASSED|FAILED|ERROR|SKIPPED)", output, re.M)
    words = [f"{n} {outcome.lower()}" for outcome, n in Counter(o for _, o in outcomes).items()]
    words += {None: ["out of time"], 0: []}.get(status, [f"exit status {status}"])
    failures = re.findall(r"^(?:FAILED|ERROR) \S+::(.+)", output, re.M)
    failures = failures or [test for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    if status and not failures:
        failures = output.strip().splitlines()[-3:]
    return ", ".join(words), status == 0, failures[:3]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=280, help="the limit")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    arguments, start = parser.parse_args(), time.monotonic()
    if missing := [name for name in ("numba", "pytest") if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}. Choose another with PYTHON=.")
    parts = PARTS if torch.cuda.is_available() or arguments.rehearse else ON_MPS
    if parts is ON_MPS and not torch.backends.mps.is_available():
        sys.exit("torch sees no GPU")
    # Most of the time goes to compiling, which several processes can do at once.
    with ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 6)) as pool:
        deadline, results = start + arguments.seconds, {}
        futures = {name: pool.submit(run, name, *part, deadline) for name, part in parts.items()}
        for name, future in futures.items():
            results[name] = future.result()
            print(f"{name}: {results[name][0]}", flush=True)
    lines = ["| Part | Result |", "|---|---|"]
    lines += [f"| {name} | {words} |" for name, (words, _, _) in results.items()]
    lines += ["", *(f"- `{line}`" for *_, failures in results.values() for line in failures)]
    report.write("gpu-check", [*lines, f"{time.monotonic() - start:.0f} s in all."])
    sys.exit(not all(is_well for _, is_well, _ in results.values()))


if __name__ == "__main__":
    main()
