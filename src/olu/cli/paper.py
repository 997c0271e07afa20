"""`olu paper`."""

from pathlib import Path
from typing import Annotated

import typer

from olu.files import require_writable

_COLORS = {"good": "green", "info": "blue", "warn": "yellow", "bad": "red"}
_OUT = Path("out")


def paper(
    out: Annotated[Path, typer.Option(help="The folder for index.html and claims.json.")] = _OUT,
    full: Annotated[
        bool, typer.Option("--full", help="Add the findings that take minutes to measure.")
    ] = False,
) -> None:
    """Check each claim of the paper by computation. The exit status is 1 if any fails."""
    require_writable(out)
    from olu.experiments.findings.chapter import chapter as findings
    from olu.experiments.paper import document, matrices

    def report(claim: document.Claim) -> None:
        badge = document.verdict(claim)
        verdict = typer.style(f"{badge.text:<19}", fg=_COLORS[badge.tone])
        typer.echo(f"{verdict}  {claim.place}")
        for check in claim.evidence:
            if not check.passed:
                typer.echo(f"    {check.to_dict()}")

    chapters = document.check(report)
    document.write(chapters, out, [matrices.chapter(), findings(full)])
    claims = [claim for chapter in chapters.values() for claim in chapter]
    typer.echo(
        f"\n{document.summary(claims)}\nWrote {out / 'index.html'} and {out / 'claims.json'}"
    )
    if not all(claim.holds for claim in claims):
        raise typer.Exit(1)
