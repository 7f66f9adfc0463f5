"""The instructions that hold one attention's score matrices, and the term for an element of each.

While matching, variable `n` is axis `n` of the first dot, so that any order of dimensions looks the same.
"""

from math import prod
from typing import NamedTuple

from hlocc.dsl.triton import supports
from hlocc.ir import DType, Instruction, dtypes, ops
from hlocc.ir.graph import Users
from hlocc.ir.match import combiner_opcode, identity_of, splat_value
from hlocc.ir.shape import other_axes
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.terms import NotFusedError, Term, Terms, computed_as, parts_of
from hlocc.loops import index as ix
from hlocc.loops.index import Index

INNER = -1  # the variable along a head's depth
MATRIX_TYPES = (dtypes.BF16, dtypes.F16, dtypes.F32)
_SAME_VALUES = ("convert", "reinterpret", "reshape", "transpose", "select")
MAX_MASK_TERMS = 48  # terms; a larger mask or bias is computed once and loaded
_MAX_REGION_SIZE = 160  # instructions; it bounds the depth of recursion


class View(NamedTuple):
    """A matrix operand, in the array that stores it."""

    array: Instruction
    place: Index
    depth: int


def keeps_elements(inst: Instruction) -> bool:
    """Whether `inst` is a reduction that combines nothing."""
    return reduction_kind(inst) is not None and inst.shape.size == inst.operands[0].shape.size


def reduction_kind(inst: Instruction) -> str | None:
    if inst.opcode != "reduce" or len(inst.operands) != 2:
        return None
    opcode, start = combiner_opcode(inst.op_as(ops.Reduce).to_apply), inst.operands[1]
    while start.opcode == "convert":
        start = start.operands[0]
    if opcode not in ("add", "maximum") or splat_value(start) != identity_of(opcode, inst.dtype):
        return None
    return "sum" if opcode == "add" else "max"


def rounded_from(inst: Instruction) -> Instruction | None:
    """The value of which `inst` takes the bits and gives them back, as `jax.checkpoint` does with what it saves."""
    if inst.opcode != "reinterpret" or inst.operands[0].opcode != "reinterpret":
        return None
    source = inst.operands[0].operands[0]
    return source if source.dtype is inst.dtype else None


def has_term(inst: Instruction) -> bool:
    """Whether the kernels can apply `inst` to single elements."""
    if not inst.op.is_elementwise:
        return False
    last = inst.operands[-1]
    if isinstance(inst.op, ops.Compare) and (inst.op.total_order or last.dtype is dtypes.PRED):
        return False
    is_positive = last.dtype.is_integer and (splat_value(last) or 0) > 0
    return supports(inst.opcode, inst.dtype, last.dtype, positive_divisor=is_positive)


def dot_axes(dot: Instruction, side: int) -> tuple[ops.Axes, ops.Axes, ops.Axes]:
    """An operand's batch, free and contracting axes."""
    op = dot.op_as(ops.Dot)
    batch = op.rhs_batch_dims if side else op.lhs_batch_dims
    summed = op.rhs_contracting_dims if side else op.lhs_contracting_dims
    return batch, other_axes(dot.operands[side].shape.rank, batch, summed), summed


def _inner(x: Instruction, axes: tuple[int, ...]) -> tuple[Index, ...]:
    """The coordinates along the axes that make up a head's depth."""
    sizes = tuple(max(x.dims[axis], 1) for axis in axes)
    return ix.split(ix.variable(INNER, prod(sizes)), sizes)


def _view(x: Instruction, at: dict[int, Index], inner: tuple[int, ...]) -> View:
    at = at | dict(zip(inner, _inner(x, inner)))
    depth = prod(x.dims[axis] for axis in inner)
    x, place = layout.behind_layout(x, ix.join([at[axis] for axis in sorted(at)], x.dims))
    while x.opcode == "convert" and x.dtype is dtypes.F32 and x.operands[0].dtype in MATRIX_TYPES:
        x, place = layout.behind_layout(x.operands[0], place)
    return View(x, place, depth)


