"""Cut a program in two, after its square roots.

A processor overlaps the work on several vectors only as far as its scheduler can hold the waiting
instructions, and one long chain fills it. Running the first pass over many vectors before the
second begins halves the waits, and the constants that must be in registers. More cuts gain nothing.
"""

from typing import NamedTuple

from olu.kernels.program import Program


class Pass(NamedTuple):
    """Positions in a program's instructions."""

    takes: list[int]  # the values that the pass before has left
    computes: list[int]


def whole(program: Program) -> list[Pass]:
    return [Pass([], list(range(len(program.instructions))))]


def split(program: Program) -> list[Pass]:
    """Two passes, or one if there is no root. The last has all the results."""
    instructions, shared = program.instructions, set[int]()
    for at, (op, _, args, _) in enumerate(instructions):
        if op in ("constant", "scalar") or (args and shared.issuperset(args)):
            shared.add(at)
    roots = [at for at, i in enumerate(instructions) if i.op == "sqrt" and at not in shared]
    early = program.needed_for(*roots)
    # Inputs and shared values are cheaper to get again than to keep. So are conditions.
    kept = {at for at in early if instructions[at].args and instructions[at].dtype != "bool"}
    kept -= shared
    late = program.needed_for(*(at for *_, at in program.stores + program.reductions), given=kept)
    second = Pass([at for at in late if at in kept], [at for at in late if at not in kept])
    return [Pass([], early), second] if roots else whole(program)
