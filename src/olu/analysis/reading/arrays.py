"""NumPy's `.npy` and `.npz` files. An array's header is read apart, and nothing is unpickled."""

import contextlib
import functools
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

# What zipfile raises for bad bytes, which can also send a seek astray or claim a password.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeDecodeError


class DamageError(ValueError):
    """The bytes are not a zip archive, or fail its checksum."""


class Stored:
    """An array of `size` bytes that is still on disk. `name` is what errors call it."""

    def __init__(self, name: str, size: int, open: Callable[[], IO[bytes]]) -> None:
        self.name, self.size, self._open = name, size, open

    @classmethod
    def at(cls, path: Path) -> "Stored":
        """The array in an `.npy` file."""
        return cls("array", path.stat().st_size, lambda: path.open("rb"))

    def header(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the type."""
        with self._open() as stream:
            return self._header(stream)

    def read(self) -> np.ndarray:
        with self._open() as stream:
            shape, dtype = self._header(stream)
            # So a false header claims no memory, and a member is read up to its checksum.
            spare = self.size - stream.tell() - math.prod(shape) * dtype.itemsize
            if spare < 0:
                raise ValueError(f"{self.name} was not fully written: it lacks {-spare:,} bytes")
            if spare > 0:
                raise ValueError(
                    f"{self.name} is followed by {spare:,} more bytes, as when several arrays are "
                    "saved to one open file. Stack them, and save once"
                )
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)

    def _header(self, stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
        try:
            old = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, _, dtype = read(stream)
        except (ValueError, TokenError, SyntaxError):
            raise ValueError(
                f"{self.name} is not in NumPy's format, and pickles are never loaded"
            ) from None
        if dtype.hasobject:
            raise ValueError(
                f"{self.name} holds pickled objects, which are never loaded. Ragged rows cause "
                "this: save one array of numbers"
            )
        return shape, dtype


@contextlib.contextmanager
def open_archive(path: str | os.PathLike) -> Iterator[dict[str, Stored]]:
    """The arrays of an `.npz` file, by name. Bad bytes met inside the block raise `DamageError`."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                yield {
                    name: Stored(repr(name), m.file_size, functools.partial(archive.open, m))
                    for name, m in members.items()
                }
        except _DAMAGE as error:
            raise DamageError(str(error) or "it ends too soon") from None
