"""Leave out calls that cannot change a result. Each is a pass over memory, unlike in a kernel."""

import math
from collections.abc import Set

from olu.kernels.program import Instruction, Program, constant_value


def shortened(
    program: Program, ones: Set[int], positive: Set[int]
) -> tuple[list[Instruction], list[int]]:
    """The instructions, and for each the position that now has its value.

    The scalars at the positions in `ones` are 1, and those in `positive` are normal and above 0.
    """
    new, place = list[Instruction](), list[int]()

    def is_constant(at: int, value: float) -> bool:
        return new[at].op == "constant" and constant_value(new[at].dtype, new[at].value) == value

    def is_never_zero(at: int) -> bool:
        op, _, args, _ = new[at]
        is_size = any(new[arg].op in ("sqrt", "abs") for arg in args)
        return op == "add" and is_size and not positive.isdisjoint(args)

    for at, instruction in enumerate(program.instructions):
        op, args = instruction.op, tuple(place[arg] for arg in instruction.args)
        same = at
        if op == "multiply" and not ones.isdisjoint(args):
            same = args[args[0] in ones]
        elif op == "where":
            (test, _, sides, _), x = new[args[0]], args[1]
            if test == "equal" and is_never_zero(sides[0]) and is_constant(sides[1], 0):
                same = args[2]  # as in a division by sqrt(v) + eps
            elif test == "less" and is_constant(sides[1], math.inf) and is_constant(args[2], 0):
                is_own = (new[sides[0]].op, new[sides[0]].args) == ("abs", (x,))
                op, args = ("finite", (x,)) if is_own else (op, args)  # as in weight decay
        new.append(instruction._replace(op=op, args=args))
        place.append(same)
    return new, place
