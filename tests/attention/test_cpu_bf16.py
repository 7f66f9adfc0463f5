"""bf16 attention on each kind of CPU, at sizes that fill neither words nor tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import causal, forms, inputs, mix, optimized, scores, with_gradient
from support import assert_matches_xla, on_each_cpu, run

pytestmark = on_each_cpu
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "rows, keys, depth",
    [(101, 131, 37), pytest.param(9, 19, 16, marks=SLOW), pytest.param(130, 128, 96, marks=SLOW)],
)
def test_causal_attention_and_its_gradient(target, rows, keys, depth):
    function, args = with_gradient(causal), inputs(1, rows, keys, 2, depth, jnp.bfloat16)
    assert len(forms(optimized(function, *args, target=target))) == 3
    assert_matches_xla(function, *args, target=target, tolerance=1e-2)


def test_an_infinite_value_meets_no_padding(target):
    def attention(q, k, v):
        return mix(jax.nn.softmax(scores(q, k)), v)

    q, k, v, _ = inputs(1, 12, 71, 1, 21, jnp.bfloat16)
    v[0, -1, 0, -1] = np.inf
    assert forms(optimized(attention, q, k, v, target=target))
    [result] = run(jax.jit(attention).lower(q, k, v), [q, k, v], target)
    assert np.all(result[..., -1] == np.inf) and np.all(np.isfinite(result[..., :-1]))
