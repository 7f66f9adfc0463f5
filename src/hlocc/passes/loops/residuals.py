"""Chooses which values of a loop's body to stack for a later loop, and which that loop computes again.

Both have a price in bytes of memory traffic, and the cheapest choice is a minimum cut of the body.
Sums are never computed again, since another kernel may add in another order and its readers would see other
numbers. The exception is an attention that is not fused yet: its whole softmax is, so that no loop stores scores.
"""

from collections.abc import Callable, Collection, Sequence
from math import inf, prod

from hlocc.ir import Computation, Instruction, build, ops
from hlocc.ir.graph import users_of
from hlocc.passes.loops.min_cut import Network
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

# Returns those of a computation's dots that give the scores of an attention which will be fused.
FindScores = Callable[[Computation, Collection[Instruction]], list[Instruction]]

_STACK_BYTES = 64  # the price of one more stack, whatever its size


class Prices:
    """What each value of a forward body costs the two loops.

    `body` holds the values that change from trip to trip, `results` are those that the forward loop needs for
    itself, and `multiplied` those that a product of the later loop reads.
    """

    def __init__(
        self,
        body: Sequence[Instruction],
        results: Sequence[Instruction],
        multiplied: Collection[Instruction],
        target: Target,
        find_scores: FindScores,
    ) -> None:
        self.body = body
        self._ops_per_byte = target.machine.seconds(nbytes=1) / target.machine.seconds(operations=1)
        forward = Computation.of("forward", [], build.pack(results))
        own = set(forward.instructions).intersection(body)
        self._scored = _softmaxes(body, own, find_scores(forward, own))
        self._stored = _stored_anyway([x for x in body if x in own], users_of(forward))
        factors = [x for dot in self._scored if dot.opcode == "dot" for x in dot.operands]
        self._multiplied = set(map(_behind_layout, [*multiplied, *factors]))

    def of_stacking(self, value: Instruction) -> float:
        """One read, and one write unless the forward loop makes that anyway."""
        if value in self._scored or value.shape.is_tuple:
            return inf
        return _STACK_BYTES + value.shape.nbytes * (1 if value in self._stored else 2)

    def of_recomputing(self, value: Instruction) -> float:
        """The arithmetic, with a write and a read if the value cannot stay in registers."""
        if value in self._scored:
            return 0
        if not _is_repeatable(value):
            return inf
        traffic = (
            2 * value.shape.nbytes if value in self._multiplied and value.opcode != "dynamic-slice" else 0
        )
        return 1 + traffic + round(value.shape.size * op_cost(value.opcode) / self._ops_per_byte / 2)


def values_to_recompute(
    prices: Prices, wanted: Collection[Instruction], given: Collection[Instruction]
) -> set[Instruction]:
    """Returns the values to compute again. The others that these and the `wanted` need are stacked, or `given`."""
    # A value's first vertex is on the sink's side if it is recomputed, and its second if it is needed.
    network, source, sink = Network[int](), -1, -2
    made = {value: 2 * n for n, value in enumerate(prices.body) if value not in given}
    for value, vertex in made.items():
        network.connect(source, vertex, prices.of_recomputing(value))
        network.connect(vertex, vertex + 1, prices.of_stacking(value))
        for operand in (x for x in value.operands if x in made):
            network.connect(made[operand] + 1, vertex, inf)
        if value in wanted:
            network.connect(vertex + 1, sink, inf)
    later = network.sink_side(source, sink)
    return {value for value, vertex in made.items() if vertex in later}


def is_product(inst: Instruction) -> bool:
    """Whether it reads its operands from memory and writes its results there. That includes a fused attention."""
    return inst.opcode in ("dot", "convolution") or isinstance(inst.op, ops.InternalOp)


def _is_repeatable(value: Instruction) -> bool:
    """Whether each element is cheap, and the same wherever it is computed."""
    if isinstance(value.op, ops.Dot):
        return prod(value.operands[0].dims[axis] for axis in value.op.lhs_contracting_dims) == 1
    is_movement = value.op.is_movement and value.opcode != "dynamic-update-slice"
    return is_movement or value.op.is_elementwise or value.opcode == "bitcast-convert"


def _behind_layout(value: Instruction) -> Instruction:
    while value.op.is_layout:
        value = value.operands[0]
    return value


def _softmaxes(
    body: Sequence[Instruction], own: set[Instruction], scores: list[Instruction]
) -> set[Instruction]:
    """Returns the scores, and all that follows from them before a product with the values."""
    scored: set[Instruction] = set()
    for dot in scores:
        inside, past = {dot}, set[Instruction]()
        for inst in body:
            if not past.isdisjoint(inst.operands):
                past.add(inst)
            elif not inside.isdisjoint(inst.operands):
                is_sum = inst.opcode == "reduce" and not inst.shape.is_tuple
                is_part = is_sum or (_is_repeatable(inst) and (inst.opcode != "dot" or inst not in own))
                (inside if is_part else past).add(inst)
        scored |= inside
    return scored


def _stored_anyway(
    forward: list[Instruction], users: dict[Instruction, list[Instruction]]
) -> set[Instruction]:
    """Returns the operands of products, and their results at each stage of an epilogue."""
    stored: set[Instruction] = set()
    for product in filter(is_product, forward):
        stored.update(users[product] if product.shape.is_tuple else ())
        stored.update([product, *map(_behind_layout, product.operands)])
        is_batched = isinstance(product.op, ops.Dot) and bool(product.op.lhs_batch_dims)
        value = product
        while len(users[value]) == 1:
            [value] = users[value]
            if not (
                value.op.is_elementwise
                or value.opcode == "reshape"
                or (is_batched and value.opcode == "transpose")
            ):
                break
            stored.add(value)
    return stored
