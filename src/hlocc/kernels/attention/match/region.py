"""The instructions that hold one attention's score matrices, and the term for an element of each.

While matching, variable `n` is axis `n` of the first dot, so that any order of dimensions looks the same.
"""

from math import prod
from typing import NamedTuple

from hlocc.ir import DType, Instruction, dtypes
from hlocc.ir.match import combiner_opcode, identity_of, splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.shape import other_axes, row_major_strides
from hlocc.kernels.attention import access
from hlocc.kernels.attention.access import Access, Digit
from hlocc.kernels.attention.match.terms import NotFusedError, Term, Terms, computed_as, parts_of

Users = dict[Instruction, list[Instruction]]

INNER = -1  # the variable along a head's depth
MATRIX_TYPES = (dtypes.BF16, dtypes.F16, dtypes.F32)
_SCALAR_TYPES = (*MATRIX_TYPES, dtypes.PRED, dtypes.S8, dtypes.U8, dtypes.S32, dtypes.U32, dtypes.S64)
_ANY_TYPE_OPS = {"select", "compare", "convert", "maximum", "minimum", "add", "multiply"}
_FLOAT_OPS = {"exponential", "log", "tanh", "sqrt", "rsqrt", "floor", "is-finite", "sign", "power", "erf"}
_NUMBER_OPS = {"subtract", "negate", "abs", "divide"}
_INTEGER_OPS = {"and", "or", "xor", "not", "remainder", "sign"}
_LARGEST_MASK = 48  # terms; a larger mask or bias is computed once and loaded
_LARGEST_REGION = 160  # instructions; it bounds the depth of recursion


class View(NamedTuple):
    """A matrix operand, in the array that stores it."""

    array: Instruction
    access: Access
    depth: int


def keeps_elements(inst: Instruction) -> bool:
    """Whether `inst` is a reduction that combines nothing."""
    return reduction_kind(inst) is not None and inst.shape.size == inst.operands[0].shape.size


def reduction_kind(inst: Instruction) -> str | None:
    if inst.opcode != "reduce" or len(inst.operands) != 2:
        return None
    opcode, start = combiner_opcode(inst.attrs["to_apply"]), inst.operands[1]
    while start.opcode == "convert":
        start = start.operands[0]
    if opcode not in ("add", "maximum") or splat_value(start) != identity_of(opcode, inst.dtype):
        return None
    return "sum" if opcode == "add" else "max"


def _has_term(inst: Instruction) -> bool:
    dtype = inst.operands[-1].dtype if inst.operands else inst.dtype
    if inst.dtype not in _SCALAR_TYPES or dtype not in _SCALAR_TYPES or inst.attrs.get("total_order"):
        return False
    if dtype is dtypes.PRED:
        return inst.opcode in ("and", "or", "xor", "not", "select", "convert")
    if inst.opcode == "convert":
        return not (dtype.is_float and inst.dtype.is_integer)
    if inst.opcode in ("divide", "remainder") and dtype.is_integer:
        return (splat_value(inst.operands[1]) or 0) > 0
    return inst.opcode in _ANY_TYPE_OPS | _NUMBER_OPS | (_FLOAT_OPS if dtype.is_float else _INTEGER_OPS)


