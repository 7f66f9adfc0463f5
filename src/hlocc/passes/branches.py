"""Computes every branch of a cheap conditional inside a loop, and selects the results.

That fuses with its neighbours, and on a GPU saves a trip to the host in each step.
"""

from functools import partial

from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.rewrite import instantiate, rewrite
from hlocc.passes.cleanup import through_tuple
from hlocc.targets import Target

_FREE = {"parameter", "constant", "iota", "broadcast", "reshape", "tuple", "get-tuple-element"}
_CHEAP = ELEMENTWISE | ops.LAYOUT | {"dynamic-slice", "concatenate", "pad", "reduce"}
_MAX_GPU_WORK, _MAX_CPU_WORK = 1 << 22, 1 << 7  # elements, summed over the ops


def select_cheap_branches(body: Computation, target: Target) -> None:
    if any(inst.opcode == "switch" for inst in body.instructions):
        rewrite(body, partial(_as_selects, max_work=_MAX_GPU_WORK if target.is_gpu else _MAX_CPU_WORK))


def _as_selects(inst: Instruction, max_work: int) -> Instruction | None:
    if not isinstance(inst.op, ops.Switch) or inst.has_side_effect():
        return through_tuple(inst)
    branches, (selector, *arguments) = inst.op.branches, inst.operands
    computed = [x for branch in branches for x in branch.instructions if x.opcode not in _FREE]
    work = sum((x.operands[0] if x.opcode == "reduce" else x).shape.size for x in computed)
    work += sum(leaf.size for leaf in inst.shape.leaves())
    if work > max_work or not all(x.opcode in _CHEAP for x in computed):
        return None
    *others, results = (build.unpack(instantiate(branch, arguments)) for branch in branches)
    for number, own in enumerate(others):  # a selector out of range takes the last
        is_taken = selector
        if selector.dtype is not dtypes.PRED:
            is_taken = build.compare("EQ", selector, build.full(Shape(selector.dtype), number))
        results = [
            build.make("select", build.broadcast(is_taken, x.dims, ()), x, y) for x, y in zip(own, results)
        ]
    return build.pack(results)
