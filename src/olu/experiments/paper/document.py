"""Run every section, and write `index.html` and `claims.json`."""

import collections
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from olu.experiments.paper import opening
from olu.experiments.paper.claims import Check, Claim
from olu.experiments.paper.sections import (
    conversion,
    disguise,
    hinge,
    optimization,
    rates,
    theorems,
)
from olu.files import write_atomically
from olu.report.page import Badge, Block, Formula, Link, Note, Page, Section, Table, show

SECTIONS = [disguise, theorems, conversion, rates, optimization, hinge]

Chapters = dict[str, list[Claim]]

_HOLDS, _FAILS = Badge("holds", "good"), Badge("fails", "bad")
_CORRECTED = {
    "misprint": Badge("misprint", "info"),
    "substance": Badge("change of substance", "warn"),
}


def check(on_claim: Callable[[Claim], None] = lambda claim: None) -> Chapters:
    """Every claim, under its section's title. `on_claim` sees each as soon as it is decided."""
    chapters: Chapters = {}
    for section in SECTIONS:
        for claim in section.claims():
            chapters.setdefault(section.TITLE, []).append(claim)
            on_claim(claim)
    return chapters


def write(chapters: Chapters, folder: Path, appendix: Sequence[Section] = ()) -> None:
    """Write both files. The `appendix` follows the claims on the page, and is not in the JSON."""
    claims = [claim for chapter in chapters.values() for claim in chapter]
    sections = [
        Section(title, [_card(claim) for claim in chapter], f"part-{number}")
        for number, (title, chapter) in enumerate(chapters.items(), 1)
    ]
    citation = Note("The paper:", opening.CITATION, "plain")
    blocks: list[Block] = [citation, *opening.sections(), _overview(claims), *sections, *appendix]
    page = Page(opening.TITLE, opening.LEAD, blocks).html()
    listing = json.dumps([claim.to_dict() for claim in claims], indent=2, allow_nan=False)
    write_atomically(folder / "index.html", page)
    write_atomically(folder / "claims.json", listing + "\n")


def verdict(claim: Claim) -> Badge:
    if not claim.holds:
        return _FAILS
    return _CORRECTED[claim.correction.kind] if claim.correction else _HOLDS


def summary(claims: Sequence[Claim]) -> str:
    count = collections.Counter(map(verdict, claims))
    return (
        f"Of {len(claims)} claims, {count[_HOLDS]} hold as printed, "
        f"{count[_CORRECTED['misprint']]} once a misprint is mended, and "
        f"{count[_CORRECTED['substance']]} after a change of substance. "
        f"{count[_FAILS] or 'None'} fail."
    )


def _overview(claims: Sequence[Claim]) -> Section:
    meanings = [
        [_HOLDS, "It holds as printed."],
        [_CORRECTED["misprint"], "It holds once an index, a sign or a constant is mended."],
        [_CORRECTED["substance"], "It holds with another assumption, conclusion or step of proof."],
    ]
    rows = [[Link(claim.place, claim.id), claim.statement, verdict(claim)] for claim in claims]
    blocks: list[Block] = [
        f"{summary(claims)} Each is put to a computation below, which can refute a theorem but "
        "not prove one. Places and equation numbers are the paper's.",
        Table(["Verdict", "Meaning"], meanings),
        Table(["Place", "Claim", "Verdict"], rows),
    ]
    return Section("The claims, checked", blocks, "claims")


def _card(claim: Claim) -> Section:
    blocks: list[Block] = [*map(Formula, claim.formulas), claim.method]
    blocks.append(_table("Check", claim.checks))
    if fix := claim.correction:
        tone = _CORRECTED[fix.kind].tone
        blocks += [Note("As printed:", fix.printed, tone), Note("Corrected:", fix.corrected, tone)]
        blocks.append(_table("Counterexample to what is printed", fix.counterexample))
    title = f"{claim.place}: {claim.statement}"
    return Section(title, [*blocks, *claim.exhibits], claim.id, verdict(claim))


def _table(heading: str, checks: Sequence[Check]) -> Table:
    rows = [
        [
            c.name,
            float(c.value),
            _interval(c),
            Badge("yes", "good") if c.passed else Badge("no", "bad"),
        ]
        for c in checks
    ]
    return Table([heading, "Measured", "Must be", "Met"], rows)


def _interval(check: Check) -> str:
    low, high = show(check.low), show(check.high)
    if math.isinf(check.low):
        text = f"≤ {high}"
    elif math.isinf(check.high):
        text = f"≥ {low}"
    else:
        text = low if low == high else f"{low} to {high}"
    return text.replace(" ", "\N{NO-BREAK SPACE}")
