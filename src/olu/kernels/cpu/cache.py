"""Compile with Numba, through its cache on disk. A damaged file there is rebuilt."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback, registry

PROCESSOR: tuple[str, str, str] = registry.cpu_target.target_context.codegen().magic_tuple()
"""The triple, name and features that Numba compiles for. `NUMBA_CPU_NAME` can change them."""


def njit(function: Callable, **options: Any) -> Any:
    """`numba.njit`, cached."""
    return _cached(numba.njit(function, **options), function)


def cfunc(function: Callable, signature: Any) -> Any:
    """`numba.cfunc`, cached."""
    compiled = ccallback.CFunc(function, (signature.args, signature.return_type), {}, {})
    _cached(compiled, function).compile()
    return compiled


def _cached(compiled: Any, function: Callable) -> Any:
    with contextlib.suppress(RuntimeError):  # no cache folder can be written
        cache = caching.FunctionCache(function)
        cache._cache_file.__class__ = _CheckedFiles
        compiled._cache = cache
    return compiled


class _CheckedFiles(caching.IndexDataCacheFile):
    """Each file ends in a digest of the rest. Numba would load garbled machine code, and crash."""

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end a run
            super().save(key, data)

    def _load_index(self) -> dict:
        return super()._load_index() if _is_whole(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_whole(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        yield (content := io.BytesIO())
        with super()._open_for_write(filepath) as file:
            file.write(content.getvalue() + hashlib.sha256(content.getvalue()).digest())


def _is_whole(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
