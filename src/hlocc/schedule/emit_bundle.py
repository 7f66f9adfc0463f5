"""Independent kernels in one launch: a block's number tells which of them it belongs to."""

from hlocc.codegen.gpu import GpuWriter
from hlocc.dsl.source import LlvmSource
from hlocc.schedule.bundle_spec import Bundle
from hlocc.schedule.subroutines import Subroutines
from hlocc.targets import Target


def emit(bundle: Bundle, name: str, target: Target) -> LlvmSource:
    w = GpuWriter(target)
    aliased = {run.arguments[buffer] for run in bundle.members for buffer in run.kernel.aliased}
    pointers = w.arguments(
        sum(len(run.arguments) for run in bundle.members), bundle.first_written, aliased, align=1
    )
    subroutines, first = Subroutines(w), 0
    for kernel, arguments in bundle.members:
        block, count = w.binary("sub", w.block_id(), first), subroutines.blocks(kernel)
        with w.when(w.binary("icmp ult", block, count)):
            subroutines.call(kernel, [pointers[n] for n in arguments], block)
        first += count
    return subroutines.source(name, first)
