"""The `matmul` op: its attributes, its shape check and its meaning in plain HLO."""

from collections.abc import Sequence
from dataclasses import replace

from hlocc.ir import Computation, DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, apply, full, iota, make, operands_of, pack, where
from hlocc.ir.ops.linalg import Precision
from hlocc.ir.ops.rules import require
from hlocc.kernels.matmul.plans import Plan
from hlocc.kernels.matmul.problem import (
    K_AXIS,
    Problem,
    Ragged,
    Side,
    T,
    View,
    name_operands,
    operand_types,
    sum_type,
)


@ops.define("matmul", ops.ONE_OR_MORE)
class Matmul(ops.InternalOp):
    """Batched matrix products of one left operand, which reach their arrays through strides.

    `Operands` lists its operands. Only their element types and row-major order matter, not their shapes. It
    returns a tuple: the product with each right operand, or else the results of the epilogue. If the result's view
    has starts, it is a slot in a larger array: that is one more operand, and is returned with the slot overwritten.
    """

    problems: tuple[Problem, ...]  # one for each right operand
    plan: Plan
    epilogue: Computation | None = None  # of an element of the product, and of each of the extras
    dequantize: Computation | None = None  # of a stored element of the quantized operand, and of its scales
    # So many like products share a launch. Their operands follow one another, and so do their results.
    count: int = 1
    # One more result has the sum of the first one's lines in f32, in one part for each tile across them.
    has_line_sums: bool = False

    @property
    def factor_type(self) -> DType:
        return self.problems[0].operand_type

    @property
    def updates_slot(self) -> bool:
        return bool(self.problems[0].result.starts)

    def flops(self, inst: Instruction) -> int:
        return self.count * sum(2 * p.m * p.n * p.k * (1 if p.ragged else p.batches) for p in self.problems)

    def _shares(self, values: Sequence[T]) -> list[Sequence[T]]:
        size = len(values) // self.count
        return [values[n * size : (n + 1) * size] for n in range(self.count)]

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        if self.count > 1:
            for own, shapes in zip(self._shares(operands), self._shares(declared.elements)):
                replace(self, count=1).infer(own, Shape.tuple_of(shapes))
            return declared
        base = [self.problems[0].result.dtype] if self.updates_slot else []
        fits = [x.dtype for x in operands] == [*operand_types(self.problems), *base]
        require(fits, "the operands do not fit the problem")
        results = self.epilogue.results if self.epilogue else self.problems
        require(
            len(declared.elements) == len(results) + (1 if self.has_line_sums else 0),
            "wrong number of results",
        )
        arrays = name_operands(self.problems, operands)
        for p, rhs, result in zip(self.problems, arrays.rhs, declared.elements):
            views = [(p.lhs, p.dims("lhs"), arrays.lhs), (p.rhs, p.dims("rhs"), rhs)]
            views += [(v, p.result_dims, x) for v, x in zip((p.result, *p.extras), (result, *arrays.extras))]
            if p.quantized:
                views += [
                    (v, p.dims(p.quantized, group), x) for (v, group), x in zip(p.scales, arrays.scales)
                ]
            for view, dims, x in views:
                fits = view.dtype is x.dtype and len(view.strides()) == len(dims)
                fits = fits and view.span(dims, p.k) <= x.size
                require(fits, f"a view of {list(dims)} does not lie within {x}")
            is_whole = self.updates_slot or result.size % p.result_size == 0
            require(is_whole, f"{result} does not hold whole products")
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        """Of the parts of split-K, and of the line sums, the first takes all, and the others are zero."""
        if self.count > 1:
            one = replace(self, count=1)
            shares = zip(self._shares(inst.operands), self._shares(inst.shape.elements))
            parts = [one.decompose(Instruction(one, Shape.tuple_of(results), own)) for own, results in shares]
            return build.pack([x for part in parts for x in build.unpack(part)])
        operands = [x.flatten() for x in operands_of(inst)]
        arrays = name_operands(self.problems, operands)
        results = []
        for p, rhs in zip(self.problems, arrays.rhs):
            matrices = {
                "lhs": _operand(p, "lhs", arrays.lhs, arrays.indices),
                "rhs": _operand(p, "rhs", rhs, arrays.indices),
            }
            if self.dequantize and (side := p.quantized):
                scales = [
                    x.take(_positions(view, p.dims(side), arrays.indices, k_axis=K_AXIS[side], group=group))
                    for x, (view, group) in zip(arrays.scales, p.scales)
                ]
                [matrices[side]] = _mapped(self.dequantize, [matrices[side], *scales])
            a, b = (x.astype(p.operand_type).astype(p.sum_type) for x in matrices.values())
            places = [_positions(view, p.result_dims, arrays.indices) for view in (p.result, *p.extras)]
            product = (
                _grouped(a, b, arrays.indices[0], p.ragged).broadcast(p.result_dims) if p.ragged else a @ b
            )
            values = [product, *(x.take(at) for x, at in zip(arrays.extras, places[1:]))]
            values = _mapped(self.epilogue, values) if self.epilogue else values
            results += [(x, places[0]) for x in values]
        if self.updates_slot:
            [(x, at)], [shape] = results, inst.shape.elements
            return pack([operands[-1].put(at, x.astype(shape.dtype)).reshape(shape.dims)]).inst
        stored = [x.placed(at, shape) for (x, at), shape in zip(results, inst.shape.elements)]
        if self.has_line_sums:
            dims = inst.shape.elements[-1].dims
            total = stored[0].astype(dtypes.F32).reshape([stored[0].size // dims[1], dims[1]]).sum(0)
            stored.append(where(iota(dims, 0) < 1, total.broadcast(dims), 0))
        return pack(stored).inst


@ops.define("grouped-dot", 3)
class GroupedDot(ops.InternalOp):
    """The product of two operands for each group, which `Problem` describes. The third operand holds the bounds.

    With ragged rows it takes [m, k] and [groups, k, n], and gives [m, n]. With ragged terms it takes [m, k] and
    [k, n], and gives [groups, m, n].
    """

    ragged: Ragged
    precision: Precision = "default"

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        lhs, rhs, bounds = operands
        groups = (bounds.size - 2,)
        require(
            lhs.rank == 2 and lhs.dtype is rhs.dtype and bounds.dtype is dtypes.S32, "wrong types of operands"
        )
        expected = (*groups, lhs.dims[1]) if self.ragged == "rows" else lhs.dims[1:]
        require(rhs.dims[:-1] == expected, "the operands do not fit each other")
        matrix = (lhs.dims[0], rhs.dims[-1])
        return Shape(declared.dtype, matrix if self.ragged == "rows" else (*groups, *matrix))

    def decompose(self, inst: Instruction) -> Instruction:
        lhs, rhs, bounds = operands_of(inst)
        a, b = (x.astype(sum_type(x.dtype)).broadcast([bounds.size - 2, *x.dims[-2:]]) for x in (lhs, rhs))
        return _grouped(a, b, bounds, self.ragged).astype(inst.dtype).inst


def _grouped(a: Array, b: Array, bounds: Array, ragged: Ragged) -> Array:
    """A grouped product, from each group's whole matrices."""
    at = iota([a.dims[1] if ragged == "rows" else a.dims[2]])
    is_own = (bounds[:-2, None] <= at) & (at < bounds[1:-1, None])
    if ragged == "rows":
        return where(is_own[:, :, None], a @ b, 0).sum(0)
    return where(is_own[:, None, :], a, 0) @ where(is_own[:, :, None], b, 0)


def _operand(p: Problem, side: Side, array: Array, indices: Sequence[Array]) -> Array:
    view = p.view(side)
    matrices = array.take(_positions(view, p.dims(side), indices, k_axis=K_AXIS[side]))
    return matrices.astype(view.narrowed or view.dtype)


def _positions(
    view: View, dims: Sequence[int], indices: Sequence[Array], *, k_axis: int = -1, group: int = 1
) -> Array:
    at = [iota(dims, axis, dtypes.S64) for axis in range(len(dims))]
    at[k_axis] /= group

    def linear(offset: int, strides: Sequence[int]) -> Array:
        return sum((i * stride for i, stride in zip(at, strides)), full(dims, offset, dtypes.S64))

    positions = linear(view.offset, view.strides())
    for start in view.starts:
        index = indices[start.number].take(linear(start.offset, start.batch)).astype(dtypes.S64)
        positions += apply("clamp", 0, index, start.highest) * start.stride
    if view.segment:
        positions += at[k_axis] / view.segment.length * view.segment.jump
    return positions


def _mapped(function: Computation, arguments: Sequence[Array]) -> list[Array]:
    """Each result of a scalar computation, for every element of the arguments."""
    arguments = [x.astype(parameter.dtype) for x, parameter in zip(arguments, function.parameters)]
    parts = (Computation.of(function.name, function.parameters, result) for result in function.results)
    return [make(ops.Map(to_apply=part), *arguments) for part in parts]
