"""Attention's tile sizes and splits. Every choice here changes only the speed."""

from math import prod
from typing import NamedTuple

from hlocc.dsl.hopper import PANEL, PIECE, STRIP
from hlocc.intmath import ceil_div, next_power_of_two, round_down
from hlocc.kernels.attention.form import (
    BATCH,
    KEY,
    OTHER_AXIS,
    ROW,
    Form,
    Forward,
    Gradient,
    Matrix,
    matrices_along,
)
from hlocc.kernels.attention.warpgroup.views import bulk_view
from hlocc.kernels.precision import has_matrix_unit
from hlocc.loops.scalar import Node, reachable
from hlocc.targets import Target

MIN_TILE = 16  # the side of the smallest matrix instruction
MAX_TESTED_BLOCKS = 4096  # a program tests all its tiles for skipping at once
MAX_DEPTH = 576  # the 512 of a latent or an autoencoder, and 64 more for positions
MAX_ROWS_TO_DEQUANTIZE = 512  # with more, computing the keys and values once is faster
MAX_WHOLE_DEPTH = 256  # deeper heads are multiplied in chunks
_TYPICAL_TILE = 64
_MAX_PLAIN_NODES = 7  # the three matrices, a scale and the softmax
_MAX_LIGHT_NODES = 6  # the score, a scale, the mask and the exponent
_WIDE_TILE = 128  # a forward program with no more keys than this takes them in one tile
_GROUP_BYTES = 24 << 20  # what the last level of cache keeps for the matrices of a group
_CHIPLETS = 8  # programs go to those of a CDNA chip in turn, so a multiple of this keeps a matrix on one
_MIN_SIDE_TO_MEASURE = 512  # in a smaller matrix, a pass to find bounds costs more than skipping saves
_MIN_SIDE_TO_BRANCH_ON_MASK = 512
_MIN_MASK_SHARING = 4  # heads or sequences
_MIN_KEYS_TO_SPLIT = 512
_MIN_GRADIENT_SPLIT = 512
_MAX_SPLITS = 64
# Triton rounds these in its own way.
_LIBRARY_FUNCTIONS = ("exponential", "log", "power", "sqrt", "rsqrt", "erf")
_MIN_CPU_TASKS = 32
_MIN_CPU_ROWS_FOR_TALL_TILES = 4096


class Tiles(NamedTuple):
    """A program owns some rows and sweeps over the keys, or the other way round."""

    owned: int
    swept: int
    warps: int = 1
    stages: int = 1
    # Where registers are scarce: scores are summed over this much depth at a time, from fresh loads,
    chunk: int = 0
    parts: int = 1  # and this many programs share the depth of the results
    group: int = 1  # matrices whose programs take turns
    occupancy: int = 0  # the waves that must fit on a SIMD
    is_warpgroup: bool = False  # for the kernels in `warpgroup/`, and not Triton's


def padded(size: int) -> int:
    """The side of a Triton tile that holds `size` elements."""
    return max(MIN_TILE, next_power_of_two(size))


def measures_scores(extents: dict[int, int], target: Target) -> bool:
    return not target.is_gpu or extents[KEY] >= _MIN_SIDE_TO_MEASURE


def max_summarized_mask(extents: dict[int, int]) -> int:
    """The size of the largest stored mask that is worth a pass to find the tiles which it rules out."""
    is_long = min(extents[ROW], extents[KEY]) >= _MIN_SIDE_TO_MEASURE
    return prod(extents.values()) // _MIN_MASK_SHARING if is_long else 0


def branches_on_mask(form: Form) -> bool:
    """In Triton, a branch around the mask pays only over many tiles, and in a gradient only if it spares loads."""
    nodes, mask = form.scores.nodes, form.scores.mask
    if mask is None or min(form.scores.rows, form.scores.keys) < _MIN_SIDE_TO_BRANCH_ON_MASK:
        return False
    condition = reachable(nodes, nodes[mask.select].args[:1])
    return isinstance(form, Forward) or any(nodes[number].op == "load" for number in condition)


