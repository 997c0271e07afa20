"""Let a sweep's temporaries share memory, where one is last read before the next is written."""

from collections import defaultdict

from olu.compile.names import Name
from olu.compile.schedule.stages import Sweep
from olu.kernels.axes import Axes

Slot = tuple[Axes, str, int]
"""A domain, a dtype, and a number among the slots of those."""


def slots(sweep: Sweep) -> dict[Name, Slot]:
    """A pass may write where it reads, coordinate by coordinate. A call may not."""
    events: list[tuple[list[Name], list[Name], bool]] = []
    for stage in sweep.stages:
        for _, program, _ in stage.passes:
            events.append(([a.name for a in program.reads], [a.name for a in program.writes], True))
        for call in stage.calls:
            events.append(([o.name for o in call.operands], [o.name for o in call.results], False))
    last = {name: at for at, (reads, writes, _) in enumerate(events) for name in (*reads, *writes)}

    found: dict[Name, Slot] = {}
    free, made = defaultdict(list), defaultdict[tuple, int](int)
    for at, (reads, writes, in_place) in enumerate(events):
        ending = [name for name in dict.fromkeys(reads) if name in found and last[name] == at]
        for name in ending if in_place else ():
            free[sweep.temporaries[name]].append(found[name])
        for name in filter(sweep.temporaries.__contains__, writes):
            kind = sweep.temporaries[name]
            made[kind] += not free[kind]
            found[name] = free[kind].pop() if free[kind] else (*kind, made[kind])
        for name in () if in_place else ending:
            free[sweep.temporaries[name]].append(found[name])
    return found
