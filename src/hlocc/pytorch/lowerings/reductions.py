"""Reductions, scans and sorts."""

import functools
from collections.abc import Sequence
from math import inf, prod
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import Computation, Instruction, Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, apply, full, iota, is_nan, make, pack, unpack, where
from hlocc.pytorch.lowerings.indexing import take_along
from hlocc.pytorch.lowerings.table import (
    Call,
    Number,
    along,
    at_least_1d,
    axis_of,
    cast,
    common_type,
    highest,
    lowers,
    lowest,
    widened,
    working_type,
)

Dims = int | Sequence[int] | None

# A kernel keeps a row of fewer elements in registers, and reads it once anyway.
_MIN_ONE_PASS_VARIANCE = 1 << 13


def _axes(x: Array, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({dim % x.rank for dim in listed}) if x.rank else []


def _count(x: Array, dims: Dims) -> int:
    return prod(x.dims[axis] for axis in _axes(x, dims))


def _accumulated(call: Call, x: Array) -> Array:
    """PyTorch casts to the result's type first, and then accumulates in the working type."""
    return widened(cast(x, call.out.dtype))


def _reduced(call: Call, x: Array, opcode: str, start: Number, dims: Dims) -> Array:
    return x.reduce(opcode, start, *_axes(x, dims)).reshape(call.out.dims)


@lowers("sum prims.sum")
def sum_(call: Call, x: Array, dims: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return _reduced(call, _accumulated(call, x), "add", 0, dims)


@lowers("prod prims.prod")
def product(call: Call, x: Array, dims: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return _reduced(call, _accumulated(call, x), "multiply", 1, dims)


@lowers("mean")
def mean(call: Call, x: Array, dims: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return sum_(call, x, dims) / _count(x, dims)


@lowers("amax")
def amax(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _reduced(call, x, "maximum", lowest(x.dtype), dims)


@lowers("amin")
def amin(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _reduced(call, x, "minimum", highest(x.dtype), dims)


@lowers("any _is_any_true")
def any_(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    x = cast(x, dtypes.PRED)
    return x if dims == [] else _reduced(call, x, "or", False, dims)


@lowers("linalg_vector_norm")
def vector_norm(
    call: Call, x: Array, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    x = abs(x if x.dtype.is_complex else _accumulated(call, x))
    if order in (inf, -inf):
        return amax(call, x, dims) if order > 0 else amin(call, x, dims)
    total = _reduced(call, x.ne(0).astype(x.dtype) if order == 0 else x**order, "add", 0, dims)
    if order == 2:
        return array.sqrt(total)
    return total if order == 0 else total ** (1 / order)


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the sum of squared distances from it, in the working type. Both keep the axes, of size one."""
    count = prod(x.dims[axis] for axis in axes)
    was_short = any(inst.dtype.bits == 16 for inst in (x.inst, *_converted_from(x)))
    x = widened(x)
    if was_short and count >= _MIN_ONE_PASS_VARIANCE:
        # Distances from a typical element give both moments in one pass, and little cancels.
        distance = x - (pivot := _typical_element(x, axes))
        drift = distance.sum(*axes, keepdims=True) / count
        squares = (distance * distance).sum(*axes, keepdims=True) - drift * drift * count
        return pivot + drift, array.maximum(squares, 0)
    centre = x.sum(*axes, keepdims=True) / count
    distance = x - centre
    return centre, (distance * distance.conj()).real.sum(*axes, keepdims=True)


@lowers("var_mean")
def var_mean(
    call: Call, x: Array, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Array]:
    centre, squares = moments(x, _axes(x, dims))
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    return [(squares / freedom).reshape(call.out.dims), centre.reshape(call.out.dims)]


def _typical_element(x: Array, axes: Sequence[int]) -> Array:
    """The median of three elements, which one outlier cannot move far, or zero if that is not finite."""

    def at(quarter: int) -> Array:
        starts = {axis: x.dims[axis] * quarter // 4 for axis in axes}
        return x[
            tuple(slice(starts[a], starts[a] + 1) if a in starts else slice(None) for a in range(x.rank))
        ]

    first, second, third = map(at, (1, 2, 3))
    low, high = array.minimum(first, second), array.maximum(first, second)
    median = array.maximum(low, array.minimum(high, third))
    return where(array.is_finite(median), median, 0)


def _converted_from(x: Array) -> Sequence[Instruction]:
    return x.inst.operands if x.inst.opcode == "convert" else ()


@lowers("var")
def var(call: Call, x: Array, dims: Dims = None, *, correction: float | None = None, **_: Any) -> Array:
    return var_mean(call, x, dims, correction=correction)[0]


@lowers("prims.var")
def prims_var(call: Call, x: Array, dims: Dims, correction: float | None = 1, **_: Any) -> Array:
    return var(call, x, dims, correction=correction)


def _better(direction: ops.Direction, x: Array, at: Array, y: Array, other: Array) -> Array:
    """Picks between two values with their places. A NaN beats any number, and of equals the first wins."""
    keeps = apply(ops.Compare(direction), x, y) | (x.eq(y) & (at < other))
    if x.dtype.is_float:
        keeps = keeps | (is_nan(x) & (~is_nan(y) | (at < other)))
    return pack([where(keeps, x, y), where(keeps, at, other)])


def extreme(direction: ops.Direction, x: Array, axis: int) -> list[Array]:
    """The largest ("GT") or smallest ("LT") value along an axis, and its position."""
    x, index_type = x.astype(dtypes.U8) if x.dtype is dtypes.PRED else x, array.index_type(x.size)
    pair = [Shape(x.dtype), Shape(index_type)]
    op = ops.Reduce((axis,), to_apply=array.trace("better", pair * 2, functools.partial(_better, direction)))
    worst = full((), lowest(x.dtype) if direction == "GT" else highest(x.dtype), x.dtype)
    return unpack(make(op, x, iota(x.dims, axis, index_type), worst, full((), x.dims[axis], index_type)))


def _with_position(call: Call, direction: ops.Direction, x: Array, dim: int | None) -> list[Array]:
    x, axis = (x.flatten(), 0) if dim is None else (at_least_1d(x), axis_of(x, dim))
    return [part.reshape(call.out.dims) for part in extreme(direction, x, axis)]


@lowers("argmax")
def argmax(call: Call, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _with_position(call, "GT", x, dim)[1]


@lowers("argmin")
def argmin(call: Call, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _with_position(call, "LT", x, dim)[1]


@lowers("max")
def max_(call: Call, x: Array, dim: int | None = None, keepdim: bool = False) -> Array | list[Array]:
    return amax(call, x) if dim is None else _with_position(call, "GT", x, dim)


@lowers("min")
def min_(call: Call, x: Array, dim: int | None = None, keepdim: bool = False) -> Array | list[Array]:
    return amin(call, x) if dim is None else _with_position(call, "LT", x, dim)


@lowers("histc")
def histc(call: Call, x: Array, bins: int = 100, low: float = 0, high: float = 0) -> Array:
    """The last bin also holds its upper edge."""
    if not -inf < low < high < inf:
        raise UnsupportedError("its range is not given")
    x = widened(x).flatten() if x.dtype.is_float else x.flatten().astype(dtypes.F64)
    scaled, width = (x - low) * bins, cast(high, x.dtype) - low
    # A constant divisor becomes a factor, whose rounding could move an element at an edge to the bin below.
    place = array.floor(scaled / width)
    place = where((place + 1) * width <= scaled, place + 1, place)
    place = where((x >= low) & (x <= high), array.minimum(place.astype(dtypes.S32), bins - 1), bins)
    counter = array.index_type(x.size)
    return full([bins], 0, counter).put(place, full(x.dims, 1, counter), "add")


# Scans


def _scanned(x: Array, dim: int, combiner: Computation, start: Number) -> Array:
    op = ops.Scan(axis_of(x, dim), to_apply=combiner)
    return make(op, at_least_1d(x), full((), start, x.dtype)).reshape(x.dims)


@lowers("cumsum")
def cumsum(call: Call, x: Array, dim: int, **_: Any) -> Array:
    x = _accumulated(call, x)
    return _scanned(x, dim, build.combiner("add", x.dtype), 0)


@lowers("cumprod")
def cumprod(call: Call, x: Array, dim: int, **_: Any) -> Array:
    x = _accumulated(call, x)
    return _scanned(x, dim, build.combiner("multiply", x.dtype), 1)


@lowers("logcumsumexp")
def logcumsumexp(call: Call, x: Array, dim: int) -> Array:
    def log_add_exp(a: Array, b: Array) -> Array:
        high, low = array.maximum(a, b), array.minimum(a, b)
        return where(array.is_inf(high), high, high + array.log1p(array.exp(low - high)))

    combiner = array.trace("log_add_exp", [Shape(working_type(x.dtype))] * 2, log_add_exp)
    return _scanned(widened(x), dim, combiner, -inf)


def _running_extreme(opcode: str, x: Array, dim: int) -> list[Array]:
    """The position is that of the latest element that equals the running value."""
    start = lowest(x.dtype) if opcode == "maximum" else highest(x.dtype)
    values = _scanned(x, dim, build.combiner(opcode, x.dtype), start)
    places = iota(at_least_1d(x).dims, dim, array.index_type(x.size)).reshape(x.dims)
    records = where(x.eq(values) | is_nan(x), places, 0)
    return [values, _scanned(records, dim, build.combiner("maximum", records.dtype), 0)]


@lowers("cummax")
def cummax(call: Call, x: Array, dim: int) -> list[Array]:
    return _running_extreme("maximum", x, dim)


@lowers("cummin")
def cummin(call: Call, x: Array, dim: int) -> list[Array]:
    return _running_extreme("minimum", x, dim)


# Sorts


def _sort_key(x: Array) -> Array:
    """In the total order of these keys, as in PyTorch's, every NaN is largest and the two zeros are equal."""
    if not x.dtype.is_float:
        return x.astype(dtypes.U8) if x.dtype is dtypes.PRED else x
    return where(is_nan(x), float("nan"), where(x.eq(0), 0, x))


def sorting_order(x: Array, axis: int, descending: bool = False) -> Array:
    keys, places = _sort_key(x), iota(x.dims, axis, array.index_type(x.size))
    compare = ops.Compare("GT" if descending else "LT", total_order=keys.dtype.is_float)
    shapes = [Shape(keys.dtype)] * 2 + [Shape(places.dtype)] * 2
    comparator = array.trace("precedes", shapes, lambda a, b, *_: apply(compare, a, b))
    return unpack(make(ops.Sort(axis, is_stable=True, to_apply=comparator), keys, places))[1]


@lowers("sort")
def sort(call: Call, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> list[Array]:
    x, axis = at_least_1d(x), axis_of(x, dim)
    order = sorting_order(x, axis, descending)
    return [part.reshape(call.out.dims) for part in (take_along(x, order, axis), order)]


@lowers("topk")
def topk(call: Call, x: Array, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Array]:
    x, axis = at_least_1d(x), axis_of(x, dim)
    order = unpack(make(ops.TopK(k, largest), _sort_key(x).move_axis(axis, -1)))[1].move_axis(-1, axis)
    return [part.reshape(call.out.dims) for part in (take_along(x, order, axis), order)]


@lowers("kthvalue")
def kthvalue(call: Call, x: Array, k: int, dim: int = -1, keepdim: bool = False) -> list[Array]:
    x, axis = at_least_1d(x), axis_of(x, dim)
    place = sorting_order(x, axis)[along(axis, slice(k - 1, k))]
    return [part.reshape(call.out.dims) for part in (take_along(x, place, axis), place)]


@lowers("median nanmedian")
def median(call: Call, x: Array, dim: int | None = None, keepdim: bool = False) -> list[Array]:
    """The lower of two middle elements. NaNs sort last, and the first is the median unless they are ignored."""
    if not x.size:
        raise UnsupportedError("it has no elements")
    x, axis = (x.flatten(), 0) if dim is None else (at_least_1d(x), axis_of(x, dim))
    order = sorting_order(x, axis)
    numbers = x.eq(x).astype(order.dtype).sum(axis, keepdims=True)
    rank = array.maximum(numbers - 1, 0) / 2
    if call.node.packet == "aten.median":
        rank = where(numbers < x.dims[axis], numbers, rank)
    place = take_along(order, rank, axis)
    return [part.reshape(call.out.dims) for part in (take_along(x, place, axis), place)]


@lowers("searchsorted")
def searchsorted(
    call: Call,
    edges: Array,
    values: Array | Number,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
    **_: Any,
) -> Array:
    """A binary search that decides one bit of the answer at each step."""
    dtype, last, count = common_type(edges, values), edges.rank - 1, edges.dims[-1]
    edges, values = cast(edges, dtype), cast(values, dtype)
    if sorter is not None and count:
        call.require((sorter >= 0) & (sorter < count), RuntimeError, "a sorter's index is out of range")
        edges = take_along(edges, sorter, last)
    found = full(values.dims, 0, array.index_type(2 * count))
    for bit in reversed(range(count.bit_length())):
        further = found + (1 << bit)
        edge = take_along(edges, further - 1, last) if last else edges.take(further - 1)
        is_past = edge > values if right or side == "right" else edge >= values
        found = where((further <= count) & ~is_past, further, found)
    return found


@lowers("bucketize")
def bucketize(call: Call, values: Array | Number, edges: Array, *, right: bool = False, **_: Any) -> Array:
    return searchsorted(call, edges, values, right=right)
