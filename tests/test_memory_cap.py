"""A command that runs out of memory ends in one line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from olu import cli

LOG = Path(__file__).parent / "fixtures" / "monitor-log-v1.npz"
CAPPED = """
import resource, psutil
import olu.analysis.reading.text, olu.cli, olu.report.gradients

cap = psutil.Process().memory_info().vms + 2**25
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
olu.cli.main()
"""


def large_log(path):
    with np.load(LOG) as arrays:
        sample = np.zeros((50_000, arrays["sample"].shape[1]), np.float32)
        np.savez(path, **{**arrays, "sample": sample})


FILES = {
    "analyze g.csv": lambda path: path.write_text(("1,-1," * 50 + "0\n") * 30_000),
    "analyze g.npz": lambda path: np.savez(path, np.ones((10_000, 1000), np.int8)),
    "analyze log.npz": large_log,
    "train text.txt": lambda path: path.write_text("abc " * 2_500_000),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("line", FILES)
def test_a_file_past_a_real_cap(line, tmp_path):
    FILES[line](tmp_path / line.split()[1])
    command = [sys.executable, "-c", CAPPED, *line.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith("olu: out of memory")


def test_torch_running_out_is_told_from_a_fault_of_ours(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda: torch.empty(2**58))
    with pytest.raises(SystemExit):
        cli.main()
    assert capsys.readouterr().err.startswith("olu: out of memory")
    monkeypatch.setattr(cli, "app", lambda: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative"):
        cli.main()
