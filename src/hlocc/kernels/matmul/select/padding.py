"""Rounds off the odd sizes of large products, since a matrix unit is fed at full speed only by 16-byte loads,
and a library splits a sum well only into equal parts."""

from hlocc.ir import Instruction, Shape, build
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.problem import sum_type
from hlocc.kernels.matmul.select.factors import Sizes, factor_type

_SHORTEST_SIDE = 128  # from here on, copying the operands costs little beside multiplying them
_LONG_SUM, _SMALL_RESULT = 1 << 16, 1 << 18


def padded_dot(dot: Instruction) -> Instruction | None:
    """The dot of operands whose last dimensions are filled up with zeros, cut back to size."""
    dtype = factor_type(dot) if dot.opcode == "dot" else None
    if dtype is None or dtype.itemsize > 4 or min(Sizes.of(dot)[1:]) < _SHORTEST_SIDE:
        return None
    multiple = 16 // dtype.itemsize
    batch, summed = (
        [dot.attrs[f"{side}_{kind}_dims"] for side in ("lhs", "rhs")] for kind in ("batch", "contracting")
    )
    free = [other_axes(x.shape.rank, batch[side], summed[side]) for side, x in enumerate(dot.operands)]
    added = [[0] * x.shape.rank for x in dot.operands]
    for side, x in enumerate(dot.operands):
        last = x.shape.rank - 1
        for axis in {last, free[1][-1]} if side else {last}:  # the second becomes the result's last
            missing = -x.dims[axis] % multiple if x.dims[axis] >= 8 * multiple else 0
            if axis in summed[side]:
                added[side][axis] = added[1 - side][summed[1 - side][summed[side].index(axis)]] = missing
            elif axis in free[side]:
                added[side][axis] = missing
    if not any(map(any, added)):
        return None
    lhs, rhs = map(_padded, dot.operands, added)
    dims = [*(lhs.dims[axis] for axis in (*batch[0], *free[0])), *(rhs.dims[axis] for axis in free[1])]
    whole = build.make("dot", lhs, rhs, shape=Shape(dot.dtype, tuple(dims)), **dot.attrs)
    return whole if whole.dims == dot.dims else build.slice_(whole, [0] * len(dims), dot.dims)


def without_ragged_tail(dot: Instruction) -> Instruction | None:
    """A long sum with a small result, as one that can be split evenly plus its last few terms."""
    if dot.opcode != "dot" or not dot.dtype.is_float or len(dot.attrs["lhs_contracting_dims"]) != 1:
        return None
    batch, m, n, k = Sizes.of(dot)
    if batch or k < _LONG_SUM or k % 32 == 0 or min(m, n) <= 8 or m * n > _SMALL_RESULT:
        return None
    whole, dtype = k - k % (1 << k.bit_length() - 7), sum_type(dot.dtype)

    def over(start: int, limit: int) -> Instruction:
        pieces = []
        for x, side in zip(dot.operands, ("lhs", "rhs")):
            starts, limits, (axis,) = [0] * x.shape.rank, list(x.dims), dot.attrs[f"{side}_contracting_dims"]
            starts[axis], limits[axis] = start, limit
            pieces.append(build.slice_(x, starts, limits))
        return build.make("dot", *pieces, shape=Shape(dtype, dot.dims), **dot.attrs)

    return build.convert(build.make("add", over(0, whole), over(whole, k)), dot.dtype)


def _padded(x: Instruction, added: list[int]) -> Instruction:
    if not any(added):
        return x
    none = (0,) * len(added)
    return build.make("pad", x, build.full(Shape(x.dtype), 0), low=none, high=tuple(added), interior=none)
