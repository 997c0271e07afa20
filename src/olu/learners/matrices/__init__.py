"""Rules that see a matrix."""
