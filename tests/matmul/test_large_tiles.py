"""The matrix-unit GEMM's means for large products: bulk copies, persistent blocks, odd widths and line sums.

Bulk copies run only on a Hopper GPU. Elsewhere they are compiled, and launched on a stand-in for CUDA.
"""

import ctypes
import dataclasses
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint32, c_uint64, c_void_p

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import TARGETS, device_of, normal, run
from triton.backends.nvidia.compiler import get_ptxas

from hlocc import api, driver
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.select import bulk_tiling, cost, gemm, tiling
from hlocc.native.language import Words
from hlocc.options import Options
from hlocc.program import encoding
from hlocc.program.thunks import FIRST_PARAMETER
from hlocc.runtime import commands
from hlocc.runtime.branches import narrow_kernels
from hlocc.runtime.device import native_library
from hlocc.runtime.executor import records, runner
from hlocc.targets import parse_target
from hlocc.toolchain.resources import kernel_resources

BF16 = ml_dtypes.bfloat16
HOPPER = parse_target("sm_90")
RESERVED_LDS_BYTES = 1024  # for each block, which a kernel's figure counts and the chip's does not
on_hopper = pytest.mark.skipif("sm_90" not in TARGETS, reason="needs a Hopper GPU")


def masked_with_sums(y, bias, other):
    masked = jnp.where(other > 0, y, 0)
    return masked, masked.astype(np.float32).reshape(-1, y.shape[-1]).sum(0)


def shifted_with_sums(y, bias, other):
    """Rows past the edge are not zero here."""
    shifted = y + bias - 1
    return shifted, shifted.astype(np.float32).reshape(-1, y.shape[-1]).sum(0)


def both_sides_of_an_activation(y, bias, other):
    hidden = jnp.maximum(y + bias, 0)
    return y + bias, hidden @ jnp.eye(y.shape[-1], 8, dtype=y.dtype)


EPILOGUES = (
    lambda y, bias, other: y,
    shifted_with_sums,
    lambda y, bias, other: jnp.maximum(y + bias, 0) * other[..., :1] - other,
    masked_with_sums,
    lambda y, bias, other: y.mT,
    lambda y, bias, other: (y - other).mT,
    both_sides_of_an_activation,
)


class Case:
    """A product of small integers, whose sums are exact in any order and in every type, and a few NaNs and infinities.

    Its sides are 8 times a number in these ranges.
    """

    def __init__(self, seed, sides, terms):
        rng = self.rng = np.random.default_rng(seed)
        self.dtype = (BF16, np.float32, np.float16)[seed % 3]
        self.epilogue = EPILOGUES[seed % len(EPILOGUES)]
        self.transposed = rng.random(2) < 0.5
        self.form = rng.choice(["plain", "batched", "stacked"], p=[0.6, 0.2, 0.2])
        m, n, k = (8 * int(rng.integers(*limits)) for limits in (sides, sides, terms))
        batch = (2,) if self.form == "batched" else ()
        x = self.sparse(*batch, *((k, m) if self.transposed[0] else (m, k)))
        w = self.sparse(
            *((3,) if self.form == "stacked" else batch), *((n, k) if self.transposed[1] else (k, n))
        )
        w.flat[rng.integers(w.size, size=3)] = np.nan, np.inf, -np.inf
        self.args = x, w, np.int32(rng.integers(3)), self.sparse(n), self.sparse(*batch, m, n)

    def sparse(self, *dims):
        return self.rng.choice([-1, 0, 1], dims, p=[0.1, 0.8, 0.1]).astype(self.dtype)

    def function(self, x, w, layer, bias, other):
        w = w[layer] if self.form == "stacked" else w
        x, w = (each.mT if is_transposed else each for each, is_transposed in zip((x, w), self.transposed))
        return self.epilogue(x @ w, bias, other)

    def compilation(self, target, monkeypatch):
        """With the longest epilogue, and so few compute units that a persistent block takes several tiles."""
        monkeypatch.setattr(gemm.GemmSelector, "_fused_seconds", lambda *_: 0)
        lowered = jax.jit(self.function, keep_unused=True).lower(*self.args)
        small = dataclasses.replace(parse_target(target), compute_units=3)
        return driver.Compilation(parse(lowered.as_text()), small, Options(libraries=False))

    def with_bulk_copies(self, monkeypatch):
        """In any of the tilings. Most are split, and few persistent or tall, so one such kind comes first."""
        best_first = bulk_tiling.timed_tilings
        kinds = lambda t: t.is_persistent, lambda t: t.rows > t.columns, lambda t: t.split_k == 1, bool
        is_wanted = kinds[self.rng.integers(len(kinds))]

        def shuffled(*args):
            timed = best_first(*args)
            timed = [timed[n] for n in self.rng.permutation(len(timed))]
            return sorted(timed, key=lambda each: not is_wanted(each.plan))

        monkeypatch.setattr(bulk_tiling, "timed_tilings", shuffled)
        monkeypatch.setattr(bulk_tiling, "_repays", lambda *_: True)
        monkeypatch.setattr(cost, "generated_seconds", lambda *_: 1)  # which repays any transpose in front
        return self.compilation("sm_90", monkeypatch)

    def check(self, compilation):
        self.compare(
            api.Executable([compilation.program])(*self.args, device=device_of(compilation.target.name))
        )

    def compare(self, results):
        expected = jax.tree.leaves(jax.jit(self.function)(*self.args))
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(ours, np.float32), np.asarray(theirs, np.float32))