def factors(dot: Instruction, place: Index) -> tuple[View, View] | None:
    """The operands of a dot whose result is a score matrix."""
    at = ix.split_digits(place, dot.dims)
    if at is None or any(x.dtype not in MATRIX_TYPES for x in dot.operands):
        return None
    views, start = [], len(dot_axes(dot, 0)[0])
    for side, x in enumerate(dot.operands):
        batch, free, summed = dot_axes(dot, side)
        views.append(_view(x, dict(zip(batch, at)) | dict(zip(free, at[start:])), summed))
        start += len(free)
    return views[0], views[1]


class WeightProduct(NamedTuple):
    """A dot that multiplies a score matrix by another matrix."""

    dot: Instruction
    over_keys: bool  # or else over the rows
    weight: Term
    factor: View
    dtype: DType  # of the factor, as the dot sees it
    result: Index


class Region:
    """All that is computed from the result of `dot`. `matrices` gives the position of a score in each array."""

    def __init__(self, dot: Instruction, users: Users) -> None:
        self.dot, self.users, self.terms = dot, users, Terms()
        self.matrices = {dot: layout.dense(dict(enumerate(dot.dims)))}
        self.reductions: list[Instruction] = []
        self.consumers: list[Instruction] = []
        self.keys: frozenset[int] = frozenset()
        self.rows: frozenset[int] = frozenset()
        self.upstream: tuple[View, View] | None = None
        self._dependent: set[Instruction] = set()
        self._known: dict[tuple[Instruction, Index], Term] = {}
        self._in_gradient = False
        self._follow_matrices()

    def _follow_matrices(self) -> None:
        pending = [self.dot]
        for inst in pending:
            for user in self.users[inst]:
                if user in self.matrices or user in self.reductions or user in self.consumers:
                    continue
                place = self.place_in(user, self.matrices[inst])
                if place is not None and len(pending) < _MAX_REGION_SIZE:
                    self.matrices[user] = place
                    pending.append(user)
                else:
                    (self.reductions if reduction_kind(user) else self.consumers).append(user)

    @staticmethod
    def place_in(user: Instruction, place: Index) -> Index | None:
        """Where an operand's elements go, if each gives one element of `user`."""
        return place if user.op.is_elementwise or keeps_elements(user) else layout.in_result(user, place)

    @property
    def maxima(self) -> list[Instruction]:
        return [inst for inst in self.reductions if reduction_kind(inst) == "max"]

    def is_from_scores(self, inst: Instruction) -> bool:
        return inst in self._dependent

    def has_softmax(self) -> bool:
        """An activation's gradient may have an exponential and a sum too, but does not sum the exponential."""
        exponentials = [inst for inst in self.matrices if inst.opcode == "exponential"]
        for inst in exponentials:
            exponentials += [x for x in self.users[inst] if x.opcode in _SAME_VALUES and x in self.matrices]
        is_normalized = self.maxima or any(inst.operands[0] in exponentials for inst in self.reductions)
        return bool(exponentials and is_normalized) and any(c.opcode == "dot" for c in self.consumers)

    def has_values(self) -> bool:
        """A classifier's loss has a softmax too, but its gradient multiplies only by the first dot's operands."""
        own = {(view.array, view.place.offset) for view in factors(self.dot, self.matrices[self.dot]) or ()}
        others = (
            x for c in self.consumers if c.opcode == "dot" for x in c.operands if x not in self.matrices
        )
        views = (_view(x, {}, tuple(range(x.shape.rank))) for x in others)
        return any((view.array, view.place.offset) not in own for view in views)

    def find_logits(self) -> Term:
        """Learns from the softmax's maximum which axes are keys, and gives the softmax's input."""
        if not (maxima := self.maxima):
            raise NotFusedError("the softmax does not subtract the rows' maxima, so it may overflow")
        source = maxima[0].operands[0]
        summed = self.split_reduction(maxima[0])[1]
        self.keys = layout.variables_of(summed)
        batch, free, _ = dot_axes(self.dot, 0)
        left, right = range(len(batch), len(batch + free)), range(len(batch + free), self.dot.shape.rank)
        whole = prod(self.dot.dims[v] for v in self.keys) * maxima[0].shape.size == self.dot.shape.size
        if not whole or not (self.keys <= set(left) or self.keys <= set(right)):
            raise NotFusedError("the softmax is not along an axis of the keys alone")
        self.rows = frozenset(v for v in (right if self.keys <= set(left) else left) if self.dot.dims[v] > 1)
        self._follow_statistics()
        return self.term(source, self.matrices[source])

    def set_axes(self, rows: frozenset[int], keys: frozenset[int]) -> None:
        """Takes the place of `find_logits` where there is no maximum to learn them from."""
        self.rows, self.keys = rows, keys
        self._follow_statistics()

    def _follow_statistics(self) -> None:
        """Finds all that is computed from the scores by ops that terms can express."""
        self._dependent = {*self.matrices, *self.reductions}
        pending = list(self.reductions)
        sizes = {inst.shape.size for inst in (self.dot, *self.reductions)}
        for inst in pending:
            for user in self.users[inst]:
                if user not in self._dependent and is_transparent(user) and user.shape.size in sizes:
                    self._dependent.add(user)
                    pending.append(user)
        if len(self._dependent) > _MAX_REGION_SIZE:
            raise NotFusedError("too many operations work on the scores")

    def split_reduction(self, inst: Instruction) -> tuple[Index, list[Index]]:
        """The position in a reduction's result, and the coordinates that it combines."""
        source, axes = inst.operands[0], inst.op_as(ops.Reduce).dimensions
        at = ix.split_digits(self.matrices[source], source.dims)
        if at is None:
            raise NotFusedError("a reshape mixes the rows of the scores with their keys")
        kept = [at[axis] for axis in other_axes(len(at), axes)]
        return ix.join(kept, inst.dims), [at[axis] for axis in axes]

    def reduction_place(self, inst: Instruction) -> Index:
        place, summed = self.split_reduction(inst)
        if place.variables & self.keys or any(part.variables - self.keys for part in summed):
            raise NotFusedError("the scores or weights are also reduced along another axis")
        return place

    def by_keys(self, views: tuple[View, View] | None) -> tuple[View, View] | None:
        """The two factors of a score matrix, that of the rows first."""
        for first, second in (views, views[::-1]) if views else ():
            if not first.place.variables & self.keys and not second.place.variables & self.rows:
                return first, second
        return None

    def product(self, dot: Instruction) -> WeightProduct:
        if dot.opcode != "dot":
            use = "are a result" if dot.opcode == "tuple" else f"are also used by a {dot.opcode}"
            raise NotFusedError(f"the scores or weights {use}")
        side = 1 if dot.operands[1] in self.matrices else 0
        matrix, other = dot.operands[side], dot.operands[1 - side]
        at = ix.split_digits(self.matrices[matrix], matrix.dims)
        if at is None or other in self.matrices or other.dtype not in MATRIX_TYPES:
            raise NotFusedError("the weights are not multiplied by a plain matrix of floats")
        batch, free, summed = dot_axes(dot, side)
        their_batch, their_free, their_summed = dot_axes(dot, 1 - side)
        gone = layout.variables_of([at[axis] for axis in summed])
        kept = layout.variables_of([at[axis] for axis in (*batch, *free)])
        shared = {theirs: at[ours] for theirs, ours in zip(their_batch + their_summed, batch + summed)}
        factor = _view(other, shared, their_free)
        mixed = factor.place.variables & (self.rows if gone == self.keys else self.keys)
        if gone not in (self.keys, self.rows) or gone & kept or mixed:
            raise NotFusedError("a dot sums the weights over other axes than their keys or their rows")
        sides = [tuple(at[axis] for axis in free), _inner(other, their_free)]
        result = ix.join([*(at[axis] for axis in batch), *sides[side], *sides[1 - side]], dot.dims)
        self._in_gradient = True
        return WeightProduct(
            dot, gone == self.keys, self.term(matrix, self.matrices[matrix]), factor, other.dtype, result
        )

    def term(self, inst: Instruction, place: Index, depth: int = 0) -> Term:
        """The element of `inst` at `place`."""
        if (inst, place) not in self._known:
            if inst in self._dependent:
                self._known[inst, place] = self._from_scores(inst, place)
            else:
                self._known[inst, place] = self._from_outside(inst, place, depth)
        return self._known[inst, place]

    def _from_scores(self, inst: Instruction, place: Index) -> Term:
        expected = self.reduction_place(inst) if inst in self.reductions else self.matrices.get(inst, place)
        if place != expected:
            raise NotFusedError("scores of different rows or keys are combined")
        if inst is self.dot:
            return self.terms.real("score")
        if inst in self.reductions:
            source = inst.operands[0]
            return self.terms.real(str(reduction_kind(inst)), self.term(source, self.matrices[source]))
        term = self._from_operands(inst, place, 0)
        if term is None:
            raise NotFusedError(
                f"the kernel cannot apply {inst.opcode} with a {inst.dtype} result to the scores"
            )
        return term

    def _from_operands(self, inst: Instruction, place: Index, depth: int) -> Term | None:
        earlier = place if keeps_elements(inst) else layout.in_operand(inst, place)
        if earlier is not None:
            return self.term(inst.operands[0], earlier, depth + 1)
        if source := rounded_from(inst):
            return self.term(source, place, depth + 1)
        if not has_term(inst):
            return None
        make, args = self.terms.make, [self.term(x, place, depth + 1) for x in inst.operands]
        if isinstance(inst.op, ops.Compare):
            if (dtype := inst.operands[0].dtype).is_float and not self._is_tie(args):
                args = [make("round", dtype, arg) for arg in args]
            return self.terms.compare(inst.op.direction, *args)
        term = make(inst.opcode, computed_as(inst.dtype), *args)
        # A mask's fill value may round to infinity. Scores keep their precision.
        return make("round", inst.dtype, term) if inst.dtype.is_float and not term.is_scored else term

    @staticmethod
    def _is_tie(args: list[Term]) -> bool:
        """Whether a logit is compared with its row's maximum, which a sink may have joined."""
        for first, second in (args, args[::-1]):
            peaks = first.args if first.op == "maximum" else [first]
            if any(peak.op == "max" and peak.args[0] is second for peak in peaks):
                return True
        return False

    def _from_outside(self, inst: Instruction, place: Index, depth: int) -> Term:
        """Masks and biases are computed in the kernel if that is cheap and reads less memory."""
        if (value := splat_value(inst)) is not None and supports("constant", inst.dtype):
            return self.terms.constant(value, inst.dtype)
        if not supports("constant", inst.dtype):
            raise NotFusedError(f"the kernel cannot read a mask or bias of type {inst.dtype}")
        if isinstance(inst.op, ops.Iota) and (at := ix.split_digits(place, inst.dims)):
            index = self.terms.index(at[inst.op.iota_dimension])
            index = self.terms.make("convert", computed_as(inst.dtype), index)
            return self.terms.make("round", inst.dtype, index) if inst.dtype.is_float else index
        is_matrix = place.variables == self.matrices[self.dot].variables
        if inst.opcode == "dot" and self._in_gradient and is_matrix:
            views = self.by_keys(factors(inst, place))
            if views and self.upstream in (None, views):
                self.upstream = views
                return self.terms.real("upstream")
        term = self._from_operands(inst, place, depth) if depth < MAX_MASK_TERMS else None
        if term and inst.opcode == "transpose" and self._is_better_transposed(term, place):
            return self.terms.load(inst, place)
        if term and (term.is_scored or inst.opcode in layout.LAYOUT_OPS or self._is_cheap(term, inst, place)):
            return term
        return self.terms.load(inst, place)

    def _is_better_transposed(self, term: Term, place: Index) -> bool:
        """As a bias is whose heads are innermost, such as T5's."""
        if term.is_scored or not self._lies_in_lines(place):
            return False
        return not all(self._lies_in_lines(part.index) for part in parts_of([term]) if part.op == "load")

    def _lies_in_lines(self, place: Index) -> bool:
        """Whether the elements that a tile of scores needs are few, or neighbours in memory along one side."""
        is_matrix = place.variables & self.rows and place.variables & self.keys
        return not is_matrix or any(place.stride(axis) in (1, -1) for axis in self.rows | self.keys)

    def _is_cheap(self, term: Term, inst: Instruction, place: Index) -> bool:
        parts = parts_of([term])
        read = sum(
            prod(digit.size for digit in part.index.digits()) * part.dtype.itemsize
            for part in parts
            if part.op == "load" and part.index.variables & (self.rows | self.keys)
        )
        is_matrix = place.variables & self.rows and place.variables & self.keys
        return len(parts) <= MAX_MASK_TERMS and read <= (inst.shape.nbytes if is_matrix else 0)


def is_transparent(inst: Instruction) -> bool:
    """Whether each element of `inst` comes from one element of each operand."""
    return inst.op.is_elementwise or inst.opcode in layout.LAYOUT_OPS or keeps_elements(inst)
