"""The bindings of hipSOLVER and hipBLAS, against a stand-in that has their C prototypes and computes with LAPACK."""

import ctypes
from ctypes import POINTER, c_int, c_void_p
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.linalg import get_blas_funcs, get_lapack_funcs
from support import normal

import hlocc
from hlocc import api, driver, pipeline, toolchain
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir.printer import print_module
from hlocc.kernels.linalg import vendor
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.runtime import devices, libraries
from hlocc.runtime.libraries import solver
from hlocc.targets import parse_target

TARGET = parse_target("gfx942")
TYPES = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}
IS_LOWER, IS_RIGHT, IS_UNIT = {121: 0, 122: 1}, {141: 0, 142: 1}, {131: 0, 132: 1}
TRANSPOSITIONS, WITH_VECTORS, INVALID_VALUE = {111: 0, 112: 1, 113: 2}, 202, 3
# After the handle, of the routine and of its _bufferSize: i is an int, and p a pointer to the device's memory.
PROTOTYPES = {
    "potrf": ("iipipip", "iipi"),
    "getrf": ("iipippp", "iipi"),
    "geqrf": ("iipippip", "iipi"),
    "orgqr": ("iiipippip", "iiipip"),
    "syevd": ("iiipippip", "iiipip"),
}
COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}


