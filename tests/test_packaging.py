"""Installed outside the checkout, from a wheel and from a git URL, the commands run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "A copy"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_trains_compares_and_analyzes(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(source))
    shutil.rmtree(source)
    assert (site / "olu" / "py.typed").exists()

    def olu(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return call(site / "bin" / "olu", *arguments, cwd=tmp_path, env=environment)

    (result,) = json.loads(olu("train", "--steps", "20", "--optimizer", "adamw", "--json"))
    assert result["loss"] < result["curve"][0][1]
    assert any(site.rglob("*kernel_*.nbi")) or "NUMBA_CACHE_DIR" in os.environ  # this copy ran
    brief = "--steps", "4", "--trials", "1", "--seeds", "1", "--longest", "1"
    assert "adamw" in olu("compare", "--optimizer", "adamw", *brief)
    if package is wheel:  # the pages need files that are not Python
        np.save(tmp_path / "gradients.npy", np.sin(np.arange(100.0) / 9))
        olu("analyze", "gradients.npy", "--out", "page.html")
        assert "<style" in (tmp_path / "page.html").read_text(encoding="utf-8")
