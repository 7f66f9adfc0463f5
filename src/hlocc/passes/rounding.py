"""Marks the values that must be rounded to their type, so that every reader sees the same number.

A kernel keeps f32 between bf16 ops, and joins a product and a sum in an FMA. That is sound for a value with one
reader. With two it is not: in `y = x * c; y - max(y)`, the maximum is of the rounded `y`, and subtracting it
from the unrounded one can give more than zero. So `y` gets the attribute `rounded`.

The mark is never removed, and a copy of an instruction keeps it. A value that a rewrite computes in two
places is therefore rounded in both, though each copy may have one reader.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache

from hlocc.ir import Computation, Instruction, Module, dtypes, ops
from hlocc.ir.match import splat_value

# Where one kernel knows which operand an element comes from, another may not, so no FMA reaches through these.
_PIECEWISE = {"concatenate", "pad", "dynamic-update-slice", "reduce-window"}
# Their results are exact if their operands are.
_PASSING_ON = {
    *ops.LAYOUT,
    *("dynamic-slice", "gather", "select", "maximum", "minimum", "negate", "abs", "convert"),
}


def is_marked_rounded(inst: Instruction) -> bool:
    return isinstance(inst.op, ops.Elementwise) and inst.op.rounded


def mark_rounded_values(module: Module) -> None:
    for computation in module.computations():
        mark_rounded_in(computation)


def mark_rounded_in(computation: Computation) -> None:
    mark_rounded(_shared_values(computation))
    for inst in computation.census.callers:
        if isinstance(inst.op, ops.Loop) and inst.op.trip_count is None:
            mark_rounded(_copies_of_condition(inst.op.condition, inst.op.body))


def mark_rounded(values: Iterable[Instruction]) -> None:
    for inst in filter(_may_be_unrounded, values):
        if not is_marked_rounded(inst):
            inst.op = _marked(inst.op)


@cache
def _marked(op: ops.Elementwise) -> ops.Elementwise:
    return replace(op, rounded=True)


def _copies_of_condition(condition: Computation, body: Computation) -> list[Instruction]:
    """Returns the condition's values, and those that the body computes by the same ops from the same state.

    Under `vmap` the body tests the condition again. If the two disagreed, the loop would never end.
    """
    forms: dict[Hashable, int] = {}
    numbers: dict[Instruction, int] = {}
    for inst in (*condition.instructions, *body.instructions):
        leaf = None if inst.operands else inst.op
        form = inst.opcode, inst.shape, leaf, *(numbers[x] for x in inst.operands)
        numbers[inst] = forms.setdefault(form, len(forms))
    tested = {numbers[inst] for inst in condition.instructions}
    return [inst for inst, number in numbers.items() if number in tested]


def _may_be_unrounded(inst: Instruction) -> bool:
    if not inst.op.is_elementwise or inst.opcode in _PASSING_ON:
        return False
    is_product = inst.opcode == "multiply" and inst.dtype in (dtypes.F32, dtypes.F64)
    return is_product or inst.dtype is dtypes.BF16


def _shared_values(computation: Computation) -> set[Instruction]:
    """Returns the values whose number reaches several readers, directly or through ops that pass it on."""
    last_reader: dict[Instruction, Instruction] = {}
    shared: set[Instruction] = set()
    for user in reversed(computation.instructions):
        for x in user.operands:
            if last_reader.setdefault(x, user) is not user:
                shared.add(x)
        if (
            user.opcode in _PIECEWISE
            or user.opcode == "barrier"
            or (user.opcode in _PASSING_ON and user in shared)
        ):
            shared.update(user.operands)
        elif user.opcode == "subtract":
            # The other operand may be the maximum of a twin of `x`, as under `jax.checkpoint`.
            for x, other in (user.operands, user.operands[::-1]):
                if other is not x and other.opcode == "broadcast" and splat_value(other) is None:
                    shared.add(x)
    return shared
