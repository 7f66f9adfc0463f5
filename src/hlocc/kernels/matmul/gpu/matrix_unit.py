"""The GEMM for GPUs with matrix units, as a Triton kernel.

Sizes and strides are arguments. Only which of them are 0 or 1, and their alignment, shape the text, so
many problems share one binary.
"""

from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import NamedTuple

from hlocc.dsl import TritonSource, triton
from hlocc.dsl.triton import Code, Hook, Template, amd, element_type
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F8E5M2, F16, F32
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.problem import Problem, Side, Start, View, name_operands, operand_types
from hlocc.kernels.precision import TF32_UNBIASING, dot_precision, uses_tf32
from hlocc.loops.scalar import Function
from hlocc.plan.spec import TritonKernel
from hlocc.targets import Target

_BAND = 8  # rows of tiles
_HINTED_ALIGNMENT = 16  # Triton is told of arguments that are a multiple of this

_GEMM = Template("""
    $choose_arrays()
    M, N, K = $M, $N, $K
    down, across = $row_tiles, (N + ($columns - 1)) // $columns
    tile = $program_id().to($index_type)
    outer = tile // (down * across)
    if $has_outer:
        tile = tile % (down * across)
    split = $unravel_batch(outer)

    # Blocks go down a band of rows of tiles first, so that both operands stay in cache.
    top = tile // ($band * across) * $band
    height = tl.minimum(down - top, $band)
    tile = tile % ($band * across)
    row_tile, begin = top + tile % height, 0
    first_row = row_tile * $rows
    $enter_group()
    i = first_row + tl.arange(0, $rows)
    j = tile // height * $columns + tl.arange(0, $columns)
    l = tl.arange(0, $depth)
    i_inside, j_inside = i < M, j < N

    a = $lhs_pointers(i, l)
    b = $rhs_pointers(l, j)
    if $is_split:
        begin = split * $k_per_split
        K = tl.minimum(K - begin, $k_per_split)
    if $has_begin:
        a += begin * $lhs_k_stride
        b += begin * $rhs_k_stride

    total = tl.zeros(($rows, $columns), $sum_type)
    for step in range((K + ($depth - 1)) // $depth):
        start, l_inside = begin + step * $depth, l < K - step * $depth
        x = $load_lhs(a, i, i_inside, start, l_inside)
        y = $load_rhs(b, j, j_inside, start, l_inside)
        total = tl.dot(x, y, total, $dot_options)
        a += $depth * $lhs_k_stride
        b += $depth * $rhs_k_stride
    $store(total, split, i, i_inside, j, j_inside)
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
    K = tl.where(group < groups, K, 0)
    group = tl.minimum(group, groups - 1).to($index_type)
""")

_GROUP_OF_TERMS = Template("""
    begin = tl.load($bounds + $group).to($index_type)
    K = tl.load($bounds + $group + 1) - begin
""")


@dataclass(frozen=True)
class MatrixUnitGemm(TritonKernel):
    problem: Problem
    tiling: MatrixUnit
    result_types: tuple[DType, ...]
    epilogue: Function | None = None
    dequantize: Function | None = None
    count: int = 1  # of like products, each with arrays of its own

    def emit(self, name: str, target: Target) -> TritonSource:
        p, t, hooks = self.problem, self.tiling, _Hooks(self, target)
        _GEMM.expand(hooks.code, hooks.table(target))
        itemsize = max(dtype.itemsize for dtype in hooks.pointers.values())
        options = amd.gemm_options(target, p.operand_type, sums=t.rows * t.columns, depth=t.depth)
        return TritonSource(
            function=hooks.code.kernel("matmul", [*hooks.pointers, *hooks.scalars]),
            pointer_types=tuple(map(triton.pointer_type, hooks.pointers.values())),
            scalars=tuple(hooks.scalars.values()),
            constants={},
            grid=(hooks.programs, self.count, 1),
            warps=t.warps,
            stages=t.stages,
            backend_options=(("enable_fp_fusion", False), *options.items()),  # the epilogue names its FMAs
            uses_buffers=self.count == 1 and amd.fits_buffers(target, p.largest_span(t.split_k) * itemsize),
        )


