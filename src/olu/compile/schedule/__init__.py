"""From the graphs of a step to its kernels and products, in order."""
