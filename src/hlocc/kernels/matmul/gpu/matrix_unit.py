"""The matrix product for GPUs with matrix units, as a Triton kernel.

Sizes and strides are arguments. Only which of them are 0 or 1, and their alignment, shape the text, so
many problems share one binary.
"""

from math import gcd

from hlocc.codegen import triton_text as text
from hlocc.dsl.source import TritonSource
from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.problem import View
from hlocc.kernels.matmul.steps import MatrixUnitMatmul
from hlocc.targets import Target

_BAND_TILES = 8  # blocks go down a band of this many rows of tiles first, so that both factors stay in cache


def emit_triton_matmul(kernel: MatrixUnitMatmul, target: Target) -> TritonSource:
    problem, tiling = kernel.problem, kernel.tiling
    writer = _Writer(kernel)
    writer.locate_block()
    writer.multiply("tf32" if target.vendor == "nvidia" and not problem.exact else "ieee")
    writer.finish()
    groups = {
        "start": [dtype for dtype, _, _ in problem.starts],
        "x": [view.dtype for view in problem.extras],
        "s": [scale.view.dtype for scale in problem.scales],
        "y": list(kernel.output_types),
    }
    pointers = {"a": problem.lhs.dtype, "b": problem.rhs.dtype}
    pointers |= {f"{stem}{n}": dtype for stem, group in groups.items() for n, dtype in enumerate(group)}
    header = f"def kernel({', '.join([*pointers, *writer.scalars])}):"
    tiles = -(-problem.m // tiling.rows) * -(-problem.n // tiling.columns)
    return TritonSource(
        text.jit("\n    ".join([header, *writer.lines]) + "\n"),
        tuple(map(text.pointer_type, pointers.values())),
        tuple(writer.scalars.values()),
        {},
        (tiles * problem.batches * tiling.splits, 1, 1),
        tiling.waves,
        tiling.stages,
        (("enable_fp_fusion", False),),  # the epilogue names its FMAs
    )


def _all(masks: list[str]) -> str:
    return " & ".join(masks) or "None"


class _Writer:
    def __init__(self, kernel: MatrixUnitMatmul) -> None:
        self.kernel, self.problem, self.tiling = kernel, kernel.problem, kernel.tiling
        self.lines: list[str] = []
        self.scalars: dict[str, int] = {}
        self.row_masks = ["(i[:, None] < M)"] if self.problem.m % self.tiling.rows else []
        self.column_masks = ["(j[None, :] < N)"] if self.problem.n % self.tiling.columns else []
        self.is_wide = self.problem.span() * self.tiling.splits >= 2**31 - 2**24

    def count(self, name: str, value: int) -> str:
        """An argument whose alignment does not matter. It is odd when passed, so that it never gets a hint."""
        self.scalars[name] = 2 * value + 1
        return f"({name} >> 1)"

    def aligned(self, name: str, value: int) -> str:
        """An argument that Triton knows to be a multiple of 2, 4, 8 or 16 if it is one."""
        factor = gcd(value, 16)
        self.scalars[name] = value if factor == 16 else value // factor
        argument = f"{name}.to(tl.int64)" if self.is_wide else name
        return argument if factor in (1, 16) else f"({argument} * {factor})"

    def times(self, index: str, name: str, stride: int) -> list[str]:
        if stride == 0:
            return []
        return [index if stride == 1 else f"{index} * {self.aligned(name, stride)}"]

    def pointers(self, name: str, view: View, rows: str, columns: str, whole: bool = False) -> str:
        """The addresses of a tile. An axis along which nothing changes keeps size 1."""
        terms = [name]
        if view.offset:
            terms.append(self.aligned(f"{name}_offset", view.offset))
        for axis, stride in enumerate(view.batch):
            terms.append(f"batch{axis} * {self.aligned(f'{name}_batch{axis}', stride)}")
        steps = self.times(f"{rows}[:, None]", f"{name}_row", view.row)
        steps += self.times(f"{columns}[None, :]", f"{name}_column", view.column)
        if whole:
            steps.append(f"0 * ({rows}[:, None] + {columns}[None, :])")
        return f"{' + '.join(terms)} + ({' + '.join(steps) or 'tl.zeros((1, 1), tl.int32)'})"

    def locate_block(self) -> None:
        p, t = self.problem, self.tiling
        self.lines += [
            f"M = {self.aligned('m', p.m)}",
            f"N = {self.aligned('n', p.n)}",
            f"K = {self.aligned('k', p.k)}",
            f"down = (M + {t.rows - 1}) // {t.rows}",
            f"across = (N + {t.columns - 1}) // {t.columns}",
            "block = tl.program_id(0)" + ".to(tl.int64)" * self.is_wide,
        ]
        if p.batch or t.splits > 1:
            self.lines += ["outer = block // (down * across)", "block = block % (down * across)"]
        for axis, size in reversed(list(enumerate(p.batch))):
            extent = self.count(f"size{axis}", size)
            self.lines += [f"batch{axis} = outer % {extent}", f"outer = outer // {extent}"]
        self.lines += [
            f"top = block // ({_BAND_TILES} * across) * {_BAND_TILES}",
            f"band = tl.minimum(down - top, {_BAND_TILES})",
            f"block = block % ({_BAND_TILES} * across)",
            f"i = (top + block % band) * {t.rows} + tl.arange(0, {t.rows})",
            f"j = block // band * {t.columns} + tl.arange(0, {t.columns})",
            f"l = tl.arange(0, {t.depth})",
        ]

    def multiply(self, precision: str) -> None:
        p, t = self.problem, self.tiling
        self.lines += [
            f"a = {self.pointers('a', p.lhs, 'i', 'l', whole=True)}",
            f"b = {self.pointers('b', p.rhs, 'l', 'j', whole=True)}",
        ]
        for number, (_, highest, stride) in enumerate(p.starts):
            start = f"tl.maximum(tl.load(start{number}).to(tl.int64), 0)"
            start = f"tl.minimum({start}, {self.count(f'highest{number}', highest)})"
            self.lines.append(f"b += {start} * {self.aligned(f'b_moved{number}', stride)}")
        a_step = "".join(self.times("1", "a_column", p.lhs.column)) or "0"
        b_step = "".join(self.times("1", "b_row", p.rhs.row)) or "0"
        first_term = "0"
        if t.splits > 1:
            share = self.aligned("share", -(-p.k // (t.splits * t.depth)) * t.depth)
            first_term = f"outer * {share}"
            self.lines += [
                f"a += outer * {share} * {a_step}",
                f"b += outer * {share} * {b_step}",
                f"K = tl.minimum(K - outer * {share}, {share})",
            ]
        a_masks, b_masks = list(self.row_masks), list(self.column_masks)
        if p.k % t.depth:
            a_masks.append(f"(l[None, :] < K - step * {t.depth})")
            b_masks.append(f"(l[:, None] < K - step * {t.depth})")
        total = text.element_type(p.sum_type)
        options = f", input_precision='{precision}'" if p.factor_type is dtypes.F32 else ""
        if p.factor_type.is_narrow:  # by default Hopper sums fp8 products with fewer bits than f32 has
            options = f", max_num_imprecise_acc={t.depth}"
        body = []
        for side, (name, masks, view) in enumerate((("left", a_masks, p.lhs), ("right", b_masks, p.rhs))):
            if side == p.quantized:
                wide = dtypes.BF16 if view.dtype.is_float else dtypes.F32
                body.append(f"{name} = {self.factor('ab'[side], masks, view, wide)}.to(tl.float32)")
                body += self.dequantized(name, f"{first_term} + step * {t.depth}", masks)
            else:
                body.append(f"{name} = {self.factor('ab'[side], masks, view, p.factor_type)}")
        body += [
            f"total = tl.dot(left, right, total, out_dtype={total}{options})",
            f"a += {t.depth} * {a_step}",
            f"b += {t.depth} * {b_step}",
        ]
        self.lines += [
            f"total = tl.zeros(({t.rows}, {t.columns}), {total})",
            f"for step in range((K + {t.depth - 1}) // {t.depth}):",
            *(f"    {line}" for line in body),
        ]

    def dequantized(self, name: str, first_term: str, masks: list[str]) -> list[str]:
        p, depth, lines, arguments = self.problem, self.tiling.depth, [], [name]
        free_masks = self.column_masks if p.quantized else self.row_masks
        for number, (view, group) in enumerate(p.scales):
            along, across = (view.row, view.column) if p.quantized else (view.column, view.row)
            # A step within one group loads a single line of scales.
            terms = "tl.arange(0, 1)" if group % depth == 0 or not along else "l"
            last = self.count(f"s{number}_last", p.k // group - 1)
            size = self.count(f"s{number}_group", group)
            lines.append(f"group{number} = tl.minimum(({first_term} + {terms}) // {size}, {last})")
            place = (f"group{number}", "j") if p.quantized else ("i", f"group{number}")
            loaded = (
                f"tl.load({self.pointers(f's{number}', view, *place)}, {_all(free_masks * bool(across))})"
            )
            arguments.append(f"{loaded}.to(tl.float32)")
        assert self.kernel.dequantize
        statements, (result,) = text.function_lines(self.kernel.dequantize, arguments, "w")
        if p.k % depth:  # the padding must stay zero
            result = f"tl.where({masks[-1]}, {result}, 0.0)"
        return [*lines, *statements, f"{name} = {result}.to({text.element_type(p.factor_type)})"]

    def factor(self, pointer: str, masks: list[str], view: View, wanted: DType) -> str:
        padding = 0.0 if view.dtype.is_float else 0
        loaded = f"tl.load({pointer}, {_all(masks)}, {padding if masks else None})"
        if view.dtype is dtypes.F8E5M2 and wanted is not view.dtype:
            # It is the upper byte of an f16. Triton's own conversion makes infinity and NaN finite.
            loaded = f"({loaded}.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)"
        return loaded if view.dtype is wanted else f"{loaded}.to({text.element_type(wanted)})"

    def finish(self) -> None:
        p, results = self.problem, ["total"]
        inside = _all(self.row_masks + self.column_masks)
        if self.kernel.epilogue:
            product_type = self.kernel.epilogue.nodes[0].dtype
            product = f"total.to({text.register_type(product_type)})"
            arguments = [text.rounded(product, product_type) if product_type is dtypes.F16 else product]
            arguments += [self.extra(f"x{number}", view) for number, view in enumerate(p.extras)]
            lines, results = text.function_lines(self.kernel.epilogue, arguments)
            self.lines += lines
        place = self.pointers("y0", p.result, "i", "j").removeprefix("y0 + ")
        if self.tiling.splits > 1:
            place += f" + outer * {self.aligned('part', p.batches * p.m * p.n)}"
        self.lines.append(f"place = {place} + 0 * (i[:, None] + j[None, :])")
        for number, (result, dtype) in enumerate(zip(results, self.kernel.output_types)):
            self.lines.append(
                f"tl.store(y{number} + place, {result}.to({text.element_type(dtype)}), {inside})"
            )

    def extra(self, name: str, view: View) -> str:
        masks = self.row_masks * bool(view.row) + self.column_masks * bool(view.column)
        loaded = f"tl.load({self.pointers(name, view, 'i', 'j')}, {_all(masks)})"
        return (
            f"({loaded} != 0)"
            if view.dtype is dtypes.PRED
            else f"{loaded}.to({text.register_type(view.dtype)})"
        )
