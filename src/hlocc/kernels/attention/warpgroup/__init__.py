"""Attention and its gradients on Hopper's asynchronous engines, in the kernel language.

A block is one warpgroup, which owns one or two strips of rows (or of keys). Several blocks share a compute unit, so
one weighs its scores while the matrix unit works for another. Triton's pipelining cannot do that at these sizes: it
needs one more stage of LDS, or asks for each tile just as it is needed.

The logits are those of `gpu.py` to the last bit, since a kernel of either kind may use the maxima that the other saved.
"""