def matmuls(compilation):
    computations = compilation.optimized.computations()
    return [x.op for c in computations for x in c.instructions if x.opcode == "matmul"]


def seeds(count, quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in range(count)]


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "cpu"])
@pytest.mark.parametrize("seed", seeds(14, quick={8}))
def test_random_products_through_pointers(seed, target, monkeypatch):
    case = Case(seed, sides=(5, 14), terms=(3, 12))
    plan = MatrixUnit(
        **({"rows": 48, "columns": 32} if seed % 3 == 1 else {"rows": 32, "columns": 48}),
        **{"depth": 32, "warps": 2, "stages": 2},
        split_k=2 if seed % len(EPILOGUES) == 0 else 1,
        is_persistent=seed % 2 == 0,
        finished_columns=16 if seed % 4 < 2 else 0,
    )
    monkeypatch.setattr(tiling, "matrix_unit_tilings", lambda *_: [plan])
    case.check(case.compilation(target, monkeypatch))


@on_hopper
@pytest.mark.parametrize("seed", range(42))
def test_random_products_by_bulk_copies(seed, monkeypatch):
    case = Case(seed, sides=(17, 90), terms=(17, 200))
    compilation = case.with_bulk_copies(monkeypatch)
    assert any(kernel.tensor_maps for kernel in compilation.kernels)
    case.check(compilation)


def gradient_of_stacked_weights(x, i):
    def loss(layers):
        return lax.scan(lambda h, w: (jnp.maximum(h @ w, 0), None), x[0], layers)[0].astype(np.float32).sum()

    return jax.grad(loss)(x[:, :256] / 16)


VIEWS = {
    "interleaved batch": lambda x, i: jnp.einsum("bmhk,bnhk->bhmn", *[x.reshape(3, 400, 4, 64)] * 2),
    "window of rows": lambda x, i: lax.dynamic_slice_in_dim(x[0], i, 200) @ x[1].T,
    "gathered matrices": lambda x, i: x[:2] @ x[jnp.stack([i % 3, i])].mT,
    "gradient of a scan": gradient_of_stacked_weights,
}


@on_hopper
@pytest.mark.parametrize("view", VIEWS)
def test_bulk_copies_of_views(view, monkeypatch):
    monkeypatch.setattr(bulk_tiling, "_repays", lambda *_: True)
    args = normal(3, 400, 256, dtype=BF16), np.int32(37)
    lowered = jax.jit(VIEWS[view], keep_unused=True).lower(*args)
    compilation = driver.Compilation(parse(lowered.as_text()), HOPPER, Options(libraries=False))
    assert all(matmul.plan.copies_in_bulk for matmul in matmuls(compilation))
    (ours,) = api.Executable([compilation.program])(*args)
    ours, theirs = (np.asarray(x, np.float32) for x in (ours, lowered.compile()(*args)))
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)


@on_hopper
@pytest.mark.parametrize("spec", ["mk,nk->mn", "mk,kn->mn"])
def test_tf32_is_rounded_without_bias_and_keeps_special_values(spec):
    x = np.random.default_rng(0).uniform(1, 1000, (2048, 2048)).astype(np.float32)
    x[0, 0], x[1, 1] = np.nan, np.inf
    x.view(np.uint32)[2:4, 2] = 0x7F800001, 0x7FFFFFFF  # NaNs that truncation or a carry would lose
    identity = np.eye(2048, dtype=np.float32)
    lowered = jax.jit(lambda x, y: jnp.einsum(spec, x, y)).lower(x, identity)
    (y,) = run(lowered, (x, identity), "sm_90", libraries=False)
    assert np.isnan(y[[0, 2, 3]]).all() and y[1, 1] == np.inf
    errors = y[4:].astype(float) / x[4:] - 1
    assert abs(errors).max() <= 2**-11 and abs(errors.mean()) < 2**-16