class _Axis(NamedTuple):
    """The indices of a tile along one axis, and which of them exist, unless all do."""

    indices: str
    inside: str | None = None


def _of_product(array: str, number: int) -> str:
    return f"{array}_{number}" if number else array


def _mask(rows: str | None, columns: str | None) -> str:
    masks = (rows and f"{rows}[:, None]", columns and f"{columns}[None, :]")
    return " & ".join(filter(None, masks)) or "None"


class _Hooks:
    """The generated parts of the kernel, and the arguments that they need."""

    def __init__(self, spec: MatrixUnitGemm, target: Target) -> None:
        self.spec, self.p, self.tiling, self.code = spec, spec.problem, spec.tiling, Code(target)
        reads = {f"in{n}": dtype for n, dtype in enumerate(operand_types([self.p]))}
        own_results = spec.result_types[: len(spec.result_types) // spec.count]
        self.results = {f"out{n}": dtype for n, dtype in enumerate(own_results)}
        self.names, self.arrays = [*reads, *self.results], name_operands([self.p], reads)
        self.pointers = {
            _of_product(name, number): dtype
            for arrays in (reads, self.results)
            for number in range(spec.count)
            for name, dtype in arrays.items()
        }
        self.scalars: dict[str, int] = {}
        self.batch: list[str] = []
        p, t = self.p, self.tiling
        matrices = 1 if p.ragged == "rows" else p.batches
        self.programs = t.split_k * matrices * p.row_tiles(t.rows) * ceil_div(p.n, t.columns)
        self.overhangs_rows = self.p.m % self.tiling.rows > 0 or self.p.ragged == "rows"
        self.is_tf32 = uses_tf32(target, self.p.operand_type, self.p.exact)
        self.is_wide = self.p.needs_64_bit_indices(self.tiling.split_k)
        self.index_type = "tl.int64" if self.is_wide else "tl.int32"

    def table(self, target: Target) -> dict[str, Hook]:
        p, t, arrays = self.p, self.tiling, self.arrays
        options = f"out_dtype={element_type(p.sum_type)}"
        if p.operand_type is F32:
            options += f", input_precision='{dot_precision(target, p.exact)}'"
        if p.operand_type.is_narrow:  # by default Hopper sums fp8 products with fewer bits than f32 has
            options += f", max_num_imprecise_acc={t.depth}"
        return {
            **{name: self._aligned(name.lower(), size) for name, size in zip("MNK", (p.m, p.n, p.k))},
            **{"rows": t.rows, "columns": t.columns, "depth": t.depth, "band": _BAND},
            "index_type": self.index_type,
            "sum_type": element_type(p.sum_type),
            "dot_options": options,
            "has_outer": bool(p.batch) or t.split_k > 1,
            "is_split": t.split_k > 1,
            "has_begin": t.split_k > 1 or p.ragged == "terms",
            "row_tiles": self._count("row_tiles", p.row_tiles(t.rows)),
            "choose_arrays": self._choose_arrays,
            "enter_group": self._enter_group,
            "k_per_split": self._aligned("k_per_split", t.k_per_split(p.k)) if t.split_k > 1 else 0,
            "program_id": self._program_id,
            "unravel_batch": self._unravel_batch,
            "lhs_pointers": partial(self._operand_pointers, arrays.lhs, p.lhs),
            "rhs_pointers": partial(self._operand_pointers, arrays.rhs[0], p.rhs),
            "lhs_k_stride": partial(self._stride, f"{arrays.lhs}_column", p.lhs.column),
            "rhs_k_stride": partial(self._stride, f"{arrays.rhs[0]}_row", p.rhs.row),
            "load_lhs": partial(self._load_operand, "lhs"),
            "load_rhs": partial(self._load_operand, "rhs"),
            "store": self._store,
        }

    # Scalar arguments

    def _count(self, name: str, value: int) -> str:
        """An argument whose alignment does not matter. It is odd when passed, so that it never gets a hint."""
        self.scalars[name] = 2 * value + 1
        return f"({name} >> 1)"

    def _aligned(self, name: str, value: int) -> str:
        """An argument that Triton knows to be a multiple of 2, 4, 8 or 16 if it is one."""
        factor = gcd(value, _HINTED_ALIGNMENT) % _HINTED_ALIGNMENT or 1
        self.scalars[name] = value // factor
        argument = f"{name}.to(tl.int64)" if self.is_wide else name
        return argument if factor == 1 else f"({argument} * {factor})"

    def _stride(self, name: str, value: int) -> str:
        return str(value) if value in (0, 1) else self._aligned(name, value)

    # Addresses

    def _choose_arrays(self) -> None:
        """Gives the names of the first product's arrays to those of the block's own."""
        for number in range(1, self.spec.count):
            for name in self.names:
                self.code.add(
                    f"{name} = tl.where(tl.program_id(1) == {number}, {_of_product(name, number)}, {name})"
                )

    def _enter_group(self) -> None:
        """Narrows a grouped product's rows or terms to those of the block's group."""
        p = self.p
        if not p.ragged:
            return
        hooks: dict[str, Hook] = {"bounds": self.arrays.indices[0], "index_type": self.index_type}
        if p.ragged == "terms":
            _GROUP_OF_TERMS.expand(self.code, hooks | {"group": self.batch[0]})
            return
        sizes: dict[str, Hook] = {
            "groups": self._count("group_count", p.batches),
            "group_lanes": next_power_of_two(p.batches + 1),
        }
        _GROUP_OF_ROWS.expand(self.code, hooks | sizes | {"rows": self.tiling.rows})
        self.batch = ["group"]

    def _program_id(self) -> str:
        """Groups differ in size, so their blocks stay spread over the dies."""
        dies = 1 if self.p.ragged else self.code.target.dies
        return amd.program_id(self.code, dies, self._count("programs", self.programs) if dies > 1 else "")

    def _unravel_batch(self, position: str) -> str:
        """Takes the batch's coordinates from a row-major position, and gives what is left of it."""
        for axis, size in reversed(list(enumerate(() if self.p.ragged == "rows" else self.p.batch))):
            extent = self._count(f"batch{axis}", size)
            self.batch.insert(0, self.code.let(f"{position} % {extent}"))
            position = self.code.let(f"{position} // {extent}")
        return position

    def _offsets(self, array: str, view: View, rows: str, columns: str, *, whole: bool = False) -> str:
        """The positions of a tile. Unless it must be `whole`, an axis along which nothing changes has size 1."""
        origin = [self._aligned(f"{array}_offset", view.offset)] if view.offset else []
        for axis, (index, stride) in enumerate(zip(self.batch, view.batch)):
            origin.append(f"{index} * {self._aligned(f'{array}_batch{axis}', stride)}")
        origin += [self._move(f"{array}_start{n}", start) for n, start in enumerate(view.starts)]
        axes = ((f"{rows}[:, None]", "row", view.row), (f"{columns}[None, :]", "column", view.column))
        steps = [
            f"{at} * {self._stride(f'{array}_{name}', step)}" for at, name, step in axes if step or whole
        ]
        return " + ".join([*origin, f"({' + '.join(steps) or 'tl.zeros((1, 1), tl.int32)'})"])

    def _move(self, name: str, start: Start) -> str:
        """How far an index that is known only at run time moves a view."""
        place = [self.arrays.indices[start.number]]
        place += [self._count(f"{name}_offset", start.offset)] if start.offset else []
        for axis, (index, stride) in enumerate(zip(self.batch, start.batch)):
            place += [f"{index} * {self._count(f'{name}_batch{axis}', stride)}"] if stride else []
        highest = self._count(f"{name}_highest", start.highest)
        clamped = f"tl.minimum(tl.maximum(tl.load({' + '.join(place)}).to(tl.int64), 0), {highest})"
        return f"{clamped}.to({self.index_type}) * {self._aligned(f'{name}_stride', start.stride)}"

    def _operand_pointers(self, array: str, view: View, rows: str, columns: str) -> str:
        return f"{array} + {self._offsets(array, view, rows, columns, whole=True)}"

    # Loads and stores

    def _load_operand(
        self, side: Side, pointers: str, free: str, inside: str, start: str, k_inside: str
    ) -> str:
        """A tile of an operand, in the type that is multiplied, with zeros past the edges."""
        p, t, view = self.p, self.tiling, self.p.view(side)
        stored = view.dtype
        if view.segment:
            length = self._count(f"{side}_segment", view.segment.length)
            pointers += f" + {start} // {length} * {self._aligned(f'{side}_jump', view.segment.jump)}"
        is_ragged = self.overhangs_rows if side == "lhs" else p.n % t.columns
        free_axis = _Axis(free, inside if is_ragged else None)
        k_mask = k_inside if p.k % t.depth or p.ragged == "terms" else None

        def mask(free_mask: str | None) -> str:
            return _mask(free_mask, k_mask) if side == "lhs" else _mask(k_mask, free_mask)

        padding = 0.0 if stored.is_float else 0
        tile = f"tl.load({pointers}, {mask(free_axis.inside)}, {padding if is_ragged or k_mask else None})"
        if view.narrowed:
            tile, stored = _converted(f"{tile}.to(tl.float32)", F32, view.narrowed), view.narrowed
        # The op also takes the tile through registers. Hopper reads TF32 from LDS only if it lies along K.
        if side == "lhs" and self.is_tf32 and stored is F32:
            tile = f"({tile} * {TF32_UNBIASING})"
        if side != p.quantized or self.spec.dequantize is None:
            return _converted(tile, stored, p.operand_type)
        weights = self.code.let(
            _converted(tile, stored, BF16 if stored.is_float else F32) + ".to(tl.float32)"
        )
        scales = self._load_scales(side, free_axis, start)
        [tile] = triton.apply_function(self.code, self.spec.dequantize, [weights, *scales])
        if k_mask:  # the padding must stay zero
            tile = f"tl.where({mask(None)}, {tile}, 0.0)"
        return f"{tile}.to({element_type(p.operand_type)})"

    def _load_scales(self, side: Side, free: _Axis, start: str) -> list[str]:
        scales, depth = [], self.tiling.depth
        for array, (view, group) in zip(self.arrays.scales, self.p.scales):
            k_stride = view.column if side == "lhs" else view.row
            lines = 1 if group % depth == 0 or not k_stride else depth  # one, if a step stays within a group
            last, size = (
                self._count(f"{array}_last", self.p.k // group - 1),
                self._count(f"{array}_group", group),
            )
            groups = _Axis(self.code.let(f"tl.minimum(({start} + tl.arange(0, {lines})) // {size}, {last})"))
            rows, columns = (free, groups) if side == "lhs" else (groups, free)
            scales.append(self._load(array, view, rows, columns) + ".to(tl.float32)")
        return scales

    def _load(self, array: str, view: View, rows: _Axis, columns: _Axis) -> str:
        mask = _mask(rows.inside if view.row else None, columns.inside if view.column else None)
        return f"tl.load({array} + {self._offsets(array, view, rows.indices, columns.indices)}, {mask})"

    def _store(self, total: str, split: str, i: str, i_inside: str, j: str, j_inside: str) -> None:
        """Applies the epilogue, and stores its results."""
        p, t, values = self.p, self.tiling, [total]
        rows = _Axis(i, i_inside if self.overhangs_rows else None)
        columns = _Axis(j, j_inside if p.n % t.columns else None)
        if epilogue := self.spec.epilogue:
            dtype = epilogue.nodes[0].dtype
            product = f"{total}.to({triton.register_type(dtype)})"
            args = [triton.rounded(product, dtype) if dtype is F16 else product]
            for array, view in zip(self.arrays.extras, p.extras):
                args.append(triton.from_storage(self._load(array, view, rows, columns), view.dtype))
            values = triton.apply_function(self.code, epilogue, args)
        offsets = self._offsets("out", p.result, i, j, whole=True)
        if t.split_k > 1:
            offsets += f" + {split} * {self._aligned('out_size', p.result_size)}"
        place, mask = self.code.let(offsets), _mask(rows.inside, columns.inside)
        for value, (array, dtype) in zip(values, self.results.items()):
            amd.store_tile(self.code, f"{array} + {place}", f"{value}.to({element_type(dtype)})", mask)


def _converted(tile: str, stored: DType, dtype: DType) -> str:
    if stored is dtype:
        return tile
    if stored is F8E5M2:  # the upper byte of an f16. Triton's own conversion makes infinity and NaN finite
        tile = f"({tile}.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)"
    return f"{tile}.to({element_type(dtype)})"
