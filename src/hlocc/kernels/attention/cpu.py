"""Cache-blocked attention and its gradient for the CPU.

A task owns a block of rows (or of keys), cut into strips of one vector. The lanes run along the owned axis,
so the softmax needs no sums across lanes, and both products multiply a vector by one broadcast element of a
packed block. Lanes past the end repeat the last row, and are not stored.
"""

from collections.abc import Callable, Iterable
from math import inf, nan

from hlocc.codegen import types
from hlocc.codegen.math_functions import math_function
from hlocc.codegen.scalar_ops import scalar_op
from hlocc.codegen.writer import Operand, Reg, Writer, real
from hlocc.dsl.source import LlvmSource
from hlocc.ir import dtypes
from hlocc.kernels.attention.access import Access
from hlocc.kernels.attention.cpu_tiles import accumulator_rows, in_groups, index
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    FIRST_KEY,
    FIRST_ROW,
    KEY,
    LAST_KEY,
    LAST_ROW,
    MIN_SKIPPING_MAXIMUM,
    ROW,
    Forward,
    Gradient,
    Matrix,
    Step,
)
from hlocc.kernels.attention.scalar_steps import STATISTICS, invariant, needed
from hlocc.kernels.attention.steps import AttentionKernel
from hlocc.loops.scalar import Node
from hlocc.targets import Target

Place = dict[int, Reg]  # the value of each variable
Values = dict[int | str, Reg]  # by the number of a step, or the op of one that the kernel supplies

_ENDS = {ROW: (FIRST_ROW, LAST_ROW), KEY: (FIRST_KEY, LAST_KEY)}
_LOWEST_EXPONENT = -80.0  # smaller weights would make subnormal products, which are very slow
_PACKED_LANES = 8


def emit_cpu_attention(kernel: AttentionKernel, name: str, target: Target) -> LlvmSource:
    task = _Task(kernel, Writer(target))
    task.w.loop(Reg("%begin", "i64"), Reg("%end", "i64"), lambda number, _: task.run(number))
    text = task.w.finish(f"define void @{name}(ptr %arguments, i64 %begin, i64 %end) nounwind")
    return LlvmSource(text, (kernel.form.scores.batch * task.blocks, 1, 1))


