"""The fused attention ops: their attributes, their shape checks and their meaning in plain HLO.

The meaning takes no notice of `Scores.skip` and `Scores.mask`, which must change no result. Where the work is
split, the first part takes all of it.
"""

from typing import cast

import numpy as np

from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, apply, constant, exp, full, iota, operands_of, pack, where
from hlocc.ir.ops.rules import require
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    KEY,
    OTHER_AXIS,
    ROW,
    Form,
    Forward,
    Gradient,
    Matrix,
    Product,
    pairs_of,
)
from hlocc.kernels.attention.tuning import Tiles
from hlocc.loops.index import LOADED, QUOTIENT, Atom, Index
from hlocc.loops.scalar import Node


class _Arrays:
    """The nodes of an attention op, as whole arrays whose axes are the variables of `extents`."""

    def __init__(self, inst: Instruction, form: Form, extents: dict[int, int]) -> None:
        self.inst, self.form, self.extents, self.dims = inst, form, extents, list(extents.values())
        self.operands = [x.flatten() for x in operands_of(inst)]
        self.given: dict[str, Array] = {}
        self._values: dict[int, Array] = {}

    def along(self, axis: int, depth: int) -> "_Arrays":
        """The arrays of [batch, rows or keys, depth]."""
        return _Arrays(
            self.inst, self.form, {BATCH: self.extents[BATCH], axis: self.extents[axis], DEPTH: depth}
        )

    def matrix(self, matrix: Matrix, axis: int) -> Array:
        return self.along(axis, matrix.depth).value(matrix.element).astype(matrix.dtype).astype(dtypes.F32)

    def product(self, product: Product) -> Array:
        weight = self.value(product.weight).astype(product.factor.dtype).astype(dtypes.F32)
        return (weight if self.form.swept == KEY else weight.mT) @ self.matrix(
            product.factor, self.form.swept
        )

    def stored(self, values: Array, product: Product, shape: Shape) -> Array:
        result = self.along(OTHER_AXIS[self.form.swept], product.factor.depth)
        return values.placed(result.positions(product.position), shape)

    def positions(self, index: Index) -> Array:
        digits = (self._atom(atom) / unit % size * stride for atom, unit, size, stride in index.digits())
        return sum(digits, full(self.dims, index.offset, dtypes.S64))

    def _atom(self, atom: Atom) -> Array:
        if atom.kind == QUOTIENT:
            return self.positions(atom.inner) / atom.number
        if atom.kind == LOADED:
            return self.value(atom.number).astype(dtypes.S64)
        return iota(self.dims, list(self.extents).index(atom.number), dtypes.S64)

    def value(self, number: int) -> Array:
        if number not in self._values:
            value = self._computed(self.form.scores.nodes[number]).broadcast(self.dims)
            self._values[number] = value.astype(dtypes.F32) if value.dtype.is_float else value
        return self._values[number]

    def _computed(self, node: Node) -> Array:
        args, dtype = [self.value(arg) for arg in node.args], node.dtype
        if node.index is not None:
            positions = self.positions(node.index)
            return (
                self.operands[node.buffer].take(positions) if node.op == "load" else positions.astype(dtype)
            )
        match node.op:
            case "constant":
                return constant(np.array(node.bits, f"u{dtype.itemsize}").view(dtype.numpy), dtype)
            case "round" | "convert":
                return args[0].astype(dtype)
            case "compare":
                return apply(ops.Compare(cast(ops.Direction, node.comparison.direction)), *args)
            case "exponent":
                return exp(args[0] - self.given["row-maximum"])
            case "score" | "upstream":
                pair = pairs_of(self.form)[node.op]
                return self.matrix(pair[ROW], ROW) @ self.matrix(pair[KEY], KEY).mT
        return self.given[node.op] if node.op in self.given else apply(node.op, *args)


