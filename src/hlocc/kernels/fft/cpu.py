"""Whole Fourier transforms on the CPU, by Stockham's passes between two arrays on the stack.

Each lane of a vector has a line of its own, so the passes need no shuffles.
"""

from collections.abc import Callable
from itertools import groupby

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import Scaffold, Strip, i32, split
from hlocc.codegen.writer import Reg, Writer
from hlocc.dsl.source import LlvmSource
from hlocc.intmath import ceil_div
from hlocc.kernels.fft.butterfly import times, transformed
from hlocc.kernels.fft.steps import FourierLines
from hlocc.kernels.matmul.cpu.microkernel import transposed
from hlocc.passes.expand.fft_lines import CPU_LINES, radices_of
from hlocc.targets import Target

_RADICES = (4, 2, 3, 5, 7)  # a larger one would not fit in 16 registers


def emit_on_cpu(lines: FourierLines, name: str, target: Target) -> LlvmSource:
    batch, n, stride, dtype = lines
    kernel = Scaffold(name, target, [dtype] * 3, [dtype] * 2)
    w, lanes = kernel.w, min(max(target.vector_bytes // dtype.itemsize, 4), CPU_LINES)
    neighbours = stride if stride > 1 else batch
    groups, radices = ceil_div(neighbours, lanes), radices_of(n, _RADICES)
    # A point is a vector of real parts, and one of imaginary parts after it.
    arrays = [w.stack_array(types.memory_type(dtype), 2 * n * lanes) for _ in range(2)]

    def parts(array: Reg) -> list[Strip]:
        return [Strip(w, array, dtype, 2 * lanes).offset(i32(part * lanes)) for part in range(2)]

    def copy(outside: list[Strip], inside: Reg, start: Reg, inwards: bool) -> None:
        """Lines that lie one after the other are turned in squares, of which the last overlaps."""

        def piece(first: Reg, _: list[Reg]) -> None:
            for array, own in zip((x.offset(start) for x in outside), parts(inside)):
                if stride > 1:
                    near, far = [(own, first)], [(array._replace(stride=stride), first)]
                else:
                    corner = w.intrinsic("umin", first, n - lanes)
                    near = [(own, w.binary("add", corner, k)) for k in range(lanes)]
                    far = [(array.offset(corner), i32(k * n)) for k in range(lanes)]
                sources, sinks = (far, near) if inwards else (near, far)
                for (strip, at), value in zip(sinks, transposed(w, [x.load(i, lanes) for x, i in sources])):
                    strip.store(at, value)

        w.loop(0, i32(n), piece, step=1 if stride > 1 else lanes)

    def item(number: Reg) -> None:
        """The last lines overlap those before, with equal results."""
        outer, group = split(w, number, groups)
        line = w.resize(w.intrinsic("umin", w.binary("mul", group, lanes), neighbours - lanes), "i64")
        start = w.binary(
            "add", w.binary("mul", outer, n * stride), w.binary("mul", line, 1 if stride > 1 else n)
        )
        copy(kernel.reads[:2], arrays[0], start, inwards=True)
        state = [i32(1), *arrays]
        for radix, run in groupby(radices):
            state = w.loop(0, i32(len(list(run))), _pass(w, n, radix, lanes, kernel.reads[2], parts), state)
        copy(kernel.writes, state[1], start, inwards=False)

    return kernel.for_each(groups * (batch if stride > 1 else 1), 4 * n * lanes, item)


def _pass(
    w: Writer, n: int, radix: int, lanes: int, roots: Strip, parts: Callable[[Reg], list[Strip]]
) -> Callable[[Reg, list[Reg]], list[Reg]]:
    """A loop's body that joins transforms of `done` points, `radix` at a time, and exchanges the arrays."""

    def body(_: Reg, state: list[Reg]) -> list[Reg]:
        done, spacing = state[0], n // radix
        (real, imaginary), sinks, groups = parts(state[1]), parts(state[2]), w.binary("udiv", spacing, done)

        def one_group(group: Reg, _: list[Reg]) -> None:
            first = w.binary("mul", group, done)

            def butterfly(phase: Reg, _: list[Reg]) -> None:
                places = [w.binary("add", w.binary("add", first, phase), k * spacing) for k in range(radix)]
                points = [(real.load(at, lanes), imaginary.load(at, lanes)) for at in places]
                for k in range(1, radix):
                    root = roots.offset(w.binary("mul", w.binary("mul", phase, groups), 2 * k))
                    points[k] = times(w, points[k], (root.load(0), root.load(1)))
                place = w.binary("add", w.binary("mul", first, radix), phase)
                for k, point in enumerate(transformed(w, points)):
                    for sink, value in zip(sinks, point):
                        sink.store(w.binary("add", place, w.binary("mul", done, k)), value)

            w.loop(0, done, butterfly)

        w.loop(0, groups, one_group)
        return [w.binary("mul", done, radix), state[2], state[1]]

    return body
