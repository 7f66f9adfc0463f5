"""The fused attention ops: their attributes, their shape checks and their meaning in plain HLO.

The meaning takes no notice of `Scores.skip` and `Scores.mask`, which must change no result. Where the work is
split, the first part takes all of it.
"""

from collections.abc import Sequence

import numpy as np

from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, apply, constant, exp, full, iota, operands_of, pack, where
from hlocc.ir.ops.rules import require
from hlocc.kernels.attention.access import Access
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    KEY,
    ROW,
    Forward,
    Gradient,
    Matrix,
    Product,
    Scores,
    Step,
)


class _Scores:
    """The steps of an attention op, as whole arrays that broadcast to [batch, rows, keys]."""

    def __init__(self, inst: Instruction, scores: Scores) -> None:
        self.operands = [x.flatten() for x in operands_of(inst)]
        self.extents = {BATCH: scores.batch, ROW: scores.rows, KEY: scores.keys}
        self.steps = scores.steps
        self.given = {"score": self.matrix(scores.query, ROW) @ self.matrix(scores.key, KEY).mT}
        self._values: dict[int, Array] = {}

    def _positions(self, access: Access, extents: dict[int, int]) -> Array:
        dims, axes = list(extents.values()), list(extents)
        total = full(dims, access.offset, dtypes.S64)
        for variable, unit, size, stride in access.digits:
            total += iota(dims, axes.index(variable), dtypes.S64) / unit % size * stride
        return total

    def _matrix_positions(self, matrix: Matrix, side: int) -> Array:
        extents = {BATCH: self.extents[BATCH], side: self.extents[side], DEPTH: matrix.depth}
        return self._positions(matrix.access, extents)

    def matrix(self, matrix: Matrix, side: int) -> Array:
        """As f32[batch, rows or keys, depth]."""
        loaded = self.operands[matrix.array].take(self._matrix_positions(matrix, side))
        return loaded.astype(matrix.dtype).astype(dtypes.F32)

    def by_row(self, operand: int) -> Array:
        return self.operands[operand].reshape([self.extents[BATCH], self.extents[ROW], 1])

    def product(self, product: Product, summed: int) -> Array:
        weight = self.value(product.weight).astype(product.factor.dtype).astype(dtypes.F32)
        return (weight if summed == KEY else weight.mT) @ self.matrix(product.factor, summed)

    def stored(self, values: Array, result: Matrix, side: int, shape: Shape) -> Array:
        return values.placed(self._matrix_positions(result, side), shape)

    def value(self, number: int) -> Array:
        if number not in self._values:
            value = self._computed(self.steps[number]).broadcast(list(self.extents.values()))
            self._values[number] = value.astype(dtypes.F32) if value.dtype.is_float else value
        return self._values[number]

    def _computed(self, step: Step) -> Array:
        args = [self.value(arg) for arg in step.args]
        match step.op:
            case "constant":
                return constant(
                    np.array(step.attr, f"u{step.dtype.itemsize}").view(step.dtype.numpy), step.dtype
                )
            case "index":
                return self._positions(step.attr, self.extents).astype(step.dtype)
            case "load":
                return self.operands[step.attr[0]].take(self._positions(step.attr[1], self.extents))
            case "round" | "convert":
                return args[0].astype(step.dtype)
            case "compare":
                return apply(ops.Compare(step.attr), *args)
            case "exponent":
                return exp(args[0] - self.given["shift"])
        return self.given[step.op] if step.op in self.given else apply(step.op, *args)


def _require_in_bounds(
    scores: Scores,
    products: Sequence[Product],
    others: Sequence[Matrix],
    splits: int,
    operands: ops.Shapes,
    declared: Shape,
) -> None:
    matrices = [scores.query, scores.key, *others, *(product.factor for product in products)]
    loads = [(matrix.array, matrix.access) for matrix in matrices]
    for array, access in loads + [step.attr for step in scores.steps if step.op == "load"]:
        require(array < len(operands) and access.highest < operands[array].size, "a load is out of bounds")
    for product, result in zip(products, declared.elements):
        fits = (product.result.access.highest + 1) * splits == result.size
        require(fits and product.result.dtype is result.dtype, "a product does not fill its result")


