"""Builds the fused ops of a match, and what stands in for each instruction that they replace."""

from collections.abc import Sequence
from math import inf, nan, prod

import numpy as np

from hlocc.ir import DType, Instruction, Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, where
from hlocc.kernels.attention import tuning
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    KEY,
    ROW,
    Forward,
    Gradient,
    Mask,
    Matrix,
    Product,
    Scores,
    Stored,
)
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.matching import Match
from hlocc.kernels.attention.match.reading import Reach, Reader
from hlocc.kernels.attention.match.region import INNER, MATRIX_TYPES, View, WeightProduct
from hlocc.kernels.attention.match.skipping import Skipping
from hlocc.kernels.attention.match.softmax import Softmax, vanishes
from hlocc.kernels.attention.match.terms import Term, Terms, parts_of
from hlocc.kernels.attention.match.uses import MatrixSum
from hlocc.kernels.attention.op import Attention, AttentionGradient
from hlocc.kernels.fp8 import loadable_fp8
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import Nodes, reachable
from hlocc.targets import Target

_MIN_FLOAT = float(np.finfo(np.float32).min)


class _Body:
    """The nodes and the operands of one op, which start with `first`."""

    def __init__(self, terms: Terms, reader: Reader, first: Sequence[Instruction] = ()) -> None:
        self.nodes, self.operands = Nodes(), {inst: number for number, inst in enumerate(first)}
        self._terms, self._reader, self._numbers = terms, reader, dict[Term, int]()

    def add(self, term: Term) -> int:
        """Adds a term with its parts, and gives its node."""
        if term not in self._numbers:
            if term.op == "load":
                array = self._terms.array_of(term)
                reach = None if array.opcode == "transpose" else Reach()  # the region chose to store that
                self._numbers[term] = self.load(array, term.index, reach)
            else:
                self._numbers[term] = self.nodes.add(term.node._replace(args=tuple(map(self.add, term.args))))
        return self._numbers[term]

    def load(self, array: Instruction, place: Index, reach: Reach | None) -> int:
        """Adds the nodes that read an element of `array` where it lies, and gives the last."""
        read = self._reader.read(array, place, reach)
        inputs, numbers = list(read.inputs), dict[int, int]()
        for number in reachable(read.nodes.items, [read.root]):
            node = read.nodes.items[number].moved(numbers)
            if node.op == "load":
                node = node._replace(attr=self.operands.setdefault(inputs[node.buffer], len(self.operands)))
            numbers[number] = self.nodes.add(node)
        return numbers[read.root]


