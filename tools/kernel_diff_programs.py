"""Writes the programs that kernel_diff.py compares: the benchmarks, and one for each kind of kernel that they miss.

Usage: kernel_diff_programs.py SIZE FOLDER
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from catalogue import PROGRAMS
from jax import lax


def array(*dims, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), x.shape[-1])


def lane_loop(x):
    return lax.fori_loop(0, 50, lambda _, y: jnp.sin(y) + x, x)


def resident_loop(x):
    return lax.while_loop(lambda y: y.sum() < 1e4, lambda y: y[::-1] + y.max(), x)


def independent_reductions(x, y):
    for _ in range(4):
        x, y = x[::-1].max(1, keepdims=True), y[::-1].mean(0)
        x, y = x * jnp.sin(y), x - jnp.cos(y)
    return x, y


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype(jnp.float32).sum()


HEADS = array(1, 256, 2, 64, dtype=jnp.bfloat16)
FAMILIES = {
    "lu": (lax.linalg.lu, array(200, 200)),
    "lu_batched": (lax.linalg.lu, array(64, 12, 12)),
    "cholesky": (lax.linalg.cholesky, array(200, 200)),
    "cholesky_batched": (lax.linalg.cholesky, array(64, 24, 24)),
    "triangular_solve": (
        lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True),
        array(200, 200),
        array(200, 8),
    ),
    "fft": (jnp.fft.fft, array(64, 512, dtype=jnp.complex64)),
    "sort_rows": (jnp.argsort, array(16, 200)),
    "bundle": (independent_reductions, array(5, 40, 300), array(5, 40, 300)),
    "sort_radix": (jnp.argsort, array(1 << 20)),
    "top_k": (lambda x: lax.top_k(x, 8), array(8, 20000)),
    "scan_long": (jnp.cumsum, array(1 << 20)),
    "scan_rows": (lambda x: (lax.cummax(x, 1), jnp.cumsum(x, 0)), array(300, 500)),
    "depthwise": (
        jax.value_and_grad(lambda x, w: (depthwise(x, w) ** 2).sum(), (0, 1)),
        array(4, 32, 32, 64),
        array(3, 3, 1, 64),
    ),
    "rng_state": (lambda low: lax.rng_uniform(low, low + 1, (1000,)), array()),
    "rng_bits": (lambda key: lax.rng_bit_generator(key, (1000,)), array(4, dtype=jnp.uint32)),
    "lane_loop": (lane_loop, array(4096)),
    "resident_loop": (resident_loop, array(64)),
    "reductions": (lambda x: (x.sum(0), x.argmax(1), x.max()), array(2000, 3000)),
    "transpose": (lambda x: jnp.exp(x.T), array(1000, 600)),
    "scatter": (
        lambda x, i, rows: x.at[i].add(rows),
        array(5000, 32),
        array(90000, dtype=jnp.int32),
        array(90000, 32),
    ),
    "gemv": (lambda x, w, v: (x @ w, v @ x.T), array(2, 1024), array(1024, 2048), array(2048, 1024)),
    "gemm": (
        lambda x, w: jax.nn.gelu(x @ w),
        array(512, 256, dtype=jnp.bfloat16),
        array(256, 384, dtype=jnp.bfloat16),
    ),
    "gemm_integer": (jnp.matmul, array(128, 96, dtype=jnp.int32), array(96, 160, dtype=jnp.int32)),
    "flash_attention": (jax.value_and_grad(attention, (0, 1, 2)), HEADS, HEADS, HEADS),
}
# JAX's sorts all compare plain keys, and so become radix sorts.
MERGE_SORT = """by_sine {
  a = f32[] parameter(0)  b = f32[] parameter(1)  x = f32[] sine(a)  y = f32[] sine(b)
  d = f32[] subtract(x, y)  zero = f32[] constant(0)  ROOT less = pred[] compare(d, zero), direction=LT
}
ENTRY main { x = f32[6000] parameter(0)  ROOT y = f32[6000] sort(x), dimensions={0}, to_apply=by_sine }"""


def main(size, folder):
    folder.mkdir(exist_ok=True)
    benchmarks = {name: build(size, blank=True) for name, build in PROGRAMS.items()}
    families = {f"family_{name}": (function, arguments) for name, (function, *arguments) in FAMILIES.items()}
    for name, (function, arguments) in (benchmarks | families).items():
        # The lowering for a TPU holds XLA's own ops, where that for a CPU calls LAPACK.
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
        (folder / f"{name}.mlir").write_text(lowered.as_text())
    (folder / "family_sort_merge.mlir").write_text(MERGE_SORT)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
