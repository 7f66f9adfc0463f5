"""Several kernels in one launch: a tree of `Parallel`, `Sequence`, `Repeat` and `Choose` over calls of them.

With a `Parallel` at the root, each call has blocks of its own: that is horizontal fusion. Any other tree is a
persistent kernel, in which one GPU block runs all blocks of each call in turn, with barriers in place of launches.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

from hlocc.dsl import KernelBuilder, Ref, Value
from hlocc.dsl.builder import Subroutine
from hlocc.ir import DType
from hlocc.ir.dtypes import U8, U32, U64
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Launch, Step


@dataclass(frozen=True)
class Call:
    kernel: int  # in the composite's `kernels`
    arguments: tuple[int, ...]  # among the composite's, which the pieces of its workspace follow


@dataclass(frozen=True)
class Parallel:
    """No call writes what another reads or writes."""

    calls: tuple[Call, ...]


@dataclass(frozen=True)
class Sequence:
    members: tuple["Tree", ...]


@dataclass(frozen=True)
class Repeat:
    """Runs the body `trip_count` times, or else while the condition leaves the argument `predicate` true."""

    body: Sequence
    trip_count: int = 0
    condition: Sequence = Sequence(())
    predicate: int | None = None


@dataclass(frozen=True)
class Choose:
    """A pred picks the first of two branches when true. An index out of range picks the last."""

    selector: int
    is_pred: bool
    branches: tuple[Sequence, ...]


Tree = Parallel | Sequence | Repeat | Choose


@dataclass(frozen=True)
class CompositeKernel(LlvmKernel):
    kernels: tuple[LlvmKernel, ...]  # all different
    root: Tree
    reads: int
    writes: int
    aliased: tuple[int, ...] = ()
    workspace: tuple[int, ...] = ()  # the offsets in the last argument of what lives only inside the launch

    @property
    def copies(self) -> int:
        """How many runs of one kernel it is, which then share their code through `k.copies`; or else 0."""
        return len(self.root.calls) if isinstance(self.root, Parallel) and len(self.kernels) == 1 else 0

    def with_aliases(self, shared: list[bool]) -> Self:
        if not (copies := self.copies):
            return replace(self, aliased=tuple(n for n, is_shared in enumerate(shared) if is_shared))
        in_any_copy = [any(shared[first : first + copies]) for first in range(0, len(shared), copies)]
        return replace(self, kernels=(self.kernels[0].with_aliases(in_any_copy),))

    def build(self, k: KernelBuilder) -> None:
        if self.copies:
            k.copies = self.copies
            self.kernels[0].build(k)
            return
        arguments = k.arguments([U8] * self.reads, [U8] * self.writes, aliased=self.aliased, align=1)
        arguments += [arguments[-1].at(offset) for offset in self.workspace]
        emitter = _Emitter(k, [k.subroutine(kernel.build) for kernel in self.kernels], arguments)
        if isinstance(self.root, Parallel):
            emitter.side_by_side(self.root)
        else:
            with k.grid(1):
                emitter.in_one_block(self.root)


@dataclass
class _Emitter:
    k: KernelBuilder
    subroutines: list[Subroutine]
    arguments: list[Ref]

    def side_by_side(self, parallel: Parallel) -> None:
        counts = [self.subroutines[call.kernel].blocks for call in parallel.calls]
        with self.k.grid(sum(counts)) as block:
            for call, first, count in zip(parallel.calls, accumulate(counts, initial=0), counts):
                with self.k.when(block - first < count):
                    self._call(call, block - first)

    def in_one_block(self, tree: Tree) -> None:
        k = self.k
        match tree:
            case Parallel(calls):
                for call in calls:
                    self._every_block(call)
            case Sequence(members):
                for member in members:
                    self.in_one_block(member)
            case Repeat(body, trip_count, condition, predicate):
                with k.range(k.constant(trip_count, U64)) if predicate is None else k.loop():
                    if predicate is not None:
                        self.in_one_block(condition)
                        k.leave_unless(self._decision(predicate, U8) != 0)
                    self.in_one_block(body)
            case Choose(selector, is_pred, (*others, last)):
                index = (
                    (self._decision(selector, U8) == 0).to(U32) if is_pred else self._decision(selector, U32)
                )
                for number, branch in enumerate(others):
                    with k.when(index == number):
                        self.in_one_block(branch)
                with k.when(index >= len(others)):
                    self.in_one_block(last)

    def _every_block(self, call: Call) -> None:
        blocks = self.subroutines[call.kernel].blocks
        if blocks == 1:
            self._call(call, self.k.constant(0))
            self.k.barrier()
            return
        with self.k.range(blocks) as block:
            self._call(call, block)
            self.k.barrier()

    def _call(self, call: Call, block: Value) -> None:
        self.k.call(self.subroutines[call.kernel], [self.arguments[n] for n in call.arguments], block)

    def _decision(self, argument: int, dtype: DType) -> Value:
        value = self.arguments[argument].viewed_as(dtype)[0]
        self.k.barrier()  # every thread has read it before any overwrites it
        return value


def in_parallel(steps: list[Step], kernels: list[LlvmKernel]) -> Step:
    """One launch for independent steps, each of which runs its one of `kernels`."""
    numbers: dict[LlvmKernel, int] = {}
    chosen = [numbers.setdefault(kernel, len(numbers)) for kernel in kernels]
    slots = [(member, n) for member, step in enumerate(steps) for n in range(len(step.arguments))]
    if len(numbers) == 1:
        slots.sort(key=lambda slot: slot[1])  # the order that `k.copies` expects
    else:
        slots.sort(key=lambda slot: slot[1] >= len(steps[slot[0]].reads))
    place = {slot: number for number, slot in enumerate(slots)}
    calls = tuple(
        Call(chosen[member], tuple(place[member, n] for n in range(len(step.arguments))))
        for member, step in enumerate(steps)
    )
    tensors = [steps[member].arguments[n] for member, n in slots]
    count = sum(len(step.reads) for step in steps)
    reads, writes = tensors[:count], tensors[count:]
    spec = CompositeKernel(tuple(numbers), Parallel(calls), len(reads), len(writes))
    merged = Step(Launch(spec), reads, writes, [origin for step in steps for origin in step.origins])
    times_read = Counter(reads)
    for step in steps:
        merged.bases |= step.bases
        merged.overwrites |= {
            v: [x for x in safe if times_read[x] == 1] for v, safe in step.overwrites.items()
        }
    return merged
