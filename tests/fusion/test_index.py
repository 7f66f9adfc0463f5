"""The simplifier of index expressions against Python's own integer arithmetic."""

import itertools
import random

import pytest

from hlocc.loops import index as ix

EXTENTS = (3, 8, 12)


def value(index, point):
    def atom(a):
        if a.kind != ix.QUOTIENT:
            return point[a.number]
        inner = value(a.inner, point)
        assert inner >= 0, "kernels divide without a sign"
        assert a.low <= inner // a.number <= a.high
        return inner // a.number

    return index.offset + sum(factor * atom(a) for a, factor in index.terms)


def random_expression(rng, depth):
    """An index, and the same as a Python function."""
    if depth == 0:
        number = rng.randrange(len(EXTENTS))
        return ix.variable(number, EXTENTS[number]), lambda point: point[number]
    index, function = random_expression(rng, depth - 1)
    n, kind = rng.choice([1, 2, 3, 4, 6, 8, 24]), rng.randrange(4)
    if kind == 0:
        return ix.quotient(index, n), lambda point: function(point) // n
    if kind == 1:
        return ix.remainder(index, n), lambda point: function(point) % n
    other, second = random_expression(rng, rng.randrange(depth))
    factor, offset = rng.choice([n, n, -n]), rng.randint(-9, 9)
    return other.plus(index, factor).plus(
        offset
    ), lambda point: second(point) + factor * function(point) + offset


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_the_value(seed):
    rng = random.Random(seed)
    for _ in range(60):
        index, function = random_expression(rng, 5)
        low, high = ix.tight_bounds(index)
        for point in itertools.product(*map(range, EXTENTS)):
            assert low <= value(index, point) == function(point) <= high


def test_reshapes_cancel():
    flat = position = ix.variable(0, 720)
    for dims in [(6, 120), (8, 9, 10), (5, 1, 144)]:
        position = ix.join(ix.split(position, dims), dims)
    assert position == flat


def test_a_coordinate_is_known_to_be_within_its_dimension():
    coordinates = ix.split(ix.variable(0, 720), (8, 9, 10))
    assert [ix.tight_bounds(c.times(2).plus(1)) for c in coordinates] == [(1, 15), (1, 17), (1, 19)]


def test_a_vector_inside_a_row_is_contiguous():
    column = ix.remainder(ix.variable(0, 1000).times(4).plus(ix.variable(1, 4)), 768)
    assert column.stride(1) == 1
