"""Calibration on small Triton kernels, whose layouts are proven on AMD hardware."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from gpu_kernels import emulate, triton_kernel

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]  # Triton 3.9 refuses gfx1030
TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "i8": np.int8,
    "i32": np.int32,
    "i64": np.int64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def _slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


@triton.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        right = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def _matmuls():
    bytes_of = {
        "gfx942": ["fp8e4b8", "fp8e5b16"],
        "gfx950": ["fp8e4nv", "fp8e5"],
        "gfx1201": ["fp8e4nv", "fp8e5"],
    }
    for chip in CHIPS:
        is_cdna = chip.startswith("gfx9")
        for kind in ["bf16", "fp16", "i8", "fp32", *["fp64"] * is_cdna, *bytes_of.get(chip, [])]:
            for side in (32, 16) if is_cdna and kind != "fp64" else (16,):
                is_quick = kind == "bf16" and (chip, side) in (
                    ("gfx950", 32),
                    ("gfx1100", 16),
                    ("gfx1201", 16),
                )
                yield _slow_unless(is_quick, chip, kind, side, (80, 48, 176))
        yield _slow_unless(False, chip, "fp16", 16, (67, 37, 71))


@pytest.mark.parametrize(("chip", "kind", "side", "sizes"), list(_matmuls()))
def test_matmul(chip, kind, side, sizes):
    """Small integers are exact in every type, so any misplaced element shows."""
    m, n, k = sizes
    result = {"i8": "i32", "fp64": "fp64"}.get(kind, "fp32")
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (m, k)), rng.integers(-4, 5, (k, n))
    tiles = {"BM": 64, "BN": 32, "BK": 128 if "fp8" in kind else 32}
    kernel = triton_kernel(
        chip, matmul, [f"*{t}" for t in (kind, kind, result)], sizes, tiles, 2, matrix_instr_nonkdim=side
    )
    if kind != "fp32" or chip.startswith("gfx9"):
        assert "v_mfma" in kernel.assembly or "v_wmma" in kernel.assembly
    arrays = [a.astype(TYPES[kind]), b.astype(TYPES[kind]), np.zeros((m, n), TYPES[result])]
    for order in ("together", "forward", "reverse"):
        np.testing.assert_array_equal(emulate(chip, kernel, arrays, (2, 2, 1), order)[2], a @ b)


@triton.jit
def chain(a, b, c, d, M: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr):
    """(a @ b.T) @ c, which takes one product's result as the next one's factor."""
    wide, square = (
        tl.arange(0, M)[:, None] * N + tl.arange(0, N),
        tl.arange(0, N)[:, None] * N + tl.arange(0, N),
    )
    kind = d.dtype.element_ty
    first = tl.dot(tl.load(a + wide), tl.load(b + square).T, input_precision=PRECISION, out_dtype=kind)
    second = tl.dot(
        first.to(c.dtype.element_ty), tl.load(c + square), input_precision=PRECISION, out_dtype=kind
    )
    tl.store(d + wide, second)


@pytest.mark.parametrize(
    ("chip", "kind", "result", "rows", "precision"),
    [(chip, "fp16", result, 64, "ieee") for chip in ["gfx908", *CHIPS] for result in ("fp32", "fp16")]
    + [(chip, "fp16", "fp32", 4, "ieee") for chip in ("gfx90a", "gfx942")]
    + [("gfx908", "bf16", "fp32", 64, "ieee"), ("gfx942", "fp32", "fp32", 64, "tf32")],
)
@pytest.mark.slow
def test_chained_products(chip, kind, result, rows, precision):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-1, 2, (height, 64)) for height in (rows, 64, 64))
    constants = {"M": rows, "N": 64, "PRECISION": precision}
    kernel = triton_kernel(chip, chain, [f"*{t}" for t in (kind, kind, kind, result)], [], constants, 2)
    arrays = [*(x.astype(TYPES[kind]) for x in (a, b, c)), np.zeros(a.shape, TYPES[result])]
    np.testing.assert_array_equal(emulate(chip, kernel, arrays)[3], a @ b.T @ c)


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + tl.program_id(0) * n + columns, weights / tl.sum(weights, 0), columns < n)


@pytest.mark.parametrize("kind", ["fp32", _slow_unless(False, "fp16"), _slow_unless(False, "bf16")])
@pytest.mark.parametrize("chip", [_slow_unless(chip in ("gfx942", "gfx1100"), chip) for chip in CHIPS])
def test_softmax(chip, kind):
    x = np.random.default_rng(0).normal(size=(5, 1001)).astype(TYPES[kind])
    kernel = triton_kernel(chip, softmax, [f"*{kind}", "*fp32"], [1001], {"BLOCK": 1024})
    weights = np.exp(x.astype(np.float64))
    actual = emulate(chip, kernel, [x, np.zeros(x.shape, np.float32)], (5, 1, 1))[1]
    np.testing.assert_allclose(actual, weights / weights.sum(axis=1, keepdims=True), rtol=2e-6)


@triton.jit
def scan_and_sort(x, down, across, ordered, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    cells = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(x + cells)
    tl.store(down + cells, tl.cumsum(tile, 0))
    tl.store(across + cells, tl.cumsum(tile, 1, reverse=True))
    tl.store(ordered + cells, tl.sort(tile))


@pytest.mark.parametrize("kind", ["i32", "i64", "i8", "fp16", "fp64"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.slow
def test_scan_and_sort(chip, kind):
    x = np.random.default_rng(0).integers(-9, 9, (8, 128)).astype(TYPES[kind])
    kernel = triton_kernel(chip, scan_and_sort, [f"*{kind}"] * 4, [], {"ROWS": 8, "COLUMNS": 128})
    _, down, across, ordered = emulate(chip, kernel, [x] * 4)
    np.testing.assert_array_equal(down, x.cumsum(0, x.dtype))
    np.testing.assert_array_equal(across, x[:, ::-1].cumsum(1, x.dtype)[:, ::-1])
    np.testing.assert_array_equal(ordered, np.sort(x))


@triton.jit
def convert(x, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)).to(y.dtype.element_ty))


@pytest.mark.parametrize("wide", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("chip", "narrow"),
    [("gfx942", "fp8e4b8"), ("gfx942", "fp8e5b16")]
    + [(chip, kind) for chip in ("gfx950", "gfx1100", "gfx1201") for kind in ("fp8e4nv", "fp8e5")],
)
@pytest.mark.slow
def test_byte_floats(chip, narrow, wide):
    x = np.random.default_rng(0).normal(0, 20, 1024).astype(np.float32).astype(TYPES[wide])
    x = np.where(abs(x) < 0.1, 1, x).astype(x.dtype)  # Triton's software routines differ on denormals
    rounded = x.astype(np.float32).astype(TYPES[narrow])
    if (chip, narrow) != ("gfx1100", "fp8e5"):  # that routine rounds ties away from zero
        kernel = triton_kernel(chip, convert, [f"*{wide}", f"*{narrow}"], [], {"BLOCK": 1024}, 2)
        np.testing.assert_array_equal(emulate(chip, kernel, [x, np.zeros_like(rounded)])[1], rounded)
    kernel = triton_kernel(chip, convert, [f"*{narrow}", f"*{wide}"], [], {"BLOCK": 1024}, 2)
    np.testing.assert_array_equal(
        emulate(chip, kernel, [rounded, x])[1], rounded.astype(np.float32).astype(x.dtype)
    )


@triton.jit
def accumulate(x, places, sums, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(sums + tl.load(places + cells), tl.load(x + cells), sem="relaxed")


@pytest.mark.parametrize("kind", ["fp32", "fp16", "bf16", "fp64", "i32", "i64"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.slow
def test_atomic_add(chip, kind):
    rng = np.random.default_rng(0)
    x, places = rng.integers(-2, 3, 768), rng.integers(0, 14, 768, np.int32)
    kernel = triton_kernel(chip, accumulate, [f"*{kind}", "*i32", f"*{kind}"], [], {"BLOCK": 256})
    sums = emulate(chip, kernel, [x.astype(TYPES[kind]), places, np.zeros(14, TYPES[kind])], (3, 1, 1))[2]
    np.testing.assert_array_equal(sums.astype(np.float64), np.bincount(places, x))


@pytest.mark.parametrize(("chip", "expected"), [("gfx90a", 0), ("gfx942", 2.0**-15)])
def test_only_the_mi200_flushes_denormal_factors(chip, expected):
    kernel = triton_kernel(
        chip, matmul, ["*fp16", "*fp16", "*fp32"], [32] * 3, {"BM": 32, "BN": 32, "BK": 32}
    )
    tiny, ones = np.full((32, 32), 2.0**-20, np.float16), np.ones((32, 32), np.float16)
    *_, product = emulate(chip, kernel, [tiny, ones, np.ones((32, 32), np.float32)])
    np.testing.assert_array_equal(product, expected)
