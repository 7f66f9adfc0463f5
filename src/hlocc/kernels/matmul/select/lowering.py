"""The instructions that stand for a dot, once its method is chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.ir import Computation, DType, Instruction, Shape, build, dtypes
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.op import Matmul
from hlocc.kernels.matmul.problem import Problem, Scale, Tiling
from hlocc.kernels.matmul.select.dequantization import Dequantization
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.factors import Sizes, make_problem
from hlocc.kernels.matmul.select.layouts import Placed


def dot_as_reduce(inst: Instruction) -> Instruction:
    """Any dot, as a sum over the broadcast product of its operands."""
    attrs, factors = inst.attrs, []
    dtype = dtypes.F32 if inst.dtype in (dtypes.BF16, dtypes.F16) else inst.dtype
    batch, free = len(attrs["lhs_batch_dims"]), len(attrs["lhs_batch_dims"])
    dims = (*inst.dims, *(inst.operands[0].dims[axis] for axis in attrs["lhs_contracting_dims"]))
    summed = range(inst.shape.rank, len(dims))
    for side, x in zip(("lhs", "rhs"), inst.operands):
        place = dict(zip(attrs[f"{side}_batch_dims"], range(batch)))
        place.update(zip(attrs[f"{side}_contracting_dims"], summed))
        for axis in other_axes(x.shape.rank, list(place)):
            place[axis], free = free, free + 1
        axes = [place[axis] for axis in range(x.shape.rank)]
        factors.append(build.broadcast(build.convert(x, dtype), dims, axes))
    return build.convert(build.sum_over(build.make("multiply", *factors), summed), inst.dtype)


class Product(NamedTuple):
    """A dot with its factors found and its epilogue chosen."""

    dot: Instruction
    problem: Problem
    lhs: Instruction
    rhs: Instruction
    epilogue: Epilogue
    starts: tuple[Instruction, ...] = ()  # of the dynamic slice that the right factor is
    dequantization: Dequantization | None = None

    @staticmethod
    def of(
        dot: Instruction,
        factors: list[Placed],
        dtype: DType,
        epilogue: Epilogue,
        dequantization: Dequantization | None = None,
    ) -> "Product":
        """The factors are exchanged if that makes the rows of the result contiguous."""
        factors, scales = list(factors), dequantization.scales if dequantization else ()
        if dequantization:
            factors[dequantization.side] = dequantization.weights
        arrays = [*factors, Placed(epilogue.outputs[0], epilogue.layout), *epilogue.inputs, *scales]
        problem = make_problem(Sizes.of(dot), arrays, dtype, dot.attrs["precision"] != "default")
        if dequantization:
            count = len(epilogue.inputs)
            problem = problem._replace(
                extras=problem.extras[:count],
                scales=tuple(map(Scale, problem.extras[count:], dequantization.groups)),
                quantized=dequantization.side,
            )
        product = Product(dot, problem, factors[0].array, factors[1].array, epilogue, (), dequantization)
        return product if problem.result.column == 1 else product.transposed()

    def transposed(self) -> "Product":
        return self._replace(problem=self.problem.transposed(), lhs=self.rhs, rhs=self.lhs)


class Choice(NamedTuple):
    """One way to compute products that share their left factor."""

    products: tuple[Product, ...]
    method: str
    plan: Tiling | str | int
    library_splits: int = 1

    def operands(self) -> list[Instruction]:
        first = self.products[0]
        scales = first.dequantization.scales if first.dequantization else ()
        extras = [placed.array for placed in (*first.epilogue.inputs, *scales)]
        return [first.lhs, *(product.rhs for product in self.products), *first.starts, *extras]

    def outputs(self) -> list[Instruction]:
        return [output for product in self.products for output in product.epilogue.outputs]

    def build(self, operands: Sequence[Instruction]) -> list[Instruction]:
        """What replaces the `outputs`. Adding the parts of a split sum is left to fusion."""
        first, outputs = self.products[0], self.outputs()
        splits = self.plan.splits if isinstance(self.plan, Tiling) else self.library_splits
        splits = self.plan if isinstance(self.plan, int) else splits
        shapes = [output.shape for output in outputs]
        if splits > 1 or isinstance(self.plan, int) or outputs[0].dtype.is_integer:
            shapes = [Shape(first.problem.sum_type, (splits, *shape.dims)) for shape in shapes]
        problems = tuple(
            product.problem._replace(result=product.problem.result._replace(dtype=shape.dtype))
            for product, shape in zip(self.products, shapes)
        )
        dequantize = first.dequantization.function if first.dequantization else None
        op = Matmul(problems, self.method, self.plan, first.epilogue.function, dequantize)
        matmul = build.make(op, *operands, shape=Shape.tuple_of(shapes))
        matmul.name, matmul.location = first.dot.name, first.dot.location
        totals = [build.sum_over(x, [0]) if splits > 1 else x for x in build.unpack(matmul)]
        return [build.convert(build.reshape(x, out.dims), out.dtype) for x, out in zip(totals, outputs)]

    def alone(self) -> Computation:
        """As a program of its own, for timing."""
        shapes = [operand.shape for operand in self.operands()]
        return build.trace("matmul", shapes, lambda *parameters: build.pack(self.build(parameters)))
