"""`hlocc doctor`."""

from typing import Annotated

from hlocc.cli.console import format_seconds, printable, remark, say, table
from hlocc.cli.request import option
from hlocc.doctor import default_target, report
from hlocc.doctor.benchmark import Measurement, benchmark, tuning_row
from hlocc.errors import DeviceError
from hlocc.runtime import devices

_HEADINGS = ("Kernel", "Code", ">Launched", ">Replayed", ">Rate", "Check")


def doctor(
    with_benchmark: Annotated[
        bool, option("--benchmark", "Also check and time the main kernels at real sizes.")
    ] = False,
) -> None:
    """Report this machine's devices and tools, and test any GPU. Paste the output into a bug report."""
    failed = []
    for label, text, ok in report():
        print(
            printable(f"{label:<18} {'' if ok else 'FAILED: '}{text}".replace("\n", "\n" + " " * 19)),
            flush=True,
        )
        if not ok:
            failed.append(label)
    if with_benchmark:
        failed += _benchmark()
    if failed:
        raise DeviceError(f"these checks failed: {', '.join(failed)}")


def _benchmark() -> list[str]:
    """Prints the table, and returns the names of the rows that failed."""
    target, rows = default_target(), []
    for row in benchmark(target):
        remark(f"measured {row.case.name}, {row.code}")
        rows.append(row)
    say(f"\n{table(_HEADINGS, map(_cells, rows))}")
    if devices.is_emulator():
        say("These are the emulator's times, and say nothing about a GPU.")
    elif target.is_gpu:
        say(f"\nTuning row, to send in with the above: {tuning_row(target, rows)}")
    return [f"{row.case.name} ({row.code})" for row in rows if row.problem]


def _cells(row: Measurement) -> tuple[str, ...]:
    times = (
        "" if time is None else format_seconds(time) for time in (row.launched_seconds, row.replayed_seconds)
    )
    scale, unit = (1e12, "TFLOP/s") if row.case.flops else (1e9, "GB/s")
    rate = f"{row.rate / scale:.4g} {unit}" if row.rate else ""
    return row.case.name, row.code, *times, rate, f"FAILED: {row.problem}" if row.problem else "right"
