"""Work that the threads of a GPU block share, and that a CPU does in a loop."""

from collections.abc import Callable, Sequence

from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.writer import Operand, Reg, Writer, integer


class Team:
    def __init__(self, w: Writer, threads: int) -> None:
        self.w, self.gpu = w, w if isinstance(w, GpuWriter) else None
        self.threads = threads if self.gpu else 1

    def array(self, element: str, count: int) -> Reg:
        """In LDS or on the stack."""
        return (self.gpu.shared_array if self.gpu else self.w.stack_array)(element, count)

    def each(
        self,
        begin: Operand,
        end: Operand,
        body: Callable[[Reg, list[Reg]], Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
        step: int = 1,
    ) -> list[Reg]:
        """A loop of i32 whose steps are dealt out. Each thread has its own `carried` values."""
        start = begin if isinstance(begin, Reg) else integer(int(begin), "i32")
        if self.gpu:
            start = self.w.binary("add", start, self.w.binary("mul", self.gpu.thread_id(), step))
        return self.w.loop(start, end, body, carried, step * self.threads)

    def meet(self) -> None:
        if self.gpu:
            self.gpu.barrier()

    def is_first(self) -> Reg | None:
        return self.w.binary("icmp eq", self.gpu.thread_id(), 0) if self.gpu else None
