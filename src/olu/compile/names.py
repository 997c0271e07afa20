"""The names of a program's inputs and outputs."""

from collections.abc import Hashable
from typing import Literal, NamedTuple


class Name(NamedTuple):
    """Where a value comes from, and which of that source's values it is."""

    source: Literal[
        "state",  # a key of the parameter's state
        "setting",  # a float of the learner
        "option",  # a float of `Options`
        "tensor",  # something else that belongs to the parameter
        "overall",  # a number that all parameters share
        "output",  # a result for each parameter
        "hoisted",  # a scalar that a head computes for a pass
        "partial",  # a reduction's result for each job
        "total",  # and for each tensor
    ]
    key: Hashable


WEIGHT, GRADIENT = Name("tensor", "weight"), Name("tensor", "gradient")
PRESENT = Name("tensor", "present")  # not 0 if it has a gradient in this step
OFFSET = Name("tensor", "offset")  # of this process's shard in the whole
LR = Name("option", "lr")
SQUARES = Name("overall", ("sum", "gradient"))
LOSS_SCALE, FOUND_INF = Name("overall", "loss scale"), Name("overall", "found inf")
