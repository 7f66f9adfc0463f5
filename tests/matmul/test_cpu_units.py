"""Products agree with NumPy, on each kind of x86 CPU whose code this machine can run."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import normal, on_each_cpu, run

import hlocc
from hlocc.runtime.host import HostDevice
from hlocc.runtime.loaded import LoadedProgram

BF16 = ml_dtypes.bfloat16
SPECS = ("mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn")
# Whole tiles, edges on every side, several slabs, and sums that end inside a word.
SIZES = [(64, 64, 64), (17, 19, 5), (33, 70, 131), (101, 300, 1029), (12, 32, 2050)]


def products(specs, pairs, sum_type, target, **options):
    def function(pairs):
        return [jnp.einsum(s, *p, preferred_element_type=sum_type, **options) for s, p in zip(specs, pairs)]

    return run(jax.jit(function).lower(pairs), jax.tree.leaves(pairs), target)


def assert_exact(left, right, sum_type, target, shapes=SIZES):
    """The factors are integers with exact sums, so that one misplaced term shows."""
    rng, specs, pairs = np.random.default_rng(0), [], []

    def draw(dtype, dims):
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if sum_type is np.int32 else (-20, 20)
        return rng.integers(low, high, dims, endpoint=True).astype(dtype)

    for spec in SPECS:
        for sizes in (dict(zip("mnk", sizes)) for sizes in shapes):
            specs.append(spec)
            pairs.append(
                [draw(t, [sizes[c] for c in axes]) for t, axes in ((left, spec[:2]), (right, spec[3:5]))]
            )
    for spec, pair, actual in zip(specs, pairs, products(specs, pairs, sum_type, target)):
        np.testing.assert_array_equal(
            actual, np.einsum(spec, *(x.astype(float) for x in pair), optimize=True)
        )


@on_each_cpu
@pytest.mark.parametrize(
    "left, right", [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]
)
def test_bytes(left, right, target):
    assert_exact(left, right, np.int32, target)


@on_each_cpu
@pytest.mark.parametrize("left, right", [(BF16, BF16), (BF16, np.int8), (np.float16, np.float16)])
def test_short_floats(left, right, target):
    assert_exact(left, right, np.float32, target)


@on_each_cpu
@pytest.mark.parametrize("dtype, sum_type", [(np.float32, np.float32), (np.int8, np.int32)])
def test_few_columns(dtype, sum_type, target):
    assert_exact(dtype, dtype, sum_type, target, [(515, 3, 301), (515, 16, 301), (515, 19, 301)])


@on_each_cpu
def test_nan_and_infinity_reach_only_their_own_sums(target):
    """The terms that fill up a word or a tile must not meet them."""
    x, y = np.ones((35, 67), BF16), np.ones((67, 37), BF16)
    x[3, 66], x[34, 0], y[66, 36], y[65, 5] = np.inf, np.nan, np.inf, -np.inf
    [actual] = products(["mk,kn"], [[x, y]], np.float32, target)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual, (x.astype(float)[:, :, None] * y.astype(float)).sum(1))


@on_each_cpu
def test_the_highest_precision_keeps_subnormals(target):
    pair = [np.full((20, 32), 2.0**-130, BF16), np.full((32, 24), 2.0**100, BF16)]
    [actual] = products(["mk,kn"], [pair], np.float32, target, precision="highest")
    np.testing.assert_array_equal(actual, np.full((20, 24), 2.0**-25))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_the_bits_do_not_depend_on_the_threads(dtype):
    def function(x, y, weights, sizes):
        grouped = jax.lax.ragged_dot(x, weights, sizes, preferred_element_type=np.float32)
        return jnp.matmul(x, y, preferred_element_type=np.float32), grouped

    args = [normal(*dims, dtype=dtype) for dims in ((203, 1100), (1100, 150), (3, 1100, 70))]
    args.append(np.array([75, 21, 100], np.int32))
    program = hlocc.compile(jax.jit(function).lower(*args), "cpu")._program
    alone, *shared = (
        [np.asarray(x) for x in LoadedProgram(program, HostDevice(0, n))(args)] for n in (1, 3, 7)
    )
    np.testing.assert_equal(shared, [alone, alone])
