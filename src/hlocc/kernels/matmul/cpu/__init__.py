"""The CPU kernels of matrix products."""
