"""Rules that see the weights, or sums over a tensor."""
