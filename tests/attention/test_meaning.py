"""The ops' decompositions give what the unfused program does, with sinks, learned biases and caches."""

import jax
import numpy as np
import pytest
from random_attentions import random_attention

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

SMALL = {"sizes": (2, 9, 32), "dtype": "float32", "magnitude": 1, "mask": "causal", "guard": "none"}


@pytest.mark.parametrize("cache, sink", [("paged int8", "concatenated"), ("fp8 layer", None)])
def test_decomposition(cache, sink):
    case = random_attention(0)._replace(cache=cache, sink=sink, before="bias", learns_bias=True, **SMALL)
    function, args = case.with_caches()
    text, leaves = jax.jit(function, keep_unused=True).lower(*args).as_text(), jax.tree.leaves(args)
    module = optimize(parse(text), Context(parse_target("cpu"), Options()))
    assert sum(inst.opcode.startswith("attention") for inst in module.entry.instructions) == 4
    expected = interpret(parse(text), leaves)
    for ours, theirs in zip(interpret(module, leaves), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)