@on_hopper
@pytest.mark.parametrize("factor", [1, 1 + 2**-7])
def test_an_epilogue_rounds_any_bf16_and_takes_its_tanh(factor, monkeypatch):
    """Each scaled value has two readers, so it is rounded."""

    def function(x, w, every):
        scaled = x @ w * every
        return jnp.where(abs(scaled) < 100, jnp.tanh(scaled), scaled)

    monkeypatch.setattr(bulk_tiling, "_repays", lambda *_: True)
    monkeypatch.setattr(gemm.GemmSelector, "_fused_seconds", lambda *_: 0)
    every = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(256, 256)
    args = np.eye(256, dtype=BF16), np.full((256, 256), factor, BF16), every
    module = parse(jax.jit(function).lower(*args).as_text())
    compilation = driver.Compilation(module, HOPPER, Options(libraries=False))
    assert [matmul.plan.finishes_in_bulk for matmul in matmuls(compilation) if matmul.epilogue] == [True]
    (ours,) = api.Executable([compilation.program])(*args)
    with np.errstate(all="ignore"):
        ours, scaled = np.asarray(ours, np.float32), (every * BF16(factor)).astype(np.float32)
        is_small = abs(scaled) < 100
    np.testing.assert_array_equal(ours[~is_small], scaled[~is_small])
    np.testing.assert_allclose(ours[is_small], np.tanh(scaled[is_small]), rtol=2**-8 + 2**-10)
    assert (np.signbit(ours) == np.signbit(scaled))[is_small].all()


@pytest.mark.parametrize("seed", seeds(21, quick={3}))
def test_a_kernel_takes_the_parameters_that_it_is_given_and_runs_unhindered(seed, monkeypatch, tmp_path):
    compilation = Case(seed, sides=(17, 90), terms=(17, 200)).with_bulk_copies(monkeypatch)
    monkeypatch.setattr(compilation, "_listings", True)
    program = compilation.program
    launches = [(x, program.kernels[x.kernel]) for x in program.thunks if hasattr(x, "kernel")]
    thunk, kernel = next((thunk, kernel) for thunk, kernel in launches if kernel.tensor_maps)
    widths = {"map": "8", "i": "32", "q": "64", "Q": "64"}
    given = ["64"] * len(thunk.arguments) + [widths[kind] for kind, _ in kernel.scalars]
    assert re.findall(r"^\s*\.param (?:\.align 64 )?\.[bu](\d+)", kernel.assembly, re.MULTILINE) == given
    used = kernel_resources(kernel, HOPPER)
    plan = matmuls(compilation)[0].plan
    blocks = 2 if plan.registers or plan.warps == 4 else 1
    assert not used.scratch_bytes and blocks * used.lds_bytes <= HOPPER.lds_bytes + RESERVED_LDS_BYTES
    (source := tmp_path / "kernel.ptx").write_text(kernel.assembly)
    command = [get_ptxas(HOPPER.capability).path, "-arch=sm_90a", source, "-o", tmp_path / "kernel.cubin"]
    assert "serialized" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def matrices_seen_by_launch(program, arrays):
    """Makes a program's last launch on a stand-in for CUDA, and gives what its tensor maps describe."""
    encoded, seen, thunk = {}, [], program.thunks[-1]

    @CFUNCTYPE(c_int, c_void_p, c_int, c_int, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2)
    def encode(place, element, rank, address, dims, strides, box, steps):
        is_valid = element == 6 and not (place % 64 or address % 16) and steps[:rank] == [1] * rank
        first = np.ctypeslib.as_array(ctypes.cast(address, POINTER(ctypes.c_uint16)), (1,)).view(np.float16)
        encoded[place] = np.lib.stride_tricks.as_strided(first, dims[:rank], [2, *strides[: rank - 1]]).T
        return 0 if is_valid and 2 * box[0] <= 128 else 1

    @CFUNCTYPE(c_int, c_void_p, *[c_int] * 7, c_void_p, POINTER(c_void_p))
    def launch(*arguments):
        count = len(thunk.arguments) + len(program.kernels[thunk.kernel].scalars)
        seen.extend(encoded[place] for place in arguments[-1][:count] if place in encoded)
        return 0

    functions = {"encode_tensor_map": encode, "launch": launch, "activate": CFUNCTYPE(c_int)(lambda: 0)}
    addresses = {name: ctypes.cast(function, c_void_p).value for name, function in functions.items()}
    machine = records.Machine.new(gpu=records.Gpu.new(mutex=Words.new([0] * 16), **addresses))
    code = commands.Encoder(program, call_number=lambda _: 0).encode([thunk], graphs=False)
    plan = records.Plan.new(
        machine=machine,
        code=Words.new(code),
        length=len(code),
        functions=Words.new([0] * len(program.kernels)),
    )
    bases = Words.new([0] * FIRST_PARAMETER + [array.ctypes.data for array in arrays] + [0])
    assert native_library().function(runner.queue)(plan.address, bases.address, 0, 0) == 0
    return seen


