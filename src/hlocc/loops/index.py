"""Index expressions: sums of bounded variables and floor divisions.

`x % d` is written `x - d * (x // d)`, so splitting a flat index into dimensions and joining them again
cancels by plain arithmetic, and a chain of reshapes costs nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

from hlocc.ir.shape import row_major_strides

VARIABLE, LOADED, QUOTIENT = range(3)
_MAX_ATOMS = 128


class Atom(NamedTuple):
    """Variable `number`, the integer value of node `number`, or `inner // number`; within [low, high]."""

    kind: int
    number: int
    low: int
    high: int
    inner: Any = None  # an Index that is never negative


class Digit(NamedTuple):
    """`atom // unit % size * stride`."""

    atom: Atom
    unit: int
    size: int
    stride: int

    @property
    def is_leading(self) -> bool:
        """Whether it is the atom's highest digit, which grows with the atom and needs no remainder."""
        return self.unit * self.size > self.atom.high


class Index(NamedTuple):
    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    def plus(self, other: "Index | int", factor: int = 1) -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other * factor) if other else self
        return weighted_sum([(self, 1), (other, factor)])

    def times(self, factor: int) -> "Index":
        return weighted_sum([(self, factor)])

    @property
    def step(self) -> int:
        """What every change of its value is a multiple of: 0 for a constant."""
        return gcd(*(factor for _, factor in self.terms))

    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, factor in self.terms:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
        return low, high

    def atoms(self) -> Iterator[Atom]:
        for atom, _ in self.terms:
            yield atom
            if atom.kind == QUOTIENT:
                yield from atom.inner.atoms()

    @property
    def variables(self) -> frozenset[int]:
        return frozenset(atom.number for atom in self.atoms() if atom.kind == VARIABLE)

    def digits(self) -> list[Digit]:
        """The terms as mixed-radix digits. A division that cuts no atom evenly is an atom of its own."""
        return list(self._digits())

    @lru_cache(maxsize=1 << 12)  # noqa: B019
    def _digits(self) -> list[Digit]:
        factors: dict[Atom, dict[int, int]] = {}  # of each atom's quotient by each unit
        for atom, factor in self.terms:
            base, unit = atom, 1
            if atom.kind == QUOTIENT and atom.inner == Index(((inner := atom.inner.terms[0][0], 1),)):
                is_even = (inner.high + 1) % atom.number == 0 and atom.number % max(
                    factors.get(inner, [1])
                ) == 0
                base, unit = (inner, atom.number) if is_even else (atom, 1)
            factors.setdefault(base, {1: 0})[unit] = factor
        digits = []
        for atom, by_unit in sorted(factors.items()):
            for unit, end in pairwise([*sorted(by_unit), atom.high + 1]):
                if stride := sum(factor * (unit // lower) for lower, factor in by_unit.items()):
                    digits.append(Digit(atom, unit, end // unit, stride))
        return digits

    def is_large(self) -> bool:
        """Whether it is better computed once than written out again in each division of it."""
        return next(islice(self.atoms(), _MAX_ATOMS, None), None) is not None

    def stride(self, number: int) -> int | None:
        """The factor of a variable, or None if it is also under a division."""
        found = 0
        for atom, factor in self.terms:
            if atom.kind == QUOTIENT and atom.inner.stride(number) != 0:
                return None
            if atom.kind == VARIABLE and atom.number == number:
                found = factor
        return found

    def strides(self, count: int) -> tuple[int, ...] | None:
        """The factors of the first `count` variables, or None if it depends on anything else."""
        factors = {atom.number: f for atom, f in self.terms if atom.kind == VARIABLE and atom.number < count}
        return tuple(factors.get(n, 0) for n in range(count)) if len(factors) == len(self.terms) else None


ZERO = Index()


@lru_cache(maxsize=1 << 12)
def variable(number: int, extent: int) -> Index:
    return Index(((Atom(VARIABLE, number, 0, extent - 1), 1),)) if extent > 1 else ZERO


def loaded(node: int, high: int) -> Index:
    return Index(((Atom(LOADED, node, 0, high), 1),)) if high > 0 else ZERO


def weighted_sum(parts: Iterable[tuple[Index, int]]) -> Index:
    factors: dict[Atom, int] = {}
    offset = 0
    for index, weight in parts:
        offset += index.offset * weight
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    return Index(tuple(sorted(filter(itemgetter(1), factors.items()))), offset)


@lru_cache(maxsize=1 << 14)
def quotient(index: Index, divisor: int) -> Index:
    """`index // divisor`, rounding down."""
    if divisor == 1:
        return index
    whole = Index(
        tuple((a, f // divisor) for a, f in index.terms if f % divisor == 0), index.offset // divisor
    )
    rest = Index(tuple(term for term in index.terms if term[1] % divisor), index.offset % divisor)
    low, high = rest.bounds()
    if low // divisor == high // divisor:
        return whole.plus(low // divisor)
    # (g*a + b) // (g*d) is (a + b//g) // d, which is simpler whenever b//g needs no division.
    for common in sorted({gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
        partial = quotient(rest, common)
        if len(list(partial.atoms())) < len(list(rest.atoms())):
            return whole.plus(quotient(partial, divisor // common))
    atom, factor = rest.terms[0]
    if len(rest.terms) == 1 and factor == 1 and atom.kind == QUOTIENT:
        return whole.plus(quotient(atom.inner.plus(rest.offset * atom.number), atom.number * divisor))
    shift = min(low // divisor, 0)
    inner = rest.plus(-shift * divisor)
    atom = Atom(QUOTIENT, divisor, low // divisor - shift, high // divisor - shift, inner)
    return whole.plus(Index(((atom, 1),), shift))


@lru_cache(maxsize=1 << 14)
def tight_bounds(index: Index) -> tuple[int, int]:
    """`index.bounds()`, knowing that a remainder is less than its divisor."""
    low, high = index.bounds()
    divisions = [(atom, factor) for atom, factor in index.terms if atom.kind == QUOTIENT]
    for atom, factor in divisions:
        for stride in (1, *(other.number for other, _ in divisions if other.number < atom.number)):
            length = atom.number // stride
            if atom.number % stride or factor % length:
                continue
            digit = quotient(atom.inner, stride).plus(Index(((atom, 1),)), -length)
            rest = index.plus(digit, factor // length)
            if len(rest.terms) < len(index.terms):
                (first, last), span = tight_bounds(rest), -factor // length * (length - 1)
                return max(low, first + min(span, 0)), min(high, last + max(span, 0))
    return low, high


def is_within(index: Index, size: int) -> bool | None:
    """Whether 0 <= index < size, if that is the same everywhere."""
    low, high = tight_bounds(index)
    return True if low >= 0 and high < size else False if high < 0 or low >= size else None


def remainder(index: Index, divisor: int) -> Index:
    return index.plus(quotient(index, divisor), -divisor)


@lru_cache(maxsize=1 << 14)
def split(flat: Index, dims: tuple[int, ...]) -> tuple[Index, ...]:
    """The coordinates of the element at row-major position `flat`, which must be within `dims`."""
    coordinates, outer = [], ZERO
    for size, stride in zip(dims, row_major_strides(dims)):
        upto = outer if size == 1 else quotient(flat, stride)
        coordinates.append(upto.plus(outer, -size))
        outer = upto
    return tuple(coordinates)


def from_digits(digits: Iterable[Digit], offset: int = 0) -> Index:
    parts = ((remainder(quotient(Index(((d.atom, 1),)), d.unit), d.size), d.stride) for d in digits)
    return weighted_sum(parts).plus(offset)


@lru_cache(maxsize=1 << 14)
def split_digits(flat: Index, dims: tuple[int, ...]) -> tuple[Index, ...] | None:
    """`split`, if each coordinate is made of whole digits of `flat`, or of even parts of them."""
    coordinates, digits, offset = [], flat.digits(), flat.offset
    for size in reversed(dims):
        inside, above = [], []
        for atom, unit, count, stride in digits:
            if stride % size == 0:
                above.append(Digit(atom, unit, count, stride // size))
            elif 0 < stride * (count - 1) < size:
                inside.append(Digit(atom, unit, count, stride))
            elif stride > 0 and size % stride == 0 and count % (low := size // stride) == 0:
                inside.append(Digit(atom, unit, low, stride))
                above.append(Digit(atom, unit * low, count // low, 1))
            else:
                return None
        if offset % size + sum((digit.size - 1) * digit.stride for digit in inside) >= size:
            return None
        coordinates.append(from_digits(inside, offset % size))
        digits, offset = above, offset // size
    return tuple(reversed(coordinates))


def join(coordinates: Sequence[Index], dims: Sequence[int]) -> Index:
    return _join(tuple(coordinates), tuple(dims))


@lru_cache(maxsize=1 << 14)
def _join(coordinates: tuple[Index, ...], dims: tuple[int, ...]) -> Index:
    parts = zip(coordinates, row_major_strides(dims), dims)
    return weighted_sum((coordinate, stride) for coordinate, stride, size in parts if size != 1)


def replace_atoms(index: Index, replacement: Callable[[Atom], Index]) -> Index:
    """Replaces each variable and loaded value, and simplifies."""
    parts = [
        (quotient(replace_atoms(a.inner, replacement), a.number) if a.kind == QUOTIENT else replacement(a), f)
        for a, f in index.terms
    ]
    return weighted_sum(parts).plus(index.offset)


@lru_cache(maxsize=1 << 14)
def substitute(index: Index, variables: tuple[Index, ...]) -> Index:
    return replace_atoms(index, lambda a: variables[a.number] if a.kind == VARIABLE else Index(((a, 1),)))
