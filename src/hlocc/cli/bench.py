"""`hlocc bench`."""

import functools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from hlocc import driver
from hlocc.cli import request as shared
from hlocc.cli import work
from hlocc.cli.analysis import Analysis, main_location, summary
from hlocc.cli.arrays import random_inputs
from hlocc.cli.console import counted, format_seconds, remark, say, table
from hlocc.cli.request import Request, choose_target, option, require_writable, write_file
from hlocc.cli.run import arguments_for
from hlocc.ir import DType, Shape, dtypes
from hlocc.program import thunks as t
from hlocc.runtime import devices, observe
from hlocc.runtime.device import Device, format_bytes
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

_BATCH_SECONDS = 0.05
_BATCHES = 5
_PEAK_MATMUL_SIZE = {"cpu": 1024, "amd": 8192, "nvidia": 8192}


def bench(
    file: shared.SourceOrArtifact,
    target: shared.TargetName = None,
    device: shared.DeviceName = None,
    inputs: shared.Inputs = None,
    seed: shared.Seed = 0,
    trace: Annotated[Path | None, option("--trace FILE", "Write a trace for ui.perfetto.dev.")] = None,
    top: Annotated[int, option("--top N", "How many of the slowest kernels to list.", min=1)] = 20,
    *,
    flags: shared.Flags,
) -> None:
    """Time a program and each of its kernels, against the roofline measured on the same device."""
    request = Request(file, flags)
    require_writable(trace, file)
    if request.is_artifact:
        analysis, program = None, devices.best_program(request.programs(target), device)
    else:
        analysis = Analysis(request.compilation(choose_target(target, device)))
        program = analysis.program
    machine = devices.device_for_program(program, device)
    arguments = [
        machine.put(x) for x in arguments_for(request, program.parameters, program.dynamic_axes, inputs, seed)
    ]
    is_emulated = devices.is_emulator(device)
    samples = observe.profile(program, machine, arguments)
    heading = f"{program.name} for {program.target} on {machine.model or machine}"
    if is_emulated:
        say(f"{heading}\nThese are the emulator's times, and say nothing about a GPU.")
    else:
        say(f"{heading}: {format_seconds(_seconds_per_call(program, machine, arguments))} a call")
    roofline = None if is_emulated else _Roofline(program.target, machine)
    say(f"\n{_table(program, analysis, samples, roofline, top)}")
    if roofline:
        say(f"\n{roofline}")
    if trace:
        write_file(trace, _trace(program, analysis, samples, str(machine)))
        remark(f"wrote {trace}")


def _seconds_per_call(program: t.Program, device: Device, arguments: Sequence[Any]) -> float:
    """The median of a few batches of calls on device arrays, dispatch included."""
    loaded = LoadedProgram(program, device)

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            loaded(arguments)
        device.synchronize()
        return (time.perf_counter() - start) / calls

    batch(2)  # the first calls allocate, and capture graphs
    calls = max(1, round(_BATCH_SECONDS / batch(1)))
    return statistics.median(batch(calls) for _ in range(_BATCHES))


class _Roofline:
    """The device's limits: the speed of a large copy, and of a large matmul in each type that is asked for."""

    def __init__(self, target: str, device: Device) -> None:
        self._target, self._device = parse_target(target), device
        self._peaks: dict[DType, float] = {}

    @functools.cached_property
    def bandwidth(self) -> float:
        return observe.copy_bandwidth(self._device)

    def peak(self, dtype: DType) -> float:
        if dtype not in self._peaks:
            size = _PEAK_MATMUL_SIZE[self._device.vendor]
            shape = Shape(dtype, (size, size))
            text = (
                f"{shape} dot({shape} a, {shape} b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
            )
            program = driver.compile_source(
                f"peak = {text}", self._target, driver.resolve_options(self._target)
            )
            factors = [self._device.put(x) for x in random_inputs([shape], seed=0)] * 2
            self._peaks[dtype] = 2 * size**3 / _seconds_per_call(program, self._device, factors)
        return self._peaks[dtype]

    def __str__(self) -> str:
        limits = [f"a copy moves {self.bandwidth / 1e9:,.1f} GB/s"]
        limits += [
            f"a large {dtype} matmul does {peak / 1e9:,.0f} GFLOP/s" for dtype, peak in self._peaks.items()
        ]
        return f"roofline: {'; '.join(limits)}. A kernel whose data stays in cache can pass 100%."


def _table(
    program: t.Program,
    analysis: Analysis | None,
    samples: list[observe.Sample],
    roofline: _Roofline | None,
    top: int,
) -> str:
    groups: dict[object, list[observe.Sample]] = {}
    for sample in samples:
        thunk = sample.thunk
        sizes = tuple(piece.size for piece in t.slices_of(thunk)[-1:])
        key = getattr(thunk, "kernel", None), repr(getattr(thunk, "config", "")), sizes
        groups.setdefault(key, []).append(sample)
    ranked = sorted(groups.values(), key=lambda group: -sum(sample.seconds for sample in group))
    whole, rows = sum(sample.seconds for sample in samples) or 1, []
    for group in ranked[:top]:
        thunk, spent = group[0].thunk, sum(sample.seconds for sample in group)
        each, moved = max(spent / len(group), 1e-9), work.bytes_moved(thunk, analysis)
        computed = analysis.instructions(thunk) if analysis and analysis.step(thunk) else []
        operations = sum(inst.op.flops(inst) for inst in computed)
        share = "-"
        if roofline:
            floor = moved / roofline.bandwidth
            for inst in computed:
                if dtype := inst.op.factor_type:
                    timed = dtype if dtype.is_float and dtype.bits >= 16 else dtypes.BF16
                    floor = max(floor, operations / roofline.peak(timed))
            share = f"{floor / each:.0%}"
        rows.append(
            [
                *(program.title(thunk), f"{len(group):,}", format_seconds(each), f"{spent / whole:.1%}"),
                *(format_bytes(moved), f"{moved / each / 1e9:,.1f}"),
                *((f"{operations:.3g}", f"{operations / each / 1e9:,.1f}") if operations else ("-", "-")),
                *(share, summary(thunk, analysis, 3), main_location(thunk)),
            ]
        )
    header = ["kernel", ">calls", ">each", ">share", ">bytes", ">GB/s", ">FLOPs", ">GFLOP/s", ">roofline"]
    rest = sum(sample.seconds for group in ranked[top:] for sample in group)
    text = table([*header, "ops", "source"], rows)
    if len(ranked) > top:
        text += f"\nand {counted(len(ranked) - top, 'other kernel')}, with {rest / whole:.1%}"
    return text


def _trace(program: t.Program, analysis: Analysis | None, samples: list[observe.Sample], device: str) -> str:
    """The samples as Chrome's trace events in JSON, which count in microseconds."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"{program.name} on {device}"}}
    ]
    ops = {id(thunk): summary(thunk, analysis) for thunk in t.walk(program.thunks)}
    for thunk, start, seconds in samples:
        events.append(
            {
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": start * 1e6,
                "dur": seconds * 1e6,
                "name": program.title(thunk),
                "args": {"ops": ops[id(thunk)], "source": main_location(thunk)},
            }
        )
    return json.dumps({"traceEvents": events})
