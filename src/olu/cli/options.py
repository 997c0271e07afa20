"""How the commands read their options."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Refuses an option that takes one value and is given two, where the last would win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise ValueError(f"{option.opts[0]} takes one value, but is given {count} times")
        return super().parse_args(ctx, args)
