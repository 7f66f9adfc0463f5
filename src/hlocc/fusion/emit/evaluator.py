"""Evaluates a kernel's nodes at one point of its domain, for a vector of neighbouring columns."""

from collections.abc import Sequence
from math import gcd, prod

from hlocc.codegen import types
from hlocc.codegen.scalar_ops import scalar_op
from hlocc.codegen.writer import Reg, Writer, integer, mangled, vector_type
from hlocc.fusion.emit.access import stepwise_nodes
from hlocc.fusion.kernel import Kernel
from hlocc.loops import index as ix
from hlocc.loops.index import LOADED, QUOTIENT, Atom, Index
from hlocc.loops.scalar import Node, reachable

_WIDEST_STRIDE = 4  # at which whole vectors are still worth loading
LANE = 3  # the variable that runs over the lanes of a vector; emitters number their own from here on


class Frame:
    """What all points of one kernel share: its buffers, and the emitter's variables."""

    def __init__(self, w: Writer, kernel: Kernel, pointers: Sequence[Reg]) -> None:
        self.w = w
        self.kernel = kernel
        self.pointers = pointers
        self.index_type = "i64" if needs_wide_indices(kernel) else "i32"
        self.variables: dict[int, Reg] = {}
        self.period, self.stepwise = stepwise_nodes(kernel)

    def variable(self, value: Reg, extent: int) -> Index:
        """An index that stands for `value`, which is in [0, extent)."""
        number = LANE + 1 + len(self.variables)
        self.variables[number] = self.w.resize(value, self.index_type)
        return ix.variable(number, extent)

    def compute(self, index: Index) -> Reg:
        """An index of the emitter's own variables."""
        return Point(self, (ix.ZERO,) * 3).compute(index)

    def integer(self, value: int) -> Reg:
        return integer(value, self.index_type)


def needs_wide_indices(kernel: Kernel) -> bool:
    """Sums may wrap around on the way, so only their results and what is divided must fit."""
    indices = kernel.indices
    divided = [atom.inner.bounds()[1] for index in indices for atom in index.atoms() if atom.kind == QUOTIENT]
    tested = [
        abs(n) for node in kernel.nodes if node.op == "within" and node.index for n in node.index.bounds()
    ]
    sizes = [buffer.size for buffer in kernel.buffers]
    return max([prod(kernel.domain), *sizes, *divided, *tested]) >= 2**31 - 2**24


