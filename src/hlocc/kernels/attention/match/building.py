"""Builds the fused ops of a match, and what stands in for each instruction that they replace."""

from collections.abc import Sequence
from math import inf, nan, prod

from hlocc.ir import DType, Instruction, Shape, build, dtypes
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.attention import access
from hlocc.kernels.attention.access import Access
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
    Step,
)
from hlocc.kernels.attention.match.matching import Match
from hlocc.kernels.attention.match.region import INNER, MATRIX_TYPES, Sink, View
from hlocc.kernels.attention.match.skipping import Skipping
from hlocc.kernels.attention.match.softmax import Softmax, vanishes
from hlocc.kernels.attention.match.terms import Term, parts_of
from hlocc.kernels.attention.op import Attention, AttentionGradient
from hlocc.targets import Target

_ROWS_PER_PROGRAM = 64
_FEWEST_KEYS_PER_SPLIT = 256
_SHORTEST_GRADIENT_SPLIT = 512
_LONG_SIDE = 512
_MOST_SPLITS = 64


class Builder:
    def __init__(self, found: Match, successors: dict[Instruction, Instruction], target: Target) -> None:
        self._found, self._successors, self._target = found, successors, target
        self.replacements: dict[Instruction, Instruction] = {}
        region = found.region
        # Rows that a mask compares with the keys come first, so that a tile holds a narrow range of them.
        indices = [part.attr for part in parts_of([found.softmax.logit]) if part.op == "index"]
        masked = frozenset().union(*(index.variables for index in indices))
        rows = sorted(region.rows, key=lambda axis: (axis not in masked, axis))
        batch = [axis for axis in range(region.dot.shape.rank) if axis not in region.rows | region.keys]
        self._places = {INNER: (DEPTH, 1)}
        self.extents: dict[int, int] = {}
        for variable, axes in ((BATCH, batch), (ROW, rows), (KEY, sorted(region.keys))):
            sizes = [region.dot.dims[axis] for axis in axes]
            self._places |= {axis: (variable, unit) for axis, unit in zip(axes, row_major_strides(sizes))}
            self.extents[variable] = prod(sizes)
        self._operands: dict[Instruction, int] = {}
        factors = [self._written(view.array, view.access)[0] for view in (found.query, found.key)]
        self._skipping = Skipping(region.terms, self.extents, (factors[0], factors[1]), found.query.depth)

    def build(self) -> None:
        found = self._found
        output, maxima, sums = self._forward()
        statistic = Access.dense((BATCH, ROW), (self.extents[BATCH], self.extents[ROW]))
        for inst, form in found.statistics.items():
            place = self._access(found.region.reduction_access(inst))
            source = _statistic(form, found.softmax, maxima, sums)
            self.replacements[inst] = _arranged(source, statistic, place, inst.shape)

        by_keys, by_rows = ([s for s in found.gradients if s.over_keys == side] for side in (True, False))
        needs_delta = any("row-delta" in sink.weight.ops for sink in found.gradients)
        delta = None
        if by_keys or needs_delta:
            delta = self._gradient(KEY, by_keys, [maxima, sums], output if needs_delta else None)
        if by_rows:
            self._gradient(ROW, by_rows, [maxima, sums, delta] if delta else [maxima, sums], None)

    def _forward(self) -> tuple[tuple[Instruction, Access], Instruction, Instruction]:
        found, softmax = self._found, self._found.softmax
        batch, rows, depth = self.extents[BATCH], self.extents[ROW], found.value.depth
        weight = found.region.terms.replaced(found.weight, {softmax.probability: softmax.exponent}.get)
        is_guarded = found.guard.value is not True
        scores, (step, *guards) = self._scores([], [weight], [found.guard] if is_guarded else [])
        dtype = found.forward.dtype if found.forward else found.value.array.dtype
        value, splits = self._matrix(found.value, dtype), self._splits()
        shape, place = (
            Shape(dtypes.F32, (batch, rows, depth)),
            Access.dense((BATCH, ROW, DEPTH), (batch, rows, depth)),
        )
        last, final = self._destination(found.forward) if found.forward else (None, place)
        if last and splits == 1:
            shape, place = last.shape, final
        product = Product(step, value, Matrix(0, place, depth, shape.dtype))
        form = Forward(
            scores, product, found.normalized and splits == 1, guards[0] if is_guarded else None, splits
        )
        statistics = [Shape(dtypes.F32, (splits, batch, rows))] * 2
        shapes = [Shape(shape.dtype, (splits, *shape.dims)) if splits > 1 else shape, *statistics]
        output, maxima, sums = self._instruction(Attention(form), shapes)
        if splits > 1:
            output, maxima, sums = _joined(output, maxima, sums, found.normalized, is_guarded)
        if last:
            self.replacements[last] = _arranged(output, place, final, last.shape)
        return (output, place), maxima, sums

    def _splits(self) -> int:
        """Few rows, as in decoding, leave most of a GPU idle unless the keys are shared out."""
        programs = self.extents[BATCH] * -(-self.extents[ROW] // _ROWS_PER_PROGRAM)
        if not self._target.is_gpu or 2 * programs > self._target.compute_units:
            return 1
        wanted = 2 * self._target.compute_units // programs
        return max(
            1, min(wanted, self.extents[KEY] // max(_FEWEST_KEYS_PER_SPLIT, self.extents[ROW]), _MOST_SPLITS)
        )

    def _gradient_splits(self, summed: int) -> int:
        """For few queries with many keys, or few keys that many heads share."""
        programs = self.extents[BATCH] * -(-self.extents[ROW + KEY - summed] // _ROWS_PER_PROGRAM)
        if not self._target.is_gpu or programs > self._target.compute_units:
            return 1
        wanted = 4 * self._target.compute_units // programs
        return max(1, min(wanted, self.extents[summed] // _SHORTEST_GRADIENT_SPLIT, _MOST_SPLITS))

    def _gradient(
        self,
        summed: int,
        sinks: list[Sink],
        statistics: list[Instruction],
        output: tuple[Instruction, Access] | None,
    ) -> Instruction | None:
        """Gives the rows' deltas if it is given the output."""
        scores, steps = self._scores(statistics, [sink.weight for sink in sinks])
        products, lasts, splits = [], [], self._gradient_splits(summed) if sinks else 1
        for number, (sink, step) in enumerate(zip(sinks, steps)):
            last, place = self._destination(sink)
            result = Matrix(number, place, sink.factor.depth, dtypes.F32 if splits > 1 else last.dtype)
            products.append(Product(step, self._matrix(sink.factor, sink.dtype), result))
            lasts.append(last)
        views, upstream, saved = self._found.region.upstream, None, None
        if views and (output or any("upstream" in sink.weight.ops for sink in sinks)):
            upstream = self._pair(*views)
        shapes = [Shape(dtypes.F32, (splits, *last.dims)) if splits > 1 else last.shape for last in lasts]
        if output:
            saved = Matrix(self._operand(output[0]), output[1], self._found.value.depth, dtypes.F32)
            shapes.append(Shape(dtypes.F32, (self.extents[BATCH], self.extents[ROW])))
        delta = 2 if len(statistics) > 2 else None
        form = Gradient(scores, summed, tuple(products), upstream, saved, delta, splits)
        results = self._instruction(AttentionGradient(form), shapes)
        for last, parts in zip(lasts, results):
            self.replacements[last] = build.convert(
                build.sum_over(parts, [0]) if splits > 1 else parts, last.dtype
            )
        return results[-1] if output else None

    def _instruction(self, op: Attention | AttentionGradient, shapes: list[Shape]) -> list[Instruction]:
        inst = build.make(op, *self._operands, shape=Shape.tuple_of(shapes))
        inst.name, inst.location = self._found.region.dot.name, self._found.region.dot.location
        return build.unpack(inst)

    def _scores(
        self, first: Sequence[Instruction], weights: Sequence[Term], guards: Sequence[Term] = ()
    ) -> tuple[Scores, list[int]]:
        """Starts a new op, with `first` as its first operands. Gives the steps of the weights, then the guards."""
        found, terms = self._found, self._found.region.terms
        self._operands = {inst: number for number, inst in enumerate(first)}
        query, key = self._pair(found.query, found.key)
        logit, *roots = (
            terms.replaced(term, self._renamed) for term in (found.softmax.logit, *weights, *guards)
        )
        skip = self._skipping.condition(logit) if all(map(vanishes, weights)) else None
        # A branch around the mask pays only in the forward kernel, and only over many tiles.
        is_long = (
            self._target.is_gpu and not first and min(self.extents[ROW], self.extents[KEY]) >= _LONG_SIDE
        )
        mask = self._skipping.idle_mask(logit) if skip and is_long else None
        parts = parts_of([logit, *roots, *([skip] if skip else []), *(mask or ())])
        numbers = {part: number for number, part in enumerate(parts)}
        steps = tuple(
            Step(
                part.op,
                part.dtype,
                tuple(numbers[arg] for arg in part.args),
                (self._operand(part.attr[0]), part.attr[1]) if part.op == "load" else part.attr,
            )
            for part in parts
        )
        dots = [found.region.dot, *found.region.consumers]
        exact = any(dot.attrs["precision"] != "default" for dot in dots)
        sizes = (self.extents[BATCH], self.extents[ROW], self.extents[KEY])
        scores = Scores(*sizes, query, key, steps, numbers[logit], numbers[skip] if skip else None, exact)
        if mask:
            scores = scores._replace(mask=Mask(*(numbers[term] for term in mask)))
        return scores, [numbers[root] for root in roots]

    def _renamed(self, term: Term) -> Term | None:
        make = self._found.region.terms.make
        if term.op == "load":
            return make("load", term.dtype, attr=(term.attr[0], self._access(term.attr[1])))
        return make("index", term.dtype, attr=self._access(term.attr)) if term.op == "index" else None

    def _access(self, place: Access) -> Access:
        return place.renamed(self._places.__getitem__)

    def _operand(self, inst: Instruction) -> int:
        return self._operands.setdefault(inst, len(self._operands))

    def _matrix(self, view: View, dtype: DType) -> Matrix:
        array, place = self._written(view.array, view.access)
        return Matrix(self._operand(array), self._access(place), view.depth, dtype)

    def _pair(self, first: View, second: View) -> tuple[Matrix, Matrix]:
        """Products of 16-bit floats are exact in f32, so operands that were widened need not be."""
        dtype = first.array.dtype if first.array.dtype is second.array.dtype else dtypes.F32
        return self._matrix(first, dtype), self._matrix(second, dtype)

    def _destination(self, sink: Sink) -> tuple[Instruction, Access]:
        last, place = self._written(sink.dot, sink.result)
        return last, self._access(place)

    def _written(self, inst: Instruction, place: Access) -> tuple[Instruction, Access]:
        """Where elements are really stored, if they are a fused product's."""
        while (user := self._successors.get(inst)) is not None:
            later = place if user.opcode == "convert" else access.of_result(user, place)
            if later is None:
                break
            inst, place = user, later
        return inst, place


def successors_of(found: Match) -> dict[Instruction, Instruction]:
    """The transposes and casts that follow each product, of which the kernel writes only the last."""
    successors, users = {}, found.region.users
    for sink in filter(None, [found.forward, *found.gradients]):
        last = sink.dot
        while len(users[last]) == 1:
            user = users[last][0]
            narrows = user.opcode == "convert" and last.dtype is dtypes.F32 and user.dtype in MATRIX_TYPES
            if not narrows and user.opcode not in ("reshape", "transpose"):
                break
            successors[last], last = user, user
    return successors


def _arranged(x: Instruction, source: Access, place: Access, shape: Shape) -> Instruction:
    """The array of `shape` that has at `place` what `x` has at `source`, which is equal or dense."""
    if source != place:
        strides = {digit.variable: digit.stride for digit in source.digits}
        digits = sorted(place.digits, key=lambda digit: -strides[digit.variable] * digit.unit)
        order = sorted(range(len(digits)), key=lambda axis: -digits[axis].stride)
        x = build.transpose(build.reshape(x, [digit.size for digit in digits]), order)
    return build.convert(build.reshape(x, shape.dims), shape.dtype)


def _statistic(form: Term, softmax: Softmax, maxima: Instruction, sums: Instruction) -> Instruction:
    """A row's maximum or sum as the program has it, which differs from the kernel's if the softmax is undefined."""
    overflows = build.compare("EQ", maxima, build.full(maxima.shape, inf))
    if form is softmax.maximum:
        # The kernel's maximum passes over a NaN, but its sum does not.
        has_nan = build.make("and", build.compare("NE", sums, sums), build.make("not", overflows))
        return build.make("select", has_nan, sums, maxima)
    if form is softmax.safe_total:
        return build.make("select", overflows, maxima, sums)
    is_empty = build.compare("EQ", sums, build.full(sums.shape, 0))
    return build.make("select", is_empty, build.full(sums.shape, nan), sums)


def _joined(
    partial: Instruction, maxima: Instruction, sums: Instruction, normalized: bool, is_guarded: bool
) -> tuple[Instruction, Instruction, Instruction]:
    """The output and statistics of all the keys, from those of each split."""

    # The output has statistics of its own shape, so that one kernel computes all of it.
    wide_maxima, wide_sums = (build.broadcast(x, partial.dims, range(3)) for x in (maxima, sums))
    zeros = build.full(partial.shape, 0)
    addends = build.make("select", build.compare("EQ", wide_sums, zeros), zeros, partial)
    _, total, output = _rescaled_sums(wide_maxima, wide_sums, addends)
    if normalized:
        output = build.make("divide", output, total)
    # Where the softmax is undefined, some split gives NaN unless the guard drops every weight.
    undefined = build.sum_over(partial, [0]) if is_guarded else build.full(output.shape, nan)
    output = build.make("select", build.compare("GT", total, build.full(total.shape, 0)), output, undefined)
    top, total = _rescaled_sums(maxima, sums)
    return output, top, total


def _rescaled_sums(maxima: Instruction, *addends: Instruction) -> list[Instruction]:
    """Over the first axis: the largest maximum, then the sums of each `addend * exp(maximum - largest)`."""
    scalar, count = Shape(dtypes.F32), 1 + len(addends)

    def combine(*values: Instruction) -> Instruction:
        sides = values[:count], values[count:]
        top = build.make("maximum", values[0], values[count])
        finite = build.make("maximum", top, build.full(scalar, -3.4028235e38))
        scales = [build.make("exponential", build.make("subtract", side[0], finite)) for side in sides]
        terms = [[build.make("multiply", x, scale) for x in side[1:]] for side, scale in zip(sides, scales)]
        return build.pack([top, *(build.make("add", *pair) for pair in zip(*terms))])

    starts = [build.full(scalar, -inf), *[build.full(scalar, 0)] * len(addends)]
    combiner = build.trace("rescaled_sum", [scalar] * 2 * count, combine)
    return build.unpack(build.make("reduce", maxima, *addends, *starts, dimensions=(0,), to_apply=combiner))
