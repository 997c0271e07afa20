"""Run the step: plan it, check the addresses that it writes through, and launch its kernels."""
