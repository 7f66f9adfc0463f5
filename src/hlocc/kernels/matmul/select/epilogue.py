"""Finds the work after a dot that its kernel can do before it stores the result.

In `h = gelu(x @ w + b)` all that depends on the product ends in the one value `h`, so the kernel can store
that instead. When a gradient needs `x @ w + b` as well, the kernel stores both.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from hlocc.ir import Computation, Instruction, Shape, build, dtypes
from hlocc.ir.match import splat_value
from hlocc.kernels.matmul.select.factors import result_layout
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.layouts import Layout, Placed, sources

_FLOATS = (dtypes.BF16, dtypes.F16, dtypes.F32)
# An epilogue and a loop kernel may differ in the last bits of these.
_APPROXIMATE = {"divide", "exponential", "log", "sqrt", "rsqrt", "erf", "tanh"}
_ARITHMETIC = {"add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "select", *_APPROXIMATE}
_MOST_OPS = 48
_MOST_INPUTS = 6
_MOST_MATRICES = 2  # inputs as large as the result: each takes as many registers as the product


class Epilogue(NamedTuple):
    """`function` takes the product and the `inputs`, and gives the `outputs`, which all lie as `layout` says."""

    outputs: tuple[Instruction, ...]
    layout: Layout
    inputs: tuple[Placed, ...] = ()
    function: Computation | None = None  # None if the product is stored as it is

    def matrices(self) -> int:
        return sum(map(_is_full, self.inputs))


def _is_full(placed: Placed) -> bool:
    return all(stride for runs in placed.layout.axes[-2:] for _, stride in runs)


def _is_supported(inst: Instruction) -> bool:
    if inst.opcode == "convert":
        return inst.dtype in _FLOATS and inst.operands[0].dtype in (*_FLOATS, dtypes.S32, dtypes.PRED)
    if inst.opcode == "compare":
        return inst.operands[0].dtype in _FLOATS and not inst.attrs["total_order"]
    return inst.opcode in _ARITHMETIC and inst.dtype in _FLOATS


def _scalar(inst: Instruction, operands: list[Instruction]) -> Instruction:
    return inst.with_operands(operands, Shape(inst.dtype))


class _Builder:
    """Writes the scalar computation, one instruction of the graph at a time."""

    def __init__(self, graph: Graph, dot: Instruction) -> None:
        self.graph = graph
        self.layout = result_layout(dot)
        self.product = build.parameter(0, Shape(dot.dtype))
        self.scalars = {dot: self.product}
        self.inputs: dict[Placed, Instruction] = {}
        self._recomputed: dict[Placed, Instruction] = {}

    def add(self, inst: Instruction) -> bool:
        """Whether `inst`, which uses the product, could be added."""
        if inst.opcode in ("reshape", "transpose"):
            self.scalars[inst] = self.scalars[inst.operands[0]]
            return True
        if not _is_supported(inst) or len(self.scalars) + len(self._recomputed) > _MOST_OPS:
            return False
        args = [self.scalars.get(x) or self._other(Placed(x, self.layout)) for x in inst.operands]
        if None in args:
            return False
        self.scalars[inst] = _scalar(inst, list(filter(None, args)))
        return len(self.inputs) <= _MOST_INPUTS and sum(map(_is_full, self.inputs)) <= _MOST_MATRICES

    def _other(self, placed: Placed) -> Instruction | None:
        """A value that does not depend on the product: computed here if that spares storing it, else loaded."""
        if (value := splat_value(placed.array)) is not None:
            return build.constant(value)
        found = self._earliest(placed)
        if found is None or found.array.dtype not in (*_FLOATS, dtypes.PRED, dtypes.S32):
            return None
        array, layout = found
        if found not in self._recomputed and self._is_computed(found) and self._leaves(array) <= 1:
            args = [self._other(Placed(x, layout)) for x in array.operands]
            if None in args:
                return None
            self._recomputed[found] = _scalar(array, list(filter(None, args)))
        if found in self._recomputed:
            return self._recomputed[found]
        # A mask made of indices costs nothing in a loop kernel, and a pass over memory here.
        if _is_full(found) and array.dtype is dtypes.PRED and array.opcode != "parameter":
            return None
        return self.inputs.setdefault(found, build.parameter(len(self.inputs) + 1, Shape(array.dtype)))

    def _earliest(self, placed: Placed) -> Placed | None:
        best = None
        for source in sources(placed):
            strides = source.layout.strides()
            # A matrix that lies across the result would be read one element at a time.
            if strides is not None and (not _is_full(source) or self._lies_alike(strides)):
                best = source
            if source.array in self.graph.stored:
                break
        return best

    def _lies_alike(self, strides: tuple[int, ...]) -> bool:
        own = self.layout.strides() or ()
        return any(mine == theirs == 1 for mine, theirs in zip(own[-2:], strides[-2:]))

    def _is_computed(self, placed: Placed) -> bool:
        return _is_full(placed) and _is_supported(placed.array) and placed.array not in self.graph.stored

    def _leaves(self, array: Instruction) -> int:
        """How many arrays of its own size an elementwise expression reads."""
        seen, pending, leaves = {array}, [array], 0
        while pending and len(seen) <= _MOST_OPS:
            inst = pending.pop()
            if inst not in self.graph.stored and (_is_supported(inst) or inst.opcode == "reshape"):
                pending += [x for x in dict.fromkeys(inst.operands) if x not in seen]
                seen.update(inst.operands)
            elif inst.opcode != "broadcast":
                leaves += 1
        return _MOST_OPS if pending else leaves

    def copies_are_unseen(self) -> bool:
        """Whether each approximation that other kernels compute too is seen there only through a dot."""
        copies = (array for array, _ in self._recomputed if array.opcode in _APPROXIMATE)
        return all(self.graph.ends_in_dots(array, apart_from=self.scalars) for array in copies)

    def finish(self, *outputs: Instruction) -> Epilogue:
        results = [self.scalars[output] for output in outputs]
        if results == [self.product]:
            return Epilogue(outputs, self.layout)
        function = Computation.of("epilogue", [self.product, *self.inputs.values()], build.pack(results))
        return Epilogue(outputs, self.layout, tuple(self.inputs), function)


def find_epilogues(dot: Instruction, graph: Graph) -> Iterator[Epilogue]:
    """Ever longer epilogues. The first stores the dot itself."""
    builder = _Builder(graph, dot)
    yield builder.finish(dot)
    last, pending = dot, _Frontier(graph, dot)
    while last not in graph.stored and (inst := pending.pop()) and inst not in graph.taken:
        if inst.opcode == "transpose":
            layout = builder.layout.after(inst)
            if pending.waiting() or layout is None or not layout.is_matrix():
                break
            builder.layout = layout
        if not builder.add(inst):
            break
        if not pending.waiting():
            last = inst
            if builder.copies_are_unseen():
                yield builder.finish(inst)
                if with_activation := _with_activation(builder, inst):
                    yield with_activation
        elif inst in graph.stored:
            break
        pending.push_users(inst)


def _with_activation(builder: _Builder, value: Instruction) -> Epilogue | None:
    """Also stores a function of `value` alone that another dot needs."""
    graph, scalars = builder.graph, builder.scalars
    known, pending = {value: scalars[value]}, _Frontier(graph, value)
    if len(graph.users[value]) < 2:
        return None
    while len(known) < _MOST_OPS and (inst := pending.pop()):
        if not _is_supported(inst) or inst in graph.taken:
            continue
        if all(x in known or splat_value(x) is not None for x in inst.operands):
            args = [known.get(x) or build.constant(splat_value(x)) for x in inst.operands]
            known[inst] = _scalar(inst, args)
            if inst.dtype in _FLOATS and graph.feeds_dot(inst):
                if any(x.opcode in _APPROXIMATE for x in known if x is not value) and not graph.ends_in_dots(
                    inst
                ):
                    return None
                builder.scalars = scalars | known
                found = builder.finish(value, inst)
                builder.scalars = scalars
                return found
            pending.push_users(inst)
    return None


class _Frontier:
    """The users of a growing set of instructions, in program order."""

    def __init__(self, graph: Graph, start: Instruction) -> None:
        self._graph = graph
        self._heap: list[tuple[int, Instruction]] = []
        self._seen: set[Instruction] = set()
        self.push_users(start)

    def push_users(self, inst: Instruction) -> None:
        for user in self._graph.users[inst]:
            if user not in self._seen:
                self._seen.add(user)
                heapq.heappush(self._heap, (self._graph.position[user], user))

    def pop(self) -> Instruction | None:
        return heapq.heappop(self._heap)[1] if self._heap else None

    def waiting(self) -> bool:
        return bool(self._heap)
