"""A short report to paste into a bug report. It names no host, user or folder."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def write(name, lines):
    """Print it, and keep it in out/."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, sm_{major}{minor}"
    else:
        device = "Apple MPS" if torch.backends.mps.is_available() else "No GPU"
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    libraries = ", ".join([f"torch {torch.__version__}", *map(_version, ("triton", "numba"))])
    text = "\n".join([f"### olu {name}", f"{device}; {system}; {libraries}", "", *lines, ""])
    for folder, short in ((ROOT, "."), (sys.prefix, "<python>"), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{short}/")
    print(f"\n{text}")
    (ROOT / "out").mkdir(exist_ok=True)
    (ROOT / "out" / f"{name}.md").write_text(text, encoding="utf-8")
