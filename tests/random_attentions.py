"""Seeded random attention programs with their gradients: masks, fills, scales, guards and magnitudes up to 1e30."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from attentions import SINKS, optimized
from kv_caches import CACHES
from support import device_of

import hlocc
from hlocc.frontend import parse
from hlocc.interpreter import interpret

# Each takes the query's and the key's index, a position given at run time, and a matrix of random flags.
MASKS = {
    "causal": lambda i, j, position, flags: j <= i,
    "window": lambda i, j, position, flags: jnp.abs(i - j) <= 40,
    "first rows empty": lambda i, j, position, flags: j < i - 5,
    "left padding": lambda i, j, position, flags: (j <= i) & (j >= position),
    "cache": lambda i, j, position, flags: j <= i + position,
    "blocks": lambda i, j, position, flags: i // 70 == j // 70,
    "loaded": lambda i, j, position, flags: flags,
    "causal and loaded": lambda i, j, position, flags: (j <= i) & flags,
    "stored band": lambda i, j, position, flags: _stored(jnp.abs(i - j) <= 100),
    "float segments": lambda i, j, position, flags: (
        _segments(flags[:, :1], 0, "f") >= _segments(flags[:1], 1, "f")
    ),
    "segments": lambda i, j, position, flags: _segments(flags[:, :1], 0) == _segments(flags[:1], 1),
    "hash": lambda i, j, position, flags: (i * 1103515245 + j * 123456791 < 0) | (i == j),
    "wrapping sum": lambda i, j, position, flags: j + (2**31 - 70) + position <= i,
    "wrapping negation": lambda i, j, position, flags: -(j - position + (-(2**31) + position)) < i,
    "s8": lambda i, j, position, flags: (2 * j).astype(jnp.int8) <= i.astype(jnp.int8),
    "u8": lambda i, j, position, flags: (i - j).astype(jnp.uint8) < 100,
    "u32": lambda i, j, position, flags: j.astype(jnp.uint32) - i.astype(jnp.uint32) > 2**20,
    "bf16": lambda i, j, position, flags: (j * 3).astype(jnp.bfloat16) <= (i * 3).astype(jnp.bfloat16),
    "f16 overflow": lambda i, j, position, flags: ~(_half(j * 1000) - _half(i * 1000) > 0),
}
FILLS = [-np.inf, -np.inf, float(np.finfo(np.float32).min), -1e30, -1e9, -1e4, -1e3]
MASKINGS = {
    "select": lambda s, mask, fill: jnp.where(mask, s, fill),
    "masked_fill": lambda s, mask, fill: jnp.where(~mask, fill, s),
    "add": lambda s, mask, fill: s + jnp.where(mask, 0, fill),
    "subtract": lambda s, mask, fill: s - (1 - mask.astype(np.float32)) * min(-fill, 1e30),
}
# Each takes the scores and a bias of their shape.
ADJUSTMENTS = {
    "none": lambda s, bias: s,
    "scale": lambda s, bias: s * 0.3,
    "temperature": lambda s, bias: s / 0.7,
    "bias": lambda s, bias: s * 0.3 + bias,
    "near the fill": lambda s, bias: s - 995,
    "soft cap": lambda s, bias: 30 * jnp.tanh(s / 30),
}
GUARDS = {
    "none": lambda w, mask, flags: w,
    "mask": lambda w, mask, flags: jnp.where(mask, w, 0),
    "masked_fill": lambda w, mask, flags: jnp.where(~mask, 0, w),
    "row": lambda w, mask, flags: jnp.where(mask.any(-1, keepdims=True), w, 0),
    "isnan": lambda w, mask, flags: jnp.where(jnp.isnan(w), 0, w),
    "nan_to_num": lambda w, mask, flags: jnp.nan_to_num(w),
    "product": lambda w, mask, flags: w * mask,
    "dropout": lambda w, mask, flags: jnp.where(flags, w / 0.8, 0),
    "mask and dropout": lambda w, mask, flags: jnp.where(flags, jnp.where(mask, w, 0) / 0.8, 0),
}
SOFTMAXES = {
    "library": lambda s, mask: jax.nn.softmax(s),
    "where": lambda s, mask: jax.nn.softmax(s, where=mask),
    "log": lambda s, mask: jnp.exp(jax.nn.log_softmax(s)),
    "written out": lambda s, mask: (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
}
# Batch, rows and keys. On a GPU the long sides are split, or leave the mask out of the inner tiles.
SIZES = [(2, 40, 40), (1, 130, 150), (2, 150, 131), (1, 70, 200), (1, 3, 600)]
LARGE_SIZES = [(1, 520, 530), (4, 520, 530), (3, 256, 256), (1, 1100, 20), (1, 20, 1100)]
MAGNITUDES = [1, 1, 2.0**4, 2.0**15, 2.0**30, 2.0**48]  # of queries and keys; scores have the square
TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 4e-2}
ROUNDINGS = {"float32": 2.0**-20, "float16": 2.0**-10, "bfloat16": 2.0**-8}
RESULTS = ("output", "query gradient", "key gradient", "value gradient", "bias gradient", "sink gradient")


class RandomAttention(NamedTuple):
    mask: str
    fill: float
    masking: str
    before: str
    after: str
    softmax: str
    guard: str
    sizes: tuple
    depth: int
    dtype: str
    magnitude: float
    seed: int
    cache: str = "dense"
    sink: str | None = None  # takes the place of `softmax`
    learns_bias: bool = False
    score_type: str = "float32"  # a 16-bit one makes the gradient's products 16-bit too

    def function(self, q, k, v, upstream, position, flags, bias):
        """The output, and the gradients of the queries, keys, values, bias and sinks."""
        i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        mask = jnp.broadcast_to(MASKS[self.mask](i, j, position, flags), flags.shape)

        def attention(q, k, v, bias, sinks):
            bias = bias if self.learns_bias else jax.lax.stop_gradient(bias)
            s = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=self.score_type).astype(np.float32)
            s = MASKINGS[self.masking](ADJUSTMENTS[self.before](s, bias), mask, self.fill)
            s = ADJUSTMENTS[self.after](s, bias)
            weights = SINKS[self.sink](s, sinks) if self.sink else SOFTMAXES[self.softmax](s, mask)
            return GUARDS[self.guard](weights, mask, flags).astype(v.dtype) @ v

        with jax.default_matmul_precision("highest" if self.dtype == "float32" else "default"):
            output, pullback = jax.vjp(attention, q, k, v, bias, 3 * bias[0, : len(q), None, None])
            return output, *pullback(upstream)

    def with_caches(self):
        """The function and its arguments, with the keys and values stored as `cache` says."""
        q, k, v, *rest = self.arguments()
        rng = np.random.default_rng(self.seed)
        (keys, read_keys), (values, read_values) = (CACHES[self.cache](x, rng) for x in (k, v))

        def function(q, keys, values, *rest):
            return self.function(q, read_keys(*keys), read_values(*values), *rest)

        return function, (q, keys, values, *rest)

    def arguments(self):
        rng, (batch, rows, keys) = np.random.default_rng(self.seed), self.sizes
        q, k, v, upstream = (rng.standard_normal((batch, n, self.depth)) for n in (rows, keys, keys, rows))
        # On a grid, scores are exact however they are summed, and some are tied. Off it, a large score
        # depends on the order of its sum, but stands so far from the next that the weights do not.
        if self.magnitude < 2**15 or rng.random() < 0.5:
            q, k = np.round(q * 4) / 4, np.round(k * 4) / 4
        matrices = (x.astype(self.dtype) for x in (q * self.magnitude, k * self.magnitude, v, upstream))
        flags = (rng.random((rows, keys)) < 0.8) & (rng.random((rows, 1)) < 0.9)
        return *matrices, np.int32(rng.integers(12)), flags, rng.standard_normal((rows, keys), np.float32)


def _stored(mask):
    """The same, through an op that no kernel can repeat."""
    return jnp.sort(jnp.stack([mask, mask]), 0)[0]


def _segments(flags, axis, dtype="i"):
    return jnp.cumsum(jnp.cumsum(~flags, axis) % 40 == 39, axis, dtype)


def _half(x):
    return x.astype(np.float32).astype(np.float16)


def random_attention(seed, sizes=SIZES):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    dtype = pick(["float32", "bfloat16", "bfloat16", "float16"])
    softmax, sink = pick(SOFTMAXES), pick([None] * 2 * len(SINKS) + list(SINKS))
    # `where=` and a sink leave no NaN in an empty row, so no one tests for it there.
    guards = [name for name in GUARDS if (softmax != "where" and not sink) or "nan" not in name]
    return RandomAttention(
        mask=pick(MASKS),
        fill=pick(FILLS),
        masking=pick(MASKINGS),
        before=pick(ADJUSTMENTS),
        after=pick(["none", "none", "scale", "temperature", "bias"]),
        softmax=softmax,
        guard=pick(guards),
        sizes=pick(sizes),
        depth=pick([16, 24, 64]),
        dtype=dtype,
        magnitude=pick([1, 2.0**4] if dtype == "float16" else MAGNITUDES),
        seed=seed,
        cache=pick(["dense"] * len(CACHES) + list(CACHES)),
        sink=sink,
        learns_bias=pick([False, True]),
    )


def random_narrow_attention(seed, sizes, depths):
    """One whose products are all of 16-bit floats. Its scores are small, so that rounding them matters little."""
    case = random_attention(seed, sizes)
    dtype = "float16" if case.dtype == "float16" else "bfloat16"
    before = "scale" if case.before == "near the fill" else case.before
    depth = depths[seed % len(depths)]
    return case._replace(
        dtype=dtype, score_type=dtype, magnitude=0.5, depth=depth, before=before, cache="dense"
    )


def fault(case, target):
    """What is wrong with the compiled program, or None.

    The oracle is the interpreter, since XLA's own fusions give NaN for some of these programs.
    """
    function, arguments = case.with_caches()
    text = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    notes = [note for _, note in optimized(function, *arguments, target=target).notes]
    arguments = jax.tree.leaves(arguments)
    if len(notes) != 1 or "gradient are fused" not in notes[0]:
        return f"not fused: {notes}"
    results = hlocc.compile(text, target)(*arguments, device=device_of(target))
    # Where one key has all the weight, a score's gradient is a difference of equal sums over the depth, which
    # leaves a rounding error. It is multiplied by a key or a query, and a key's gradient sums it over the rows.
    residual = ROUNDINGS[case.dtype] * case.depth**0.5 * case.magnitude
    residuals = (0, 10 * residual, (10 + 2 * case.sizes[1] ** 0.5) * residual, 0)
    residuals += (10 * residual / case.magnitude,) * 2
    for name, ours, theirs, slack in zip(RESULTS, results, interpret(parse(text), arguments), residuals):
        ours, theirs = np.asarray(ours).astype(float), theirs.astype(float)
        is_finite = np.isfinite(theirs)
        limit = TOLERANCES[case.dtype] * np.abs(theirs[is_finite]).max(initial=1) + slack
        with np.errstate(invalid="ignore"):
            is_right = np.where(is_finite, np.abs(ours - theirs) <= limit, ~np.isfinite(ours))
        if len(wrong := np.argwhere(~is_right)):
            at = tuple(wrong[0].tolist())
            return f"the {name} is wrong in {len(wrong)} places, first {ours[at]} for {theirs[at]} at {at}"
    return None
