"""Recurrent layers as one persistent GPU kernel, which keeps the weights and the state in registers."""
