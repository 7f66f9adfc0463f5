"""What every method asks about a dot: its operands, their dequantization and its epilogues."""

from hlocc.ir import DType, Instruction, dtypes
from hlocc.kernels.matmul.problem import SIDES, Side, sum_type
from hlocc.kernels.matmul.select import policy
from hlocc.kernels.matmul.select.dequantization import Dequantization, find_dequantization
from hlocc.kernels.matmul.select.epilogue import Epilogue, find_epilogues
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.lowering import Product
from hlocc.kernels.matmul.select.operands import Loads, Sizes, find_operands
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.widening import widening_to
from hlocc.passes.context import Context

_LLVM_FP8 = (dtypes.F8E4M3FN, dtypes.F8E5M2)  # those that the kernels in the kernel language can widen


def llvm_loads(dtype: DType) -> Loads:
    """What the kernels in the kernel language do as they load an operand."""
    return Loads(widening_to(sum_type(dtype), _LLVM_FP8), narrows=True, in_place=True)


def plain_product(dot: Instruction, dtype: DType, graph: Graph) -> Product:
    """The product for the kernels that convert operands as they load them, and do no arithmetic after it."""
    operands = find_operands(dot, graph, dict.fromkeys(SIDES, llvm_loads(dtype)))
    return Product.of(dot, operands, sum_type(dtype), moves_after(dot, graph))


def moves_after(dot: Instruction, graph: Graph) -> Epilogue:
    return [epilogue for epilogue in find_epilogues(dot, graph) if epilogue.is_bare][-1]


def dequantization(
    dot: Instruction, operands: dict[Side, Placed], graph: Graph, loads: Loads
) -> Dequantization | None:
    """That of the larger operand, if the kernel reads each of its elements once."""
    sizes = Sizes.of(dot)
    if not policy.is_thin(sizes) or dot.dtype is dtypes.F64:
        return None
    return find_dequantization(operands[sizes.larger_side], sizes.larger_side, dot, graph, loads)


def useful_epilogues(dot: Instruction, graph: Graph, context: Context, *, in_place: bool) -> list[Epilogue]:
    """Those worth fusing, the longest first. One that only widens the result would write more bytes."""
    chosen, narrowest = [], dot.dtype.itemsize
    for epilogue in find_epilogues(dot, graph, in_place=in_place):
        if not epilogue.is_bare and not context.enables("epilogues"):
            continue
        output = epilogue.outputs[0]
        if output.dtype.is_float or epilogue.function is None:
            narrowest = min(narrowest, output.dtype.itemsize)
            if output.dtype.itemsize == narrowest or output in graph.stored or epilogue.base:
                chosen.append(epilogue)
    return chosen[::-1]