def forward_splits(extents: dict[int, int], target: Target) -> int:
    """How many programs share the keys. Few rows, as in decoding, would leave most of a GPU idle."""
    programs = extents[BATCH] * ceil_div(extents[ROW], _TYPICAL_TILE)
    # Programs of a few rows wait for memory, so it takes two of them to keep a compute unit busy.
    enough = target.compute_units if extents[ROW] <= MIN_TILE else target.compute_units // 2
    if not target.is_gpu or programs > enough or extents[KEY] < _MIN_KEYS_TO_SPLIT:
        return 1
    wanted = 2 * target.compute_units // programs
    return min(wanted, ceil_div(extents[KEY], max(_WIDE_TILE, 2 * extents[ROW])), _MAX_SPLITS)


def gradient_splits(extents: dict[int, int], swept: int, target: Target) -> int:
    """How many programs share a sum: for few queries with many keys, or few keys that many heads share."""
    programs = extents[BATCH] * ceil_div(extents[OTHER_AXIS[swept]], _TYPICAL_TILE)
    if not target.is_gpu or programs > target.compute_units:
        return 1
    wanted = 4 * target.compute_units // programs
    return max(1, min(wanted, extents[swept] // _MIN_GRADIENT_SPLIT, _MAX_SPLITS))


def summed_matrices(extents: dict[int, int], count: int, target: Target) -> int:
    """How many of `count` matrices one program sums for a bias's gradient: the most that leave enough programs."""
    programs = extents[BATCH] * ceil_div(extents[ROW], _TYPICAL_TILE)
    if target.is_gpu:
        most = programs * ceil_div(extents[KEY], _TYPICAL_TILE) // (2 * target.compute_units)
    else:
        most = programs // _MIN_CPU_TASKS
    return max(n for n in range(1, min(count, max(most, 1)) + 1) if count % n == 0)


def cpu_tiles(form: Form) -> Tiles:
    extents = form.scores.extents
    is_tall = extents[BATCH] * extents[OTHER_AXIS[form.swept]] >= _MIN_CPU_ROWS_FOR_TALL_TILES
    return Tiles(owned=128 if is_tall else 64, swept=min(extents[form.swept], 64))


def gpu_tiles(form: Form, target: Target) -> Tiles:
    tiles = _triton_tiles(form, target)
    return _warpgroup_tiles(form, tiles.group, target) if suits_warpgroup(form, target) else tiles


def suits_warpgroup(form: Form, target: Target) -> bool:
    """Whether the kernels in `warpgroup/` can run an op, and are the faster.

    They wait for a bias or a dropout's flags in each tile, which Triton loads ahead.
    """
    scores, nodes = form.scores, form.scores.nodes
    if not (target.has_bulk_copies and form.products and form.splits == 1):
        return False
    return (
        min(scores.rows, scores.keys) >= STRIP // 2
        and all(x.dtype.bits == 16 and x.depth % PIECE == 0 and x.depth <= 2 * PANEL for x in _matrices(form))
        and all(bulk_view(form, matrix, _TYPICAL_TILE) for matrix in matrices_along(form, form.swept))
        and not any(nodes[n].op in _LIBRARY_FUNCTIONS for n in reachable(nodes, [scores.logit]))
        and not any(map(_is_tile_load, _usual_nodes(form)))
    )


def _warpgroup_tiles(form: Form, group: int, target: Target) -> Tiles:
    """The best of a sweep on an H200. Two strips halve what deep heads read from the cache."""
    scores = form.scores
    tiles = Tiles(STRIP, _TYPICAL_TILE, 4, 2, group=group, occupancy=2, is_warpgroup=True)
    if isinstance(form, Gradient):
        return tiles
    if any(matrix.depth > PANEL for matrix in _matrices(form)):
        fills_chip = scores.batch * ceil_div(scores.rows, 2 * STRIP) >= 2 * target.compute_units
        return tiles._replace(owned=2 * STRIP) if fills_chip and scores.rows > 4 * STRIP else tiles
    return tiles._replace(occupancy=5 if len(_usual_nodes(form)) <= _MAX_LIGHT_NODES else 4)


def _usual_nodes(form: Form) -> list[Node]:
    """Those of the weights that a tile needs if the mask leaves it whole."""
    nodes, mask = form.scores.nodes, form.scores.mask
    roots = [form.scores.logit, *(product.weight for product in form.products)]
    return [nodes[n] for n in reachable(nodes, roots, stop=nodes[mask.select].args[:1] if mask else ())]


def _triton_tiles(form: Form, target: Target) -> Tiles:
    """The largest tiles that fit the registers, shrunk to fit the problem, to fill the chip and to fit LDS."""
    scores, matrices = form.scores, _matrices(form)
    owned, swept = scores.extents[OTHER_AXIS[form.swept]], scores.extents[form.swept]
    depth = max(padded(matrix.depth) for matrix in matrices)
    head_bytes = depth * max(matrix.dtype.itemsize for matrix in matrices)
    has_unit = all(has_matrix_unit(target, matrix.dtype, scores.exact) for matrix in matrices)
    tiles = _largest_tiles(form, target, depth=depth, head_bytes=head_bytes, has_unit=has_unit)

    height, width = min(tiles.owned, padded(owned)), min(tiles.swept, padded(swept))
    while height > _TYPICAL_TILE and scores.batch * ceil_div(owned, height) < target.compute_units:
        height //= 2
    warps = min(tiles.warps, 4) if has_unit and height < tiles.owned else tiles.warps
    tiles = tiles._replace(owned=height, swept=width, warps=warps)
    if scores.skip is not None:
        group = max(1, _GROUP_BYTES // (2 * swept * head_bytes))
        tiles = tiles._replace(group=round_down(group, _CHIPLETS) or group)
    while (
        _lds_bytes(form, tiles, head_bytes, target) > target.lds_bytes
        and max(tiles.owned, tiles.swept) > MIN_TILE
    ):
        if tiles.stages > 2 or (tiles.stages == 2 and tiles.swept <= 32):
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.swept >= tiles.owned or tiles.swept > 32:
            tiles = tiles._replace(swept=tiles.swept // 2)
        else:
            tiles = tiles._replace(owned=tiles.owned // 2)
    return tiles


def candidate_tiles(form: Form, target: Target) -> list[Tiles]:
    """The default tiles and their neighbours, for autotuning. One that overflows LDS drops out when compiled.

    No tile is so low that Triton would take another matrix instruction for it. The parts of a split sum
    end where tiles do, and can be compared only if those stay.
    """
    first, extents = gpu_tiles(form, target), form.scores.extents
    if first.is_warpgroup:
        return [first, first._replace(owned=STRIP, stages=3, occupancy=1), _triton_tiles(form, target)]
    others = [first._replace(stages=n) for n in (first.stages - 1, first.stages + 1) if n > 0]
    others.append(first._replace(warps=4 if first.warps > 4 else 8))
    if form.splits == 1:
        if first.owned < extents[OTHER_AXIS[form.swept]]:
            others.append(first._replace(owned=2 * first.owned, warps=8))
        if first.owned > _TYPICAL_TILE:
            others.append(first._replace(owned=first.owned // 2, warps=4))
        if first.swept < extents[form.swept]:
            others.append(first._replace(swept=2 * first.swept))
        if first.swept >= _TYPICAL_TILE:
            others.append(first._replace(swept=first.swept // 2))
    return [first, *(tiles._replace(occupancy=0) for tiles in others)]


def _largest_tiles(form: Form, target: Target, *, depth: int, head_bytes: int, has_unit: bool) -> Tiles:
    """What fits the registers. A gradient holds twice as many matrices."""
    is_gradient, summed = isinstance(form, Gradient), depth * len(form.products)
    parts = max(padded(summed) // 128, 1)
    if not has_unit and target.vendor == "nvidia" and depth <= 128:
        return (
            Tiles(64, 64, warps=4, chunk=16) if depth <= 64 else Tiles(32, 32, warps=4, chunk=16, parts=parts)
        )
    if not has_unit:
        return Tiles(32, 16, warps=8, chunk=16, parts=parts)
    if target.vendor == "nvidia":
        return _tensor_core_tiles(form, depth=depth, head_bytes=head_bytes)
    if tiles := _from_table(form, target, head_bytes):
        return tiles
    held = head_bytes * (2 if is_gradient else 1)
    if target.matrix_unit == "mfma" and depth > MAX_WHOLE_DEPTH:
        return Tiles(64, 32, warps=4, chunk=64, parts=parts)
    if target.matrix_unit == "mfma":
        return Tiles(64, 32 if held <= 512 else 16, warps=4)
    if held <= 128:
        return Tiles(64, 32, warps=4)
    return Tiles(64, 32 if summed <= 64 or not is_gradient else 16, warps=4, chunk=32, parts=parts)


def _from_table(form: Form, target: Target, head_bytes: int) -> Tiles | None:
    """The family's tiles. RDNA has no spare registers for a tile that is loaded, such as a bias."""
    table, scores = target.machine.tiles, form.scores
    if target.matrix_unit == "wmma" and _tile_load_bytes(form):
        return None
    gradient = table.query_gradient if form.swept == KEY else table.key_gradient
    is_plain = len(scores.nodes) <= _MAX_PLAIN_NODES and scores.skip is None and scores.query.dtype.bits == 16
    for row in table.attention if isinstance(form, Forward) else gradient:
        has_room = not row.needs_plain_scores or (is_plain and scores.keys % row.swept == 0)
        if head_bytes <= row.max_head_bytes and has_room:
            return Tiles(row.owned, row.swept, row.warps, row.stages, row.chunk, occupancy=row.occupancy)
    return None


def _tensor_core_tiles(form: Form, *, depth: int, head_bytes: int) -> Tiles:
    """The best of a sweep on an H100."""
    is_forward, extents = isinstance(form, Forward), form.scores.extents
    if depth > MAX_WHOLE_DEPTH:
        parts = padded(depth * len(form.products)) // MAX_WHOLE_DEPTH
        return Tiles(64, 64 if is_forward else 32, warps=4, stages=3, chunk=64, parts=max(parts, 1))
    if head_bytes > 256:
        return Tiles(64 if is_forward else 32, 32, warps=4, stages=2)
    if isinstance(form, Gradient) and form.stored:
        return Tiles(64, 64, warps=4, stages=2 if head_bytes <= 128 else 1)
    if is_forward and extents[KEY] <= form.splits * _WIDE_TILE:
        return Tiles(64, _WIDE_TILE, warps=4)
    if is_forward and extents[ROW] <= MIN_TILE and head_bytes <= 128 and _is_paged(form):
        return Tiles(MIN_TILE, _WIDE_TILE, warps=4, stages=3)
    if head_bytes <= 128 or (is_forward and (depth == 128 or extents[ROW] <= _TYPICAL_TILE)):
        return Tiles(64, 64, warps=4, stages=3)
    if depth == 128:
        return Tiles(128, 64, warps=8, stages=3) if form.swept == KEY else Tiles(64, 64, warps=4, stages=2)
    # TF32 transposes each swept tile through registers, which a tall program does least often.
    if form.swept == KEY:
        return Tiles(128, 32, warps=8, stages=2)
    pads_no_more = ceil_div(extents[KEY], 128) % 2 == 0
    return Tiles(256, 32, warps=8, stages=2) if pads_no_more else Tiles(128, 32, warps=4, stages=2)


def _is_paged(form: Form) -> bool:
    """Whether the address of a key waits for a load of its own."""
    nodes = form.scores.nodes
    parts = (nodes[number] for number in reachable(nodes, [form.scores.key.element]))
    return any(
        x.dtype.bits >= 32 and x.dtype.is_integer and x.index and KEY in x.index.variables for x in parts
    )


def _matrices(form: Form) -> set[Matrix]:
    return {*matrices_along(form, ROW), *matrices_along(form, KEY)}


def _tile_load_bytes(form: Form) -> int:
    """The bytes that are loaded for each score."""
    return sum(node.dtype.itemsize for node in form.scores.nodes if _is_tile_load(node))


def _is_tile_load(node: Node) -> bool:
    return node.op == "load" and node.index is not None and {ROW, KEY} <= node.index.variables


def _lds_bytes(form: Form, tiles: Tiles, head_bytes: int, target: Target) -> int:
    """An upper estimate: the owned matrices, each stage's swept ones and masks, and a tile of weights."""
    masks = _tile_load_bytes(form)
    count = max(len(_matrices(form)) - 1, 2)  # of swept tiles, with one that is also kept transposed
    if any(matrix.depth > MAX_WHOLE_DEPTH for matrix in _matrices(form)):
        head_bytes //= tiles.parts  # no program loads more than its part at once
        count = len(form.products)
    elif target.vendor == "nvidia" and all(matrix.dtype.bits == 16 for matrix in _matrices(form)):
        count = len(matrices_along(form, form.swept))  # tensor cores read these in either order
    owned = tiles.owned * head_bytes * (2 if isinstance(form, Gradient) else 1)
    swept = tiles.swept * (head_bytes * count + tiles.owned * masks)
    if target.vendor == "amd" and target.matrix_unit:  # the owned matrices only pass through, into registers
        return max(owned, tiles.stages * swept + 2 * tiles.owned * tiles.swept)
    return owned + tiles.stages * swept + 4 * tiles.owned * tiles.swept
