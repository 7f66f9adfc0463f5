"""Recognizes a stencil: a loop in which each point of a grid follows from its neighbours in the step before.

The grid is batch x row x column, and only rows and columns have neighbours. Boundaries need no cases of their own:
the nodes of a point already select by its position. A read at the far end of an axis makes that axis periodic.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hlocc.fusion.kernel import BATCH, COLUMN, ROW, Buffer, FusedKernel, Store, needs_of, without_dead_nodes
from hlocc.ir import Computation, Instruction
from hlocc.ir.array import Array
from hlocc.ir.dtypes import U32
from hlocc.ir.loop_state import changing_state
from hlocc.kernels.whole_loop import StepElements, Unfit
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, Nodes, dependents, reachable

_MAX_NODES = 400
_MAX_VISITS = 4000  # of nodes, each with what is known of the position there
_MAX_RADIUS = 8
_MAX_BUFFERS = 48

Pair = tuple[int, int]  # for rows and columns
Ranges = tuple[range, range]  # the rows and columns at which a value is used


class Tap(NamedTuple):
    """A read of the state, at a distance from the point."""

    field: int
    offset: Pair


class Step(NamedTuple):
    """One step at one point.

    Each piece of state is a field, or a scalar if its store lacks COLUMN. `kernel` has a store for each, and reads
    the first value from the buffer of the same number. A `state` node is the one of `taps` at its position.
    The last buffer that it reads holds the number of steps, so that launches of fewer share its code.
    """

    kernel: FusedKernel
    slices: tuple[Store, ...]  # what each step adds to the stacked results
    taps: tuple[Tap, ...]
    is_periodic: tuple[bool, bool]

    @property
    def radius(self) -> Pair:
        rows, columns = (max(abs(tap.offset[axis]) for tap in self.taps) for axis in range(2))
        return rows, columns

    @property
    def changing(self) -> set[int]:
        nodes = self.kernel.nodes
        return dependents(nodes, (n for n, node in enumerate(nodes) if node.op == "state"))

    @property
    def invariants(self) -> list[int]:
        """The nodes that are the same in each step, and that a changing one needs."""
        changing, nodes = self.changing, self.kernel.nodes
        needed = {need for number in changing for need in nodes[number].needs()}
        return sorted(needed.union(needs_of(self.kernel.stores + self.slices)) - changing)


def match_stencil(body: Computation, stacks: Sequence[int]) -> tuple[Step, list[Instruction]]:
    """Returns the step, and the parameters and constants that are its first buffers. It raises `Unfit`.

    `stacks` numbers the state that is one dynamic update of itself, and is never read.
    """
    carried = [n for n in changing_state(body) if n not in stacks]
    state, written = ([body.parameters[n] for n in numbers] for numbers in (carried, [*carried, *stacks]))
    shapes = {x.dims for x in state if x.dims}
    if len(shapes) != 1:
        raise Unfit
    point = _Point(body, state, *shapes)
    stores = [point.updated(body.results[n]) for n in carried] + [
        point.slice_of(body.results[n]) for n in stacks
    ]
    located, reads = _Located(point), list(point.inputs)
    found = {number: located.node(number, located.everywhere) for number in needs_of(stores)}
    stores = [store.moved(found)._replace(buffer=len(reads) + 1 + n) for n, store in enumerate(stores)]
    scalars = [store.value for x, store in zip(state, stores) if not x.dims]
    has_neighbours = any(any(tap.offset) for tap in located.taps)
    if not has_neighbours or len(reads) > _MAX_BUFFERS or any(map(located.reads_field, scalars)):
        raise Unfit
    nodes, live = without_dead_nodes(located.nodes.items, stores)
    buffers = *map(_buffer, reads), Buffer(U32, 1), *map(_buffer, written)
    levels = tuple(None if x.dims else COLUMN for x in state)
    kernel = FusedKernel(point.domain, buffers, nodes, live[: len(state)], levels)
    step = Step(
        kernel, live[len(state) :], tuple(located.taps), (0 in located.periodic, 1 in located.periodic)
    )
    if max(step.radius) > _MAX_RADIUS:
        raise Unfit
    return step, reads


def _buffer(x: Instruction) -> Buffer:
    return Buffer(x.dtype, x.shape.size)


class _Point(StepElements):
    """Builds the nodes of a point. A read of the state is an `argument`, whose row and column are in `reads`."""

    def __init__(self, body: Computation, state: list[Instruction], dims: tuple[int, ...]) -> None:
        super().__init__(body, _MAX_NODES)
        self.inputs.update((x, n) for n, x in enumerate(state))
        self.fields, self.reads = dict(self.inputs), dict[tuple[int, Index, Index], int]()
        *batch, rows, columns = 1, 1, *(size for size in dims if size > 1)
        self.dims, self.domain = dims, (prod(batch), rows, columns)
        self.variables = [ix.variable(n, size) for n, size in enumerate(self.domain)]

    def own(self, x: Instruction) -> Coordinates:
        return ix.split(ix.join(self.variables, self.domain), x.dims) if x.dims else ()

    def updated(self, new: Instruction) -> Store:
        return Store(0, ix.join(self.own(new), new.dims), self.rounded(self.at(new, self.own(new))))

    def slice_of(self, write: Instruction) -> Store:
        """The point's element of a step's slice of a stack. A smaller slice stands for the middle of the grid."""
        _, value, *starts = write.operands
        grid = [n for n in self.dims if n > 1]
        axes = [axis for axis, size in enumerate(value.dims) if size > 1]
        if len(axes) != len(grid) or any(value.dims[axis] > size for axis, size in zip(axes, grid)):
            raise Unfit
        dims = [dict(zip(axes, grid)).get(axis, 1) for axis in range(value.shape.rank)]
        low = [(size - own) // 2 for size, own in zip(dims, value.dims)]
        high = [size - own - before for size, own, before in zip(dims, value.dims, low)]
        whole = Array(value).pad(low, high).inst if any(high) else value
        at, guard = [i.plus(-before) for i, before in zip(self.own(whole), low)], None
        for i, size, after in zip(at, value.dims, high):
            guard = self.both(guard, self.within(i, size)) if after else guard
        corner = self.window_start(starts, write.dims, value.dims)
        index = ix.join([i.plus(start) for i, start in zip(at, corner)], write.dims)
        return Store(0, index, self.rounded(self.at(whole, self.own(whole))), guard)

    def special(self, inst: Instruction, coordinates: Coordinates) -> int | None:
        if inst not in self.fields:
            return None
        row, column = self.variables[ROW], self.variables[COLUMN]
        if inst.dims:
            axes = [(at, size) for at, size in zip(coordinates, inst.dims) if size > 1]
            *batch, (row, _), (column, _) = (ix.ZERO, 1), (ix.ZERO, 1), *axes
            if ix.join([at for at, _ in batch], [size for _, size in batch]) != self.variables[BATCH]:
                raise Unfit
        position = self.reads.setdefault((self.fields[inst], row, column), len(self.reads))
        return self.node("argument", inst.dtype, attr=position)


class _Located:
    """Turns each read of the state into a tap.

    A read of a fixed row or column, as a boundary condition makes, is at a known distance only because the selects
    above it use it in just one row or column. So each node is visited with the ranges in which it is used.
    """

    def __init__(self, point: _Point) -> None:
        self.point, self.reads, self.old = point, list(point.reads), point.nodes.items
        self.nodes, self.taps, self.periodic = Nodes(), dict[Tap, int](), set[int]()
        self.everywhere: Ranges = range(point.domain[ROW]), range(point.domain[COLUMN])
        own = tuple(variable.terms for variable in point.variables[ROW:])
        fixed = {n for n, (_, *at) in enumerate(self.reads) if tuple(x.terms for x in at) != own}
        self._need_ranges = dependents(
            self.old,
            (n for n, node in enumerate(self.old) if node.op == "argument" and node.position in fixed),
        )
        self._known: dict[tuple[int, Ranges], int] = {}

    def reads_field(self, value: int) -> bool:
        nodes = self.nodes.items
        return any(nodes[n].op == "state" and nodes[n].index for n in reachable(nodes, [value]))

    def node(self, number: int, ranges: Ranges) -> int:
        key = number, ranges if number in self._need_ranges else self.everywhere
        if key not in self._known:
            if len(self._known) > _MAX_VISITS:
                raise Unfit
            self._known[key] = self._new(self.old[number], key[1])
        return self._known[key]

    def _new(self, node: Node, ranges: Ranges) -> int:
        if node.op == "argument":
            return self._tap(node, ranges)
        if node.op != "select":
            return self.nodes.add(node.moved({need: self.node(need, ranges) for need in node.needs()}))
        test, inside, outside = node.args
        holds = self._where(test, ranges)
        fails = self._except(test, ranges, holds)
        if not (all(holds) and all(fails)):
            return self.node(inside if all(holds) else outside, ranges)
        args = self.node(test, ranges), self.node(inside, holds), self.node(outside, fails)
        return self.nodes.add(node._replace(args=args))

    def _tested(self, test: Node) -> tuple[int, range] | None:
        """The axis and the positions along it at which a test holds, if it is that simple."""
        for axis, variable in enumerate(self.point.variables[ROW:]):
            if test.op == "within" and test.index and variable.terms and test.index.terms == variable.terms:
                return axis, range(-test.index.offset, test.limit - test.index.offset)
        return None

    def _where(self, number: int, ranges: Ranges) -> Ranges:
        """Ranges that hold all the points at which a test is true."""
        test = self.old[number]
        if test.op == "and":
            return self._where(test.args[0], self._where(test.args[1], ranges))
        if not (tested := self._tested(test)):
            return ranges
        axis, own = tested
        return _with(
            ranges, axis, range(max(own.start, ranges[axis].start), min(own.stop, ranges[axis].stop))
        )

    def _except(self, number: int, ranges: Ranges, holds: Ranges) -> Ranges:
        """Ranges that hold all the points at which it is false."""
        if not all(holds) or not (tested := self._tested(self.old[number])):
            return ranges
        whole, part = ranges[tested[0]], holds[tested[0]]
        start = part.stop if part.start == whole.start else whole.start
        return _with(ranges, tested[0], range(start, part.start if part.stop == whole.stop else whole.stop))

    def _tap(self, read: Node, ranges: Ranges) -> int:
        field, *coordinates = self.reads[read.position]
        rows, columns = (self._distance(axis, at, ranges[axis]) for axis, at in enumerate(coordinates))
        position = self.taps.setdefault(Tap(field, (rows, columns)), len(self.taps))
        is_scalar = not list(self.point.fields)[field].dims
        index = None if is_scalar else ix.join(self.point.variables, self.point.domain)
        return self.nodes.add(Node("state", read.dtype, (), position, index))

    def _distance(self, axis: int, at: Index, used: range) -> int:
        size = len(self.everywhere[axis])
        if at.terms == self.point.variables[ROW + axis].terms:
            distance = at.offset
        elif not at.terms and len(used) == 1:
            distance = at.offset - used.start
        else:
            raise Unfit
        if 2 * abs(distance) <= size:
            return distance
        self.periodic.add(axis)
        return (distance + size // 2) % size - size // 2


def _with(ranges: Ranges, axis: int, new: range) -> Ranges:
    return (new, ranges[1]) if axis == 0 else (ranges[0], new)
