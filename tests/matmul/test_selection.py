"""What becomes of a dot: which copies vanish, what fuses, and which method runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from quantized import QUANTIZED

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir import Computation, Module
from hlocc.kernels.matmul.plans import BlasLt, MatrixUnit, Simt
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize, plan_module
from hlocc.targets import parse_target


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(function, *args, target="gfx942", libraries=False):
    """The op of each matmul, and the number of steps in all."""
    context = Context(parse_target(target), Options(libraries=libraries))
    module = optimize(parse(jax.jit(function).lower(*args).as_text()), context)
    matmuls = [inst.op for inst in module.entry.instructions if inst.opcode == "matmul"]
    return matmuls, len(plan_module(module, context).steps)


@pytest.mark.parametrize("target", ["cpu", "gfx942", "gfx1030", "sm_90"])
def test_moves_cost_no_kernel(target):
    def function(packed):
        q, k = (part.reshape(2, 512, 4, 32) for part in jnp.split(packed, 2, -1))
        return jnp.einsum("bqhd,bkhd->bkhq", q, k, precision="highest")

    assert lowered(function, array(2, 512, 256, dtype=jnp.float32), target=target)[1] == 1


@pytest.mark.parametrize("libraries", [False, True])
def test_a_layer_is_two_steps(libraries):
    def layer(x, up, bias, down):
        return x + jax.nn.gelu(x @ up + bias) @ down

    args = array(4096, 512), array(512, 1024), array(1024), array(1024, 512)
    matmuls, steps = lowered(layer, *args, target="sm_90", libraries=libraries)
    assert steps == 2
    assert {type(matmul.plan) for matmul in matmuls} == {BlasLt if libraries else MatrixUnit}


@pytest.mark.parametrize(
    "cube, half, fused", [(0.044715, 0.5, "gelu"), (0.05, 0.5, None), (0.044715, 0.501, None)]
)
def test_only_gelu_becomes_the_librarys_gelu(cube, half, fused):
    def function(x, w):
        y = x @ w
        return half * y * (jnp.tanh(0.7978845608 * y * (1 + cube * y * y)) + 1)

    square = array(256, 256, dtype=jnp.float32)
    (matmul,), _ = lowered(function, square, square, target="sm_90", libraries=True)
    assert matmul.plan.activation == fused


@pytest.mark.parametrize("precision, tf32", [("default", True), ("highest", False)])
def test_highest_precision_never_uses_tf32(precision, tf32):
    def function(x, y):
        return lax.dot(x, y, precision=precision)

    square = array(256, 256, dtype=jnp.float32)
    (call,), _ = lowered(function, square, square, target="sm_90", libraries=True)
    (kernel,), _ = lowered(function, square, square, target="sm_90")
    assert call.plan.tf32 == tf32
    assert isinstance(kernel.plan, MatrixUnit if tf32 else Simt)


def test_skinny_products_of_one_operand_merge():
    weights = [array(1024, n) for n in (1024, 256, 256)]
    (matmul,), _ = lowered(lambda x, ws: [x @ w for w in ws], array(4, 1024), weights)
    assert [problem.n for problem in matmul.problems] == [1024, 256, 256]


@pytest.mark.parametrize("dtype, name", [(jnp.int8, "s8"), (jnp.float8_e4m3fn, "f8e4m3fn")])
@pytest.mark.parametrize("rows", [4, 64])
def test_narrow_weights_are_read_as_they_are(rows, dtype, name):
    args = array(rows, 512), array(512, 512, dtype=dtype)
    (matmul,), _ = lowered(lambda x, w: x @ w.astype(x.dtype), *args, target="sm_90")
    assert matmul.problems[0].rhs.dtype.name == name


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize("rows", [4, 64])
def test_quantized_weights_are_read_as_they_are(rows, form):
    function, (weights, *scales) = QUANTIZED[form]
    args = array(rows, 160), array(*weights, dtype=jnp.int8), *(array(*shape) for shape in scales)
    (matmul,), _ = lowered(function, *args, target="sm_90", libraries=True)
    (problem,) = matmul.problems
    assert problem.view(problem.quantized).dtype.name == "s8"
    assert len(problem.scales) == len(scales)


@pytest.mark.parametrize("terms", [1000000, 1000003])
def test_the_library_gets_a_long_sum_in_parts(terms):
    tall = array(terms, 40, dtype=jnp.float32)
    matmuls, _ = lowered(lambda x: x.T @ x, tall, target="sm_90", libraries=True)
    calls = [matmul.plan for matmul in matmuls]
    assert sum(call.batches * call.k for call in calls) == terms
    assert max(call.k for call in calls) <= 8192


@pytest.mark.parametrize("rows", [2, 32])
def test_a_layer_of_stacked_weights_is_not_copied(rows):
    args = array(rows, 512), array(6, 512, 512), array(dtype=jnp.int32)
    (matmul,), _ = lowered(lambda x, w, layer: x @ w[layer], *args)
    assert [(start.highest, start.stride) for start in matmul.problems[0].rhs.starts] == [(5, 512 * 512)]


def test_a_long_sum_with_a_small_result_is_split():
    (matmul,), _ = lowered(lambda x, y: x.T @ y, array(65536, 128), array(65536, 128))
    assert matmul.plan.split_k >= 16


def test_tf32_operands_are_transposed_where_that_pays():
    def layer(x, weights, dy):
        return x @ weights, x.T @ dy

    shapes = (8192, 1024), (1024, 2048), (8192, 2048)
    args = [array(*shape, dtype=jnp.float32) for shape in shapes]
    (forward, gradient), _ = lowered(layer, *args, target="sm_90", libraries=True)
    assert all(map(forward.problems[0].lies_along_k, ("lhs", "rhs")))
    assert gradient.problems[0].lies_along_k("lhs") != gradient.problems[0].lies_along_k("rhs")
    (_, gradient), _ = lowered(layer, *args, target="gfx942")
    assert not any(map(gradient.problems[0].lies_along_k, ("lhs", "rhs")))


def test_a_generated_tf32_kernel_takes_weights_through_registers():
    (matmul,), steps = lowered(
        jnp.matmul, array(512, 1024, dtype="f"), array(1024, 1024, dtype="f"), target="sm_90"
    )
    assert steps == 1 and matmul.problems[0].lies_along_k("rhs")


@pytest.mark.parametrize("rows, is_fused", [(256, True), (16384, False)])
def test_without_bulk_copies_a_long_epilogue_is_fused_only_where_a_launch_counts(rows, is_fused):
    def function(x, weights, before):
        return jax.vjp(jax.nn.gelu, before)[1](x @ weights)

    (matmul,), _ = lowered(function, array(rows, 1024), array(1024, 2048), array(rows, 2048), target="sm_80")
    assert bool(matmul.epilogue) == is_fused


def test_a_computed_tf32_operand_is_rounded_without_bias():
    def function(x, weights):
        return abs(x) @ weights

    x = np.random.default_rng(0).uniform(1, 1000, (256, 256)).astype(np.float32)
    x[0, :4] = np.nan, np.inf, 0, 2047
    context = Context(parse_target("sm_90"), Options(libraries=False))
    module = optimize(parse(jax.jit(function).lower(x, x).as_text()), context)
    (matmul,) = (inst for inst in module.entry.instructions if inst.opcode == "matmul")
    operand = Computation.of("operand", module.entry.parameters, matmul.operands[1])
    (rounded,) = interpret(Module("operand", operand), [x, x])
    assert not (rounded.view(np.uint32) % 2**13).any()
    np.testing.assert_array_equal(rounded[0, :4], x[0, :4])
    errors = rounded[1:].astype(float) / x[1:] - 1
    assert abs(errors).max() < 2**-10 and abs(errors.mean()) < 2**-15


def test_bulk_copies_replace_the_library_only_where_they_gain_clearly():
    def layer(x, up, bias, down):
        return jax.nn.gelu(x @ up.T + bias) @ down.T

    def plans(rows, width, hidden, dtype):
        shapes = (rows, width), (hidden, width), (hidden,), (width, hidden)
        args = (array(*shape, dtype=dtype) for shape in shapes)
        return [matmul.plan for matmul in lowered(layer, *args, target="sm_90", libraries=True)[0]]

    assert all(isinstance(plan, BlasLt) for plan in plans(8192, 1024, 4096, jnp.bfloat16))
    assert plans(1024, 1024, 8192, "f")[1].copies_in_bulk


def test_dots_of_equal_sizes_keep_their_own_epilogues():
    def function(x, weights):
        return [x @ w * scale for w, scale in zip(weights, (2, 3, 2, 1))]

    matmuls, _ = lowered(function, array(2048, 2048), [array(2048, 2048)] * 4, target="sm_90", libraries=True)
    assert sorted(matmul.plan.alpha for matmul in matmuls) == [1, 2, 2, 3]
