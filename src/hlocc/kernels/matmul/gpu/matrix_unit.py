"""The GEMM for GPUs with matrix units, as a Triton kernel."""

from dataclasses import dataclass

from hlocc.dsl import TritonSource, triton
from hlocc.dsl.triton import Code, Hook, Template, amd, element_type
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import F32
from hlocc.kernels.matmul.gpu.addresses import Addresses
from hlocc.kernels.matmul.gpu.finishing import Finisher, Span, Sums, column_axis, row_axis
from hlocc.kernels.matmul.gpu.tile_loads import BulkLoads, PointerLoads, Strip
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.problem import Problem, operand_types
from hlocc.kernels.precision import dot_precision
from hlocc.loops.scalar import Function
from hlocc.plan.spec import TritonKernel
from hlocc.targets import Target

_BAND = 8  # rows of tiles

_ONE_TILE = Template("""
    $choose_arrays()
    M, N, K = $M, $N, $K
    tile = $program_id().to($index_type)
    $multiply()
    $finish()
""")

# Triton makes one loop of the two, which loads the next tile's operands during the epilogue. That has a counter of
# its own, since a value that both used would be carried through every stage.
_PERSISTENT = Template("""
    M, N, K = $M, $N, $K
    finished = tl.program_id(0).to($index_type)
    for tile in tl.range(finished, $tiles, tl.num_programs(0), flatten=True):
        $multiply()
        $locate(finished)
        $finish()
        finished += tl.num_programs(0)
""")

_LOCATE = Template("""
    down, across = $row_tiles, (N + ($columns - 1)) // $columns
    outer, place = $tile // (down * across), $tile
    if $has_outer:
        place = place % (down * across)
    split = $unravel_batch(outer)

    # Blocks go down a band of rows of tiles first, so that both operands stay in cache.
    top = place // ($band * across) * $band
    height = tl.minimum(down - top, $band)
    place = place % ($band * across)
    row_tile, column_tile = top + place % height, place // height
    first_row, first_column = row_tile * $rows, column_tile * $columns
""")

_MULTIPLY = Template("""
    $locate(tile)
    begin, terms = 0, K
    $enter_group()
    $begin_loads()
    if $is_split:
        begin, terms = split * $k_per_split, $k_per_split
        # Bulk copies give zeros past the end, so all parts stay equally long, as they must to share a loop.
        if $uses_pointers:
            terms = tl.minimum(K - begin, terms)
    if $has_begin:
        $advance(begin)

    $totals = $zeros
    for step in range($steps()):
        start, is_inside = begin + step * $depth, tl.arange(0, $depth) < terms - step * $depth
        $add_products(start, is_inside)
        $advance_a_step()
""")

# Each group takes as many rows of tiles as it needs. One more has the rows that are left over, and no terms.
_GROUP_OF_ROWS = Template("""
    groups, numbers = $groups, tl.arange(0, $group_lanes)
    firsts = tl.load($bounds + numbers, numbers <= groups, 0)
    counts = (tl.load($bounds + numbers + 1, numbers <= groups, 0) - firsts + ($rows - 1)) // $rows
    is_passed = tl.cumsum(counts, 0) <= row_tile
    group = tl.sum(is_passed.to(tl.int32), 0)
    if group > groups:
        return
    first_row = tl.load($bounds + group) + (row_tile - tl.sum(tl.where(is_passed, counts, 0), 0)) * $rows
    M = tl.load($bounds + group + 1)
    terms = tl.where(group < groups, K, 0)
    group = tl.minimum(group, groups - 1).to($index_type)
""")

_GROUP_OF_TERMS = Template("""
    begin = tl.load($bounds + $group).to($index_type)
    terms = tl.load($bounds + $group + 1) - begin
""")


