"""An index's digits, by which attention follows and writes positions, have the index's value."""

import numpy as np

from hlocc.loops import index as ix

EXTENTS = (24, 10)
POINTS = np.indices(EXTENTS)


def value_of_atom(atom):
    return value_of(atom.inner) // atom.number if atom.kind == ix.QUOTIENT else POINTS[atom.number]


def value_of(index):
    return sum((factor * value_of_atom(atom) for atom, factor in index.terms), np.full(EXTENTS, index.offset))


def test_digits_add_up_to_any_index():
    rng = np.random.default_rng(0)
    for _ in range(300):
        parts = [ix.variable(*axis) for axis in enumerate(EXTENTS)]
        for divisor, factor in rng.integers((1, -3), (13, 4), (5, 2)).tolist():
            first, second = (parts[number] for number in rng.integers(len(parts), size=2))
            parts.append(ix.quotient(first, divisor).plus(second, factor))
        index = parts[-1]
        digits = (value_of_atom(atom) // unit % size * stride for atom, unit, size, stride in index.digits())
        assert (index.offset + sum(digits) == value_of(index)).all()


def test_transposed_digits_split_into_coordinates():
    high, low = ix.split(ix.variable(0, 24), (4, 6))
    assert ix.split_digits(ix.join([low, high], (6, 4)), (6, 4)) == (low, high)
    assert ix.split_digits(ix.join([low, high], (6, 4)), (4, 6)) is None
