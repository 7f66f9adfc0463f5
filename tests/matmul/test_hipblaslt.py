"""The hipBLASLt bindings, against a stand-in that enforces what the library's header documents."""

import ctypes
from ctypes import POINTER, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import jax
import ml_dtypes
import numpy as np
import pytest
from support import STORED, normal

import hlocc
from hlocc import api, driver, toolchain
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.runtime import devices, libraries, rocm
from hlocc.runtime.libraries import blas_lt
from hlocc.targets import parse_target

TARGET = parse_target("gfx942")
TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
OP_N, OP_T, INVALID_VALUE = 111, 112, 3
ALGORITHM = 0x5EED
SET = (c_void_p, c_int, c_void_p, c_size_t)
PROTOTYPES = {
    "Create": (POINTER(c_void_p),),
    "GetVersion": (c_void_p, POINTER(c_int)),
    "MatrixLayoutCreate": (POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64),
    "MatmulDescCreate": (POINTER(c_void_p), c_int, c_int),
    "MatmulPreferenceCreate": (POINTER(c_void_p),),
    "MatmulPreferenceDestroy": (c_void_p,),
    **dict.fromkeys(
        ("MatrixLayoutSetAttribute", "MatmulDescSetAttribute", "MatmulPreferenceSetAttribute"), SET
    ),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(c_uint64), POINTER(c_int)),
    "Matmul": (*[c_void_p] * 12, POINTER(c_uint64), c_void_p, c_size_t, c_void_p),
}
ATTRIBUTES = {
    "MatrixLayout": {0: ("batches", c_int32), 1: ("stride", c_int64)},
    "MatmulDesc": {
        0: ("op_a", c_int32),
        1: ("op_b", c_int32),
        2: ("epilogue", c_uint32),
        3: ("bias", c_void_p),
    },
    "MatmulPreference": {1: ("workspace", c_uint64)},
}


