"""Runs independent launches of one kernel as one launch, such as an optimizer's update of each tensor."""

from dataclasses import replace

from hlocc.fusion.kernel import FusedKernel
from hlocc.plan.steps import Barrier, Launch, Step, Tensor

_MOST_ARGUMENTS = 480  # pointers that fit in a GPU's 4 KiB of kernel parameters
_LARGEST_HELD = 1 << 20  # bytes of scratch that one member may keep live for longer than it would alone
_LARGEST_HELD_AT_END = 8 << 20
_LARGEST_HELD_PAST_BARRIER = 64 << 10
_MOST_HELD = 64 << 20  # by one launch
_AT_END = -1


def batch_launches(steps: list[Step], results: list[Tensor]) -> list[Step]:
    """Steps at one depth cannot depend on each other, nor can those that no step waits for."""
    depth: dict[Tensor, int] = {}
    consumed = {value for step in steps for value in step.inputs()}
    final = set(results)
    last_effect = barriers = 0
    holds: dict[Step, int] = {}
    families: dict[tuple[int, int, FusedKernel], list[Step]] = {}
    for step in steps:
        barriers += isinstance(step.work, Barrier)
        level = 1 + max((depth.get(value, 0) for value in step.inputs()), default=0)
        if step.has_side_effect:
            level = last_effect = max(level, last_effect + 1)
        held = sum(v.shape.nbytes for v in step.reads if v in depth) + sum(
            v.shape.nbytes for v in step.writes if v not in final
        )
        holds[step] = held
        depth.update(dict.fromkeys(step.writes, level))
        kernel = step.work.description if isinstance(step.work, Launch) else None
        is_last = consumed.isdisjoint(step.writes)
        if (
            isinstance(kernel, FusedKernel)
            and not step.bases
            and held <= (_LARGEST_HELD_AT_END if is_last else _LARGEST_HELD)
        ):
            # Scratch that is held past a barrier undoes what `jax.checkpoint` saves.
            phase = barriers if held > _LARGEST_HELD_PAST_BARRIER else 0
            families.setdefault((_AT_END if is_last else level, phase, kernel), []).append(step)
    replaced: dict[Step, Step | None] = {}
    for (_, _, kernel), family in families.items():
        launches = -(-len(family) // max(_MOST_ARGUMENTS // len(kernel.buffers), 1))
        launches = max(launches, -(-sum(holds[step] for step in family) // _MOST_HELD))
        most = -(-len(family) // launches)
        # A last, shorter launch would be one more kernel to compile.
        size = next((size for size in range(most, most // 4, -1) if len(family) % size == 0), most)
        for members in (family[first : first + size] for first in range(0, len(family), size)):
            if len(members) > 1:
                replaced |= dict.fromkeys(members[:-1]) | {members[-1]: _merged(kernel, members)}
    return [kept for step in steps if (kept := replaced.get(step, step))]


def _merged(kernel: FusedKernel, members: list[Step]) -> Step:
    reads = [value for column in zip(*(step.reads for step in members)) for value in column]
    writes = [value for column in zip(*(step.writes for step in members)) for value in column]
    merged = Step(
        Launch(replace(kernel, copies=len(members))), reads, writes, [o for s in members for o in s.origins]
    )
    for step in members:
        for value, safe in step.overwrites.items():
            merged.overwrites[value] = [other for other in safe if reads.count(other) == 1]
    return merged
