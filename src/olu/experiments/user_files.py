"""Run a user's Python file, for the task or the optimizer that it defines."""

import functools
import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from olu.errors import one_line


def load(path: Path) -> ModuleType:
    """The file as a module. As a script can, it may import the files beside it."""
    if not path.is_file():
        raise ValueError(f"cannot read {path}: there is no such file")
    try:
        return _run(path.resolve(), path.stat().st_mtime_ns)
    except Exception as error:
        raise ValueError(fault(error, path) or f"{path}: {one_line(error)}") from None


@functools.cache
def _run(path: Path, version: int) -> ModuleType:
    name = f"olu_user_{path.stem.replace('.', '_')}"
    loader: Any = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look there
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def fault(error: Exception, path: Path) -> str | None:
    """The error and the last line of this file that led to it, or None if no line did."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    return f"{path}, line {lines[-1]}: {one_line(error)}" if lines else None


def is_reference(text: str) -> bool:
    """Whether an optimizer's name points into a file, as `my_rules.py:Mine` does."""
    return ":" in text or text.lower().endswith(".py")


def find(reference: str) -> tuple[str, Any]:
    """The name after the colon, and what the file before it defines under that name."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{reference!r} must name a file and what is in it, as my_rules.py:Mine")
    module = load(Path(file))
    if not hasattr(module, name):
        raise ValueError(f"{file} defines no {name}")
    return name, getattr(module, name)
