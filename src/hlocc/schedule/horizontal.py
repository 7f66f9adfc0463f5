"""Horizontal fusion of neighbours: small independent GPU kernels share a launch, which is most of what each costs."""

from collections import Counter
from dataclasses import replace
from math import prod

from hlocc.fusion.kernel import FusedKernel
from hlocc.plan.composite import in_parallel
from hlocc.plan.steps import Buffer, Copy, Launch, Loop, Plan, Step
from hlocc.schedule.bufferize import kernel_of, with_aliases

_MAX_OVERTAKEN = 8  # launches
_MAX_ELEMENTS = 1 << 17
_MAX_NODES = 400
_MAX_ARGUMENTS = 64
_MAX_COUNTER_BYTES = 8

_Group = dict[Step, FusedKernel | None]  # one step, or several small ones with their kernels


def fuse_horizontally(plan: Plan, in_loop: bool = False) -> None:
    """A merged launch is one more kernel to compile, so it must run more than once."""
    for step in plan.steps:
        for inner in step.plans:
            fuse_horizontally(inner, in_loop or isinstance(step.work, Loop))
    groups = _groups(plan.steps)
    if in_loop and (other := _with_copied_counter(plan.steps, groups)):
        groups = min(groups, _groups(other), key=len)
    counts = Counter(tuple(group.values()) for group in groups if len(group) > 1)
    plan.steps = []
    for group in groups:
        if len(group) > 1 and (in_loop or counts[tuple(group.values())] > 1):
            plan.steps.append(with_aliases(in_parallel(list(group), list(filter(None, group.values())))))
        else:
            plan.steps += group


def _small_kernel(step: Step) -> FusedKernel | None:
    kernel = kernel_of(step)
    is_small = isinstance(kernel, FusedKernel) and prod(kernel.domain) <= _MAX_ELEMENTS
    return kernel if isinstance(kernel, FusedKernel) and is_small and _fit([kernel]) else None


def _fit(members: list[FusedKernel | None]) -> bool:
    kernels = list(filter(None, members))
    return (
        len(kernels) == len(members)
        and sum(len(kernel.nodes) for kernel in kernels) <= _MAX_NODES
        and sum(len(kernel.buffers) for kernel in kernels) <= _MAX_ARGUMENTS
    )


def _groups(steps: list[Step]) -> list[_Group]:
    """Each small kernel joins the nearest one before it, unless it would pass a step that it depends on."""
    groups: list[_Group] = []
    for step in steps:
        kernel = _small_kernel(step)
        if kernel and (home := _home(step, kernel, groups[-_MAX_OVERTAKEN:])):
            home[step] = kernel
        else:
            groups.append({step: kernel})
    return groups


def _home(step: Step, kernel: FusedKernel, groups: list[_Group]) -> _Group | None:
    read, written = {value.buffer for value in step.reads}, {value.buffer for value in step.writes}
    for group in reversed(groups):
        for earlier in group:
            overwrites = any(value.buffer in written for value in earlier.arguments)
            if earlier.plans or overwrites or any(value.buffer in read for value in earlier.writes):
                return None
        if _fit([*group.values(), kernel]):
            return group
    return None


def _with_copied_counter(body: list[Step], groups: list[_Group]) -> list[Step] | None:
    """A loop's body in which an early launch copies the counter, and later kernels read the copy.

    The counter's increment must wait for all its readers, so it would otherwise be a launch of its own.
    """
    increment = next(
        (step for group in groups if len(group) == 1 for step in group if _is_counting(step)), None
    )
    first = next((n for n, step in enumerate(body) if _small_kernel(step)), len(body))
    if increment is None or (end := body.index(increment)) <= first:
        return None
    [counter], between = increment.reads, body[first + 1 : end]
    if any(step.plans or counter in step.writes for step in between):
        return None
    copy = replace(counter, buffer=Buffer(counter.shape.nbytes))
    readers = [replace(step, reads=[copy if x is counter else x for x in step.reads]) for step in between]
    return [*body[: first + 1], Step(Copy(), [counter], [copy], []), *readers, *body[end:]]


def _is_counting(step: Step) -> bool:
    """Whether it updates one number in place, from that number alone."""
    if not isinstance(step.work, Launch) or (len(step.reads), len(step.writes)) != (1, 1):
        return False
    return step.reads[0].buffer is step.writes[0].buffer and step.reads[0].buffer.size <= _MAX_COUNTER_BYTES
