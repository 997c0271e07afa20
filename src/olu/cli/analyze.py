"""`olu analyze`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from olu.files import require_writable

_READING = "Reading the file"


def analyze(
    file: Annotated[
        Path,
        typer.Argument(help="A monitor's log, or gradients as .npy, .npz or .csv, a row a round."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="Write a page: to this .html file, or to index.html in this folder."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    beta: Annotated[
        list[float] | None,
        typer.Option(help="A beta to try. Repeat it.", show_default="1 - 2^-k for k = 1 to 14"),
    ] = None,
    path: Annotated[
        float | None,
        typer.Option(
            help="The comparator's path length a coordinate.", show_default="sqrt(rounds)"
        ),
    ] = None,
    use: Annotated[
        list[str] | None,
        typer.Option(
            help="Read only this column or array: a name, a number from 1, or a range such as 2-9. "
            "Repeat it.",
            rich_help_panel=_READING,
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Leave out this column or array. Repeat it.", rich_help_panel=_READING),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether a first row of numbers is a header.", rich_help_panel=_READING),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark: . or ,", rich_help_panel=_READING)
    ] = None,
    newest_first: Annotated[
        bool | None,
        typer.Option(
            "--newest-first/--oldest-first",
            help="How the rows stand.",
            show_default="by the steps or dates",
            rich_help_panel=_READING,
        ),
    ] = None,
) -> None:
    """Play learners on your gradients: which does best, at which beta, and how near its bound.

    Given a monitor's log, show where the loss went.
    """
    from olu.analysis.comparison import BETAS, checked_betas
    from olu.analysis.reading import read_gradients
    from olu.analysis.training.log import is_log
    from olu.report import gradients

    betas = checked_betas(beta or BETAS)
    if out is not None:
        out = _page_path(out)
        require_writable(out.parent)
    if is_log(file):
        if use or ignore or decimal or header is not None or newest_first is not None:
            raise ValueError(f"{file} is a monitor's log, which takes no options for reading")
        result = gradients.analyze(file, betas=beta or BETAS, path=path)
    else:
        read = read_gradients(
            file,
            use=use or (),
            ignore=ignore or (),
            header=header,
            decimal=decimal,
            newest_first=newest_first,
        )
        if read.left_out:
            typer.echo(f"Left out, as not gradients: {', '.join(read.left_out)}", err=True)
        result = gradients.analyze(read.values, betas=betas, path=path)
    if out is not None:
        result.save(out)
        typer.echo(f"Wrote {out}", err=True)
    typer.echo(json.dumps(result.to_dict(), indent=2, allow_nan=False) if as_json else str(result))


def _page_path(out: Path) -> Path:
    if out.suffix.lower() in (".html", ".htm") and not out.is_dir():
        return out
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out {out} would overwrite a file that is not a page: end it in .html")
    return out / "index.html"
