"""One thing that is wrong with a run."""

from typing import NamedTuple


class Finding(NamedTuple):
    kind: str
    layers: list[str]  # empty for the whole model
    text: str
