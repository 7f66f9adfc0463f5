"""A short Fourier transform of values in registers."""

import cmath

from hlocc.codegen.writer import Reg, Writer

Complex = tuple[Reg, Reg]


def times(w: Writer, x: Complex, y: tuple[Reg | float, Reg | float]) -> Complex:
    (a, b), (c, d) = x, y
    real = w.intrinsic("fmuladd", a, c, w.binary("fmul", w.binary("fmul", b, -1.0), d))
    return real, w.intrinsic("fmuladd", a, d, w.binary("fmul", b, c))


def _turned(w: Writer, x: Complex, k: int, n: int) -> Complex:
    """x * exp(-2 pi i k / n)."""
    if 4 * k % n:
        root = cmath.exp(-2j * cmath.pi * (k % n) / n)
        return times(w, x, (root.real, root.imag))
    for _ in range(4 * k // n % 4):
        x = x[1], w.binary("fmul", x[0], -1.0)
    return x


def transformed(w: Writer, points: list[Complex]) -> list[Complex]:
    count = len(points)
    if count == 1:
        return points
    factor = next(n for n in range(2, count + 1) if count % n == 0)
    rest, results = count // factor, []
    parts = [transformed(w, points[j::factor]) for j in range(factor)]
    parts = [[_turned(w, x, j * k, count) for k, x in enumerate(part)] for j, part in enumerate(parts)]
    for k in range(count):
        total, *terms = (_turned(w, part[k % rest], j * (k // rest), factor) for j, part in enumerate(parts))
        for term in terms:
            total = w.binary("fadd", total[0], term[0]), w.binary("fadd", total[1], term[1])
        results.append(total)
    return results
