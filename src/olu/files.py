"""Write a result whole, or not at all."""

import os
import secrets
from pathlib import Path


def write_atomically(path: str | os.PathLike, content: str | bytes) -> None:
    """Replace `path` in one move, so that a failure leaves what was there. Text is UTF-8."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not an ordinary file")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".olu-{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def prepare_folder(folder: Path) -> None:
    """Find out now, and not after the training, that the results cannot be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write in the folder {folder}")
