"""Puts a whole loop inside one kernel, if its state falls into lanes that never read each other's.

An ensemble of ODEs, a scan over a batch, a binary search for many keys and a loop over a few scalars are such
loops. Each lane keeps its part of the state in registers from the first step to the last.
"""

from collections.abc import Container, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlocc.fusion.cost import REDUCTIONS, has_index_map
from hlocc.fusion.kernel import COLUMN, ROW, Buffer, FusedKernel, Store
from hlocc.interpreter import evaluate
from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.graph import post_order, users_of
from hlocc.ir.loop_state import changing_state
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates, Elements, Guard, distinct_origins, reduced_dims
from hlocc.loops.index import Index
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

_MAX_FIELDS = 48  # scalars of state in one lane
_MAX_NODES = 1000  # one kernel compiles on one core
_MAX_BUFFERS = 64
_MAX_COST = 2500
_MAX_SERIAL_COST = 500  # with lanes too few to fill a vector
_MAX_RECURSION = 64
_MAX_COUNTED = 1 << 16  # steps whose indices are worked out while compiling
_MAX_TRIPS = 1 << 30  # a kernel counts them in 32 bits
_TRIPS_AT_A_TIME = 1 << 14  # the host sees Ctrl-C only between kernels


class LaneLoop(NamedTuple):
    """A loop as one kernel. Without a trip count, that takes some steps and must be run until the loop ends."""

    kernel: FusedKernel
    reads: list[Instruction]  # given operands, and constants of the loop
    writes: list[int]  # places in the state
    updated: list[int]  # those of them that are written in slices, and keep some of their initial value
    private: list[int]  # those whose initial value only the lane that writes them reads
    computed: list[Instruction]  # for reports


class _Unfit(Exception):
    """The loop does not fall into these lanes."""


class _TooDeep(Exception):
    """Unwinds a long chain. Its arguments are an element that must be computed first."""


def as_lane_loop(
    loop: Instruction, operands: Sequence[Instruction], used: Container[int], target: Target
) -> LaneLoop | None:
    op = loop.op_as(ops.Loop)
    body = op.body
    instructions = body.instructions + (op.condition.instructions if op.trip_count is None else [])
    if loop.has_side_effect() or (op.trip_count or 0) > _MAX_TRIPS or len(instructions) > 2 * _MAX_NODES:
        return None
    if not all(map(_is_plain, instructions)):
        return None
    changing = changing_state(body)
    updates = slice_updates(op, changing)
    carried = [n for n in changing if n not in updates]
    shapes = [body.parameters[n].dims for n in carried] + [u[0].operands[1].dims for u in updates.values()]
    for lanes in _candidates(shapes):
        try:
            found = _Lanes(op, operands, lanes, carried).build(updates, used)
        except _Unfit:
            continue
        cost = sum(op_cost(node.op) for node in found.kernel.nodes)
        is_serial = prod(lanes.dims) < (target.wave_size if target.is_gpu else 4)
        return found if cost <= (_MAX_SERIAL_COST if is_serial else _MAX_COST) else None
    return None


def _is_plain(inst: Instruction) -> bool:
    if not all(leaf.size for leaf in inst.shape.leaves()):
        return False
    others = ("parameter", "constant", "tuple", "get-tuple-element", "barrier", *REDUCTIONS)
    return inst.opcode in others or has_index_map(inst)


def slice_updates(loop: ops.Loop, changing: list[int]) -> dict[int, list[Instruction]]:
    """The state that is written in slices and never read, as the outputs of a scan are, with its updates."""
    condition, body = loop.condition, loop.body
    users, tests = users_of(body), users_of(condition)
    found = {}
    for number in changing:
        chain, value = [], body.parameters[number]
        while len(users[value]) == 1 and (user := users[value][0]).opcode == "dynamic-update-slice":
            if value in user.operands[1:]:
                break
            chain.append(value := user)
        ends_there = body.results[number] is value and users[value] == [body.root]
        is_unread = ends_there and body.results.count(value) == 1 and not tests[condition.parameters[number]]
        if is_unread and len({update.operands[1].dims for update in chain}) == 1:
            found[number] = chain
    return found


