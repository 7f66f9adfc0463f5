"""Shares a recurrence's points out to blocks, so that all run at once and each holds its weights in registers."""

from collections.abc import Iterator, Sequence
from itertools import product as combinations
from typing import NamedTuple

from hlocc.dsl.wave_product import WaveProduct
from hlocc.fusion.kernel import ROW
from hlocc.intmath import ceil_div, round_up
from hlocc.ir.dtypes import F32
from hlocc.kernels.recurrence.match import Product, Step
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

LDS_PADDING = 4  # words after each example's sums, which spread a wave's stores over the banks
_MAX_LDS_BYTES = 48 << 10
_MAX_WEIGHT_SHARE = 0.65  # of a thread's registers
_MAX_POINTS = 4  # of a thread
_MAX_TILE_PRODUCTS = 128  # of a wave in one step
_MAX_BLOCKS = 128  # more would gain little, and would not fit a smaller card of the same chip
_GRID_BARRIER_LOADS = 6  # the dependent loads that take as long
_LDS_ACCESS_COST = 4


class Tiling(NamedTuple):
    """A block has `examples` x `units` points. The blocks of the same examples exchange their activations."""

    examples: int
    units: int
    padded_units: int  # of all blocks together
    waves: int
    splits: tuple[int, ...]  # for each product, the waves that share its depth. The others take other tiles

    def tiles_of_wave(self, product: Product, unit: WaveProduct, split: int) -> int:
        return ceil_div(len(product.gates) * self.units // unit.rows, self.waves // split)

    def lds_words(self, product: Product, split: int) -> int:
        return split * len(product.gates) * self.examples * (self.units + LDS_PADDING)


def choose_tiling(step: Step, units: Sequence[WaveProduct], target: Target) -> Tiling | None:
    """Returns the fastest tiling, or None if the weights or the points are too many for the chip."""
    return min(candidates(step, units, target), default=(0, None))[1]


def candidates(step: Step, units: Sequence[WaveProduct], target: Target) -> Iterator[tuple[float, Tiling]]:
    """Each tiling that fits the chip, with its time for a step."""
    examples, width = step.kernel.domain[ROW:]
    rows, columns, depth = units[0].rows, units[0].columns, max(unit.depth for unit in units)
    operations = sum(op_cost(node.op) for node in step.kernel.nodes)
    most_blocks = min(target.compute_units // target.units_per_block, _MAX_BLOCKS)
    for across, down, waves, padding in combinations((1, 2, 4, 8), (1, 2, 4, 8), (4, 8), (1, 2, 4)):
        padded = round_up(width, max(rows * down, depth * padding))
        tiling, threads = Tiling(columns * across, rows * down, padded, waves, ()), waves * target.wave_size
        points = ceil_div(tiling.examples * tiling.units, threads)
        if points > _MAX_POINTS or ceil_div(examples, tiling.examples) * padded // tiling.units > most_blocks:
            continue
        shares = [
            _best_share(tiling, *each, len(step.products), target) for each in zip(step.products, units)
        ]
        registers = min(target.register_file_bytes // (4 * threads), target.registers)
        if (
            sum(share.lds_bytes for share in shares) > _MAX_LDS_BYTES
            or sum(share.registers for share in shares) > _MAX_WEIGHT_SHARE * registers
            or sum(share.tile_products for share in shares) > _MAX_TILE_PRODUCTS
        ):
            continue
        waiting = step.levels * (_GRID_BARRIER_LOADS if padded > tiling.units else 1)
        seconds = target.machine.seconds(
            dependent_loads=waiting, operations=points * threads * operations, units=1
        )
        splits = tuple(share.split for share in shares)
        yield seconds + sum(share.seconds for share in shares), tiling._replace(splits=splits)


class _Share(NamedTuple):
    """What one product takes of a block."""

    seconds: float
    split: int
    lds_bytes: int
    registers: int
    tile_products: int


def _best_share(tiling: Tiling, product: Product, unit: WaveProduct, products: int, target: Target) -> _Share:
    """Takes the widest split that fits, since the waves then load no activation twice."""
    depth, machine = len(product.pieces) * tiling.padded_units, target.machine
    split = tiling.waves
    while split > 1 and (
        depth % (split * unit.depth)
        or F32.itemsize * tiling.lds_words(product, split) * products > _MAX_LDS_BYTES
    ):
        split //= 2
    fragments = tiling.tiles_of_wave(product, unit, split) * depth // (split * unit.depth)
    tile_products = fragments * tiling.examples // unit.columns
    slowdown = machine.slowdown(unit.type_name)
    seconds = machine.seconds(
        cached_bytes=tiling.examples * depth * unit.dtype.itemsize * (tiling.waves // split) ** 0.5,
        multiply_adds=slowdown * tiling.waves * tile_products * unit.rows * unit.columns * unit.depth,
        operations=2 * _LDS_ACCESS_COST * tiling.lds_words(product, split),
        units=1,
    )
    registers = fragments * unit.words * unit.rows // unit.columns
    return _Share(seconds, split, F32.itemsize * tiling.lds_words(product, split), registers, tile_products)
