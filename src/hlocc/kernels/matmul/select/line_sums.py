"""Finds a sum of an epilogue's result that its kernel can begin, such as a bias's gradient.

The result is a sequence of contiguous lines, and the sum adds them all up. Each tile stores the sum of its own, and a
small reduction of those takes the place of a pass over the whole result.
"""

from collections.abc import Iterator

from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.match import combiner_opcode, is_positive_zero
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.lowering import Product


def with_line_sums(product: Product, graph: Graph) -> Product:
    """The product, with the sum if there is one. A kernel without an epilogue is shared by more dots, and stays so."""
    p, epilogue = product.problem, product.epilogue
    if p.batch or epilogue.base or not epilogue.function or p.result.column != 1:
        return product
    found = (x for x in _readers(epilogue.outputs[0], graph) if _sums_lines(x, p.n))
    return product._replace(line_sums=next(found, None))


def _readers(value: Instruction, graph: Graph) -> Iterator[Instruction]:
    """What uses the value's elements as they are and in their order."""
    for user in graph.users[value]:
        if user.opcode == "reshape" or (user.opcode == "convert" and user.dtype is dtypes.F32):
            yield from _readers(user, graph)
        else:
            yield user


def _sums_lines(inst: Instruction, length: int) -> bool:
    op = inst.op
    if not isinstance(op, ops.Reduce) or combiner_opcode(op.to_apply) != "add":
        return False
    is_over_leading_axes = sorted(op.dimensions) == list(range(len(op.dimensions)))
    return is_over_leading_axes and inst.shape.size == length and is_positive_zero(inst.operands[1])
