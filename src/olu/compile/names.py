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
        "temporary",  # a stack of matrices between a pass and a product
        "identity",  # a matrix of ones and zeros, by the name of its size
    ]
    key: Hashable


WEIGHT, GRADIENT = Name("tensor", "weight"), Name("tensor", "gradient")
PRESENT = Name("tensor", "present")  # not 0 if it has a gradient in this step
OFFSET = Name("tensor", "offset")  # of this process's shard in the whole
SIZE = Name("tensor", "size")  # over all shards
IS_FIRST = Name("tensor", "is first")  # 1 on one of the processes that hold its shards, else 0
LR, WEIGHT_DECAY = Name("option", "lr"), Name("option", "weight_decay")
SQUARES = Name("overall", ("sum", "gradient"))
LOSS_SCALE, FOUND_INF = Name("overall", "loss scale"), Name("overall", "found inf")
