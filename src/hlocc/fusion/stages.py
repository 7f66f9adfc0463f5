"""A stage computes one stored instruction, from other stored values. Kernels are groups of stages."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from hlocc.fusion.cost import MIN_TILED_SIDE, MIN_TILED_SIZE, REDUCTIONS, is_unrolled
from hlocc.fusion.kernel import Store
from hlocc.ir import DType, Instruction, build, dtypes, ops
from hlocc.ir.match import combiner_opcode, identity_of
from hlocc.ir.shape import other_axes
from hlocc.loops import index as ix
from hlocc.loops.elements import (
    Coordinates,
    Elements,
    Guard,
    kept_minor_size,
    paired_coordinates,
    reduced_dims,
    scalar_function,
)
from hlocc.loops.index import Index
from hlocc.loops.precision import as_term
from hlocc.loops.scalar import Comparison, Node, Reducer
from hlocc.passes.split_reductions import MAX_INTERLEAVED
from hlocc.passes.strips import as_strips
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

OUTPUT, STEP = range(2)  # a stage's variables: the flat position of a result, and the step of its reduction
_MIN_COLUMNS = 8


@dataclass(frozen=True)
class Body:
    """The scalar code of a stage. Loads number the stage's inputs, and stores its outputs."""

    size: int
    steps: int  # 0 without a reduction
    columns: int  # for a reduction that strides over rows of this many results; else 0
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    record: int = 1  # neighbouring results that each of a reduction's `size` points computes
    run: int = 1  # neighbouring `columns` that are steps of one result, as the channels of a group are

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Computed once, since every stage of a kind looks its body up."""
        return hash((self.size, self.steps, self.nodes, self.stores))

    @property
    def elements(self) -> int:
        return self.size * self.record * max(self.steps, 1)

    @cached_property
    def loads(self) -> list[tuple[int, Index]]:
        """The input and the index of each."""
        return [(x.buffer, x.index) for x in self.nodes if x.op == "load" and x.index is not None]

    @cached_property
    def is_large_transpose(self) -> bool:
        """Whether it has no reduction, and reads a large array across that array's rows."""
        if self.steps or self.size < MIN_TILED_SIZE:
            return False
        return any(_is_across_rows(index) for _, index in self.loads)


@lru_cache(maxsize=1 << 12)
def _is_across_rows(index: Index) -> bool:
    long = [d for d in index.digits() if d.atom.kind == ix.VARIABLE and d.size >= MIN_TILED_SIDE]
    is_strided = any(digit.unit == 1 and digit.stride >= MIN_TILED_SIDE for digit in long)
    return is_strided and any(digit.stride == 1 for digit in long)


@dataclass(eq=False)
class Stage:
    origin: Instruction
    kind: int  # equal for stages with the same code and shapes
    body: Body
    inputs: list[Tensor]
    outputs: list[Tensor]
    bases: list[Tensor]  # what the outputs hold before an in-place update
    fuses: bool
    fused: list[Instruction]  # into the origin, for reports


def lower(e: Elements, inst: Instruction, target: Target, *, in_place: bool, normalizes: bool) -> Body:
    """The body of the stage that computes an instruction.

    A reduction that `normalizes` keeps to its rows, however they lie in memory, to share a kernel with their users.
    """
    steps, columns, record, run = 0, 0, 1, 1
    if inst.opcode == "scatter":
        size, stores = _scatter(e, inst)
    elif in_place:
        size, stores = _update_slice(e, inst)
    elif inst.opcode in REDUCTIONS and not is_unrolled(inst):
        steps, columns, record = prod(reduced_dims(inst)), *_orientation(inst)
        size = inst.shape.leaves()[0].size // record
        places = [ix.variable(OUTPUT, size).times(record).plus(n) for n in range(record)]
        stores = [store for place in places for store in _reduction(e, inst, place, steps)]
        if (strips := as_strips(inst, target)) and strips.run > 1:
            columns, run = strips.columns, strips.run
        elif not (columns or normalizes) and record == 1 and _reads_across_results(e, inst, size):
            columns = inst.shape.leaves()[0].dims[-1]
    else:
        result = inst.shape.leaves()[0]
        size, flat = result.size, ix.variable(OUTPUT, result.size)
        at = ix.split(flat, result.dims)
        values = e.unrolled(inst, at, None) if inst.shape.is_tuple else [e.compute(inst, at)]
        stores = [Store(number, flat, value) for number, value in enumerate(values)]
    return Body(size, steps, columns, tuple(e.nodes.items), tuple(stores), record, run)


def _orientation(inst: Instruction) -> tuple[int, int]:
    """Body.columns, and how many neighbouring results one row computes together, as the x, y, z of a point."""
    minor = kept_minor_size(inst)
    if isinstance(inst.op, ops.ReduceWindow) and minor <= MAX_INTERLEAVED:
        # Windows that overlap much are best read as their results lie, one offset at a time.
        sizes = zip(inst.shape.leaves()[0].dims, inst.op.window)
        count, window = next((n, w) for n, w in reversed(list(sizes)) if w.size > 1)
        if count * minor >= _MIN_COLUMNS and window.stride <= 2:
            return count * minor, 1
    return (minor, 1) if minor > MAX_INTERLEAVED else (0, minor)


