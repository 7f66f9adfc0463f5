"""The instructions that stand for a dot, once its method is chosen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hlocc.intmath import ceil_div
from hlocc.ir import Computation, DType, Instruction, Shape, build, dtypes
from hlocc.kernels.matmul.op import Matmul
from hlocc.kernels.matmul.plans import CpuGemmPlan, CpuGemvPlan, MatrixUnit, Plan
from hlocc.kernels.matmul.problem import Operands, Problem, Scale, Side
from hlocc.kernels.matmul.select.dequantization import Dequantization
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.operands import dot_axes, index_arrays, make_problem
from hlocc.kernels.matmul.select.placement import Placed


def dot_as_reduce(dot: Instruction) -> Instruction:
    """Any dot, as a sum over the broadcast product of its operands."""
    dtype = dtypes.F32 if dot.dtype in (dtypes.BF16, dtypes.F16) else dot.dtype
    left, right = dot_axes(dot)
    dims = (*dot.dims, *(dot.operands[0].dims[axis] for axis in left.summed))
    batch, summed = range(len(left.batch)), range(dot.shape.rank, len(dims))
    first_column = len(batch) + len(left.free)
    free = (range(len(batch), first_column), range(first_column, dot.shape.rank))
    operands = []
    for x, axes, own in zip(dot.operands, (left, right), free):
        place = dict(zip((*axes.batch, *axes.free, *axes.summed), (*batch, *own, *summed)))
        operands.append(build.broadcast(build.convert(x, dtype), dims, [place[a] for a in sorted(place)]))
    return build.convert(build.sum_over(build.make("multiply", *operands), summed), dot.dtype)


class Product(NamedTuple):
    """A dot with its operands found and its epilogue chosen."""

    dot: Instruction
    problem: Problem
    lhs: Instruction
    rhs: Instruction
    indices: tuple[Instruction, ...]
    epilogue: Epilogue
    dequantization: Dequantization | None = None
    line_sums: Instruction | None = None  # a reduction of the epilogue's first output

    @staticmethod
    def of(
        dot: Instruction,
        operands: dict[Side, Placed],
        dtype: DType,
        epilogue: Epilogue,
        dequantization: Dequantization | None = None,
        bounds: Instruction | None = None,
    ) -> "Product":
        """The product, with the operands exchanged if that makes the rows of the result contiguous."""
        if dequantization:
            operands = operands | {dequantization.side: dequantization.weights}
        lhs, rhs, scales = operands["lhs"], operands["rhs"], dequantization.scales if dequantization else ()
        arrays = [lhs, rhs, epilogue.result, *epilogue.inputs, *scales]
        indices = tuple(dict.fromkeys([*([bounds] if bounds else []), *index_arrays(arrays)]))
        problem = make_problem(dot, arrays, indices, dtype)
        if dequantization:
            count = len(epilogue.inputs)
            problem = problem._replace(
                extras=problem.extras[:count],
                scales=tuple(map(Scale, problem.extras[count:], dequantization.groups)),
                quantized=dequantization.side,
            )
        product = Product(dot, problem, lhs.array, rhs.array, indices, epilogue, dequantization)
        return product if problem.result.column == 1 else product.transposed()

    def transposed(self) -> "Product":
        return self._replace(problem=self.problem.transposed(), lhs=self.rhs, rhs=self.lhs)


class Choice(NamedTuple):
    """One way to compute products in one launch: GEMVs of one left operand, or GEMMs that are alike."""

    products: tuple[Product, ...]
    plan: Plan

    @property
    def is_side_by_side(self) -> bool:
        return isinstance(self.plan, MatrixUnit) and len(self.products) > 1

    def operands(self) -> list[Instruction]:
        if self.is_side_by_side:
            return [x for product in self.products for x in Choice((product,), self.plan).operands()]
        first = self.products[0]
        reads = Operands(
            lhs=first.lhs,
            rhs=[product.rhs for product in self.products],
            extras=[placed.array for placed in first.epilogue.inputs],
            scales=[placed.array for placed in first.dequantization.scales] if first.dequantization else [],
            indices=first.indices,
        ).flat()
        return [*reads, first.epilogue.base] if first.epilogue.base else reads

    def outputs(self) -> list[Instruction]:
        outputs = [output for product in self.products for output in product.epilogue.outputs]
        return [*outputs, sums] if (sums := self.products[0].line_sums) else outputs

    def build(self, operands: Sequence[Instruction]) -> list[Instruction]:
        """What replaces the `outputs`. Adding the parts of split-K and of line sums is left to fusion."""
        first, outputs, split_k = self.products[0], self.outputs(), self.plan.split_k
        shapes = [output.shape for output in outputs]
        if split_k > 1 or isinstance(self.plan, CpuGemmPlan | CpuGemvPlan) or outputs[0].dtype.is_integer:
            shapes = [Shape(first.problem.sum_type, (split_k, *shape.dims)) for shape in shapes]
        problems = tuple(
            product.problem._replace(result=product.problem.result._replace(dtype=shape.dtype))
            for product, shape in zip(self.products, shapes)
        )
        dequantize = first.dequantization.function if first.dequantization else None
        op = Matmul(problems, self.plan, first.epilogue.function, dequantize)
        if self.is_side_by_side:
            op = replace(op, problems=problems[:1], count=len(self.products))
        if first.line_sums:
            op, shapes[-1] = replace(op, has_line_sums=True), self._partial_line_sums()
        matmul = build.make(op, *operands, shape=Shape.tuple_of(shapes))
        matmul.name, matmul.location = first.dot.name, first.dot.location
        totals = [build.sum_over(x, [0]) if split_k > 1 else x for x in build.unpack(matmul)]
        if first.line_sums:
            totals[-1] = build.sum_over(totals[-1], [0])
        return [build.convert(build.reshape(x, out.dims), out.dtype) for x, out in zip(totals, outputs)]

    def _partial_line_sums(self) -> Shape:
        p, t = self.products[0].problem, self.plan
        assert isinstance(t, MatrixUnit)
        return Shape(dtypes.F32, (ceil_div(p.m, t.rows), p.n))

    def alone(self) -> Computation:
        """The choice as a program of its own, for timing."""
        shapes = [operand.shape for operand in self.operands()]
        return build.trace("matmul", shapes, lambda *parameters: build.pack(self.build(parameters)))
