"""An attention's nodes as values of the kernel language."""

from abc import ABC, abstractmethod
from typing import Self

from hlocc.dsl import KernelBuilder, Ref, Value, from_storage, map_lanes
from hlocc.ir.dtypes import F32
from hlocc.kernels.attention.form import DEPTH, Form
from hlocc.kernels.microkernel import widen
from hlocc.loops.index import LOADED, QUOTIENT, Digit, Index
from hlocc.loops.scalar import Node, loaded_nodes, reachable


class Point(ABC):
    """The values of nodes where each variable has a value, which may be a vector.

    Positions have the type that the buffers are indexed by.
    """

    def __init__(self, k: KernelBuilder, form: Form, buffers: list[Ref], variables: dict[int, Value]) -> None:
        self.k, self.form, self.buffers, self.variables = k, form, buffers, variables
        self.given: dict[str, Value] = {}  # the ops that the kernel supplies
        self.values: dict[int, Value] = {}

    @abstractmethod
    def exp(self, x: Value) -> Value:
        """For an argument that is not positive."""

    def at(self, variables: dict[int, Value]) -> Self:
        """The point with further variables, at which all that is known here holds too."""
        point = type(self)(self.k, self.form, self.buffers, self.variables | variables)
        point.given, point.values = dict(self.given), dict(self.values)
        return point

    def value(self, root: int) -> Value:
        nodes = self.form.scores.nodes
        for number in reachable(nodes, [root], stop=self.values):
            self.values[number] = self.computed(nodes[number])
        return self.values[root]

    def position(self, index: Index) -> Value:
        total = self.k.constant(index.offset, self.buffers[0].index_type)
        for digit in index.digits():
            total += self.coordinate(digit) * digit.stride
        return total

    def coordinate(self, digit: Digit) -> Value:
        atom = digit.atom
        if atom.kind == QUOTIENT:
            whole = self.position(atom.inner) // atom.number
        else:
            known = self.values if atom.kind == LOADED else self.variables
            whole = known[atom.number].to(self.buffers[0].index_type)
        return whole // digit.unit if digit.is_leading else whole // digit.unit % digit.size

    def computed(self, node: Node) -> Value:
        """The value of a node whose arguments are known."""
        args = [self.values[arg] for arg in node.args]
        if node.op in self.given:
            return self.given[node.op]
        if node.op == "exponent":
            return self.exp(args[0] - self.given["row-maximum"])
        if node.index is None:
            return self.k.apply(node, args, args[0].dtype if args else node.dtype)
        if node.op == "index":
            return self.position(node.index).signed.to(node.dtype)
        buffer, depths = self.buffers[node.buffer], self.variables.get(DEPTH)
        is_gathered = any(self.values[number].lanes > 1 for number in loaded_nodes(node.index))
        if depths is not None and node.index.stride(DEPTH) == 1 and not is_gathered:
            runs = buffer.vectors(depths.lanes, aligned=self.is_aligned(node.index, depths.lanes))
            value = runs[self.at({DEPTH: depths[0]}).position(node.index)]
        else:
            value = from_storage(map_lanes(buffer.raw.load, self.position(node.index)), node.dtype)
        return widen(value, node.dtype, F32) if node.dtype.is_narrow else value

    def is_aligned(self, index: Index, lanes: int) -> bool:
        """Whether each run of so many elements along the depth is known to start at a multiple of that."""
        return False
