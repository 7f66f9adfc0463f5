"""Real and complex numbers alike, so that one routine serves both. A complex array is two planes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hlocc.dsl import Condition, Integer, Value, add, elementary, fma, maximum, select, sqrt
from hlocc.fusion.per_example.team import LocalArray, Team
from hlocc.ir.dtypes import F32


@dataclass(frozen=True)
class Number:
    parts: Sequence[Value]  # the real one, and perhaps an imaginary one

    @property
    def real(self) -> Value:
        return self.parts[0]

    @property
    def is_complex(self) -> bool:
        return len(self.parts) > 1

    def map(self, function: Callable[[Value], Value]) -> "Number":
        return Number([function(part) for part in self.parts])

    def like(self, real: Value | float) -> "Number":
        """A real number with as many parts as this one."""
        first = real if isinstance(real, Value) else self.real.like(real)
        return Number([first, *(part.like(0) for part in self.parts[1:])])

    def __neg__(self) -> "Number":
        return self.map(Value.__neg__)

    def conj(self) -> "Number":
        return Number([self.real, *(-part for part in self.parts[1:])])

    def squared(self) -> Value:
        """The square of the absolute value."""
        square = self.real * self.real
        return fma(self.parts[1], self.parts[1], square) if self.is_complex else square

    def size(self) -> Value:
        """The sum of the parts' absolute values, which is within a factor of two of the whole's."""
        return abs(self.real) + abs(self.parts[1]) if self.is_complex else abs(self.real)

    def __mul__(self, other: "Number") -> "Number":
        if not self.is_complex:
            return Number([self.real * other.real])
        (a, b), (c, d) = self.parts, other.parts
        return Number([a * c - b * d, a * d + b * c])

    def plus_product(self, x: "Number", y: "Number") -> "Number":
        if not self.is_complex:
            return Number([fma(x.real, y.real, self.real)])
        (a, b), (c, d), (real, imaginary) = x.parts, y.parts, self.parts
        return Number([fma(a, c, fma(-b, d, real)), fma(a, d, fma(b, c, imaginary))])

    def __truediv__(self, other: "Number") -> "Number":
        if not self.is_complex:
            return Number([self.real / other.real])
        # Scaling keeps the squares from overflowing or vanishing.
        scale = maximum(*map(abs, other.parts))
        x, y = (number.map(lambda part: part / scale) for number in (self, other))
        return (x * y.conj()).map(lambda part: part / y.squared())


def inverse_root(x: Value) -> Value:
    """`1 / sqrt(x)` of a normal number. A GPU's estimate may be biased, which adds up over many rotations."""
    if not x.writer.target.is_gpu or x.dtype is not F32:
        return 1 / sqrt(x)
    estimate = elementary("rsqrt-of-normal", x)
    return fma(estimate * 0.5, fma(-x * estimate, estimate, 1), estimate)


def choose(condition: Condition, if_true: Number, if_false: Number) -> Number:
    return Number([select(condition, x, y) for x, y in zip(if_true.parts, if_false.parts)])


@dataclass(frozen=True)
class Matrix:
    """A matrix or a vector of numbers."""

    planes: Sequence[LocalArray]

    @property
    def dims(self) -> tuple[int, ...]:
        return self.planes[0].dims

    @property
    def zero(self) -> Number:
        return Number([plane.constant(0) for plane in self.planes])

    def without_first_row(self) -> "Matrix":
        return Matrix([plane.from_index(1) for plane in self.planes])

    def __getitem__(self, indices: Integer | tuple[Integer, ...]) -> Number:
        return Number([plane[indices] for plane in self.planes])

    def __setitem__(self, indices: Integer | tuple[Integer, ...], number: Number) -> None:
        for plane, part in zip(self.planes, number.parts):
            plane[indices] = part


class Sum:
    """A sum of products, of which each thread of a team adds some."""

    def __init__(self, team: Team, start: Number) -> None:
        self._team = team
        self._parts = team.k.vars([select(team.member == 0, part, 0) for part in start.parts])

    def add(self, x: Number, y: Number) -> None:
        self._parts.values = Number(self._parts.values).plus_product(x, y).parts

    def total(self) -> Number:
        return Number(self._team.reduce(self._parts.values, add))


def matrices(arrays: Sequence[LocalArray], planes: int) -> Iterator[Matrix]:
    return (Matrix(arrays[first : first + planes]) for first in range(0, len(arrays), planes))
