"""Say which run is under way, on standard error."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

QUIET_SECONDS = 5  # between lines, where they cannot be redrawn


@contextlib.contextmanager
def progress_line(hidden: bool) -> Iterator[Callable[[str, str], None]]:
    """Yields `tell(label, error)`. A terminal gets one line redrawn, a log or notebook a few."""
    console = Console(stderr=True, quiet=hidden, force_jupyter=False, highlight=False)
    start, printed = time.monotonic(), -math.inf
    errors: set[tuple[str, str]] = set()
    redraws = console.is_interactive and not hidden
    # It draws only between runs, since a drawing thread would disturb the timing.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def tell(label: str, error: str) -> None:
        nonlocal printed
        minutes, seconds = divmod(int((now := time.monotonic()) - start), 60)
        line = f"{minutes}:{seconds:02} {label}"
        if error:
            if (kind := (label.rpartition(":")[0], error.partition(":")[0])) not in errors:
                errors.add(kind)
                console.out(f"{line} raised {error}")
        elif redraws:
            live.update(Text(line), refresh=True)
        elif now - printed >= QUIET_SECONDS:
            printed = now
            console.out(line)

    with live if redraws else contextlib.nullcontext():
        yield tell
