"""Every exported learner with its defaults, by how much its rule sees."""

import olu
from olu.compile.rules.tracing import trace

EVERY = [getattr(olu, name)() for name in olu.learners.__all__ if not name.endswith("Learner")]
ON_COORDINATES = [learner for learner in EVERY if trace(learner).needs_only_losses]
ON_MATRICES = [learner for learner in EVERY if isinstance(learner, olu.MatrixLearner)]
ON_TENSORS = [learner for learner in EVERY if learner not in (*ON_COORDINATES, *ON_MATRICES)]


def name_of(learner):
    return type(learner).__name__