class StandIn:
    """Its functions are C function pointers, so arguments cross the same ABI as with the library."""

    _name = "stand-in"

    def __init__(self, device, error=0.0, has_algorithms=True):
        self.device, self.error, self.has_algorithms = device, error, has_algorithms
        self.objects, self.violations, self.products, self.calls = {}, [], [], 0
        for name, arguments in PROTOTYPES.items():
            setattr(self, "hipblasLt" + name, ctypes.CFUNCTYPE(c_int, *arguments)(self.guarded(name)))

    def guarded(self, name):
        def call(*args):
            try:
                if name.endswith("SetAttribute"):
                    self.set(name.removesuffix("SetAttribute"), *args)
                else:
                    getattr(self, name)(*args)
            except Exception as violation:
                self.violations.append((name, violation))
                return INVALID_VALUE
            return 0

        return call

    def new(self, place, kind, **fields):
        place[0] = max(self.objects, default=1 << 40) + 8
        self.objects[place[0]] = {"kind": kind, **fields}

    def get(self, kind, address):
        assert self.objects[address]["kind"] == kind
        return self.objects[address]

    def set(self, kind, address, attribute, value, size):
        name, ctype = ATTRIBUTES[kind][attribute]
        assert size == ctypes.sizeof(ctype)
        self.get(kind, address)[name] = ctype.from_address(value).value

    def Create(self, place):
        self.device.driver.library.synchronous_call()
        self.new(place, "handle")

    def GetVersion(self, handle, version):
        self.get("handle", handle)
        version[0] = 100100

    def MatrixLayoutCreate(self, place, dtype, rows, columns, pitch):
        assert pitch >= rows
        self.new(place, "MatrixLayout", type=TYPES[dtype], rows=rows, columns=columns, pitch=pitch, batches=1)

    def MatmulDescCreate(self, place, compute, scale):
        scalar = {(2, 0): ctypes.c_float, (7, 1): ctypes.c_double}[compute, scale]
        self.new(place, "MatmulDesc", scalar=scalar, op_a=OP_N, op_b=OP_N, epilogue=1)

    def MatmulPreferenceCreate(self, place):
        self.new(place, "MatmulPreference", workspace=0)

    def MatmulPreferenceDestroy(self, preference):
        self.get("MatmulPreference", preference)["kind"] = "destroyed"

    def MatmulAlgoGetHeuristic(self, handle, descriptor, a, b, c, d, preference, wanted, results, found):
        self.get("handle", handle)
        assert len({self.get("MatrixLayout", layout)["batches"] for layout in (a, b, c, d)}) == wanted == 1
        needed = self.get("MatmulDesc", descriptor)["needs"] = self.get("MatmulPreference", preference)[
            "workspace"
        ]
        results[0], results[2], results[3], found[0] = ALGORITHM, needed, needed, self.has_algorithms

    def memory(self, address, layout):
        """The bytes that a matrix spans, and a view of them as batch x rows x columns."""
        shape, strides = (
            [layout[k] for k in ("batches", "rows", "columns")],
            (layout["stride"], 1, layout["pitch"]),
        )
        itemsize = np.dtype(layout["type"]).itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        raw = np.array(self.device.read(address, span * itemsize))
        return raw, np.ndarray(shape, layout["type"], raw, 0, [stride * itemsize for stride in strides])

    def Matmul(self, handle, descriptor, *rest):
        *operands, algorithm, scratch, size, stream = rest
        self.get("handle", handle)
        desc = dict(self.get("MatmulDesc", descriptor))
        assert algorithm[0] == ALGORITHM and size >= desc["needs"] and scratch % 16 == 0
        self.calls += 1
        self.device.driver.library.launch_work(stream, lambda: self.multiply(desc, *operands, scratch, size))

    def multiply(self, desc, alpha, a, la, b, lb, beta, c, lc, d, ld, scratch, size):
        self.device.write(scratch, (junk := np.full(size, 255, np.uint8)).ctypes.data, junk.size)
        layouts = [self.get("MatrixLayout", layout) for layout in (la, lb, lc, ld)]
        (_, x), (_, y), (_, addend), (raw, result) = map(self.memory, (a, b, c, d), layouts)
        x, y = ({OP_N: m, OP_T: m.mT}[desc[op]].astype(float) for m, op in ((x, "op_a"), (y, "op_b")))
        alpha, beta = (desc["scalar"].from_address(scalar).value for scalar in (alpha, beta))
        total = alpha * x @ y + (beta * addend.astype(float) if beta else 0)
        assert total.shape == addend.shape == result.shape and desc["epilogue"] in (1, 4, 32, 36)
        if desc["epilogue"] & 4:
            vector = layouts[3] | {"batches": 1, "columns": 1}
            total += self.memory(desc["bias"], vector)[1].astype(float)
        if desc["epilogue"] & 32:
            total *= (1 + np.tanh(np.sqrt(2 / np.pi) * (total + 0.044715 * total**3))) / 2
        result[...] = total + self.error
        self.device.write(d, raw.ctypes.data, raw.size)
        self.products.append(total.shape)


class AskEmulator:
    def __init__(self, device):
        self.device = device

    def ask(self, library, question):
        return libraries.answer(library, question, TARGET, self.device)


@pytest.fixture
def install(monkeypatch):
    """Each call is like a new process on a machine with that library."""
    device = devices.device_for(TARGET, "emulator")
    toolchain.open_cache().clear()

    def with_library(**behaviour):
        library = StandIn(device, **behaviour)
        monkeypatch.setattr(blas_lt, "open_library", lambda *_: library)
        monkeypatch.setattr(device, "_shared", {})
        return library

    return with_library


