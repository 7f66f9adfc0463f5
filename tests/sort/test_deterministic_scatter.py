"""With `deterministic=True`, a scatter is right and has no race."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, run

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir import dtypes
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

_RNG = np.random.default_rng(0)


def normal(*dims):
    return _RNG.normal(size=dims).astype(np.float32)


def colliding_scatters(x, rows, updates):
    overlapping = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return (
        x.at[rows].add(updates, mode="drop"),
        x.at[rows].set(updates, mode="drop"),
        x.at[rows].subtract(updates, mode="drop"),
        lax.scatter_add(x, rows[:20, None], updates.reshape(20, 2, 5)[..., :3], overlapping),
        jax.vmap(lambda row, i, u: row.at[i].add(u), (0, None, 1))(x[:5], rows, updates),
    )


def colliding_arguments():
    return normal(9, 5), _RNG.integers(-2, 11, 40, np.int32), normal(40, 5)


@pytest.mark.parametrize("target", TARGETS)
def test_deterministic_scatter_is_right(target):
    # On a GPU, XLA lets overwrites of one element race.
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(colliding_scatters, *colliding_arguments(), target=target, deterministic=True)


def row_scatter(table, updates, body):
    name = dtypes.BY_NUMPY[table.dtype].name
    return f"""
    f {{ a = {name}[] parameter(0)  b = {name}[] parameter(1)  {body} }}
    ENTRY main {{
      x = {name}{list(table.shape)} parameter(0)  rows = s32[{len(updates)}] parameter(1)
      y = {name}{list(updates.shape)} parameter(2)
      ROOT z = {name}{list(table.shape)} scatter(x, rows, y), to_apply=f, update_window_dims={{1}},
        inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=1
    }}"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rows", "count", "width", "dtype", "body"),
    [
        (1500, 3000, 1, np.float32, "c = add(a, b)"),
        (1500, 1000, 3, np.float64, "c = subtract(a, b)"),
        (300, 2500, 8, np.float32, "c = multiply(a, b)"),
        (4000, 277, 6, ml_dtypes.bfloat16, "c = multiply(a, b)"),
        (500, 2100, 12, np.float32, "c = add(a, b)"),
        (5000, 1000, 1, np.float32, "c = multiply(a, b)"),
        (1500, 3000, 1, np.complex64, "c = add(a, b)"),
        (7, 50, 4, np.int32, "twice = add(a, a)  c = xor(twice, b)"),
        (90, 50, 2, np.float32, ""),
    ],
)
def test_each_method_of_deterministic_scatter(rows, count, width, dtype, body, target, monkeypatch):
    """Half of the updates go to one row, and some to none."""
    monkeypatch.setattr("hlocc.kernels.scatter.deterministic._MAX_TERMS_OF_ANY_WIDTH", 0)
    rng = np.random.default_rng(0)
    table, updates = (rng.integers(1, 4, (n, width)) * rng.choice([-1, 1], (n, width)) for n in (rows, count))
    updates = np.sign(updates) if "multiply" in body else updates
    keys = np.where(rng.random(count) < 0.5, rows - 1, rng.integers(-9, rows + 9, count))
    arrays = [table.astype(dtype), keys.astype(np.int32), updates.astype(dtype)]
    text = row_scatter(arrays[0], arrays[2], body)
    [actual] = run(text, arrays, target, deterministic=True)
    np.testing.assert_array_equal(actual, interpret(parse(text), arrays)[0])


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "cpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_in_fixed_point_keep_each_scale_and_the_special_values(dtype, target):
    info, rng, inf = np.finfo(dtype), np.random.default_rng(0), np.inf
    groups = [
        [],
        [-0.0],
        [0.0, -0.0],
        [1, -1],
        [inf, 1],
        [-inf, 1],
        [inf, -inf],
        [np.nan, -inf],
        [info.max] * 2,
    ]
    groups += [[info.max, -info.max / 2], [info.smallest_subnormal] * 3, [1, info.eps, info.eps]]
    groups += [rng.normal(size=40) * 2.0**power for power in np.linspace(info.minexp, info.maxexp - 9, 60)]
    keys = np.repeat(np.arange(len(groups), dtype=np.int32), [len(group) for group in groups])
    table, updates = np.full((2000, 1), -0.0, dtype), np.concatenate(groups).astype(dtype)[:, None]
    with np.errstate(all="ignore"):
        expected = table.astype(np.longdouble)
        np.add.at(expected, keys, updates)
        expected = expected.astype(dtype)
    text, shuffled = row_scatter(table, updates, "c = add(a, b)"), rng.permutation(len(keys))
    [actual] = run(text, [table, keys, updates], target, deterministic=True)
    np.testing.assert_allclose(actual, expected, rtol=2 * info.eps)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    [again] = run(text, [table, keys[shuffled], updates[shuffled]], target, deterministic=True)
    assert again.tobytes() == actual.tobytes()


def test_deterministic_scatter_leaves_no_float_race():
    module = parse(jax.jit(colliding_scatters).lower(*colliding_arguments()).as_text())
    optimized = optimize(module, Context(parse_target("gfx942"), Options(deterministic=True)))
    scatters = [i for each in optimized.computations() for i in each.instructions if i.opcode == "scatter"]
    assert scatters and all(inst.op.unique_indices or not inst.dtype.is_float for inst in scatters)
