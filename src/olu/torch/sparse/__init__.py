"""Sparse gradients and lazy tables. They plug into the engine as a kind of batch."""
