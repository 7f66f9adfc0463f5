"""Each internal op means what the HLO that it replaced meant, and the verifier catches a pass that breaks the IR."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import normal

from hlocc import pipeline
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir import build
from hlocc.ir.printer import print_module
from hlocc.ir.rewrite import rewrite
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.targets import parse_target


def with_gradients(function):
    def both(*args):
        result, pullback = jax.vjp(function, *args)
        return result, pullback(jnp.cos(result))

    return both


def causal_attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    visible = jnp.arange(k.shape[1]) <= jnp.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)


def convolution(groups):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
    return with_gradients(
        lambda x, w: lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), **options)
    )


def positive_definite(n):
    return normal(2, n, n) @ normal(2, n, n).mT / n + np.eye(n, dtype=np.float32)


CASES = {
    "epilogue": ("matmul", lambda x, w, b: jnp.tanh(x @ w + b).T, normal(64, 48), normal(48, 80), normal(80)),
    "split-k": ("matmul", jnp.matmul, normal(32, 8192), normal(8192, 32)),
    "gemvs": ("matmul", lambda x, v, w: (x @ v, x @ w), normal(2, 256), normal(256, 128), normal(256, 192)),
    "attention": (
        "attention-gradient",
        with_gradients(causal_attention),
        *(normal(2, 130, 2, 16, seed=n) for n in range(3)),
    ),
    "split keys": (
        "attention-gradient",
        with_gradients(causal_attention),
        normal(1, 64, 1, 16),
        *(normal(1, 1100, 1, 16, seed=n) for n in range(2)),
    ),
    "convolution": ("planned-convolution", convolution(2), normal(2, 9, 8, 16), normal(3, 2, 8, 24)),
    "depthwise": ("planned-convolution", convolution(16), normal(2, 9, 8, 16), normal(3, 3, 1, 16)),
    "cholesky": ("cholesky-panels", jnp.linalg.cholesky, positive_definite(70)),
    "tall lu": ("lu-panels", lax.linalg.lu, normal(2, 50, 40)),
    "wide lu": ("lu-panels", lax.linalg.lu, normal(2, 36, 50)),
    "solve": ("solve-panels", jax.scipy.linalg.solve_triangular, positive_definite(70), normal(2, 70, 5)),
    "small": ("per-example", jnp.linalg.solve, positive_definite(4), normal(2, 4, 3)),
    "qr": ("qr-panel", jnp.linalg.qr, normal(2, 70, 40)),
    "eigh": ("secular-roots", jnp.linalg.eigvalsh, positive_definite(35)),
    "fft": ("fft-lines", lambda x: jnp.fft.fft(x).imag, normal(256, 64)),
}


@pytest.mark.parametrize(("target", "libraries"), [("cpu", False), ("gfx942", False), ("sm_90", True)])
@pytest.mark.parametrize("name", CASES)
def test_an_internal_op_means_what_xla_computes(name, target, libraries):
    opcode, function, *args = CASES[name]
    context = Context(parse_target(target), Options(libraries=libraries))
    module = pipeline.optimize(parse(jax.jit(function).lower(*args).as_text()), context)
    if context.target.is_gpu:
        assert opcode in {inst.opcode for c in module.computations() for inst in c.instructions}
    read_back = parse(print_module(module))
    assert print_module(read_back) == print_module(module)
    # For another target, each internal op gives way to its meaning.
    module = pipeline.optimize(read_back, Context(parse_target("cpu"), Options())) if libraries else read_back
    for ours, theirs in zip(interpret(module, args), jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * np.abs(theirs).max())


def _mistype(module, context):
    module.entry.results[0].op = replace(module.entry.results[0].op, rounded="yes")


def _leave_rare_op(module, context):
    rewrite(
        module.entry, lambda inst: build.make("logistic", *inst.operands) if inst.opcode == "negate" else None
    )


def _drop_parameter(module, context):
    del module.entry.instructions[0]


def _edit_list(module, context):
    module.entry.instructions.append(build.constant(np.int32(0)))


def _resize(module, context):
    module.entry.results[0].shape = module.entry.results[0].shape._replace(dims=(5,))


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (_mistype, "rounded cannot be yes"),
        (_leave_rare_op, "not a core op"),
        (_drop_parameter, "before it is defined"),
        (_edit_list, "changed in place"),
        (_resize, "declared as"),
    ],
)
def test_a_pass_that_breaks_the_ir_is_named(broken, cause, monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "loops", pipeline.PASSES["loops"]._replace(run=broken))
    module = parse("ENTRY main { x = f32[4] parameter(0) ROOT y = f32[4] negate(x) }")
    with pytest.raises(AssertionError, match=f"the pass loops left invalid IR.*{cause}"):
        pipeline.optimize(module, Context(parse_target("cpu"), Options()))
