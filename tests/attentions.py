"""Attention as different people write it. Each takes q[b, n, h, d], and k and v of [b, m, h or fewer, d]."""

import jax
import jax.numpy as jnp
import numpy as np

from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def distance(q, k):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])


def causal(q, k, v):
    mask = jnp.tril(jnp.ones((q.shape[1], k.shape[1]), bool))
    return mix(jax.nn.softmax(jnp.where(mask, scores(q, k), -1e30)), v)


def library_grouped(q, k, v):
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)


def library_window_and_lengths(q, k, v):
    lengths = jnp.abs(k[:, 0, 0, 0] * 9).astype(jnp.int32) + 9
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, local_window_size=(20, 5))


def spelled_out(q, k, v):
    """The maximum is differentiated too."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    s = (q @ k.swapaxes(-1, -2)).astype(jnp.float32) / np.sqrt(q.shape[-1]).item()
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return ((e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v).swapaxes(1, 2)


def capped_window(q, k, v):
    gap = distance(q, k)
    s = jnp.where((gap >= 0) & (gap < 24), 5 * jnp.tanh(scores(q, k) / 5), jnp.finfo(jnp.float32).min)
    return mix(jax.nn.softmax(s), v)


def added_mask_and_slopes(q, k, v):
    gap, slopes = distance(q, k), 2.0 ** -jnp.arange(1, q.shape[2] + 1)
    s = scores(q, k) - slopes[:, None, None] * jnp.abs(gap) + (1.0 - (gap >= 0)) * -1e9
    return mix(jnp.exp(jax.nn.log_softmax(s)), v)


def keys_first(q, k, v):
    s = jnp.einsum("bkhd,bqhd->khbq", k, q * 0.25).astype(jnp.float32)
    weights = jnp.exp(s - jax.nn.logsumexp(s, 0, keepdims=True))
    return jnp.einsum("khbq,bkhd->bqhd", weights.astype(v.dtype), v)


def heads_in_batch(q, k, v):
    batch, rows, heads, depth = q.shape
    padding = v[:, None, None, :, 0, 0] > -0.5
    q, k, v = (x.swapaxes(1, 2).reshape(batch * heads, -1, depth) for x in (q, k, v))
    s = (q @ k.mT).astype(jnp.float32).reshape(batch, heads, rows, -1) * 0.2
    weights = jax.nn.softmax(jnp.where(padding, s, -jnp.inf)).reshape(batch * heads, rows, -1)
    return (weights.astype(v.dtype) @ v).reshape(batch, heads, rows, depth).swapaxes(1, 2)


def repeated_heads_and_bias(q, k, v):
    bias = jax.random.uniform(jax.random.key(1), (q.shape[2], q.shape[1], k.shape[1]), jnp.float32)
    k, v = (jnp.repeat(x[:, :, :1], q.shape[2], 2) for x in (k, v))
    return mix(jax.nn.softmax(scores(q, k) + bias), v)


def dropout(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    kept = jax.random.bernoulli(jax.random.key(2), 0.8, weights.shape)
    return mix(jnp.where(kept, weights / 0.8, 0), v)


def empty_rows_are_uniform(q, k, v):
    return mix(jax.nn.softmax(jnp.where(distance(q, k) >= 5, scores(q, k), -1e30)), v)


def empty_rows_are_zero(q, k, v):
    return mix(jax.nn.softmax(scores(q, k), where=distance(q, k) >= 5), v)


def divided_last(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - jax.lax.stop_gradient(s.max(-1, keepdims=True)))
    return (mix(e, v) / e.sum(-1).swapaxes(1, 2)[..., None]).astype(v.dtype)


def divided_last_with_differentiated_maximum(q, k, v):
    s = jnp.where(distance(q, k) >= 0, scores(q, k), -1e30)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return (mix(e, v) / e.sum(-1, keepdims=True).swapaxes(1, 2)).astype(v.dtype)


def recomputed_in_loop(q, k, v):
    layer = jax.checkpoint(lambda x, _: (causal(x, k, v), None))
    return jax.lax.scan(layer, q, length=2)[0]


SPELLINGS = [
    causal,
    library_grouped,
    library_window_and_lengths,
    spelled_out,
    capped_window,
    added_mask_and_slopes,
    keys_first,
    heads_in_batch,
    repeated_heads_and_bias,
    dropout,
    empty_rows_are_uniform,
    empty_rows_are_zero,
    divided_last,
    divided_last_with_differentiated_maximum,
    recomputed_in_loop,
]


def with_gradient(attention):
    def both(q, k, v, upstream):
        output, pullback = jax.vjp(attention, q, k, v)
        return output, pullback(upstream)

    return both


def inputs(batch=2, rows=70, keys=83, heads=2, depth=20, dtype=np.float32):
    """q, k, v and the output's gradient."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal((batch, n, heads, depth)).astype(dtype) for n in (rows, keys, keys, rows)]


def optimized(function, *args, target="cpu"):
    return optimize(parse(jax.jit(function).lower(*args).as_text()), Context(parse_target(target), Options()))


def forms(module):
    instructions = (inst for computation in module.computations() for inst in computation.instructions)
    return [inst.op.form for inst in instructions if inst.opcode.startswith("attention")]


def _concatenated_sink(s, sinks):
    return jax.nn.softmax(jnp.concatenate([s, jnp.broadcast_to(sinks, (*s.shape[:-1], 1))], -1))[..., :-1]


def _leading_sink(s, sinks):
    joined = jnp.concatenate([jnp.broadcast_to(sinks, (*s.shape[:-1], 1)), s], -1)
    return jax.nn.softmax(joined)[..., 1:]


def _shifted_twice(s, sinks):
    joined = jnp.concatenate([s, jnp.broadcast_to(sinks, (*s.shape[:-1], 1))], -1)
    return jax.nn.softmax(joined - joined.max(-1, keepdims=True))[..., :-1]


def _sink_in_the_sum(s, sinks):
    top = jnp.maximum(s.max(-1, keepdims=True), sinks)
    e = jnp.exp(s - top)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(sinks - top))


# Each gives the weights, from the logits and from sinks that broadcast to a column of them.
SINKS = {
    "concatenated": _concatenated_sink,
    "leading": _leading_sink,
    "shifted twice": _shifted_twice,
    "in the sum": _sink_in_the_sum,
    "zero": lambda s, sinks: _sink_in_the_sum(s, 0.0),
}
