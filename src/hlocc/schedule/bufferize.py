"""Gives each tensor a buffer, and adds the copies that this leaves necessary.

A result is made where it must end up, and an update takes its base's buffer if the base dies there. Every other
tensor has a buffer of its own, so later passes see no false dependence between steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from hlocc.fusion.kernel import COLUMN, FusedKernel, Store
from hlocc.fusion.kernel import Buffer as KernelBuffer
from hlocc.ir import Literal, dtypes
from hlocc.loops import index as ix
from hlocc.loops.scalar import Node
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import (
    NOWHERE,
    Barrier,
    Buffer,
    Copy,
    Launch,
    Loop,
    Place,
    Plan,
    Slot,
    Step,
    Switch,
    Tensor,
)

# Overwriting a dying input makes a variant of the kernel, to be compiled, so a small one is left alone.
_MIN_OVERWRITTEN_BYTES = 1 << 22

_Constants = dict[tuple[Literal, bool], Buffer]  # by contents, and whether steps write it


def bufferize(plan: Plan) -> None:
    buffers = [
        Buffer(value.shape.nbytes, argument=n) for n, value in enumerate(plan.parameters + plan.results)
    ]
    parameters, results = buffers[: len(plan.parameters)], buffers[len(plan.parameters) :]
    for parameter, result in plan.donations.items():
        parameters[parameter] = results[result]
    _Scope(plan, parameters, results, {}).run()


def with_aliases(step: Step) -> Step:
    """The step, with a kernel that knows which of its arguments are both read and written."""
    shared = {value.buffer for value in step.reads} & {value.buffer for value in step.writes}
    if not (shared and isinstance(step.work, Launch) and isinstance(step.work.spec, LlvmKernel)):
        return step
    return replace(
        step, work=Launch(step.work.spec.with_aliases([x.buffer in shared for x in step.arguments]))
    )


def kernel_of(step: Step) -> LlvmKernel | None:
    """The kernel that does a launch's or a copy's work, if it is written in the kernel language."""
    if isinstance(step.work, Launch):
        return step.work.spec if isinstance(step.work.spec, LlvmKernel) else None
    if not isinstance(step.work, Copy):
        return None
    size = step.reads[0].shape.nbytes
    word = dtypes.unsigned(8 * gcd(size, 4))
    count = size // word.itemsize
    index = ix.variable(COLUMN, count)
    load, store = Node("load", word, (), 0, index), Store(1, index, 0)
    return FusedKernel((1, 1, count), (KernelBuffer(word, count),) * 2, (load,), (store,), (None,))


class _Scope:
    """One plan. Of the buffers that it is given, it may overwrite only its results' and expendable parameters'."""

    def __init__(
        self, plan: Plan, parameters: list[Buffer], results: Sequence[Buffer | None], constants: _Constants
    ) -> None:
        self.plan, self.results, self.constants = plan, results, constants
        self.steps: list[Step] = []
        for value, buffer in zip(plan.parameters, parameters):
            value.buffer = buffer
        self.tenant = {value.buffer: value for value in plan.parameters}
        kept = {buffer for value, buffer in zip(plan.results, results) if value.buffer is buffer}
        self.writable = {buffer for buffer in results if buffer and buffer not in kept}
        self.expendable = {plan.parameters[number] for number in plan.expendable}
        self.writable |= {value.buffer for value in self.expendable}
        self.wanted = {
            v: buffer for v, buffer in reversed([*zip(plan.results, results)]) if buffer in self.writable
        }
        self.slots = {s: self._slot_of(s, s.work) for s in plan.steps if isinstance(s.work, Slot)}
        self.work = [step for step in plan.steps if step not in self.slots]
        self.made = {value for step in self.work for value in step.writes}
        self.last_use = {value: n for n, step in enumerate(self.work) for value in step.inputs()}
        self.last_use.update(dict.fromkeys(plan.results, len(self.work)))
        for step, buffer in self.slots.items():
            if step.bases and step.reads[0] in self.made:
                self.wanted[step.reads[0]], self.last_use[step.reads[0]] = buffer, len(self.work)
                self.writable.add(buffer)
        # A chain of in-place updates starts in the buffer where it must end.
        for number in reversed(range(len(self.work))):
            for value in self.work[number].writes:
                if value in self.wanted and (earlier := self._replaced(value, number)):
                    self.wanted.setdefault(earlier, self.wanted[value])

    def run(self) -> None:
        # Slots come first and last, where they keep no launches apart.
        late = [step for step in self.slots if step.reads[0] in self.made]
        self._enter_slots([step for step in self.slots if step not in late])
        for number, step in enumerate(self.work):
            reads = [self._buffer(value) for value in step.reads]
            bases = {}
            for value in step.writes:
                value.buffer = self._choose(value, step, number)
                if value in step.bases:
                    bases[value] = self._moved(step.bases[value], value.buffer)
                self.tenant[value.buffer] = value
            self._enter(step, reads, [value.buffer for value in step.writes])
            if not isinstance(step.work, Barrier):
                self.steps.append(with_aliases(replace(step, bases=bases, overwrites={}, after=[])))
        self._enter_slots(late)
        self.plan.results = self._delivered()
        self.plan.steps = self.steps

    def _enter_slots(self, steps: list[Step]) -> None:
        for step in steps:
            [value], buffer = step.writes, self.slots[step]
            value.buffer = step.bases[value].buffer if step.bases else buffer
            reads = [self._moved(step.reads[0], buffer)] if step.bases else step.reads
            self.steps.append(replace(step, reads=reads, after=[]))

    def _slot_of(self, step: Step, slot: Slot) -> Buffer:
        [part], [stack] = (step.reads, step.bases.values()) if step.bases else (step.writes, step.reads)
        return Buffer(part.shape.nbytes, place=Place(self._buffer(stack), slot, self.plan))

    def _buffer(self, value: Tensor) -> Buffer:
        if value.buffer is NOWHERE:  # no step writes a constant or an empty array
            value.buffer = Buffer(value.shape.nbytes, literal=value.literal)
            if value.literal:
                value.buffer = self.constants.setdefault((value.literal, value.outlives_run), value.buffer)
        return value.buffer

    def _replaced(self, value: Tensor, number: int) -> Tensor | None:
        """A tensor that dies in this step, and whose buffer `value` does well to take."""
        step = self.work[number]
        if value in step.bases:
            base = step.bases[value]
            return base if self.last_use[base] == number and step.inputs().count(base) == 1 else None
        if value.shape.nbytes < _MIN_OVERWRITTEN_BYTES:
            return None
        dying = [v for v in step.overwrites.get(value, ()) if self.last_use[v] == number]
        # A parameter comes second, since its caller can free it if it is left alone.
        return next((v for pool in (self.made, self.expendable) for v in dying if v in pool), None)

    def _choose(self, value: Tensor, step: Step, number: int) -> Buffer:
        if value.outlives_run:
            return self._buffer(value)
        earlier, wanted = self._replaced(value, number), self.wanted.get(value)
        if wanted and not self._is_free(wanted, value, step, number):
            wanted = None
        may_inherit = earlier and earlier.buffer in self.writable and self.tenant[earlier.buffer] is earlier
        if earlier and may_inherit and (value in step.bases or not wanted):
            return earlier.buffer
        buffer = wanted or Buffer(value.shape.nbytes)
        self.writable.add(buffer)
        return buffer

    def _is_free(self, buffer: Buffer, value: Tensor, step: Step, number: int) -> bool:
        tenant = self.tenant.get(buffer)
        if tenant is None:
            return True
        last_use = self.last_use.get(tenant, -1)
        if last_use == number:
            return value not in step.bases and tenant in step.overwrites.get(value, ())
        return last_use < number and tenant not in step.writes

    def _moved(self, value: Tensor, buffer: Buffer) -> Tensor:
        """The tensor if it lies in this buffer, and otherwise a copy of it there."""
        if value.is_undefined:
            return replace(value, buffer=buffer)
        if self._buffer(value) is buffer:
            return value
        copy = Tensor(value.shape, value.origin, buffer=buffer)
        if buffer.size:
            self.steps.append(Step(Copy(), [value], [copy], []))
        return copy

    def _delivered(self) -> list[Tensor]:
        """The results, each in its buffer. One that the copy of another would overwrite is saved first."""
        moves = [
            (value, buffer or self._buffer(value)) for value, buffer in zip(self.plan.results, self.results)
        ]
        overwritten = {buffer for value, buffer in moves if self._buffer(value) is not buffer}
        saved: dict[Tensor, Tensor] = {}
        for value, buffer in moves:
            if value.buffer in overwritten and value.buffer is not buffer and value not in saved:
                saved[value] = self._moved(value, Buffer(value.shape.nbytes))
        return [self._moved(saved.get(value, value), buffer) for value, buffer in moves]

    def _enter(self, step: Step, reads: list[Buffer], writes: list[Buffer]) -> None:
        """Bufferizes the plans of a loop or a switch."""
        if isinstance(loop := step.work, Loop):
            fixed, carried = iter(reads), iter(writes)
            state = [
                next(carried if n in loop.body.donations else fixed) for n in range(len(loop.body.results))
            ]
            if loop.trip_count is None:
                _Scope(loop.condition, state, [None], self.constants).run()
            _Scope(loop.body, state, state, self.constants).run()
        elif isinstance(step.work, Switch):
            for branch in step.work.branches:
                fixed, donations = iter(reads[1:]), branch.donations
                given = [
                    writes[donations[n]] if n in donations else next(fixed)
                    for n in range(len(branch.parameters))
                ]
                _Scope(branch, given, writes, self.constants).run()