class Builder:
    """Makes the ops of one match. Their variables are BATCH, ROW and KEY in place of the first dot's axes."""

    def __init__(self, found: Match, successors: dict[Instruction, Instruction], target: Target) -> None:
        self._found, self._successors, self._target = found, successors, target
        self.replacements: dict[Instruction, Instruction] = {}
        self.ops: list[Instruction] = []  # the attention and its gradients
        region, self._terms = found.region, found.region.terms
        # Rows that a mask compares with the keys come first, so that a tile holds a narrow range of them.
        leaves = [
            part for part in parts_of([found.softmax.logit]) if part.node.index and not part.dtype.is_float
        ]
        counted, masked = (
            layout.variables_of([x.index for x in leaves if x.op == op]) for op in ("index", "load")
        )
        rows = sorted(region.rows, key=lambda axis: (axis not in counted, axis not in masked, axis))
        batch = [axis for axis in range(region.dot.shape.rank) if axis not in region.rows | region.keys]
        # The matrices that a bias's gradient sums are consecutive.
        batch.sort(key=lambda axis: any(axis in use.summed for use in found.matrix_sums))
        self._batch_axes, self._matrix_axes = batch, [*rows, *sorted(region.keys)]
        self._axes: dict[int, Index] = {}
        self.extents: dict[int, int] = {}
        for variable, axes in ((BATCH, batch), (ROW, rows), (KEY, sorted(region.keys))):
            sizes = tuple(region.dot.dims[axis] for axis in axes)
            self.extents[variable] = prod(sizes)
            self._axes.update(zip(axes, ix.split(ix.variable(variable, prod(sizes)), sizes)))
        self._by_row = {variable: self.extents[variable] for variable in (BATCH, ROW)}
        queries, keys = (self._written(view.array, view.place)[0] for view in (found.query, found.key))
        self._skipping = Skipping(
            self._terms,
            (queries, keys),
            found.query.depth,
            measures=tuning.measures_scores(self.extents, target),
            max_summarized=tuning.max_summarized_mask(self.extents),
        )
        products = [use.dot for use in filter(None, [found.forward, *found.gradients])]
        self._reader = Reader(region.users, products, set(successors.values()))

    def build(self) -> None:
        found = self._found
        output, maxima, sums = self._saved(found.saved_maxima) if found.saved_maxima else self._forward()
        over_keys = [use for use in found.gradients if use.over_keys]
        over_rows = [use for use in found.gradients if not use.over_keys]
        terms = found.gradient_weights + [statistic.form for statistic in found.statistics.values()]
        needs_delta = any("row-delta" in term.ops for term in terms)
        statistics = [maxima, sums]
        if over_keys or needs_delta:
            statistics += self._gradient(KEY, over_keys, statistics, output if needs_delta else None)
        if over_rows:
            self._gradient(ROW, over_rows, statistics, None)
        for use in found.matrix_sums:
            self.replacements[use.inst] = self._matrix_sum(use, statistics)
        by_row = [Array(x).reshape([*self._by_row.values()]) for x in statistics]
        for inst, (form, place) in found.statistics.items():
            source = _statistic(form, found.softmax, by_row).inst
            self.replacements[inst] = _arranged(
                source, layout.dense(self._by_row), self._renamed(place), inst.shape
            )

    def _saved(self, shift: Instruction) -> tuple[None, Instruction, Instruction]:
        """Stands in for `_forward`. The weights load their own sums, so the op's second operand is not read."""
        keys = self._found.region.keys
        column = Array(shift)[tuple(slice(1 if axis in keys else None) for axis in range(shift.shape.rank))]
        maxima = (
            column.transpose(self._batch_axes + self._matrix_axes)
            .reshape([*self._by_row.values()])
            .astype(dtypes.F32)
        )
        return None, maxima.inst, maxima.flatten().inst

    def _forward(self) -> tuple[Term, Instruction, Instruction]:
        """Gives a load of the output, and the rows' maxima and sums."""
        found, softmax, body = self._found, self._found.softmax, _Body(self._terms, self._reader)
        splits = tuning.forward_splits(self.extents, self._target)
        extents = self._by_row | {DEPTH: found.value.depth}
        shape, place = Shape(dtypes.F32, tuple(extents.values())), layout.dense(extents)
        last, final = self._destination(found.forward) if found.forward else (None, place)
        if last and splits == 1:
            shape, place = last.shape, final

        weight = self._terms.replaced(found.weight, {softmax.probability: softmax.exponent}.get)
        if softmax.mask:  # the kernel's exponent is zero there already, and the guard sees to empty rows
            zero = self._terms.constant(0, dtypes.F32)
            masked = self._terms.real("select", softmax.mask, softmax.exponent, zero)
            weight = self._terms.replaced(weight, {masked: softmax.exponent}.get)
        value = self._matrix(
            body, found.value, found.forward.dtype if found.forward else found.value.array.dtype
        )
        product = Product(body.add(self._in_kernel(weight)), value, place)
        guard = None if found.guard.value else body.add(self._in_kernel(found.guard))
        sink = body.add(self._in_kernel(softmax.sink)) if softmax.sink else None
        scores = self._scores(body, [weight])
        form = Forward(scores, product, found.normalized and splits == 1, guard, splits, sink)

        statistics = [Shape(dtypes.F32, (splits, *self._by_row.values()))] * 2
        results = self._instruction(Attention(form), body, [_in_splits(shape, splits), *statistics])
        if splits > 1:
            results = _joined(*map(Array, results), normalized=found.normalized, is_guarded=guard is not None)
        output, maxima, sums = results
        if last:
            self.replacements[last] = _arranged(output, place, final, last.shape)
        return self._terms.load(output, place), maxima, sums

    def _gradient(
        self, swept: int, uses: list[WeightProduct], statistics: list[Instruction], output: Term | None
    ) -> list[Instruction]:
        """Replaces these products. Gives the op's further results: the rows' deltas, if it is given the output."""
        body, views = _Body(self._terms, self._reader, statistics), self._found.region.upstream
        splits = tuning.gradient_splits(self.extents, swept, self._target) if uses else 1
        products, lasts = [], []
        for use in uses:
            last, place = self._destination(use)
            weight = body.add(self._in_kernel(use.weight))
            products.append(Product(weight, self._matrix(body, use.factor, use.dtype), place))
            lasts.append(last)
        shapes, upstream, saved = [_in_splits(last.shape, splits) for last in lasts], None, None
        if views and (output or any("upstream" in use.weight.ops for use in uses)):
            upstream = self._pair(body, *views)
        if output:
            saved = Matrix(body.add(output), self._found.value.depth, dtypes.F32)
            shapes.append(Shape(dtypes.F32, tuple(self._by_row.values())))
        scores = self._scores(body, [use.weight for use in uses])
        delta = 2 if len(statistics) > 2 else None
        form = Gradient(scores, swept, tuple(products), upstream, saved, delta, splits)
        results = self._instruction(AttentionGradient(form), body, shapes)
        for last, parts in zip(lasts, results):
            total = build.sum_over(parts, [0]) if splits > 1 else parts
            self.replacements[last] = build.convert(total, last.dtype)
        return results[len(lasts) :]

    def _matrix_sum(self, use: MatrixSum, statistics: list[Instruction]) -> Instruction:
        """The kernel sums runs of consecutive matrices, and a reduction does the rest."""
        dims, axes = self._found.region.dot.dims, list(self._batch_axes)
        run = 1
        while axes and axes[-1] in use.summed:
            run *= dims[axes.pop()]
        repeats = tuning.summed_matrices(self.extents, run, self._target)
        body, views = _Body(self._terms, self._reader, statistics), self._found.region.upstream
        assert views
        stored = Stored(body.add(self._in_kernel(use.weight)), repeats)
        upstream, delta = self._pair(body, *views), 2 if len(statistics) > 2 else None
        form = Gradient(self._scores(body, []), KEY, (), upstream, None, delta, 1, stored)
        batch, rows, keys = self.extents.values()
        shape = Shape(dtypes.F32, (batch // repeats, rows, keys))
        [partial] = self._instruction(AttentionGradient(form), body, [shape])

        axes += self._matrix_axes
        parts = Array(partial).reshape([batch // run, run // repeats, rows * keys])
        parts = (parts.sum(1) if repeats < run else parts).reshape([dims[axis] for axis in axes])
        if summed := [n for n, axis in enumerate(axes) if axis in use.summed]:
            parts = parts.sum(*summed)
        kept = layout.dense({axis: dims[axis] for axis in axes if axis not in use.summed})
        return _arranged(parts.inst, kept, use.place, use.inst.shape)

    def _instruction(self, op: ops.Op, body: _Body, shapes: list[Shape]) -> list[Instruction]:
        inst = build.make(op, *body.operands, shape=Shape.tuple_of(shapes))
        inst.name, inst.location = self._found.region.dot.name, self._found.region.dot.location
        self.ops.append(inst)
        return build.unpack(inst)

    def _scores(self, body: _Body, weights: Sequence[Term]) -> Scores:
        """Completes `body`. Tiles are skipped if there are `weights` that all vanish in them."""
        found, logit = self._found, self._in_kernel(self._found.softmax.logit)
        query, key = self._pair(body, found.query, found.key)
        condition = self._skipping.condition(logit) if weights and all(map(vanishes, weights)) else None
        idle = self._skipping.idle_mask(logit) if condition and self._target.is_gpu else None
        root, skip = body.add(logit), body.add(condition) if condition else None
        mask = Mask(*map(body.add, idle)) if idle else None
        dots = [found.region.dot, *(x for x in found.region.consumers if x.opcode == "dot")]
        exact = any(dot.op_as(ops.Dot).precision != "default" for dot in dots)
        batch, rows, keys = self.extents.values()
        return Scores(batch, rows, keys, query, key, tuple(body.nodes.items), root, skip, exact, mask)

    def _renamed(self, place: Index) -> Index:
        """An index over the first dot's axes, as one over the kernel's variables."""
        return ix.replace_atoms(
            place, lambda a: ix.variable(DEPTH, a.high + 1) if a.number == INNER else self._axes[a.number]
        )

    def _in_kernel(self, term: Term) -> Term:
        def renamed(part: Term) -> Term | None:
            return self._terms.changed(part, index=self._renamed(part.index)) if part.node.index else None

        return self._terms.replaced(term, renamed)

    def _matrix(self, body: _Body, view: View, dtype: DType) -> Matrix:
        stored, place = self._written(view.array, view.place)
        place = self._renamed(place)
        # Arithmetic on a load is redone by each program that reads it, which suits a cache with few queries.
        if KEY in place.variables and self.extents[ROW] <= tuning.MAX_ROWS_TO_DEQUANTIZE:
            reach = Reach(gathers=True, arithmetic=True, fp8=loadable_fp8(self._target))
        else:
            is_read_once = KEY not in place.variables and not self._found.gradients
            reach = Reach(gathers=True, arithmetic=is_read_once, products=is_read_once)
        return Matrix(body.load(stored, place, reach), view.depth, dtype)

    def _pair(self, body: _Body, first: View, second: View) -> tuple[Matrix, Matrix]:
        """Products of 16-bit floats are exact in f32, so operands that were widened need not be."""
        dtype = first.array.dtype if first.array.dtype is second.array.dtype else dtypes.F32
        return self._matrix(body, first, dtype), self._matrix(body, second, dtype)

    def _destination(self, use: WeightProduct) -> tuple[Instruction, Index]:
        last, place = self._written(use.dot, use.result)
        return last, self._renamed(place)

    def _written(self, inst: Instruction, place: Index) -> tuple[Instruction, Index]:
        """Where elements are really stored, if they are a fused product's."""
        while (user := self._successors.get(inst)) is not None:
            later = place if user.opcode == "convert" else layout.in_result(user, place)
            if later is None:
                break
            inst, place = user, later
        return inst, place


def successors_of(found: Match) -> dict[Instruction, Instruction]:
    """The transposes and casts that follow each product, of which the kernel writes only the last."""
    successors, users = {}, found.region.users
    for use in filter(None, [found.forward, *found.gradients]):
        last = use.dot
        while len(users[last]) == 1:
            user = users[last][0]
            narrows = user.opcode == "convert" and last.dtype is dtypes.F32 and user.dtype in MATRIX_TYPES
            if not narrows and user.opcode not in ("reshape", "transpose"):
                break
            successors[last], last = user, user
    return successors


def _in_splits(shape: Shape, splits: int) -> Shape:
    return Shape(dtypes.F32, (splits, *shape.dims)) if splits > 1 else shape


def _arranged(x: Instruction, source: Index, place: Index, shape: Shape) -> Instruction:
    """The array of `shape` that has at `place` what `x` has at `source`, which is equal or dense."""
    if source != place:
        strides = dict(source.terms)
        digits = sorted(place.digits(), key=lambda digit: -strides[digit.atom] * digit.unit)
        order = sorted(range(len(digits)), key=lambda axis: -digits[axis].stride)
        x = build.transpose(build.reshape(x, [digit.size for digit in digits]), order)
    return build.convert(build.reshape(x, shape.dims), shape.dtype)


def _statistic(form: Term, softmax: Softmax, by_row: list[Array]) -> Array:
    """A row's statistic as the program has it, which differs from the kernel's if the softmax is undefined."""
    maxima, sums, *deltas = by_row
    if form.value is not None:
        return array.full(sums.dims, form.value, dtypes.F32)
    if form.op == "row-delta":
        return deltas[0]
    if form.args:
        return array.apply(form.op, *(_statistic(arg, softmax, by_row) for arg in form.args))
    overflows = maxima.eq(inf)
    if form is softmax.maximum:
        # The kernel's maximum passes over a NaN, but its sum does not.
        return where(sums.ne(sums) & ~overflows, sums, maxima)
    return where(overflows, maxima, sums) if form is softmax.safe_total else where(sums.eq(0), nan, sums)


def _joined(
    partial: Array, maxima: Array, sums: Array, *, normalized: bool, is_guarded: bool
) -> list[Instruction]:
    """The output and statistics of all the keys, from those of each split."""
    # The output has statistics of its own shape, so that one kernel computes all of it.
    wide_maxima, wide_sums = (x.broadcast(partial.dims, range(x.rank)) for x in (maxima, sums))
    _, total, output = _rescaled_sums(wide_maxima, wide_sums, where(wide_sums.eq(0), 0, partial))
    # Where the softmax is undefined, some split gives NaN unless the guard drops every weight.
    output = where(total > 0, output / total if normalized else output, partial.sum(0) if is_guarded else nan)
    return [x.inst for x in (output, *_rescaled_sums(maxima, sums))]


def _rescaled_sums(maxima: Array, *addends: Array) -> list[Array]:
    """Over the first axis: the largest maximum, then the sums of each `addend * exp(maximum - largest)`."""
    count = 1 + len(addends)

    def combine(*values: Array) -> Array:
        (left_top, *left), (right_top, *right) = values[:count], values[count:]
        top = array.apply("maximum", left_top, right_top)
        finite = array.apply("maximum", top, _MIN_FLOAT)
        left_scale, right_scale = array.exp(left_top - finite), array.exp(right_top - finite)
        return array.pack([top, *(x * left_scale + y * right_scale for x, y in zip(left, right))])

    starts = [array.full((), start, dtypes.F32) for start in (-inf, *[0] * len(addends))]
    combiner = array.trace("rescaled_sum", [Shape(dtypes.F32)] * 2 * count, combine)
    return array.unpack(array.make(ops.Reduce((0,), to_apply=combiner), maxima, *addends, *starts))
