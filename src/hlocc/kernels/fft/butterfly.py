"""A short Fourier transform of values in registers."""

import cmath

from hlocc.dsl import Operand, Value, fma

Complex = tuple[Value, Value]


def times(x: Complex, y: tuple[Operand, Operand]) -> Complex:
    (a, b), (c, d) = x, y
    return fma(a, c, -b * d), fma(a, d, b * c)


def _twiddled(x: Complex, k: int, n: int) -> Complex:
    """x * exp(-2 pi i k / n). Quarter turns need no multiplication."""
    if 4 * k % n:
        root = cmath.exp(-2j * cmath.pi * (k % n) / n)
        return times(x, (root.real, root.imag))
    for _ in range(4 * k // n % 4):
        x = x[1], -x[0]
    return x


def transformed(points: list[Complex]) -> list[Complex]:
    """The discrete Fourier transform, by Cooley-Tukey on the smallest factor of its length."""
    count = len(points)
    if count == 1:
        return points
    factor = next(n for n in range(2, count + 1) if count % n == 0)
    rest, results = count // factor, []
    parts = [transformed(points[j::factor]) for j in range(factor)]
    parts = [[_twiddled(x, j * k, count) for k, x in enumerate(part)] for j, part in enumerate(parts)]
    for k in range(count):
        total, *terms = (_twiddled(part[k % rest], j * (k // rest), factor) for j, part in enumerate(parts))
        for term in terms:
            total = total[0] + term[0], total[1] + term[1]
        results.append(total)
    return results
