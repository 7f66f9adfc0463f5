"""The cost model: which values are stored, and which are computed again wherever they are used."""

from collections import Counter
from math import prod
from typing import NamedTuple

from hlocc.ir import Computation, Instruction
from hlocc.ir.graph import users_of
from hlocc.loops.elements import INDEX_MAPS, SCALAR_OPS, kept_minor_size, reduced_dims
from hlocc.passes.pairwise import MIN_REPEATS, pairwise_terms
from hlocc.targets import Target

REDUCTIONS = ("reduce", "reduce-window")
_LONGEST_UNROLLED = {"reduce": 4, "reduce-window": 27}
_LONGEST_PAIRWISE = 32
_LONGEST_CHAIN = 8  # of updates in place
_LARGEST_EXPRESSION = 96  # nodes; it also bounds the depth of recursion in `Elements`
WIDEST_CONCATENATE = 16
_MOVES = {"reshape", "broadcast", "transpose", "slice", "reverse", "constant", "iota", "bitcast-convert"}
_OP_COSTS = {
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "gather"), 4),
    **dict.fromkeys(
        ("exponential", "exponential-minus-one", "log", "log-plus-one", "tanh", "erf", "exp2", "log2"), 12
    ),
    **dict.fromkeys(("sine", "cosine", "tan", "power", "atan2", "cbrt", "remainder"), 40),
}


def op_cost(opcode: str) -> int:
    """About how many machine instructions an op takes for one element."""
    return 0 if opcode in _MOVES else _OP_COSTS.get(opcode, 1)


def is_unrolled(inst: Instruction) -> bool:
    steps = prod(reduced_dims(inst))
    if steps <= _LONGEST_UNROLLED[inst.opcode]:
        return True
    # Distances between pairs then fuse with the search for the least of them.
    is_short = inst.opcode == "reduce" and steps <= _LONGEST_PAIRWISE and kept_minor_size(inst) >= MIN_REPEATS
    terms = pairwise_terms(inst) if is_short else None
    return terms is not None and steps * sum(op_cost(x.opcode) for x in terms) <= 8 * _LONGEST_PAIRWISE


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


def _shifts(inst: Instruction) -> bool:
    return inst.opcode == "slice" and 2 * inst.shape.size > inst.operands[0].shape.size


def _places_read(inst: Instruction) -> dict[Instruction, int]:
    """At how many indices one element reads each operand. Each is computed apart, as both are in `x[x]`."""
    if inst.opcode in SCALAR_OPS:
        return dict.fromkeys(inst.operands, 1)
    operands = list(inst.operands)
    if inst.opcode == "gather":
        operands += operands[1:] * (len(inst.attrs["start_index_map"]) - 1)
    return {x: count if x.shape.size > 1 else 1 for x, count in Counter(operands).items()}


class _Expression(NamedTuple):
    """What computing one element takes, down to stored values."""

    reads: dict[Instruction, int]  # bytes of each stored value, for the whole array
    cost: int
    nodes: int
    is_shifted: bool = False  # whether it reads a neighbour, as a stencil does


