"""Batches of matrix learners: stacks of blocks, their products, and sharing them among ranks."""