class _Task:
    def __init__(self, kernel: AttentionKernel, w: Writer) -> None:
        self.kernel, self.form, self.scores, self.w = kernel, kernel.form, kernel.form.scores, w
        self.owned, self.swept, self.length = kernel.owned, kernel.swept, kernel.tiles.swept
        self.extents = {BATCH: self.scores.batch, ROW: self.scores.rows, KEY: self.scores.keys}
        native = w.target.vector_bytes // 4
        self.lanes = native if self.extents[self.owned] <= native else 2 * native
        self.strips = -(-min(kernel.tiles.owned, self.extents[self.owned]) // self.lanes)
        self.blocks = -(-self.extents[self.owned] // (self.strips * self.lanes))
        self.buffers = [
            w.load(w.address(Reg("%arguments", "ptr"), "ptr", n), "ptr", 0, 8)
            for n in range(len(kernel.buffers))
        ]
        form = self.form
        self.products = (form.product,) if isinstance(form, Forward) else form.products
        pairs = {"score": (self.scores.query, self.scores.key)}
        if isinstance(form, Gradient) and form.upstream:
            pairs["upstream"] = form.upstream
        self.pairs = {op: pair if self.owned == ROW else pair[::-1] for op, pair in pairs.items()}

        def vectors(count: int) -> Reg:
            return w.stack_array("float", count * self.lanes)

        self.held = {own: vectors(self.strips * own.depth) for own, _ in self.pairs.values()}
        swept = [*(other for _, other in self.pairs.values()), *(p.factor for p in self.products)]
        self.packed = {matrix: w.stack_array("float", self.length * matrix.depth) for matrix in swept}
        self.tiles = {op: vectors(self.length) for op in self.pairs}
        self.weights = [vectors(self.length) for _ in self.products]
        self.sums = [vectors(self.strips * product.factor.depth) for product in self.products]
        self.statistics = {op: vectors(self.strips) for op in STATISTICS}

    def run(self, number: Reg) -> None:
        w, size = self.w, self.strips * self.lanes
        self.batch = w.binary("udiv", number, self.blocks)
        self.first = w.binary("mul", w.binary("urem", number, self.blocks), size)
        self.count = w.intrinsic("umin", w.binary("sub", self.extents[self.owned], self.first), size)
        self._each_strip(self._start_strip)
        if self.products and self.scores.skip is None:
            self._sweep(None, None)
        elif isinstance(self.form, Forward):
            # A row with no logit well above the fill, as when every key is masked, needs the skipped tiles too.
            def phase(second: Reg, _: list[Reg]) -> None:
                is_first = w.binary("icmp eq", second, 0)
                with w.when(
                    w.binary("or", is_first, self._has_empty(self.statistics["row-maximum"], self.count))
                ):
                    self._sweep(is_first, lambda skip: w.binary("xor", skip, is_first))

            w.loop(0, index(2), phase)
        elif self.products:
            maxima = w.address(self.buffers[0], "float", w.binary("mul", self.batch, self.scores.rows))
            may_skip = w.binary("xor", self._has_empty(maxima, index(self.scores.rows)), 1)
            self._sweep(may_skip, lambda skip: w.binary("xor", w.binary("and", skip, may_skip), 1))
        self._each_strip(self._finish_strip)

    def _has_empty(self, maxima: Reg, count: Reg) -> Reg:
        w = self.w

        def test(row: Reg, found: list[Reg]) -> list[Reg]:
            return [
                w.binary(
                    "or", found[0], w.binary("fcmp ole", w.fill(maxima, row, "float"), MIN_SKIPPING_MAXIMUM)
                )
            ]

        return w.loop(0, count, test, [Reg("false", "i1")])[0]

    def _each_strip(self, body: Callable[[Reg, Reg], None]) -> None:
        """Calls `body(strip, its first row or key)`."""
        w = self.w
        w.loop(
            0,
            self.count,
            lambda lane, _: body(w.binary("udiv", lane, self.lanes), w.binary("add", self.first, lane)),
            step=self.lanes,
        )

    def _each_lane(self, first: Reg, body: Callable[[Reg, Place], None], stored: bool) -> None:
        w, last = self.w, self.extents[self.owned] - 1

        def visit(lane: Reg, _: list[Reg]) -> None:
            body(
                lane, {BATCH: self.batch, self.owned: w.intrinsic("umin", w.binary("add", first, lane), last)}
            )

        left = w.intrinsic("umin", w.binary("sub", last + 1, first), self.lanes)
        w.loop(0, left if stored else index(self.lanes), visit)

    def _at(self, array: Reg, *digits: tuple[Operand, int]) -> Reg:
        """The address of a vector in an array of them."""
        for number, stride in digits:
            number = number if isinstance(number, Reg) else index(int(number))
            array = self.w.address(array, "float", self.w.binary("mul", number, stride * self.lanes))
        return array

    def _vector(self, address: Reg) -> Reg:
        return self.w.load(address, "float", self.lanes, 16)

    def _put(self, value: Reg | float, address: Reg) -> None:
        value = value if isinstance(value, Reg) else real(value, "float")
        self.w.store(self.w.spread(value, self.lanes), address, 16)

    def _start_strip(self, strip: Reg, first: Reg) -> None:
        w, form = self.w, self.form
        statistics = {op: self._at(array, (strip, 1)) for op, array in self.statistics.items()}

        def transpose(lane: Reg, place: Place) -> None:
            for matrix, array in self.held.items():

                def copy(depth: Reg, _: list[Reg], matrix: Matrix = matrix, array: Reg = array) -> None:
                    value = self._element(matrix, place | {DEPTH: depth})
                    w.spill(value, self._at(array, (strip, matrix.depth), (depth, 1)), lane)

                w.loop(0, index(matrix.depth), copy)
            if isinstance(form, Gradient) and self.owned == ROW:
                for op, value in self._saved_statistics(form, place).items():
                    w.spill(value, statistics[str(op)], lane)

        self._each_lane(first, transpose, stored=False)
        if isinstance(form, Forward):
            self._put(-inf, statistics["row-maximum"])
            self._put(0.0, statistics["row-sum"])
        for product, array in zip(self.products, self.sums):
            start = self._at(array, (strip, product.factor.depth))
            w.loop(0, index(product.factor.depth), lambda d, _, s=start: self._put(0.0, self._at(s, (d, 1))))  # type: ignore[misc]

    def _saved_statistics(self, form: Gradient, place: Place) -> Values:
        w, row = self.w, self._row_number(place)
        sources = zip(STATISTICS, (0, 1, form.delta))
        values: Values = {op: w.fill(self.buffers[n], row, "float") for op, n in sources if n is not None}
        if form.output and form.upstream:
            matrices = (form.output, form.upstream[0])

            def add(depth: Reg, total: list[Reg]) -> list[Reg]:
                product = w.binary("fmul", *(self._element(m, place | {DEPTH: depth}) for m in matrices))
                return [w.binary("fadd reassoc nsz", total[0], product)]

            values["row-delta"] = w.loop(0, index(form.output.depth), add, [real(0, "float")])[0]
            w.spill(values["row-delta"], self.buffers[-1], row)
        return values

    def _row_number(self, place: Place) -> Reg:
        return self.w.binary("add", self.w.binary("mul", self.batch, self.scores.rows), place[ROW])

    def _finish_strip(self, strip: Reg, first: Reg) -> None:
        w, form, results = self.w, self.form, self.buffers[self.kernel.operands :]

        def store(lane: Reg, place: Place) -> None:
            scale = undefined = real(1, "float")
            is_defined = Reg("true", "i1")
            if isinstance(form, Forward):
                for op, result in zip(STATISTICS, results[1:]):
                    total = w.fill(self._at(self.statistics[op], (strip, 1)), lane, "float")
                    w.spill(total, result, self._row_number(place))
                if form.normalized:
                    scale = w.binary("fdiv", 1.0, total)
                is_defined = w.binary("fcmp ogt", total, 0.0)
                undefined = self._undefined_result(form.guard, place, is_defined)
            for product, array in zip(self.products, self.sums):

                def copy(
                    depth: Reg, _: list[Reg], result: Matrix = product.result, array: Reg = array
                ) -> None:
                    value = w.fill(self._at(array, (strip, result.depth), (depth, 1)), lane, "float")
                    value = w.select(is_defined, w.binary("fmul", value, scale), undefined)
                    value = types.to_memory(w, value, result.dtype)
                    w.spill(
                        value,
                        results[result.array],
                        self._position(result.access, place | {DEPTH: depth}, result.depth),
                    )

                w.loop(0, index(product.result.depth), copy)

        self._each_lane(first, store, stored=True)

    def _undefined_result(self, guard: int | None, place: Place, is_defined: Reg) -> Reg:
        """What a row gives if its softmax is undefined. Only such a row sweeps over the guard again."""
        w = self.w
        if guard is None:
            return real(nan, "float")

        def test(key: Reg, passes: list[Reg]) -> list[Reg]:
            return [w.binary("or", passes[0], self._evaluate([guard], place | {KEY: key}, {})[0])]

        keys = w.select(is_defined, index(0), index(self.scores.keys))
        (passes,) = w.loop(0, keys, test, [Reg("false", "i1")])
        return w.select(passes, real(nan, "float"), real(0, "float"))

    # The sweep

    def _sweep(self, may_skip: Reg | None, is_wanted: Callable[[Reg], Reg] | None) -> None:
        """`is_wanted` says from a tile's skip condition whether to compute it."""
        w, extent = self.w, self.extents[self.swept]

        def block(start: Reg, _: list[Reg]) -> None:
            count = w.intrinsic("umin", w.binary("sub", extent, start), self.length)

            def strip(number: Reg, first: Reg) -> None:
                with w.when(is_wanted(self._skips(first, index(self.lanes), start)) if is_wanted else None):
                    self._tile(number, first, start, count)

            skipped = may_skip and w.binary("and", may_skip, self._skips(self.first, self.count, start))
            with w.when(skipped and w.binary("xor", skipped, 1)):
                for matrix, array in self.packed.items():
                    self._pack(matrix, array, start)
                self._each_strip(strip)

        w.loop(0, index(extent), block, step=self.length)

    def _skips(self, first: Reg, count: Reg, start: Reg) -> Reg:
        assert self.scores.skip is not None
        w, place = self.w, {BATCH: self.batch}
        for variable, low, length in ((self.owned, first, count), (self.swept, start, index(self.length))):
            end = w.intrinsic("umin", w.binary("add", low, length), self.extents[variable])
            place |= dict(zip(_ENDS[variable], (low, w.binary("sub", end, 1))))
        return self._evaluate([self.scores.skip], place, {})[0]

    def _pack(self, matrix: Matrix, array: Reg, start: Reg) -> None:
        w = self.w
        is_dense = matrix.access.only(DEPTH) == Access.dense([DEPTH], [matrix.depth])

        def line(number: Reg, _: list[Reg]) -> None:
            position = w.intrinsic("umin", w.binary("add", start, number), self.extents[self.swept] - 1)

            def copy(depth: Reg, lanes: int) -> None:
                value = self._element(matrix, {BATCH: self.batch, self.swept: position, DEPTH: depth}, lanes)
                w.spill(value, array, w.binary("add", w.binary("mul", number, matrix.depth), depth))

            in_groups(w, matrix.depth, _PACKED_LANES if is_dense else 1, copy)

        w.loop(0, index(self.length), line)

    def _tile(self, strip: Reg, first: Reg, start: Reg, count: Reg) -> None:
        w, form, steps = self.w, self.form, self.scores.steps
        for op, (own, other) in self.pairs.items():
            held = self._at(self.held[own], (strip, own.depth))
            self._multiply(
                self.tiles[op], self.length, self.packed[other], (other.depth, 1), held, index(own.depth)
            )
        ramp = Reg("<" + ", ".join(f"i64 {lane}" for lane in range(self.lanes)) + ">", "i64", self.lanes)
        lanes = w.intrinsic("umin", w.binary("add", first, ramp), self.extents[self.owned] - 1)
        place, roots = {BATCH: self.batch, self.owned: lanes}, [product.weight for product in self.products]
        statistics = {op: self._at(array, (strip, 1)) for op, array in self.statistics.items()}
        hoisted: Values = {op: self._vector(at) for op, at in statistics.items() if self.owned == ROW}
        self._evaluate(invariant(steps, [self.scores.logit, *roots], self.swept), place, hoisted)

        def line(number: Reg) -> tuple[Place, Values]:
            at = place | {self.swept: w.binary("add", start, number)}
            values = hoisted | {
                op: self._vector(self._at(tile, (number, 1))) for op, tile in self.tiles.items()
            }
            if isinstance(form, Gradient) and self.swept == ROW:
                values |= self._saved_statistics(form, at)
            return at, values

        def weigh(number: Reg, at: Place, values: Values) -> None:
            for weight, array in zip(self._evaluate(roots, at, values), self.weights):
                self._put(weight, self._at(array, (number, 1)))

        decay = real(1, "float")
        if isinstance(form, Gradient):
            w.loop(0, count, lambda number, _: weigh(number, *line(number)))
        else:

            def raise_maximum(number: Reg, top: list[Reg]) -> list[Reg]:
                (logit,) = self._evaluate([self.scores.logit], *line(number))
                self._put(logit, self._at(self.weights[0], (number, 1)))
                return [w.select(w.binary("fcmp ogt", logit, top[0]), logit, top[0])]

            def exponentiate(number: Reg, total: list[Reg]) -> list[Reg]:
                at, values = line(number)
                values[self.scores.logit] = logit = self._vector(self._at(self.weights[0], (number, 1)))
                values["exponent"] = self._exp(logit, shift)
                weigh(number, at, values)
                return [w.binary("fadd", total[0], values["exponent"])]

            (top,) = w.loop(0, count, raise_maximum, [hoisted["row-maximum"]])
            shift = w.select(w.binary("fcmp oeq", top, -inf), 0.0, top)
            decay = self._exp(hoisted["row-maximum"], shift)
            (total,) = w.loop(0, count, exponentiate, [w.binary("fmul", hoisted["row-sum"], decay)])
            self._put(top, statistics["row-maximum"])
            self._put(total, statistics["row-sum"])
        for product, weights, sums in zip(self.products, self.weights, self.sums):
            depth, factor = product.factor.depth, self.packed[product.factor]
            self._multiply(self._at(sums, (strip, depth)), depth, factor, (1, depth), weights, count, decay)

    def _exp(self, x: Reg, shift: Reg) -> Reg:
        w, x = self.w, self.w.binary("fsub", x, shift)
        is_tiny = w.binary("fcmp olt", x, _LOWEST_EXPONENT)
        return w.select(is_tiny, 0.0, math_function(w, "exponential", w.select(is_tiny, 0.0, x)))

    def _multiply(
        self,
        result: Reg,
        rows: int,
        scalars: Reg,
        strides: tuple[int, int],
        vectors: Reg,
        count: Reg,
        kept: Reg | None = None,
    ) -> None:
        """result[i] = kept * result[i] + the sum over j < count of scalars[i, j] * vectors[j]."""
        w = self.w

        def group(first: Reg, size: int) -> None:
            slots = [self._at(result, (first, 1), (row, 1)) for row in range(size)]
            corner = w.address(scalars, "float", w.binary("mul", first, strides[0]))

            def step(j: Reg, totals: list[Reg]) -> list[Reg]:
                vector = self._vector(self._at(vectors, (j, 1)))
                column = w.address(corner, "float", w.binary("mul", j, strides[1]))
                factors = [w.fill(column, row * strides[0], "float") for row in range(size)]
                return [
                    w.intrinsic("fmuladd", factor, vector, total) for factor, total in zip(factors, totals)
                ]

            totals = w.loop(0, count, step, [w.spread(real(0, "float"), self.lanes)] * size)
            for slot, total in zip(slots, totals):
                self._put(w.intrinsic("fmuladd", self._vector(slot), kept, total) if kept else total, slot)

        in_groups(w, rows, accumulator_rows(w, self.lanes), group)

    # Elements

    def _position(self, access: Access, place: Place, depth: int = 0) -> Reg:
        w, total = self.w, index(access.offset)
        for variable, unit, size, stride in access.digits:
            digit = w.binary("udiv", place[variable], unit) if unit > 1 else place[variable]
            if unit * size < (depth if variable == DEPTH else self.extents.get(variable, 0)):
                digit = w.binary("urem", digit, size)
            total = w.binary("add", total, w.binary("mul", digit, stride))
        return total

    def _element(self, matrix: Matrix, place: Place, lanes: int = 0) -> Reg:
        w, dtype = self.w, self.kernel.buffers[matrix.array]
        position = self._position(matrix.access, place, matrix.depth)
        return types.from_memory(
            w, w.fill(self.buffers[matrix.array], position, types.memory_type(dtype), lanes), dtype
        )

    def _evaluate(self, roots: Iterable[int], place: Place, values: Values) -> list[Reg]:
        roots = list(roots)
        for number in needed(self.scores.steps, roots, values):
            values[number] = self._step(self.scores.steps[number], place, values)
        return [values[root] for root in roots]

    def _step(self, step: Step, place: Place, values: Values) -> Reg:
        w, args = self.w, [values[arg] for arg in step.args]
        if step.op in values:
            return values[step.op]
        if step.op == "exponent":
            return self._exp(args[0], values["row-maximum"])
        if step.op == "index":
            return w.resize(self._position(step.attr, place), "i32")
        if step.op == "load":
            buffer, element = self.buffers[step.attr[0]], types.memory_type(step.dtype)
            raw = w.each_lane(lambda at: w.fill(buffer, at, element), self._position(step.attr[1], place))
            return types.from_memory(w, raw, step.dtype)
        operand = self.scores.steps[step.args[0]].dtype if args else step.dtype
        attr = (step.attr, False) if step.op == "compare" else step.attr
        return scalar_op(
            w, Node(step.op, step.dtype, (), attr), args, dtypes.F32 if operand.is_float else operand
        )
