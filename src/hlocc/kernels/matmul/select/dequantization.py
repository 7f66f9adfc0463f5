"""Finds the arithmetic that turns quantized weights into an operand, so that a kernel can do it as it loads them.

In `x @ ((q.astype(bf16) - zero) * scale)`, `zero` and `scale` may change with the column and with each group
along K.
"""

from typing import NamedTuple

from hlocc.ir import Computation, Instruction, Shape, build, dtypes
from hlocc.ir.match import splat_value
from hlocc.kernels.matmul.problem import K_AXIS, Side
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.operands import Loads, earlier, is_at_hand
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.loops import index as ix

_FLOATS = (dtypes.BF16, dtypes.F16, dtypes.F32)
_ARITHMETIC = ("add", "subtract", "multiply", "convert")
_MAX_OPS = 8
_MAX_SCALES = 2
_GRAIN = 16  # a group is a multiple of this, so that no vector of weights lies across two


class Dequantization(NamedTuple):
    """`function` takes a weight, widened to a float, and its `scales`."""

    side: Side
    weights: Placed
    scales: tuple[Placed, ...]  # along K, each has one element for a group
    groups: tuple[int, ...]
    function: Computation


class _NoMatch(Exception):
    pass


def find_dequantization(
    operand: Placed, side: Side, dot: Instruction, graph: Graph, loads: Loads
) -> Dequantization | None:
    """How an operand is computed from 8-bit weights that the kernel can load, if it is."""
    if not operand.is_plain:
        return None
    types = [dtype for dtype in loads.types if dtype.itemsize == 1]
    finder = _Finder(side, dot, graph, loads._replace(types=types, narrows=False))
    try:
        root = finder.scalar(operand)
    except _NoMatch:
        return None
    if len(finder.weights) != 1 or len(finder.scales) > _MAX_SCALES or not finder.ops:
        return None
    ((weights, first),) = finder.weights.items()
    function = Computation.of("dequantize", [first, *finder.scales.values()], root)
    scales, groups = tuple(scale for scale, _ in finder.scales), tuple(group for _, group in finder.scales)
    return Dequantization(side, weights, scales, groups, function)


class _Finder:
    def __init__(self, side: Side, dot: Instruction, graph: Graph, loads: Loads) -> None:
        self._side, self._dot, self._graph, self._loads = side, dot, graph, loads
        self.weights: dict[Placed, Instruction] = {}
        self.scales: dict[tuple[Placed, int], Instruction] = {}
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
        if source := placed.before():
            return self.scalar(source)
        if scale := self._scale(placed):
            return self.scales.setdefault(scale, build.parameter(len(self.scales) + 1, Shape(array.dtype)))
        self.ops += 1
        if array.opcode not in _ARITHMETIC or array in self._graph.stored or self.ops > _MAX_OPS:
            raise _NoMatch
        args = [self.scalar(placed.within(x)) for x in array.operands]
        return Instruction(array.op, Shape(array.dtype), args)

    def _narrow(self, placed: Placed) -> Placed | None:
        """The whole matrix of narrow numbers that `placed` is made from, by conversions and moves alone."""
        found = None
        while source := earlier(placed, self._graph, self._loads):
            placed, stored = source, source.in_segments(K_AXIS[self._side])
            if (
                stored.is_matrix()
                and self._loads.takes(stored)
                and is_at_hand(stored, self._dot, self._graph)
            ):
                found = stored
        return found if found and found.is_full() else None

    def _scale(self, placed: Placed) -> tuple[Placed, int] | None:
        """The matrix with one element for each group along K, and the length of a group."""
        rank = len(placed.dims)
        axis = rank + K_AXIS[self._side]
        k, at = placed.dims[axis], [ix.variable(n, size) for n, size in enumerate(placed.dims)]
        group = min((atom.number for atom in placed.index.atoms() if atom.inner == at[axis]), default=k)
        if k % group or (group < k and group % _GRAIN):
            return None
        # K becomes the number of a group and, as one more variable, a place within it, which must cancel.
        at[axis] = ix.variable(axis, k // group).times(group).plus(ix.variable(rank, group))
        dims = (*placed.dims[:axis], k // group, *placed.dims[axis + 1 :])
        scale = Placed(placed.array, dims, ix.substitute(placed.index, tuple(at)))
        return None if scale.strides() is None else (scale, group)
