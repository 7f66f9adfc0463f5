"""The tiles of AMD's matrix kernels. None was timed.

They start from those of AMD's own Triton kernels, and were chosen by the instructions in the hot loop, among those
that do not spill. `tools/hot_loops.py` prints the counts.
"""

from typing import NamedTuple


class GemmTile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4


class AttentionTile(NamedTuple):
    """A program owns some rows and sweeps over the keys, or the other way round."""

    max_head_bytes: int
    owned: int
    swept: int
    warps: int = 4
    stages: int = 1
    chunk: int = 0  # if not 0, scores are summed over this much depth at a time, to save registers
    occupancy: int = (
        0  # the waves that must fit on a SIMD; with two, one's softmax runs beside the other's products
    )
    needs_plain_scores: bool = False  # it has no registers left for a mask or a longer formula


class TileTable(NamedTuple):
    gemm: tuple[GemmTile, ...] = ()  # the largest first
    # It takes nearly all the registers, so it is for whole tiles of 16-bit operands, with nothing else to load.
    plain_gemm: tuple[GemmTile, ...] = ()
    # Of each, the first that suits the head's size and the scores. Larger heads get small tiles, which suit every chip.
    attention: tuple[AttentionTile, ...] = ()
    query_gradient: tuple[AttentionTile, ...] = ()
    key_gradient: tuple[AttentionTile, ...] = ()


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
