"""The `matmul` op: its attributes, its shape check and its meaning in plain HLO."""

from collections.abc import Sequence

from hlocc.ir import Computation, DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, apply, full, iota, make, operands_of, pack
from hlocc.ir.ops.rules import require
from hlocc.kernels.matmul.plans import Plan
from hlocc.kernels.matmul.problem import K_AXIS, Problem, View, name_operands, operand_types


@ops.define("matmul", ops.ONE_OR_MORE)
class Matmul(ops.InternalOp):
    """Batched matrix products of one left operand, which reach their arrays through strides.

    `Operands` lists its operands. Only their element types and row-major order matter, not their shapes. It
    returns a tuple: the product with each right operand, or else the results of the epilogue.
    """

    problems: tuple[Problem, ...]  # one for each right operand
    plan: Plan
    epilogue: Computation | None = None  # of an element of the product, and of each of the extras
    dequantize: Computation | None = None  # of a stored element of the quantized operand, and of its scales

    @property
    def factor_type(self) -> DType:
        return self.problems[0].operand_type

    def flops(self, inst: Instruction) -> int:
        return sum(2 * p.result_size * p.k for p in self.problems)

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        fits = [x.dtype for x in operands] == operand_types(self.problems)
        require(fits, "the operands do not fit the problem")
        results = self.epilogue.results if self.epilogue else self.problems
        require(len(declared.elements) == len(results), "wrong number of results")
        arrays = name_operands(self.problems, operands)
        for p, rhs, result in zip(self.problems, arrays.rhs, declared.elements):
            views = [(p.lhs, p.dims("lhs"), arrays.lhs), (p.rhs, p.dims("rhs"), rhs)]
            views += [(v, p.result_dims, x) for v, x in zip((p.result, *p.extras), (result, *arrays.extras))]
            if p.quantized:
                views += [
                    (v, p.dims(p.quantized, group), x) for (v, group), x in zip(p.scales, arrays.scales)
                ]
            for view, dims, x in views:
                fits = (
                    view.dtype is x.dtype and len(view.strides()) == len(dims) and view.span(dims) <= x.size
                )
                require(fits, f"a view of {list(dims)} does not lie within {x}")
            require(result.size % p.result_size == 0, f"{result} does not hold whole products")
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        """With split-K, the first part takes all of K, and the others are zero."""
        arrays = name_operands(self.problems, (x.flatten() for x in operands_of(inst)))
        results = []
        for p, rhs in zip(self.problems, arrays.rhs):
            matrices = {
                "lhs": arrays.lhs.take(_positions(p.lhs, p.dims("lhs"), arrays.lhs_starts)),
                "rhs": rhs.take(_positions(p.rhs, p.dims("rhs"), arrays.rhs_starts)),
            }
            if self.dequantize and (side := p.quantized):
                scales = [
                    x.take(_positions(view, p.dims(side), grouped_axis=K_AXIS[side], group=group))
                    for x, (view, group) in zip(arrays.scales, p.scales)
                ]
                [matrices[side]] = _mapped(self.dequantize, [matrices[side], *scales])
            a, b = (x.astype(p.operand_type).astype(p.sum_type) for x in matrices.values())
            values = [a @ b, *(x.take(_positions(v, p.result_dims)) for x, v in zip(arrays.extras, p.extras))]
            values = _mapped(self.epilogue, values) if self.epilogue else values
            results += [(x, _positions(p.result, p.result_dims)) for x in values]
        return pack([x.placed(at, shape) for (x, at), shape in zip(results, inst.shape.elements)]).inst


def _positions(
    view: View, dims: Sequence[int], starts: Sequence[Array] = (), *, grouped_axis: int = -1, group: int = 1
) -> Array:
    indices = [iota(dims, axis, dtypes.S64) for axis in range(len(dims))]
    indices[grouped_axis] /= group
    first = full(dims, view.offset, dtypes.S64)
    for index, start in zip(starts, view.starts):
        first += apply("clamp", 0, index[0].astype(dtypes.S64), start.highest) * start.stride
    return sum((index * stride for index, stride in zip(indices, view.strides())), first)


def _mapped(function: Computation, arguments: Sequence[Array]) -> list[Array]:
    """Each result of a scalar computation, for every element of the arguments."""
    arguments = [x.astype(parameter.dtype) for x, parameter in zip(arguments, function.parameters)]
    parts = (Computation.of(function.name, function.parameters, result) for result in function.results)
    return [make(ops.Map(to_apply=part), *arguments) for part in parts]
