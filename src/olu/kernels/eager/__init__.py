"""The back end for other devices, such as MPS, and for CUDA without Triton: plain torch calls."""
