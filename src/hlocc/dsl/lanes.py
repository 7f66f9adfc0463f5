"""Exchanges between the lanes of a wave that need no lane number in a register.

On AMD's chips they also spare the trip through the LDS crossbar: DPP lets an instruction take an operand from another
lane of its row of 16, and LLVM folds the move into its user.
"""

from hlocc.dsl.value import Value
from hlocc.ir.dtypes import U32

# DPP's controls. The first three permute each group of four lanes.
_SWAP_NEIGHBOURS, _SWAP_PAIRS, _REVERSE_FOURS = 0xB1, 0x4E, 0x1B
_ROTATE_ROW_BY_EIGHT, _REVERSE_EIGHTS, _XOR_IN_ROW = 0x128, 0x141, 0x160
_GCN_MOVES = {
    1: (_SWAP_NEIGHBOURS,),
    2: (_SWAP_PAIRS,),
    4: (_REVERSE_EIGHTS, _REVERSE_FOURS),
    8: (_ROTATE_ROW_BY_EIGHT,),
}
_ROW = 16
_SAME_COLUMNS = "i32 u0x76543210, i32 u0xFEDCBA98"


def exchange(word: Value, mask: int) -> Value | None:
    """The word of the lane whose number differs by the one bit of `mask`. None if the chip has no short way."""
    target = word.writer.target
    if target.vendor == "nvidia":
        butterfly = f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, {word}, i32 {mask}, i32 31)"
        return Value(word.writer, word.writer.effect(butterfly), U32)
    is_rdna = target.family.startswith("rdna")
    if mask > (_ROW if is_rdna else _ROW // 2):
        return None
    if mask == _ROW:
        return _call(word, f"permlanex16(i32 poison, {word}, {_SAME_COLUMNS}, i1 false, i1 true)")
    for control in (_XOR_IN_ROW | mask,) if is_rdna else _GCN_MOVES[mask]:
        word = _call(word, f"update.dpp(i32 poison, {word}, i32 {control}, i32 15, i32 15, i1 true)")
    return word


def _call(word: Value, intrinsic: str) -> Value:
    return Value(word.writer, word.writer.effect(f"call i32 @llvm.amdgcn.{intrinsic}"), U32)
