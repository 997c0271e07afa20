"""What is measured of a step. Each formula serves traced values and torch tensors alike."""

import torch

from olu.compile.step import Traced
from olu.kernels.graph import reduce
from olu.ops import Value
from olu.step import update
from olu.torch.monitor.history import MAXIMA, TERMS


def of_gradient(gradient: Value) -> dict[str, Value]:
    return {"gradient_squares": gradient * gradient, "nonzero": gradient != 0}


def of_move(weight: Value, move: Value, slope: Value) -> dict[str, Value]:
    """`slope` has the sign of the gradient of what the optimizer minimises."""
    return {
        "update_squares": move * move,
        "weight_squares": weight * weight,
        "uphill": slope * move > 0,
    }


def in_kernel(traced: Traced) -> dict[str, Value]:
    """`TERMS` of this rank's shard, for the step's own kernel."""
    outcome, gradient = traced.outcome, traced.gradient
    slope = gradient * update.sign(traced.options)
    terms = of_gradient(gradient) | of_move(traced.given.weight, outcome.move, slope)
    terms |= {"unscale": traced.unscale, "ledger": gradient * outcome.last_move}
    terms["lr"] = traced.given.lr
    if traced.rule.is_ftrl:
        terms |= traced.rule.terms(outcome.state, traced.given)
    return {
        name: reduce("max" if name in MAXIMA else "sum", terms.get(name, 0.0), "shard")
        for name in TERMS
    }


def summed(terms: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Terms that were computed on tensors, as one number each."""
    return {
        name: term.count_nonzero() if term.dtype == torch.bool else term.sum()
        for name, term in terms.items()
    }
