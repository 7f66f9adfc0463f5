"""Recognizes a recurrence: a loop whose only way from one hidden unit to another is a product with fixed weights.

A point is one unit of one example. Each array is a whole number of pieces of examples x units, as an LSTM's four
gates are, and a point computes its own element of each piece. That covers RNNs, LSTMs and GRUs, stacks of them with
one width, and their gradients.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from hlocc.fusion.kernel import COLUMN, ROW, Buffer, FusedKernel, Store
from hlocc.ir import Computation, DType, Instruction, dtypes, ops
from hlocc.ir.loop_state import changing_state, varying_values
from hlocc.ir.shape import other_axes
from hlocc.kernels.whole_loop import StepElements, Unfit
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates
from hlocc.loops.index import Index
from hlocc.loops.scalar import reachable
from hlocc.passes.loops.products import Linear, as_linear

_MAX_NODES = 1000
_MAX_PIECES = 16
_MAX_BUFFERS = 64


class Product(NamedTuple):
    """One activation times all the weights that it meets."""

    dtype: DType
    pieces: tuple[int, ...]  # the nodes of the point's part of the activation
    gates: tuple[int, ...]  # the `argument` nodes that take its part of the result
    level: int  # the most products that come before it in a step, one after another


class Step(NamedTuple):
    """One step at one point. ROW is the example and COLUMN the unit. Stores that lack ROW follow the last step."""

    kernel: FusedKernel
    state: tuple[int, ...]  # this and the next two are nodes
    starts: tuple[int, ...]
    updated: tuple[int, ...]
    products: tuple[Product, ...]

    @property
    def levels(self) -> int:
        return 1 + max(product.level for product in self.products)


class Gate(NamedTuple):
    """The columns of some weights that give one piece of a product's result."""

    linear: Linear
    columns: range


class Match(NamedTuple):
    step: Step
    reads: list[Instruction]  # the parameters and constants that are its first buffers
    gates: list[list[Gate]]  # for each product


