"""Makes a batch of a product whose large operand could otherwise not be read where it lies.

In `einsum("td,edf->tef", x, w)`, the columns (e, f) of `w` have no one stride. With `e` as a batch axis, along
which `x` is broadcast, they do.
"""

from math import prod

from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.matmul.problem import SIDES
from hlocc.kernels.matmul.select import policy
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.operands import Loads, Sizes, dot_axes, earliest, matrix_axes, operand_type
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.widening import FP8, widening_to


def batch_free_axes(computation: Computation) -> None:
    graph = Graph(computation)
    batched = {dot: _batched(dot, graph) for dot in computation.instructions if dot.opcode == "dot"}
    if any(batched.values()):
        rewrite(computation, batched.get)


def _batched(dot: Instruction, graph: Graph) -> Instruction | None:
    sizes, dtype = Sizes.of(dot), operand_type(dot)
    side, few = sizes.larger_side, min(sizes.m, sizes.n)
    x, free = dot.operands[SIDES.index(side)], dot_axes(dot)[SIDES.index(side)].free
    if dtype is None or not (dot.shape.size and sizes.k) or sum(x.dims[axis] > 1 for axis in free) < 2:
        return None
    is_thin = few <= policy.MAX_THIN_ROWS
    loads = Loads(widening_to(dtype, FP8) if is_thin else (dtype,), narrows=is_thin, in_place=True)
    *batch, rows, columns = matrix_axes(dot, side)
    for count in range(len(free)):
        outer, inner = free[:count], free[count:]
        if prod(x.dims[axis] for axis in inner) < policy.min_batched_side(few):
            break
        matrix = [inner, columns] if side == "lhs" else [rows, inner]
        found = earliest(
            Placed.of(x, [*batch, *([axis] for axis in outer), *matrix]), side, dot, graph, loads
        )
        if found and graph.is_in_memory(found.array):
            return _with_batch(dot, SIDES.index(side), outer) if outer else None
    return None


def _with_batch(dot: Instruction, large: int, outer: tuple[int, ...]) -> Instruction:
    """The same dot, with these free axes of operand number `large` as its last batch axes."""
    operands, axes, small = list(dot.operands), dot_axes(dot), 1 - large
    rank, added = operands[small].shape.rank, [operands[large].dims[axis] for axis in outer]
    operands[small] = build.broadcast(operands[small], [*operands[small].dims, *added], range(rank))
    new = {large: outer, small: tuple(range(rank, rank + len(outer)))}
    op = ops.Dot(
        lhs_batch_dims=axes[0].batch + new[0],
        rhs_batch_dims=axes[1].batch + new[1],
        lhs_contracting_dims=axes[0].summed,
        rhs_contracting_dims=axes[1].summed,
        precision=dot.op_as(ops.Dot).precision,
    )
    product = build.make(op, *operands, shape=Shape(dot.dtype))
    order, first = list(range(dot.shape.rank)), len(axes[0].batch)
    if large == 1:  # the new axes belong after the left operand's
        middle, end = first + len(outer), first + len(outer) + len(axes[0].free)
        order[first:end] = [*range(middle, end), *range(first, middle)]
    return build.transpose(product, order)
