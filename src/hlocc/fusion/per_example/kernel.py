"""The spec and the code of a per-example kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from hlocc.dsl import (
    Condition,
    Integer,
    KernelBuilder,
    Ref,
    Value,
    apply_function,
    minimum,
    register_type,
    select,
    unravel,
)
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.reductions import Reduction, Reductions
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import FusedKernel, Store, needs_of
from hlocc.fusion.per_example.steps import EXAMPLE, LOCAL, Call, Repeat, Slot, Stage, Step, Vote
from hlocc.fusion.per_example.team import MIN_SHARED_TERMS, LocalArray, Team
from hlocc.intmath import ceil_div, previous_power_of_two
from hlocc.ir.dtypes import U8, U32
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, reachable
from hlocc.passes.op_costs import op_cost
from hlocc.plan.spec import LlvmKernel

MAX_EXAMPLE_BYTES = 40 << 10  # every GPU has this much LDS for a block
_THREADS = 64
_MAX_STACK_BYTES = 128 << 10
_WORD, _WIDEST_ELEMENT = 4, 8  # bytes


@dataclass(frozen=True)
class PerExampleKernel(LlvmKernel):
    """Takes each example through the steps. `arrays` has the arguments, the nodes and the stores to results."""

    arrays: FusedKernel
    steps: tuple[Step, ...]
    slots: tuple[Slot, ...]
    team_size: int = 1

    @property
    def batch(self) -> int:
        return self.arrays.domain[EXAMPLE]

    @property
    def example_bytes(self) -> int:
        return max((slot.offset + slot.nbytes for slot in self.slots if not slot.is_register), default=0)

    @property
    def _reads_gaps(self) -> bool:
        """Whether a load may take what no step writes: under a pad, or where LLVM reads bytes as whole words."""
        has_bytes = any(slot.dtype.itemsize < _WORD and not slot.is_register for slot in self.slots)
        return has_bytes or any(node.op == "within" for node in self.arrays.nodes)

    def build(self, k: KernelBuilder) -> None:
        (self._build_for_gpu if k.target.is_gpu else self._build_for_cpu)(k)

    def _build_for_gpu(self, k: KernelBuilder) -> None:
        size = self.team_size
        # Neighbouring examples start in banks of their own.
        unit = min(size, k.target.wave_size) * max(
            [_WORD, *(slot.dtype.itemsize for slot in self.slots if not slot.is_register)]
        )
        pitch = (ceil_div(self.example_bytes, unit) | 1) * unit
        choices = (k.required_threads or max(_THREADS, size), max(k.target.wave_size, size))
        threads = next((n for n in choices if n // size * pitch <= MAX_EXAMPLE_BYTES), choices[-1])
        teams = threads // size
        with launch(k, self.arrays, ceil_div(self.batch, teams), threads) as frame:
            own = frame.variable(k.thread // size, teams)
            example, exists = frame.clamped(own.plus(frame.block, teams), self.batch)
            memory = k.shared(U8, teams * pitch).at(k.thread // size * pitch)
            team = Team(k, size, k.thread % size) if size > 1 else Team(k)
            if self._reads_gaps:
                for word in team.each(0, pitch // _WORD, cost=1):
                    memory.viewed_as(U32)[word] = 0
                team.sync()
            _Emitter(self, frame, team, memory, example, exists, lanes=1).run(self.steps)

    def _build_for_cpu(self, k: KernelBuilder) -> None:
        """The last vector is moved back to end with the batch, so a few examples run twice."""
        nbytes = max(self.example_bytes, _WIDEST_ELEMENT)
        lanes = previous_power_of_two(min(k.target.vector_bytes // 4, self.batch, _MAX_STACK_BYTES // nbytes))
        vectors = ceil_div(self.batch, lanes)
        with launch(k, self.arrays, vectors) as frame:
            example, _ = frame.clamped(frame.block.times(lanes), self.batch - lanes + 1)
            _Emitter(self, frame, Team(k), k.stack(U8, nbytes * lanes), example, True, lanes).run(self.steps)


class _Emitter:
    def __init__(
        self,
        spec: PerExampleKernel,
        frame: Frame,
        team: Team,
        memory: Ref,
        example: Index,
        exists: Condition,
        lanes: int,
    ) -> None:
        self.k, self.frame, self.team, self.lanes = frame.k, frame, team, lanes
        self.nodes, self.slots, self.memory = spec.arrays.nodes, spec.slots, memory
        self.example, self.exists = example, exists
        frame.stepwise = frozenset()  # the lanes of a vector are examples, which have nothing in common
        self.registers = {
            slot.offset: self.k.var(self.k.undefined(register_type(slot.dtype), self._lanes(slot)))
            for slot in spec.slots
            if slot.is_register
        }

    def _lanes(self, slot: Slot) -> int:
        return 1 if slot.is_uniform else self.lanes

    def array(self, slot: Slot) -> LocalArray:
        memory = self.memory.at(slot.offset * self.lanes).viewed_as(slot.dtype)
        return LocalArray(memory, slot.dims, slot.strides, self._lanes(slot))

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Stage():
                    self._stage(step)
                case Vote(wish, slot):
                    [wants] = _Point(self).evaluate([wish])
                    self.registers[self.slots[slot].offset].value = self.team.anywhere(wants)
                    self.team.sync()
                case Call():
                    self._call(step)
                case Repeat():
                    self._repeat(step)

    def _call(self, call: Call) -> None:
        arrays = [self.array(self.slots[slot]) for slot in call.slots]
        dims = arrays[0].dims[: call.batch_rank]
        if prod(dims) == 1:
            call.routine.run(self.team, [array.part([0] * len(dims)) for array in arrays])
            return
        with self.k.range(prod(dims)) as number:
            call.routine.run(self.team, [array.part(unravel(number, *dims[1:])) for array in arrays])

    def _repeat(self, loop: Repeat) -> None:
        with self.k.loop() if loop.trips is None else self.k.range(loop.trips):
            if loop.test is not None:
                self.run(loop.condition)
                self.k.leave_unless(_Point(self).evaluate([loop.test])[0])
                self.team.sync()
            self.run(loop.body)
        self.team.sync()

    def _stage(self, stage: Stage) -> None:
        needed = [self.nodes[number] for number in reachable(self.nodes, needs_of(stage.stores))]
        cost = sum(self.lanes if node.op == "load" else op_cost(node.op) for node in needed)
        in_registers = not stage.is_output and self.slots[stage.stores[0].buffer].is_register
        if stage.terms:
            self._reduce(stage, max(cost, 1), in_registers)
        else:
            for element in self._elements(stage, cost + self.lanes * stage.is_output + 1, in_registers):
                self._store(stage, element)
        reads_memory = any(node.op == LOCAL and not self.slots[node.buffer].is_register for node in needed)
        if reads_memory or not in_registers:
            self.team.sync()

    def _elements(self, stage: Stage, cost: int, in_registers: bool) -> Iterator[Integer]:
        """Every thread computes a scalar for itself."""
        if in_registers:
            return iter([0])
        team = Team(self.k, active=self.team.is_first) if stage.is_serial else self.team
        return team.each(0, stage.size, cost)

    def _reduce(self, stage: Stage, cost: int, in_registers: bool) -> None:
        reductions, k = Reductions([_reduction(self.nodes, stage.stores)]), self.k
        lanes = self._lanes(self.slots[stage.stores[0].buffer])
        if in_registers:
            shares = iter([(0, self.team if stage.terms >= MIN_SHARED_TERMS else Team(k))])
        else:
            shares = self.team.deal(0, stage.size, stage.terms)  # type: ignore[assignment]
        for element, group in shares:
            at = self.index(element, stage.size)
            totals = k.vars([x.splat(lanes) for x in _Point(self, at).evaluate(reductions.inits)])
            for term in group.each(0, stage.terms, cost):
                terms = _Point(self, at, self.index(term, stage.terms)).evaluate(reductions.terms)
                totals.values = reductions.accumulate(totals.values, [x.splat(lanes) for x in terms])
            results = group.reduce(totals.values, reductions.combine)
            if group.size > 1 and reductions.members[0].function.opcode is None:
                # If the combiner is not commutative, the threads have different results.
                results = [k.shuffle(x, k.lane & -group.size) for x in results]
            with k.when(in_registers or group.is_first):
                self._store(stage, element, reductions.results(results))

    def index(self, position: Integer, extent: int) -> Index:
        return self.frame.variable(position, extent) if isinstance(position, Value) else Index((), position)

    def _store(self, stage: Stage, element: Integer, known: Mapping[int, Value] = {}) -> None:
        at = self.index(element, stage.size)
        if stage.is_output:
            self._write(stage.stores[0], at)
            return
        point = _Point(self, at, known=known)
        point.evaluate(needs_of(stage.stores))
        for store in stage.stores:
            slot, value = self.slots[store.buffer], point.values[store.value]
            if slot.is_register:
                self.registers[slot.offset].value = value.splat(self._lanes(slot))
                continue
            array, offset = self.array(slot), point.compute(point.located(store.index))
            if store.combiner:
                [value] = apply_function(store.combiner, [array.load(offset), value])
            if store.guard is not None:
                value = select(point.values[store.guard], value, array.load(offset))
            array.store(offset, value)

    def _write(self, store: Store, at: Index) -> None:
        """The first example writes what is the same in all."""
        if store.index.stride(EXAMPLE) != 0:
            write([_Point(self, at)], [store], self.exists)
        else:
            write([_Point(self, at, lanes=1)], [store], self.exists & (self.frame.compute(self.example) == 0))


def _reduction(nodes: Sequence[Node], stores: Sequence[Store]) -> Reduction:
    found = reachable(nodes, needs_of(stores))
    [node] = (nodes[number] for number in found if nodes[number].op == "reduce")
    results = {number: nodes[number].position for number in found if nodes[number].op == "result"}
    count, term = len(node.args) // 2, nodes[node.args[0]]
    factors = term.args if term.is_summed_product else ()
    return Reduction(node.args[:count], node.args[count:], node.reducer.function, results, factors, run=1)


class _Point(Point):
    """A point that also loads from slots."""

    def __init__(
        self,
        emitter: _Emitter,
        element: Index = ix.ZERO,
        term: Index = ix.ZERO,
        known: Mapping[int, Value] = {},
        lanes: int | None = None,
    ) -> None:
        super().__init__(emitter.frame, (element, term, emitter.example), lanes or emitter.lanes, known)
        self.emitter = emitter

    def _node(self, node: Node) -> Value:
        if node.op != LOCAL:
            return super()._node(node)
        slot, index = self.emitter.slots[node.buffer], self.located(node.index)
        if slot.is_register:
            return self.emitter.registers[slot.offset].value
        offset = self.compute(index)
        if not ix.is_within(index, slot.extent):  # under a pad or a concatenate, which does not use the value
            offset = minimum(offset, slot.extent - 1)
        return self.emitter.array(slot).load(offset)
