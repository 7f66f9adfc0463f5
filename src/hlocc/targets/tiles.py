"""The tiles of matrix kernels, for each family of chips.

None of AMD's was timed. They start from those of AMD's own Triton kernels, and were chosen by the instructions in
the hot loop, among those that do not spill. `tools/hot_loops.py` prints the counts.
"""

from typing import NamedTuple


class GemmTile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4


class BulkTile(NamedTuple):
    """A GEMM's tile whose operands the bulk copy engine loads."""

    rows: int
    columns: int
    stages: int
    share: float  # of the matrix unit's peak, that the loop over K sustains
    operation: float  # what one of an epilogue's adds to the time, in those of the vector units at full speed
    blocks: int = 1  # on a compute unit; with two, one's epilogue runs beside the other's products
    depth_bytes: int = 128
    warps: int = 8
    may_persist: bool = False
    may_finish_in_bulk: bool = True
    needs_plain_epilogue: bool = False  # it has few registers or warps left for one


def leaves_units_idle(blocks: int, compute_units: int) -> bool:
    """Whether a kernel with bulk copies has so few blocks that the next one should run beside it."""
    return 3 * blocks <= 2 * compute_units


class AttentionTile(NamedTuple):
    """A program owns some rows and sweeps over the keys, or the other way round."""

    max_head_bytes: int
    owned: int
    swept: int
    warps: int = 4
    stages: int = 1
    chunk: int = 0  # if not 0, scores are summed over this much depth at a time, to save registers
    # The waves that must fit on a SIMD; with two, one's softmax runs beside the other's products.
    occupancy: int = 0
    needs_plain_scores: bool = False  # it has no registers left for a mask or a longer formula


class TileTable(NamedTuple):
    gemm: tuple[GemmTile, ...] = ()  # the largest first
    # It takes nearly all the registers, so it is for whole tiles of 16-bit operands, with nothing else to load.
    plain_gemm: tuple[GemmTile, ...] = ()
    bulk_gemm: tuple[BulkTile, ...] = ()
    # Of each, the first that suits the head's size and the scores. Larger heads get small tiles, which suit every chip.
    attention: tuple[AttentionTile, ...] = ()
    query_gradient: tuple[AttentionTile, ...] = ()
    key_gradient: tuple[AttentionTile, ...] = ()


# Timed on an H200.
HOPPER = TileTable(
    bulk_gemm=(
        BulkTile(128, 256, 4, share=0.92, operation=2.8, may_persist=True),
        BulkTile(128, 128, 6, share=0.9, operation=2.8),
        BulkTile(128, 192, 5, share=0.85, operation=1.3, blocks=2, depth_bytes=64),
        BulkTile(192, 128, 5, 0.89, 1.3, blocks=2, depth_bytes=64, warps=4, needs_plain_epilogue=True),
        BulkTile(128, 160, 3, share=0.84, operation=1.3, blocks=2, may_finish_in_bulk=False),
        BulkTile(128, 128, 3, share=0.83, operation=0.85, blocks=2),
    )
)
CDNA = TileTable(
    gemm=(GemmTile(256, 128, warps=8), GemmTile(128, 128), GemmTile(128, 64)),
    plain_gemm=(GemmTile(256, 256, warps=8),),
    attention=(AttentionTile(256, 128, 64),),
    query_gradient=(AttentionTile(128, 128, 64), AttentionTile(256, 128, 32)),
    key_gradient=(AttentionTile(128, 128, 64), AttentionTile(256, 128, 32)),
)
CDNA3 = CDNA._replace(
    attention=(AttentionTile(256, 128, 64, occupancy=2, needs_plain_scores=True), *CDNA.attention)
)
_PLAIN_WMMA_ATTENTION = (
    AttentionTile(128, 128, 64, warps=8, needs_plain_scores=True),
    AttentionTile(256, 128, 32, warps=8, stages=2, needs_plain_scores=True),
)
# Each lane holds all of a row of an operand here, which takes twice the registers of RDNA 4.
RDNA3 = TileTable(
    gemm=(GemmTile(128, 128, warps=8), GemmTile(128, 64, warps=8)),
    plain_gemm=(GemmTile(256, 128, warps=8),),
    attention=(
        *_PLAIN_WMMA_ATTENTION,
        AttentionTile(128, 128, 32, warps=8),
        AttentionTile(256, 128, 32, warps=8, chunk=64),
    ),
    query_gradient=(AttentionTile(128, 128, 32, warps=8, chunk=32),),
    key_gradient=(AttentionTile(128, 64, 16),),
)
RDNA4 = RDNA3._replace(
    attention=(*_PLAIN_WMMA_ATTENTION, AttentionTile(256, 128, 32, warps=8)),
    query_gradient=(AttentionTile(128, 128, 32, warps=8), AttentionTile(256, 64, 16)),
    key_gradient=(AttentionTile(128, 64, 32),),
)
