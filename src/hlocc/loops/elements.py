"""The index maps: the scalar nodes that give one element of an instruction."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from hlocc.ir import Computation, DType, Instruction, dtypes, ops
from hlocc.ir.graph import users_of
from hlocc.ir.match import combiner_opcode
from hlocc.ir.shape import other_axes
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.moves import operand_coordinates
from hlocc.loops.precision import arithmetic, rounded
from hlocc.loops.scalar import Attribute, Comparison, Function, Node, Nodes
from hlocc.passes.rounding import is_marked_rounded

Guard = int | None  # a pred node. Where it is false the element may be out of range, and is not used
Coordinates = Sequence[Index]

# What LLVM's own instructions and the math libraries give. `expand` rewrites the other elementwise ops.
SCALAR_OPS = {opcode for opcode, cls in ops.OPS.items() if cls.is_elementwise and cls.is_core}


class Elements:
    """Builds the nodes of one stage. Instructions in `stored` are loaded; the rest are computed in place."""

    def __init__(self, stored: Container[Instruction]) -> None:
        self.nodes = Nodes()
        self.inputs: dict[Instruction, int] = {}
        self.stored = stored
        self.computed: dict[Instruction, None] = {}  # for reports
        self._known: dict[tuple[Instruction, tuple[Index, ...], Guard], int] = {}

    def node(
        self, op: str, dtype: DType, *args: int, attr: Attribute = None, index: Index | None = None
    ) -> int:
        return self.nodes.add(Node(op, dtype, args, attr, index))

    def constant(self, value: ArrayLike, dtype: DType) -> int:
        bits = np.asarray(value, dtype.numpy).reshape(1).view(f"u{dtype.numpy.itemsize}")
        return self.node("constant", dtype, attr=int(bits[0]))

    def converted(self, value: int, dtype: DType) -> int:
        return value if self.nodes.items[value].dtype is dtype else self.node("convert", dtype, value)

    def element(self, inst: Instruction, flat: Index, guard: Guard = None) -> int:
        """The element at row-major position `flat`."""
        return self.at(inst, ix.split(flat, inst.dims) if inst.shape.size else (), guard)

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        dims = inst.shape.dims
        if 0 in dims:
            return self.constant(0, inst.dtype)
        coordinates = _plain(dims, coordinates)
        if guard is not None and inst.shape.size == 1:
            guard = None
        key = (inst, coordinates, guard)
        number = self._known.get(key)
        if number is None:
            if inst in self.stored and not is_generated(inst):
                buffer = self.inputs.setdefault(inst, len(self.inputs))
                args, index = () if guard is None else (guard,), ix.join(coordinates, dims)
                number = self.node("load", inst.dtype, *args, attr=buffer, index=index)
            else:
                number = self.compute(inst, coordinates, guard)
            self._known[key] = number
        return number

    def compute(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        """The element, from the instruction's operands."""
        if inst.opcode in SCALAR_OPS:
            self.computed[inst] = None
            return self._scalar(inst, [self.at(operand, coordinates, guard) for operand in inst.operands])
        if isinstance(inst.op, ops.Constant):
            return self.constant(inst.op.literal.array, inst.dtype)
        return INDEX_MAPS[inst.opcode](self, inst, coordinates, guard)

    def _scalar(self, inst: Instruction, args: list[int]) -> int:
        op = inst.op
        attr = Comparison(op.direction, op.total_order) if isinstance(op, ops.Compare) else None
        if inst.opcode in ("compare", "reinterpret", "is-finite"):
            args = [self.rounded(arg) for arg in args]
        node = Node(inst.opcode, inst.dtype, tuple(args), attr)
        return arithmetic(self.nodes, node, is_marked_rounded(inst))

    def rounded(self, value: int) -> int:
        return rounded(self.nodes, value)

    def apply(self, computation: Computation, args: Sequence[int]) -> list[int]:
        """The results of a scalar computation."""
        users = users_of(computation)
        for parameter, arg in zip(computation.parameters, args):
            self._known[parameter, (), None] = self.rounded(arg) if len(users[parameter]) > 1 else arg
        for inst in computation.instructions:
            if inst.opcode not in ("parameter", "tuple") and inst.shape.size == 1:
                origin = (ix.ZERO,) * inst.shape.rank
                self._known[inst, origin, None] = self.compute(inst, origin)
        return [self._known[result, (), None] for result in computation.results]

    def both(self, first: Guard, second: Guard) -> Guard:
        if first is None or second is None:
            return second if first is None else first
        return self.node("and", dtypes.PRED, first, second)

    def within(self, index: Index, size: int) -> Guard:
        """Whether 0 <= index < size, or None if that always holds."""
        if (known := ix.is_within(index, size)) is not None:
            return None if known else self.constant(False, dtypes.PRED)
        return self.node("within", dtypes.PRED, attr=size, index=index)

    def choose(
        self, holds: Guard, guard: Guard, inside: Callable[[Guard], int], outside: Callable[[], int]
    ) -> int:
        """One value where a test `holds` and another elsewhere. Only those that can be chosen are built."""
        if holds is None:
            return inside(guard)
        if self.nodes.items[holds].op == "constant":
            return outside()
        value = inside(self.both(guard, holds))
        return self.node("select", self.nodes.items[value].dtype, holds, value, outside())

    def clamped(self, start: int, highest: int) -> Index:
        """The value of an integer node of any type, moved into [0, highest]."""
        node = self.nodes.items[start]
        if node.op == "constant":
            negative = node.dtype.kind == "signed" and node.bits >> node.dtype.bits - 1
            return Index((), 0 if negative else min(node.bits, highest))
        highest = min(highest, node.dtype.integer_range[1])
        if node.dtype.kind == "signed":
            start = self.node("maximum", node.dtype, start, self.constant(0, node.dtype))
        return ix.loaded(self.node("minimum", node.dtype, start, self.constant(highest, node.dtype)), highest)

    def compact(self, coordinate: Index, size: int) -> Index:
        """A coordinate in [0, size), as a node if it is large. A chain of divisions then grows linearly."""
        if not coordinate.is_large():
            return coordinate
        return ix.loaded(self.node("index", _index_type(size), index=coordinate), size - 1)

    def window_start(
        self, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]
    ) -> list[Index]:
        return [self.clamped(self.element(s, ix.ZERO), n - size) for s, n, size in zip(starts, dims, sizes)]

    def index_component(
        self, indices: Instruction, batch: Coordinates, axis: int, entry: int, guard: Guard
    ) -> int:
        """One entry of an index vector of a gather or scatter."""
        vector = [Index((), entry)] if axis < indices.shape.rank else []
        return self.at(indices, [*batch[:axis], *vector, *batch[axis:]], guard)

    def padded(
        self,
        x: Instruction,
        positions: Coordinates,
        gaps: Sequence[int],
        guard: Guard,
        padding: Instruction,
    ) -> int:
        """An element of `x` with its elements `gaps` apart, and padding between and around them."""
        holds, coordinates = None, []
        for position, gap, size in zip(positions, gaps, x.dims):
            coordinates.append(ix.quotient(position, gap))
            holds = self.both(holds, self.within(coordinates[-1], size))
            holds = self.both(holds, self.within(ix.remainder(position, gap), 1))
        return self.choose(
            holds, guard, lambda inner: self.at(x, coordinates, inner), lambda: self.element(padding, ix.ZERO)
        )

    def reduced_inputs(self, inst: Instruction, output: Coordinates, step: Index, guard: Guard) -> list[int]:
        """What a reduce or reduce-window combines into the result at `output`, at its step number `step`."""
        count = len(inst.operands) // 2
        arrays, inits = inst.operands[:count], inst.operands[count:]
        offsets = ix.split(step, reduced_dims(inst))
        if isinstance(inst.op, ops.Reduce):
            axes = sorted(inst.op.dimensions)
            place = dict(zip(axes, offsets)) | dict(zip(other_axes(arrays[0].shape.rank, axes), output))
            return [self.at(x, [place[axis] for axis in sorted(place)], guard) for x in arrays]
        window = inst.op_as(ops.ReduceWindow).window
        positions = [
            o.times(w.stride).plus(k, w.window_dilation).plus(-w.low)
            for o, k, w in zip(output, offsets, window)
        ]
        gaps = [w.base_dilation for w in window]
        for init in inits:  # ahead of the loads that they stand in for
            self.element(init, ix.ZERO)
        return [self.padded(x, positions, gaps, guard, init) for x, init in zip(arrays, inits)]

    def unrolled(self, inst: Instruction, output: Coordinates, guard: Guard) -> list[int]:
        """The results of a short reduction, combined one step after another."""
        totals = [self.element(init, ix.ZERO) for init in inst.operands[len(inst.operands) // 2 :]]
        for step in range(prod(reduced_dims(inst))):
            values = self.reduced_inputs(inst, output, Index((), step), guard)
            values = [self.converted(v, self.nodes.items[t].dtype) for v, t in zip(values, totals)]
            totals = self.apply(inst.op_as(ops.Reduction).to_apply, totals + values)
        return [self.rounded(total) for total in totals]


def _plain(dims: tuple[int, ...], coordinates: Coordinates) -> tuple[Index, ...]:
    """Along a dimension of size one, any coordinate that is used is zero."""
    if 1 not in dims:
        return tuple(coordinates)
    return tuple(ix.ZERO if size == 1 else index for index, size in zip(coordinates, dims))


def distinct_origins(computed: Iterable[Instruction]) -> list[Instruction]:
    """What a report names: the first op of each kind and source line."""
    first: dict[object, Instruction] = {}
    for inst in computed:
        first.setdefault((inst.opcode, inst.location), inst)
    return list(first.values())


def is_generated(inst: Instruction) -> bool:
    """Whether computing it is cheaper than loading it, even where it is in memory anyway."""
    while inst.opcode in ("broadcast", "reshape"):
        inst = inst.operands[0]
    return inst.opcode == "iota" or (inst.opcode == "constant" and inst.shape.size == 1)


def reduced_dims(inst: Instruction) -> tuple[int, ...]:
    """The extent of what a reduce or reduce-window combines into one result."""
    if isinstance(inst.op, ops.Reduce):
        return tuple(inst.operands[0].dims[axis] for axis in sorted(inst.op.dimensions))
    return tuple(w.size for w in inst.op_as(ops.ReduceWindow).window)


def kept_minor_size(inst: Instruction) -> int:
    """The number of results between one step of a reduction and the next, in its operand."""
    if isinstance(inst.op, ops.Reduce):
        dims = inst.operands[0].dims
        axes = [axis for axis in inst.op.dimensions if dims[axis] > 1]
    else:
        dims = inst.shape.leaves()[0].dims
        axes = [axis for axis, size in enumerate(reduced_dims(inst)) if size > 1]
    return prod(dims[max(axes, default=-1) + 1 :])


def _index_type(size: int) -> DType:
    return dtypes.S32 if size < 2**31 else dtypes.S64


def scalar_function(computation: Computation) -> Function:
    elements = Elements(())
    args = [elements.node("argument", p.dtype, attr=n) for n, p in enumerate(computation.parameters)]
    results = elements.apply(computation, args)
    return Function(tuple(elements.nodes.items), tuple(results), combiner_opcode(computation))


def _iota(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    axis = inst.op_as(ops.Iota).iota_dimension
    index, dtype = at[axis], _index_type(inst.dims[axis])
    position = e.node("index", dtype, index=index) if index.terms else e.constant(index.offset, dtype)
    return e.converted(position, inst.dtype)


def _reshape(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    x = inst.operands[0]
    return e.at(x, list(map(e.compact, _reshaped(tuple(at), inst.dims, x.dims), x.dims)), guard)


@lru_cache(maxsize=1 << 12)
def _reshaped(at: tuple[Index, ...], dims: tuple[int, ...], source: tuple[int, ...]) -> tuple[Index, ...]:
    """Dimensions that the reshape leaves whole keep their coordinate, whose range a guard may hide."""
    coordinates: list[Index] = []
    first = own = 0
    for axis in range(1, len(source) + 1):
        size = prod(source[:axis])
        end = next((n for n in range(own, len(at) + 1) if prod(dims[:n]) == size), None)
        if end is not None:
            coordinates += ix.split(ix.join(at[own:end], dims[own:end]), source[first:axis])
            first, own = axis, end
    return tuple(coordinates)


def _layout(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    return e.at(inst.operands[0], operand_coordinates(inst, at), guard)


def _pad(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    (x, padding), op = inst.operands, inst.op_as(ops.Pad)
    positions = [i.plus(-low) for i, low in zip(at, op.low)]
    return e.padded(x, positions, [interior + 1 for interior in op.interior], guard, padding)


def _concatenate(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    axis, value = inst.op_as(ops.Concatenate).dimension, None
    for x, start in zip(inst.operands, accumulate((x.dims[axis] for x in inst.operands), initial=0)):
        position = at[axis].plus(-start)
        holds = e.within(position, x.dims[axis])
        if holds is None or e.nodes.items[holds].op != "constant":
            inner = guard if x.dims[axis] == 1 else e.both(guard, holds)  # one layer is never out of range
            piece = e.at(x, [*at[:axis], position, *at[axis + 1 :]], inner)
            if value is not None and holds is not None:
                piece = e.node("select", inst.dtype, holds, piece, value)
            value = piece
    return e.constant(0, inst.dtype) if value is None else value


def _dynamic_slice(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    x, *starts = inst.operands
    return e.at(x, [i.plus(start) for i, start in zip(at, e.window_start(starts, x.dims, inst.dims))], guard)


def _dynamic_update_slice(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    x, update, *starts = inst.operands
    inside = [i.plus(start, -1) for i, start in zip(at, e.window_start(starts, x.dims, update.dims))]
    holds = None
    for position, size, whole in zip(inside, update.dims, x.dims):
        holds = holds if size == whole else e.both(holds, e.within(position, size))
    return e.choose(holds, guard, lambda inner: e.at(update, inside, inner), lambda: e.at(x, at, guard))


def paired_coordinates(
    axes: Sequence[int], index_axes: Sequence[int], vector_axis: int, batch: Coordinates
) -> dict[int, Index]:
    """The operand's coordinates along the batching dimensions of a gather or scatter."""
    return {axis: batch[other - 1 if other > vector_axis else other] for axis, other in zip(axes, index_axes)}


def _gather(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    (x, indices), op = inst.operands, inst.op_as(ops.Gather)
    batch = [at[axis] for axis in other_axes(len(at), op.offset_dims)]
    paired, vector_axis = op.operand_batching_dims, op.index_vector_dim
    place = paired_coordinates(paired, op.start_indices_batching_dims, vector_axis, batch)
    kept = other_axes(x.shape.rank, op.collapsed_slice_dims, paired)
    place.update(zip(kept, (at[axis] for axis in op.offset_dims)))
    for entry, axis in enumerate(op.start_index_map):
        start = e.index_component(indices, batch, vector_axis, entry, guard)
        highest = x.dims[axis] - max(op.slice_sizes[axis], 1)
        place[axis] = place.get(axis, ix.ZERO).plus(e.clamped(start, highest))
    return e.at(x, [place.get(axis, ix.ZERO) for axis in range(x.shape.rank)], guard)


def _bitcast_convert(e: Elements, inst: Instruction, at: Coordinates, guard: Guard) -> int:
    """Between types of one size. `expand` rewrites the other cases as shifts."""
    return e.node("reinterpret", inst.dtype, e.rounded(e.at(inst.operands[0], at, guard)))


INDEX_MAPS: dict[str, Callable[[Elements, Instruction, Coordinates, Guard], int]] = {
    "iota": _iota,
    "reshape": _reshape,
    **dict.fromkeys(("broadcast", "transpose", "reverse", "slice"), _layout),
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "bitcast-convert": _bitcast_convert,
    **dict.fromkeys(("reduce", "reduce-window"), lambda e, inst, at, guard: e.unrolled(inst, at, guard)[0]),
}
