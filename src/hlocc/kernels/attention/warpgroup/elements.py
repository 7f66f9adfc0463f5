"""The nodes of an attention, for the elements that one thread holds of a tile."""

import math
from collections.abc import Sequence

from hlocc.dsl import Value, elementary, hopper, minimum, select
from hlocc.ir.dtypes import F32
from hlocc.kernels.attention.form import DEPTH
from hlocc.kernels.attention.point import Point
from hlocc.loops.index import VARIABLE, Index
from hlocc.loops.scalar import Node, reachable

RECIPROCAL = "row-reciprocal"  # of the row's sum, which a gradient's points are given too
LOG2_E = math.log2(math.e)


class HopperPoint(Point):
    def exp(self, x: Value) -> Value:
        return hopper.exp2(x * LOG2_E)

    def computed(self, node: Node) -> Value:
        if node.op == "divide" and self.form.scores.nodes[node.args[1]].op == "row-sum":
            return self.values[node.args[0]] * self.given[RECIPROCAL]
        if node.op == "tanh" and node.dtype is F32:  # Triton's coarse one, step by step
            x = self.values[node.args[0]]
            rest = elementary("divide", 2.0, hopper.exp2(x * (2 * LOG2_E)) + 1.0)
            return select(abs(x) < 0.01, x, 1.0 - rest)
        return super().computed(node)

    def is_aligned(self, index: Index, lanes: int) -> bool:
        others = (x.stride for x in index.digits() if (x.atom.kind, x.atom.number) != (VARIABLE, DEPTH))
        return math.gcd(index.offset, *others) % lanes == 0


class Elements:
    """A point for each element, strip after strip. Columns past the end of the swept axis repeat the last one.

    No product may be running where these branch, or ptxas makes each instruction wait for the one before.
    """

    def __init__(
        self, places: Sequence[tuple[Point, Value]], start: Value, width: int, is_masked: Value | None
    ) -> None:
        """A place is the point of a line, and a column of the tile, whose first is line `start` of the swept axis."""
        lines, self.columns = [line for line, _ in places], [column for _, column in places]
        self.k, self._form, self._scores = lines[0].k, lines[0].form, lines[0].form.scores
        self._start, self._width, self._is_masked = start, width, is_masked
        self._extent = self._scores.extents[self._form.swept]
        self._is_whole = self._extent % width == 0
        self.points = self._placed(lines, start)

    def give(self, op: str, values: Sequence[Value]) -> None:
        for point, value in zip(self.points, values, strict=True):
            point.given[op] = value

    def values(self, root: int, padding: float) -> list[Value]:
        """A node's values, with `padding` past the end. Only the tiles that need either evaluate it or the mask."""
        self._select_by_mask(root)
        values = self.k.vars([point.value(root) for point in self.points])
        if not self._is_whole:
            with self.k.when(self._start + self._width > self._extent):
                values.values = self._padded(values.values, padding, hopper.pinned(self.k, self._start))
        return values.values

    def padded(self, values: list[Value], padding: float) -> list[Value]:
        """The values of one strip, with `padding` past the end. This takes no branch."""
        return values if self._is_whole else self._padded(values, padding, self._start)

    def _padded(self, values: list[Value], padding: float, start: Value) -> list[Value]:
        return [select(column < self._extent - start, x, padding) for column, x in zip(self.columns, values)]

    def _select_by_mask(self, root: int) -> None:
        """Finds each select on the mask's condition that a node needs."""
        nodes, mask = self._scores.nodes, self._scores.mask
        if mask is None or self._is_masked is None:
            return
        condition, arm = nodes[mask.select].args[0], nodes[mask.select].args.index(mask.kept)
        for number in reachable(nodes, [root], stop=self.points[0].values):
            if nodes[number].op == "select" and nodes[number].args[0] == condition:
                chosen = self.k.vars([point.value(nodes[number].args[arm]) for point in self.points])
                with self.k.when(self._is_masked):
                    anew = self._placed(self.points, hopper.pinned(self.k, self._start))
                    chosen.values = [point.value(number) for point in anew]
                for point, value in zip(self.points, chosen.values):
                    point.values[number] = value

    def _placed(self, points: list[Point], start: Value) -> list[Point]:
        lines = [start + column for column in self.columns]
        if not self._is_whole:
            lines = [minimum(line, self._extent - 1) for line in lines]
        return [point.at({self._form.swept: line}) for point, line in zip(points, lines)]
