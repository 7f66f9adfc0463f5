"""A barrier between the blocks of a GPU kernel. Using one makes the kernel's launch cooperative."""

from hlocc.dsl.atomics import atomic_add
from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.ref import Ref
from hlocc.dsl.value import Value
from hlocc.ir.dtypes import U32


class GridBarrier:
    """Joins the `blocks` that share a `counter`, which is a u32 that starts as zero.

    Each block calls `arrive` and then `wait`, and may do other work between the two. After `wait`, every thread
    sees what all of them wrote before `arrive`. Arrays that carry such data must be declared as aliased.
    """

    def __init__(self, k: KernelBuilder, counter: Ref, blocks: int) -> None:
        self._k, self._counter, self._blocks = k, counter, blocks
        self._vendor, self._arrivals = BY_VENDOR[k.target.vendor], k.var(k.constant(0))
        k.is_cooperative |= blocks > 1

    def arrive(self) -> None:
        k = self._k
        k.barrier()
        if self._blocks > 1:
            self._arrivals.value += self._blocks
            with k.when(k.is_first_thread):
                self._counter.writer.statement(f"fence {self._vendor.device_scope} release")
                atomic_add(self._counter, k.constant(1))

    def wait(self) -> None:
        k, writer = self._k, self._counter.writer
        if self._blocks == 1:
            return
        expected = self._arrivals.value
        with k.when(k.is_first_thread), k.loop():
            for line in self._vendor.pause:
                writer.statement(line)
            load = f"load atomic i32, {self._counter.pointer} {self._vendor.device_scope} acquire, align 4"
            k.leave_unless((Value(writer, writer.effect(load), U32) - expected).signed < 0)
        k.barrier()
