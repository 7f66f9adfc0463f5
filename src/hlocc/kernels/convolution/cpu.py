"""A blocked convolution for the CPU: a matrix product that reads its patches where they lie in the image."""

from collections.abc import Callable

from hlocc.codegen.writer import Operand, Reg, Writer
from hlocc.dsl.source import LlvmSource
from hlocc.kernels.convolution.select.generated import CPU_BLOCK_ROWS
from hlocc.kernels.convolution.steps import CpuConvolution, CpuTable
from hlocc.kernels.matmul.cpu.microkernel import Matrix, Tile, multiply_tile, wide
from hlocc.targets import Target

_MOST_RUNS_PER_PASS = 256


def emit_cpu_convolution(kernel: CpuConvolution, name: str, target: Target) -> LlvmSource:
    w = Writer(target)
    blocks = _Blocks(kernel, w)
    t = blocks.table
    count = w.binary("mul", w.binary("mul", t.row_blocks, t.panels), t.splits)
    first, end = (
        w.binary("udiv", w.binary("mul", Reg(task, "i64"), count), kernel.tasks)
        for task in ("%begin", "%end")
    )
    w.loop(first, end, lambda number, _: blocks.compute(number))
    text = w.finish(f"define void @{name}(ptr %arguments, i64 %begin, i64 %end) nounwind")
    return LlvmSource(text, (kernel.tasks, 1, 1))


