"""The factorizations that XLA runs only on the host."""

import os

import pytest


@pytest.mark.parametrize("target", [os.environ.get("HLOCC_TEST_TARGETS", "gfx942").split()[0]])
def test_a_gpu_gets_them_from_the_host(target, run_script):
    run_script(
        """
        import scipy.linalg

        a = np.random.default_rng(0).standard_normal((3, 5, 5), np.float32)
        a[2, 0, 0] = np.nan
        both = jax.jit(lambda a: (jnp.linalg.eig(a), jax.scipy.linalg.qr(a, mode="r", pivoting=True)))
        (values, vectors), (r, order) = jax.device_get(both(a))
        np.testing.assert_allclose(a[:2] @ vectors[:2], vectors[:2] * values[:2, None], atol=1e-5)
        assert np.isnan(values[2]).all()
        expected = scipy.linalg.qr(a[1], mode="r", pivoting=True)
        np.testing.assert_allclose(r[1], expected[0], atol=1e-5)
        np.testing.assert_array_equal(order[1], expected[1])
        """,
        HLOCC_TARGET=target,
        **({"HLOCC_DEVICE": "emulator"} if target.startswith("gfx") else {}),
    )
