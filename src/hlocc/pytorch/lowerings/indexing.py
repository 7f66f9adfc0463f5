"""Ops that read or write at indices held in tensors. Each index is checked, since the IR would clamp it."""

from collections.abc import Sequence
from math import prod

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.ir import Computation, Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, where
from hlocc.ir.shape import other_axes
from hlocc.pytorch.lowerings.table import (
    Call,
    Operand,
    at_least_1d,
    axis_of,
    cast,
    highest,
    lowers,
    lowest,
    widened,
)

_COMBINERS = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "multiply"),
    "amax": "maximum",
    "amin": "minimum",
}
_BAG_SUM, _BAG_MEAN, _BAG_MAX = range(3)


def checked(
    call: Call, index: Array, size: int, *, from_end: bool = False, error: type[Exception] = IndexError
) -> Array:
    """The index as positions on an axis of `size`. With `from_end`, a negative one counts backwards."""
    index = index.astype(dtypes.S64)
    if not call.node.packet.startswith("aten._unsafe"):
        in_range = (index >= (-size if from_end else 0)) & (index < size)
        call.require(in_range, error, f"an index is out of range for a dimension of size {size}")
    index = index.astype(array.index_type(size))
    return where(index < 0, index + size, index) if from_end else index


def _require_elements(x: Array) -> None:
    if not x.size:
        raise UnsupportedError("it indexes an empty tensor")


@lowers("embedding")
def embedding(call: Call, weight: Array, indices: Array, *_: object) -> Array:
    _require_elements(weight)
    return weight.take(checked(call, indices, weight.dims[0]))


@lowers("index_select")
def index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    _require_elements(x)
    x, axis = at_least_1d(x), axis_of(x, dim)
    return x.take(checked(call, index.flatten(), x.dims[axis]), axis).reshape(call.out.dims)


@lowers("take")
def take(call: Call, x: Array, index: Array) -> Array:
    _require_elements(x)
    return x.flatten().take(checked(call, index, x.size, from_end=True))


