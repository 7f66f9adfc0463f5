"""Finds the axes that count the examples in each array, and proves that no example reads another's elements.

An array without such axes is uniform, and each example computes all of it. What is in memory before the kernel
starts may be read anywhere, and so may views of it.
"""

from collections.abc import Iterator, Sequence
from math import prod

from hlocc.fusion.cost import REDUCTIONS, has_index_map
from hlocc.fusion.lane_loops import slice_updates
from hlocc.fusion.per_example.ops import batch_dims, is_routine
from hlocc.fusion.per_example.steps import ELEMENT, EXAMPLE, TERM
from hlocc.fusion.stages import scatter_target
from hlocc.ir import Computation, Instruction, dtypes, ops
from hlocc.ir.loop_state import changing_state
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.ir.shape import other_axes
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates, Elements, Guard, reduced_dims
from hlocc.loops.index import Index
from hlocc.passes.op_costs import op_cost

UNIFORM = range(0)
_MAX_GENERATED_OPS = 16
_MAX_LOCAL_FILL = 64  # elements of one example


def batch_runs(dims: Sequence[int], batch: int) -> list[range]:
    """The runs of neighbouring axes that could count the examples."""
    axes = [axis for axis, size in enumerate(dims) if size > 1]
    runs = (range(first, last + 1) for first in axes for last in axes if first <= last)
    return [run for run in runs if prod(dims[run.start : run.stop]) == batch]


def without(values: Sequence[int], axes: range) -> tuple[int, ...]:
    return (*values[: axes.start], *values[axes.stop :])


def terms_of(inst: Instruction) -> int:
    """How many terms each result of a reduction or product has."""
    if isinstance(inst.op, ops.Dot):
        return prod(inst.operands[0].dims[axis] for axis in inst.op.lhs_contracting_dims)
    return prod(reduced_dims(inst)) if inst.opcode in REDUCTIONS else 1


def factors(e: Elements, dot: Instruction, at: Coordinates, term: Index) -> list[int]:
    """The two factors of one term of a product."""
    op, (lhs, rhs) = dot.op_as(ops.Dot), dot.operands
    summed = ix.split(term, tuple(lhs.dims[axis] for axis in op.lhs_contracting_dims))
    free, found = iter(at[len(op.lhs_batch_dims) :]), []
    sides = (
        (lhs, op.lhs_batch_dims, op.lhs_contracting_dims),
        (rhs, op.rhs_batch_dims, op.rhs_contracting_dims),
    )
    for x, batch, contracting in sides:
        place = dict(zip(batch, at)) | dict(zip(contracting, summed))
        place.update(zip(other_axes(x.shape.rank, batch, contracting), free))
        found.append(e.at(x, [place[axis] for axis in sorted(place)]))
    return found


def is_vote(inst: Instruction) -> bool:
    """Whether it is the `any` of a whole array."""
    if not isinstance(inst.op, ops.Reduce) or inst.dtype is not dtypes.PRED or inst.dims:
        return False
    return combiner_opcode(inst.op.to_apply) == "or" and splat_value(inst.operands[1]) == 0