def check(library, function, *shapes):
    args = [np.random.default_rng(n).standard_normal(shape, np.float32) for n, shape in enumerate(shapes)]
    module = parse(jax.jit(function).lower(*args).as_text())
    executable = api.Executable(
        [driver.Compilation(module, TARGET, Options(), AskEmulator(library.device)).program]
    )
    (result,) = executable(*args, device="emulator")
    np.testing.assert_allclose(np.asarray(result), jax.jit(function)(*args), atol=1e-4)
    assert not library.violations
    return executable


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x, w: x @ w, [(20, 24), (24, 28)]),
        (lambda x, w: (x.T @ w.T).T, [(24, 20), (28, 24)]),
        (lambda x, w: x[1:, 2:, 3:27] @ w, [(4, 22, 30), (3, 24, 28)]),
        (lambda x, w, b, r: jax.nn.gelu(0.25 * (x @ w) + b - 2 * r), [(20, 24), (24, 28), (28,), (20, 28)]),
    ],
)
def test_products_are_one_call(function, shapes, install):
    assert not check(install(), function, *shapes).kernels


def test_the_verdict_is_remembered(install):
    check(first := install(), lambda x: x @ x, (24, 24))
    check(second := install(), lambda x: x @ x, (24, 24))
    assert len(first.products) > len(second.products) == 1


def test_a_library_that_computes_wrongly_is_replaced(install):
    for expected_products in (1, 0):
        with pytest.warns(UserWarning, match="hipBLASLt failed hlocc's check on gfx942.*wrong bf16"):
            assert check(library := install(error=0.5), lambda x: x @ x, (24, 24)).kernels
        assert len(library.products) == expected_products


def test_a_product_without_an_algorithm_is_generated(install):
    library = install()
    check(library, lambda x: x @ x, (24, 24))
    library.has_algorithms = False
    assert check(library, lambda x: x @ x, (32, 32)).kernels


def test_a_library_that_computes_nothing_is_not_trusted_and_is_tried_again(install):
    with pytest.warns(UserWarning, match="hipBLASLt does not work on gfx942.*no algorithm"):
        assert check(install(has_algorithms=False), lambda x: x @ x, (24, 24)).kernels
    assert not check(install(), lambda x: x @ x, (24, 24)).kernels


def test_a_call_that_failed_once_is_not_held_against_the_library(install):
    library = install()
    library.hipblasLtMatmul = lambda *_: INVALID_VALUE
    with pytest.warns(UserWarning, match="hipblasLtMatmul failed"):
        assert check(library, lambda x: x @ x, (24, 24)).kernels
    assert not check(install(), lambda x: x @ x, (24, 24)).kernels


def test_the_library_is_not_even_opened_before_rocm_6_3(install, monkeypatch):
    library = install()
    monkeypatch.setattr(library.device, "driver_version", rocm.hip_version(6, 2) + 41134)
    assert check(library, lambda x: x @ x, (24, 24)).kernels and not library.objects


def test_the_library_is_not_started_without_memory_since_it_would_exit(install, monkeypatch):
    library = install()
    with monkeypatch.context() as patch:
        patch.setattr(library.device.driver.library, "total_bytes", 64 << 20)
        assert check(library, lambda x: x @ x, (24, 24)).kernels and not library.objects
    assert not check(library, lambda x: x @ x, (24, 24)).kernels


def test_an_artifact_that_needs_a_missing_library_says_so(install, monkeypatch):
    def missing(*_):
        raise hlocc.errors.DeviceError("libhipblaslt.so.1 was not found")

    install()
    monkeypatch.setattr(blas_lt, "open_library", missing)
    x = np.ones((24, 24), np.float32)
    executable = hlocc.compile(jax.jit(lambda x: x @ x).lower(x), target="gfx942", libraries=True)
    with pytest.raises(hlocc.Error, match=r"libhipblaslt.*libraries=False"):
        executable(x, device="emulator")


def test_a_stored_file_of_version_1_calls_the_library_in_a_loop(install):
    library, x, w, bias = install(), normal(20, 24), normal(24, 24) / 4, normal(24)
    [y] = hlocc.load(STORED / "v1_blas_lt.hlx")(x, w, bias, device="emulator")
    np.testing.assert_allclose(y, ((x @ w.T + bias) @ w.T + bias) @ w.T + bias, atol=1e-4)
    assert library.products[-3:] == [(1, 24, 20)] * 3 and not library.violations
