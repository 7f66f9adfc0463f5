"""Lowers a grouped product, as a batched one whose kernel gives each matrix only its group's rows or terms."""

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.kernels.matmul.op import GroupedDot
from hlocc.kernels.matmul.plans import CpuGemmPlan
from hlocc.kernels.matmul.problem import SIDES, Side, sum_type
from hlocc.kernels.matmul.select import policy, tiling
from hlocc.kernels.matmul.select.epilogue import find_epilogues
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.lowering import Choice, Product
from hlocc.kernels.matmul.select.operands import Loads, find_operand
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.products import llvm_loads, useful_epilogues
from hlocc.kernels.matmul.select.widening import widening_to
from hlocc.passes.context import Context


def grouped_choice(inst: Instruction, graph: Graph, context: Context) -> Choice:
    op, (lhs, rhs, bounds), target = inst.op_as(GroupedDot), inst.operands, context.target
    groups, dtype = bounds.shape.size - 2, lhs.dtype
    batched = ops.Dot((0,), (0,), (2,), (1,), op.precision)
    factors = (build.broadcast(x, (groups, *x.dims), (1, 2)) if x.shape.rank == 2 else x for x in (lhs, rhs))
    dense = build.make(batched, *factors, shape=Shape(inst.dtype))
    if target.is_gpu:
        loads = dict.fromkeys(SIDES, Loads((dtype,), in_place=True, aligned=True))
        if op.ragged == "rows" and lhs.dims[0] <= groups * policy.MAX_THIN_ROWS and dtype is not dtypes.F64:
            loads["rhs"] = loads["rhs"]._replace(types=widening_to(dtype, ()), narrows=True)
        epilogues = useful_epilogues(inst, graph, context, in_place=True)
        epilogue = next(each for each in epilogues if (each.result.strides() or ())[-1] == 1)
    else:
        loads, dtype = dict.fromkeys(SIDES, llvm_loads(dtype)), sum_type(dtype)
        epilogue = next(find_epilogues(inst, graph))
    operands = {side: _without_segments(dense, side, graph, loads[side]) for side in SIDES}
    product = Product.of(dense, operands, dtype, epilogue, bounds=bounds)
    product = product._replace(dot=inst, problem=product.problem._replace(ragged=op.ragged))
    if not target.is_gpu:
        return Choice((product,), CpuGemmPlan())
    is_heavy = policy.is_heavy(epilogue, product.problem, target)
    return Choice((product,), tiling.grouped_tiling(product.problem, target, is_heavy))


def _without_segments(dense: Instruction, side: Side, graph: Graph, loads: Loads) -> Placed:
    """An operand whose K has one stride, since a group may start anywhere along it."""
    placed = find_operand(dense, side, graph, loads)
    return find_operand(dense, side, graph, loads._replace(in_place=False)) if placed.segment else placed
