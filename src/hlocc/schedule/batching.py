"""Horizontal fusion of independent launches of one fused kernel, such as an optimizer's update of each tensor.

It runs before the schedule, since its members may be anywhere in the program.
"""

from hlocc.fusion.kernel import FusedKernel
from hlocc.intmath import ceil_div
from hlocc.plan.composite import in_parallel
from hlocc.plan.steps import Barrier, Launch, Plan, Slot, Step, Tensor

_MAX_ARGUMENTS = 480  # pointers that fit in a GPU's 4 KiB of kernel parameters
_MAX_HELD = 1 << 20  # bytes of scratch that one member may keep live for longer than it would alone
_MAX_HELD_AT_END = 8 << 20
_MAX_HELD_PAST_BARRIER = 64 << 10
_MAX_HELD_BY_LAUNCH = 64 << 20
_AT_END = -1


def batch_launches(entry: Plan) -> None:
    for plan in entry.walk():
        replaced: dict[Step, Step | None] = {}
        for (_, _, kernel), held in _independent_launches(plan).items():
            steps, size = list(held), _batch_size(kernel, list(held.values()))
            for members in (steps[first : first + size] for first in range(0, len(steps), size)):
                if len(members) > 1:
                    replaced |= dict.fromkeys(members)
                    replaced[members[-1]] = in_parallel(members, [kernel] * len(members))
        plan.steps = [kept for step in plan.steps if (kept := replaced.get(step, step))]


def _independent_launches(plan: Plan) -> dict[tuple[int, int, FusedKernel], dict[Step, int]]:
    """Sets of launches of one kernel, with the bytes of scratch that each holds.

    Steps at one depth cannot depend on each other, nor can those that no step waits for.
    """
    depth: dict[Tensor, int] = {}
    slots = [step for step in plan.steps if isinstance(step.work, Slot)]
    consumed = {value for step in plan.steps if not isinstance(step.work, Slot) for value in step.inputs()}
    results = {*plan.results, *(value for step in slots for value in step.reads)}
    last_effect = barriers = 0
    found: dict[tuple[int, int, FusedKernel], dict[Step, int]] = {}
    for step in plan.steps:
        barriers += isinstance(step.work, Barrier)
        level = 1 + max((depth.get(value, 0) for value in step.inputs()), default=0)
        if step.has_side_effect:
            level = last_effect = max(level, last_effect + 1)
        scratch = [v for v in step.reads if v in depth] + [v for v in step.writes if v not in results]
        held = sum(value.shape.nbytes for value in scratch)
        depth.update(dict.fromkeys(step.writes, level))
        kernel = step.work.spec if isinstance(step.work, Launch) and not step.bases else None
        is_last = consumed.isdisjoint(step.writes)
        if isinstance(kernel, FusedKernel) and held <= (_MAX_HELD_AT_END if is_last else _MAX_HELD):
            # Scratch that is held past a barrier undoes what `jax.checkpoint` saves.
            phase = barriers if held > _MAX_HELD_PAST_BARRIER else 0
            found.setdefault((_AT_END if is_last else level, phase, kernel), {})[step] = held
    return found


def _batch_size(kernel: FusedKernel, held: list[int]) -> int:
    launches = ceil_div(len(held), max(_MAX_ARGUMENTS // len(kernel.buffers), 1))
    most = ceil_div(len(held), max(launches, ceil_div(sum(held), _MAX_HELD_BY_LAUNCH)))
    # A last, shorter launch would be one more kernel to compile.
    return next((size for size in range(most, most // 4, -1) if len(held) % size == 0), most)
