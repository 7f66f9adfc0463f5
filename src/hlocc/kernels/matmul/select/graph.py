"""What is known of a computation while its dots are lowered one after another."""

from collections.abc import Container, Iterable, Sequence

from hlocc.ir import Computation, Instruction
from hlocc.ir.graph import users_of
from hlocc.ir.ops import ELEMENTWISE
from hlocc.kernels.matmul.select.placement import MOVES

PRODUCTS = ("dot", "grouped-dot")
GIVEN = ("parameter", "constant", "read-slot")  # the arrays that no work produces
_UPDATES = ("dynamic-update-slice", "scatter")


class Graph:
    """One computation, and the values in it that earlier epilogues store or take over."""

    def __init__(self, computation: Computation) -> None:
        self.users = users_of(computation)
        self.position = {inst: number for number, inst in enumerate(computation.instructions)}
        self.stored: set[Instruction] = set(computation.results)
        self.taken: set[Instruction] = set()
        self._results = set(computation.results)

    def take(self, dot: Instruction, outputs: Sequence[Instruction], inputs: Iterable[Instruction]) -> None:
        self.stored.update([*outputs, *inputs])
        self.taken.update(outputs)
        pending = [dot]
        while pending:
            inst = pending.pop()
            if inst not in self.taken:
                self.taken.add(inst)
                pending += self.users[inst]

    def feeds_dot(self, inst: Instruction) -> bool:
        return any(
            user.opcode in PRODUCTS or (user.opcode in ("reshape", "transpose") and self.feeds_dot(user))
            for user in self.users[inst]
        )

    def feeds_only_dots(self, inst: Instruction) -> bool:
        return inst not in self._results and all(
            user.opcode in PRODUCTS or (user.opcode in MOVES and self.feeds_only_dots(user))
            for user in self.users[inst]
        )

    def ends_in_dots(self, value: Instruction, apart_from: Container[Instruction] = ()) -> bool:
        """Whether all that is made of `value`, element by element, only becomes operands of dots."""
        seen, pending = set[Instruction](), [value]
        while pending:
            inst = pending.pop()
            if inst in seen or inst in apart_from or inst.opcode in PRODUCTS:
                continue
            if inst in self._results or not (inst.opcode in ELEMENTWISE or inst.opcode in MOVES):
                return False
            seen.add(inst)
            pending += self.users[inst]
        return True

    def is_final(self, x: Instruction) -> bool:
        """Whether `x` is a result that no work reads."""
        return x in self._results and all(user.opcode == "tuple" for user in self.users[x])

    def shares_operand(self, dot: Instruction) -> bool:
        """Whether another dot reads one of its operands, as those of a layer's two gradients do."""
        return any(
            user is not dot and user.opcode in PRODUCTS for x in dot.operands for user in self.users[x]
        )

    def is_in_memory(self, x: Instruction) -> bool:
        """Whether `x` is in memory in any case."""
        return x.opcode in (*GIVEN, "get-tuple-element", *_UPDATES) or x in self.stored

    def is_updated_before(self, x: Instruction, reader: Instruction) -> bool:
        """Whether `reader` waits for an update of `x`, which then could not be made in place."""
        updates = {user for user in self.users[x] if user.opcode in _UPDATES and user.operands[0] is x}
        first = min(map(self.position.__getitem__, updates), default=len(self.position))
        seen, pending = set[Instruction](), [reader]
        while pending:
            inst = pending.pop()
            if inst not in seen and self.position.get(inst, first) >= first:
                seen.add(inst)
                pending += inst.operands
        return not seen.isdisjoint(updates)

    def is_kept(self, x: Instruction) -> bool:
        """Whether all of `x` is likely to be in memory whatever part of it one dot reads."""
        while x.opcode in MOVES and len(self.users[x]) <= 1:
            x = x.operands[0]
        return self.is_in_memory(x) or x.opcode in PRODUCTS or len(self.users[x]) > 1
