"""The `matmul` op: its attributes, its shape check and its meaning in plain HLO. `ir.matmul` describes it."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Computation, DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, apply, full, iota, make, operands_of, pack
from hlocc.ir.ops.rules import require
from hlocc.kernels.matmul.problem import Problem, Tiling, View


def _terms_axis(side: int | None) -> int:
    return -2 if side else -1


def _factor_dims(p: Problem, side: int | None) -> tuple[int, ...]:
    return (*p.batch, p.k, p.n) if side else (*p.batch, p.m, p.k)


def _require_view(view: View, dims: Sequence[int], array: Shape, moved: int = 0) -> None:
    highest = view.offset + moved + sum((size - 1) * step for size, step in zip(dims, view.strides()))
    if view.dtype is not array.dtype or len(view.strides()) != len(dims) or highest >= array.size:
        raise InvalidProgramError(f"{view} of {list(dims)} does not lie within {array}")


def _positions(view: View, dims: Sequence[int], grouped_axis: int = -1, group: int = 1) -> Array:
    indices = [iota(dims, axis, dtypes.S64) for axis in range(len(dims))]
    indices[grouped_axis] /= group
    start = full(dims, view.offset, dtypes.S64)
    return sum((index * stride for index, stride in zip(indices, view.strides())), start)


def _mapped(function: Computation, arguments: Sequence[Array]) -> list[Array]:
    """Each result of a scalar computation, for every element of the arguments."""
    arguments = [x.astype(parameter.dtype) for x, parameter in zip(arguments, function.parameters)]
    parts = (Computation.of(function.name, function.parameters, result) for result in function.results)
    return [make(ops.Map(to_apply=part), *arguments) for part in parts]


@ops.define("matmul", ops.ONE_OR_MORE)
class Matmul(ops.InternalOp):
    problems: tuple[Problem, ...]  # one for each right matrix
    method: str  # the kernel or library that does the work
    plan: Tiling | int | str  # a GPU's tiles, the CPU's number of splits, or a library's settings as JSON
    epilogue: Computation | None = None
    dequantize: Computation | None = None

    @property
    def factor_type(self) -> DType:
        return self.problems[0].factor_type

    def flops(self, inst: Instruction) -> int:
        return sum(2 * p.batches * p.m * p.n * p.k for p in self.problems)

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        problems, epilogue = self.problems, self.epilogue
        first = problems[0]
        inputs = operands[1 + len(problems) + len(first.starts) :]
        require(len(inputs) == len(first.extras) + len(first.scales), "the operands do not fit the problem")
        require(
            len(declared.elements) == len(epilogue.results if epilogue else problems),
            "wrong number of results",
        )
        for p, rhs, result in zip(problems, operands[1:], declared.elements):
            _require_view(p.lhs, _factor_dims(p, 0), operands[0])
            _require_view(
                p.rhs, _factor_dims(p, 1), rhs, sum(highest * step for _, highest, step in p.starts)
            )
            _require_view(p.result, (*p.batch, p.m, p.n), result)
            require(result.size % (p.batches * p.m * p.n) == 0, f"{result} does not hold whole products")
        for view, extra in zip(first.extras, inputs):
            _require_view(view, (*first.batch, first.m, first.n), extra)
        for (view, group), scale in zip(first.scales, inputs[len(first.extras) :]):
            dims = list(_factor_dims(first, first.quantized))
            dims[_terms_axis(first.quantized)] //= group
            _require_view(view, dims, scale)
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        """The first part of a split sum takes all the terms, and the others are zero."""
        problems, epilogue, dequantize = self.problems, self.epilogue, self.dequantize
        operands = iter(x.flatten() for x in operands_of(inst))
        lhs = next(operands)
        rhs, starts, extras, scales = (
            [next(operands) for _ in each]
            for each in (problems, problems[0].starts, problems[0].extras, problems[0].scales)
        )
        results = []
        for p, right in zip(problems, rhs):
            moved = _positions(p.rhs, _factor_dims(p, 1))
            for start, (_, highest, stride) in zip(starts, p.starts):
                moved += apply("clamp", 0, start[0].astype(dtypes.S64), highest) * stride
            factors = [lhs.take(_positions(p.lhs, _factor_dims(p, 0))), right.take(moved)]
            if dequantize and p.quantized is not None:
                weights, axis = factors[p.quantized], _terms_axis(p.quantized)
                loaded = [x.take(_positions(v, weights.dims, axis, n)) for x, (v, n) in zip(scales, p.scales)]
                [factors[p.quantized]] = _mapped(dequantize, [weights, *loaded])
            left, right = (x.astype(p.factor_type).astype(p.sum_type) for x in factors)
            values = [left @ right]
            values += [x.take(_positions(view, values[0].dims)) for x, view in zip(extras, p.extras)]
            positions = _positions(p.result, values[0].dims)
            results += [(x, positions) for x in (_mapped(epilogue, values) if epilogue else values)]
        return pack([x.placed(at, shape) for (x, at), shape in zip(results, inst.shape.elements)]).inst
