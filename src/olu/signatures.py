"""The signatures of users' functions, whose annotations may name what only type checkers import."""

import inspect
import sys
from collections.abc import Callable


def signature(function: Callable) -> inspect.Signature:
    if sys.version_info < (3, 14):  # a GPU node's own Python, under `make gpu`
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.STRING)
