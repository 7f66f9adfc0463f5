"""Batch and layer normalization, and their gradients.

PyTorch could decompose them, but into dozens of ops each, which would double the time to trace a model.
"""

from collections.abc import Sequence
from math import prod

from hlocc.ir import array
from hlocc.ir.array import Array
from hlocc.pytorch.lowerings.reductions import moments
from hlocc.pytorch.lowerings.table import Call, cast, lowers, widened

NORMALIZATIONS = """
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm_backward
    native_layer_norm native_layer_norm_backward
""".split()


def _fitted(call: Call, results: Sequence[Array]) -> list[Array | None]:
    """The results in their traced sizes. Some devices leave statistics empty, and a gradient may not be wanted."""
    return [
        (x.reshape(spec.dims) if spec.size else array.full(spec.dims, 0, x.dtype)) if spec else None
        for x, spec in zip(results, call.results, strict=True)
    ]


# Batch normalization


def _all_but_channels(x: Array) -> list[int]:
    return [0, *range(2, x.rank)]


def _by_channel(values: Array, x: Array) -> Array:
    return cast(values, x.dtype).flatten().broadcast(x.dims, [1])


def _scale(rstd: Array, weight: Array | None) -> Array:
    return rstd if weight is None else rstd * cast(weight, rstd.dtype).flatten()


@lowers("hlocc.renormalized")
def _normalized(
    _: Call, x: Array, weight: Array | None, bias: Array | None, mean: Array, rstd: Array
) -> Array:
    x = widened(x)
    y = (x - _by_channel(mean, x)) * _by_channel(_scale(rstd, weight), x)
    return y if bias is None else y + _by_channel(bias, x)


def _running_statistics(x: Array, mean: Array, variance: Array, eps: float) -> tuple[Array, Array]:
    dtype = widened(x).dtype
    return cast(mean, dtype), array.rsqrt(cast(variance, dtype) + eps)


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array | None]:
    if training:
        mean, squares = (part.flatten() for part in moments(x, _all_but_channels(x)))
        count = prod(x.dims[axis] for axis in _all_but_channels(x))
        rstd = array.rsqrt(squares / count + eps)
        running_mean, running_variance = (
            new * momentum + cast(old, new.dtype) * (1 - momentum)
            for new, old in ((mean, running_mean), (squares / (count - 1), running_variance))
        )
    else:
        mean, rstd = _running_statistics(x, running_mean, running_variance, eps)
    y = _normalized(call, x, weight, bias, mean, rstd)
    return _fitted(call, [y, mean, rstd, running_mean, running_variance])


@lowers("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    call: Call,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_variance: Array,
    momentum: float,
    eps: float,
) -> list[Array | None]:
    mean, rstd = _running_statistics(x, running_mean, running_variance, eps)
    return _fitted(call, [_normalized(call, x, weight, bias, mean, rstd), mean, rstd])


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    upstream: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_variance: Array,
    mean: Array,
    rstd: Array,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> list[Array | None]:
    if not training:
        mean, rstd = _running_statistics(x, running_mean, running_variance, eps)
    x, axes = widened(x), _all_but_channels(x)
    upstream, rstd, centred = cast(upstream, x.dtype), cast(rstd, x.dtype), x - _by_channel(mean, x)
    of_bias, of_weight = upstream.sum(*axes), (upstream * centred).sum(*axes) * rstd
    if training:
        count = prod(x.dims[axis] for axis in axes)
        upstream = upstream - centred * _by_channel(of_weight * rstd / count, x)
        upstream = upstream - _by_channel(of_bias / count, x)
    return _fitted(call, [upstream * _by_channel(_scale(rstd, weight), x), of_weight, of_bias])


# Layer normalization


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Array, row_dims: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array | None]:
    mean, squares = moments(x, range(x.rank - len(row_dims), x.rank))
    rstd = array.rsqrt(squares / prod(row_dims) + eps)
    y = (widened(x) - mean) * rstd
    y = y if weight is None else y * cast(weight, y.dtype)
    return _fitted(call, [y if bias is None else y + cast(bias, y.dtype), mean, rstd])


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    upstream: Array,
    x: Array,
    row_dims: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> list[Array | None]:
    x, first = widened(x), x.rank - len(row_dims)
    upstream = cast(upstream, x.dtype)
    mean, rstd = (cast(y, x.dtype).reshape(x.dims[:first] + (1,) * len(row_dims)) for y in (mean, rstd))

    def row_mean(y: Array) -> Array:
        return y.sum(*range(first, x.rank), keepdims=True) / prod(row_dims)

    standard = (x - mean) * rstd
    of_standard = upstream if weight is None else upstream * cast(weight, x.dtype)
    of_x = (of_standard - row_mean(of_standard) - standard * row_mean(of_standard * standard)) * rstd
    return _fitted(call, [of_x, (upstream * standard).sum(*range(first)), upstream.sum(*range(first))])