def test_a_stored_program_describes_its_arrays_to_the_copy_engine(monkeypatch):
    def function(x, stack, layer):
        return x[8:, 16:].T @ stack[layer]

    monkeypatch.setattr(bulk_tiling, "_repays", lambda *_: True)
    rng = np.random.default_rng(0)
    x, stack = (rng.standard_normal(dims).astype(np.float16) for dims in ((208, 160), (3, 200, 136)))
    arrays = x, stack, np.array(1, np.uint32)
    module = parse(jax.jit(function).lower(*arrays).as_text())
    program = driver.Compilation(module, HOPPER, Options(libraries=False)).program
    result = rng.standard_normal((144, 136)).astype(np.float16)
    stored = encoding.decode(*encoding.encode(program))
    left, right, written = matrices_seen_by_launch(stored, (*arrays, result))
    np.testing.assert_array_equal(left, x[8:, 16:])
    np.testing.assert_array_equal(right, stack)
    np.testing.assert_array_equal(written, result)


def chosen(function, *shapes, dtype=BF16, target="sm_90", **options):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(dims, dtype) for dims in shapes))
    options = Options(libraries=False, **options)
    return matmuls(driver.Compilation(parse(lowered.as_text()), parse_target(target), options))


@pytest.mark.parametrize(
    "side, options, is_bulk",
    [
        (4096, {}, True),
        (512, {}, False),
        (4096, {"target": "sm_80"}, False),
        (4096, {"target": "gfx942"}, False),
        (4096, {"disable_passes": ("bulk-copies",)}, False),
    ],
)
def test_only_large_products_on_hopper_take_bulk_copies(side, options, is_bulk):
    (matmul,) = chosen(jnp.matmul, (side, side), (side, side), **options)
    assert matmul.plan.copies_in_bulk == is_bulk


@pytest.mark.parametrize(
    "dtype, activation", [(BF16, jax.nn.relu), (BF16, jax.nn.gelu), (np.float32, jax.nn.gelu)]
)
def test_a_gradient_in_a_scan_sums_its_bias_in_the_epilogue(dtype, activation):
    def loss(layers, x):
        def layer(x, weights):
            up, bias, down = weights
            return x + activation(x @ up + bias) @ down, None

        return lax.scan(jax.checkpoint(layer), x, layers)[0].astype(np.float32).sum()

    def gradient(up, bias, down, x):
        return jax.grad(loss)((up, bias, down), x)

    found = chosen(gradient, (4, 1024, 3072), (4, 3072), (4, 3072, 1024), (8192, 1024), dtype=dtype)
    assert [matmul.plan.copies_in_bulk for matmul in found if matmul.has_line_sums] == [True]


@pytest.mark.parametrize("has_company", [False, True])
def test_a_weights_gradient_is_not_split_if_another_product_can_run_beside_it(has_company):
    def gradients(x, dy, w):
        return x.T @ dy, dy @ w.T if has_company else None

    lowered = jax.jit(gradients).lower(
        *(jax.ShapeDtypeStruct(x, BF16) for x in [(8192, 768), (8192, 3072), (768, 3072)])
    )
    compilation = driver.Compilation(parse(lowered.as_text()), HOPPER, Options(libraries=False))
    assert all(matmul.plan.split_k == 1 for matmul in matmuls(compilation)) == has_company
    assert len(narrow_kernels(compilation.program)) == has_company


@pytest.mark.parametrize("epilogue", [masked_with_sums, shifted_with_sums])
def test_the_interpreter_gives_line_sums_their_meaning(epilogue, monkeypatch):
    case = Case(0, sides=(20, 30), terms=(3, 6))
    case.epilogue = epilogue
    compilation = case.compilation("gfx942", monkeypatch)
    assert [matmul.has_line_sums for matmul in matmuls(compilation)] == [True]
    case.compare(interpret(compilation.optimized, case.args))
