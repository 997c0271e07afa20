"""From a learner to its rule: graphs, which also run on NumPy and JAX arrays."""