def dot_axes(dot: Instruction, side: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """An operand's batch, free and contracting axes."""
    name = ("lhs", "rhs")[side]
    batch, summed = dot.attrs[f"{name}_batch_dims"], dot.attrs[f"{name}_contracting_dims"]
    return batch, other_axes(dot.operands[side].shape.rank, batch, summed), summed


def _inner(x: Instruction, axes: tuple[int, ...]) -> list[Access]:
    sizes = [x.dims[axis] for axis in axes]
    return [Access.of([Digit(INNER, unit, size, 1)]) for size, unit in zip(sizes, row_major_strides(sizes))]


def _view(x: Instruction, at: dict[int, Access], inner: tuple[int, ...]) -> View:
    at = at | dict(zip(inner, _inner(x, inner)))
    depth = prod(x.dims[axis] for axis in inner)
    x, place = access.behind_layout(x, access.join([at[axis] for axis in sorted(at)], x.dims))
    while x.opcode == "convert" and x.dtype is dtypes.F32 and x.operands[0].dtype in MATRIX_TYPES:
        x, place = access.behind_layout(x.operands[0], place)
    return View(x, place, depth)


def factors(dot: Instruction, place: Access) -> tuple[View, View] | None:
    """The operands of a dot whose result is a score matrix."""
    at = access.split(place, dot.dims)
    if at is None or any(x.dtype not in MATRIX_TYPES for x in dot.operands):
        return None
    views, start = [], len(dot.attrs["lhs_batch_dims"])
    for side, x in enumerate(dot.operands):
        batch, free, summed = dot_axes(dot, side)
        views.append(_view(x, dict(zip(batch, at)) | dict(zip(free, at[start:])), summed))
        start += len(free)
    return views[0], views[1]


class Sink(NamedTuple):
    """A dot that multiplies a score matrix by another matrix."""

    dot: Instruction
    over_keys: bool  # or else over the rows
    weight: Term
    factor: View
    dtype: DType  # of the factor, as the dot sees it
    result: Access


class Region:
    def __init__(self, dot: Instruction, users: Users) -> None:
        self.dot, self.users, self.terms = dot, users, Terms()
        self.matrices = {dot: Access.dense(range(dot.shape.rank), dot.dims)}
        self.reductions: list[Instruction] = []
        self.consumers: list[Instruction] = []
        self.keys: frozenset[int] = frozenset()
        self.rows: frozenset[int] = frozenset()
        self.upstream: tuple[View, View] | None = None
        self._dependent: set[Instruction] = set()
        self._known: dict[tuple[Instruction, Access], Term] = {}
        self._in_gradient = False
        self._follow_matrices()

    def _follow_matrices(self) -> None:
        pending = [self.dot]
        for inst in pending:
            for user in self.users[inst]:
                if user in self.matrices or user in self.reductions or user in self.consumers:
                    continue
                place: Access | None = self.matrices[inst]
                if user.opcode not in ELEMENTWISE and not keeps_elements(user):
                    place = access.of_result(user, self.matrices[inst])
                if place is not None and len(pending) < _LARGEST_REGION:
                    self.matrices[user] = place
                    pending.append(user)
                else:
                    (self.reductions if reduction_kind(user) else self.consumers).append(user)

    def has_softmax(self) -> bool:
        exponentiated = any(inst.opcode == "exponential" for inst in self.matrices)
        return exponentiated and bool(self.reductions) and any(c.opcode == "dot" for c in self.consumers)

    def has_values(self) -> bool:
        """A classifier's loss has a softmax too, but its gradient multiplies only by the first dot's operands."""
        own = {view.array for view in factors(self.dot, self.matrices[self.dot]) or ()}
        others = (
            x for c in self.consumers if c.opcode == "dot" for x in c.operands if x not in self.matrices
        )
        return any(_view(x, {}, tuple(range(x.shape.rank))).array not in own for x in others)

    def find_logits(self) -> Term:
        """Learns from the softmax's maximum which axes are keys, and gives the softmax's input."""
        maxima = [inst for inst in self.reductions if reduction_kind(inst) == "max"]
        if not maxima:
            raise NotFusedError("the softmax does not subtract the rows' maxima, so it may overflow")
        source = maxima[0].operands[0]
        summed = self._split_reduction(maxima[0])[1]
        self.keys = frozenset().union(*(part.variables for part in summed))
        first = len(self.dot.attrs["lhs_batch_dims"])
        middle = first + len(dot_axes(self.dot, 0)[1])
        left, right = range(first, middle), range(middle, self.dot.shape.rank)
        whole = prod(self.dot.dims[v] for v in self.keys) * maxima[0].shape.size == self.dot.shape.size
        if not whole or not (self.keys <= set(left) or self.keys <= set(right)):
            raise NotFusedError("the softmax is not along an axis of the keys alone")
        self.rows = frozenset(v for v in (right if self.keys <= set(left) else left) if self.dot.dims[v] > 1)
        self._follow_statistics()
        return self.term(source, self.matrices[source])

    def _follow_statistics(self) -> None:
        """Finds all that is computed from the scores by ops that terms can express."""
        self._dependent = {*self.matrices, *self.reductions}
        pending, sizes = (
            list(self.reductions),
            {self.dot.shape.size, *(r.shape.size for r in self.reductions)},
        )
        for inst in pending:
            for user in self.users[inst]:
                if user not in self._dependent and is_transparent(user) and user.shape.size in sizes:
                    self._dependent.add(user)
                    pending.append(user)
        if len(self._dependent) > _LARGEST_REGION:
            raise NotFusedError("too many operations work on the scores")

    def _split_reduction(self, inst: Instruction) -> tuple[Access, list[Access]]:
        """The access of a reduction's result, and the coordinates that it combines."""
        source, axes = inst.operands[0], inst.attrs["dimensions"]
        at = access.split(self.matrices[source], source.dims)
        if at is None:
            raise NotFusedError("a reshape mixes the rows of the scores with their keys")
        kept = [at[axis] for axis in other_axes(len(at), axes)]
        return access.join(kept, inst.dims), [at[axis] for axis in axes]

    def reduction_access(self, inst: Instruction) -> Access:
        place, summed = self._split_reduction(inst)
        if place.variables & self.keys or any(part.variables - self.keys for part in summed):
            raise NotFusedError("the scores are also reduced along another axis, as for a bias's gradient")
        return place

    def by_keys(self, views: tuple[View, View] | None) -> tuple[View, View] | None:
        """The two factors of a score matrix, that of the rows first."""
        for first, second in (views, views[::-1]) if views else ():
            if not first.access.variables & self.keys and not second.access.variables & self.rows:
                return first, second
        return None

    def sink(self, dot: Instruction) -> Sink:
        if dot.opcode != "dot":
            use = "are a result" if dot.opcode == "tuple" else f"are also used by a {dot.opcode}"
            raise NotFusedError(f"the scores or weights {use}")
        side = int(dot.operands[1] in self.matrices)
        matrix, other = dot.operands[side], dot.operands[1 - side]
        at = access.split(self.matrices[matrix], matrix.dims)
        if at is None or other in self.matrices or other.dtype not in MATRIX_TYPES:
            raise NotFusedError("the weights are not multiplied by a plain matrix of floats")
        (batch, free, summed), (their_batch, their_free, their_summed) = (
            dot_axes(dot, s) for s in (side, 1 - side)
        )
        gone = frozenset().union(*(at[axis].variables for axis in summed))
        kept = frozenset().union(*(at[axis].variables for axis in (*batch, *free)))
        shared = {theirs: at[ours] for theirs, ours in zip(their_batch + their_summed, batch + summed)}
        factor = _view(other, shared, their_free)
        mixed = factor.access.variables & (self.rows if gone == self.keys else self.keys)
        if gone not in (self.keys, self.rows) or gone & kept or mixed:
            raise NotFusedError("a dot sums the weights over other axes than their keys or their rows")
        sides = [[at[axis] for axis in free], _inner(other, their_free)]
        result = access.join([*(at[axis] for axis in batch), *sides[side], *sides[1 - side]], dot.dims)
        self._in_gradient = True
        return Sink(
            dot, gone == self.keys, self.term(matrix, self.matrices[matrix]), factor, other.dtype, result
        )

    def term(self, inst: Instruction, place: Access, depth: int = 0) -> Term:
        """The element of `inst` at `place`."""
        if (inst, place) not in self._known:
            if inst in self._dependent:
                self._known[inst, place] = self._from_scores(inst, place)
            else:
                self._known[inst, place] = self._from_outside(inst, place, depth)
        return self._known[inst, place]

    def _from_scores(self, inst: Instruction, place: Access) -> Term:
        expected = self.reduction_access(inst) if inst in self.reductions else self.matrices.get(inst, place)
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

    def _from_operands(self, inst: Instruction, place: Access, depth: int) -> Term | None:
        earlier = place if keeps_elements(inst) else access.of_operand(inst, place)
        if earlier is not None:
            return self.term(inst.operands[0], earlier, depth + 1)
        if inst.opcode not in ELEMENTWISE or not _has_term(inst):
            return None
        make, args = self.terms.make, [self.term(x, place, depth + 1) for x in inst.operands]
        if inst.opcode == "compare":
            dtype = inst.operands[0].dtype
            args = [
                make("round", dtype, arg) if dtype.is_float and not self._is_tie(args) else arg
                for arg in args
            ]
        term = make(inst.opcode, computed_as(inst.dtype), *args, attr=inst.attrs.get("direction"))
        # A mask's fill value may round to infinity. Scores keep their precision.
        return make("round", inst.dtype, term) if inst.dtype.is_float and not term.is_scored else term

    @staticmethod
    def _is_tie(args: list[Term]) -> bool:
        return any(first.op == "max" and first.args[0] is second for first, second in (args, args[::-1]))

    def _from_outside(self, inst: Instruction, place: Access, depth: int) -> Term:
        """Masks and biases are computed in the kernel if that is cheap and reads less memory."""
        if (value := splat_value(inst)) is not None and inst.dtype in _SCALAR_TYPES:
            return self.terms.constant(value, inst.dtype)
        if inst.dtype not in _SCALAR_TYPES:
            raise NotFusedError(f"the kernel cannot read a mask or bias of type {inst.dtype}")
        if inst.opcode == "iota" and (at := access.split(place, inst.dims)):
            index = self.terms.make("index", dtypes.S32, attr=at[inst.attrs["iota_dimension"]])
            index = self.terms.make("convert", computed_as(inst.dtype), index)
            return self.terms.make("round", inst.dtype, index) if inst.dtype.is_float else index
        if (
            inst.opcode == "dot"
            and self._in_gradient
            and place.variables == self.matrices[self.dot].variables
        ):
            views = self.by_keys(factors(inst, place))
            if views and self.upstream in (None, views):
                self.upstream = views
                return self.terms.real("upstream")
        term = self._from_operands(inst, place, depth) if depth < _LARGEST_MASK else None
        if term and (term.is_scored or inst.opcode in access.LAYOUT_OPS or self._is_cheap(term, inst, place)):
            return term
        return self.terms.make("load", inst.dtype, attr=(inst, place))

    def _is_cheap(self, term: Term, inst: Instruction, place: Access) -> bool:
        parts = parts_of([term])
        loads = [part.attr for part in parts if part.op == "load"]
        read = sum(
            prod(digit.size for digit in at.digits) * x.dtype.itemsize
            for x, at in loads
            if at.variables & (self.rows | self.keys)
        )
        is_matrix = place.variables & self.rows and place.variables & self.keys
        return len(parts) <= _LARGEST_MASK and read <= (inst.shape.nbytes if is_matrix else 0)


def is_transparent(inst: Instruction) -> bool:
    """Whether each element of `inst` comes from one element of each operand."""
    return inst.opcode in ELEMENTWISE or inst.opcode in access.LAYOUT_OPS or keeps_elements(inst)
