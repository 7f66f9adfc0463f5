"""Splits a loop that may run for long into runs of some trips, since the host sees Ctrl-C only between kernels."""

from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, make, operands_of, pack, trace, unpack
from hlocc.ir.loop_state import keeping_invariants
from hlocc.ir.match import splat_value
from hlocc.ir.rewrite import instantiate


def has_limit(loop: ops.Loop) -> bool:
    """Whether it counts its trips, as a solver with a largest number of steps does."""
    return loop.trip_count is not None or bool(_count_tests(loop))


def stated_limit(loop: ops.Loop) -> int:
    """The lowest constant that its condition lets a count reach, or 0 if there is none."""
    bounds = (splat_value(operand) for test in _count_tests(loop) for operand in test.operands)
    return min((int(bound) for bound in bounds if bound is not None and bound > 1), default=0)


def _count_tests(loop: ops.Loop) -> list[Instruction]:
    tests = (x for x in loop.condition.instructions if isinstance(x.op, ops.Compare))
    orders = (x for x in tests if x.op_as(ops.Compare).direction not in ("EQ", "NE"))
    return [x for x in orders if x.operands[0].dtype.is_integer]


def in_runs(inst: Instruction, trips: int) -> Instruction:
    """A loop with the same condition, whose body is a loop with a limit."""
    loop, shapes = inst.op_as(ops.Loop), [x.shape for x in inst.operands]
    counted = [Shape(dtypes.S32), *shapes]

    def goes_on(*state: Array) -> Array:
        return Array(instantiate(loop.condition, [x.inst for x in state]))

    def step(count: Array, *state: Array) -> Array:
        results = instantiate(loop.body, [x.inst for x in state]).operands
        return pack([count + 1, *map(Array, results)])

    def run(*state: Array) -> Array:
        condition = trace("condition", counted, lambda count, *state: goes_on(*state) & (count < trips))
        limited = make(ops.Loop(condition, trace("body", counted, step)), full((), 0, dtypes.S32), *state)
        limited.inst.name, limited.inst.location = inst.name, inst.location
        return pack(keeping_invariants(loop.body, state, unpack(limited)[1:]))

    return make(ops.Loop(loop.condition, trace("run", shapes, run)), *operands_of(inst)).inst
