"""Writes a plan whose buffers are assigned as thunks."""

from typing import NamedTuple

from hlocc.intmath import round_up
from hlocc.ir import Instruction
from hlocc.plan.spec import KernelSpec
from hlocc.plan.steps import Buffer, Copy, Launch, LibraryCall, Loop, Plan, Slot, Step, Switch, Wait
from hlocc.program import thunks as t
from hlocc.schedule.heap import packed_size, scratch_lifetimes


class Assignment(NamedTuple):
    """A program without its machine code."""

    thunks: tuple[t.Thunk, ...]
    specs: list[KernelSpec]  # of the kernels that the thunks number
    constants: bytes
    temp_bytes: int
    buffers: list[t.BufferReport]


def emit_thunks(plan: Plan) -> Assignment:
    emitter, lifetimes = _Emitter(), scratch_lifetimes(plan.steps)
    thunks = emitter.thunks(plan)
    reports = [
        t.BufferReport(
            emitter.slice(x.tenant.buffer), repr(x.tenant.shape), _origin(x.tenant.origin), x.first, x.last
        )
        for x in lifetimes.values()
    ]
    temp_bytes = packed_size({buffer: buffer.offset or 0 for buffer in lifetimes})
    return Assignment(thunks, list(emitter.kernels), bytes(emitter.constants), temp_bytes, reports)


def _origin(inst: Instruction) -> t.Origin:
    return t.Origin(inst.name, inst.opcode, str(inst.location or ""), inst)


class _Emitter:
    def __init__(self) -> None:
        self.kernels: dict[KernelSpec, int] = {}
        self.constants = bytearray()
        self._constant_offsets: dict[Buffer, int] = {}
        self._trips: dict[Plan, int] = {}  # the current one, of each body with slots

    def thunks(self, plan: Plan) -> tuple[t.Thunk, ...]:
        thunks: list[t.Thunk] = []
        for step in plan.steps:
            if isinstance(loop := step.work, Loop) and loop.body.has_slots:
                for trip in range(loop.trip_count or 0):
                    self._trips[loop.body] = trip
                    thunks += self.thunks(loop.body)
            elif not isinstance(step.work, Slot):
                thunks.append(self._thunk(step))
        return tuple(thunks)

    def slice(self, buffer: Buffer) -> t.Slice:
        if buffer.place:
            stack, slot, body = buffer.place
            allocation, offset, _ = self.slice(stack)
            return t.Slice(allocation, offset + slot.first + slot.stride * self._trips[body], buffer.size)
        if buffer.argument is not None:
            return t.Slice(t.FIRST_PARAMETER + buffer.argument, 0, buffer.size)
        if buffer.literal is None:
            return t.Slice(t.SCRATCH, buffer.offset or 0, buffer.size)
        if buffer not in self._constant_offsets:
            self._constant_offsets[buffer] = len(self.constants)
            self.constants += buffer.literal.array.tobytes().ljust(round_up(buffer.size, t.ALIGNMENT), b"\0")
        return t.Slice(t.CONSTANTS, self._constant_offsets[buffer], buffer.size)

    def _thunk(self, step: Step) -> t.Thunk:
        slices, origins = (
            tuple(self.slice(x.buffer) for x in step.arguments),
            tuple(map(_origin, step.origins)),
        )
        types = tuple(value.shape.dtype.name for value in step.writes)
        match step.work:
            case Launch(spec):
                kernel = self.kernels.setdefault(spec, len(self.kernels))
                return t.KernelThunk(kernel, slices, len(step.reads), origins, types)
            case LibraryCall(name, config):
                return t.LibraryThunk(name, config, slices, len(step.reads), origins, types)
            case Copy():
                return t.CopyThunk(*slices)
            case Loop(condition, body, None):
                return t.WhileThunk(
                    self.thunks(condition), self.slice(condition.results[0].buffer), self.thunks(body), None
                )
            case Loop(_, body, trip_count):
                return t.WhileThunk((), None, self.thunks(body), trip_count)
            case Switch(branches):
                return t.ConditionalThunk(slices[0], tuple(map(self.thunks, branches)))
            case Wait():  # a conditional with nothing to choose
                return t.ConditionalThunk(slices[0], ((),))
        raise AssertionError(f"{step.work} outlived `bufferize`")
