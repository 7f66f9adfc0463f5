"""Kernels that users wrote, in Pallas or Triton, and that arrive as Triton IR."""
