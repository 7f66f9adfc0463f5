"""Casts, moves, dynamic slices and gathers fold into a product's loads and stores, and change no bit of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, run

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

BF16 = jnp.bfloat16
LAYERS = 3
on_all = pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[pytest.mark.slow] if t == "gfx1100" else []) for t in TARGETS]
)
# What weights are stored as, what they are cast to, and a magnitude at which the cast rounds.
CASTS = [
    (np.float32, BF16, 1000),
    (np.float32, np.float16, 5000),
    (np.float16, BF16, 1000),
    (np.float32, np.float32, 9),
    (BF16, BF16, 9),
    (np.int8, BF16, 127),
]
# The weights come second. Their axes are in the order of the array, which has a layer axis too, at `l`.
SPECS = [
    *("mk,lkn->mn", "mk,kln->mn", "mk,nlk->mn", "km,lnk->nm"),
    *("mhk,hlkn->mn", "mhk,hlnk->nm"),  # K in segments
    *("mk,elkn->men", "mk,elnk->emn", "mek,elkn->enm"),  # experts
]


class Case:
    """A random product with one layer of stacked weights, whose sums are exact."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        spec, (stored, self.dtype, bound) = SPECS[seed % len(SPECS)], CASTS[rng.integers(len(CASTS))]
        sizes = {
            "m": rng.choice([1, 3, 24]),
            "n": rng.choice([136, 160]),
            "k": 128,
            "h": 2,
            "e": 2,
            "l": LAYERS,
        }
        left, right = spec.split("->")[0].split(",")
        self.axis, self.spec, self.is_swapped = right.index("l"), spec.replace("l", ""), rng.random() < 0.5
        x = rng.integers(-3, 4, [sizes[c] for c in left]).astype(self.dtype)
        weights = rng.integers(-bound, bound, [sizes[c] for c in right]).astype(stored)
        self.args = [x, weights, np.int32(rng.integers(-2, LAYERS + 2))]

    def function(self, x, weights, layer):
        w = lax.dynamic_index_in_dim(weights, layer, self.axis, False, allow_negative_indices=False)
        left, right, result = self.spec.replace("->", ",").split(",")
        terms = (
            (right, left, w.astype(x.dtype), x) if self.is_swapped else (left, right, x, w.astype(x.dtype))
        )
        spec = f"{terms[0]},{terms[1]}->{result}"
        return jnp.einsum(spec, *terms[2:], precision="highest", preferred_element_type=np.float32)

    def expected(self):
        x, weights, layer = self.args
        w = weights.take(layer, self.axis, mode="clip").astype(self.dtype)
        return np.einsum(self.spec, x.astype(float), w.astype(float))


def optimized(function, args, target, libraries=False, **options):
    context = Context(parse_target(target), Options(libraries=libraries, **options))
    return optimize(parse(jax.jit(function).lower(*args).as_text()), context)


def matmuls(module):
    return [x for each in module.computations() for x in each.instructions if x.opcode == "matmul"]


def check(function, args, expected, target):
    (actual,) = run(jax.jit(function).lower(*args), args, target, libraries=False)
    np.testing.assert_array_equal(actual, expected)


def seeds():
    """A Triton kernel takes a second to compile, so few of those run in the quick suite."""
    quick = {"cpu": range(18), "gfx1030": range(9), "gfx942": [4], "gfx1100": [6]}
    for target in [*TARGETS, "gfx1030"] if "cpu" in TARGETS else TARGETS:
        for seed in range(45):
            yield pytest.param(
                target, seed, marks=[] if seed in quick.get(target, [seed]) else [pytest.mark.slow]
            )


@pytest.mark.parametrize("target, seed", list(seeds()))
def test_random_stacked_weights(target, seed):
    case = Case(seed)
    check(case.function, case.args, case.expected(), target)


@pytest.mark.parametrize("target, libraries", [("gfx942", False), ("sm_90", True)])
def test_random_stacked_weights_are_never_copied(target, libraries):
    for case in map(Case, range(27)):
        module = optimized(case.function, case.args, target, libraries)
        (matmul,) = matmuls(module)
        assert module.entry.parameters[1] in matmul.operands
        np.testing.assert_array_equal(interpret(module, case.args)[0], case.expected())


@on_all
@pytest.mark.parametrize("rows", [2, 24])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_a_cast_in_the_load_rounds_extreme_values(dtype, rows, target):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 65520]
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFF8000], np.uint32).view(np.float32)
    values = np.concatenate([np.float32([*ties, 3.4e38, -3.4e38, 1e-30, np.inf]), nans])
    x, weights = np.ones((rows, 128), dtype), np.zeros((128, 144), np.float32)
    weights[5] = np.resize(values, 144)

    def function(x, weights):
        return lax.dot(x, weights.astype(dtype), preferred_element_type=np.float32)

    with np.errstate(all="ignore"):
        expected = np.tile(weights[5].astype(dtype).astype(np.float32), (rows, 1))
    check(function, [x, weights], expected, target)


