"""Many steps with a zero gradient, as one."""
