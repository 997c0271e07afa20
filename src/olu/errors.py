"""Word an error that a user's code raised."""

import textwrap


def one_line(error: BaseException) -> str:
    """Its type and its message, cut to fit a table's note or a terminal.

    >>> one_line(KeyError("lr"))
    "KeyError: 'lr'"
    """
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600, placeholder=" ...")
