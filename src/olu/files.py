"""Write a result whole, or not at all."""

import os
import secrets
import tempfile
from pathlib import Path


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work, if results cannot go in `folder`. Nothing is made."""
    nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        action = "write in" if nearest == folder and folder.is_dir() else "make"
        raise ValueError(f"cannot {action} the folder {folder}: {error.strerror}") from None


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
