"""Times several tiles for each fused attention, and keeps the fastest in its op."""

from dataclasses import replace

from hlocc.ir import Computation, Instruction, Module, build, dtypes
from hlocc.ir.rewrite import rewrite_module
from hlocc.kernels.attention.form import Gradient
from hlocc.kernels.attention.op import Attention, AttentionGradient
from hlocc.kernels.attention.tuning import candidate_tiles
from hlocc.passes.context import Context

_TYPICAL_STATISTICS = {"row-maximum": 1.0, "row-sum": 8.0}


def autotune_attention(module: Module, context: Context) -> None:
    def tuned(inst: Instruction) -> Instruction | None:
        if not isinstance(inst.op, Attention | AttentionGradient) or inst.op.tiles:
            return None
        ops = [replace(inst.op, tiles=tiles) for tiles in candidate_tiles(inst.op.form, context.target)]
        best = ops[context.device.fastest([_alone(op, inst) for op in ops])]
        return build.make(best, *inst.operands, shape=inst.shape)

    if context.options.autotune and context.target.is_gpu:
        rewrite_module(module, tuned)


def _alone(op: Attention | AttentionGradient, inst: Instruction) -> Computation:
    """The op as a program of its own, with plausible values for the operands that must not be random.

    An integer is taken for a position or a length, and is set to the last key, so that no tile is skipped for it.
    """
    saved = op.form.saved if isinstance(op.form, Gradient) else {}
    fixed = {saved[name]: value for name, value in _TYPICAL_STATISTICS.items() if name in saved}
    fixed |= {
        n: op.form.scores.keys - 1 for n, x in enumerate(inst.operands) if x.dtype in (dtypes.S32, dtypes.S64)
    }

    def run(*parameters: Instruction) -> Instruction:
        operands = (build.full(x.shape, fixed[n]) if n in fixed else x for n, x in enumerate(parameters))
        return build.make(op, *operands, shape=inst.shape)

    return build.trace(inst.opcode, [x.shape for x in inst.operands], run)
