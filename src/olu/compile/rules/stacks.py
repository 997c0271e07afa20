"""A rule's round on one NumPy or JAX array of matrices, which it cuts into stacks of blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

from olu.compile.names import GRADIENT, WEIGHT, Name
from olu.compile.rules import blocks
from olu.compile.rules.arrays import Inputs
from olu.compile.rules.rule import Rule
from olu.compile.rules.tracing import Variants, initial_values, sizes_of
from olu.learners import Learner

State = Sequence[Mapping[str, Any]]
"""For each stack, its fields."""


class Stacks:
    """For arrays of one shape. A rule that sees no matrix gets the array as it is."""

    def __init__(
        self, learner: Learner, variants: Variants, start: Mapping[str, Any], shape: tuple[int, ...]
    ) -> None:
        self._start = start
        self._cut, self.shapes, self.rules = [], [shape], [variants.get(learner)]
        if self.rules[0].is_matrix:
            self._cut = blocks.regions(learner, *shape[-2:])
            self.shapes = [(*shape[:-2], *map(len, region), *region.shape) for region in self._cut]
            self.rules = [variants.get(learner, region.shape) for region in self._cut]

    def initial(self) -> State:
        """Every field, as a number or a NumPy array."""
        sizes = [region.shape for region in self._cut] or [(0, 0)]
        return self.filled([initial_values(self._start, shape) for shape in sizes])

    def filled(self, state: State) -> State:
        """With each field in its own shape. A rule may give a plain number for an array."""
        return [
            {field: rule.filled(field, value, shape) for field, value in own.items()}
            for own, rule, shape in zip(state, self.rules, self.shapes, strict=True)
        ]

    def inputs(self, state: State, loss: Any, weight: Any, numbers: Inputs) -> list[Inputs]:
        found: list[Inputs] = []
        for at, own in enumerate(state):
            arrays = {GRADIENT: loss, WEIGHT: weight}
            if self._cut:
                arrays = {k: blocks.stacked(x, self._cut[at]) for k, x in arrays.items()}
                arrays |= sizes_of(self._cut[at].shape)
            found.append({**numbers, **arrays, **{Name("state", k): v for k, v in own.items()}})
        return found

    def joined(self, played: Sequence[Any], library: Any) -> Any:
        whole = list(map(library.broadcast_to, played, self.shapes))
        return blocks.joined(whole, self._cut) if self._cut else whole[0]


def play_round(rules: Sequence[Rule], tensors: Sequence[Inputs]) -> list[tuple[dict, Any]]:
    """`Rule.round`, where each tensor has its own variant of the rule."""
    results: dict[int, tuple[dict, Any]] = {}
    for rule in dict.fromkeys(rules):
        places = [at for at, own in enumerate(rules) if own is rule]
        results.update(zip(places, rule.round([tensors[at] for at in places]), strict=True))
    return [results[at] for at in range(len(rules))]
