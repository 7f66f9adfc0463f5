"""cuDNN itself. These run with HLOCC_TEST_TARGETS naming this machine's NVIDIA GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convolutions import CASES, layer, library_calls
from support import TARGETS, assert_matches_xla

import hlocc

pytestmark = pytest.mark.skipif(not TARGETS[0].startswith("sm_"), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (jnp.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_layer_and_gradients(name, dtype, tolerance):
    function, args = layer(CASES[name], dtype)
    is_convolution = name != "pointwise"  # that one is a product
    if name == "strided" or (dtype is np.float32 and is_convolution and "depthwise" not in name):
        assert library_calls(hlocc.compile(jax.jit(function).lower(*args), target=TARGETS[0]))
    assert_matches_xla(function, *args, target=TARGETS[0], tolerance=tolerance)


@pytest.mark.parametrize("options", [{}, {"autotune": True}, {"deterministic": True}])
def test_scratch_survives_caching_and_saving(options, tmp_path):
    function, args = layer(CASES["strided"], jnp.bfloat16)
    fresh, cached = (hlocc.compile(jax.jit(function).lower(*args), TARGETS[0], **options) for _ in range(2))
    cached.save(tmp_path / "layer.hlx")
    # The fastest algorithm may be one that needs no scratch.
    assert "autotune" in options or any(call["algorithm"][1] for call in library_calls(fresh))
    expected = jax.tree.leaves(function(*args))
    for executable in (fresh, cached, hlocc.load(tmp_path / "layer.hlx")):
        assert library_calls(executable) == library_calls(fresh) != []
        for ours, theirs in zip(executable(*args), expected):
            ours, theirs = np.asarray(ours).astype(float), np.asarray(theirs).astype(float)
            assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)
