"""Rounds off the odd sizes of large products.

A matrix unit is fed at full speed only by 16-byte loads, and a library's split-K needs equal parts.
"""

from hlocc.intmath import log2, round_down
from hlocc.ir import Instruction, Shape, build, ops
from hlocc.kernels.matmul.problem import VECTOR_BYTES, sum_type
from hlocc.kernels.matmul.select.operands import Sizes, dot_axes, operand_type
from hlocc.kernels.matmul.select.policy import MAX_GEMV_ROWS

_MIN_PADDED_SIDE = 128  # from here on, copying the operands costs little beside multiplying them
_MIN_PADDED_VECTORS = 8  # along one dimension
_LONG_K, _SMALL_RESULT = 1 << 16, 1 << 18
_TAIL_SHARE = 64  # a tail is shorter than this fraction of K


def padded_dot(dot: Instruction) -> Instruction | None:
    """The dot of operands whose last dimensions are filled up with zeros, cut back to size."""
    dtype = operand_type(dot) if dot.opcode == "dot" else None
    if dtype is None or dtype.itemsize > 4 or min(Sizes.of(dot)[1:]) < _MIN_PADDED_SIDE:
        return None
    (lhs, rhs), (left, right), multiple = dot.operands, dot_axes(dot), VECTOR_BYTES // dtype.itemsize

    def missing(x: Instruction, axes: set[int]) -> dict[int, int]:
        return {a: -x.dims[a] % multiple for a in axes if x.dims[a] >= _MIN_PADDED_VECTORS * multiple}

    lhs_added = missing(lhs, {lhs.shape.rank - 1} - set(left.batch))
    # The right operand's last free axis becomes the result's last.
    rhs_added = missing(rhs, {rhs.shape.rank - 1, right.free[-1]} - set(right.batch))
    for a, b in zip(left.summed, right.summed):
        lhs_added[a] = rhs_added[b] = lhs_added.get(a) or rhs_added.get(b, 0)
    if not any((*lhs_added.values(), *rhs_added.values())):
        return None
    lhs, rhs = _padded(lhs, lhs_added), _padded(rhs, rhs_added)
    dims = (*(lhs.dims[axis] for axis in (*left.batch, *left.free)), *(rhs.dims[axis] for axis in right.free))
    whole = build.make(dot.op, lhs, rhs, shape=Shape(dot.dtype, dims))
    return whole if dims == dot.dims else build.slice_(whole, [0] * len(dims), dot.dims)


def _padded(x: Instruction, added: dict[int, int]) -> Instruction:
    none, high = (0,) * x.shape.rank, tuple(added.get(axis, 0) for axis in range(x.shape.rank))
    pad = ops.Pad(low=none, high=high, interior=none)
    return build.make(pad, x, build.full(Shape(x.dtype), 0)) if any(high) else x


def without_ragged_tail(dot: Instruction) -> Instruction | None:
    """A dot with a long K and a small result, as one whose K can be split evenly plus a short one."""
    if not (isinstance(dot.op, ops.Dot) and dot.dtype.is_float and len(dot.op.lhs_contracting_dims) == 1):
        return None
    batch, m, n, k = Sizes.of(dot)
    if batch or k < _LONG_K or k % 32 == 0 or min(m, n) <= MAX_GEMV_ROWS or m * n > _SMALL_RESULT:
        return None

    def over(start: int, limit: int) -> Instruction:
        pieces = []
        for x, axes in zip(dot.operands, dot_axes(dot)):
            starts, limits, (axis,) = [0] * x.shape.rank, list(x.dims), axes.summed
            starts[axis], limits[axis] = start, limit
            pieces.append(build.slice_(x, starts, limits))
        return build.make(dot.op, *pieces, shape=Shape(sum_type(dot.dtype), dot.dims))

    even = round_down(k, 1 << log2(k // _TAIL_SHARE))
    return build.convert(build.make("add", over(0, even), over(even, k)), dot.dtype)
