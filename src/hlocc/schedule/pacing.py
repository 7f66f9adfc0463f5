"""Makes the host wait for the GPU now and then in a long counted loop, so that it sees Ctrl-C.

Otherwise the host would queue all of the loop, or launch it as one kernel, and then block until its end.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from hlocc.fusion.cost import op_cost
from hlocc.fusion.kernel import FusedKernel
from hlocc.fusion.long_loops import lane_seconds
from hlocc.program import thunks as t

_MAX_UNPACED_SECONDS = 0.25
_SECONDS_BETWEEN_WAITS = 0.05
_LAUNCH_SECONDS = 1e-6  # the least that a step takes, even inside a resident loop
_ASSUMED_TRIPS = 16  # of a loop without a trip count


def paced(thunks: Sequence[t.Thunk], descriptions: Sequence[object]) -> tuple[t.Thunk, ...]:
    result: list[t.Thunk] = []
    for thunk in thunks:
        thunk = t.with_nested(thunk, lambda inner: paced(inner, descriptions))
        is_long = isinstance(thunk, t.WhileThunk) and _seconds(thunk, descriptions) > _MAX_UNPACED_SECONDS
        result += _with_waits(thunk, descriptions) if is_long else [thunk]
    return tuple(result)


def is_wait(thunk: t.Thunk) -> bool:
    """A wait is a conditional with nothing to choose: to read its selector, the host waits for the device."""
    return isinstance(thunk, t.ConditionalThunk) and thunk.branches == ((),)


def _with_waits(loop: t.Thunk, descriptions: Sequence[object]) -> list[t.Thunk]:
    assert isinstance(loop, t.WhileThunk)
    inside = list(t.walk(loop.condition + loop.body))
    if any(map(is_wait, inside)):
        return [loop]
    place = next(place for thunk in inside for place in t.slices_of(thunk) if place.size)
    wait = t.ConditionalThunk(place._replace(size=1), ((),))
    if loop.trip_count is None:
        return [replace(loop, body=(*loop.body, wait))]
    length = max(int(loop.trip_count * _SECONDS_BETWEEN_WAITS / _seconds(loop, descriptions)), 1)
    runs, rest = divmod(loop.trip_count, length)
    one_run = loop.body if length == 1 else (replace(loop, trip_count=length),)
    repeated = replace(loop, body=(*one_run, wait), trip_count=runs)
    return [repeated, replace(loop, trip_count=rest)] if rest else [repeated]


def _seconds(thunk: t.Thunk, descriptions: Sequence[object]) -> float:
    def total(thunks: Sequence[t.Thunk]) -> float:
        return sum(_seconds(inner, descriptions) for inner in thunks)

    if isinstance(thunk, t.ConditionalThunk):
        return max(map(total, thunk.branches))
    if isinstance(thunk, t.WhileThunk):
        trips = _ASSUMED_TRIPS if thunk.trip_count is None else thunk.trip_count
        return trips * total(thunk.condition + thunk.body)
    if not any(place.size for place in t.slices_of(thunk)):
        return 0
    kernel = descriptions[thunk.kernel] if isinstance(thunk, t.KernelThunk) else None
    if not isinstance(kernel, FusedKernel):
        return _LAUNCH_SECONDS
    trips = prod(node.attr for node in kernel.nodes if node.op == "loop")
    ops = trips * sum(op_cost(node.op) for node in kernel.nodes)
    return max(lane_seconds(ops, prod(kernel.domain) * kernel.copies, is_gpu=True), _LAUNCH_SECONDS)
