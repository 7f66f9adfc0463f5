"""Finds the work after a dot that its kernel can do before it stores the result.

In `h = gelu(x @ w + b)` all that depends on the product ends in the one value `h`, so the kernel can store
that instead. When a gradient needs `x @ w + b` as well, the kernel stores both.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from hlocc.dsl import triton
from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.match import splat_value
from hlocc.kernels.matmul.op import GroupedDot
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.operands import Loads, Sizes, is_at_hand
from hlocc.kernels.matmul.select.placement import WINDOWS, Placed
from hlocc.loops import index as ix
from hlocc.loops.moves import coordinates

_STORED_TYPES = (dtypes.BF16, dtypes.F16, dtypes.F32)
_INPUT_TYPES = (*_STORED_TYPES, dtypes.S32, dtypes.PRED)
# An epilogue and a loop kernel may differ in the last bits of these.
_APPROXIMATE = {"divide", "exponential", "log", "sqrt", "rsqrt", "erf", "tanh"}
_MAX_OPS = 48
_MAX_INPUTS = 6
_MAX_MATRICES = 2  # inputs as large as the result: each takes as many registers as the product


class Epilogue(NamedTuple):
    """`function` takes the product and the `inputs`, and gives the `outputs`, which all lie as `result` does."""

    outputs: tuple[Instruction, ...]
    result: Placed
    inputs: tuple[Placed, ...] = ()
    function: Computation | None = None  # None if the product is stored as it is
    base: Instruction | None = None  # the array in which the result is a slot

    @property
    def is_bare(self) -> bool:
        """Whether the product is stored as it is, in an array of its own."""
        return not (self.function or self.base)

    def operations(self) -> int:
        """How many instructions of the program it spares another kernel."""
        return sum(x.op.is_elementwise for x in self.function.instructions) if self.function else 0

    def matrices(self) -> int:
        return sum(placed.is_full() for placed in self.inputs)

    def loaded_bytes(self) -> int:
        """What it reads for each element, from inputs as large as the result."""
        return sum(placed.array.dtype.itemsize for placed in self.inputs if placed.is_full())

    def stored_bytes(self) -> int:
        return sum(output.dtype.itemsize for output in self.outputs)


def _is_supported(inst: Instruction) -> bool:
    """Whether an epilogue may hold an op: one on floats that Triton has, but for the long code of a power."""
    if not inst.op.is_elementwise or inst.opcode == "power":
        return False
    source = inst.operands[0].dtype
    is_on_floats = (
        source.is_float and not inst.op.total_order
        if isinstance(inst.op, ops.Compare)
        else inst.dtype.is_float
    )
    return is_on_floats and source in _INPUT_TYPES and triton.supports(inst.opcode, inst.dtype, source)


def _scalar(inst: Instruction, operands: list[Instruction]) -> Instruction:
    return inst.with_operands(operands, Shape(inst.dtype))


def _placed_result(dot: Instruction) -> Placed:
    """The result as a batch of matrices. Groups of rows all write to the same one."""
    if isinstance(dot.op, GroupedDot):
        dims = (dot.operands[2].shape.size - 2, *dot.dims[-2:])
        stored = dot.dims
    else:
        batch, m, n, _ = Sizes.of(dot)
        dims = stored = (*batch, m, n)
    at = [ix.variable(*axis) for axis in enumerate(dims)]
    return Placed(dot, dims, ix.join(at[-len(stored) :], stored))


class _Builder:
    """Writes the scalar computation, one instruction of the graph at a time."""

    def __init__(self, graph: Graph, dot: Instruction, in_place: bool) -> None:
        self.graph, self.dot, self.in_place = graph, dot, in_place
        self.result = _placed_result(dot)
        self.product = build.parameter(0, Shape(dot.dtype))
        self.scalars = {dot: self.product}
        self.inputs: dict[Placed, Instruction] = {}
        self._recomputed: dict[Placed, Instruction] = {}

    def add(self, inst: Instruction) -> bool:
        """Whether `inst`, which uses the product, could be added."""
        if inst.opcode in ("reshape", "transpose"):
            self.scalars[inst] = self.scalars[inst.operands[0]]
            return True
        if not _is_supported(inst) or len(self.scalars) + len(self._recomputed) > _MAX_OPS:
            return False
        args = [self.scalars.get(x) or self._other(self.result.within(x)) for x in inst.operands]
        if None in args:
            return False
        self.scalars[inst] = _scalar(inst, list(filter(None, args)))
        return len(self.inputs) <= _MAX_INPUTS and sum(x.is_full() for x in self.inputs) <= _MAX_MATRICES

    def _other(self, placed: Placed) -> Instruction | None:
        """A value that does not depend on the product: computed here if that spares storing it, else loaded."""
        if (value := splat_value(placed.array)) is not None:
            return build.constant(value)
        found = self._earliest(placed)
        if found is None or found.array.dtype not in _INPUT_TYPES:
            return None
        array = found.array
        if found not in self._recomputed and self._is_computed(found) and self._leaves(array) <= 1:
            args = [self._other(found.within(x)) for x in array.operands]
            if None in args:
                return None
            self._recomputed[found] = _scalar(array, list(filter(None, args)))
        if found in self._recomputed:
            return self._recomputed[found]
        # A mask made of indices costs nothing in a loop kernel, and a pass over memory here.
        if found.is_full() and array.dtype is dtypes.PRED and array.opcode != "parameter":
            return None
        return self.inputs.setdefault(found, build.parameter(len(self.inputs) + 1, Shape(array.dtype)))

    def _earliest(self, placed: Placed) -> Placed | None:
        best = None
        source: Placed | None = placed
        while source:
            strides = source.strides()
            # A matrix that lies across the result would be read one element at a time.
            is_aligned = strides is not None and (not source.is_full() or self._lies_alike(strides))
            if is_aligned and self._follows(source):
                best = source
            if source.array in self.graph.stored:
                break
            source = (
                source.before_window()
                if self.in_place and source.array.opcode in WINDOWS
                else source.before()
            )
        return best

    def _follows(self, placed: Placed) -> bool:
        loads = Loads(_INPUT_TYPES, in_place=True, aligned=True)
        return placed.is_plain or (loads.takes(placed) and is_at_hand(placed, self.dot, self.graph))

    def _lies_alike(self, strides: tuple[int, ...]) -> bool:
        own = self.result.strides() or ()
        return any(mine == theirs == 1 for mine, theirs in zip(own[-2:], strides[-2:]))

    def _is_computed(self, placed: Placed) -> bool:
        return placed.is_full() and _is_supported(placed.array) and placed.array not in self.graph.stored

    def _leaves(self, array: Instruction) -> int:
        """How many arrays of its own size an elementwise expression reads."""
        seen, pending, leaves = {array}, [array], 0
        while pending and len(seen) <= _MAX_OPS:
            inst = pending.pop()
            if inst not in self.graph.stored and (_is_supported(inst) or inst.opcode == "reshape"):
                pending += [x for x in dict.fromkeys(inst.operands) if x not in seen]
                seen.update(inst.operands)
            elif inst.opcode != "broadcast":
                leaves += 1
        return _MAX_OPS if pending else leaves

    def copies_are_unseen(self) -> bool:
        """Whether each approximation that other kernels compute too is seen there only through a dot."""
        copies = (x.array for x in self._recomputed if x.array.opcode in _APPROXIMATE)
        return all(self.graph.ends_in_dots(array, apart_from=self.scalars) for array in copies)

    def finish(self, *outputs: Instruction) -> Epilogue:
        results, result = [self.scalars[output] for output in outputs], self.result.within(outputs[0])
        if results == [self.product]:
            return Epilogue(outputs, result)
        function = Computation.of("epilogue", [self.product, *self.inputs.values()], build.pack(results))
        return Epilogue(outputs, result, tuple(self.inputs), function)


def _into_slot(epilogue: Epilogue, update: Instruction, graph: Graph) -> Epilogue | None:
    """The epilogue that also does the dynamic-update-slice of its result, if nothing else reads the old array."""
    base, value, *starts = update.operands
    if epilogue.outputs != (value,) or graph.users[base] != [update] or base in graph.stored:
        return None
    slot = epilogue.result.in_slot(update, starts)
    if not (slot and slot.starts() and slot.is_matrix() and Loads(_STORED_TYPES, aligned=True).takes(slot)):
        return None
    return epilogue._replace(outputs=(update,), result=slot, base=base)


def find_epilogues(dot: Instruction, graph: Graph, *, in_place: bool = False) -> Iterator[Epilogue]:
    """Ever longer epilogues. The first stores the dot itself. `in_place` lets them read and write dynamic slices."""
    builder = _Builder(graph, dot, in_place)
    yield builder.finish(dot)
    last, pending = dot, _Frontier(graph, dot)
    while last not in graph.stored and (inst := pending.pop()) and inst not in graph.taken:
        if inst.opcode == "dynamic-update-slice" and in_place and not pending.waiting():
            is_whole = inst.operands[1] is last and builder.copies_are_unseen()
            if is_whole and (updating := _into_slot(builder.finish(last), inst, graph)):
                yield updating
        if isinstance(inst.op, ops.Transpose):
            at = coordinates(builder.result.index, inst.operands[0].dims)
            moved = Placed(inst, builder.result.dims, ix.join([at[a] for a in inst.op.dimensions], inst.dims))
            if pending.waiting() or not moved.is_matrix():
                break
            builder.result = moved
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
    while len(known) < _MAX_OPS and (inst := pending.pop()):
        if not _is_supported(inst) or inst in graph.taken:
            continue
        if all(x in known or splat_value(x) is not None for x in inst.operands):
            args = [known.get(x) or build.constant(splat_value(x)) for x in inst.operands]
            known[inst] = _scalar(inst, args)
            if inst.dtype.is_float and graph.feeds_dot(inst):
                is_approximate = any(x.opcode in _APPROXIMATE for x in known if x is not value)
                if is_approximate and not graph.ends_in_dots(inst):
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
