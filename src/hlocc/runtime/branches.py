"""Finds the steps of a graph that may run side by side, since neither touches memory that the other writes.

The Q, K and V projections of a small model then share the chip, and a weight's gradient fills the gaps of the
backward pass. Only near neighbours overlap, so that their data stays in cache and finding them takes linear time.
"""

from collections.abc import Container, Sequence
from math import prod

from hlocc.program import thunks as t
from hlocc.runtime.executor.records import BRANCH_WINDOW
from hlocc.targets import parse_target
from hlocc.targets.tiles import leaves_units_idle

_PURE_LIBRARIES = ("blas_lt", "convolution")  # they touch nothing but their arguments
# Steps that are larger on average fill the chip, and lose more by forks than they gain, unless one is narrow.
_MAX_MEAN_BYTES = 64 << 20

Waits = list[int] | None  # how many steps back those are that a step waits for. 1 is the step before


def narrow_kernels(program: t.Program) -> set[int]:
    """The large products that leave a part of the chip to other kernels."""
    launches = (x for x in t.walk(program.thunks) if isinstance(x, t.KernelThunk))
    in_bulk = (x for x in launches if program.kernels[x.kernel].tensor_maps)
    products = {x.kernel for x in in_bulk if any(origin.opcode == "matmul" for origin in x.origins)}
    units = parse_target(program.target).compute_units if products else 0
    return {number for number in products if leaves_units_idle(prod(program.kernels[number].grid), units)}


def waits_of(
    thunks: Sequence[t.Thunk], cooperative: Container[int] = (), narrow: Container[int] = ()
) -> list[Waits]:
    """What each step waits for, and last what the end does. It is None where the steps run in a chain.

    The `cooperative` kernels have the chip to themselves.
    """
    waits: list[Waits] = []
    stretch: list[t.Thunk] = []
    for thunk in (*thunks, None):
        if thunk and _may_overlap(thunk, cooperative):
            stretch.append(thunk)
        else:
            is_small = sum(x.size for step in stretch for x in t.slices_of(step)) < _MAX_MEAN_BYTES * len(
                stretch
            )
            has_narrow = any(isinstance(x, t.KernelThunk) and x.kernel in narrow for x in stretch)
            found = _waits_in_stretch(stretch) if is_small or has_narrow else []
            waits += found if any(own != [1] for own in found) else [None] * (len(stretch) + 1)
            stretch = []
    return waits


def _may_overlap(thunk: t.Thunk, cooperative: Container[int]) -> bool:
    if isinstance(thunk, t.LibraryThunk):
        return thunk.name in _PURE_LIBRARIES
    return (
        thunk.kernel not in cooperative
        if isinstance(thunk, t.KernelThunk)
        else isinstance(thunk, t.CopyThunk)
    )


class _Footprint:
    """The ranges of each allocation that a step touches, and whether it writes them."""

    def __init__(self, thunk: t.Thunk) -> None:
        first_written = thunk.first_written if isinstance(thunk, t.KernelThunk | t.LibraryThunk) else 1
        self._ranges: dict[int, list[tuple[int, int, bool]]] = {}
        for number, (allocation, offset, size) in enumerate(t.slices_of(thunk)):
            self._ranges.setdefault(allocation, []).append((offset, offset + size, number >= first_written))

    def conflicts(self, other: "_Footprint") -> bool:
        return any(
            (writes or other_writes) and start < other_end and other_start < end
            for allocation in self._ranges.keys() & other._ranges.keys()
            for start, end, writes in self._ranges[allocation]
            for other_start, other_end, other_writes in other._ranges[allocation]
        )


def _waits_in_stretch(thunks: Sequence[t.Thunk]) -> list[list[int]]:
    """A step also waits for the start, and for all steps a window or more before it. None waits twice over."""
    footprints = [None, *map(_Footprint, thunks), None]  # the start and the end conflict with all
    ancestors, waits = [0], []  # for each step, a bit for each distance at which one is complete
    for number, own in enumerate(footprints[1:], 1):
        complete, distances = 0, []
        for distance in range(1, min(number, 2 * BRANCH_WINDOW - 1) + 1):
            other = footprints[number - distance]
            if complete >> distance & 1:
                continue
            if distance >= BRANCH_WINDOW or not own or not other or own.conflicts(other):
                distances.append(distance)
                complete |= (ancestors[number - distance] | 1) << distance
        ancestors.append(complete % (1 << 2 * BRANCH_WINDOW))
        waits.append(distances)
    return waits
