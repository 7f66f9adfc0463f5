"""A whole loop as one GPU block, which runs each block of each of the loop's kernels in turn."""

from collections.abc import Sequence
from typing import Any

from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.writer import Reg, integer
from hlocc.dsl.source import LlvmSource
from hlocc.schedule.resident_spec import Choose, ResidentLoop, Run
from hlocc.schedule.subroutines import Subroutines
from hlocc.targets import Target


def emit(description: ResidentLoop, name: str, target: Target) -> LlvmSource:
    w = GpuWriter(target)
    pointers = w.arguments(description.arguments, 0, aliased=range(description.arguments), align=1)
    subroutines = Subroutines(w)

    def run(step: Run) -> None:
        kernel = step.kernel._replace(copies=1)
        for copy in range(step.kernel.copies):

            def call(block: Reg, _: list[Reg], copy: int = copy) -> None:
                subroutines.call(
                    kernel, [pointers[n] for n in step.arguments[copy :: step.kernel.copies]], block
                )
                w.barrier()

            if subroutines.blocks(kernel) == 1:
                call(integer(0, "i32"), [])
            else:
                w.loop(0, integer(subroutines.blocks(kernel), "i32"), call)

    def decision(argument: int, element: str) -> Reg:
        value = w.load(pointers[argument], element, 0, 1)
        w.barrier()  # every thread has read it before any overwrites it
        return value

    def sequence(steps: Sequence[Any]) -> None:
        for step in steps:
            if isinstance(step, Run):
                run(step)
            elif isinstance(step, Choose):
                index = decision(step.selector, "i8" if step.is_pred else "i32")
                index = w.resize(w.binary("icmp eq", index, 0), "i32") if step.is_pred else index
                for number, branch in enumerate(step.branches):
                    with w.when(
                        w.binary("icmp uge" if number == len(step.branches) - 1 else "icmp eq", index, number)
                    ):
                        sequence(branch)
            elif step.predicate is None:
                w.loop(0, integer(step.trip_count, "i64"), lambda *_, body=step.body: sequence(body))
            else:
                again = w.fresh("again")
                w.do(f"br label %{again}")
                w.start(again)
                sequence(step.condition)
                with w.when(w.binary("icmp ne", decision(step.predicate, "i8"), 0), then_go_to=again):
                    sequence(step.body)

    sequence([description.loop])
    return subroutines.source(name, 1)
