"""What the pipeline takes from this family."""

from hlocc.dsl.triton import amd
from hlocc.ir import Instruction
from hlocc.kernels import Family
from hlocc.kernels.attention.cpu import CpuAttention
from hlocc.kernels.attention.gpu import TritonAttention
from hlocc.kernels.attention.op import Attention, AttentionGradient
from hlocc.kernels.attention.tuning import cpu_tiles, gpu_tiles
from hlocc.kernels.attention.warpgroup.kernel import WarpgroupAttention
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor

_MIN_WIDE_SIZE = 2**30  # elements; positions in a smaller array fit 32 bits, even past the edge of a tile


def lower_attention(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    assert isinstance(inst.op, Attention | AttentionGradient)
    form = inst.op.form
    reads, writes = (tuple(x.shape.dtype for x in tensors) for tensors in (operands, b.results))
    if b.target.is_gpu:
        is_wide = any(x.shape.size >= _MIN_WIDE_SIZE for x in (*operands, *b.results))
        uses_buffers = amd.fits_buffers(b.target, max(x.shape.nbytes for x in (*operands, *b.results)))
        tiles = inst.op.tiles or gpu_tiles(form, b.target)
        if tiles.is_warpgroup:
            b.launch(WarpgroupAttention(form, reads, writes, tiles, is_wide), operands, b.results)
        else:
            b.launch(TritonAttention(form, reads, writes, tiles, is_wide, uses_buffers), operands, b.results)
    else:
        b.launch(CpuAttention(form, reads, writes, cpu_tiles(form)), operands, b.results)
    return b.results


FAMILY = Family(lowerings={"attention": lower_attention, "attention-gradient": lower_attention})