def _extent(index: Index) -> int:
    """The size of the smallest array that holds every position."""
    return 1 + index.offset + sum((digit.size - 1) * max(digit.stride, 0) for digit in index.digits())


def _require_in_bounds(form: Form, operands: ops.Shapes, declared: Shape) -> None:
    for node in form.scores.nodes:
        if node.op == "load" and node.index:
            fits = node.buffer < len(operands) and _extent(node.index) <= operands[node.buffer].size
            require(fits, "a load is out of bounds")
    for product, result in zip(form.products, declared.elements):
        require(_extent(product.position) * form.splits == result.size, "a product does not fill its result")


def _flops(form: Form) -> int:
    """Counts the masked tiles too."""
    matrices = [*(pair[ROW] for pair in pairs_of(form).values()), *(p.factor for p in form.products)]
    return 2 * form.scores.batch * form.scores.rows * form.scores.keys * sum(x.depth for x in matrices)


@ops.define("attention", ops.ONE_OR_MORE)
class Attention(ops.InternalOp):
    form: Forward
    tiles: Tiles | None = None  # a GPU's, if autotuning chose them

    @property
    def factor_type(self) -> DType:
        return self.form.scores.query.dtype

    def flops(self, inst: Instruction) -> int:
        return _flops(self.form)

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        scores, splits = self.form.scores, self.form.splits
        statistics = [Shape(dtypes.F32, (splits, scores.batch, scores.rows))] * 2
        require(list(declared.elements[1:]) == statistics, "the statistics do not fit")
        _require_in_bounds(self.form, operands, declared)
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        form = self.form
        scores = _Arrays(inst, form, form.scores.extents)
        logit = scores.value(form.scores.logit)
        maximum = logit.reduce("maximum", -np.inf, -1, keepdims=True)
        sink = (
            full(maximum.dims, -np.inf, dtypes.F32) if form.sink is None else scores.value(form.sink)[..., :1]
        )
        maximum = apply("maximum", maximum, sink)
        scores.given["row-maximum"] = shift = where(maximum.eq(-np.inf), 0, maximum)
        total = exp(logit - shift).sum(-1, keepdims=True) + exp(sink - shift)
        output = scores.product(form.product)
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
        return pack([scores.stored(output, form.product, inst.shape.elements[0]), *statistics]).inst


@ops.define("attention-gradient", ops.ONE_OR_MORE)
class AttentionGradient(ops.InternalOp):
    form: Gradient
    tiles: Tiles | None = None

    @property
    def factor_type(self) -> DType:
        return self.form.scores.query.dtype

    def flops(self, inst: Instruction) -> int:
        return _flops(self.form)

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        form, rows = self.form, self.form.scores.batch * self.form.scores.rows
        require([x.size for x in operands[:2]] == [rows] * 2, "expected a maximum and a sum for each row")
        further = (
            [rows] if form.output else [rows * form.scores.keys // form.stored.repeats] if form.stored else []
        )
        sizes = [x.size for x in declared.elements[len(form.products) :]]
        require(sizes == further, "the deltas or the stored matrices do not fit")
        _require_in_bounds(form, operands, declared)
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        form = self.form
        scores, deltas = _Arrays(inst, form, form.scores.extents), []
        for op, operand in form.saved.items():
            scores.given[op] = scores.operands[operand].reshape([form.scores.batch, form.scores.rows, 1])
        if form.upstream and form.output:
            deltas = [(scores.matrix(form.output, ROW) * scores.matrix(form.upstream[0], ROW)).sum(-1)]
            scores.given["row-delta"] = deltas[0][..., None]
        if form.stored:
            groups, *matrix = inst.shape.elements[0].dims
            runs = scores.value(form.stored.weight).reshape([groups, form.stored.repeats, *matrix])
            return pack([runs.sum(1)]).inst
        results = zip(form.products, inst.shape.elements)
        return pack([*(scores.stored(scores.product(p), p, shape) for p, shape in results), *deltas]).inst
