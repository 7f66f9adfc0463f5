"""A whole loop as one GPU block, which runs each block of each of the loop's kernels in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hlocc.dsl import KernelBuilder, LlvmSource, Value
from hlocc.ir import DType
from hlocc.ir.dtypes import PRED, U8, U32, U64
from hlocc.schedule.resident_spec import Choose, Repeat, ResidentLoop, Run
from hlocc.targets import Target


def emit(description: ResidentLoop, name: str, target: Target) -> LlvmSource:
    k, count = KernelBuilder(target), description.arguments
    pointers = k.arguments([], [U8] * count, aliased=range(count), align=1)
    subroutine = cache(lambda kernel: k.subroutine(replace(kernel, copies=1).build))

    def decision(argument: int, dtype: DType) -> Value:
        value = pointers[argument].viewed_as(dtype).load(0, align=1)
        k.barrier()  # every thread has read it before any overwrites it
        return value

    def sequence(steps: Sequence[Run | Choose | Repeat]) -> None:
        for step in steps:
            if isinstance(step, Run):
                function, copies = subroutine(step.kernel), step.kernel.copies
                for copy in range(copies):
                    with k.range(function.blocks) as block:
                        k.call(function, [pointers[n] for n in step.arguments[copy::copies]], block)
                        k.barrier()
            elif isinstance(step, Choose):
                index = (
                    (~decision(step.selector, PRED)).to(U32) if step.is_pred else decision(step.selector, U32)
                )
                for number, branch in enumerate(step.branches):
                    with k.when(index >= number if number == len(step.branches) - 1 else index == number):
                        sequence(branch)
            elif step.predicate is None:
                with k.range(k.constant(step.trip_count or 0, U64)):
                    sequence(step.body)
            else:
                with k.loop():
                    sequence(step.condition)
                    k.leave_unless(decision(step.predicate, PRED))
                    sequence(step.body)

    with k.grid(1):
        sequence([description.loop])
    return k.finish(name)