class _LaneDims(NamedTuple):
    """Neighbouring dimensions that count the lanes. An array that lacks them is the same in every lane."""

    dims: tuple[int, ...]
    is_last: bool  # where an array has them twice

    def axes(self, dims: tuple[int, ...]) -> range:
        axes = [axis for axis, size in enumerate(dims) if size != 1]
        runs = [axes[first : first + len(self.dims)] for first in range(len(axes))] if self.dims else []
        found = [range(run[0], run[-1] + 1) for run in runs if tuple(dims[a] for a in run) == self.dims]
        return found[-1 if self.is_last else 0] if found else range(0)


def _candidates(shapes: list[tuple[int, ...]]) -> Iterator[_LaneDims]:
    """The most lanes first."""
    dims = tuple(size for size in max(shapes, key=prod, default=()) if size != 1)
    runs = [(first, end) for first in range(len(dims)) for end in range(first + 1, len(dims) + 1)]
    options = [_LaneDims(dims[first:end], first > 0) for first, end in runs] + [_LaneDims((), False)]
    for lanes in sorted(dict.fromkeys(options), key=lambda lanes: -prod(lanes.dims)):
        if sum(prod(s) // prod(s[a] for a in lanes.axes(s)) for s in shapes) <= _MAX_FIELDS:
            yield lanes


class _Lanes(Elements):
    """Builds what one lane computes, and gives up at the first read of another lane's state."""

    def __init__(
        self, loop: ops.Loop, operands: Sequence[Instruction], lanes: _LaneDims, carried: list[int]
    ) -> None:
        self.condition, self.body, self.trips = loop.condition, loop.body, loop.trip_count
        parts = self.condition, self.body
        self.members = {inst for part in parts for inst in part.instructions}
        super().__init__({*operands, *filter(_is_table, self.members)})
        self.operands, self.lanes, self.depth = operands, lanes, 0
        self.lane = ix.variable(COLUMN, prod(lanes.dims))
        self.numbers = {p: number for c in parts for number, p in enumerate(c.parameters)}
        self.fields: dict[int, list[int]] = {}
        for number in carried:
            x = operands[number]
            index = self.lane if lanes.axes(x.dims) else None
            self.fields[number] = [
                self.node("state", x.dtype, attr=len(self.nodes.items), index=index)
                for _ in self._places(x.dims)
            ]

    def _places(self, dims: tuple[int, ...]) -> list[Coordinates]:
        """The elements of an array that are this lane's."""
        axes = self.lanes.axes(dims)
        own = ix.split(self.lane, dims[axes.start : axes.stop])
        others = dims[: axes.start] + dims[axes.stop :]
        fields = (ix.split(Index((), field), others) for field in range(prod(others)))
        return [(*field[: axes.start], *own, *field[axes.start :]) for field in fields]

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        if len(self.nodes.items) > _MAX_NODES:
            raise _Unfit
        if (number := self.numbers.get(inst)) is not None:
            if number in self.fields:
                return self._state(number, coordinates)
            inst = self.operands[number]
        if _is_table(inst) and not (place := ix.join(coordinates, inst.dims)).terms:
            return self.constant(
                np.take(inst.op_as(ops.Constant).literal.array, place.offset, mode="clip"), inst.dtype
            )
        return super().at(inst, coordinates, guard)

    def compute(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        reduction = inst.operands[0] if inst.opcode == "get-tuple-element" else inst
        if reduction.opcode in REDUCTIONS and prod(reduced_dims(reduction)) > _MAX_FIELDS:
            raise _Unfit
        if self.depth >= _MAX_RECURSION and inst in self.members:
            raise _TooDeep(inst, coordinates, guard)
        self.depth += 1
        if not isinstance(inst.op, ops.GetTupleElement):
            value = super().compute(inst, coordinates, guard)
        elif reduction.opcode == "barrier":  # a lane's values are in registers, so there is no memory to save
            value = self.rounded(self.at(reduction.operands[inst.op.index], coordinates, guard))
        else:
            value = self.unrolled(reduction, coordinates, guard)[inst.op.index]
        self.depth -= 1
        return value

    def _deep(self, inst: Instruction, coordinates: Coordinates) -> int:
        """`at`, for a chain of any length."""
        pending: list[tuple[Instruction, Coordinates, Guard]] = [(inst, coordinates, None)]
        while pending:
            self.depth = 0
            try:
                value = self.at(*pending[-1])
                pending.pop()
            except _TooDeep as first:
                pending.append(first.args)
        return value

    def _state(self, number: int, at: Coordinates) -> int:
        dims, fields = self.operands[number].dims, self.fields[number]
        axes = self.lanes.axes(dims)
        own = ix.split(self.lane, dims[axes.start : axes.stop])
        if any(dims[axis] > 1 and at[axis] != mine for axis, mine in zip(axes, own)):
            raise _Unfit
        which = ix.join((*at[: axes.start], *at[axes.stop :]), dims[: axes.start] + dims[axes.stop :])
        (low, high), step = which.bounds(), which.step or 1
        possible = [n for n in range(len(fields)) if low <= n <= high and (n - which.offset) % step == 0]
        value = fields[possible[0] if possible else 0]
        for field in possible[1:]:
            is_it = self.node("within", dtypes.PRED, attr=1, index=which.plus(-field))
            value = self.node("select", self.operands[number].dtype, is_it, fields[field], value)
        return value

    def build(self, updates: dict[int, list[Instruction]], used: Container[int]) -> LaneLoop:
        places = {number: self._places(self.operands[number].dims) for number in self.fields}
        state = [field for fields in self.fields.values() for field in fields]
        after = [self._deep(self.body.results[n], at) for n in self.fields for at in places[n]]
        test = [] if self.trips is not None else [self._test(state, after, bool(updates))]
        slices = [store for n, chain in updates.items() for u in chain for store in self._slice(n, u)]
        starts = [self._deep(self.operands[n], at) for n in self.fields for at in places[n]]
        args = (*state, *starts, *map(self.rounded, after), *test)
        loop = self.node("loop", dtypes.TUPLE, *args, attr=_TRIPS_AT_A_TIME if test else self.trips)
        finals = []
        for n in (n for n in self.fields if n in used):
            for at, field in zip(places[n], self.fields[n]):
                result = self.node("result", self.operands[n].dtype, loop, attr=state.index(field))
                finals.append(Store(n, ix.join(at, self.operands[n].dims), result))
        reads, writes = list(self.inputs), sorted({store.buffer for store in slices + finals})
        if not writes or len(reads) + len(writes) > _MAX_BUFFERS:
            raise _Unfit
        kernel = FusedKernel(
            (1, 1, prod(self.lanes.dims)),
            tuple(Buffer(x.dtype, x.shape.size) for x in reads + [self.operands[n] for n in writes]),
            tuple(self.nodes.items),
            tuple(s._replace(buffer=len(reads) + writes.index(s.buffer)) for s in slices + finals),
            (None,) * len(slices) + (ROW,) * len(finals),
        )
        private = [n for n in self.fields if self.lanes.axes(self.operands[n].dims)]
        partial = [n for n, chain in updates.items() if not self._overwrites_all(chain)]
        return LaneLoop(kernel, reads, writes, partial, private, distinct_origins(self.computed))

    def _test(self, state: list[int], after: list[int], writes_slices: bool) -> int:
        """Whether this lane goes on."""
        wishes = self.condition.root
        while _keeps_any(wishes):
            wishes = wishes.operands[0]
        if wishes.shape.size == 1 or wishes.shape.size != prod(self.lanes.dims):
            return self._deep(self.condition.root, ())
        # Under `vmap`, a loop runs while any lane wants to, and the others keep their state.
        wants = self._deep(wishes, ix.split(self.lane, wishes.dims))
        nodes = [self.nodes.items[value] for value in after]
        waits = all(new.op == "select" and new.args[::2] == (wants, old) for old, new in zip(state, nodes))
        if not waits or writes_slices:
            raise _Unfit
        return wants

    def _overwrites_all(self, chain: list[Instruction]) -> bool:
        """Whether the steps write every slice, as those of a scan do."""
        whole, part = chain[0].dims, chain[0].operands[1].dims
        axes = [axis for axis, size in enumerate(whole) if part[axis] != size]
        if self.trips is None or self.trips > _MAX_COUNTED or len(axes) != 1 or part[axes[0]] != 1:
            return False
        places = [self._in_each_step(update.operands[2 + axes[0]], self.trips) for update in chain]
        known = [np.clip(place, 0, whole[axes[0]] - 1) for place in places if place is not None]
        return len(known) == len(places) and len(np.unique(known)) == whole[axes[0]]

    def _in_each_step(self, scalar: Instruction, trips: int) -> NDArray[np.integer] | None:
        """The values of a scalar that depends on the loop's counters alone, or else None."""
        values: dict[Instruction, NDArray[np.integer]] = {}
        for inst in post_order([scalar]):
            shape = Shape(inst.dtype, (trips,))
            if inst.dims or not (inst.dtype.is_integer or inst.dtype is dtypes.PRED):
                return None
            if isinstance(inst.op, ops.Constant):
                values[inst] = np.broadcast_to(inst.op.literal.array, shape.dims)
            elif inst.op.is_elementwise:
                operands = [build.parameter(0, Shape(x.dtype, shape.dims)) for x in inst.operands]
                step = Instruction(inst.op, shape, operands)
                values[inst] = evaluate(step, [values[x] for x in inst.operands])
            elif (counter := self._counter(inst)) is not None:
                values[inst] = (counter[0] + counter[1] * np.arange(trips)).astype(inst.dtype.numpy)
            else:
                return None
        return values[scalar]

    def _counter(self, inst: Instruction) -> tuple[int, int] | None:
        """The start and step of state that only has constants added to it."""
        if inst not in self.numbers or inst.dtype not in (dtypes.S32, dtypes.S64):
            return None
        number = self.numbers[inst]
        start, value, step = splat_value(self.operands[number]), self.body.results[number], 0
        while value.opcode == "add" and (added := splat_value(value.operands[1])) is not None:
            value, step = value.operands[0], step + int(added)
        return (int(start), step) if value is inst and start is not None and abs(step) < 1 << 31 else None

    def _slice(self, number: int, inst: Instruction) -> list[Store]:
        _, update, *starts = inst.operands
        if any(update.dims[axis] != inst.dims[axis] for axis in self.lanes.axes(update.dims)):
            raise _Unfit  # in another step, another lane could write the same place
        corner = [
            self.clamped(self._deep(start, ()), whole - size)
            for start, whole, size in zip(starts, inst.dims, update.dims)
        ]
        return [
            Store(number, ix.join([i.plus(c) for i, c in zip(at, corner)], inst.dims), self._deep(update, at))
            for at in self._places(update.dims)
        ]


def _keeps_any(inst: Instruction) -> bool:
    """Whether it holds a true element just if its operand does, as each part of a split `any` does."""
    match inst.op:
        case ops.Reduce(to_apply=combiner) if combiner_opcode(combiner) == "or":
            return inst.operands[0].dtype is dtypes.PRED and splat_value(inst.operands[1]) == 0
        case ops.Pad(low, high) if min(low + high, default=0) >= 0:
            return inst.dtype is dtypes.PRED and splat_value(inst.operands[1]) == 0
    return inst.opcode == "reshape"


def _is_table(inst: Instruction) -> bool:
    return inst.opcode == "constant" and inst.shape.size > 1
