"""Estimates a GPU program's time without running it, from the speeds in its target's `Machine`.

A step costs a launch, and then the longest of its traffic, its products and its other arithmetic, and a part of the
rest. The method is the same for every chip, so that `benchmarks/estimates.py` can test it on one that is at hand.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from hlocc.cli.analysis import Analysis, Work
from hlocc.cli.console import format_seconds
from hlocc.cli.work import bytes_moved
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import Instruction
from hlocc.kernels.attention.op import Attention, AttentionGradient
from hlocc.kernels.convolution.op import PlannedConvolution
from hlocc.kernels.matmul.op import Matmul
from hlocc.kernels.precision import uses_tf32
from hlocc.kernels.recurrence.select import Recurrence
from hlocc.program import thunks as t
from hlocc.program.kernel import CompiledKernel
from hlocc.targets import Target
from hlocc.targets.machine import Source
from hlocc.toolchain.hot_loop import hot_loop, whole_kernel
from hlocc.toolchain.resources import SIMDS, kernel_resources

_UNHIDDEN = 0.5  # of the times that are not the longest
_SUSTAINED_BANDWIDTH = 0.8  # of a peak that was not measured
_CACHED_SHARE = 0.25  # a step that moves no more of the cache's size finds its operands there
_LIBRARY_EFFICIENCY, _KERNEL_EFFICIENCY = 0.62, 0.8  # of the matrix unit's peak
_LIBRARY_LATENCIES = 14  # to fill and drain its pipeline
_RECURRENT_STEP_LATENCIES = 12  # to publish the activations, pass a grid barrier and load them
_BYTES_IN_FLIGHT = 32  # for each thread
_VISITED_SHARE = 0.55  # of the tiles, under a mask that skips some; a causal one leaves about this many


class Estimate(NamedTuple):
    seconds: float
    bound: str  # launch, memory, latency, matrix or vector


class Estimator:
    """The kernels of the analysis need their listings."""

    def __init__(self, analysis: Analysis, target: Target) -> None:
        self._analysis, self._target, self._machine = analysis, target, target.machine
        self._kernels: dict[int, _Kernel] = {}

    def describe(self, program: t.Program) -> str:
        time, units = format_seconds(self.total(program.thunks)), self._target.compute_units
        return f"{time} a call, not measured, for {units} compute units with the speeds of the {self._machine.card}"

    def total(self, thunks: Iterable[t.Thunk]) -> float:
        """A loop without a trip count counts once, and a conditional as its slowest branch."""
        seconds = 0.0
        for thunk in thunks:
            if isinstance(thunk, t.WhileThunk) and thunk.trip_count is not None:
                seconds += thunk.trip_count * self.total(thunk.body)
            elif isinstance(thunk, t.WhileThunk):
                seconds += self._machine.seconds(round_trips=1) + self.total(thunk.condition + thunk.body)
            elif isinstance(thunk, t.ConditionalThunk):
                seconds += self._machine.seconds(round_trips=1) + max(map(self.total, thunk.branches))
            else:
                seconds += self.step(thunk).seconds
        return seconds

    def step(self, thunk: Work | t.CopyThunk) -> Estimate:
        nbytes, computed = bytes_moved(thunk, self._analysis), self._analysis.instructions(thunk)
        products = [inst for inst in computed if inst.op.factor_type]
        times = {"memory": self._traffic(nbytes)}
        start = self._machine.seconds(launches=1)
        if isinstance(thunk, t.KernelThunk):
            times |= self._kernel_times(self._kernel(thunk.kernel), nbytes, computed, products)
        elif products:
            times["matrix"] = self._at_peak(products) / _LIBRARY_EFFICIENCY
            start += self._machine.seconds(dependent_loads=_LIBRARY_LATENCIES)
        if steps := sum(inst.op.trips for inst in computed if isinstance(inst.op, Recurrence)):
            times["latency"] = self._machine.seconds(dependent_loads=steps * _RECURRENT_STEP_LATENCIES)
        if times.get("latency", 0) > times["memory"]:  # two limits on the same loads
            del times["memory"]
        else:
            times.pop("latency", None)
        bound = max(times, key=times.__getitem__)
        working = times[bound] + _UNHIDDEN * (sum(times.values()) - times[bound])
        return Estimate(start + working, bound if working > start else "launch")

    def _kernel(self, number: int) -> "_Kernel":
        if number not in self._kernels:
            self._kernels[number] = _Kernel(self._analysis.program.kernels[number], self._target)
        return self._kernels[number]

    def _seconds(self, **work: float) -> float:
        return self._machine.seconds(**work, units=self._target.compute_units)

    def _traffic(self, nbytes: int) -> float:
        if nbytes <= _CACHED_SHARE * self._machine.cache_bytes.value:
            return self._seconds(cached_bytes=nbytes)
        is_measured = self._machine.bandwidth.source is Source.MEASURED
        return self._seconds(nbytes=nbytes) / (1 if is_measured else _SUSTAINED_BANDWIDTH)

    def _at_peak(self, products: list[Instruction]) -> float:
        return sum(self._seconds(multiply_adds=_multiply_adds(x)) * self._slowdown(x) for x in products)

    def _slowdown(self, product: Instruction) -> float:
        dtype = product.op.factor_type
        assert dtype
        return self._machine.slowdown(
            "tf32" if uses_tf32(self._target, dtype, _is_exact(product)) else dtype.name
        )

    def _kernel_times(
        self, kernel: "_Kernel", nbytes: int, computed: list[Instruction], products: list[Instruction]
    ) -> dict[str, float]:
        if not (kernel.loop and kernel.loop.multiply_adds):
            needed = sum(inst.op.flops(inst) / (2 if inst in products else 1) for inst in computed)
            operations = max(needed, 0 if kernel.loop else kernel.threads * kernel.instructions)
            loads = nbytes / (min(kernel.threads, kernel.resident_threads) * _BYTES_IN_FLIGHT)
            return {
                "vector": self._seconds(operations=operations) / kernel.fill,
                "latency": self._seconds(dependent_loads=loads),
            }
        trips = sum(map(_multiply_adds, products)) / kernel.loop.multiply_adds  # of all waves together
        operations = trips * kernel.loop.other_instructions * self._target.wave_size
        matrix = self._at_peak(products) / _KERNEL_EFFICIENCY / kernel.fill
        vector = self._seconds(operations=operations) / kernel.fill
        if kernel.waves > 1:
            return {"matrix": matrix, "vector": vector}
        return {"matrix" if matrix > vector else "vector": matrix + vector}  # no other wave fills the gaps


class _Kernel:
    """What an estimate needs of a kernel's code and grid."""

    def __init__(self, kernel: CompiledKernel, target: Target) -> None:
        used, blocks = kernel_resources(kernel, target), math.prod(kernel.grid)
        assert used
        units = target.compute_units // target.units_per_block
        self.loop, self.instructions = (
            hot_loop(kernel.assembly),
            whole_kernel(kernel.assembly).other_instructions,
        )
        self.threads = max(blocks * kernel.block, 1)
        self.resident_threads = max(used.waves, 1) * SIMDS * target.wave_size * units
        self.waves = min(used.waves, ceil_div(self.threads, SIMDS * target.wave_size * units))  # on one SIMD
        self.fill = max(blocks, 1) / round_up(max(blocks, 1), units)


def _multiply_adds(product: Instruction) -> float:
    op = product.op
    skips = isinstance(op, Attention | AttentionGradient) and op.form.scores.skip is not None
    return op.flops(product) / 2 * (_VISITED_SHARE if skips else 1)


def _is_exact(product: Instruction) -> bool:
    match op := product.op:
        case Attention() | AttentionGradient():
            return op.form.scores.exact
        case PlannedConvolution():
            return op.convolution.exact
        case Matmul():
            return op.problems[0].exact
    return True
