"""The claims, a file for each part of the paper."""