class StandIn:
    """Its functions are C function pointers, so arguments cross the same ABI as with the libraries."""

    _name = "stand-in"

    def __init__(self, device, error=0.0, workspace=100):
        self.device, self.error, self.workspace = device, error, workspace
        self.streams, self.violations, self.calls = {}, [], []
        for prefix in ("hipsolverDn", "hipblas"):
            self.export(prefix + "Create", self.create, POINTER(c_void_p))
            self.export(prefix + "SetStream", self.set_stream, c_void_p, c_void_p)
        for letter, dtype in TYPES.items():
            self.export(f"hipblas{letter}trsm", partial(self.queue, "trsm", dtype), *types("iiiiiippipi"))
            for routine, (own, of_size) in PROTOTYPES.items():
                name = (
                    "hipsolverDn"
                    + letter
                    + (COMPLEX_NAMES.get(routine, routine) if letter in "CZ" else routine)
                )
                self.export(name, partial(self.queue, routine, dtype), *types(own))
                self.export(name + "_bufferSize", self.size, *types(of_size), POINTER(c_int))

    def export(self, name, function, *arguments):
        def guarded(*args):
            try:
                function(*args)
            except Exception as violation:
                self.violations.append((name, violation))
                return INVALID_VALUE
            return 0

        setattr(self, name, ctypes.CFUNCTYPE(c_int, *arguments)(guarded))

    def create(self, place):
        place[0] = (1 << 40) + 8 * len(self.streams)
        self.streams[place[0]] = None

    def set_stream(self, handle, stream):
        assert handle in self.streams
        self.streams[handle] = stream

    def size(self, handle, *args):
        assert handle in self.streams
        args[-1][0] = self.workspace

    def queue(self, routine, dtype, handle, *args):
        self.device.driver.library.synchronous_call()  # which no graph may hold
        self.calls.append(routine)
        self.device.driver.library.launch_work(
            self.streams[handle], lambda: getattr(self, routine)(dtype, *args)
        )

    def load(self, address, dtype, rows, columns=1):
        return (
            self.device.read(address, rows * columns * np.dtype(dtype).itemsize)
            .view(dtype)
            .reshape(columns, rows)
            .T
        )

    def store(self, address, values):
        values = np.ascontiguousarray(values.T + self.error if values.dtype.kind != "i" else values)
        self.device.write(address, values.ctypes.data, values.nbytes)

    def finish(self, work, lwork, info, status, *results):
        assert lwork >= self.workspace
        for address, values in (work, np.full(lwork, -1, np.int8)), (info, np.int32([status])), *results:
            self.store(address, values)

    def potrf(self, dtype, uplo, n, a, lda, work, lwork, info):
        factor, status = lapack("potrf", dtype)(
            self.load(a, dtype, lda, n), lower=IS_LOWER[uplo], clean=False
        )
        self.finish(work, lwork, info, status, (a, factor))

    def getrf(self, dtype, m, n, a, lda, work, pivots, info):
        factors, rows, status = lapack("getrf", dtype)(self.load(a, dtype, lda, n)[:m])
        self.finish(work, self.workspace, info, status, (a, factors), (pivots, rows.astype(np.int32) + 1))

    def geqrf(self, dtype, m, n, a, lda, tau, work, lwork, info):
        packed, taus, _, status = lapack("geqrf", dtype)(self.load(a, dtype, lda, n)[:m])
        self.finish(work, lwork, info, status, (a, packed), (tau, taus))

    def orgqr(self, dtype, m, n, k, a, lda, tau, work, lwork, info):
        q, _, status = lapack("orgqr", dtype)(self.load(a, dtype, lda, n)[:m], self.load(tau, dtype, k)[:, 0])
        self.finish(work, lwork, info, status, (a, q))

    def syevd(self, dtype, jobz, uplo, n, a, lda, w, work, lwork, info):
        matrix = self.load(a, dtype, lda, n)
        assert jobz == WITH_VECTORS and np.isfinite(matrix).all()
        values, vectors = np.linalg.eigh(matrix, "UL"[IS_LOWER[uplo]])
        self.finish(work, lwork, info, 0, (a, vectors), (w, values))

    def trsm(self, dtype, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        [scale] = np.frombuffer(ctypes.string_at(alpha, np.dtype(dtype).itemsize), dtype)
        matrices = self.load(a, dtype, lda, n if IS_RIGHT[side] else m), self.load(b, dtype, ldb, n)
        flags = IS_RIGHT[side], IS_LOWER[uplo], TRANSPOSITIONS[trans], IS_UNIT[diag]
        self.store(b, get_blas_funcs("trsm", dtype=dtype)(scale, *matrices, *flags))

    def ask(self, library, question):
        return libraries.answer(library, question, TARGET, self.device) if library == "solver" else REFUSAL


REFUSAL = {"supported": False}


def types(letters):
    return c_void_p, *({"i": c_int, "p": c_void_p}[letter] for letter in letters)


def lapack(name, dtype):
    return get_lapack_funcs(name, dtype=dtype)


@pytest.fixture
def install(monkeypatch):
    """Each call is like a new process on a machine with that library, which is given matrices of any size."""
    device = devices.device_for(TARGET, "emulator")
    toolchain.open_cache().clear()
    monkeypatch.setattr(vendor, "MIN_BYTES", dict.fromkeys(vendor.MIN_BYTES, 0))
    monkeypatch.setattr(vendor, "MIN_COMPLEX_SIZE", 0)

    def with_library(**behaviour):
        library = StandIn(device, **behaviour)
        monkeypatch.setattr(solver, "open_library", lambda *_: library)
        monkeypatch.setattr(device, "_shared", {})
        return library

    with jax.enable_x64():
        yield with_library


def matrices(dtype, *dims):
    x = normal(*dims) + 1j * normal(*dims, seed=1)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def positive(dtype, batch=2):
    x = matrices(dtype, batch, 36, 36)
    return x @ x.conj().mT / 36 + 4 * np.eye(36, dtype=dtype)


def compiled(library, function, *args):
    module = parse(jax.jit(function).trace(*args).lower(lowering_platforms=("rocm",)).as_text())
    return api.Executable([driver.Compilation(module, TARGET, Options(), library).program])


def assert_equal_to_xla(results, function, args):
    for ours, theirs in zip(results, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, atol=2e-4)


def check(library, function, *args):
    executable = compiled(library, function, *args)
    library.calls.clear()
    assert_equal_to_xla(executable(*args, device="emulator"), function, args)
    assert not library.violations
    return executable


def solves(a, b):
    return (
        lax.linalg.triangular_solve(a, b, left_side=True, lower=True, transpose_a=True, conjugate_a=True),
        lax.linalg.triangular_solve(a / 4, b.mT, unit_diagonal=True),
    )


def rebuilt_from_eigh(a):
    vectors, values = lax.linalg.eigh(a, lower=False, symmetrize_input=False)
    return values / values.sum(-1, keepdims=True), vectors * values[:, None] @ vectors.conj().mT


def with_failures(dtype):
    a = positive(dtype, batch=3)
    a[1, -1, -1], a[2, 1, 1] = -1, np.nan
    return a


CASES = {
    "potrf": (jnp.linalg.cholesky, lambda dtype: [with_failures(dtype)]),
    "getrf": (lax.linalg.lu, lambda dtype: [matrices(dtype, 2, 40, 34)]),
    "orgqr": (jnp.linalg.qr, lambda dtype: [matrices(dtype, 2, 40, 34)]),
    "syevd": (rebuilt_from_eigh, lambda dtype: [np.triu(with_failures(np.finfo(dtype).dtype.type))]),
    "trsm": (
        solves,
        lambda dtype: [positive(dtype), matrices(dtype, 2, 36, 3 if dtype is np.complex64 else 1)],
    ),
}


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("routine", CASES)
def test_a_routine_and_its_op_mean_what_xla_computes(routine, dtype, install):
    library, (function, make_args) = install(), CASES[routine]
    args = make_args(dtype)
    check(library, function, *args)
    assert routine in library.calls
    text = jax.jit(function).lower(*args).as_text()
    printed = print_module(pipeline.optimize(parse(text), Context(TARGET, Options(), library)))
    assert "solver-call" in printed
    results = interpret(
        parse(printed), [x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x for x in args]
    )
    expected = jax.tree.leaves(jax.eval_shape(function, *args))
    assert_equal_to_xla(
        [np.ascontiguousarray(x).view(y.dtype).reshape(y.shape) for x, y in zip(results, expected)],
        function,
        args,
    )


@pytest.mark.slow
def test_calls_in_a_scan_under_grad_are_made_on_every_run(install):
    def step(total, a):
        factor = jnp.linalg.cholesky(a)
        whitened = jax.scipy.linalg.solve_triangular(factor, jnp.ones(len(a)), lower=True)
        return total + jnp.log(factor.diagonal()).sum() + whitened @ whitened / 2, None

    library, a = install(), positive(np.float64)
    executable = check(library, jax.grad(lambda stack: lax.scan(step, 0.0, stack)[0]), a)
    calls = list(library.calls)
    for _ in range(3):
        results = executable(a, device="emulator")
    inverse = np.linalg.inv(a)
    weights = inverse.sum(-1, keepdims=True)
    np.testing.assert_allclose(np.asarray(results[0]), (inverse - weights @ weights.mT) / 2, atol=1e-12)
    assert {"potrf", "trsm"} == set(calls) and library.calls == 4 * calls and not library.violations


def test_a_library_that_computes_wrongly_is_replaced(install):
    with pytest.warns(UserWarning, match="hipSOLVER failed hlocc's check on gfx942.*wrong f32 potrf"):
        check(library := install(error=0.5), jnp.linalg.cholesky, positive(np.float32))
    assert not library.calls


def test_a_program_is_refused_by_a_library_that_needs_more_workspace(install):
    executable = compiled(install(), jnp.linalg.cholesky, a := positive(np.float32))
    install(workspace=200)
    with pytest.raises(hlocc.Error, match=r"hipSOLVER needs more workspace for potrf.*compile it again"):
        executable(a, device="emulator")