def match_recurrence(body: Computation, stacks: Sequence[int]) -> Match:
    """`stacks` numbers the state that is one dynamic update of itself, and is never read. It raises `Unfit`."""
    changing, varying = changing_state(body), varying_values(body)
    dots = [as_linear(x, varying) for x in body.instructions if x.opcode == "dot"]
    linears = [x for x in dots if x and x.activation.dtype is x.weights.dtype and x.dot.dtype.bits <= 32]
    carried = [n for n in changing if n not in stacks]
    if not dots or len(linears) != len(dots):
        raise Unfit
    examples = linears[0].activation.shape.size // linears[0].depth
    arrays = [body.parameters[n] for n in carried if body.parameters[n].dims]
    units = gcd(*(x.depth for x in linears), *(x.shape.size // examples for x in arrays))
    point = _Point(body, carried, linears, examples, units)

    state, starts, updated, finals, slices = [], [], [], [], []
    for n in carried:
        x = body.parameters[n]
        for at, node in zip(point.places(x), point.state[x]):
            state.append(node)
            starts.append(point.loaded(x, at))
            updated.append(point.rounded(point.at(body.results[n], at)))
            finals.append(Store(changing.index(n), ix.join(at, x.dims), node))
    for n in stacks:
        write = body.results[n]
        _, value, *indices = write.operands
        corner = point.window_start(indices, write.dims, value.dims)
        for at in point.places(value):
            index = ix.join([i.plus(start) for i, start in zip(at, corner)], write.dims)
            slices.append(Store(changing.index(n), index, point.at(value, at)))
    if not point.gates or len(point.inputs) + len(changing) > _MAX_BUFFERS:
        raise Unfit

    reads, nodes = list(point.inputs), tuple(point.nodes.items)
    for old, new in zip(state, updated):
        if not nodes[old].index and any(
            nodes[n].op in ("state", "argument") and nodes[n].index for n in reachable(nodes, [new])
        ):
            raise Unfit
    kernel = FusedKernel(
        (1, examples, units),
        tuple(Buffer(x.dtype, x.shape.size) for x in reads + [body.parameters[n] for n in changing]),
        nodes,
        tuple(store._replace(buffer=len(reads) + store.buffer) for store in slices + finals),
        (None,) * len(slices) + (ROW,) * len(finals),
    )
    step = Step(kernel, tuple(state), tuple(starts), tuple(updated), tuple(point.products()))
    return Match(step, reads, [list(gates) for gates in point.gates.values()])


class _Point(StepElements):
    def __init__(
        self, body: Computation, carried: list[int], linears: list[Linear], examples: int, units: int
    ) -> None:
        super().__init__(body, _MAX_NODES)
        self.linears, self.examples, self.units = {x.dot: x for x in linears}, examples, units
        self.example, self.unit = ix.variable(ROW, examples), ix.variable(COLUMN, units)
        self.own = self.example.times(units).plus(self.unit)
        # The node of each gate, by the nodes of its activation.
        self.gates: dict[tuple[int, ...], dict[Gate, int]] = {}
        self.state: dict[Instruction, list[int]] = {}
        for x in (body.parameters[n] for n in carried):
            self.state[x] = [
                self._given("state", x.dtype, self.own if x.dims else None) for _ in self.places(x)
            ]

    def _given(self, op: str, dtype: DType, index: Index | None) -> int:
        return self.node(op, dtype, attr=len(self.nodes.items), index=index)

    def _columns(self, width: int) -> list[Index]:
        """This point's column in each piece of a row."""
        if self.units == 1 or width % self.units or width // self.units > _MAX_PIECES:
            raise Unfit
        return [self.unit.plus(first) for first in range(0, width, self.units)]

    def places(self, x: Instruction) -> list[Coordinates]:
        """This point's elements of an array. Every point has all of a scalar."""
        if not x.dims:
            return [()]
        width, rest = divmod(x.shape.size, self.examples)
        if rest:
            raise Unfit
        return [ix.split(column.plus(self.example, width), x.dims) for column in self._columns(width)]

    def loaded(self, x: Instruction, at: Coordinates) -> int:
        buffer = self.inputs.setdefault(x, len(self.inputs))
        return self.node("load", x.dtype, attr=buffer, index=ix.join(at, x.dims))

    def special(self, inst: Instruction, coordinates: Coordinates) -> int | None:
        if inst in self.linears:
            return self.converted(self._result(self.linears[inst], coordinates), inst.dtype)
        if inst not in self.state:
            return None
        own = [ix.join(at, inst.dims) for at in self.places(inst)]
        if (position := ix.join(coordinates, inst.dims)) not in own:
            raise Unfit
        return self.state[inst][own.index(position)]

    def _result(self, linear: Linear, coordinates: Coordinates) -> int:
        x, dims = linear.activation, linear.dot.dims
        example, column = (
            ix.join([coordinates[axis] for axis in axes], [dims[axis] for axis in axes])
            for axes in (linear.row_axes, linear.column_axes)
        )
        stride = column.step
        is_strided = column == self.unit.times(stride).plus(column.offset) and stride > 0
        if example != self.example or x.shape.size != self.examples * linear.depth or not is_strided:
            raise Unfit
        columns = range(column.offset, column.bounds()[1] + 1, stride)
        if columns.start < 0 or columns.stop > linear.weights.shape.size // linear.depth:
            raise Unfit
        axis = linear.activation_axis
        row = ix.split(self.example, tuple(x.dims[a] for a in other_axes(x.shape.rank, [axis])))
        pieces = [self.at(x, [*row[:axis], k, *row[axis:]]) for k in self._columns(linear.depth)]
        gates, gate = self.gates.setdefault(tuple(pieces), {}), Gate(linear, columns)
        if gate not in gates:
            gates[gate] = self._given("argument", dtypes.F32, self.own)
        return gates[gate]

    def products(self) -> list[Product]:
        found: list[Product] = []
        for pieces, gates in self.gates.items():
            needs = set(reachable(self.nodes.items, pieces))
            level = max((x.level + 1 for x in found if not needs.isdisjoint(x.gates)), default=0)
            found.append(Product(self.nodes.items[pieces[0]].dtype, pieces, tuple(gates.values()), level))
        return found


def is_exact(gate: Gate) -> bool:
    return gate.linear.dot.op_as(ops.Dot).precision != "default"
