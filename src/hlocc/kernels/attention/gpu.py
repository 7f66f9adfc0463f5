"""Flash attention and its gradient, as Triton source with the program's own mask and bias written in.

A tile has the program's owned axis first, so in the gradient of keys and values the scores are transposed.

The row's maximum, the subtraction from it and the gradient kernels must all see the same logit: at 1e9, one unit
in the last place is a factor of e^64. So no product is contracted into an FMA, and all three kernels sum a score
with the same matrix instruction.
"""

from collections.abc import Iterable

from hlocc.codegen.triton_lines import Lines
from hlocc.codegen.triton_text import element_type, pointer_type
from hlocc.dsl.source import TritonSource
from hlocc.ir import dtypes
from hlocc.kernels.attention.access import Access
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
    Product,
    Step,
)
from hlocc.kernels.attention.scalar_steps import invariant, needed
from hlocc.kernels.attention.steps import AttentionKernel, matrices_of, padded_depth
from hlocc.kernels.attention.triton_ops import LOG2_E, scalar_expression
from hlocc.targets import Target

_Span = tuple[str, int]  # where a run of a head's depth starts, and its length

_NAMES = {BATCH: "batch", ROW: "row", KEY: "key"}
_ENDS = {ROW: (FIRST_ROW, LAST_ROW), KEY: (FIRST_KEY, LAST_KEY)}
_END_NAMES = {FIRST_ROW: "first_row", LAST_ROW: "last_row", FIRST_KEY: "first_key", LAST_KEY: "last_key"}
_MOST_TESTED_BLOCKS = 4096
_MFMA_SIDE = 16  # the one that fits every tile


def emit_triton_attention(kernel: AttentionKernel, target: Target) -> TritonSource:
    program, form = _Program(kernel, target), kernel.form
    if isinstance(form, Forward):
        name = "attention"
        program.forward(form)
    else:
        name = "attention_key_gradient" if form.summed == ROW else "attention_query_gradient"
        program.gradient(form)
    # LLVM would unroll a loop over chunks whose count it knew, and hold them all in registers.
    scalars = {"one": 1} if kernel.tiles.chunk else {}
    function = program.code.function(name, len(kernel.buffers), list(scalars))
    grid = (form.scores.batch * form.splits * program.blocks[kernel.owned] * kernel.tiles.parts, 1, 1)
    pointers = tuple(map(pointer_type, kernel.buffers))
    options: dict[str, int] = {"enable_fp_fusion": False}
    if target.matrix_unit == "mfma":
        options["matrix_instr_nonkdim"] = _MFMA_SIDE
    warps, stages = kernel.tiles.warps, kernel.tiles.stages
    return TritonSource(
        function, pointers, tuple(scalars.values()), {}, grid, warps, stages, tuple(options.items())
    )


