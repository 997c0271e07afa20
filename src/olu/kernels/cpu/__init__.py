"""The CPU back end: explicit LLVM vectors, compiled and cached by Numba."""
