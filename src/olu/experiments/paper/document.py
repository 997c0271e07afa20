"""Run every section, and write `index.html` and `claims.json`."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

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
    overview = Table(
        ["Place", "Claim", "Verdict"],
        [[Link(claim.place, claim.id), claim.statement, verdict(claim)] for claim in claims],
    )
    sections = [
        Section(title, [_card(claim) for claim in chapter], f"part-{number}")
        for number, (title, chapter) in enumerate(chapters.items(), 1)
    ]
    lead = (
        "Each statement of “Understanding Adam Optimizer via Online Learning of Updates: Adam is "
        f"FTRL in Disguise”, put to a computation. {summary(claims)} A computation can refute a "
        "theorem, but not prove one."
    )
    page = Page("Adam is FTRL in disguise, checked", lead, [overview, *sections, *appendix]).html()
    listing = json.dumps([claim.to_dict() for claim in claims], indent=2, allow_nan=False)
    write_atomically(folder / "index.html", page)
    write_atomically(folder / "claims.json", listing + "\n")


def verdict(claim: Claim) -> Badge:
    if not claim.holds:
        return Badge("fails", "bad")
    return Badge("holds, corrected", "warn") if claim.correction else Badge("holds", "good")


def summary(claims: Sequence[Claim]) -> str:
    held = [claim for claim in claims if claim.holds]
    corrected = sum(claim.correction is not None for claim in held)
    return (
        f"Of {len(claims)} claims, {len(held) - corrected} hold as printed, {corrected} hold once "
        f"corrected, and {len(claims) - len(held) or 'none'} fail."
    )


def _card(claim: Claim) -> Section:
    blocks: list[Block] = [*map(Formula, claim.formulas), claim.method]
    blocks.append(_table("Check", claim.checks))
    if fix := claim.correction:
        blocks += [Note("As printed:", fix.printed), Note("Corrected:", fix.corrected)]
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
