"""Buffer assignment: decides where each value lives, and writes the thunks.

Steps get times in one sequence, those inside loops and branches too. Whatever a loop uses from outside is
live for the whole loop, so scratch memory can be packed once, for the whole program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hlocc.fusion.kernel import FusedKernel
from hlocc.ir import Instruction, Literal
from hlocc.plan.steps import Barrier, Launch, LibraryCall, Loop, Plan, Step, Switch, Tensor
from hlocc.program import thunks as t
from hlocc.schedule import bundles
from hlocc.schedule.heap import Block, aligned, pack
from hlocc.schedule.order import schedule
from hlocc.schedule.pacing import paced
from hlocc.schedule.resident import with_resident_loops

# Bytes from which a kernel overwrites a dying input. That makes a variant of the kernel, to be compiled.
_LARGE = 1 << 22

Pending = Callable[[], t.Thunk]  # a thunk that can be written once the offsets are known


class Assignment(NamedTuple):
    thunks: tuple[t.Thunk, ...]
    descriptions: list[Any]  # of the kernels that the thunks number
    constants: bytes
    temp_bytes: int
    buffers: list[t.BufferReport]


def assign(plan: Plan, donations: dict[int, int]) -> Assignment:
    sizes = [value.shape.nbytes for value in plan.parameters + plan.results]
    blocks = [Block(size, allocation=t.FIRST_PARAMETER + number) for number, size in enumerate(sizes)]
    parameters, results = blocks[: len(plan.parameters)], blocks[len(plan.parameters) :]
    for parameter, result in donations.items():
        parameters[parameter] = results[result]
    memory = _Memory()
    pending = _Scope(memory, plan, parameters, results).run()
    temp_bytes = pack(list(memory.scratch), _lingering if plan.allows_bundles else lambda _: 0)
    reports = [
        t.BufferReport(block.slice(), repr(value.shape), _origin(value.origin), block.first, block.last)
        for block, value in memory.scratch.items()
    ]
    thunks, descriptions = _written(pending), list(memory.kernels)
    if plan.allows_resident_loops:
        thunks = paced(thunks, descriptions)
        thunks, descriptions = with_resident_loops(thunks, descriptions)
    if plan.allows_bundles:
        thunks, descriptions, temp_bytes = bundles.with_bundles(thunks, descriptions, temp_bytes)
    return Assignment(thunks, descriptions, bytes(memory.constant_bytes), temp_bytes, reports)


def _lingering(block: Block) -> int:
    """If the next step reused a small value's memory, it could not share a launch with the value's reader."""
    return bundles.FARTHEST_MOVE // 2 if block.size <= bundles.LARGEST_BYTES else 0


def _origin(inst: Instruction) -> t.Origin:
    return t.Origin(inst.name, inst.opcode, str(inst.location or ""), inst)


def _written(pending: list[Pending]) -> tuple[t.Thunk, ...]:
    return tuple(thunk() for thunk in pending)


class _Memory:
    """What all computations of a program share."""

    def __init__(self) -> None:
        self.time = 0
        self.scratch: dict[Block, Tensor] = {}
        self.kernels: dict[Any, int] = {}
        self.constant_bytes = bytearray()
        self._constants: dict[tuple[Literal, bool], Block] = {}

    def temporary(self, value: Tensor) -> Block:
        block = Block(value.shape.nbytes, self.time, self.time)
        self.scratch[block] = value
        return block

    def constant(self, literal: Literal, is_written: bool) -> Block:
        key = literal, is_written
        if key not in self._constants:
            data = literal.array.tobytes()
            self._constants[key] = Block(len(data), allocation=t.CONSTANTS, offset=len(self.constant_bytes))
            self.constant_bytes += data.ljust(aligned(len(data)), b"\0")
        return self._constants[key]


class _Scope:
    """One computation. It may overwrite the blocks of its results, and no other block that it is given."""

    def __init__(
        self, memory: _Memory, plan: Plan, parameters: list[Block], results: Sequence[Block | None]
    ) -> None:
        self.memory, self.plan, self.results = memory, plan, results
        self.pending: list[Pending] = []
        self.home = dict(zip(plan.parameters, parameters))
        self.tenant = {block: value for value, block in self.home.items()}
        kept = {block for value, block in zip(plan.results, results) if self.home.get(value) is block}
        self.writable = {block for block in results if block and block not in kept}
        wanted = {
            v: block for v, block in reversed(list(zip(plan.results, results))) if block in self.writable
        }
        self.steps = schedule(
            plan, {v: self.tenant[block] for v, block in wanted.items() if block in self.tenant}
        )
        self.last_use = {value: n for n, step in enumerate(self.steps) for value in step.inputs()}
        self.last_use.update(dict.fromkeys(plan.results, len(self.steps)))
        self.made = {value for step in self.steps for value in step.writes}
        # A chain of in-place updates starts in the block where it must end.
        for number in reversed(range(len(self.steps))):
            for value in self.steps[number].writes:
                if value in wanted and (earlier := self._replaced(value, number)):
                    wanted.setdefault(earlier, wanted[value])
        self.wanted = wanted

    def run(self) -> list[Pending]:
        for number, step in enumerate(self.steps):
            self.memory.time += 1
            reads = [self.block(value) for value in step.reads]
            writes = [self._place(value, step, number) for value in step.writes]
            self._emit(step, reads, writes)
            for block in reads + writes:
                block.last = self.memory.time
        self._deliver()
        return self.pending

    def block(self, value: Tensor) -> Block:
        if value not in self.home:  # no step writes a constant or an empty array
            self.home[value] = (
                self.memory.constant(value.literal, value.outlives_run) if value.literal else Block(0)
            )
        self.home[value].last = self.memory.time
        return self.home[value]

    def _replaced(self, value: Tensor, number: int) -> Tensor | None:
        """A value that dies in this step, and whose memory `value` does well to take."""
        step = self.steps[number]
        if value in step.bases:
            base = step.bases[value]
            return base if self.last_use[base] == number and step.inputs().count(base) == 1 else None
        is_large = value.shape.nbytes >= _LARGE
        dying = (v for v in step.overwrites.get(value, ()) if is_large and self.last_use[v] == number)
        return next((v for v in dying if v in self.made), None)

    def _place(self, value: Tensor, step: Step, number: int) -> Block:
        if value.outlives_run:
            return self.block(value)
        earlier, block = self._replaced(value, number), self.wanted.get(value)
        is_free = block is not None and self._is_free(block, value, step, number)
        inherits = (
            earlier and self.block(earlier) in self.writable and self.tenant[self.block(earlier)] is earlier
        )
        if earlier and inherits and (value in step.bases or not is_free):
            block = self.block(earlier)
        elif block is None or not is_free:
            block = self.memory.temporary(value)
            self.writable.add(block)
        if value in step.bases and self.block(step.bases[value]) is not block:
            self._copy(self.block(step.bases[value]), block)
        self.home[value], self.tenant[block] = block, value
        return block

    def _is_free(self, block: Block, value: Tensor, step: Step, number: int) -> bool:
        tenant = self.tenant.get(block)
        if tenant is None:
            return True
        last_use = self.last_use.get(tenant, -1)
        if last_use == number:
            return value not in step.bases and tenant in step.overwrites.get(value, ())
        return last_use < number and tenant not in step.writes

    def _copy(self, source: Block, destination: Block) -> None:
        source.last = destination.last = self.memory.time
        if source.size:
            self.pending.append(lambda: t.CopyThunk(source.slice(), destination.slice()))

    def _deliver(self) -> None:
        """Copies the results that are not yet in their blocks, first saving any that a copy would overwrite."""
        self.memory.time += 1
        sources = [self.block(value) for value in self.plan.results]
        moves = [
            (v, source, block)
            for v, source, block in zip(self.plan.results, sources, self.results)
            if block and source is not block
        ]
        overwritten = {block for _, _, block in moves}
        saved: dict[Block, Block] = {}
        for value, source, _ in moves:
            if source in overwritten and source not in saved:
                saved[source] = self.memory.temporary(value)
                self._copy(source, saved[source])
        for _, source, block in moves:
            self._copy(saved.get(source, source), block)

    def _emit(self, step: Step, reads: list[Block], writes: list[Block]) -> None:
        work = step.work
        if isinstance(work, Barrier):
            return
        if isinstance(work, Loop):
            self._emit_loop(work, reads, writes)
            return
        if isinstance(work, Switch):
            only_read = iter(reads[1:])
            given = [next(only_read) if result is None else writes[result] for result in work.updated]
            branches = [_Scope(self.memory, branch, given, writes).run() for branch in work.branches]
            self.pending.append(lambda: t.ConditionalThunk(reads[0].slice(), tuple(map(_written, branches))))
            return
        blocks = reads + writes
        facts = len(reads), tuple(map(_origin, step.origins)), tuple(v.shape.dtype.name for v in step.writes)
        if isinstance(work, LibraryCall):
            self.pending.append(
                lambda: t.LibraryThunk(work.name, work.config, tuple(b.slice() for b in blocks), *facts)
            )
        else:
            kernel = self._kernel_number(work, reads, writes)
            self.pending.append(lambda: t.KernelThunk(kernel, tuple(b.slice() for b in blocks), *facts))

    def _kernel_number(self, launch: Launch, reads: list[Block], writes: list[Block]) -> int:
        description, shared = launch.description, set(reads) & set(writes)
        if shared and isinstance(description, FusedKernel):
            description = description.with_aliases([block in shared for block in reads + writes])
        return self.memory.kernels.setdefault(description, len(self.memory.kernels))

    def _emit_loop(self, loop: Loop, reads: list[Block], writes: list[Block]) -> None:
        fixed, changing = iter(reads), iter(writes)
        state = [
            next(fixed if old is new else changing)
            for old, new in zip(loop.body.parameters, loop.body.results)
        ]
        condition: list[Pending] = []
        predicate = None
        if loop.trip_count is None:
            scope = _Scope(self.memory, loop.condition, state, [None])
            condition, predicate = scope.run(), scope.block(loop.condition.results[0])
        body = _Scope(self.memory, loop.body, state, state).run()
        self.pending.append(
            lambda: t.WhileThunk(
                _written(condition), predicate.slice() if predicate else None, _written(body), loop.trip_count
            )
        )
