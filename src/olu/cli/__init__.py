"""The `olu` command. Each subcommand's module imports its heavy libraries only when it runs."""

import re

import typer

from olu.cli.analyze import analyze
from olu.cli.compare import compare
from olu.cli.options import Command
from olu.cli.paper import paper
from olu.cli.train import train

# How torch, C++ and the loader of shared libraries say it, with no MemoryError.
_NO_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|bad_alloc|failed to map segment", re.IGNORECASE
)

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
    """Run a command. Bad input, or too little memory, ends in one line and exit status 2."""
    try:
        app()
    except Exception as error:
        if (cause := _shortage(error)) is not None:
            message = f"out of memory{cause}. Give it a smaller input, or allow it more memory"
        elif isinstance(error, ValueError | OSError):
            message = str(error)
        else:
            raise
    else:
        return
    # Only here have the traceback's frames let go of what filled the memory.
    typer.echo(f"olu: {message}", err=True)
    raise SystemExit(2)


def _shortage(error: BaseException | None) -> str | None:
    """What ran out of memory, if anything did. Libraries wrap it in errors of their own."""
    while error is not None:
        text = " ".join(str(error).split())
        worded = not isinstance(error, ValueError) and _NO_MEMORY.search(text)
        if worded or isinstance(error, MemoryError):
            return f" ({text[:200]})" if text else ""
        error = error.__cause__ or error.__context__
    return None
