"""The answer to `compiled.cost_analysis()`. As in XLA, a loop's body counts once."""

from hlocc.driver import Compilation
from hlocc.ir import Computation, Module, ops
from hlocc.options import Options
from hlocc.program import thunks as t
from hlocc.targets import Target


def costs(module: Module, program: t.Program, target: Target, options: Options) -> dict[str, float]:
    """A program's FLOPs and bytes. A cached program keeps no instructions, so the passes run again."""
    optimized = Compilation(module, target, options).optimized
    steps = [x for x in t.walk(program.thunks) if not isinstance(x, t.WhileThunk | t.ConditionalThunk)]
    return {
        "flops": _flops(optimized.entry),
        "bytes accessed": sum(piece.size for step in steps for piece in t.slices_of(step)),
    }


def _flops(computation: Computation) -> int:
    total = 0
    for inst in computation.instructions:
        if isinstance(inst.op, ops.Loop):
            total += _flops(inst.op.condition) + _flops(inst.op.body)
        elif isinstance(inst.op, ops.Switch):
            total += max(map(_flops, inst.op.branches))
        else:
            total += inst.op.flops(inst)
    return total
