"""The swept matrices of an attention as the bulk copy engine sees them: one axis for each digit of their index."""

from typing import NamedTuple

from hlocc.dsl.hopper import PANEL
from hlocc.dsl.triton import bulk
from hlocc.kernels.attention.form import DEPTH, Form, Matrix
from hlocc.loops.index import VARIABLE, Digit, Index
from hlocc.loops.scalar import reachable
from hlocc.program.kernel import TensorMap


class BulkView(NamedTuple):
    """A tile's coordinates are the values of `digits` at its first line, and then the depth."""

    digits: tuple[Digit, ...]
    tensor: TensorMap


def bulk_view(form: Form, matrix: Matrix, lines: int) -> BulkView | None:
    """For a matrix that is multiplied as it is stored, and whose tiles of so many lines are boxes that end with it."""
    nodes = form.scores.nodes
    node, varying = nodes[matrix.element], {form.swept, DEPTH}
    if node.op != "load" or node.dtype is not matrix.dtype or node.index is None:
        return None
    if any(x and x.variables & varying for x in (nodes[n].index for n in reachable(nodes, node.needs()))):
        return None
    outer: list[Digit] = []
    inner: dict[int, list[Digit]] = {form.swept: [], DEPTH: []}
    for digit in node.index.digits():
        if digit.atom.kind == VARIABLE and digit.atom.number in varying:
            inner[digit.atom.number].insert(0, digit)
        elif Index(((digit.atom, 1),)).variables & varying:
            return None
        else:
            outer.append(digit)
    box = _box(inner[form.swept], lines)
    if box is None or [digit.size for digit in inner[DEPTH]] != [matrix.depth]:
        return None
    digits = (*outer, *inner[form.swept], *inner[DEPTH])
    dims, strides = [digit.size for digit in digits], [digit.stride for digit in digits]
    if min(strides) <= 0 or not bulk.can_copy(node.dtype, node.index.offset, dims, strides):
        return None
    box = [*[1] * len(outer), *box, PANEL]
    copied = bulk.descriptor(node.buffer, node.dtype, node.index.offset, dims, strides, box)
    return BulkView(digits[:-1], copied.tensor)


def _box(digits: list[Digit], lines: int) -> list[int] | None:
    """How many values of each digit, the highest first, so many consecutive lines span. None if they are no box."""
    box: list[int] = []
    unit = 1
    for digit in reversed(digits):
        span = max(lines // unit, 1) if digit.is_leading else min(max(lines // unit, 1), digit.size)
        if digit.unit != unit or (unit < lines and lines % unit) or (unit > lines and unit % lines):
            return None
        box.insert(0, span)
        unit *= digit.size
    return box if digits and digits[0].is_leading else None
