"""Strides found through a chain of moves pick the elements that NumPy's own moves give."""

import numpy as np

from hlocc.ir import Shape, build, dtypes, ops
from hlocc.kernels.matmul.select.placement import Placed


def random_move(x, values, rng):
    kind = rng.integers(4)
    if kind == 0:
        order = [int(axis) for axis in rng.permutation(values.ndim)]
        return build.transpose(x, order), values.transpose(order)
    if kind == 1:
        first = int(rng.choice([n for n in range(1, 13) if values.size % n == 0]))
        second = int(rng.choice([n for n in range(1, 13) if values.size // first % n == 0]))
        dims = first, second, values.size // first // second
        return build.reshape(x, dims), values.reshape(dims)
    if kind == 2:
        starts = tuple(int(rng.integers((size + 1) // 2)) for size in x.dims)
        strides = tuple(int(rng.integers(1, 3)) for _ in x.dims)
        sliced = build.make(ops.Slice(starts, x.dims, strides), x)
        return sliced, values[tuple(slice(start, None, step) for start, step in zip(starts, strides))]
    axis = int(rng.integers(values.ndim + 1))
    dims = (*x.dims[:axis], 2, *x.dims[axis:])
    spread = np.broadcast_to(np.expand_dims(values, axis), dims)
    return build.broadcast(x, dims, [a for a in range(len(dims)) if a != axis]), spread


def positions(index, dims):
    total = np.full(dims, index.offset)
    for atom, factor in index.terms:
        total += factor * (
            positions(atom.inner, dims) // atom.number if atom.inner else np.indices(dims)[atom.number]
        )
    return total


def test_random_chains():
    rng, followed, strided = np.random.default_rng(0), 0, 0
    for _ in range(1500):
        x = build.parameter(0, Shape(dtypes.S32, (4, 6, 8)))
        known = {x: np.arange(x.shape.size).reshape(x.dims)}
        for _ in range(rng.integers(1, 5)):
            x, known[x] = random_move(x, known[x], rng)
        order = [int(axis) for axis in rng.permutation(x.shape.rank)]
        placed = Placed.of(x, [order[:1], order[1:]])
        expected = known[x].transpose(order).reshape(placed.dims)
        while placed:
            assert np.array_equal(known[placed.array].ravel()[positions(placed.index, placed.dims)], expected)
            if strides := placed.strides():
                places = placed.index.offset + np.tensordot(strides, np.indices(placed.dims), 1)
                assert np.array_equal(known[placed.array].ravel()[places], expected)
            last, placed = placed, placed.before()
        followed += last.array.opcode == "parameter"
        strided += last.strides() is not None
    assert followed > 750 and strided > 200
