"""Temporal blocking: a GPU takes a tile of a grid through several time steps of a stencil, in registers."""