class _Program:
    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self.kernel, self.scores, self.code = kernel, kernel.form.scores, Lines()
        self.owned, self.swept = kernel.owned, kernel.swept
        self.extents = {BATCH: self.scores.batch, ROW: self.scores.rows, KEY: self.scores.keys}
        self.sizes = {self.owned: kernel.tiles.owned, self.swept: kernel.tiles.swept}
        self.blocks = {variable: -(-self.extents[variable] // size) for variable, size in self.sizes.items()}
        self.precision = "tf32" if target.vendor == "nvidia" and not self.scores.exact else "ieee"
        self.skip = self.scores.skip if 1 < self.blocks[self.swept] <= _MOST_TESTED_BLOCKS else None
        self.chunk, self.parts = kernel.tiles.chunk, kernel.tiles.parts
        self.known: set[int] = set()
        self.matrices = {matrix: f"matrix{n}" for n, matrix in enumerate(matrices_of(kernel.form))}
        self.upstream = kernel.form.upstream if isinstance(kernel.form, Gradient) else None

    def forward(self, form: Forward) -> None:
        code = self.code
        self._start(form.splits)
        self._load_matrices(self.owned)
        self._evaluate(invariant(self.scores.steps, [self.scores.logit, form.product.weight], KEY))
        code(f"maximum = tl.full([{self.sizes[ROW]}], float('-inf'), tl.float32)")
        code(f"total = tl.zeros([{self.sizes[ROW]}], tl.float32)")
        self._start_product(0, form.product)
        self._find_live_blocks()
        count, known = self.blocks[KEY], set(self.known)

        def share(first: str, length: str) -> None:
            code(f"begin = {first} + {length} * split // {form.splits}")
            code(f"end = {first} + {length} * (split + 1) // {form.splits}")

        if self.skip is None:
            share("first", "live")
            self._forward_sweep(form, "block")
        else:
            # A row with no logit well above the fill, as when every key is masked, needs the skipped blocks too.
            # The bounds are not carried between phases: Triton 3.6 would drop their update as unused.
            with code.block(f"for phase in range(tl.where(live < {count}, 2, 1)):"):
                code(f"is_empty = (maximum <= {MIN_SKIPPING_MAXIMUM}) & (row < {self.extents[ROW]})")
                code(f"rest = tl.max(is_empty.to(tl.int32), 0) * ({count} - live)")
                share("first + phase * live", "tl.where(phase == 0, live, rest)")
                self._forward_sweep(form, f"tl.where(block < {count}, block, block - {count})")
        self.known = known
        if form.normalized:
            code("sum0 *= (1 / total)[:, None]")
        if form.guard is not None:
            self._apply_guard(form.guard, form.splits)
        elif not form.normalized:
            code("sum0 *= tl.where(total > 0, 1.0, float('nan'))[:, None]")
        rows = self.scores.batch * self.scores.rows
        self._store(form.product.result, "sum0", f"split * {rows * form.product.result.depth}")
        for number, name in ((1, "maximum"), (2, "total")):
            address = self._statistic(self.kernel.operands + number)
            code(f"tl.store({address} + split * {rows}, {name}{self._mask({ROW: 'row'})})")

    def _forward_sweep(self, form: Forward, block: str) -> None:
        code = self.code
        with code.block("for block in range(begin, end):"):
            code(f"swept = {block}")
            self._place(KEY, "swept")
            self._load_matrices(KEY)
            self._apply_mask()
            self._evaluate([self.scores.logit])
            logit = self._inside(f"s{self.scores.logit}", "float('-inf')")
            code(f"logit = {logit}")
            code("highest = tl.maximum(maximum, tl.max(logit, 1))")
            code("shift = tl.where(highest == float('-inf'), 0.0, highest)")
            code(f"exponent = tl.exp2((logit - shift[:, None]) * {LOG2_E})")
            code(f"decay = tl.exp2((maximum - shift) * {LOG2_E})")
            code("total = tl.fma(total, decay, tl.sum(exponent, 1))")
            code("maximum = highest")
            code("sum0 *= decay[:, None]")
            self._accumulate(0, form.product)

    def _apply_guard(self, guard: int, splits: int) -> None:
        """Sets the rows whose softmax is undefined. Only a program that has one sweeps over the guard again."""
        code, count = self.code, self.blocks[KEY]
        code(f"is_undefined = ~(total > 0) & (row < {self.extents[ROW]})")
        # An empty row is empty in every split, so they share the sweep. A NaN may be in one alone.
        code("has_nan = tl.max((total != total).to(tl.int32), 0) > 0")
        code(f"guard_begin = tl.where(has_nan, 0, {count} * split // {splits})")
        code(f"guard_end = tl.where(has_nan, {count}, {count} * (split + 1) // {splits})")
        code(f"passes = tl.zeros([{self.sizes[ROW]}], tl.int32)")
        with code.block("for block in range(guard_begin, guard_end * tl.max(is_undefined.to(tl.int32), 0)):"):
            self._place(KEY, "block")
            self._evaluate([guard])
            code(f"tile = s{guard}.to(tl.int32) + tl.zeros([{self.sizes[ROW]}, {self.sizes[KEY]}], tl.int32)")
            code(f"passes |= tl.max({self._inside('tile', '0')}, 1)")
        code("undefined = tl.where(passes > 0, float('nan'), 0.0)")
        code("sum0 = tl.where(is_undefined[:, None], undefined[:, None], sum0)")

    def _apply_mask(self) -> None:
        """Only in the blocks outside the run for which it is known to be idle."""
        if self.skip is None or (mask := self.scores.mask) is None:
            return
        self._evaluate([mask.kept])
        self.code(f"s{mask.select} = s{mask.kept}")
        known = set(self.known)
        with self.code.block("if (swept < first_idle) | (swept >= end_idle):"):
            self._evaluate([mask.select])
        self.known = known | {mask.select}

    def gradient(self, form: Gradient) -> None:
        code = self.code
        self._start(form.splits)
        self._load_matrices(self.owned)
        if self.owned == ROW:
            self._load_statistics(form)
        if not form.products:
            return
        self._evaluate(invariant(self.scores.steps, [p.weight for p in form.products], self.swept))
        for number, product in enumerate(form.products):
            self._start_product(number, product)
        self._find_live_blocks()
        if self.skip is not None:
            # A row with no logit well above the fill has weights in the skipped blocks too.
            rows = self.scores.rows
            if self.owned == ROW:
                code(f"empty = ((maximum <= {MIN_SKIPPING_MAXIMUM}) & (row < {rows})).to(tl.int32)")
            else:
                chunk = min(padded_depth(rows), 1024)
                code(f"empty = tl.zeros([{chunk}], tl.int32)")
                with code.block(f"for start in range(0, {rows}, {chunk}):"):
                    code(f"some = tl.minimum(start + tl.arange(0, {chunk}), {rows - 1})")
                    code(
                        f"empty |= (tl.load(p0 + batch * {rows} + some) <= {MIN_SKIPPING_MAXIMUM}).to(tl.int32)"
                    )
            code("has_empty = tl.max(empty, 0) > 0")
            code("first = tl.where(has_empty, 0, first)")
            code(f"live = tl.where(has_empty, {self.blocks[self.swept]}, live)")
        begin, end = (f"first + live * {share} // {form.splits}" for share in ("split", "(split + 1)"))
        with code.block(f"for block in range({begin}, {end}):"):
            self._place(self.swept, "block")
            self._load_matrices(self.swept)
            if self.swept == ROW:
                self._load_statistics(form)
            for number, product in enumerate(form.products):
                self._accumulate(number, product)
        for number, product in enumerate(form.products):
            size = self.scores.batch * self.extents[self.owned] * product.result.depth
            self._store(product.result, f"sum{number}", f"split * {size}" if form.splits > 1 else "0")

    def _start(self, splits: int) -> None:
        code, count = self.code, self.blocks[self.owned]
        code(f"part = tl.program_id(0) % {self.parts}")
        code(f"program = tl.program_id(0) // {self.parts}")
        code(f"batch = (program // {count * splits}){'.to(tl.int64)' * self.kernel.is_wide}")
        code(f"split = program // {count} % {splits}")
        # Under a causal mask the last rows and the first keys have most to do, so they start first.
        code(f"own = {f'{count - 1} - ' * (self.owned == ROW)}program % {count}")
        self._place(self.owned, "own")

    def _place(self, variable: int, block: str) -> None:
        size = self.sizes[variable]
        self.code(f"{_NAMES[variable]} = {block} * {size} + tl.arange(0, {size})")

    def _find_live_blocks(self) -> None:
        """Sets `first` and `live` to the shortest run of swept blocks outside which all can be skipped."""
        code, count = self.code, self.blocks[self.swept]
        if self.skip is None:
            code(f"first, live = 0, {count}")
            return
        code(f"blocks = tl.arange(0, {1 << (count - 1).bit_length()})")
        for variable, block in ((self.owned, "own"), (self.swept, "blocks")):
            first, last = (_END_NAMES[end] for end in _ENDS[variable])
            code(f"{first} = {block} * {self.sizes[variable]}")
            code(f"{last} = tl.minimum({first} + {self.sizes[variable]}, {self.extents[variable]}) - 1")
        self._evaluate([self.skip])
        code(f"is_live = (blocks < {count}) & ~s{self.skip}")
        code(f"first = tl.min(tl.where(is_live, blocks, {count}), 0)")
        code("live = tl.maximum(tl.max(tl.where(is_live, blocks + 1, 0), 0) - first, 0)")
        if self.scores.mask:
            is_idle = self.scores.mask.is_idle
            self._evaluate([is_idle])
            code(f"first_idle = tl.min(tl.where(s{is_idle}, blocks, {count}), 0)")
            code(f"end_idle = tl.min(tl.where(~s{is_idle} & (blocks >= first_idle), blocks, {count}), 0)")

    # Memory

    def _position(self, access: Access, names: dict[int, str], depth: int = 0) -> str:
        parts, extents = [str(access.offset)], self.extents | {DEPTH: depth}
        for variable, unit, size, stride in access.digits:
            text = (_END_NAMES | {BATCH: "batch"} | names)[variable]
            text += ".to(tl.int64)" * self.kernel.is_wide + f" // {unit}" * (unit > 1)
            if unit * size < extents.get(variable, 0):
                text += f" % {size}"
            parts.append(f"{text} * {stride}" if stride > 1 else text)
        return f"({' + '.join(parts)})"

    def _mask(self, names: dict[int, str], *more: str, other: str = "") -> str:
        tests = [f"({names[v]} < {self.extents[v]})" for v in names if self.extents[v] % self.sizes[v]]
        return f", {' & '.join([*tests, *more])}{other}" if tests or more else ""

    def _tile_names(self) -> dict[int, str]:
        return {self.owned: f"{_NAMES[self.owned]}[:, None]", self.swept: f"{_NAMES[self.swept]}[None, :]"}

    def _matrix_place(self, matrix: Matrix, variable: int, span: _Span | None) -> tuple[str, str]:
        """The positions of a tile of `matrix`, and the mask argument for them."""
        start, width = span or ("0", padded_depth(matrix.depth))
        names, depth = (
            {variable: f"{_NAMES[variable]}[:, None]"},
            f"({start} + tl.arange(0, {width}))[None, :]",
        )
        position = self._position(matrix.access, names | {DEPTH: depth}, matrix.depth)
        if not {variable, DEPTH} <= matrix.access.variables:
            position += f" + tl.zeros([{self.sizes[variable]}, {width}], tl.int32)"
        is_whole = matrix.depth == padded_depth(matrix.depth) >= 16 * self.parts
        return position, self._mask(names, *[f"({depth} < {matrix.depth})"] * (not is_whole))

    def _loaded(self, matrix: Matrix, variable: int, span: _Span | None = None) -> str:
        position, mask = self._matrix_place(matrix, variable, span)
        return (
            f"tl.load(p{matrix.array} + {position}{mask and mask + ', 0.0'}).to({element_type(matrix.dtype)})"
        )

    def _part(self, matrix: Matrix) -> _Span:
        """This program's share of a product's depth."""
        width = max(padded_depth(matrix.depth) // self.parts, 16)
        return f"part * {width}", width

    def _load_matrices(self, variable: int) -> None:
        """Those along ROW or along KEY, unless each product loads its own."""
        if self.chunk:
            return
        form, side = self.kernel.form, int(variable == KEY)
        products = [form.product] if isinstance(form, Forward) else form.products
        wanted = [(self.scores.query, self.scores.key)[side], *(self.upstream or ())[side : side + 1]]
        wanted += [product.factor for product in products if variable == self.swept]
        for matrix in dict.fromkeys(wanted):
            self.code(f"{self._name(matrix, variable)} = {self._loaded(matrix, variable)}")

    def _name(self, matrix: Matrix, variable: int) -> str:
        return f"{_NAMES[variable]}_{self.matrices[matrix]}"

    def _statistic(self, buffer: int) -> str:
        return f"p{buffer} + batch * {self.scores.rows} + row"

    def _load_statistics(self, form: Gradient) -> None:
        mask = self._mask({ROW: "row"}, other=", 1.0")
        for name, buffer in (("maximum", 0), ("total", 1), ("delta", form.delta)):
            if buffer is not None:
                self.code(f"{name} = tl.load({self._statistic(buffer)}{mask})")
        if form.output and form.upstream:
            gradient = (self._loaded if self.chunk else self._name)(form.upstream[0], ROW)
            self.code(f"delta = tl.sum({self._loaded(form.output, ROW)} * {gradient}.to(tl.float32), 1)")
            address = self._statistic(len(self.kernel.buffers) - 1)
            self.code(f"tl.store({address}, delta{self._mask({ROW: 'row'})})")

    def _store(self, result: Matrix, value: str, offset: str) -> None:
        position, mask = self._matrix_place(result, self.owned, self._part(result))
        address = f"p{self.kernel.operands + result.array} + {offset} + {position}"
        self.code(f"tl.store({address}, {value}.to({element_type(result.dtype)}){mask})")

    # Arithmetic

    def _inside(self, value: str, outside: str) -> str:
        if self.extents[self.swept] % self.sizes[self.swept] == 0:
            return value
        return f"tl.where({self._tile_names()[self.swept]} < {self.extents[self.swept]}, {value}, {outside})"

    def _start_product(self, number: int, product: Product) -> None:
        shape = [self.sizes[self.owned], self._part(product.factor)[1]]
        self.code(f"sum{number} = tl.zeros({shape}, tl.float32)")

    def _accumulate(self, number: int, product: Product) -> None:
        self._evaluate([product.weight])
        weight = f"{self._inside(f's{product.weight}', '0.0')}.to({element_type(product.factor.dtype)})"
        factor = self._name(product.factor, self.swept)
        if self.chunk:
            factor = self._loaded(product.factor, self.swept, self._part(product.factor))
        self.code(
            f"sum{number} = tl.dot({weight}, {factor}, sum{number}, input_precision='{self.precision}')"
        )

    def _score(self, op: str) -> str:
        pair = self.upstream if self.upstream and op == "upstream" else (self.scores.query, self.scores.key)
        sides = list(zip(pair, (ROW, KEY)))[:: 1 if self.owned == ROW else -1]
        if not self.chunk:
            own, other = (self._name(*side) for side in sides)
            return f"tl.dot({own}, tl.trans({other}), input_precision='{self.precision}')"
        width = min(self.chunk, padded_depth(pair[0].depth))
        self.code(f"{op} = tl.zeros([{self.sizes[self.owned]}, {self.sizes[self.swept]}], tl.float32)")
        with self.code.block(f"for offset in range(0, {pair[0].depth} * one, {width}):"):
            own, other = (self._loaded(*side, ("offset", width)) for side in sides)
            self.code(f"{op} = tl.dot({own}, tl.trans({other}), {op}, input_precision='{self.precision}')")
        return op

    def _evaluate(self, roots: Iterable[int]) -> None:
        for number in needed(self.scores.steps, roots, self.known):
            self.code(f"s{number} = {self._expression(self.scores.steps[number])}")
            self.known.add(number)

    def _expression(self, step: Step) -> str:
        op, dtype, args = step.op, step.dtype, [f"s{arg}" for arg in step.args]
        by_row = "[:, None]" if self.owned == ROW else "[None, :]"
        if op in ("score", "upstream"):
            return self._score(op)
        if op == "exponent":
            is_forward = isinstance(self.kernel.form, Forward)
            return "exponent" if is_forward else f"tl.exp2(({args[0]} - maximum{by_row}) * {LOG2_E})"
        if op.startswith("row-"):
            return {"row-maximum": "maximum", "row-sum": "total", "row-delta": "delta"}[op] + by_row
        if op == "index":
            return (
                f"({self._position(step.attr, self._tile_names())} + tl.full([], 0, tl.int32)).to(tl.int32)"
            )
        if op == "load":
            buffer, access = step.attr
            names = {v: name for v, name in self._tile_names().items() if v in access.variables}
            value = f"tl.load(p{buffer} + {self._position(access, names)}{self._mask(names, other=', 0')})"
            return value + (" != 0" if dtype is dtypes.PRED else ".to(tl.float32)" * dtype.is_float)
        return scalar_expression(step, is_coarse=self.scores.query.dtype.bits == 16)