class Storage:
    """Decides for one computation. Grouping may later keep a stored value in registers after all."""

    def __init__(self, computation: Computation, target: Target, read_only: set[Instruction]) -> None:
        self.stored: set[Instruction] = set()
        self.in_place: set[Instruction] = set()
        self.users = users_of(computation)
        self.read_only = read_only
        self._ops_per_byte = 8 if target.is_gpu else 1.5
        self._launch_bytes = 1 << 19 if target.is_gpu else 0  # read in less time than one more kernel takes
        self._expressions: dict[Instruction, _Expression] = {}
        for inst in computation.instructions:
            self._store_for_structure(inst)
        self.stored.update(behind_reshapes(result) for result in computation.results)
        self._uses = self._count_uses(computation)
        for inst in computation.instructions:
            self._store_if_cheaper(inst)

    def has_base_to_itself(self, inst: Instruction) -> bool:
        """Then an update of a slice may share a kernel: whenever that runs, nothing needs the old value."""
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
        """Otherwise the base would be copied first, and one pass that selects is cheaper."""
        base = behind_reshapes(inst.operands[0])
        small = 2 * inst.operands[1].shape.size <= inst.shape.size
        return small and base.opcode not in ("broadcast", "constant") and base not in self.read_only

    def _count_uses(self, computation: Computation) -> dict[Instruction, tuple[float, float]]:
        """For each value, its users and how often an element is read, seen through broadcasts and reshapes."""
        uses: dict[Instruction, tuple[float, float]] = {}
        for inst in reversed(computation.instructions):
            count, repeats = 0.0, 1.0
            for user in self.users[inst]:
                growth = (
                    user.shape.leaves()[0].size / max(inst.shape.size, 1) if user.opcode in INDEX_MAPS else 1
                )
                growth *= prod(reduced_dims(user)) if user.opcode == "reduce-window" else 1
                through = uses[user] if user.opcode in _MOVES and user not in self.stored else (1, 1)
                count += through[0] * min(growth, 1) if user.opcode == "slice" else through[0]
                repeats = max(repeats, through[1] * (1 if user.opcode in ("pad", "concatenate") else growth))
            uses[inst] = count, repeats
        return uses

    def _store_if_cheaper(self, inst: Instruction) -> None:
        if inst.shape.is_tuple:
            return
        if inst.opcode == "concatenate" and self._expression(inst).nodes > 2 * _LARGEST_EXPRESSION:
            # Each element computes every piece and selects one, so pieces that are much work go apart.
            pieces = map(behind_reshapes, inst.operands)
            self.stored.update([x for x in pieces if x not in self.stored and self._expressions[x].nodes > 4])
        if inst in self.in_place or (inst in self.stored and not has_index_map(inst)):
            self._separate_from_base(inst)
        elif inst not in self.stored:
            expression = self._expression(inst)
            if inst.opcode == "reshape" or not self._worth_storing(inst, expression):
                self._expressions[inst] = expression
            else:
                self.stored.add(inst)

    def _separate_from_base(self, inst: Instruction) -> None:
        """An update that reads the array it overwrites would race with itself, so it is stored first."""
        if inst in self.in_place:
            bases = [behind_reshapes(inst.operands[0])]
            while bases[-1] in self.in_place and len(bases) < _LONGEST_CHAIN:  # they all share one buffer
                bases.append(behind_reshapes(bases[-1].operands[0]))
            for operand in map(behind_reshapes, inst.operands[1:]):
                if operand not in self.stored and any(x in self._expressions[operand].reads for x in bases):
                    self.stored.add(operand)

    def _expression(self, inst: Instruction) -> _Expression:
        reads: dict[Instruction, int] = {}
        cost, nodes, is_shifted = op_cost(inst.opcode), 1, _shifts(inst)
        for operand, places in _places_read(inst).items():
            part = self._expressions.get(operand) if operand not in self.stored else None
            part = part or _Expression({operand: operand.shape.nbytes}, 0, 1)
            picks = inst.opcode in ("slice", "dynamic-slice", "gather")
            share = min(inst.shape.size / max(operand.shape.size, 1), 1) if picks else 1
            for source, size in part.reads.items():
                reads[source] = max(reads.get(source, 0), int(size * share))
            # A broadcast value that was cheap enough not to store is mostly computed outside the inner loop.
            cost += places * part.cost if inst.opcode != "broadcast" or operand.shape.size > 1 else 0
            nodes += places * part.nodes
            is_shifted |= part.is_shifted
        steps = prod(reduced_dims(inst)) if inst.opcode in REDUCTIONS else 1
        return _Expression(reads, cost * steps, max(nodes * steps, 1), is_shifted)

    def _slices(self, inst: Instruction) -> int:
        users = self.users[inst]
        return sum(
            self._slices(user) if user.opcode == "reshape" else user.opcode == "slice" for user in users
        )

    def _worth_storing(self, inst: Instruction, expression: _Expression) -> bool:
        if expression.nodes > _LARGEST_EXPRESSION:
            return True
        if inst.opcode == "concatenate" and expression.nodes * self._slices(inst) > _LARGEST_EXPRESSION:
            return True  # each slice would hold the code of every piece
        if inst.opcode == "transpose" and inst.attrs["dimensions"][-1] != inst.shape.rank - 1:
            return self._uses[inst][1] >= MIN_REPEATS  # reading it in strides is done once
        if inst.opcode in _MOVES or inst.shape.size == 0:
            return False
        (users, repeats), size = self._uses[inst], inst.shape.nbytes
        budget = 2 * inst.dtype.itemsize * self._ops_per_byte
        is_free = not expression.reads and expression.cost < _OP_COSTS["exponential"]
        is_costly = not is_free and expression.cost * min(repeats - 1, 8) > budget / 2
        # Few repeats of a large array are cheaper to compute again than to send through memory.
        if is_costly and (repeats > 4 or size < 1 << 20):
            return True
        if users <= 1:
            return False
        is_slight = sum(expression.reads.values()) * users <= self._launch_bytes and expression.cost <= budget
        if is_slight and all(user.opcode == "slice" and not _shifts(user) for user in self.users[inst]):
            return False  # stored, it would be a launch of its own, since its users read it in another order
        shifts = sum(map(_shifts, self.users[inst]))
        if (shifts > 1 and expression.cost > 2) or (shifts and expression.is_shifted):
            return True  # a stencil reads each element at several places, so sharing a kernel saves nothing
        return sum(expression.reads.values()) * (users - 1) >= size * users or expression.cost > budget
