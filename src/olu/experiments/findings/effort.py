"""How much work a finding may do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.progress import track


@dataclass(frozen=True)
class Effort:
    """`full` adds the long streams and the runs on text, which take minutes."""

    full: bool = False

    def each[T](self, items: Sequence[T], label: str) -> Iterable[T]:
        """The items, with a progress bar if the work is long."""
        return track(items, label, console=Console(stderr=True)) if self.full else items
