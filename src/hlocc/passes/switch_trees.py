"""Splits a wide conditional into two levels, where its branches have operands of their own.

Every branch of a `switch` has a parameter for every operand, so 500 branches with a weight each would be
250,000 instructions for each pass to visit. In 23 groups they are a tenth of that, for one more decision.
"""

from collections.abc import Sequence
from math import isqrt

from hlocc.ir import Computation, Instruction, Shape, build, ops

_MAX_PARAMETERS = 1 << 14
_MIN_BRANCHES = 64


def is_too_wide(branches: int, operands: int) -> bool:
    return branches >= _MIN_BRANCHES and operands >= _MIN_BRANCHES and branches * operands > _MAX_PARAMETERS


def in_two_levels(conditional: Instruction) -> Computation:
    """A computation of the conditional's operands that picks a group of branches, and then one of those."""
    branches = conditional.op_as(ops.Conditional).branches
    width = isqrt(len(branches)) + 1

    def pick_group(selector: Instruction, *operands: Instruction) -> Instruction:
        def number(value: int) -> Instruction:
            return build.full(selector.shape, value)

        last = number(len(branches) - 1)
        is_negative = build.compare("LT", selector, number(0))
        index = build.make("select", is_negative, last, build.make("minimum", selector, last))
        group, member = (build.make(opcode, index, number(width)) for opcode in ("divide", "remainder"))
        starts = range(0, len(branches), width)
        given = [build.pack([member, *operands[start : start + width]]) for start in starts]
        groups = [_group(branches[start : start + width], x.shape) for start, x in zip(starts, given)]
        return build.make(ops.Conditional(tuple(groups)), group, *given)

    return build.trace("groups", [x.shape for x in conditional.operands], pick_group)


def _group(branches: Sequence[Computation], shape: Shape) -> Computation:
    def pick_member(given: Instruction) -> Instruction:
        return build.make(ops.Conditional(tuple(branches)), *build.unpack(given))

    return build.trace("group", [shape], pick_member)
