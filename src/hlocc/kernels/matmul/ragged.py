"""Expands ragged-dot: into a grouped product where a kernel for that exists, and else into a batched dot."""

from collections.abc import Sequence
from math import prod

from hlocc.errors import UnsupportedError
from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, maximum, minimum, operands_of, where
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.op import GroupedDot
from hlocc.kernels.matmul.problem import Ragged
from hlocc.kernels.matmul.select import policy
from hlocc.passes.context import Context


def expand_ragged_dot(inst: Instruction, context: Context) -> Array:
    lhs, rhs, sizes = operands_of(inst)
    op = inst.op_as(ops.RaggedDot)
    batch, summed, [ragged] = op.lhs_batch_dims, op.lhs_contracting_dims, op.lhs_ragged_dims
    rhs_batch, rhs_summed, grouped = op.rhs_batch_dims, op.rhs_contracting_dims, op.rhs_group_dims
    if not (inst.shape.size and lhs.size and rhs.size):
        return full(inst.dims, 0, inst.dtype)
    free, rhs_free = other_axes(lhs.rank, batch, summed), other_axes(rhs.rank, rhs_batch, rhs_summed, grouped)
    x, sizes = _merged(lhs, batch, free, summed), sizes.astype(dtypes.S32)
    if ragged in batch:  # the groups only cut up the batch
        return _dot(inst, x, _merged(rhs, rhs_batch, rhs_summed, rhs_free)).reshape(inst.dims)
    role = summed if ragged in summed else free
    # One row of sizes serves all, or there is one for each index of the axes before the ragged one.
    outer = [*batch, *role[: role.index(ragged)]]
    if sizes.rank > 1 and list(sizes.dims[:-1]) != [lhs.dims[axis] for axis in outer]:
        raise UnsupportedError(f"group sizes {sizes.inst.shape} do not match the axes before the ragged one")
    count, ends = sizes.dims[-1], sizes.cumsum(-1)
    has_kernel = lhs.dtype is rhs.dtype and policy.has_grouped_kernel(
        lhs.dtype, inst.dtype, count, context.target, exact=op.precision != "default"
    )
    if free == (ragged,) and not batch:
        weights = _merged(rhs, grouped, rhs_summed, rhs_free)
        if has_kernel and policy.suits_grouped_rows(x.dims[1], weights.dims[2], count):
            return _grouped(inst, "rows", x[0], weights, sizes)
        tiles = _Tiles(x.dims[1], sizes, policy.gathered_tile_rows(x.dims[1], count))
        return tiles.times_weights(inst, x[0], weights).reshape(inst.dims)
    if summed == (ragged,) and not batch:
        y = _merged(rhs, rhs_summed, rhs_free)
        if has_kernel and y.dims[1] > 1:
            return _grouped(inst, "terms", x[0], y, sizes)
        if count > 2:
            return (
                _Tiles(y.dims[0], sizes, ceil_div(y.dims[0], count))
                .summed(inst, x[0].mT, y)
                .reshape(inst.dims)
            )
    # Elsewhere every group takes part in every product, with what is not its own masked out.
    group = (iota([lhs.dims[ragged], 1]) >= ends[..., None, :]).astype(dtypes.S32).sum(-1)
    group = _merged(group.broadcast(lhs.dims, [*outer, ragged][-group.rank :]), batch, free, summed)
    masked = where(group[:, None].eq(iota([count, 1, 1])), x[:, None], 0)
    if ragged in summed:
        y = _merged(rhs, rhs_batch, rhs_summed, rhs_free)
        product = _dot(inst, _merged(masked, [0], [1, 2], [3]), y)
        return product.reshape([x.dims[0], count, x.dims[1], y.dims[2]]).move_axis(1, 0).reshape(inst.dims)
    y = _merged(rhs, rhs_batch, (*grouped, *rhs_summed), rhs_free)
    return _dot(inst, _merged(masked, [0], [2], [1, 3]), y).reshape(inst.dims)


def _grouped(inst: Instruction, ragged: Ragged, x: Array, y: Array, sizes: Array) -> Array:
    """The op for the kernel. Its bounds rise and stay within the array, whatever the sizes are."""
    length = x.dims[0] if ragged == "rows" else x.dims[1]
    steps = minimum(maximum(sizes, 0), length).pad([1], [0]).pad([0], [1], length).astype(dtypes.S64)
    bounds = minimum(steps.cumsum(0), length).astype(dtypes.S32)
    op = GroupedDot(ragged, inst.op_as(ops.RaggedDot).precision)
    return make(op, x, y, bounds, shape=Shape(inst.dtype)).reshape(inst.dims)


def _merged(x: Array, *groups: Sequence[int]) -> Array:
    """Returns `x` with one axis for each group of its own."""
    ordered = x.transpose([axis for group in groups for axis in group])
    return ordered.reshape([prod(x.dims[axis] for axis in group) for group in groups])


def _dot(inst: Instruction, x: Array, y: Array, dtype: DType | None = None) -> Array:
    dot = ops.Dot(
        (0,),
        (0,),
        lhs_contracting_dims=(2,),
        rhs_contracting_dims=(1,),
        precision=inst.op_as(ops.RaggedDot).precision,
    )
    return make(dot, x, y, shape=Shape(dtype or inst.dtype))


class _Tiles:
    """Pads each group of rows to whole tiles of this height. Each tile's weights are gathered as they are loaded."""

    def __init__(self, rows: int, sizes: Array, height: int) -> None:
        self.rows, self.groups = rows, sizes.size
        count, tile_counts = min(rows, rows // height + self.groups), (sizes + (height - 1)) / height
        self.ends, tile_ends = sizes.cumsum(-1), tile_counts.cumsum(-1)
        # From a row to its place among the tiles.
        self.shifts = (tile_ends - tile_counts) * height - (self.ends - sizes)
        self.group = _group_of(count, tile_ends)  # past the last group for a spare tile
        self.sources = iota([count * height]).reshape([count, height]) - self.shifts.take(self.group)[:, None]

    def times_weights(self, inst: Instruction, x: Array, weights: Array) -> Array:
        product = _dot(inst, x.take(self.sources), weights.take(self.group))
        product, group = _merged(product, [0, 1], [2]), _group_of(self.rows, self.ends)
        return where(
            (group < self.groups)[:, None], product.take(iota([self.rows]) + self.shifts.take(group)), 0
        )

    def summed(self, inst: Instruction, x: Array, y: Array) -> Array:
        """Returns x' y over the rows of each group."""
        is_own = self.sources < minimum(self.ends.take(self.group), self.rows)[:, None]
        x, y = (where(is_own[..., None], each.take(self.sources), 0) for each in (x, y))
        dtype = dtypes.F32 if inst.dtype in (dtypes.BF16, dtypes.F16) else inst.dtype
        products = _dot(inst, x.mT, y, dtype)
        zeros = full([self.groups, *products.dims[1:]], 0, dtype)
        return zeros.put(self.group, products, "add").astype(inst.dtype)


def _group_of(count: int, ends: Array) -> Array:
    return (iota([count, 1]) >= ends).astype(dtypes.S32).sum(-1)
