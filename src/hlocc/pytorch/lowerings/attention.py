"""`hlocc::attention` and its gradient, spelled so that the attention pass fuses them.

Queries are [batch..., heads, rows, depth]. Here their heads are split into [key heads, group], so that the heads
which share their keys are rows of one product.
"""

from math import inf
from typing import Any

from hlocc.ir import Shape, array, dtypes, ops
from hlocc.ir.array import Array, exp, iota, make, where
from hlocc.pytorch.attention_ops import DROPOUT_BITS, MIXERS
from hlocc.pytorch.lowerings.products import precision
from hlocc.pytorch.lowerings.table import Call, lowers, working_type


class _Scores:
    """The matrices of one attention, each [batch..., key heads, group, rows, keys]."""

    def __init__(
        self,
        call: Call,
        query: Array,
        key: Array,
        mask: Array | None,
        row_noise: Array | None,
        key_noise: Array | None,
        dropout: float,
        is_causal: bool,
        scale: float,
    ) -> None:
        self._batch, self._dtype = key.dims[:-2], query.dtype
        self._precision = precision(query.dtype, call.settings.tf32_products)
        self._heads = query.dims[:-2]
        self.query = self.grouped(query)
        self.logits = self.across_depth(self.query, key) * scale
        self._visible: Array | None = None
        if mask is not None and mask.dtype is dtypes.PRED:
            self._visible = self._as_scores(mask)
            self.logits = where(self._visible, self.logits, -inf)
        elif mask is not None:
            bias = self._as_scores(mask).astype(self.logits.dtype)
            self._visible, self.logits = bias.ne(-inf), self.logits + bias
        if is_causal:
            is_past = iota(self.logits.dims, -2) >= iota(self.logits.dims, -1)
            self.logits = where(is_past, self.logits, -inf)
            self._visible = None if self._visible is None else self._visible & is_past
        self._kept, self._dropout = None, dropout
        if row_noise is not None and key_noise is not None:
            bits = self._as_scores(row_noise.view(dtypes.U32)) ^ key_noise.view(dtypes.U32)
            for factor, shift in MIXERS:
                bits = bits * factor
                bits = bits ^ bits / (1 << shift)
            self._kept = bits % (1 << DROPOUT_BITS) >= round(dropout * (1 << DROPOUT_BITS))

    def grouped(self, x: Array) -> Array:
        return x.reshape([*self._batch, self._heads[-1] // self._batch[-1], *x.dims[-2:]])

    def _as_scores(self, x: Array) -> Array:
        x = x.reshape((1,) * (len(self._heads) + 2 - x.rank) + x.dims)
        x = (
            x[..., None, :, :]
            if x.dims[-3] == 1
            else x.reshape([*x.dims[:-3], *self.query.dims[-4:-2], *x.dims[-2:]])
        )
        return x.broadcast(self.logits.dims)

    def visible(self, weights: Array) -> Array:
        """Zeros in place of the NaNs of a row whose keys are all masked, as in PyTorch."""
        return weights if self._visible is None else where(self._visible, weights, 0)

    def dropped(self, x: Array) -> Array:
        if self._kept is None:
            return x
        return where(self._kept, x * (1 / (1 - self._dropout) if self._dropout < 1 else 0), 0)

    def _product(self, x: Array, y: Array, x_axes: tuple[int, ...], y_axes: tuple[int, ...]) -> Array:
        batch = tuple(range(len(self._batch)))
        left, right = (tuple(axis % z.rank for axis in axes) for z, axes in ((x, x_axes), (y, y_axes)))
        op = ops.Dot(batch, batch, left, right, self._precision)
        return make(op, x.astype(self._dtype), y, shape=Shape(working_type(self._dtype)))

    def across_depth(self, by_row: Array, by_key: Array) -> Array:
        return self._product(by_row, by_key, (-1,), (-1,))

    def across_keys(self, weights: Array, by_key: Array) -> Array:
        return self._product(weights, by_key, (-1,), (-2,))

    def across_rows(self, weights: Array, by_row: Array) -> Array:
        return self._product(weights, by_row, (-3, -2), (-3, -2))


@lowers("hlocc.attention")
def attention(
    call: Call, query: Array, key: Array, value: Array, order: list[int], *rest: Any
) -> list[Array]:
    scores = _Scores(call, query, key, *rest)
    top = scores.logits.reduce("maximum", -inf, -1, keepdims=True)
    weights = exp(scores.logits - top)
    total = weights.sum(-1, keepdims=True)
    output = scores.across_keys(scores.dropped(scores.visible(weights / total)), value)
    is_empty = top.eq(-inf)
    results = [output.astype(query.dtype), where(is_empty, 0, top), where(is_empty, 0, 1 / total)]
    return [x.reshape(shape.dims) for x, shape in zip(results, call.shapes)]


@lowers("hlocc.attention_backward")
def attention_backward(
    call: Call,
    upstream: Array,
    output: Array,
    top: Array,
    share: Array,
    mask_needs_gradient: bool,
    query: Array,
    key: Array,
    value: Array,
    *rest: Any,
) -> list[Array]:
    scores = _Scores(call, query, key, *rest)
    upstream, output, top, share = map(scores.grouped, (upstream, output, top, share))
    weights = exp(scores.logits - top) * share
    delta = (upstream.astype(top.dtype) * output.astype(top.dtype)).sum(-1, keepdims=True)
    of_logits = weights * (scores.dropped(scores.across_depth(upstream, value)) - delta)
    of_scores = of_logits * rest[-1]
    results = [
        scores.across_keys(of_scores, key),
        scores.across_rows(of_scores, scores.query),
        scores.across_rows(scores.dropped(weights), upstream),
        of_logits if mask_needs_gradient else array.full([0], 0, query.dtype),
    ]
    return [x.astype(shape.dtype).reshape(shape.dims) for x, shape in zip(results, call.shapes)]