def within(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """The instructions, and all that the loops among them run."""
    for inst in instructions:
        yield inst
        if isinstance(inst.op, ops.Loop):
            yield from within(inst.op.body.instructions)
            yield from within(inst.op.condition.instructions if inst.op.trip_count is None else [])


def is_supported(inst: Instruction) -> bool:
    """Whether a per-example kernel has code for the op."""
    if inst.has_side_effect() or not all(x.size for y in (inst, *inst.operands) for x in y.shape.leaves()):
        return False
    if isinstance(inst.op, ops.Loop):
        parts = inst.op.body, inst.op.condition
        others = ("parameter", "constant", "tuple", "barrier")
        return all(x.opcode in others or is_supported(x) for part in parts for x in part.instructions)
    if inst.opcode == "dot":
        return all(x.dtype.is_float and not x.dtype.is_narrow for x in (inst, *inst.operands))
    if inst.opcode == "scatter":
        return not inst.shape.is_tuple
    return inst.opcode in ("get-tuple-element", *REDUCTIONS) or has_index_map(inst) or is_routine(inst)


class Ownership:
    """What is known of the instructions that have been admitted, in order, for one size of batch."""

    def __init__(self, batch: int) -> None:
        self.batch, self.example = batch, ix.variable(EXAMPLE, batch)
        self.axes: dict[Instruction, range] = {}  # of a tuple: those of each of its arrays
        self.free: set[Instruction] = set()  # computed wherever they are read, from what is in memory
        self.same: dict[Instruction, Instruction] = {}  # other names of a value, as a loop's invariants are
        self.votes: set[Instruction] = set()
        # By loop and number: state that goes straight to memory, as a scan's results do, with its updates.
        self.fills: dict[Instruction, dict[int, list[Instruction]]] = {}
        self._generated: dict[Instruction, int] = {}  # from constants alone, by so many ops

    def resolve(self, inst: Instruction) -> Instruction:
        while inst in self.same:
            inst = self.same[inst]
        return inst

    def place(self, dims: tuple[int, ...], axes: range) -> tuple[int, list[Index]]:
        """How many elements of an array are an example's own, and the coordinates of one of them."""
        size = prod(without(dims, axes))
        own = ix.split(ix.variable(ELEMENT, size), without(dims, axes))
        example = ix.split(self.example, dims[axes.start : axes.stop])
        return size, [*own[: axes.start], *example, *own[axes.start :]]

    def is_own(self, dims: tuple[int, ...], axes: range, at: Coordinates) -> bool:
        part = slice(axes.start, axes.stop)
        return not axes or ix.join(at[part], dims[part]) == self.example

    def axes_of(self, inst: Instruction) -> range:
        """Those that it has, or for a value that may be read anywhere the likeliest."""
        known = self.axes.get(self.resolve(inst))
        return next(iter(batch_runs(inst.dims, self.batch)), UNIFORM) if known is None else known

    def admit(self, inst: Instruction, *, is_outermost: bool = True) -> bool:
        """Whether the examples can compute a supported instruction by themselves."""
        if isinstance(inst.op, ops.Loop):
            return self._admit_loop(inst, inst.op, is_outermost)
        if isinstance(inst.op, ops.GetTupleElement):
            return self._admit_part(inst, inst.op.index)
        if self._is_free(inst):
            self.free.add(inst)
            return True
        axes = next((axes for axes in self._candidates(inst) if self._reads_own(inst, axes)), None)
        if axes is not None:
            self.axes[inst] = axes
        return axes is not None

    def _is_free(self, inst: Instruction) -> bool:
        operands = [*map(self.resolve, inst.operands)]
        is_cheap = inst.op.is_elementwise and op_cost(inst.opcode) == 1
        if is_cheap or inst.op.is_layout or not operands:
            count = 1 + sum(self._generated.get(x, _MAX_GENERATED_OPS) for x in operands)
            if count <= _MAX_GENERATED_OPS:
                self._generated[inst] = count
                return True
        return inst.op.is_layout and operands[0] not in self.axes

    def _candidates(self, inst: Instruction) -> Iterator[range]:
        yield from batch_runs(
            batch_dims(inst) if is_routine(inst) else inst.shape.leaves()[0].dims, self.batch
        )
        yield UNIFORM

    def _reads_own(self, inst: Instruction, axes: range) -> bool:
        owned = [self.axes[x] for x in map(self.resolve, inst.operands) if self.axes.get(x)]
        if inst.op.is_elementwise or is_routine(inst):
            return all(other == axes for other in owned)
        if not owned and inst.opcode != "scatter":
            return True
        reads, (_, at) = _Reads(self), self.place(inst.shape.leaves()[0].dims, axes)
        if inst.opcode == "scatter":
            base, _, update = inst.operands
            if bool(axes) != bool(self.axes_of(update)):
                return False
            _, source = self.place(update.dims, self.axes_of(update))
            reads.at(base, at)
            return self.is_own(inst.dims, axes, scatter_target(reads, inst, source)[0]) and reads.are_own
        term = ix.variable(TERM, terms_of(inst))
        if inst.opcode == "dot":
            factors(reads, inst, at, term)
        elif inst.opcode in REDUCTIONS:
            reads.reduced_inputs(inst, at, term, None)
        else:
            reads.compute(inst, at)
        return reads.are_own

    def _admit_part(self, inst: Instruction, number: int) -> bool:
        [whole] = inst.operands
        if whole not in self.axes or number in self.fills.get(whole, ()):
            return False
        if not isinstance(whole.op, ops.Loop):
            self.axes[inst] = self.axes[whole]
        elif number in changing_state(whole.op.body):
            self.axes[inst] = self.axes[whole.op.body.parameters[number]]
        else:
            self.same[inst] = whole.operands[number]
        return True

    def _admit_loop(self, inst: Instruction, loop: ops.Loop, is_outermost: bool) -> bool:
        self._forget(loop.body)
        self._forget(loop.condition)
        changing, parameters = changing_state(loop.body), loop.body.parameters
        updates = slice_updates(loop, changing) if is_outermost else {}
        fills = {n: chain for n, chain in updates.items() if self._is_large(chain)}
        for number, (parameter, start) in enumerate(zip(parameters, inst.operands)):
            self.same[loop.condition.parameters[number]] = parameter
            if number not in changing:
                self.same[parameter] = start
            elif number not in fills:
                self.axes[parameter] = self.axes_of(start)
                if not self.axes[parameter] and batch_runs(start.dims, self.batch):
                    return False
        writes = {update for chain in fills.values() for update in chain}
        if not self._admit_all([x for x in loop.body.instructions if x not in writes]):
            return False
        if loop.trip_count is None:
            self.votes.update(filter(self._counts_examples, loop.condition.instructions))
            if not self._admit_all(loop.condition.instructions):
                return False
        kept = ((loop.body.results[n], self.axes[parameters[n]]) for n in changing if n not in fills)
        if not all(self._fits(result, axes) for result, axes in kept):
            return False
        if not all(self._fills_own(inst.operands[n], chain) for n, chain in fills.items()):
            return False
        self.axes[inst], self.fills[inst] = UNIFORM, fills
        return True

    def _forget(self, computation: Computation) -> None:
        """Two loops may have one body."""
        for inst in computation.instructions:
            for table in self.axes, self.same, self._generated:
                table.pop(inst, None)
            self.free.discard(inst)

    def _counts_examples(self, inst: Instruction) -> bool:
        return is_vote(inst) and inst.operands[0].shape.size == self.batch > 1

    def _admit_all(self, instructions: list[Instruction]) -> bool:
        for inst in instructions:
            if inst in self.votes:
                self.axes[inst] = UNIFORM
            elif isinstance(inst.op, ops.GetTupleElement) and inst.operands[0].opcode == "barrier":
                self.same[inst] = inst.operands[0].operands[inst.op.index]
            elif inst.opcode in ("parameter", "tuple", "barrier") or is_table(inst):
                continue
            elif not self.admit(inst, is_outermost=False):
                return False
        return True

    def _fits(self, value: Instruction, axes: range) -> bool:
        """Whether each example has all that it needs to copy a value into an array with these axes."""
        return self.axes.get(self.resolve(value), UNIFORM) in (UNIFORM, axes)

    def _is_large(self, updates: list[Instruction]) -> bool:
        examples = self.batch if batch_runs(updates[0].dims, self.batch) else 1
        return updates[0].shape.size > _MAX_LOCAL_FILL * examples

    def _fills_own(self, start: Instruction, updates: list[Instruction]) -> bool:
        axes = self.axes_of(updates[0].operands[1])
        is_whole = all(start.dims[axis] == updates[0].operands[1].dims[axis] for axis in axes)
        return is_whole and all(self._fits(x, axes) for x in (start, *(u.operands[1] for u in updates)))


def is_table(inst: Instruction) -> bool:
    return inst.opcode == "constant" and inst.shape.size > 1


class _Reads(Elements):
    """Notes whether an instruction reads only an example's own elements of its operands."""

    def __init__(self, ownership: Ownership) -> None:
        super().__init__(())
        self.ownership, self.are_own = ownership, True

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        axes = self.ownership.axes.get(self.ownership.resolve(inst), UNIFORM)
        self.are_own &= self.ownership.is_own(inst.dims, axes, coordinates)
        if (number := splat_value(inst)) is not None:
            return self.constant(number, inst.dtype)
        return self.node("load", inst.dtype, attr=len(self.nodes.items))
