"""Checks and times the main kernels at real sizes: generated and in the vendor's library, launched and replayed."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlocc import config, driver, frontend
from hlocc.doctor.self_test import attention, difference, module_text, random_arguments
from hlocc.errors import Error
from hlocc.interpreter import interpret
from hlocc.program import thunks as t
from hlocc.runtime import devices
from hlocc.runtime.device import Array, Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import Target

_REPEATS = 3  # of the program in one call, so that even one kernel becomes a graph
_TIMED_REPEATS = 12  # the same on a GPU, where the call's own cost must not count
_WARM_UP_CALLS = 2  # launched, then captured
_TIMED_CALLS = 5
_SIDES = {"gpu": 4096, "cpu": 1024, "emulator": 64}
_SMALLEST = "negate f32[64]"
_DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


class Case(NamedTuple):
    name: str
    body: str  # of an entry computation
    flops: int = 0  # 0 for one that is bound by memory
    figure: str = ""  # the rate of `targets.machine.Machine` that it measures


class Measurement(NamedTuple):
    case: Case
    code: str  # generated or library
    launched_seconds: float | None = None
    replayed_seconds: float | None = None  # None if no graph was launched
    rate: float | None = None  # FLOP/s, or else bytes a second
    problem: str | None = None


def cases(side: int) -> list[Case]:
    """`side` is that of the square matrix product. The others grow with it."""
    rows, images, heads, tokens = 4 * side, max(side // 128, 1), max(side // 256, 1), max(side // 2, 256)
    pixels, depth = min(side // 8, 56), min(side // 2, 128)
    wide, image = f"f32[{rows},{side}]", f"f16[{images},{pixels},{pixels},{depth}]"

    def product(dtype: str, m: int, k: int, n: int) -> str:
        return f"""a = {dtype}[{m},{k}] parameter(0)  b = {dtype}[{k},{n}] parameter(1)
            ROOT d = {dtype}[{m},{n}] dot(a, b), {_DOT}, operand_precision={{highest,highest}}"""

    def reduction(axis: int, size: int) -> str:
        return f"""x = {wide} parameter(0)  z = f32[] constant(-inf)
            ROOT r = f32[{size}] reduce(x, z), dimensions={{{axis}}}, to_apply=larger"""

    return [
        Case(_SMALLEST, "x = f32[64] parameter(0)  ROOT y = f32[64] negate(x)"),
        Case(
            f"add {wide}",
            f"x = {wide} parameter(0)  y = {wide} parameter(1)  ROOT z = {wide} add(x, y)",
            figure="bandwidth",
        ),
        Case(f"row maximum {wide}", reduction(1, rows)),
        Case(f"column maximum {wide}", reduction(0, side)),
        Case(
            f"transpose {wide}",
            f"x = {wide} parameter(0)  ROOT t = f32[{side},{rows}] transpose(x), dimensions={{1,0}}",
        ),
        Case(f"GEMV bf16[{rows},{side}]", product("bf16", 1, rows, side)),
        Case(f"GEMM bf16 {side}^3", product("bf16", side, side, side), 2 * side**3, figure="matrix_rate"),
        Case(f"GEMM f32 {side}^3", product("f32", side, side, side), 2 * side**3),
        Case(
            f"3x3 convolution {image}",
            f"""x = {image} parameter(0)  w = f16[3,3,{depth},{depth}] parameter(1)
            ROOT c = {image} convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f""",
            2 * 9 * images * pixels**2 * depth**2,
        ),
        Case(
            f"attention bf16[{heads},{tokens},{depth}]",
            attention(heads, tokens, depth),
            4 * heads * tokens**2 * depth,
        ),
    ]


def benchmark(target: Target) -> Iterator[Measurement]:
    kind = "emulator" if devices.is_emulator() else "gpu" if target.is_gpu else "cpu"
    for case in cases(_SIDES[kind]):
        yield from measure(case, target, _TIMED_REPEATS if kind == "gpu" else _REPEATS)


def measure(case: Case, target: Target, repeats: int = _REPEATS) -> Iterator[Measurement]:
    """The generated kernels, then the library's if hlocc would call it."""
    text = module_text(case.body)
    module = frontend.parse(text)
    arrays = random_arguments(module)
    expected = interpret(module, arrays)
    for libraries in dict.fromkeys((False, driver.resolve_options(target).libraries)):
        row = Measurement(case, "library" if libraries else "generated")
        try:
            program = driver.compile_source(text, target, driver.resolve_options(target, libraries=libraries))
            if not libraries or any(isinstance(thunk, t.LibraryThunk) for thunk in program.thunks):
                yield _measure_program(row, program, repeats, arrays, expected)
        except Error as error:
            yield row._replace(problem=str(error))


def tuning_row(target: Target, rows: Sequence[Measurement]) -> str:
    """The figures of the chip's machine record that the rows measure, each with the value that hlocc assumes."""
    measured: dict[str, float] = {}
    for row in rows:
        if row.case.figure and row.rate:
            measured[row.case.figure] = max(row.rate, measured.get(row.case.figure, 0))
        if row.case.name == _SMALLEST and (seconds := row.replayed_seconds or row.launched_seconds):
            measured["launch_seconds"] = seconds
    assumed = target.machine.figures()
    figures = [f"{name}={value:.3g} (assumed {assumed[name].value:.3g})" for name, value in measured.items()]
    return ", ".join([target.name, devices.device_for(target).model or target.chip, *figures])


def _measure_program(
    row: Measurement,
    program: t.Program,
    repeats: int,
    arrays: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
) -> Measurement:
    """Tries graphs even where they are off by default, since an owner's report is how that default changes."""
    device = devices.device_for_program(program)
    repeated = dataclasses.replace(program, thunks=program.thunks * repeats)
    seconds: dict[bool, float] = {}
    for use_graphs in dict.fromkeys((False, program.is_gpu and config.GRAPHS.get() is not False)):
        run = LoadedProgram(repeated, device, use_graphs=use_graphs)
        arguments = _warm_up(run, device, arrays)
        problems = [difference(np.asarray(found), wanted) for found, wanted in zip(run(arguments), expected)]
        if problem := next(filter(None, problems), None):
            return row._replace(problem=f"{problem} under graph replay" if use_graphs else problem)
        if not use_graphs or run.plan.replays:
            seconds[use_graphs] = _median_seconds(run, arguments) / repeats
    moved = sum(shape.nbytes for shape in (*program.parameters, *program.results))
    rate = (row.case.flops or moved) / min(seconds.values())
    return row._replace(launched_seconds=seconds[False], replayed_seconds=seconds.get(True), rate=rate)


def _warm_up(run: LoadedProgram, device: Device, arrays: Sequence[np.ndarray]) -> list[Array]:
    """Runs on zeros and only then writes the arguments, so that a replay which skips work leaves wrong results."""
    arguments = [device.put(np.zeros_like(values)) for values in arrays]
    for _ in range(_WARM_UP_CALLS):
        run(arguments)
    for argument, values in zip(arguments, arrays):
        device.write(argument.address, values.ctypes.data, values.nbytes)
    return arguments


def _median_seconds(run: LoadedProgram, arguments: Sequence[Array]) -> float:
    return statistics.median(run.device.time(lambda: run(arguments)) for _ in range(_TIMED_CALLS))
