"""Ways to keep keys and values. Each takes an array of [batch, keys, depth] and a generator of random numbers.

It gives the arrays that store it, and a function of those that gives it back, perhaps with less precision.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _among_others(x, rng, axis, count, position):
    """A stack with `x` at `position` of a new axis, and NaN or noise elsewhere."""
    others = np.full_like(x, np.nan) if jnp.issubdtype(x.dtype, jnp.floating) else rng.permuted(x)
    return np.stack([x if n == position else others for n in range(count)], axis)


def dense(x, rng):
    return (x,), lambda x: x


def layer(x, rng):
    """A start past the end is clamped."""
    position = rng.integers(3)
    return (
        _among_others(x, rng, 0, 3, position),
        np.int32(70 if position == 2 else position),
    ), lambda c, i: c[i]


def keys_outermost(x, rng):
    stack = _among_others(x.swapaxes(0, 1), rng, 1, 3, 1)
    return (stack, np.int32(-2)), lambda stack, i: stack[:, i].swapaxes(0, 1)


def window(x, rng):
    start, keys = rng.integers(6), x.shape[1]
    padded = np.pad(x, ((0, 0), (start, 5 - start), (0, 0)), mode="edge")
    return (padded, np.uint32(start)), lambda c, start: jax.lax.dynamic_slice_in_dim(c, start, keys, 1)


def _pages(x, rng):
    """A pool of shuffled pages, and each sequence's table."""
    batch, keys, depth = x.shape
    size = next(size for size in (16, 10, 2, 1) if keys % size == 0)
    table = rng.permutation(batch * keys // size).astype(np.int32)
    return x.reshape(-1, size, depth)[np.argsort(table)], table.reshape(batch, -1)


def paged(x, rng):
    return _pages(x, rng), lambda pool, table: pool[table].reshape(x.shape)


def paged_layer(x, rng):
    pool, table = _pages(x, rng)
    stored = _among_others(pool, rng, 0, 2, 1), np.int32(1), table - len(pool)
    return stored, lambda pool, i, table: pool[i, table].reshape(x.shape)


def _quantized(dtype, largest, keep):
    def store(x, rng):
        wide = x.astype(float)
        scales = 2.0 ** np.ceil(np.log2(np.abs(wide).max(-1, keepdims=True) / largest))
        codes = wide / scales
        codes, read = keep((np.round(codes) if dtype is np.int8 else codes).astype(dtype), rng)
        return (scales.astype(x.dtype), *codes), lambda scales, *codes: read(*codes).astype(x.dtype) * scales

    return store


CACHES = {
    "dense": dense,
    "layer": layer,
    "keys outermost": keys_outermost,
    "window": window,
    "paged": paged,
    "paged layer": paged_layer,
    "int8": _quantized(np.int8, 127, dense),
    "paged int8": _quantized(np.int8, 127, paged_layer),
    "fp8 layer": _quantized(jnp.float8_e4m3fn, 448, layer),
}