@dataclass(frozen=True)
class MatrixUnitGemm(TritonKernel):
    problem: Problem
    tiling: MatrixUnit
    result_types: tuple[DType, ...]
    epilogue: Function | None = None
    dequantize: Function | None = None
    count: int = 1  # of like products, each with arrays of its own
    has_line_sums: bool = False  # the last result holds each tile's sums of the first

    def emit(self, name: str, target: Target) -> TritonSource:
        p, t, hooks = self.problem, self.tiling, _Hooks(self, target)
        hooks.expand(_PERSISTENT if t.is_persistent else _ONE_TILE)
        scalars = hooks.addresses.scalars
        descriptors = {x.strip.name: x.descriptor() for x in hooks.loads if isinstance(x, BulkLoads)}
        descriptors |= hooks.finisher.descriptors
        itemsize = max(dtype.itemsize for dtype in hooks.pointers.values())
        options = amd.gemm_options(target, p.operand_type, sums=t.rows * t.columns, depth=t.depth)
        if t.registers:
            options["maxnreg"] = t.registers
        return TritonSource(
            function=hooks.code.kernel("matmul", [*hooks.pointers, *scalars, *descriptors]),
            pointer_types=tuple(map(triton.pointer_type, hooks.pointers.values())),
            scalars=tuple(scalars.values()),
            constants={},
            grid=(min(hooks.tiles, target.compute_units) if t.is_persistent else hooks.tiles, self.count, 1),
            warps=t.warps,
            stages=t.stages,
            backend_options=(("enable_fp_fusion", False), *options.items()),  # the epilogue names its FMAs
            uses_buffers=self.count == 1 and amd.fits_buffers(target, p.largest_span(t.split_k) * itemsize),
            descriptors=tuple(descriptors.values()),
        )


def _spans(size: int) -> list[Span]:
    """The sides of Triton's tensors are powers of two, so 192 rows or columns are two of them."""
    sizes = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [Span(sum(sizes[:n]), each) for n, each in enumerate(sizes)]


def _of_product(array: str, number: int) -> str:
    return f"{array}_{number}" if number else array