@lowers("put")
def put(call: Call, x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    return index_put(call, x.flatten(), [index.flatten()], source.flatten(), accumulate).reshape(x.dims)


def take_along(x: Array, positions: Array, axis: int) -> Array:
    """`numpy.take_along_axis`, for arrays that agree on all other axes."""
    batch = other_axes(x.rank, [axis])
    op = ops.Gather(
        (1,) * x.rank,
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
        index_vector_dim=x.rank,
    )
    return make(op, x, positions)


@lowers("gather")
def gather(call: Call, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    _require_elements(x)
    x, index, axis = at_least_1d(x), at_least_1d(index), axis_of(x, dim)
    x = x[tuple(slice(None if a == axis else size) for a, size in enumerate(index.dims))]
    positions = checked(call, index, x.dims[axis], error=RuntimeError)
    return take_along(x, positions, axis).reshape(call.out.dims)


class _AdvancedIndex:
    """NumPy's indexing by arrays, whose common shape replaces the indexed axes, or comes first if they are apart."""

    def __init__(self, call: Call, x: Array, indices: Sequence[Array | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(map(_is_mask, given.values())):
            raise UnsupportedError("it selects by a mask, so its size depends on data")
        _require_elements(x)
        self.axes = tuple(given)
        common = np.broadcast_shapes(*(index.dims for index in given.values()))
        dtype = array.index_type(max(x.dims))
        parts = [checked(call, index, x.dims[axis], from_end=True) for axis, index in given.items()]
        self.vectors = array.stack([part.astype(dtype).broadcast(common) for part in parts])
        first = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        kept = [x.dims[axis] for axis in other_axes(x.rank, self.axes)]
        self.dims = (*kept[:first], *common, *kept[first:])
        self.window_axes = other_axes(len(self.dims), range(first, first + len(common)))


def _is_mask(index: Array) -> bool:
    return index.dtype in (dtypes.PRED, dtypes.U8)


@lowers("index _unsafe_index")
def index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    at = _AdvancedIndex(call, x, indices)
    op = ops.Gather(
        tuple(1 if axis in at.axes else size for axis, size in enumerate(x.dims)),
        offset_dims=at.window_axes,
        collapsed_slice_dims=at.axes,
        start_index_map=at.axes,
        index_vector_dim=at.vectors.rank - 1,
    )
    return make(op, x, at.vectors)


def _combiner(opcode: str | None, x: Array) -> Computation:
    if opcode is None:
        return array.trace("set", [Shape(x.dtype)] * 2, lambda _, new: new)
    return build.combiner(opcode, x.dtype)


@lowers("index_put _unsafe_index_put")
def index_put(
    call: Call, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    x = widened(x) if accumulate else x
    values = cast(values, x.dtype)
    while values.dims[:1] == (1,):
        values = values[0]
    *skipped, last = indices
    if last is not None and _is_mask(last) and all(index is None for index in skipped):
        mask_axes = range(len(skipped), len(skipped) + last.rank)
        if values.rank <= x.rank - mask_axes.stop:
            mask = cast(last, dtypes.PRED).broadcast(x.dims, mask_axes)
            return where(mask, x + values if accumulate else values, x)
    at = _AdvancedIndex(call, x, indices)
    op = ops.Scatter(
        update_window_dims=at.window_axes,
        inserted_window_dims=at.axes,
        scatter_dims_to_operand_dims=at.axes,
        index_vector_dim=at.vectors.rank - 1,
        to_apply=_combiner("add" if accumulate else None, x),
    )
    return make(op, x, at.vectors, values.broadcast(at.dims))


def put_along(x: Array, positions: Array, updates: Array, axis: int, opcode: str | None) -> Array:
    """The inverse of `take_along`. `positions` may be shorter than `x` on the other axes."""
    batch = other_axes(x.rank, [axis])
    if any(positions.dims[a] != x.dims[a] for a in batch):
        corner = x[tuple(slice(None if a == axis else size) for a, size in enumerate(positions.dims))]
        origin = [full((), 0, dtypes.S32)] * x.rank
        return make("dynamic-update-slice", x, put_along(corner, positions, updates, axis, opcode), *origin)
    op = ops.Scatter(
        inserted_window_dims=(axis,),
        scatter_dims_to_operand_dims=(axis,),
        input_batching_dims=batch,
        scatter_indices_batching_dims=batch,
        index_vector_dim=x.rank,
        to_apply=_combiner(opcode, x),
    )
    return make(op, x, positions, updates)


@lowers("scatter scatter_reduce")
def scatter(
    call: Call,
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    x, index, axis = at_least_1d(widened(x) if reduce else x), at_least_1d(index), axis_of(x, dim)
    positions, updates = checked(call, index, x.dims[axis], error=RuntimeError), cast(source, x.dtype)
    updates = updates[tuple(map(slice, index.dims))] if updates.rank else updates.broadcast(index.dims)
    opcode = reduce and _COMBINERS[reduce]
    if opcode and not include_self:
        identity = {"add": 0, "multiply": 1, "maximum": lowest(x.dtype), "minimum": highest(x.dtype)}[opcode]
        x = put_along(x, positions, full(index.dims, identity, x.dtype), axis, None)
    result = put_along(x, positions, updates, axis, opcode)
    if reduce == "mean":
        ones = full(index.dims, 1, dtypes.S32)
        counts = put_along(full(x.dims, include_self, dtypes.S32), positions, ones, axis, "add")
        counts = array.maximum(counts, 1).astype(x.dtype)
        floors = (result % counts < 0).astype(x.dtype) if x.dtype.is_integer else 0
        result = result / counts - floors
    return result.reshape(call.out.dims)


@lowers("scatter_add")
def scatter_add(call: Call, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(call, x, dim, index, source, "add")


@lowers("index_reduce")
def index_reduce(
    call: Call, x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    source = at_least_1d(source)
    index = index.flatten().broadcast(source.dims, [axis_of(x, dim)])
    return scatter(call, x, dim, index, source, reduce, include_self=include_self)


@lowers("masked_scatter")
def masked_scatter(call: Call, x: Array, mask: Array, source: Array) -> Array:
    _require_elements(source)
    chosen = cast(mask, dtypes.PRED).broadcast(call.out.dims).flatten()
    counts = chosen.astype(array.index_type(chosen.size)).cumsum(0)
    call.require(
        counts[-1] <= source.size, RuntimeError, "the source has fewer elements than the mask selects"
    )
    old = x.broadcast(call.out.dims).flatten()
    return where(chosen, source.flatten().take(counts - 1), old).reshape(call.out.dims)


def _segments(starts: Array, count: int) -> Array:
    """For each of `count` positions, the number of the last segment that starts at or before it."""
    return full([count], 0, dtypes.S64).put(starts, full(starts.dims, 1, dtypes.S64), "add").cumsum(0) - 1


@lowers("repeat_interleave")
def repeat_interleave(call: Call, repeats: Array, *, output_size: int | None = None) -> Array:
    repeats = repeats.astype(dtypes.S64)
    fits = (repeats >= 0) & repeats.sum(0).eq(call.out.size)
    call.require(fits, RuntimeError, "the repeats are negative or do not add up to output_size")
    return _segments(repeats.cumsum(0) - repeats, call.out.size)


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = _BAG_SUM,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Array]:
    """Gives the bags, then what the gradient needs: each index's bag, each bag's size, and each maximum's row."""
    _require_elements(indices)
    count, rows = call.out.dims[0], widened(weight.take(checked(call, indices, weight.dims[0])))
    bags = _segments(checked(call, offsets, indices.size + 1), indices.size)
    used = where(indices.ne(padding_idx), bags, count)
    sizes = full([count], 0, dtypes.S64).put(used, full(used.dims, 1, dtypes.S64), "add")
    if per_sample_weights is not None:
        rows = rows * widened(per_sample_weights)[:, None]
    if mode == _BAG_MAX:
        result = full(call.out.dims, float("-inf"), rows.dtype).put(used, rows, "maximum")
        places = where(rows.eq(result.take(bags)), iota(rows.dims), indices.size)
        winners = indices.take(full(result.dims, indices.size, dtypes.S32).put(used, places, "minimum"))
        result, winners = (where(sizes[:, None] > 0, x, 0) for x in (result, winners))
    else:
        result, winners = full(call.out.dims, 0, rows.dtype).put(used, rows, "add"), sizes
    if mode == _BAG_MEAN:
        result = result / array.maximum(sizes, 1).astype(rows.dtype)[:, None]
    # The sizes of the other results depend on the device and the mode, and some are empty.
    others = zip((bags, sizes, winners), call.shapes[1:])
    return [result, *(x.flatten().pad([0], [prod(s.dims) - x.size]).reshape(s.dims) for x, s in others)]
