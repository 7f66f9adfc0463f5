"""Products of a [rows, 160] array with quantized weights, as people write them: the function, and the shapes of
the weights and their scales."""

import jax.numpy as jnp


def _product(spec, x, weights):
    return jnp.einsum(spec, x, weights, preferred_element_type=jnp.float32)


def _by_column(x, q, scale):
    return _product("mk,kn", x, q.astype(x.dtype) * scale)


def _by_row_of_transposed_weights(x, q, scale):
    return _product("mk,nk->nm", x, (q * scale.astype(jnp.float32)).astype(x.dtype))


def _by_group_with_zero_points(x, q, zero, scale):
    return _product("mk,kn", x, ((q.astype(x.dtype) - zero) * scale).reshape(160, -1))


def _by_group_of_transposed_weights(x, q, scale):
    return _product("mk,nk", x, q.astype(x.dtype) * jnp.repeat(scale, 80, axis=1))


def _by_one_number(x, q, scale):
    return _product("mk,kn", x, scale * q.astype(x.dtype) * 0.5)


QUANTIZED = {
    "by_column": (_by_column, [(160, 136), (136,)]),
    "by_row_of_transposed_weights": (_by_row_of_transposed_weights, [(131, 160), (131, 1)]),
    "by_group_with_zero_points": (_by_group_with_zero_points, [(5, 32, 144), (5, 1, 144), (144,)]),
    "by_group_of_transposed_weights": (_by_group_of_transposed_weights, [(128, 160), (128, 2)]),
    "by_one_number": (_by_one_number, [(160, 128), ()]),
}
