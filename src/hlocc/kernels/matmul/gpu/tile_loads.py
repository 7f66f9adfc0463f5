"""The two ways in which the matrix-unit GEMM loads an operand's tiles: through pointers, or by bulk copies.

Both give a tile in the type that is multiplied, with zeros past the edges.
"""

from typing import NamedTuple

from hlocc.dsl import triton
from hlocc.dsl.source import Descriptor
from hlocc.dsl.triton import bulk, element_type
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F8E5M2, F32
from hlocc.kernels.matmul.gpu.addresses import Addresses, Axis, mask
from hlocc.kernels.matmul.problem import SIDES, Side
from hlocc.kernels.precision import TF32_UNBIASING, uses_tf32
from hlocc.loops.scalar import Function


class Strip(NamedTuple):
    """Some rows of the left operand, or some columns of the right one, that a block multiplies."""

    side: Side
    name: str
    first: str
    size: int


class PointerLoads:
    def __init__(self, strip: Strip, depth: int, addresses: Addresses, dequantize: Function | None) -> None:
        self.strip, self.depth, self.addresses, self.dequantize = strip, depth, addresses, dequantize
        self.p, self.code, self.view = addresses.p, addresses.code, addresses.p.view(strip.side)
        self.array = addresses.arrays.lhs if strip.side == "lhs" else addresses.arrays.rhs[0]

    def begin(self, free: Axis) -> None:
        self.free, terms = free, f"tl.arange(0, {self.depth})"
        rows, columns = (free.indices, terms) if self.strip.side == "lhs" else (terms, free.indices)
        offsets = self.addresses.offsets(self.array, self.view, rows, columns, whole=True)
        self.code.add(f"{self.strip.name} = {self.array} + {offsets}")

    def advance(self, terms: str) -> None:
        name, step = ("column", self.view.column) if self.strip.side == "lhs" else ("row", self.view.row)
        stride = self.addresses.stride(f"{self.array}_{name}", step)
        self.code.add(f"{self.strip.name} += {terms} * {stride}")

    def load(self, start: str, k_inside: str) -> str:
        p, at, view, side, pointers = self.p, self.addresses, self.view, self.strip.side, self.strip.name
        stored = view.dtype
        if view.segment:
            length = at.count(f"{side}_segment", view.segment.length)
            pointers += f" + {start} // {length} * {at.aligned(f'{side}_jump', view.segment.jump)}"
        k_mask = k_inside if p.k % self.depth or p.ragged == "terms" else None

        def masked(free_mask: str | None) -> str:
            return mask(free_mask, k_mask) if side == "lhs" else mask(k_mask, free_mask)

        padding = (0.0 if stored.is_float else 0) if self.free.inside or k_mask else None
        tile = f"tl.load({pointers}, {masked(self.free.inside)}, {padding})"
        if view.narrowed:
            tile, stored = _converted(f"{tile}.to(tl.float32)", F32, view.narrowed), view.narrowed
        # The op also takes the tile through registers. Hopper reads TF32 from LDS only if it lies along K.
        if side == "lhs" and uses_tf32(self.code.target, p.operand_type, p.exact) and stored is F32:
            tile = f"({tile} * {TF32_UNBIASING})"
        if side != p.quantized or self.dequantize is None:
            return _converted(tile, stored, p.operand_type)
        weights = self.code.let(
            _converted(tile, stored, BF16 if stored.is_float else F32) + ".to(tl.float32)"
        )
        [tile] = triton.apply_function(self.code, self.dequantize, [weights, *self._load_scales(start)])
        if k_mask:  # the padding must stay zero
            tile = f"tl.where({masked(None)}, {tile}, 0.0)"
        return f"{tile}.to({element_type(p.operand_type)})"

    def _load_scales(self, start: str) -> list[str]:
        scales, at, depth, is_left = [], self.addresses, self.depth, self.strip.side == "lhs"
        for array, (view, group) in zip(at.arrays.scales, self.p.scales):
            k_stride = view.column if is_left else view.row
            lines = 1 if group % depth == 0 or not k_stride else depth  # one, if a step stays within a group
            last, size = at.count(f"{array}_last", self.p.k // group - 1), at.count(f"{array}_group", group)
            groups = Axis(self.code.let(f"tl.minimum(({start} + tl.arange(0, {lines})) // {size}, {last})"))
            rows, columns = (self.free, groups) if is_left else (groups, self.free)
            scales.append(at.load(array, view, rows, columns) + ".to(tl.float32)")
        return scales


class BulkLoads:
    """The strip's name is that of its descriptor."""

    def __init__(self, strip: Strip, depth: int, addresses: Addresses) -> None:
        self.strip, self.depth, self.addresses = strip, depth, addresses
        self.p, self.view = addresses.p, addresses.p.view(strip.side)
        self.tile = self.p.in_memory_order(strip.side, strip.size, depth)

    def descriptor(self) -> Descriptor:
        dims, strides = self.p.memory_axes(self.strip.side)
        tile = [*[1] * (len(dims) - 2), *self.tile]
        argument = SIDES.index(self.strip.side)
        return bulk.descriptor(argument, self.view.dtype, self.view.offset, dims, strides, tile)

    def begin(self, free: Axis) -> None:
        self.matrix = self.addresses.matrix(self.strip.side, self.view)

    def advance(self, terms: str) -> None:
        """Each copy is told where its tile starts."""

    def load(self, start: str, k_inside: str) -> str:
        side, is_along_k = self.strip.side, self.p.lies_along_k(self.strip.side)
        coordinates = [*self.matrix, *self.p.in_memory_order(side, self.strip.first, start)]
        tile = f"{self.strip.name}.load({bulk.coordinates(coordinates)})"
        if self.matrix:
            tile += f".reshape({list(self.tile)})"
        return f"{tile}.T" if is_along_k == (side == "rhs") else tile


def _converted(tile: str, stored: DType, dtype: DType) -> str:
    if stored is dtype:
        return tile
    if stored is F8E5M2:  # the upper byte of an f16. Triton's own conversion makes infinity and NaN finite
        tile = f"({tile}.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)"
    return f"{tile}.to({element_type(dtype)})"
