"""The `olu` command. Each subcommand's module imports its heavy libraries only when it runs."""

import typer

from olu.cli.analyze import analyze
from olu.cli.compare import compare
from olu.cli.options import Command
from olu.cli.paper import paper
from olu.cli.train import train

app = typer.Typer(
    help="Optimizers as online learners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    callback=lambda: None,  # keeps the subcommand's name required
)
for command in (train, compare, paper, analyze):
    app.command(cls=Command)(command)


def main() -> None:
    """Run the command line. Bad input ends in one line on standard error and exit status 2."""
    try:
        app()
    except (ValueError, OSError) as error:
        typer.echo(f"olu: {error}", err=True)
        raise SystemExit(2) from None
