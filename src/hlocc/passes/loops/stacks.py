"""Finds the `xs` and `ys` of a scan in its loop: arrays of which each trip reads or writes a slice of its own."""

from typing import NamedTuple

import numpy as np

from hlocc.ir import Instruction, ops
from hlocc.passes.loops.counting import values_by_trip
from hlocc.passes.loops.open_loop import OpenLoop
from hlocc.passes.loops.windows import Window

_UPDATES = ("dynamic-update-slice", "write-slot")


class Sweep(NamedTuple):
    """A window that moves along one axis of a stack."""

    axis: int
    size: int
    positions: np.ndarray  # where it starts in each trip

    def matches(self, other: "Sweep | None") -> bool:
        return other is not None and self[:2] == other[:2] and np.array_equal(self.positions, other.positions)


class Fill(NamedTuple):
    """State that the body never reads, and of which each trip writes another slice until all are written."""

    write: Instruction
    sweep: Sweep

    @property
    def value(self) -> Instruction:
        return self.write.operands[1]


def sweep_of(loop: OpenLoop, access: Instruction) -> Sweep | None:
    """Returns the places of a dynamic slice or update, if it is cut along one axis and they are known."""
    window = Window.of(access)
    if len(window.starts) != 1:
        return None
    [(axis, start)] = window.starts.items()
    if (values := values_by_trip(loop, start)) is None:
        return None
    last = access.operands[0].dims[axis] - window.sizes[axis]
    return Sweep(
        axis, window.sizes[axis], values.clip(0, min(last, start.dtype.integer_range[1])).astype(np.int64)
    )


def fills(loop: OpenLoop) -> dict[int, Fill]:
    """Returns the stacked results of a loop, by their numbers."""
    found = {}
    for number, writes in _unread_state(loop).items():
        sweep = sweep_of(loop, writes[0]) if len(writes) == 1 else None
        if (
            sweep
            and sweep.size == 1
            and np.array_equal(np.sort(sweep.positions), np.arange(writes[0].dims[sweep.axis]))
        ):
            found[number] = Fill(writes[0], sweep)
    return found


def overwritten_state(inst: Instruction) -> set[int]:
    """Returns the numbers of the operands whose values do not matter, since the loop replaces every element."""
    op = inst.op_as(ops.Loop)
    has_writes = any(x.opcode in _UPDATES for x in op.body.results)
    if not has_writes or op.trip_count is None or inst.has_side_effect():
        return set()
    loop, found = OpenLoop.of(op, inst.operands), set()
    for number, writes in _unread_state(loop).items():
        sweeps = [sweep for write in writes if (sweep := sweep_of(loop, write))]
        if sweeps:
            is_written = np.zeros(writes[0].dims[sweeps[0].axis], bool)
            for sweep in (sweep for sweep in sweeps if sweep.axis == sweeps[0].axis):
                is_written[np.add.outer(np.unique(sweep.positions), np.arange(sweep.size))] = True
            if is_written.all():
                found.add(number)
    return found


def _unread_state(loop: OpenLoop) -> dict[int, list[Instruction]]:
    """Returns the state that only passes through dynamic updates, with those."""
    users, found = loop.users(), {}
    for number in loop.changing:
        writes, value = [], loop.state[number]
        while len(users[value]) == 1 and (user := users[value][0]).opcode in _UPDATES:
            if value in user.operands[1:]:
                break
            writes.append(value := user)
        if writes and loop.trips and value is loop.updated[number] and len(users[value]) == 1:
            found[number] = writes
    return found
