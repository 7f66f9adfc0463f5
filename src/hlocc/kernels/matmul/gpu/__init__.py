"""The GPU kernels of matrix products."""
