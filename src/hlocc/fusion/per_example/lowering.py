"""Turns a region into the steps of one example."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod

from hlocc.fusion.cost import REDUCTIONS, has_index_map
from hlocc.fusion.kernel import Buffer, FusedKernel, Store
from hlocc.fusion.per_example.kernel import PerExampleKernel
from hlocc.fusion.per_example.memory import allocate
from hlocc.fusion.per_example.ops import batch_dims, is_routine, routine_of
from hlocc.fusion.per_example.ownership import (
    UNIFORM,
    Ownership,
    factors,
    is_table,
    terms_of,
    within,
    without,
)
from hlocc.fusion.per_example.steps import LOCAL, TERM, Call, Repeat, Slot, Stage, Step, Vote
from hlocc.fusion.stages import reduction_results, scatter_target
from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.loop_state import changing_state
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates, Elements, Guard, scalar_function
from hlocc.loops.index import Index
from hlocc.loops.scalar import SUMMED_PRODUCT, Reducer
from hlocc.passes.loops.stacks import overwritten_state

_MAX_DEPTH = 32  # of an expression, which bounds the recursion in `Elements`
_MAX_STAGED = 1024  # elements of an input that an example copies, since it reads them several times
_IN_EVERY_TRIP = 2  # times that a loop is taken to read an invariant: enough to have it stored


def lower_region(body: Computation, batch: int) -> tuple[PerExampleKernel, list[Instruction]] | None:
    """The kernel of a region and what it reads, parameters and constants. None if the examples mix."""
    ownership = Ownership(batch)
    for inst in body.instructions:
        is_part = inst.opcode in ("parameter", "tuple", "get-tuple-element")
        if inst.opcode not in ("parameter", "tuple") and not ownership.admit(inst) and not is_part:
            return None
    builder = _Builder(body, ownership)
    builder.add_all(body)
    inputs = list(builder.inputs)
    arrays = FusedKernel(
        (1, 1, batch),
        tuple(Buffer(x.dtype, x.shape.size) for x in (*inputs, *body.results)),
        tuple(builder.nodes.items),
        tuple(builder.written),
        (None,) * len(builder.written),
    )
    steps, slots = allocate(builder.steps, builder.slots, arrays.nodes)
    return PerExampleKernel(arrays, steps, slots), inputs


class _Storage:
    """The values that get a slot: those that would otherwise be computed or fetched more than once."""

    def __init__(self, body: Computation, ownership: Ownership) -> None:
        self.ownership, self.stored = ownership, set[Instruction]()
        self.reads: dict[Instruction, float] = defaultdict(float)  # of each element
        self._depths: dict[Instruction, int] = defaultdict(int)
        self._choose(body)

    def _choose(self, computation: Computation) -> None:
        ownership = self.ownership
        for result in computation.results:
            self.reads[result] += 1
        for inst in reversed(computation.instructions):
            if inst in ownership.same:
                repeats = _IN_EVERY_TRIP if inst.opcode == "parameter" else 1
                self._read(ownership.same[inst], self.reads[inst] * repeats, self._depths[inst])
            elif isinstance(inst.op, ops.Loop):
                if inst.op.trip_count is None:
                    self._choose(inst.op.condition)
                self._choose(inst.op.body)
                for number in changing_state(inst.op.body):
                    self._read(inst.operands[number], 1, 0)
            elif inst.opcode not in ("tuple", "get-tuple-element", "barrier"):
                self._choose_one(inst)

    def _choose_one(self, inst: Instruction) -> None:
        reads, depth = self.reads[inst], self._depths[inst] + 1
        is_repeated = reads > 1 and not inst.op.is_layout
        is_computed = inst in self.ownership.axes and bool(inst.operands)
        if is_computed and (not _is_expression(inst) or is_repeated or depth > _MAX_DEPTH):
            self.stored.add(inst)
            reads, depth = 1, 0
        is_apart = is_routine(inst) or inst.opcode in ("scatter", "dynamic-update-slice")
        evaluations = 0 if is_apart else inst.shape.leaves()[0].size * terms_of(inst)
        for operand in dict.fromkeys(inst.operands) if inst.op.is_elementwise else inst.operands:
            self._read(operand, reads * max(evaluations / operand.shape.size, 1), depth)

    def _read(self, inst: Instruction, times: float, depth: int) -> None:
        self.reads[inst] += times
        self._depths[inst] = max(self._depths[inst], depth)


def _is_expression(inst: Instruction) -> bool:
    return has_index_map(inst) and inst.opcode not in ("dynamic-update-slice", *REDUCTIONS)


class _Builder(Elements):
    """Adds the steps of each stored value. Every value has a slot of its own, until `allocate` merges them."""

    def __init__(self, body: Computation, ownership: Ownership) -> None:
        inputs = [*body.parameters, *filter(is_table, within(body.instructions))]
        super().__init__(set(inputs))
        self.inputs = {inst: number for number, inst in enumerate(inputs)}
        self.outputs = {inst: number for number, inst in enumerate(body.results, len(inputs))}
        self.body, self.ownership, self.storage = body, ownership, _Storage(body, ownership)
        self.slots: list[Slot] = []
        self.steps: list[Step] = []
        self.written: list[Store] = []
        self._outermost = self.steps
        self._axes: list[range] = []  # by slot, of the array that it holds a part of
        self._homes: dict[Instruction, int] = {}
        self._parts: dict[Instruction, dict[int, int]] = {}  # the slots of a tuple's arrays
        self._staged: dict[Instruction, int] = {}

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        inst = self.ownership.resolve(inst)
        if inst in self._homes:
            return self._load(self._homes[inst], coordinates)
        if inst in self.inputs and self.storage.reads[inst] > 1:
            axes = self.ownership.axes_of(inst)
            is_small = prod(without(inst.dims, axes)) <= _MAX_STAGED
            if axes and is_small and self.ownership.is_own(inst.dims, axes, coordinates):
                return self._load(self._stage_input(inst, axes), coordinates)
        return super().at(inst, coordinates, guard)

    def _stage_input(self, inst: Instruction, axes: range) -> int:
        if inst not in self._staged:
            slot = self._staged[inst] = self._slot(inst.shape, axes)
            size, at = self.ownership.place(inst.dims, axes)
            self._outermost.append(Stage(size, (self._store(slot, at, super().at(inst, at)),)))
        return self._staged[inst]

    # Slots

    def _slot(self, shape: Shape, axes: range, *, in_memory: bool = False) -> int:
        dims = without(shape.dims, axes)
        self.slots.append(Slot(shape.dtype, dims, not axes, prod(dims) == 1 and not in_memory))
        self._axes.append(axes)
        return len(self.slots) - 1

    def _index(self, slot: int, at: Coordinates) -> Index:
        axes = self._axes[slot]
        return ix.join([*at[: axes.start], *at[axes.stop :]], self.slots[slot].padded_dims)

    def _load(self, slot: int, at: Coordinates) -> int:
        return self.node(LOCAL, self.slots[slot].dtype, attr=slot, index=self._index(slot, at))

    def _store(self, slot: int, at: Coordinates, value: int) -> Store:
        return Store(slot, self._index(slot, at), self.rounded(value))

    def _copy(self, inst: Instruction, axes: range, *, in_memory: bool = False) -> int:
        """A new slot that holds a value."""
        slot = self._slot(inst.shape, axes, in_memory=in_memory)
        size, at = self.ownership.place(inst.dims, axes)
        self.steps.append(Stage(size, (self._store(slot, at, self.at(inst, at)),)))
        return slot

    @contextmanager
    def _into(self, steps: list[Step]) -> Iterator[None]:
        outer, self.steps = self.steps, steps
        yield
        self.steps = outer

    # Steps

    def add_all(self, computation: Computation, writes: Mapping[Instruction, int] = {}) -> None:
        """`writes` are updates of the kernel's results, with the buffer of each."""
        for inst in computation.instructions:
            if inst in writes:
                self._write_slice(inst, writes[inst])
            elif isinstance(inst.op, ops.Loop):
                self._add_loop(inst, inst.op)
            elif isinstance(inst.op, ops.GetTupleElement):
                if (slot := self._parts.get(inst.operands[0], {}).get(inst.op.index)) is not None:
                    self._homes[inst] = slot
                elif inst not in self.ownership.same:
                    continue  # the loop has written it
            elif inst in self.storage.stored:
                slots = self._add_stored(inst, self.ownership.axes[inst])
                if inst.shape.is_tuple:
                    self._parts[inst] = dict(enumerate(slots))
                else:
                    [self._homes[inst]] = slots
            if inst in self.outputs:
                self._write_whole(inst, self.outputs[inst], self.ownership.axes_of(inst))

    def _add_stored(self, inst: Instruction, axes: range) -> Sequence[int]:
        if is_routine(inst):
            return self._add_call(inst, axes)
        if inst.opcode in ("dynamic-update-slice", "scatter") and self._updates_in_place(inst, axes):
            return [self._add_update(inst, axes)]
        results = inst.shape.leaves()
        slots = [self._slot(x, axes) for x in results]
        size, at = self.ownership.place(results[0].dims, axes)
        terms = terms_of(inst) if inst.opcode in ("dot", *REDUCTIONS) else 0
        if inst in self.ownership.votes:
            [wishes, _] = inst.operands
            self.steps.append(Vote(self.at(wishes, ix.split(self.ownership.example, wishes.dims)), slots[0]))
            return slots
        if inst.opcode == "dot":
            values = [self._product(inst, at, terms)]
        else:
            values = reduction_results(self, inst, at, terms) if terms else [self.compute(inst, at)]
        self.steps.append(
            Stage(size, tuple(self._store(slot, at, x) for slot, x in zip(slots, values)), terms)
        )
        return slots

    def _product(self, dot: Instruction, at: Coordinates, terms: int) -> int:
        dtype = dtypes.F64 if dot.dtype is dtypes.F64 else dtypes.F32
        pair = (
            self.converted(self.rounded(x), dtype) for x in factors(self, dot, at, ix.variable(TERM, terms))
        )
        term = self.node("multiply", dtype, *pair, attr=SUMMED_PRODUCT)
        reducer = Reducer(scalar_function(build.combiner("add", dtype)))
        total = self.node("reduce", dtypes.TUPLE, term, self.constant(0, dtype), attr=reducer)
        return self.converted(self.node("result", dtype, total, attr=0), dot.dtype)

    def _add_call(self, inst: Instruction, axes: range) -> list[int]:
        routine = routine_of(inst)
        updated, others = inst.operands[: routine.updated], inst.operands[routine.updated :]
        results = [self._copy(x, axes, in_memory=True) for x in updated]
        results += [self._slot(x, axes, in_memory=True) for x in inst.shape.leaves()[len(updated) :]]
        reads = []
        for operand in others:
            slot = self._homes.get(self.ownership.resolve(operand))
            is_usable = slot is not None and self._axes[slot] == axes and not self.slots[slot].is_register
            reads.append(
                slot if slot is not None and is_usable else self._copy(operand, axes, in_memory=True)
            )
        self.steps.append(Call(routine, (*results, *reads), len(batch_dims(inst)) - len(axes)))
        return results

    def _updates_in_place(self, inst: Instruction, axes: range) -> bool:
        return inst.opcode == "scatter" or all(inst.operands[1].dims[a] == inst.dims[a] for a in axes)

    def _add_update(self, inst: Instruction, axes: range) -> int:
        slot = self._copy(inst.operands[0], axes, in_memory=True)
        if isinstance(inst.op, ops.Scatter):
            update = inst.operands[2]
            size, at = self.ownership.place(update.dims, self.ownership.axes_of(update))
            target, store = scatter_target(self, inst, at)
            store = store._replace(buffer=slot, index=self._index(slot, target))
        else:
            size, target, value = self._slice(inst, axes)
            store = self._store(slot, target, value)
        self.steps.append(Stage(size, (store,), is_update=True, is_serial=inst.opcode == "scatter"))
        return slot

    def _slice(self, inst: Instruction, axes: range) -> tuple[int, list[Index], int]:
        """How many elements a dynamic update writes for an example, and the place and value of one."""
        _, update, *starts = inst.operands
        size, at = self.ownership.place(update.dims, axes)
        corner = self.window_start(starts, inst.dims, update.dims)
        return size, [i.plus(start) for i, start in zip(at, corner)], self.at(update, at)

    def _add_loop(self, inst: Instruction, loop: ops.Loop) -> None:
        fills, ownership = self.ownership.fills[inst], self.ownership
        writes = self._start_fills(inst, fills) if fills else {}
        state = {}
        for number in (n for n in changing_state(loop.body) if n not in fills):
            parameter = loop.body.parameters[number]
            axes = ownership.axes[parameter]
            self._homes[parameter] = self._slot(parameter.shape, axes)
            after = self._slot(parameter.shape, axes)
            state[number] = self._copy(inst.operands[number], axes), self._homes[parameter], after
        condition, body, test = list[Step](), list[Step](), None
        if loop.trip_count is None:
            with self._into(condition):
                self.add_all(loop.condition)
                test = self.at(loop.condition.root, ())
        with self._into(body):
            self.add_all(loop.body, writes)
            # All of the new state is made before any of the old is overwritten.
            fresh = {n: self._copy(loop.body.results[n], self._axes[slots[0]]) for n, slots in state.items()}
            for number, (_, _, after) in state.items():
                size, at = ownership.place(inst.operands[number].dims, self._axes[after])
                self.steps.append(Stage(size, (self._store(after, at, self._load(fresh[number], at)),)))
        self.steps.append(Repeat(tuple(body), loop.trip_count, tuple(condition), test, tuple(state.values())))
        self._parts[inst] = {number: after for number, (_, _, after) in state.items()}

    # Results

    def _start_fills(self, loop: Instruction, fills: dict[int, list[Instruction]]) -> dict[Instruction, int]:
        """Writes the initial values that matter, and gives the buffer of each update whose result is read."""
        overwritten, writes = overwritten_state(loop), dict[Instruction, int]()
        for result, buffer in self.outputs.items():
            if result.operands == (loop,) and (number := result.op_as(ops.GetTupleElement).index) in fills:
                writes |= dict.fromkeys(fills[number], buffer)
                if number not in overwritten:
                    axes = self.ownership.axes_of(fills[number][0].operands[1])
                    self._write_whole(loop.operands[number], buffer, axes)
        return writes

    def _write_whole(self, inst: Instruction, buffer: int, axes: range = UNIFORM) -> None:
        size, at = self.ownership.place(inst.dims, axes)
        self._write(size, Store(buffer, ix.join(at, inst.dims), self.at(inst, at)))

    def _write_slice(self, inst: Instruction, buffer: int) -> None:
        size, target, value = self._slice(inst, self.ownership.axes_of(inst.operands[1]))
        self._write(size, Store(buffer, ix.join(target, inst.dims), value))

    def _write(self, size: int, store: Store) -> None:
        self.written.append(store)
        self.steps.append(Stage(size, (store,), is_output=True))
