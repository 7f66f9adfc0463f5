"""f32 attention at the default precision is as accurate as if its operands were rounded to TF32."""

import jax
import jax.numpy as jnp
import numpy as np
from attentions import inputs, with_gradient
from support import TARGETS, run

GPU = TARGETS[-2:][0]  # an emulated one, or a real one
# Rounding gives errors of 4e-5 in the output and 6e-4 in the gradients. Truncation gives 7e-4 and 2e-3.
BOUNDS = [1.5e-4, 1e-3, 1e-3, 1e-3]


def attention(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q / 8, k)), v)


def test_tf32_products_have_no_bias():
    function, args = jax.jit(with_gradient(attention)), inputs(1, 64, 128, 1, 64)
    args[2] += 2
    with jax.default_matmul_precision("highest"):
        expected = jax.tree.leaves(function(*args))
    for ours, theirs, bound in zip(run(function.lower(*args), args, GPU), expected, BOUNDS, strict=True):
        assert np.linalg.norm(ours - theirs) <= bound * np.linalg.norm(theirs)
