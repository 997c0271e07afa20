"""The weights and buffers to evaluate."""
