"""Independent kernels in one launch: a block's number tells which of them it belongs to."""

from functools import cache

from hlocc.dsl import KernelBuilder, LlvmSource
from hlocc.ir.dtypes import U8
from hlocc.schedule.bundle_spec import Bundle
from hlocc.targets import Target


def emit(bundle: Bundle, name: str, target: Target) -> LlvmSource:
    k, count = KernelBuilder(target), sum(len(run.arguments) for run in bundle.members)
    aliased = {run.arguments[buffer] for run in bundle.members for buffer in run.kernel.aliased}
    reads, writes = [U8] * bundle.first_written, [U8] * (count - bundle.first_written)
    pointers, first = k.arguments(reads, writes, aliased=aliased, align=1), 0
    subroutine = cache(lambda kernel: k.subroutine(kernel.build))
    with k.grid(sum(subroutine(run.kernel).blocks for run in bundle.members)) as block:
        for kernel, arguments in bundle.members:
            with k.when(block - first < subroutine(kernel).blocks):
                k.call(subroutine(kernel), [pointers[n] for n in arguments], block - first)
            first += subroutine(kernel).blocks
    return k.finish(name)
