"""The CUDA back end: generated Triton source."""
