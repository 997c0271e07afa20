"""The tables through which kernels reach tensors, and the checks that keep them true."""