@on_all
@pytest.mark.parametrize("spec, rows", [("tmk,tekn->temn", 1), ("temk,tekn->temn", 20)])
def test_only_the_chosen_experts_are_read(spec, rows, target):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (2, *[3] * spec.startswith("te"), rows, 64)).astype(BF16)
    weights = rng.integers(-1000, 1000, (LAYERS, 5, 64, 72)).astype(np.float32)
    chosen = np.int32([[4, 0, 9], [1, 1, 3]])

    def function(x, weights, layer, chosen):
        experts = weights[layer].astype(BF16).at[chosen].get(mode="clip")
        return jnp.einsum(spec, x, experts, preferred_element_type=np.float32)

    args = [x, weights, np.int32(1), chosen]
    module = optimized(function, args, target)
    assert module.entry.parameters[1] in matmuls(module)[0].operands
    experts = weights[1].astype(BF16).take(chosen, 0, mode="clip")
    check(function, args, np.einsum(spec, x.astype(float), experts.astype(float)), target)


def backward_loop(xs, dys, masks):
    return lax.map(lambda layer: layer[0].T @ layer[1] * layer[2], (xs, dys, masks))


@on_all
def test_a_loop_reads_and_writes_slots(target):
    rng = np.random.default_rng(0)
    xs, dys, masks = (
        rng.integers(-2, 3, (LAYERS, *dims)).astype(np.float16) for dims in ((40, 24), (40, 32), (24, 32))
    )
    check(backward_loop, [xs, dys, masks], xs.mT @ dys * masks, target)


@pytest.mark.parametrize("target, libraries", [("gfx942", False), ("sm_90", True)])
def test_a_loop_copies_no_slot(target, libraries):
    args = [jax.ShapeDtypeStruct((LAYERS, 2048, 2048), BF16)] * 3
    (matmul,) = matmuls(optimized(backward_loop, args, target, libraries, disable_passes=("slots",)))
    (p,) = matmul.op.problems
    assert all(view.starts for view in (p.lhs, p.rhs, p.result, *p.extras)) and p.extras


def test_a_slice_is_copied_if_its_array_is_updated_before_the_product():
    def function(stack, x, layer):
        updated = lax.dynamic_update_index_in_dim(stack, x, layer, 0)
        return updated, updated.sum(0) @ stack[layer]

    args = [jax.ShapeDtypeStruct(dims, BF16) for dims in ((LAYERS, 64, 64), (64, 64))]
    (matmul,) = matmuls(optimized(function, [*args, np.int32(0)], "gfx942"))
    assert not matmul.op.problems[0].index_types


@on_all
def test_like_products_share_a_launch(target):
    def function(x, layers):
        return jnp.concatenate([(x * 2) @ w + bias for w, bias in layers])

    rng = np.random.default_rng(0)
    shapes = [(24, 40), *[(40, 48), (48,)] * 3]
    x, *rest = args = [rng.integers(-3, 4, shape).astype(np.float16) for shape in shapes]
    layers = list(zip(rest[::2], rest[1::2]))
    assert [each.op.count for each in matmuls(optimized(function, [x, layers], "gfx942"))] == [3]
    expected = np.concatenate([(x * 2) @ w + bias for w, bias in layers])
    np.testing.assert_array_equal(interpret(optimized(function, [x, layers], "gfx942"), args)[0], expected)
    np.testing.assert_array_equal(
        run(jax.jit(function).lower(x, layers), args, target, libraries=False)[0], expected
    )


@pytest.mark.parametrize("target, libraries", [("cpu", False), ("gfx942", False), ("sm_90", True)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_scan_over_layers_copies_no_weights(rows, axis, target, libraries):
    def model(x, gates, ups):
        def layer(x, weights):
            gate, up = (x @ w.astype(BF16) for w in weights)
            return gate * up, None

        return lax.scan(layer, x, [jnp.moveaxis(w, axis, 0) for w in (gates, ups)])[0]

    stack = jax.ShapeDtypeStruct((8, 1024, 1024) if axis == 0 else (1024, 8, 1024), np.float32)
    module = optimized(model, [jax.ShapeDtypeStruct((rows, 1024), BF16), stack, stack], target, libraries)
    weights = [x for each in matmuls(module) for x in each.operands if x.shape.size >= 1024 * 1024]
    assert len(weights) == 2 and all(x.opcode in ("parameter", "read-slot") for x in weights)