def _reads_across_results(e: Elements, inst: Instruction, size: int) -> bool:
    """Whether what looks like a row lies in memory as a column, behind a transpose."""
    width = inst.shape.leaves()[0].dims[-1] if size > 1 else 1
    if width < _MIN_COLUMNS:
        return False
    output = ix.variable(OUTPUT, width).plus(ix.variable(STEP + 1, size // width), width)
    at = output, ix.variable(STEP, prod(reduced_dims(inst)))
    inputs, votes = list(e.inputs), 0
    for node in e.nodes.items:
        if node.op == "load" and node.index is not None and (stride := node.index.stride(STEP)):
            is_across = ix.substitute(node.index, at).stride(OUTPUT) == 1 and abs(stride) >= _MIN_COLUMNS
            votes += inputs[node.buffer].shape.nbytes * (1 if is_across else -1)
    return votes > 0


def _reduction(e: Elements, inst: Instruction, flat: Index, steps: int) -> list[Store]:
    values = reduction_results(e, inst, ix.split(flat, inst.shape.leaves()[0].dims), steps)
    return [Store(number, flat, value) for number, value in enumerate(values)]


def reduction_results(e: Elements, inst: Instruction, at: Coordinates, steps: int) -> list[int]:
    """The nodes of one element of each result, by way of a `reduce` node."""
    results, combiner = inst.shape.leaves(), inst.op_as(ops.Reduction).to_apply
    values = e.reduced_inputs(inst, at, ix.variable(STEP, steps), None)
    inits = [e.element(init, ix.ZERO) for init in inst.operands[len(results) :]]
    opcode = combiner_opcode(combiner)
    if opcode is None:
        values = [e.converted(value, result.dtype) for value, result in zip(values, results)]
        total = e.node("reduce", dtypes.TUPLE, *values, *inits, attr=Reducer(scalar_function(combiner)))
        return [e.node("result", r.dtype, total, attr=n) for n, r in enumerate(results)]
    # Partial results start from the identity, so that the initial value counts once.
    dtype = dtypes.F32 if results[0].dtype in (dtypes.F16, dtypes.BF16) else results[0].dtype
    identity = e.constant(identity_of(opcode, dtype), dtype)
    term = e.converted(values[0], dtype)
    term = as_term(e.nodes, term) if opcode == "add" else term
    total = e.node("reduce", dtypes.TUPLE, term, identity, attr=_reducer(opcode, dtype))
    total = e.node("result", dtype, total, attr=0)
    if inits[0] != e.constant(identity_of(opcode, results[0].dtype), results[0].dtype):
        total = e.node(opcode, dtype, e.converted(inits[0], dtype), total)
    return [e.converted(total, results[0].dtype)]


@lru_cache
def _reducer(opcode: str, dtype: DType) -> Reducer:
    return Reducer(scalar_function(build.combiner(opcode, dtype)))


def _update_slice(e: Elements, inst: Instruction) -> tuple[int, list[Store]]:
    _, update, *starts = inst.operands
    flat = ix.variable(OUTPUT, update.shape.size)
    corner = e.window_start(starts, inst.dims, update.dims)
    place = [i.plus(start) for i, start in zip(ix.split(flat, update.dims), corner)]
    return update.shape.size, [Store(0, ix.join(place, inst.dims), e.element(update, flat))]


def _scatter(e: Elements, inst: Instruction) -> tuple[int, list[Store]]:
    update = inst.operands[2]
    at = ix.split(ix.variable(OUTPUT, update.shape.size), update.dims)
    return update.shape.size, [scatter_target(e, inst, at)[1]]


def scatter_target(e: Elements, inst: Instruction, at: Coordinates) -> tuple[list[Index], Store]:
    """Where one update of one operand goes, and its store. As in XLA, a window that is partly outside is dropped."""
    (x, indices, update), op = inst.operands, inst.op_as(ops.Scatter)
    window_axes = op.update_window_dims
    batch = [at[axis] for axis in other_axes(len(at), window_axes)]
    paired, vector_axis = op.input_batching_dims, op.index_vector_dim
    place = paired_coordinates(paired, op.scatter_indices_batching_dims, vector_axis, batch)
    kept = dict(zip(other_axes(x.shape.rank, op.inserted_window_dims, paired), window_axes))
    place.update((axis, at[window_axis]) for axis, window_axis in kept.items())
    guard: Guard = None
    for entry, axis in enumerate(op.scatter_dims_to_operand_dims):
        start = e.index_component(indices, batch, vector_axis, entry, None)
        highest = x.dims[axis] - (update.dims[kept[axis]] if axis in kept else 1)
        place[axis] = place.get(axis, ix.ZERO).plus(e.clamped(start, highest))
        guard = e.both(guard, _at_most(e, start, highest))
    target = [place.get(axis, ix.ZERO) for axis in range(x.shape.rank)]
    overwrites = op.to_apply.root is op.to_apply.parameters[1]
    combiner = None if overwrites else scalar_function(op.to_apply)
    value = e.converted(e.at(update, at), inst.dtype)
    return target, Store(0, ix.join(target, x.dims), value, guard, combiner, not op.unique_indices)


def _at_most(e: Elements, start: int, highest: int) -> int:
    """Whether 0 <= start <= highest: as an unsigned number, a negative one is large."""
    dtype = e.nodes.items[start].dtype
    unsigned = dtypes.unsigned(dtype.bits)
    limit = e.constant(min(highest, dtype.integer_range[1]), unsigned)
    return e.node("compare", dtypes.PRED, e.converted(start, unsigned), limit, attr=Comparison("LE"))
