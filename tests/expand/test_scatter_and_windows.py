"""General and deterministic scatter, pooling gradients, and other ops that XLA:CPU serves as the oracle for."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, device_of, run

import hlocc
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir import dtypes
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.passes.pipeline import optimize
from hlocc.targets import parse_target

_RNG = np.random.default_rng(0)


def normal(*dims):
    return _RNG.normal(size=dims).astype(np.float32)


def assert_matches_interpreter(text, *arrays, target="cpu"):
    for actual, expected in zip(run(text, arrays, target), interpret(parse(text), list(arrays)), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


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
    monkeypatch.setattr("hlocc.passes.expand.race_free._MOST_TERMS_OF_ANY_WIDTH", 0)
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
    assert scatters and all(inst.attrs["unique_indices"] or not inst.dtype.is_float for inst in scatters)


@pytest.mark.parametrize("target", TARGETS)
def test_scatter_of_two_coupled_operands(target):
    text = """
    keep_larger {
      a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
      wins = pred[] compare(b, a), direction=GT
      value = f32[] select(wins, b, a)  label = s32[] select(wins, j, i)
      ROOT pair = (f32[], s32[]) tuple(value, label)
    }
    ENTRY main {
      x = f32[6] parameter(0)  rows = s32[30] parameter(1)  y = f32[30] parameter(2)
      labels = s32[6] iota(), iota_dimension=0  order = s32[30] iota(), iota_dimension=0
      ROOT best = (f32[6], s32[6]) scatter(x, labels, rows, y, order), to_apply=keep_larger,
        update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1
    }"""
    assert_matches_interpreter(text, normal(6), _RNG.integers(-1, 8, 30, np.int32), normal(30), target=target)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 2), "SAME"), ((2, 3), (3, 1), "SAME"), ((6, 7), (2, 3), "SAME")],
)
def test_max_pool_gradient_with_ties(window, strides, padding, target):
    def gradient(x):
        y, pullback = jax.vjp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, *window), (1, *strides), padding), x
        )
        return pullback(jnp.sin(y) + 2)

    assert_matches_xla(gradient, np.round(normal(2, 9, 10)), target=target)


def test_cumulative_windows():
    assert_matches_xla(lambda x: (jnp.cumsum(x, 0), lax.cummax(x, 1, reverse=True)), normal(7, 50))


@pytest.mark.parametrize("algorithm", [lax.RandomAlgorithm.RNG_THREE_FRY, lax.RandomAlgorithm.RNG_PHILOX])
def test_random_bits_equal_xla(algorithm):
    kinds = [((), "uint32"), ((3, 5), "uint32"), ((3, 4, 5), "uint16"), ((7,), "uint64"), ((2, 3), "uint8")]

    def function(key):
        return [lax.rng_bit_generator(key, dims, dtype, algorithm) for dims, dtype in kinds]

    with jax.enable_x64():
        assert_matches_xla(function, np.array([123456789012345, 2**64 - 2], np.uint64))


def test_rng_has_its_distribution():
    text = """ENTRY main {
      low = f32[] constant(2)  high = f32[] constant(5)  a = s32[] constant(-2)  b = s32[] constant(3)
      uniform = f32[20000] rng(low, high), distribution=rng_uniform
      normal = f32[20000] rng(low, high), distribution=rng_normal
      whole = s32[20000] rng(a, b), distribution=rng_uniform
      ROOT all = (f32[20000], f32[20000], s32[20000]) tuple(uniform, normal, whole)
    }"""
    uniform, gauss, whole = run(text, [])
    assert 2 <= uniform.min() < uniform.max() < 5 and set(whole) == set(range(-2, 3))
    moments = [uniform.mean(), gauss.mean(), gauss.std(), np.corrcoef(uniform, gauss)[0, 1] * 3]
    np.testing.assert_allclose(moments, [3.5, 2, 5, 0], atol=0.1)


@pytest.mark.parametrize("target", TARGETS)
def test_rng_moves_on_in_each_iteration_and_each_run(target, tmp_path):
    text = """
    more { p = (s32[], f64[3,50]) parameter(0)  n = s32[] constant(3)  c = compare(p#0, n), direction=LT }
    draw {
      p = (s32[], f64[3,50]) parameter(0)  low = f64[] constant(0)  high = f64[] constant(1)
      row = f64[1,50] rng(low, high), distribution=rng_uniform  zero = s32[] constant(0)  one = s32[] constant(1)
      t = tuple(add(p#0, one), dynamic-update-slice(p#1, row, p#0, zero))
    }
    ENTRY main {
      zero = s32[] constant(0)  rows = f64[3,50] constant(0)  start = tuple(zero, rows)
      end = (s32[], f64[3,50]) while(start), condition=more, body=draw
      lookalike = u64[1] constant({117515157})  t = tuple(end#1, lookalike)
    }"""
    executable, device = hlocc.compile(text, target), device_of(target)
    runs = [[np.asarray(x) for x in executable(device=device)] for _ in range(3)]
    assert len(np.unique([rows for rows, _ in runs])) == 3 * 3 * 50 and runs[-1][1] == 117515157
    executable.save(tmp_path / "draws.hlx")
    np.testing.assert_array_equal(hlocc.load(tmp_path / "draws.hlx")(device=device)[0], runs[0][0])


def test_the_random_state_counts_as_xlas_does():
    executable = hlocc.compile("state = u64[2] rng-get-and-update-state(), delta=131072", "cpu")
    assert [np.asarray(executable()[0]).tolist() for _ in range(2)] == [[117515157, 0], [117646229, 0]]


def test_batch_norm_and_map():
    text = """
    norm {
      a = f32[] parameter(0)  pair = f32[2] broadcast(a), dimensions={}
      ROOT square = f32[] dot(pair, pair), lhs_contracting_dims={0}, rhs_contracting_dims={0}
    }
    ENTRY main {
      x = f32[4,3,5] parameter(0)  scale = f32[3] parameter(1)  offset = f32[3] parameter(2)
      trained = (f32[4,3,5], f32[3], f32[3]) batch-norm-training(x, scale, offset), epsilon=0.01, feature_index=1
      mean = f32[3] get-tuple-element(trained), index=1  variance = f32[3] get-tuple-element(trained), index=2
      mapped = f32[4,3,5] map(x), dimensions={0,1,2}, to_apply=norm
      y = f32[4,3,5] batch-norm-inference(mapped, scale, offset, mean, variance), epsilon=0.01, feature_index=1
      d = (f32[4,3,5], f32[3], f32[3]) batch-norm-grad(x, scale, mean, variance, y), epsilon=0.01, feature_index=1
      ROOT all = ((f32[4,3,5], f32[3], f32[3]), (f32[4,3,5], f32[3], f32[3])) tuple(trained, d)
    }"""
    assert_matches_interpreter(text, normal(4, 3, 5), normal(3), normal(3))


@pytest.mark.parametrize("target", TARGETS[:2])
def test_combiners_that_hold_control_flow(target):
    def function(x, rows):
        window = lax.reduce_window(x, 0, jnp.gcd, (2, 2), (1, 2), ((1, 0), (0, 1)), (1, 2), (2, 1))
        return lax.reduce(x, 0, jnp.gcd, (1,)), window, x.at[rows].apply(lambda y: jnp.gcd(y, 8) + 1)

    x, rows = 6 * _RNG.integers(1, 9, (3, 4), np.int32), np.array([2, 0, 2], np.int32)
    actual = run(jax.jit(function).lower(x, rows), [x, rows], target)
    for ours, theirs in zip(actual, interpret(parse(jax.jit(function).lower(x, rows).as_text()), [x, rows])):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(actual[0], np.gcd.reduce(x, 1))


def test_a_comparator_that_looks_keys_up():
    text = """
    before {
      a = s32[] parameter(0)  b = s32[] parameter(1)  ranks = s32[6] constant({2, 0, 1, 0, 2, 1})
      x = s32[1] dynamic-slice(ranks, a), dynamic_slice_sizes={1}
      y = s32[1] dynamic-slice(ranks, b), dynamic_slice_sizes={1}
      c = pred[1] compare(x, y), direction=LT  r = pred[] reshape(c)
    }
    ENTRY main { x = s32[7,2] parameter(0)  y = s32[7,2] sort(x), dimensions={0}, is_stable=true, to_apply=before }"""
    x = _RNG.integers(0, 6, (7, 2), np.int32)
    order = np.argsort(np.array([2, 0, 1, 0, 2, 1])[x], 0, kind="stable")
    np.testing.assert_array_equal(run(text, [x])[0], np.take_along_axis(x, order, 0))