class _Blocks:
    """A block is some rows of one panel. It sums a few runs at a time, for all its rows."""

    def __init__(self, kernel: CpuConvolution, w: Writer) -> None:
        self.w, lanes = w, w.target.vector_bytes // kernel.dtype.itemsize
        self.tile = Tile(kernel.dtype, 6, kernel.columns // lanes, lanes)
        self.image, self.panels, self.numbers, self.result = (
            w.load(w.address(Reg("%arguments", "ptr"), "ptr", n), "ptr", 0, 8) for n in range(4)
        )
        self.table = CpuTable(*(w.fill(self.numbers, n, "i64") for n in range(len(CpuTable._fields))))
        self.row_offsets = w.stack_array("i64", CPU_BLOCK_ROWS)
        self.run_offsets = w.stack_array("i64", _MOST_RUNS_PER_PASS)
        self.sums = w.stack_array(self.tile.element, CPU_BLOCK_ROWS * kernel.columns)

    def _linear(self, *terms: tuple[Operand, Operand]) -> Reg:
        total = wide(0)
        for count, stride in terms:
            total = self.w.binary("add", total, self.w.binary("mul", wide(count), stride))
        return total

    def _list_offsets(self, array: Reg, first: Reg, count: Reg, digits_at: Operand, digits: Reg) -> None:
        """The positions of `count` rows or runs. It divides only where the least digit starts again."""
        w = self.w
        pairs = w.address(self.numbers, "i64", self._linear((len(CpuTable._fields), 1), (digits_at, 2)))
        size, stride = w.fill(pairs, 0, "i64"), w.fill(pairs, 1, "i64")

        def add_digit(digit: Reg, state: list[Reg]) -> list[Reg]:
            (rest, offset), pair = state, w.address(pairs, "i64", w.binary("mul", digit, 2))
            base = w.fill(pair, 0, "i64")
            offset = self._linear((offset, 1), (w.binary("urem", rest, base), w.fill(pair, 1, "i64")))
            return [w.binary("udiv", rest, base), offset]

        def line(number: Reg, _: list[Reg]) -> None:
            start = w.loop(1, digits, add_digit, [number, wide(0)])[1]
            shift = w.binary("sub", w.binary("mul", number, size), first)

            def put(slot: Reg, _: list[Reg]) -> None:
                w.spill(self._linear((start, 1), (w.binary("sub", slot, shift), stride)), array, slot)

            w.loop(
                w.intrinsic("smax", shift, 0), w.intrinsic("smin", w.binary("add", shift, size), count), put
            )

        last = w.binary("udiv", self._linear((first, 1), (count, 1), (-1, 1)), size)
        w.loop(w.binary("udiv", first, size), w.binary("add", last, 1), line)

    def _each_vector(self, row: Reg, body: Callable[[Reg, int], None]) -> None:
        for vector in range(self.tile.vectors):
            position = self._linear((row, self.tile.columns), (vector, self.tile.lanes))
            body(self.w.address(self.sums, self.tile.element, position), vector * self.tile.lanes)

    def compute(self, number: Reg) -> None:
        w, t, tile = self.w, self.table, self.tile
        panel, rest = w.binary("urem", number, t.panels), w.binary("udiv", number, t.panels)
        top, split = (
            w.binary("mul", w.binary("urem", rest, t.row_blocks), t.block_rows),
            w.binary("udiv", rest, t.row_blocks),
        )
        rows = w.intrinsic("smin", w.binary("sub", t.rows, top), t.block_rows)
        self._list_offsets(self.row_offsets, top, rows, 0, t.row_digits)
        group = w.binary("udiv", panel, t.panels_per_group)
        image = w.address(self.image, tile.element, w.binary("mul", group, t.channels))
        zero = tile.zeros()[0]
        w.loop(0, t.block_rows, lambda row, _: self._each_vector(row, lambda at, _: w.store(zero, at, 16)))
        first, end = (
            w.binary("udiv", w.binary("mul", t.runs, w.binary("add", split, side)), t.splits)
            for side in (0, 1)
        )

        def one_pass(count: Reg, _: list[Reg]) -> None:
            run = self._linear((first, 1), (count, t.runs_per_pass))
            runs = w.intrinsic("smin", w.binary("sub", end, run), t.runs_per_pass)
            self._list_offsets(self.run_offsets, run, runs, t.row_digits, t.run_digits)
            term = w.binary("mul", self._linear((panel, t.runs), (run, 1)), t.run_length)
            right = Matrix(self.panels, tile.dtype, tile.columns, 1).at(w, term, 0)
            w.loop(0, rows, lambda row, _: self._multiply(image, right, row, rows, runs), step=tile.rows)

        def store(row: Reg, _: list[Reg]) -> None:
            line = self._linear((split, t.rows), (top, 1), (row, 1))
            start = w.address(
                self.result,
                tile.element,
                w.binary("mul", self._linear((line, t.panels), (panel, 1)), tile.columns),
            )
            self._each_vector(
                row, lambda at, lane: w.spill(w.load(at, tile.element, tile.lanes, 16), start, lane)
            )

        rounded_up = self._linear((end, 1), (first, -1), (t.runs_per_pass, 1), (-1, 1))
        w.loop(0, w.binary("udiv", rounded_up, t.runs_per_pass), one_pass)
        w.loop(0, rows, store)

    def _multiply(self, image: Reg, right: Matrix, top: Reg, rows: Reg, runs: Reg) -> None:
        """Adds to one tile of sums. Rows past the end repeat the last."""
        w, t, tile = self.w, self.table, self.tile
        slots: list[Reg] = []
        starts = []
        for row in (w.binary("add", top, n) for n in range(tile.rows)):
            offset = w.fill(self.row_offsets, w.intrinsic("smin", row, w.binary("sub", rows, 1)), "i64")
            starts.append(w.address(image, tile.element, offset))
            self._each_vector(row, lambda at, _: slots.append(at))

        def add_run(run: Reg, sums: list[Reg]) -> list[Reg]:
            pointers = [
                w.address(start, tile.element, w.fill(self.run_offsets, run, "i64")) for start in starts
            ]
            part = right.at(w, w.binary("mul", run, t.run_length), 0)
            return multiply_tile(w, tile, pointers, t.run_step, part, t.run_length, sums)

        sums = w.loop(0, runs, add_run, [w.load(slot, tile.element, tile.lanes, 16) for slot in slots])
        for slot, total in zip(slots, sums):
            w.store(total, slot, 16)
