"""The cost model: which values are stored, and which are computed again wherever they are used."""

from collections import Counter
from math import prod
from typing import NamedTuple

from hlocc.ir import Computation, Instruction, dtypes, ops
from hlocc.ir.graph import users_of
from hlocc.loops.elements import INDEX_MAPS, SCALAR_OPS, kept_minor_size, reduced_dims
from hlocc.passes.op_costs import MOVES, op_cost
from hlocc.passes.pairwise import MIN_REPEATS, pairwise_terms
from hlocc.passes.strips import normalizing_reductions
from hlocc.targets import Target

REDUCTIONS = ("reduce", "reduce-window")
WIDEST_CONCATENATE = 16
# A GPU keeps a transpose of so many elements apart from reductions.
MIN_TILED_SIDE, MIN_TILED_SIZE = 32, 1 << 20
_REPEATING = {*INDEX_MAPS, *MOVES, "reduce-window"}  # any other op reads each element once
_MAX_UNROLLED = {"reduce": 4, "reduce-window": 27}  # steps
_MAX_PAIRWISE_STEPS, _MAX_PAIRWISE_COST = 32, 256
_MAX_CHAIN = 8  # of updates in place
_MAX_EXPRESSION = 96  # nodes; it also bounds the depth of recursion in `Elements`
_MAX_INLINE_PIECE = 4  # nodes of a piece of a large concatenate
_MAX_FEW_REPEATS, _MAX_COUNTED_REPEATS = 4, 8
_MIN_UNCACHED_BYTES = 1 << 20
_NEGLIGIBLE_LAUNCHES = 1 / 16
_MAX_STENCIL_COST = 2  # of a value that is computed again for each neighbour


def is_unrolled(inst: Instruction) -> bool:
    """Whether a reduction is short enough for straight-line code."""
    steps = prod(reduced_dims(inst))
    if steps <= _MAX_UNROLLED[inst.opcode]:
        return True
    # Distances between pairs then fuse with the search for the least of them.
    is_short = (
        inst.opcode == "reduce" and steps <= _MAX_PAIRWISE_STEPS and kept_minor_size(inst) >= MIN_REPEATS
    )
    terms = pairwise_terms(inst) if is_short else None
    return terms is not None and steps * sum(op_cost(x.opcode) for x in terms) <= _MAX_PAIRWISE_COST


def has_index_map(inst: Instruction) -> bool:
    """Whether one element can be computed alone, in straight-line code."""
    if inst.opcode in REDUCTIONS:
        return is_unrolled(inst) and not inst.shape.is_tuple
    if inst.opcode == "constant":
        return inst.shape.size <= 1
    return inst.opcode in SCALAR_OPS or inst.opcode in INDEX_MAPS


def behind_reshapes(inst: Instruction) -> Instruction:
    while inst.opcode == "reshape":
        inst = inst.operands[0]
    return inst


def _needs_tiles(inst: Instruction) -> bool:
    """Whether it is a transpose that a GPU should do in tiles, which a kernel with reductions cannot."""
    if not isinstance(inst.op, ops.Transpose) or inst.op.dimensions[-1] == inst.shape.rank - 1:
        return False
    shorter_side = min(inst.dims[-1], inst.operands[0].dims[-1])
    return shorter_side >= MIN_TILED_SIDE and inst.shape.size >= MIN_TILED_SIZE


def _transposes_before(reductions: set[Instruction]) -> set[Instruction]:
    """The transposes that need tiles, and whose elements reach these reductions."""
    seen = {x for inst in reductions for x in inst.operands}
    pending = list(seen)
    while pending:
        inst = pending.pop()
        if inst.op.is_elementwise or inst.opcode == "reshape":
            pending += [x for x in inst.operands if x not in seen]
            seen.update(inst.operands)
    return set(filter(_needs_tiles, seen))


def _shifts(inst: Instruction) -> bool:
    """Whether it is a slice of most of its operand, by which a stencil reads a neighbour."""
    return inst.opcode == "slice" and 2 * inst.shape.size > inst.operands[0].shape.size


def _widens(inst: Instruction) -> bool:
    return inst.opcode == "convert" and inst.dtype.itemsize > inst.operands[0].dtype.itemsize


def _places_read(inst: Instruction) -> dict[Instruction, int]:
    """At how many indices one element reads each operand. Each is computed apart, as both are in `x[x]`."""
    if inst.opcode in SCALAR_OPS or len(inst.operands) == 1:
        return dict.fromkeys(inst.operands, 1)
    operands = list(inst.operands)
    if isinstance(inst.op, ops.Gather):
        operands += operands[1:] * (len(inst.op.start_index_map) - 1)
    return {x: count if x.shape.size > 1 else 1 for x, count in Counter(operands).items()}


