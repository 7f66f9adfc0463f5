"""Evaluates a kernel's nodes at one point of its domain, for a vector of neighbouring columns."""

from collections.abc import Mapping, Sequence
from math import gcd

from hlocc.dsl import Value, from_storage, minimum, register_type, select, select_each, vector
from hlocc.dsl.ref import MAX_ALIGNMENT
from hlocc.fusion.emit.frame import LANE, Frame, in_lane
from hlocc.ir.dtypes import PRED
from hlocc.loops import index as ix
from hlocc.loops.index import LOADED, Index
from hlocc.loops.precision import is_never_subnormal
from hlocc.loops.scalar import Node, reachable

_MAX_VECTOR_STRIDE = 4  # at which whole vectors are still worth loading


class Point:
    """The values of nodes at a batch, row and column. Further `lanes` follow, `step` columns apart.

    A point that was clamped into the domain is not `inside`: it loads as usual, and stores nothing.
    """

    def __init__(
        self,
        frame: Frame,
        at: Sequence[Index],
        lanes: int = 1,
        known: Mapping[int, Value] = {},
        *,
        step: int = 1,
        inside: Value | None = None,
    ) -> None:
        self.frame, self.nodes, self.lanes = frame, frame.kernel.nodes, lanes
        self.at = (at[0], at[1], at[2].plus(ix.variable(LANE, lanes), step))
        self.values = dict(known)
        self.inside = frame.always if inside is None else inside
        may_cross = bool(frame.stepwise) and step == 1 and 1 < lanes <= frame.period
        self._straddles = may_cross and ix.quotient(self.at[2], frame.period).stride(LANE) != 0

    def evaluate(self, numbers: Sequence[int]) -> list[Value]:
        """The values of nodes. One that is the same in every lane may be a scalar."""
        if self._straddles:
            self._evaluate_at_both_ends(numbers)
        for number in reachable(self.nodes, numbers, self.values):
            self.values[number] = self._node(self.nodes[number])
        return [self.values[number] for number in numbers]

    def vectors(self, numbers: Sequence[int]) -> list[Value]:
        """The values of nodes, each with all the point's lanes."""
        return [value.splat(self.lanes) for value in self.evaluate(numbers)]

    def _evaluate_at_both_ends(self, numbers: Sequence[int]) -> None:
        """Computes what belongs to a row, as its mean does, just twice in a vector that may cross rows."""
        stepwise, period = self.frame.stepwise, self.frame.period
        others = reachable(self.nodes, numbers, stepwise | self.values.keys())
        needed = {*numbers, *(need for number in others for need in self.nodes[number].needs())}
        if wanted := sorted(needed & stepwise - self.values.keys()):
            known = {number: value for number, value in self.values.items() if number not in stepwise}
            columns = [in_lane(self.at[2], lane) for lane in (0, self.lanes - 1)]
            first, last = (Point(self.frame, (*self.at[:2], c), 1, known).evaluate(wanted) for c in columns)
            place = ix.remainder(columns[0], period).plus(ix.variable(LANE, self.lanes))
            self.values.update(zip(wanted, select_each(self.compute(place) < period, first, last)))

    def _node(self, node: Node) -> Value:
        args = [self.values[arg] for arg in node.args]
        if node.op == "rsqrt" and self.frame.k.target.is_gpu and is_never_subnormal(self.nodes, node.args[0]):
            # The same bits, without three instructions that rescale.
            node = node._replace(op="rsqrt-of-normal")
        if node.index is None:
            return self.frame.k.apply(node, args, self.nodes[node.args[0]].dtype if args else node.dtype)
        index = self.located(node.index)
        if node.op == "load":
            raw = self._load(node.buffer, index, args[0] if args else self.frame.always)
            return from_storage(raw, node.dtype)
        if node.op == "index":
            return self.compute(index).signed.to(register_type(node.dtype))
        return self._within(index, node.limit)

    def _within(self, index: Index, size: int) -> Value:
        if size % self.lanes == 0 and self.stride(ix.quotient(index, self.lanes)) == 0:
            index, size = ix.quotient(index, self.lanes), size // self.lanes  # all lanes agree
        if (known := ix.is_within(index, size)) is not None:
            return self.frame.k.constant(known, PRED)
        return self.compute(index) < size

    # Indices

    def located(self, index: Index | None) -> Index:
        """An index over the kernel's domain, at this point."""
        assert index is not None
        return ix.substitute(index, self.at)

    def compute(self, index: Index) -> Value:
        return self.frame.compute(index, self.lanes, self.values)

    def stride(self, index: Index) -> int | None:
        """The distance between the elements of neighbouring lanes, if it is constant."""
        return None if self._varies_by_data(index) else index.stride(LANE)

    def _varies_by_data(self, index: Index) -> bool:
        return any(atom.kind == LOADED and self.values[atom.number].lanes > 1 for atom in index.atoms())

    def offsets(self, index: Index) -> list[Value]:
        """The index in each lane."""
        if self._varies_by_data(index):
            return list(self.compute(index))
        return [self.compute(in_lane(index, lane)) for lane in range(self.lanes)]

    # Loads that an emitter moves ahead

    def fetch(self, number: int) -> Value:
        """The bits that an unguarded load node finds in memory, in every lane."""
        node = self.nodes[number]
        return self._load(node.buffer, self.located(node.index), self.frame.always).splat(self.lanes)

    def supply(self, number: int, raw: Value) -> None:
        """Gives a load node the bits that were fetched for it."""
        self.values[number] = from_storage(raw, self.nodes[number].dtype)

    def prefetch(self, number: int, distance: int = 0) -> None:
        """Asks for the element this far beyond the one that a load node reads, which need not exist."""
        node = self.nodes[number]
        first = self.compute(in_lane(self.located(node.index), 0))
        self.frame.sources[node.buffer].at(first).prefetch(distance)

    # Loads. Where a guard is false, the index may be out of range and the value is anything.

    def _load(self, buffer: int, index: Index, guard: Value) -> Value:
        size, stride = self.frame.kernel.buffers[buffer].size, self.stride(index)
        if guard.number or ix.is_within(index, size):
            guard = self.frame.always
        if stride == 0:
            return self._read(buffer, index, guard if guard.lanes == 1 else self.compute(index) < size)
        if stride is not None and abs(stride) <= _MAX_VECTOR_STRIDE:
            strategy = self._from_aligned_vectors if self.frame.k.target.is_gpu else self._from_long_vector
            if (value := strategy(buffer, index, stride, guard)) is not None:
                return value
            if abs(stride) == 1 and size >= self.lanes and guard.lanes == 1:
                lowest = in_lane(index, 0 if stride == 1 else self.lanes - 1)
                return self._read(buffer, lowest, guard, self.lanes)[::stride]
        if self._varies_by_data(index):
            source = self.frame.sources[buffer]
            return vector([source[select(guard[n], at, 0)] for n, at in enumerate(self.compute(index))])
        return vector([self._read(buffer, in_lane(index, n), guard[n]) for n in range(self.lanes)])

    def _read(self, buffer: int, first: Index, guard: Value, lanes: int = 1) -> Value:
        """Neighbouring elements, or where the guard is false the buffer's first ones, which needs no branch."""
        (dtype, size), align = self.frame.kernel.buffers[buffer], self.frame.alignment(buffer, first)
        if lanes == 1:  # LLVM joins aligned scalars into a vector, which must not reach past the buffer
            align = gcd(align, size * dtype.itemsize)
        offset = self.compute(first) if guard.number else select(guard, self.compute(first), 0)
        return self.frame.sources[buffer].vectors(lanes).load(offset, align=align)

    def _from_aligned_vectors(self, buffer: int, index: Index, stride: int, guard: Value) -> Value | None:
        """For a GPU, picks a stencil's neighbours or the fields of records out of aligned vectors.

        Each of those lies wholly inside the buffer or outside, and nodes that need the same one share it.
        """
        (dtype, size), first = self.frame.kernel.buffers[buffer], in_lane(index, 0)
        width = gcd(self.lanes if stride == 1 else MAX_ALIGNMENT // dtype.itemsize, size, first.step)
        if stride == -1 or width <= abs(stride) // 2 + 1:
            return None
        is_plain = first.offset % self.lanes == 0 and guard.lanes == 1
        if stride == 1 and (is_plain or width < self.lanes):
            return None
        source, parts = self.frame.sources[buffer].vectors(width, aligned=True), []
        for lane in range(self.lanes):
            number, place = divmod(first.offset + lane * stride, width)
            offset = self.compute(Index(first.terms, number * width))
            parts.append(source[offset if guard.number else minimum(offset, size - width)][place])
        return vector(parts)

    def _from_long_vector(self, buffer: int, index: Index, stride: int, guard: Value) -> Value | None:
        """For the CPU, picks the lanes out of one long vector, which may reach past the buffer."""
        frame, gap = self.frame, abs(stride)
        if gap == 1 and guard.lanes == 1:
            return None
        k, source, size = frame.k, frame.sources[buffer], frame.kernel.buffers[buffer].size
        first, count = in_lane(index, 0 if stride > 0 else self.lanes - 1), self.lanes * gap
        # Starting at a whole record lets its fields share the load.
        skew = 0 if first.step % gap else first.offset % gap
        first, picks = first.plus(-skew), range(skew, count, gap)[:: stride // gap]
        if first.bounds()[0] >= 0 and first.bounds()[1] + count <= size:
            return self._read(buffer, first, frame.always, count).shuffle(picks)
        start = self.compute(first)
        in_place = source.at(start.signed)
        # LLVM 22 aborts on masked loads of odd widths, and drops a mask that is partly constant.
        if stride == 1 and source.dtype.itemsize >= 4 and count.bit_count() == 1:
            return in_place.load_masked(0, self.compute(index) < size)
        copy, is_cut = k.stack(source.dtype, count), start >= max(size - count + 1, 0)
        with k.when(is_cut), k.range(frame.integer(count)) as n:
            copy[n] = source[minimum(start + n, size - 1)]
        return in_place.unless(is_cut, copy).with_reused_loads(False).vectors(count)[0].shuffle(picks)
