"""Finds the arithmetic that turns quantized weights into a factor, so that a kernel can do it as it loads them.

In `x @ ((q.astype(bf16) - zero) * scale)`, `zero` and `scale` may change with the column and with each group
of terms.
"""

from typing import NamedTuple

from hlocc.ir import Computation, DType, Instruction, Shape, build, dtypes
from hlocc.ir.match import splat_value
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.layouts import MOVES, Layout, Placed
from hlocc.kernels.matmul.select.widening import widened_from

_FLOATS = (dtypes.BF16, dtypes.F16, dtypes.F32)
_ARITHMETIC = ("add", "subtract", "multiply", "convert")
_MOST_OPS = 8
_MOST_SCALES = 2
_GRAIN = 16  # a group is a multiple of so many terms, so that no vector of weights lies across two


class Dequantization(NamedTuple):
    """`function` takes a weight, widened to a float, and its `scales`."""

    side: int
    weights: Placed
    scales: tuple[Placed, ...]  # along the terms, each has one element for a group
    groups: tuple[int, ...]
    function: Computation


class _NoMatch(Exception):
    pass


def find_dequantization(
    factor: Placed, side: int, graph: Graph, types: tuple[DType, ...]
) -> Dequantization | None:
    """`types` are those that the kernel can load."""
    finder = _Finder(side, graph, [dtype for dtype in types if dtype.itemsize == 1])
    try:
        root = finder.scalar(factor)
    except _NoMatch:
        return None
    if len(finder.weights) != 1 or len(finder.scales) > _MOST_SCALES or not finder.ops:
        return None
    ((weights, first),) = finder.weights.items()
    function = Computation.of("dequantize", [first, *finder.scales.values()], root)
    scales, groups = (tuple(key[part] for key in finder.scales) for part in range(2))
    return Dequantization(side, weights, scales, groups, function)


class _Finder:
    def __init__(self, side: int, graph: Graph, types: list[DType]) -> None:
        self._terms_axis, self._graph, self._types = -2 if side else -1, graph, types
        self.weights: dict[Placed, Instruction] = {}
        self.scales: dict[tuple, Instruction] = {}
        self.ops = 0

    def scalar(self, placed: Placed) -> Instruction:
        array = placed.array
        if array.dtype not in _FLOATS:
            raise _NoMatch
        if (value := splat_value(array)) is not None:
            return build.constant(value)
        if weights := self._narrow(placed):
            if self.weights and self.weights.get(weights, array).dtype is not array.dtype:
                raise _NoMatch
            return self.weights.setdefault(weights, build.parameter(0, Shape(array.dtype)))
        if array.opcode in MOVES and (earlier := placed.layout.before(array)):
            return self.scalar(Placed(array.operands[0], earlier))
        if scale := self._scale(placed):
            return self.scales.setdefault(scale, build.parameter(len(self.scales) + 1, Shape(array.dtype)))
        self.ops += 1
        if array.opcode not in _ARITHMETIC or array in self._graph.stored or self.ops > _MOST_OPS:
            raise _NoMatch
        args = [self.scalar(Placed(x, placed.layout)) for x in array.operands]
        return Instruction(array.op, Shape(array.dtype), args)

    def _narrow(self, placed: Placed) -> Placed | None:
        """The whole matrix of narrow numbers that `placed` is made from, by conversions and moves alone."""
        (array, layout), found = placed, None
        while array not in self._graph.stored:
            narrower = widened_from(array)
            earlier = layout if narrower else layout.before(array) if array.opcode in MOVES else None
            if earlier is None or (array.opcode == "slice" and not self._graph.is_kept(array.operands[0])):
                break
            array, layout = narrower or array.operands[0], earlier
            if array.dtype in self._types and layout.is_matrix():
                found = Placed(array, layout)
        is_whole = all(stride for runs in layout.axes[-2:] for _, stride in runs)
        return found if is_whole else None

    def _scale(self, placed: Placed) -> tuple[Placed, int] | None:
        axes = list(placed.layout.axes)
        runs = axes[self._terms_axis]
        if not runs or runs[-1][1]:
            return None
        group, axes[self._terms_axis] = runs[-1][0], runs[:-1]
        layout = Layout(tuple(axes), placed.layout.offset)
        is_constant = len(runs) == 1
        if layout.strides() is None or not (is_constant or group % _GRAIN == 0):
            return None
        return Placed(placed.array, layout), group