class Point:
    """`at` gives the batch, row and column. With `lanes`, those are the first lane's, `step` columns apart."""

    def __init__(
        self,
        frame: Frame,
        at: Sequence[Index],
        lanes: int = 0,
        known: dict[int, Reg] | None = None,
        step: int = 1,
    ) -> None:
        self.frame, self.w, self.nodes = frame, frame.w, frame.kernel.nodes
        self.lanes = lanes if lanes > 1 else 0
        self.at = (at[0], at[1], at[2].plus(ix.variable(LANE, lanes), step))
        self.values: dict[int, Reg] = dict(known or {})
        may_cross = bool(frame.stepwise) and step == 1 and 0 < self.lanes <= frame.period
        self._straddles = may_cross and ix.quotient(self.at[2], frame.period).stride(LANE) != 0

    def evaluate(self, numbers: Sequence[int]) -> list[Reg]:
        if self._straddles:
            self._evaluate_at_both_ends(numbers)
        for number in reachable(self.nodes, list(numbers), self.values):
            self.values[number] = self._node(self.nodes[number])
        return [self.values[number] for number in numbers]

    def _evaluate_at_both_ends(self, numbers: Sequence[int]) -> None:
        """What belongs to a row, as its mean does, has at most two values in a vector that may cross rows."""
        stepwise, period = self.frame.stepwise, self.frame.period
        others = reachable(self.nodes, list(numbers), stepwise | self.values.keys())
        needed = {*numbers, *(need for number in others for need in self.nodes[number].needs())}
        if wanted := sorted(needed & stepwise - self.values.keys()):
            known = {number: value for number, value in self.values.items() if number not in stepwise}
            columns = [self.in_lane(self.at[2], lane) for lane in (0, self.lanes - 1)]
            ends = [
                Point(self.frame, (*self.at[:2], column), 0, known).evaluate(wanted) for column in columns
            ]
            place = ix.remainder(columns[0], period).plus(ix.variable(LANE, self.lanes))
            is_first = self.w.binary("icmp ult", self.compute(place), period)
            self.values |= {n: self.w.select(is_first, *pair) for n, *pair in zip(wanted, *ends)}

    def located(self, index: Index) -> Index:
        return ix.substitute(index, self.at)

    def raw(self, number: int) -> Reg:
        """What an unguarded load finds in memory, in every lane."""
        node = self.nodes[number]
        assert node.index is not None
        return self.w.spread(self.load(node.attr, self.located(node.index)), self.lanes)

    def prefetch(self, number: int, distance: int = 0) -> None:
        """Asks for the element this far beyond the one that a load reads, which need not exist."""
        node = self.nodes[number]
        assert node.index is not None
        here = self.address(node.attr, self.compute(self.in_lane(self.located(node.index), 0)))
        self.w.prefetch(self.w.address(here, types.memory_type(node.dtype), integer(distance, "i64")))

    def _node(self, node: Node) -> Reg:
        args = [self.values[arg] for arg in node.args]
        if node.op == "and" and Reg("true", "i1") in args:  # so that a load sees that it needs no guard
            return args[args[0].name == "true"]
        if node.index is None:
            return scalar_op(self.w, node, args, self.nodes[node.args[0]].dtype if args else node.dtype)
        index = self.located(node.index)
        if node.op == "load":
            return types.from_memory(self.w, self.load(node.attr, index, *args), node.dtype)
        if node.op == "index":
            return self.w.resize(self.compute(index), types.register_type(node.dtype), signed=True)
        return self._within(index, node.attr)

    def _within(self, index: Index, size: int) -> Reg:
        if self.lanes and size % self.lanes == 0 and self.stride(ix.quotient(index, self.lanes)) == 0:
            index, size = ix.quotient(index, self.lanes), size // self.lanes  # all lanes agree
        if (known := ix.is_within(index, size)) is not None:
            return Reg(str(known).lower(), "i1")
        return self.w.binary("icmp ult", self.compute(index), size)

    # Indices

    def stride(self, index: Index) -> int | None:
        """The distance between the elements of neighbouring lanes, if it is constant."""
        return None if self._varies_by_data(index) else index.stride(LANE)

    def _varies_by_data(self, index: Index) -> bool:
        return any(atom.kind == LOADED and self.values[atom.number].lanes for atom in index.atoms())

    def compute(self, index: Index) -> Reg:
        """Terms that do not vary by lane are summed first, in scalar registers."""
        w, total = self.w, None
        terms = sorted(((self._atom(atom), factor) for atom, factor in index.terms), key=lambda t: t[0].lanes)
        for value, factor in terms:
            term = value if factor == 1 else w.binary("mul", value, factor)
            total = term if total is None else w.binary("add", total, term)
        if total is None:
            return self.frame.integer(index.offset)
        return w.binary("add", total, index.offset) if index.offset else total

    def _atom(self, atom: Atom) -> Reg:
        element = self.frame.index_type
        if atom.kind == QUOTIENT:
            return self.w.binary("udiv", self.compute(atom.inner), atom.number)
        if atom.kind == LOADED:
            return self.w.resize(self.values[atom.number], element)
        if atom.number == LANE:
            return Reg(f"<{', '.join(f'{element} {n}' for n in range(self.lanes))}>", element, self.lanes)
        return self.frame.variables[atom.number]

    def in_lane(self, index: Index, lane: int) -> Index:
        def fixed(atom: Atom) -> Index:
            return Index((), lane) if atom.kind != LOADED and atom.number == LANE else Index(((atom, 1),))

        return ix.replace_atoms(index, fixed)

    def offsets(self, index: Index) -> list[Reg]:
        """The index in each lane."""
        if self._varies_by_data(index):
            return [self.w.lane(self.compute(index), lane) for lane in range(self.lanes)]
        return [self.compute(self.in_lane(index, lane)) for lane in range(self.lanes or 1)]

    # Memory

    def address(self, buffer: int, offset: Reg) -> Reg:
        element = types.memory_type(self.frame.kernel.buffers[buffer].dtype)
        return self.w.address(self.frame.pointers[buffer], element, offset)

    def alignment(self, buffer: int, first: Index) -> int:
        itemsize = self.frame.kernel.buffers[buffer].dtype.itemsize
        return gcd(16, itemsize * gcd(first.offset, *(factor for _, factor in first.terms)))

    def load(self, buffer: int, index: Index, guard: Reg | None = None) -> Reg:
        """Where the guard is false, the index may be out of range and the value is anything."""
        w, size = self.w, self.frame.kernel.buffers[buffer].size
        stride = self.stride(index)
        if guard is not None and (guard.name == "true" or ix.is_within(index, size)):
            guard = None
        if stride == 0:
            if guard is not None and guard.lanes:
                guard = w.binary("icmp ult", self.compute(index), size)
            return self._read(buffer, index, guard)
        if stride is not None and abs(stride) <= _WIDEST_STRIDE:
            special = self._aligned_vectors if w.target.is_gpu else self._span
            if value := special(buffer, index, stride, guard):
                return value
            if abs(stride) == 1 and size >= self.lanes and (guard is None or not guard.lanes):
                first = self.in_lane(index, 0 if stride == 1 else self.lanes - 1)
                value = self._read(buffer, first, guard, self.lanes)
                return value if stride == 1 else w.shuffle(value, range(self.lanes - 1, -1, -1))
        if self._varies_by_data(index):
            offsets = enumerate(self.offsets(index))
            return w.vector([self._read(buffer, at, guard and w.lane(guard, n)) for n, at in offsets])
        lanes = range(self.lanes)
        return w.vector(
            [self._read(buffer, self.in_lane(index, n), guard and w.lane(guard, n)) for n in lanes]
        )

    def _read(self, buffer: int, at: Index | Reg, guard: Reg | None, lanes: int = 0, align: int = 0) -> Reg:
        """Where the guard is false this reads the start of the buffer, which needs no branch."""
        dtype, size = self.frame.kernel.buffers[buffer]
        if isinstance(at, Index):
            # LLVM joins aligned scalars into a vector, which must not reach past the buffer.
            align = gcd(self.alignment(buffer, at), 0 if lanes else size * dtype.itemsize)
            at = self.compute(at)
        element = types.memory_type(dtype)
        address = self.address(buffer, at if guard is None else self.w.select(guard, at, 0))
        text = f"load {vector_type(element, lanes)}, {address}, align {align or dtype.itemsize}"
        return self.w.pure(text, element, lanes)

    def _aligned_vectors(self, buffer: int, index: Index, stride: int, guard: Reg | None) -> Reg | None:
        """For a GPU, a stencil's neighbours or the fields of records, out of aligned vectors.

        Each of those lies wholly inside the buffer or outside, and nodes that need the same one share it.
        """
        w, (dtype, size), first = self.w, self.frame.kernel.buffers[buffer], self.in_lane(index, 0)
        most = self.lanes if stride == 1 else 16 // dtype.itemsize
        width = gcd(most, size, *(factor for _, factor in first.terms))
        is_plain = not first.offset % self.lanes and not (guard and guard.lanes)
        if (
            stride == -1
            or width <= abs(stride) // 2 + 1
            or (stride == 1 and (is_plain or width < self.lanes))
        ):
            return None
        parts = []
        for lane in range(self.lanes):
            number, place = divmod(first.offset + lane * stride, width)
            offset = self.compute(Index(first.terms, number * width))
            offset = offset if guard is None else w.intrinsic("umin", offset, size - width)
            parts.append(
                w.lane(self._read(buffer, offset, None, width, gcd(16, width * dtype.itemsize)), place)
            )
        return w.vector(parts)

    def _span(self, buffer: int, index: Index, stride: int, guard: Reg | None) -> Reg | None:
        """For the CPU, the lanes out of one long vector that may reach past the buffer."""
        w, (dtype, size), gap = self.w, self.frame.kernel.buffers[buffer], abs(stride)
        if gap == 1 and not (guard and guard.lanes):
            return None
        element, count = types.memory_type(dtype), self.lanes * gap
        first = self.in_lane(index, 0 if stride > 0 else self.lanes - 1)
        # Starting at a whole record lets its fields share the load.
        skew = 0 if any(factor % gap for _, factor in first.terms) else first.offset % gap
        first, picks = first.plus(-skew), range(skew, count, gap)[:: stride // gap]
        if first.bounds()[0] >= 0 and first.bounds()[1] + count <= size:
            return w.shuffle(self._read(buffer, first, None, count), picks)
        start = self.compute(first)
        address = self.address(buffer, w.resize(start, "i64", signed=True))
        # LLVM 22 aborts on masked loads of odd widths, and drops a mask that is partly constant.
        if stride == 1 and dtype.itemsize >= 4 and count.bit_count() == 1:
            args = [
                address,
                w.binary("icmp ult", self.compute(index), size),
                Reg("zeroinitializer", element, count),
            ]
            text = w.call_text(
                f"llvm.masked.load.{mangled(element, count)}.p0", vector_type(element, count), args
            )
            return w.pure(text.replace("(ptr ", "(ptr align 1 ", 1), element, count)
        copy, is_cut = w.stack_array(element, count), w.binary("icmp uge", start, max(size - count + 1, 0))

        def copy_element(number: Reg, _: list[Reg]) -> None:
            offset = w.intrinsic("umin", w.binary("add", start, number), size - 1)
            w.spill(self._read(buffer, offset, None), copy, number)

        with w.when(is_cut):
            w.loop(0, self.frame.integer(count), copy_element)
        return w.shuffle(w.load(w.select(is_cut, copy, address), element, count, dtype.itemsize), picks)
