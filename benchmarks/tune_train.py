"""Check the learning rates of `olu train`, by the search of `olu.compare` over the rate alone.

The search draws other batches than `olu train` does. So the last two columns, which are that
command's losses on seed 1 at the rate found and at the one in its table, are fresh trials.
"""

import argparse

from olu import tuning
from olu.experiments import language, optimizers


def loss(name, lr, steps):
    return language.train(optimizers.factory(name, lr), steps=steps, seed=1, evaluations=1).loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=optimizers.LEARNERS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    print("| Optimizer | Found | In the table | Loss, found | Loss, table |\n|---|---|---|---|---|")
    for name in options.names:
        learner, listed, _ = optimizers.choice(name)
        contender = tuning.Contender(learner, tune=False, lr=tuning.Range(1e-6, 1e3))
        found = tuning.tune(language.task(), contender, steps=options.steps, trials=options.trials)
        rates = found["lr"], listed
        losses = [f"{loss(name, lr, options.steps):.3f}" for lr in rates]
        print(f"| {' | '.join(map(str, [name, *rates, *losses]))} |", flush=True)