class _Hooks:
    """The generated parts of the kernel, and the arguments that they need."""

    def __init__(self, spec: MatrixUnitGemm, target: Target) -> None:
        self.spec, self.p, self.tiling, self.code = spec, spec.problem, spec.tiling, Code(target)
        p, t = self.p, self.tiling
        reads = {f"in{n}": dtype for n, dtype in enumerate(operand_types([p]))}
        own_results = spec.result_types[: len(spec.result_types) // spec.count]
        results = {f"out{n}": dtype for n, dtype in enumerate(own_results)}
        self.names = [*reads, *results]
        self.pointers = {
            _of_product(name, number): dtype
            for arrays in (reads, results)
            for number in range(spec.count)
            for name, dtype in arrays.items()
        }
        self.addresses = at = Addresses(p, t.split_k, reads, self.code)
        matrices = 1 if p.ragged == "rows" else p.batches
        self.tiles = t.split_k * matrices * p.row_tiles(t.rows) * ceil_div(p.n, t.columns)

        self.finisher = Finisher(
            t, at, spec.epilogue, results, self.names[-1] if spec.has_line_sums else None
        )

        self.rows, self.columns = _spans(t.rows), _spans(t.columns)
        self.totals = [Sums(f"total{i.first}_{j.first}", i, j) for j in self.columns for i in self.rows]
        strips = [Strip("lhs", f"a{first}", f"first_row + {first}", n) for first, n in self.rows]
        strips += [Strip("rhs", f"b{first}", f"first_column + {first}", n) for first, n in self.columns]
        self.loads = [
            BulkLoads(x, t.depth, at) if t.copies_in_bulk else PointerLoads(x, t.depth, at, spec.dequantize)
            for x in strips
        ]

    def expand(self, template: Template, **more: Hook) -> None:
        p, t, at = self.p, self.tiling, self.addresses
        zeros = (
            f"tl.zeros(({x.rows.size}, {x.columns.size}), {element_type(p.sum_type)})" for x in self.totals
        )
        hooks: dict[str, Hook] = {
            **{name: at.aligned(name.lower(), size) for name, size in zip("MNK", (p.m, p.n, p.k))},
            **{"rows": t.rows, "columns": t.columns, "depth": t.depth, "band": _BAND},
            "index_type": at.index_type,
            "tiles": lambda: at.count("tiles", self.tiles),
            "row_tiles": at.count("row_tiles", p.row_tiles(t.rows)),
            "has_outer": bool(p.batch) or t.split_k > 1,
            "is_split": t.split_k > 1,
            "has_begin": t.split_k > 1 or p.ragged == "terms",
            "k_per_split": at.aligned("k_per_split", t.k_per_split(p.k)) if t.split_k > 1 else 0,
            "uses_pointers": not t.copies_in_bulk,
            "totals": ", ".join(total.name for total in self.totals),
            "zeros": ", ".join(zeros),
            "choose_arrays": self._choose_arrays,
            "program_id": self._program_id,
            "locate": lambda tile: self.expand(_LOCATE, tile=tile),
            "unravel_batch": at.unravel_batch,
            "enter_group": self._enter_group,
            "multiply": lambda: self.expand(_MULTIPLY),
            "steps": self._steps,
            "begin_loads": self._begin_loads,
            "advance": self._advance,
            "advance_a_step": lambda: self._advance(str(t.depth)),
            "add_products": self._add_products,
            "finish": self._finish,
        }
        template.expand(self.code, hooks | more)

    # The block's share of the work

    def _choose_arrays(self) -> None:
        """Gives the names of the first product's arrays to those of the block's own."""
        for number in range(1, self.spec.count):
            for name in self.names:
                self.code.add(
                    f"{name} = tl.where(tl.program_id(1) == {number}, {_of_product(name, number)}, {name})"
                )

    def _program_id(self) -> str:
        """Groups differ in size, so their blocks stay spread over the dies."""
        dies = 1 if self.p.ragged else self.code.target.dies
        return amd.program_id(self.code, dies, self.addresses.count("tiles", self.tiles) if dies > 1 else "")

    def _enter_group(self) -> None:
        """Narrows a grouped product's rows or terms to those of the block's group."""
        p, at = self.p, self.addresses
        if p.ragged == "terms":
            self.expand(_GROUP_OF_TERMS, bounds=at.arrays.indices[0], group=at.batch[0])
        elif p.ragged == "rows":
            groups, lanes = at.count("group_count", p.batches), next_power_of_two(p.batches + 1)
            self.expand(_GROUP_OF_ROWS, bounds=at.arrays.indices[0], groups=groups, group_lanes=lanes)
            at.batch = ["group"]

    # The loop over K

    def _steps(self) -> str:
        """Where it can, it shows that there is a step.

        For the case of none, Triton would repeat a persistent block's epilogue, and the zeros that it then sets can
        make NVIDIA's assembler wait after each matrix instruction.
        """
        t = self.tiling
        if t.is_persistent and t.copies_in_bulk:
            return str(t.k_per_split(self.p.k) // t.depth)
        steps = f"(terms + {t.depth - 1}) // {t.depth}"
        return f"tl.maximum({steps}, 1)" if t.copies_in_bulk else steps

    def _begin_loads(self) -> None:
        t, at = self.tiling, self.addresses
        axes = [*(row_axis(x, t, at) for x in self.rows), *(column_axis(x, t, at) for x in self.columns)]
        for loads, free in zip(self.loads, axes):
            loads.begin(free)

    def _advance(self, terms: str) -> None:
        for loads in self.loads:
            loads.advance(terms)

    def _add_products(self, start: str, is_inside: str) -> None:
        p, options = self.p, f"out_dtype={element_type(self.p.sum_type)}"
        if p.operand_type is F32:
            options += f", input_precision='{dot_precision(self.code.target, p.exact)}'"
        if p.operand_type.is_narrow:  # by default Hopper sums fp8 products with fewer bits than f32 has
            options += f", max_num_imprecise_acc={self.tiling.depth}"
        tiles = {loads.strip.name: self.code.let(loads.load(start, is_inside)) for loads in self.loads}
        for name, rows, columns in self.totals:
            x, y = tiles[f"a{rows.first}"], tiles[f"b{columns.first}"]
            self.code.add(f"{name} = tl.dot({x}, {y}, {name}, {options})")

    def _finish(self) -> None:
        for columns in self.columns:
            self.finisher.finish([total for total in self.totals if total.columns == columns])