class _Expression(NamedTuple):
    """What computing one element takes, down to stored values."""

    reads: dict[Instruction, int]  # bytes of each stored value, for the whole array
    cost: int
    nodes: int
    is_shifted: bool = False  # whether it reads a neighbour, as a stencil does


class Storage:
    """The values of one computation that are stored. Grouping may later keep a stored value in registers after all."""

    def __init__(self, computation: Computation, target: Target, read_only: set[Instruction]) -> None:
        self.norms = normalizing_reductions(computation) if target.is_gpu else set()
        self.tiled = _transposes_before(self.norms)  # each is a kernel of its own
        self.stored = set(self.tiled)
        self.in_place: set[Instruction] = set()
        self.users = users_of(computation)
        self.read_only = read_only
        self._seconds = target.machine.seconds
        self._operation_seconds = self._seconds(operations=1)
        self._expressions: dict[Instruction, _Expression] = {}
        for inst in computation.instructions:
            self._store_for_structure(inst)
        self.stored.update(behind_reshapes(result) for result in computation.results)
        self._uses = self._count_uses(computation)
        for inst in computation.instructions:
            self._store_if_cheaper(inst)

    def has_base_to_itself(self, inst: Instruction) -> bool:
        """Whether nothing else needs the old value of an updated slice, so that the update may share a kernel."""
        base = inst.operands[0]
        return inst.opcode != "scatter" and base.opcode != "reshape" and self.users[base] == [inst]

    def _store_for_structure(self, inst: Instruction) -> None:
        if inst.opcode == "concatenate" and len(inst.operands) == WIDEST_CONCATENATE:
            self.stored.add(inst)
        elif inst.opcode == "scatter" or (
            inst.opcode == "dynamic-update-slice" and self._updates_in_place(inst)
        ):
            self.in_place.add(inst)
            bases = inst.operands[: len(inst.operands) // 2 if inst.opcode == "scatter" else 1]
            self.stored.update([inst, *map(behind_reshapes, bases)])
        elif not has_index_map(inst):
            self.stored.add(inst)
            if inst.opcode not in REDUCTIONS:
                self.stored.update(map(behind_reshapes, inst.operands))

    def _updates_in_place(self, inst: Instruction) -> bool:
        """Whether the slice is small and its base writable. Otherwise one pass that selects beats a copy."""
        base = behind_reshapes(inst.operands[0])
        small = 2 * inst.operands[1].shape.size <= inst.shape.size
        return small and base.opcode not in ("broadcast", "constant") and base not in self.read_only

    def _count_uses(self, computation: Computation) -> dict[Instruction, tuple[float, float]]:
        """For each value, its users and how often an element is read, seen through broadcasts and reshapes."""
        uses: dict[Instruction, tuple[float, float]] = {}
        for inst in reversed(computation.instructions):
            count, repeats = 0.0, 1.0
            for user in self.users[inst]:
                if user.opcode not in _REPEATING:
                    count += 1
                    continue
                size = user.shape.leaves()[0].size if user.opcode in INDEX_MAPS else None
                growth = 1 if size is None else size / max(inst.shape.size, 1)
                growth *= prod(reduced_dims(user)) if user.opcode == "reduce-window" else 1
                through = uses[user] if user.opcode in MOVES and user not in self.stored else (1, 1)
                count += through[0] * min(growth, 1) if user.opcode == "slice" else through[0]
                repeats = max(repeats, through[1] * (1 if user.opcode in ("pad", "concatenate") else growth))
            uses[inst] = count, repeats
        return uses

    def _store_if_cheaper(self, inst: Instruction) -> None:
        if inst.dtype is dtypes.TUPLE:
            return
        if inst.opcode == "concatenate" and self._expression(inst).nodes > 2 * _MAX_EXPRESSION:
            # Each element computes every piece and selects one, so pieces that are much work go apart.
            pieces = map(behind_reshapes, inst.operands)
            self.stored.update(
                [x for x in pieces if x not in self.stored and self._expressions[x].nodes > _MAX_INLINE_PIECE]
            )
        if inst in self.in_place:
            self._separate_from_base(inst)
        elif inst not in self.stored:
            expression = self._expression(inst)
            if inst.opcode == "reshape" or not self._worth_storing(inst, expression):
                self._expressions[inst] = expression
            elif _widens(inst) and inst.operands[0].op.is_elementwise and inst.operands[0] not in self.stored:
                self.stored.add(inst.operands[0])  # the same numbers in fewer bytes
                self._expressions[inst] = self._expression(inst)
            else:
                self.stored.add(inst)

    def _separate_from_base(self, inst: Instruction) -> None:
        """Stores an update that reads the array that it overwrites, since it would race with itself."""
        bases = [behind_reshapes(inst.operands[0])]
        while bases[-1] in self.in_place and len(bases) < _MAX_CHAIN:  # they all share one buffer
            bases.append(behind_reshapes(bases[-1].operands[0]))
        for operand in map(behind_reshapes, inst.operands[1:]):
            if operand not in self.stored and any(x in self._expressions[operand].reads for x in bases):
                self.stored.add(operand)

    def _expression(self, inst: Instruction) -> _Expression:
        reads: dict[Instruction, int] = {}
        cost, nodes, is_shifted = op_cost(inst.opcode), 1, _shifts(inst)
        picks = inst.opcode in ("slice", "dynamic-slice", "gather")
        for operand, places in _places_read(inst).items():
            part = self._expressions.get(operand) if operand not in self.stored else None
            part = part or _Expression({operand: operand.shape.nbytes}, 0, 1)
            share = min(inst.shape.size / max(operand.shape.size, 1), 1) if picks else 1
            if share == 1 and reads.keys().isdisjoint(part.reads):
                reads |= part.reads
            else:
                for source, size in part.reads.items():
                    reads[source] = max(reads.get(source, 0), int(size * share))
            # A broadcast value that was cheap enough not to store is mostly computed outside the inner loop.
            cost += places * part.cost if inst.opcode != "broadcast" or operand.shape.size > 1 else 0
            nodes += places * part.nodes
            is_shifted |= part.is_shifted
        steps = prod(reduced_dims(inst)) if inst.opcode in REDUCTIONS else 1
        return _Expression(reads, cost * steps, max(nodes * steps, 1), is_shifted)

    def _worth_storing(self, inst: Instruction, expression: _Expression) -> bool:
        """Whether computing a value again wherever it is read is too much code, arithmetic or traffic."""
        # Each slice of a concatenate would hold the code of every piece.
        copies = max(self._slices(inst), 1) if inst.opcode == "concatenate" else 1
        if expression.nodes * copies > _MAX_EXPRESSION:
            # A lone slice is then stored in its place, and is no copy.
            return [user.opcode for user in self.users[inst]] != ["slice"] or inst.opcode == "slice"
        users, repeats = self._uses[inst]
        if isinstance(inst.op, ops.Transpose) and inst.op.dimensions[-1] != inst.shape.rank - 1:
            return repeats >= MIN_REPEATS  # then it is read in strides only once
        if inst.opcode in MOVES or inst.shape.size == 0:
            return False
        return self._is_costly_to_repeat(inst, expression, repeats) or (
            users > 1 and self._is_worth_sharing(inst, expression, users)
        )

    def _slices(self, inst: Instruction) -> int:
        """How many slices are taken of a value, also through reshapes."""
        direct = sum(user.opcode == "slice" for user in self.users[inst])
        return direct + sum(self._slices(user) for user in self.users[inst] if user.opcode == "reshape")

    def _round_trip(self, inst: Instruction) -> float:
        """The operations that take as long as storing an element and loading it again."""
        return self._seconds(nbytes=2 * inst.dtype.itemsize) / self._operation_seconds

    def _is_negligible(self, nbytes: float) -> bool:
        return self._seconds(nbytes=nbytes) <= self._seconds(launches=_NEGLIGIBLE_LAUNCHES)

    def _is_costly_to_repeat(self, inst: Instruction, expression: _Expression, repeats: float) -> bool:
        """Whether computing each element `repeats` times, as under a broadcast, outweighs storing it."""
        if repeats == 1:
            return False
        is_free = not expression.reads and expression.cost < op_cost("exponential")
        # Few repeats of a large array are cheaper to compute again than to send through memory.
        if is_free or (repeats <= _MAX_FEW_REPEATS and inst.shape.nbytes >= _MIN_UNCACHED_BYTES):
            return False
        return expression.cost * min(repeats - 1, _MAX_COUNTED_REPEATS) > self._round_trip(inst) / 2

    def _is_worth_sharing(self, inst: Instruction, expression: _Expression, users: float) -> bool:
        """Whether several users do better to load a value than each to compute it."""
        read, is_cheap = sum(expression.reads.values()), expression.cost <= self._round_trip(inst)
        shifts = sum(map(_shifts, self.users[inst]))
        is_cut_up = not shifts and all(user.opcode == "slice" for user in self.users[inst])
        if is_cut_up and is_cheap and self._is_negligible(read * users):
            return False  # stored, it would be a launch of its own, since its users read it in another order
        if (shifts > 1 and expression.cost > _MAX_STENCIL_COST) or (shifts and expression.is_shifted):
            return True  # a stencil reads each element at several places, so sharing a kernel saves nothing
        return not is_cheap or read * (users - 1) >= inst.shape.nbytes * users
