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
    blocks: int = 1  # on a compute unit; with two, one's epilogue runs beside the other's products
    depth_bytes: int = 128
    finished_columns: int = 64  # that the epilogue takes at a time
    may_persist: bool = False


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
        BulkTile(128, 256, stages=4, share=0.92, may_persist=True),
        BulkTile(128, 128, stages=6, share=0.9),
        BulkTile(128, 192, stages=5, share=0.85, blocks=2, depth_bytes=64, finished_columns=32),
        BulkTile(128, 160, stages=3, share=0.84, blocks=2, finished_columns=32),
        BulkTile(128, 128, stages=3, share=0.76, blocks=2),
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