def _flops(scores: Scores, factors: Sequence[Matrix]) -> int:
    """Counts the masked tiles too."""
    return 2 * scores.batch * scores.rows * scores.keys * sum(x.depth for x in (scores.query, *factors))


@ops.define("attention", ops.ONE_OR_MORE)
class Attention(ops.InternalOp):
    form: Forward

    @property
    def factor_type(self) -> DType:
        return self.form.scores.query.dtype

    def flops(self, inst: Instruction) -> int:
        return _flops(self.form.scores, [self.form.product.factor])

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        scores, splits = self.form.scores, self.form.splits
        statistics = [Shape(dtypes.F32, (splits, scores.batch, scores.rows))] * 2
        require(list(declared.elements[1:]) == statistics, "the statistics do not fit")
        _require_in_bounds(scores, [self.form.product], [], splits, operands, declared)
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        form = self.form
        scores = _Scores(inst, form.scores)
        logit = scores.value(form.scores.logit)
        maximum = logit.reduce("maximum", -np.inf, -1, keepdims=True)
        scores.given["shift"] = shift = where(maximum.eq(-np.inf), 0, maximum)
        total = exp(logit - shift).sum(-1, keepdims=True)
        output = scores.product(form.product, KEY)
        if form.normalized:
            output = output / total
        if form.guard is None:
            output = where(total > 0, output, np.nan)
        else:
            passes = scores.value(form.guard).reduce("or", False, -1, keepdims=True)
            output = where(total > 0, output, where(passes, full(output.dims, np.nan, dtypes.F32), 0))
        statistics = (
            x[None, ..., 0].pad([0, 0, 0], [form.splits - 1, 0, 0], idle)
            for x, idle in ((maximum, -np.inf), (total, 0))
        )
        return pack(
            [scores.stored(output, form.product.result, ROW, inst.shape.elements[0]), *statistics]
        ).inst


@ops.define("attention-gradient", ops.ONE_OR_MORE)
class AttentionGradient(ops.InternalOp):
    form: Gradient

    @property
    def factor_type(self) -> DType:
        return self.form.scores.query.dtype

    def flops(self, inst: Instruction) -> int:
        form = self.form
        return _flops(
            form.scores, [*(form.upstream or ())[:1], *(product.factor for product in form.products)]
        )

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        form, rows = self.form, self.form.scores.batch * self.form.scores.rows
        require([x.size for x in operands[:2]] == [rows] * 2, "expected a maximum and a sum for each row")
        deltas = [x.size for x in declared.elements[len(form.products) :]]
        require(deltas == ([rows] if form.output else []), "the deltas do not fit")
        others = [matrix for matrix in (*(form.upstream or ()), form.output) if matrix]
        _require_in_bounds(form.scores, form.products, others, form.splits, operands, declared)
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        form = self.form
        scores, deltas = _Scores(inst, form.scores), []
        scores.given |= {
            "shift": scores.by_row(0),
            "row-maximum": scores.by_row(0),
            "row-sum": scores.by_row(1),
        }
        if form.delta is not None:
            scores.given["row-delta"] = scores.by_row(form.delta)
        if form.upstream:
            gradient = scores.matrix(form.upstream[0], ROW)
            scores.given["upstream"] = gradient @ scores.matrix(form.upstream[1], KEY).mT
            if form.output:
                deltas = [(scores.matrix(form.output, ROW) * gradient).sum(-1)]
                scores.given["row-delta"] = deltas[0][..., None]
        owned = ROW if form.summed == KEY else KEY
        results = (
            scores.stored(scores.product(product, form.summed), product.result, owned, shape)
            for product, shape in zip(form.products, inst.shape.elements)
        )
        return pack([*results, *deltas]).inst
