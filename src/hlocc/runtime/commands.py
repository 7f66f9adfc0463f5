"""Encodes thunks as the commands of `executor.records`, and decides what a GPU replays as graphs."""

import itertools
import struct
from collections.abc import Callable, Sequence

from hlocc.intmath import ceil_div
from hlocc.native.language import WORD
from hlocc.program import thunks as t
from hlocc.program.kernel import CUDA_SWIZZLES, TENSOR_MAP, TensorMap
from hlocc.runtime import driver as d
from hlocc.runtime.branches import Waits, narrow_kernels, waits_of
from hlocc.runtime.executor import records as r

Code = list[int]

FEWEST_LAUNCHES_IN_GRAPH = 3  # a graph launch costs about as much as two kernel launches
MOST_UNROLLED_LAUNCHES = 512  # a longer counted loop replays a graph of some iterations
LAUNCHES_PER_LOOP_GRAPH = 128
PARTS_PER_GRAPH = 6
STAMP = "stamp"  # the name of the library step that stands for this command


class Encoder:
    """`call_number` gives a library step's place in the plan's functions. With `branches`, graphs may fork."""

    def __init__(
        self,
        program: t.Program,
        call_number: Callable[[t.LibraryThunk], int],
        can_capture: Callable[[t.LibraryThunk], bool] = lambda _: True,
        *,
        branches: bool = False,
    ) -> None:
        self.branches = branches
        self.program, self.call_number, self.can_capture = program, call_number, can_capture
        self.is_gpu = program.is_gpu
        self.graph_count = 0
        self._cooperative = {n for n, kernel in enumerate(program.kernels) if kernel.is_cooperative}
        self._narrow = narrow_kernels(program)

    def encode(self, thunks: Sequence[t.Thunk], graphs: bool) -> Code:
        code: Code = []
        for is_fixed, group in itertools.groupby(thunks, lambda x: graphs and self._is_short([x])):
            if is_fixed:
                code += self._graph(list(group))
            else:
                code += [word for thunk in group for word in self._one(thunk, graphs)]
        return code

    def _launches(self, thunks: Sequence[t.Thunk]) -> float:
        """How many the thunks unroll to: infinity if the host must take part."""
        total = 0.0
        for thunk in thunks:
            if isinstance(thunk, t.WhileThunk) and thunk.trip_count is not None:
                total += thunk.trip_count and thunk.trip_count * max(self._launches(thunk.body), 1)
            elif isinstance(thunk, t.WhileThunk | t.ConditionalThunk):
                return float("inf")
            else:
                total += 1 if self._is_capturable(thunk) else float("inf")
        return total

    def _is_capturable(self, thunk: t.Thunk) -> bool:
        """No HIP graph is known to keep a launch cooperative, and an ordinary one could hang."""
        if isinstance(thunk, t.KernelThunk) and thunk.kernel in self._cooperative:
            return not self.program.target.startswith("gfx")
        return not isinstance(thunk, t.LibraryThunk) or self.can_capture(thunk)

    def _is_short(self, thunks: Sequence[t.Thunk]) -> bool:
        return self._launches(thunks) <= MOST_UNROLLED_LAUNCHES

    def _graph(self, thunks: Sequence[t.Thunk], predicate: t.Slice | None = None) -> Code:
        if self._launches(thunks) < (1 if predicate else FEWEST_LAUNCHES_IN_GRAPH):
            return self.encode(thunks, graphs=False)
        return self._replayed(thunks, self._body(thunks), predicate)

    def _body(self, thunks: Sequence[t.Thunk]) -> Code:
        waits = (
            waits_of(thunks, self._cooperative, self._narrow) if self.branches else [None] * (len(thunks) + 1)
        )
        return self._parts(thunks, waits) + _branch(waits[-1])

    def _parts(self, thunks: Sequence[t.Thunk], waits: Sequence[Waits]) -> Code:
        """The body of a graph: smaller graphs, which serve when the whole has never seen its addresses."""
        match thunks:
            case []:
                return []
            case [t.WhileThunk(body=body, trip_count=int(count))]:
                return _branch(waits[0]) + _command(r.REPEAT, count, *self._part(body, self._body(body)))
            case [t.LibraryThunk() as call]:  # replaying it is cheaper than calling Python and the library
                return _branch(waits[0]) + self._replayed(thunks, self._one(call, graphs=False))
            case [_]:
                return _branch(waits[0]) + self.encode(thunks, graphs=False)
        size = ceil_div(len(thunks), PARTS_PER_GRAPH)
        parts = [(thunks[at : at + size], waits[at : at + size]) for at in range(0, len(thunks), size)]
        return [word for part, own in parts for word in self._part(part, self._parts(part, own))]

    def _part(self, thunks: Sequence[t.Thunk], body: Code) -> Code:
        return body if self._launches(thunks) < FEWEST_LAUNCHES_IN_GRAPH else self._replayed(thunks, body)

    def _replayed(self, thunks: Sequence[t.Thunk], body: Code, predicate: t.Slice | None = None) -> Code:
        places = [place for thunk in t.walk(thunks) for place in t.slices_of(thunk)]
        allocations = sorted({place.allocation for place in (*places, predicate) if place})
        repetition = (1, predicate.allocation, predicate.offset) if predicate else (0, 0, 0)
        self.graph_count += 1
        return _command(r.GRAPH, self.graph_count - 1, *repetition, len(allocations), *allocations, *body)

    def _one(self, thunk: t.Thunk, graphs: bool) -> Code:
        if isinstance(thunk, t.KernelThunk):
            kernel = self.program.kernels[thunk.kernel]
            if not all(kernel.grid):
                return []
            operands = _operands(thunk.arguments)
            maps: Code = []
            for kind, value in kernel.scalars:
                if kind == TENSOR_MAP:
                    operands += [r.TENSOR_MAP, len(maps)]
                    maps += _tensor_map(kernel.tensor_maps[int(value)], thunk.arguments)
                else:
                    operands += [r.IMMEDIATE, *_packed(kind[-1], [value], words=1)]
            launch = (*kernel.grid, kernel.block, kernel.dynamic_lds_bytes)
            on_gpu = r.COOPERATIVE_LAUNCH if kernel.is_cooperative else r.LAUNCH
            kind_of_kernel = on_gpu if self.is_gpu else r.TASKS
            return _command(kind_of_kernel, thunk.kernel, len(operands) // 2, *launch, *operands, *maps)
        if isinstance(thunk, t.LibraryThunk) and thunk.name == STAMP:
            return _command(r.STAMP, thunk.config["log"], thunk.config["step"])
        if isinstance(thunk, t.LibraryThunk):
            operands = _operands(thunk.arguments)
            return _command(r.CALL, self.call_number(thunk), len(thunk.arguments), 0, 0, 0, 0, 0, *operands)
        if isinstance(thunk, t.CopyThunk):
            return _command(r.COPY, thunk.source.size, *_operands([thunk.source, thunk.destination]))
        if isinstance(thunk, t.ConditionalThunk):
            branches = [_command(r.REPEAT, 1, *self.encode(branch, graphs)) for branch in thunk.branches]
            return _command(r.SWITCH, *thunk.selector, len(branches), *itertools.chain(*branches))
        if thunk.trip_count is not None:
            return self._counted_loop(thunk.body, thunk.trip_count, graphs)
        assert thunk.predicate is not None
        # The loop is rotated, so that an iteration is one graph and at most one round trip.
        steps = thunk.body + thunk.condition
        is_one_graph = graphs and self._is_short(steps)
        iteration = self._graph(steps, thunk.predicate) if is_one_graph else self.encode(steps, graphs)
        return self.encode(thunk.condition, graphs) + _command(r.WHILE, *thunk.predicate, 0, *iteration)

    def _counted_loop(self, body: tuple[t.Thunk, ...], count: int, graphs: bool) -> Code:
        if not graphs or not self._is_short(body):
            return _command(r.REPEAT, count, *self.encode(body, graphs))
        chunk = max(1, int(LAUNCHES_PER_LOOP_GRAPH / max(self._launches(body), 1)))
        whole, rest = (self._graph([t.WhileThunk((), None, body, n)]) for n in (chunk, count % chunk))
        return _command(r.REPEAT, count // chunk, *whole) + rest


def _command(kind: int, *words: int) -> Code:
    return [kind, len(r.Command.FIELDS) + len(words), *words]


def _branch(waits: Waits) -> Code:
    return [] if waits is None else _command(r.BRANCH, len(waits), *waits)


def _operands(slices: Sequence[t.Slice]) -> Code:
    return [word for place in slices for word in (place.allocation, place.offset)]


def _packed(kind: str, values: Sequence[int | float], words: int) -> Code:
    """A C array of this struct format, padded to so many words."""
    array = struct.pack(f"<{len(values)}{kind}", *values)
    return list(struct.unpack(f"<{words}q", array.ljust(WORD * words, b"\0")))


def _tensor_map(tensor: TensorMap, arguments: Sequence[t.Slice]) -> Code:
    """The words of a `records.TensorMap`. CUDA lists the contiguous axis first."""
    place, rank = arguments[tensor.argument], len(tensor.dims)
    element, swizzle = d.CUDA_TENSOR_MAP_TYPES[tensor.element], CUDA_SWIZZLES[tensor.swizzle_bytes]
    arrays = (("Q", tensor.dims), ("Q", tensor.stride_bytes), ("I", tensor.box), ("I", (1,) * rank))
    words = [word for kind, values in arrays for word in _packed(kind, values[::-1], rank)]
    return [place.allocation, place.offset + tensor.offset_bytes, element, rank, swizzle, *words]


def donors(program: t.Program) -> list[int]:
    """The table for `Plan.donors`."""
    by_result = {result: t.FIRST_PARAMETER + parameter for parameter, result in program.donations.items()}
    return [by_result.get(result, 0) for result in range(len(program.results))]
