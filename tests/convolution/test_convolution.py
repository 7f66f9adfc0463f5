"""Generated convolutions and their gradients agree with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convolutions import CASES, Case, layer, random_case
from support import TARGETS, assert_matches_xla, run

import hlocc
from hlocc.ir.convolution import INPUT_GRADIENT
from hlocc.kernels.convolution import tuning

NATIVE = TARGETS[0]  # the CPU, or a real GPU


@pytest.mark.parametrize("name", CASES)
def test_layer_and_gradients(name):
    function, args = layer(CASES[name], np.float32)
    assert_matches_xla(function, *args, target=NATIVE, libraries=False)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (jnp.bfloat16, 1e-2), (np.float16, 1e-3)])
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(" depthwise")])
def test_depthwise_kernel(name, dtype, tolerance):
    function, args = layer(CASES[name], dtype)
    target = TARGETS[-1 if dtype is np.float32 else len(TARGETS) // 2]
    kernels = hlocc.compile(jax.jit(function).lower(*args), target).kernels
    assert sum(kernel.name.startswith("depthwise") for kernel in kernels) >= 2
    assert_matches_xla(function, *args, target=target, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_layer_in_bf16(name, target):
    function, args = layer(CASES[name], jnp.bfloat16)
    assert_matches_xla(function, *args, target=target, tolerance=1e-2, libraries=False)


@pytest.mark.parametrize(
    "seed", [*range(1), *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 80))]
)
def test_random_layer(seed):
    function, args = layer(random_case(seed), np.float32)
    assert_matches_xla(function, *args, target=NATIVE, libraries=False)


@pytest.mark.parametrize(
    "dtype, result", [(np.int8, np.int32), (np.float64, None), (jnp.bfloat16, np.float32)]
)
def test_types(dtype, result):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-99, 99, dims).astype(dtype) for dims in ((2, 5, 9, 8), (6, 5, 3, 2)))
    with jax.enable_x64():
        assert_matches_xla(
            lambda x, w: jax.lax.conv(x, w, (2, 1), "SAME", preferred_element_type=result),
            *(x, w),
            target=NATIVE,
            tolerance=0,
            libraries=False,
        )


@pytest.mark.parametrize("batch", [1, 2])
def test_a_filter_gradient_for_each_example(batch):
    function, (x, w, upstream) = layer(CASES["same"]._replace(image=(batch, 12, 13, 14)), np.float32)
    each = jax.vmap(lambda x, upstream: function(x, w, upstream)[1][1])
    assert_matches_xla(
        each, np.stack([x, x[:, ::-1], -x]), np.stack([upstream, 2 * upstream, upstream]), target=NATIVE
    )


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 104, 7, 5), (120, 104, 3, 3)),
        pytest.param(
            Case((2, 104, 9, 11), (136, 104, 3, 2), ("NCHW", "OIHW", "NCHW"), {"window_strides": (2, 1)}),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_many_features_in_bf16_on_the_cpu(case):
    function, args = layer(case, jnp.bfloat16)
    lowered = jax.jit(function).lower(*args)
    for target, is_dot in (("cpu:znver4", True), ("cpu:x86-64-v4", False)):
        assert any("cpugemm" in k.name for k in hlocc.compile(lowered, target).kernels) == is_dot
    assert_matches_xla(function, *args, tolerance=4e-3)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 120, 4))])
def test_random_layer_as_a_dot_with_its_patches(seed, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "repays_patches", lambda c, _: c.groups == 1 and c.kind != INPUT_GRADIENT)
    image, kernel, *rest = random_case(seed)
    function, args = layer(Case((2, 13, *image[2:]), (14, 13, *kernel[2:]), *rest), np.float32)
    assert any("cpugem" in k.name for k in hlocc.compile(jax.jit(function).lower(*args), "cpu").kernels)
    assert_matches_xla(function, *args)


def test_reversed_window():
    text = """ENTRY e {
      x = f32[1,7,4] parameter(0)
      w = f32[3,4,5] parameter(1)
      ROOT y = f32[1,5,5] convolution(x, w), window={size=3 rhs_reversal=1}, dim_labels=b0f_0io->b0f
    }"""
    x, w = np.arange(28, dtype="f").reshape(1, 7, 4), np.arange(60, dtype="f").reshape(3, 4, 5)
    expected = sum(x[:, tap : tap + 5] @ w[2 - tap] for tap in range(3))
    np.testing.assert_array_equal(run(text, [x, w], NATIVE)[0], expected)


def test_patches_are_not_stored():
    x, w = jax.ShapeDtypeStruct((4, 64, 64, 32), "f"), jax.ShapeDtypeStruct((5, 5, 32, 32), "f")
    labels = ("NHWC", "HWIO", "NHWC")
    convolve = jax.jit(
        lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=labels)
    )
    assert hlocc.compile(convolve.lower(x, w), target="cpu").temp_bytes < 2 * 4 * x.size
