"""A page is sections of blocks. Every string is escaped, and the page loads nothing.

>>> page = Page("Runs", "Two of them.", [Section("Loss", [Table(["Run", "Loss"], [["<a>", 0.5]])])])
>>> "&lt;a&gt;" in page.html()
True
"""

import base64
import functools
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jinja2

from olu.files import write_atomically

type Tone = Literal["good", "info", "warn", "bad", "plain"]


@dataclass(frozen=True)
class Badge:
    """A short coloured label, for a section's heading or a table's cell."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Link:
    """A table's cell that leads to the section with this `anchor`."""

    text: str
    anchor: str


@dataclass(frozen=True)
class Table:
    """Cells are text, numbers, badges or links. Rows numbered in `marked` stand out."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    marked: Sequence[int] = ()

    def is_numeric(self, column: int) -> bool:
        """Whether the column is set flush right."""
        return any(isinstance(row[column], numbers.Real) for row in self.rows)


@dataclass(frozen=True)
class Plot:
    """An SVG image, from `plots.embed`."""

    svg: bytes
    caption: str

    @property
    def source(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


@dataclass(frozen=True)
class Formula:
    """One line of TeX, in the subset that Matplotlib's mathtext sets. Never users' text."""

    tex: str

    @property
    def outline(self) -> Any:
        from olu.report.formulas import outline  # Only pages with formulas need Matplotlib.

        return outline(self.tex)


@dataclass(frozen=True)
class Note:
    """A paragraph set apart, with a bold opening."""

    title: str
    text: str
    tone: Tone = "warn"


@dataclass(frozen=True)
class Section:
    """A heading over blocks. A string is a paragraph, and a section in a section is a card.

    A top section with an `anchor` is listed at the head of the page.
    """

    title: str
    blocks: Sequence["Block"]
    anchor: str = ""
    badge: Badge | None = None


@dataclass(frozen=True)
class Details:
    """Blocks that are hidden until the reader opens them."""

    summary: str
    blocks: Sequence["Block"]


type Block = str | Table | Plot | Formula | Note | Section | Details


@dataclass(frozen=True)
class Page:
    """A title, an opening paragraph, and blocks."""

    title: str
    lead: str
    blocks: Sequence[Block]

    def html(self) -> str:
        """The whole document."""
        return _template().render(page=self, document=True)

    def _repr_html_(self) -> str:
        """For notebooks: the same content, with styles that touch nothing around it."""
        return _template().render(page=self, document=False)

    def save(self, path: str | os.PathLike) -> None:
        write_atomically(path, self.html())


def show(value: Any) -> str:
    """A cell as text. Floats get four significant digits, and large ones all their whole digits.

    >>> [show(x) for x in (12345, 0.123456, 12345.6, 3e-16, None)]
    ['12,345', '0.1235', '12,346', '3e-16', '']
    """
    if isinstance(value, numbers.Integral):
        return f"{int(value):,}"
    if isinstance(value, numbers.Real):
        number = float(value) + 0.0
        return f"{number:,.0f}" if 1e3 <= abs(number) < 1e9 else f"{number:.4g}"
    return "" if value is None else str(value)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("olu.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["show"] = show
    environment.tests["a"] = lambda value, kind: type(value).__name__ == kind
    return environment.get_template("page.html")
