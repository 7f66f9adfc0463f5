"""Ops that make tensors, copy them, or move their elements to places that are known when compiling."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import Shape, array, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, where
from hlocc.ir.shape import other_axes
from hlocc.pytorch import tensors
from hlocc.pytorch.graph import TensorSpec
from hlocc.pytorch.lowerings.table import Call, Number, Operand, along, axis_of, cast, lowers, working_type

# New tensors


@lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor")
def empty(call: Call, *_: Any, **__: Any) -> Array:
    return full(call.out.dims, 0, call.out.dtype)


@lowers("full full_like")
def filled(call: Call, _: Any, value: Operand, **__: Any) -> Array:
    return cast(value, call.out.dtype).broadcast(call.out.dims)


@lowers("scalar_tensor")
def scalar_tensor(call: Call, value: Number, **_: Any) -> Array:
    return cast(value, call.out.dtype)


@lowers("arange")
def arange(call: Call, *bounds: Number, **_: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not call.out.dtype.is_float:
        return iota(call.out.dims, 0, call.out.dtype) * step + start
    is_whole = isinstance(start, int) and isinstance(step, int)
    return iota(call.out.dims, 0, dtypes.S64 if is_whole else dtypes.F64) * step + start


@lowers("prims.iota")
def prims_iota(call: Call, length: int, *, start: int, step: int, **_: Any) -> Array:
    return arange(call, start, length, step)


# Copies


@lowers("clone _to_copy lift_fresh_copy prims.convert_element_type")
def converted(call: Call, x: Array, *_: Any, **__: Any) -> Array:
    return x


@lowers("copy")
def copy(call: Call, _: Array, source: Array, non_blocking: bool = False) -> Array:
    extra = max(source.rank - call.out.rank, 0)
    return cast(source, call.out.dtype).reshape(source.dims[extra:]).broadcast(call.out.dims)


@lowers("resize")
def resize(call: Call, x: Array, *_: Any, **__: Any) -> Array:
    """Keeps the start of the memory. PyTorch leaves new elements undefined."""
    spec, result = call.node.args[0].tensor, call.node.writes[0].tensor
    if not tensors.is_dense(spec):
        raise UnsupportedError("its argument has gaps or repeats")
    return tensors.from_stored(tensors.as_stored(x, spec).flatten().pad([0], [result.size - x.size]), result)


# Views


@lowers("alias detach lift_fresh _unsafe_view squeeze unsqueeze prims.view_of", view=True)
def reshaped(call: Call, x: Array, *_: Any) -> Array:
    return x.reshape(call.out.dims)


@lowers("view", view=True)
def view(call: Call, x: Array, _: Any) -> Array:
    dtype = call.out.dtype
    if dtype is x.dtype:
        return x.reshape(call.out.dims)
    if dtype.is_complex or x.dtype.is_complex or dtypes.PRED in (dtype, x.dtype):
        raise UnsupportedError(f"it reads {x.dtype} as {dtype}")
    if dtype.bits > x.dtype.bits:
        x = x.reshape([*call.out.dims, dtype.bits // x.dtype.bits])
    return make("bitcast-convert", x, shape=Shape(dtype)).reshape(call.out.dims)


@lowers("permute", view=True)
def permute(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.transpose([dim % x.rank for dim in dims])


@lowers("expand", view=True)
def expand(call: Call, x: Array, *_: Any, **__: Any) -> Array:
    return x.broadcast(call.out.dims)


@lowers("prims.broadcast_in_dim", view=True)
def broadcast_in_dim(call: Call, x: Array, dims: Sequence[int], axes: Sequence[int]) -> Array:
    return x.broadcast(dims, axes)


@lowers("slice", view=True)
def slice_(
    call: Call, x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x[along(axis_of(x, dim), slice(start, end, step))]


@lowers("select", view=True)
def select(call: Call, x: Array, dim: int, index: int) -> Array:
    axis = axis_of(x, dim)
    if not -x.dims[axis] <= index < x.dims[axis]:
        raise UnsupportedError("its index is out of range")
    return x[along(axis, index)]


@lowers("split_with_sizes", view=True)
def split(call: Call, x: Array, _: Any, dim: int = 0) -> list[Array]:
    axis = axis_of(x, dim)
    edges = itertools.accumulate((shape.dims[axis] for shape in call.shapes), initial=0)
    return [x[along(axis, slice(start, end))] for start, end in itertools.pairwise(edges)]


@lowers("diagonal", view=True)
def diagonal(call: Call, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    rows, columns = dim1 % x.rank, dim2 % x.rank
    x = x.transpose([*other_axes(x.rank, (rows, columns)), rows, columns])
    width, first = x.dims[-1], offset if offset >= 0 else -offset * x.dims[-1]
    flat = x.reshape([*x.dims[:-2], prod(x.dims[-2:])])
    return flat[..., first : first + call.out.dims[-1] * (width + 1) : width + 1]


@lowers("unfold", view=True)
def unfold(call: Call, x: Array, dim: int, size: int, step: int) -> Array:
    if not x.rank:
        return x.broadcast(call.out.dims)
    axis = axis_of(x, dim)
    grid = (call.out.dims[axis], size)
    return x.take(iota(grid, 0) * step + iota(grid, 1), axis).move_axis(axis + 1, -1)


def _positions(spec: TensorSpec, available: int) -> Array:
    """Where in its memory each element of a strided tensor lies."""
    last = spec.offset + sum((size - 1) * stride for size, stride in zip(spec.dims, spec.strides))
    if spec.offset < 0 or last >= available:
        raise UnsupportedError("it reaches memory outside its argument")
    dtype = array.index_type(available)
    steps = (iota(spec.dims, axis, dtype) * stride for axis, stride in enumerate(spec.strides))
    return sum(steps, full(spec.dims, spec.offset, dtype))


@lowers("as_strided", view=True)
def as_strided(call: Call, *_: Any, **__: Any) -> Array:
    (flat, first), spec = call.storage(), call.node.writes[0].tensor
    spec = replace(spec, offset=spec.offset - first)
    if window := tensors.window_of(spec):
        start = spec.offset - window.lead
        if 0 <= start <= flat.size - prod(window.block):
            return window.read(flat[start : start + prod(window.block)], spec.dims)
    return flat.take(_positions(spec, flat.size))


# Joining and updating


@lowers("as_strided_scatter")
def as_strided_scatter(
    call: Call,
    x: Array,
    update: Array,
    dims: Sequence[int],
    strides: Sequence[int],
    offset: int | None = None,
) -> Array:
    spec = call.node.args[0].tensor
    if not tensors.is_dense(spec):
        raise UnsupportedError("its argument has gaps or repeats")
    start = 0 if offset is None else offset - spec.offset
    positions = _positions(replace(spec, dims=tuple(dims), strides=tuple(strides), offset=start), x.size)
    return tensors.from_stored(
        tensors.as_stored(x, spec).flatten().put(positions, cast(update, x.dtype)), spec
    )


@lowers("slice_scatter")
def slice_scatter(
    call: Call,
    x: Array,
    update: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    axis, update = axis_of(x, dim), cast(update, x.dtype)
    places = range(x.dims[axis])[start:end:step]
    if not places:
        return x
    if step == 1 and not _is_splat(x):
        return x.updated(axis, full((), places[0], array.index_type(x.size)), update)
    edges = (places[0], x.dims[axis] - 1 - places[-1], step - 1)
    pad = ops.Pad(*(tuple(amount if a == axis else 0 for a in range(x.rank)) for amount in edges))
    if _is_splat(x):
        return make(pad, update, Array(x.inst.operands[0]))
    distance = iota(x.dims, axis) - places[0]
    is_new = (distance >= 0) & (distance <= places[-1] - places[0]) & (distance % step).eq(0)
    return where(is_new, make(pad, update, full((), 0, x.dtype)), x)


def _is_splat(x: Array) -> bool:
    return isinstance(x.inst.op, ops.Broadcast) and not x.inst.operands[0].dims


@lowers("select_scatter")
def select_scatter(call: Call, x: Array, update: Array, dim: int, index: int) -> Array:
    axis = axis_of(x, dim)
    if not -x.dims[axis] <= index < x.dims[axis]:
        raise UnsupportedError("its index is out of range")
    start = index % x.dims[axis]
    return slice_scatter(call, x, update[(*[slice(None)] * axis, None)], axis, start, start + 1)


@lowers("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: Array, update: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    if not update.size:
        return x
    rows, columns = iota(x.dims, dim1), iota(x.dims, dim2)
    along_diagonal = dim1 if offset >= 0 else dim2
    update = cast(update, x.dtype).pad([0], [x.dims[along_diagonal] - update.dims[-1]])
    axes = [*other_axes(x.rank, (dim1 % x.rank, dim2 % x.rank)), along_diagonal % x.rank]
    return where((columns - rows).eq(offset), update.broadcast(x.dims, axes), x)


@lowers("cat")
def cat(call: Call, parts: Sequence[Array], dim: int = 0) -> Array:
    return array.concatenate([cast(part, call.out.dtype) for part in parts if part.size], dim)


@lowers("constant_pad_nd")
def constant_pad_nd(call: Call, x: Array, pad: Sequence[int], value: Number = 0) -> Array:
    return x.pad(pad[0::2][::-1], pad[1::2][::-1], value)


@lowers("flip prims.rev")
def flip(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.flip(*dims) if x.rank else x


@lowers("repeat")
def repeat(call: Call, x: Array, repeats: Sequence[int]) -> Array:
    sizes = (1,) * (len(repeats) - x.rank) + x.dims
    pairs = [size for pair in zip(repeats, sizes) for size in pair]
    return x.reshape(sizes).broadcast(pairs, range(1, len(pairs), 2)).reshape(call.out.dims)


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(call: Call, gradient: Array, x: Array, padding: Sequence[int]) -> Array:
    gradient = gradient.astype(working_type(gradient.dtype))
    for axis, low in zip(reversed(range(x.rank)), padding[0::2]):
        size = x.dims[axis]
        sources = array.minimum(array.maximum(iota([gradient.dims[axis]]) - low, 0), size - 1)
        rows = gradient.move_axis(axis, 0)
        gradient = full([size, *rows.dims[1:]], 0, rows.dtype).put(sources, rows, "add").move_axis(0, axis)
    return gradient
