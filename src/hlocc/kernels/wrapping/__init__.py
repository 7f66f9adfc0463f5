"""Prologues and epilogues for the kernels of any op that its family lists as `wrappable`."""
