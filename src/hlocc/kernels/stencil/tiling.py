"""Chooses a stencil's tiles, and how many steps they take between two passes over memory.

Each step spoils one more radius of a tile's rim. So more steps save launches and memory traffic, and cost the
arithmetic of a wider halo.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import NamedTuple

from hlocc.dsl import register_type
from hlocc.fusion.kernel import BATCH, COLUMN, ROW
from hlocc.intmath import ceil_div, round_up
from hlocc.kernels.stencil.match import Pair, Step, Tap
from hlocc.loops.scalar import reachable
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

MAX_LDS_BYTES = 48 << 10
_MAX_LANES = 4
_PATCH_ROWS = (1, 2, 4, 6, 8)
_THREADS = (64, 128, 256, 384, 512)
_STEPS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_STEPS_WITHOUT_HALO = 1 << 12  # the host sees Ctrl-C only between kernels
_MAX_CODE = 500  # operations of one thread in one step. Compiling them takes time in proportion
_SPARE_REGISTERS = 24
_EXCHANGE_COST = 3  # of a value from another thread, in operations
_MIN_SPEEDUP = 1.3
_MIN_SAVED_LAUNCHES = 16  # less is not worth compiling a larger kernel


class Axis(NamedTuple):
    """How one axis of the grid is cut into tiles that overlap by two halos."""

    threads: int
    patch: int  # the points of one thread
    halo: int
    tiles: int

    @property
    def extent(self) -> int:
        return self.threads * self.patch

    @property
    def stride(self) -> int:
        return self.extent - 2 * self.halo


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    lanes: int  # neighbouring columns that are loaded together
    steps: int  # the most for one launch

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads


class Source(NamedTuple):
    """A vector of the state: in the thread at a distance, at a row and first column of its patch."""

    field: int
    thread: Pair
    place: Pair


def source_of(tap: Tap, row: int, column: int, patch: Pair, lanes: int) -> tuple[Source, int]:
    """Where a tap finds its value for one point of a patch, and in which lane."""
    down, row = divmod(row + tap.offset[0], patch[0])
    across, column = divmod(column + tap.offset[1], patch[1])
    return Source(tap.field, (down, across), (row, column - column % lanes)), column % lanes


def foreign_sources(step: Step, patch: Pair, lanes: int) -> list[Source]:
    """What a thread needs of other threads."""
    points = product(step.taps, range(patch[0]), range(patch[1]))
    sources = (source_of(tap, row, column, patch, lanes)[0] for tap, row, column in points if any(tap.offset))
    return [source for source in dict.fromkeys(sources) if any(source.thread)]


def is_in_wave(source: Source, threads_in_row: int, target: Target) -> bool:
    return source.thread[0] == 0 and target.wave_size % threads_in_row == 0


def choose_tiling(step: Step, trips: int, target: Target) -> Tiling | None:
    """Returns the fastest tiling, or None if a launch for each step is about as fast."""
    seconds, tiling = min(candidates(step, trips, target), default=(0, None))
    plain = _Costs(step, trips, target).launch(step.kernel.domain[ROW] * step.kernel.domain[COLUMN], 1, 0)
    saved = trips * (plain - seconds) / target.machine.seconds(launches=1)
    return tiling if seconds * _MIN_SPEEDUP < plain and saved >= _MIN_SAVED_LAUNCHES else None


def candidates(step: Step, trips: int, target: Target) -> Iterator[tuple[float, Tiling]]:
    """Each tiling that fits the chip, with its time for a step."""
    return _Costs(step, trips, target).candidates()


class _Costs:
    def __init__(self, step: Step, trips: int, target: Target) -> None:
        self.step, self.trips, self.target, kernel = step, trips, target, step.kernel
        nodes, self.radius = kernel.nodes, step.radius
        self.operations = sum(op_cost(nodes[n].op) for n in step.changing if nodes[n].op != "state")
        fields = [kernel.buffers[n] for n, level in enumerate(kernel.levels) if level is None]
        kept = [n for n in step.invariants if self._differs_by_point(n)]
        self.registers = sum(
            max(dtype.itemsize // 4, 1)
            for dtype in [x.dtype for x in fields] + [nodes[n].dtype for n in kept]
        )
        self.point_bytes = sum(2 * x.dtype.itemsize for x in fields) + sum(
            nodes[n].dtype.itemsize for n in kept
        )
        stacked_bytes = sum(kernel.buffers[store.buffer].nbytes for store in step.slices)
        self.stacking = target.machine.seconds(nbytes=stacked_bytes / trips)  # in each step
        streams = (n for n in step.changing if nodes[n].op == "load" and self._differs_by_point(n))
        self.streamed_bytes = sum(nodes[n].dtype.itemsize for n in streams)  # of a point in each step

    def _differs_by_point(self, number: int) -> bool:
        nodes = self.step.kernel.nodes
        needs = (nodes[n] for n in reachable(nodes, [number]))
        variables = {v for node in needs if node.index and node.op != "within" for v in node.index.variables}
        return {ROW, COLUMN} <= variables or (COLUMN in variables and self.step.kernel.domain[ROW] == 1)

    def candidates(self) -> Iterator[tuple[float, Tiling]]:
        _, rows, columns = self.step.kernel.domain
        lanes, wave = gcd(columns, _MAX_LANES), self.target.wave_size
        for patch in product(_PATCH_ROWS if self.radius[0] else (1,), (_MAX_LANES, 2 * _MAX_LANES)):
            points = patch[0] * patch[1]
            if points * self.operations > _MAX_CODE and points > _MAX_LANES:
                continue
            foreign = foreign_sources(self.step, patch, lanes)
            operations = points * self.operations + _EXCHANGE_COST * len(foreign)
            for threads in _THREADS:
                registers = min(self.target.register_file_bytes // (4 * threads), self.target.registers)
                if 2 * points * self.registers + _SPARE_REGISTERS > registers:
                    continue
                for in_row in (wave // 2, wave) if rows > 1 else (threads,):
                    if self._lds_bytes(foreign, in_row) * threads * lanes <= MAX_LDS_BYTES:
                        yield from self._by_steps(patch, (threads // in_row, in_row), lanes, operations)

    def _lds_bytes(self, foreign: list[Source], in_row: int) -> int:
        """For each thread and lane. Steps take turns with two sets of arrays."""
        slots = {(x.field, x.place) for x in foreign if not is_in_wave(x, in_row, self.target)}
        return 2 * sum(register_type(self.step.kernel.buffers[field].dtype).itemsize for field, _ in slots)

    def _by_steps(
        self, patch: Pair, threads: Pair, lanes: int, operations: int
    ) -> Iterator[tuple[float, Tiling]]:
        for steps in (*_STEPS, _STEPS_WITHOUT_HALO):
            steps = min(steps, self.trips)
            rows = self._axis(0, threads[0], patch[0], steps * self.radius[0])
            columns = self._axis(1, threads[1], patch[1], round_up(steps * self.radius[1], lanes))
            if not (rows and columns):
                return
            tiling = Tiling(rows, columns, lanes, steps)
            blocks = self.step.kernel.domain[BATCH] * rows.tiles * columns.tiles
            machine, rounds = self.target.machine, ceil_div(blocks, self.target.compute_units)
            computing = machine.seconds(operations=rounds * tiling.threads * operations, units=1)
            points = rows.tiles * rows.extent * columns.tiles * columns.extent
            yield self.launch(points, steps, computing + machine.seconds(dependent_loads=0.5)), tiling

    def _axis(self, axis: int, threads: int, patch: int, halo: int) -> Axis | None:
        """An axis that is not periodic needs no halo beyond its ends."""
        size, extent = self.step.kernel.domain[ROW + axis], threads * patch
        if not self.step.is_periodic[axis]:
            if extent >= size:
                return Axis(threads, patch, 0, 1)
            size -= 2 * halo
        return Axis(threads, patch, halo, ceil_div(size, extent - 2 * halo)) if extent > 2 * halo else None

    def launch(self, points: int, steps: int, step_seconds: float) -> float:
        """The time of each step of a launch that passes over so many points of each batch."""
        machine, nbytes = self.target.machine, self.step.kernel.domain[BATCH] * points * self.point_bytes
        is_cached = 2 * nbytes < machine.cache_bytes.value
        moving = machine.seconds(cached_bytes=nbytes) if is_cached else machine.seconds(nbytes=nbytes)
        computing = machine.seconds(operations=self.step.kernel.domain[BATCH] * points * self.operations)
        streaming = machine.seconds(nbytes=self.step.kernel.domain[BATCH] * points * self.streamed_bytes)
        each_step = max(step_seconds or computing - moving, self.stacking + streaming)
        return (machine.seconds(launches=1) + moving) / steps + each_step
