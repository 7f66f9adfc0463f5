"""Matrix products by cuBLASLt or hipBLASLt. The two have the same functions, with different constants.

A configuration is in the library's own terms: D = activation(alpha * op(A) op(B) + beta * C + bias), where D
is m x n and every matrix is column-major.
"""

import contextlib
import ctypes
import json
import threading
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from math import gcd
from typing import Any, NamedTuple

from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.ir import dtypes
from hlocc.runtime import rocm
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run
from hlocc.runtime.libraries.blas_lt_check import trials
from hlocc.runtime.libraries.search import open_library
from hlocc.runtime.libraries.self_check import is_trusted


class _Dialect(NamedTuple):
    prefix: str
    files: tuple[str, ...]
    operations: tuple[int, int]  # as it is, transposed
    compute_types: dict[str, int]
    product_attributes: tuple[int, int, int, int]  # op(A), op(B), epilogue, bias pointer
    batch_attributes: tuple[int, int]  # count, stride


_DIALECTS = {
    "nvidia": _Dialect(
        "cublasLt",
        ("libcublasLt.so.13", "libcublasLt.so.12"),
        (0, 1),
        {"f32": 68, "tf32": 77, "f64": 70},
        (3, 4, 7, 8),
        (5, 6),
    ),
    "amd": _Dialect(
        "hipblasLt",
        ("libhipblaslt.so.1", "libhipblaslt.so.0", "libhipblaslt.so"),
        (111, 112),
        {"f32": 2, "tf32": 2, "f64": 7},
        (0, 1, 2, 3),
        (0, 1),
    ),
}
_DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}
_NO_EPILOGUE, _BIAS, _GELU = 1, 4, 32
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_OF_A = 1, 3, 5  # the last two are NVIDIA's alone
_REDUCE_IN_COMPUTE_TYPE, _REDUCE_ANYHOW = 2, 7
_ALIGNMENT = 256
_HANDLE_BYTES = 128 << 20  # more than hipBLASLt allocates as it starts
_WAY_OUT = "compile with libraries=False to use generated kernels"
_Choice = c_uint64 * 16  # room for either library's heuristic result, which starts with the algorithm


class Library:
    def __init__(self, vendor: str) -> None:
        self.vendor, self.dialect = vendor, _DIALECTS[vendor]
        self._functions = open_library(vendor, *self.dialect.files)
        self.handle = self.create("")
        self._products: dict[str, Product] = {}

    def call(self, name: str, *args: Any) -> None:
        status = getattr(self._functions, self.dialect.prefix + name)(*args)
        if status:
            raise DeviceError(f"{self.dialect.prefix}{name} failed with status {status}; {_WAY_OUT}")

    def create(self, kind: str, *args: Any) -> c_void_p:
        made = c_void_p()
        self.call(f"{kind}Create", byref(made), *args)
        return made

    def set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def identity(self) -> str:
        version = c_int32()
        self.call("GetVersion", self.handle, byref(version))
        return f"{self._functions._name} {version.value}"

    def runner(self, config: dict[str, Any]) -> Run | None:
        """The function that runs a product, or None if the library has no algorithm for it.

        Equal configurations share their descriptors, which last as long as the device.
        """
        key = json.dumps(config, sort_keys=True)
        if key not in self._products:
            self._products[key] = Product(self, config)
        return self._products[key].run if self._products[key].has_algorithm else None


class Product:
    def __init__(self, library: Library, config: dict[str, Any]) -> None:
        self._library, self._config, self._lock = library, config, threading.Lock()
        m, n, k = config["m"], config["n"], config["k"]
        self._matrices = config["a"], config["b"], config["c"] or config["d"], config["d"]
        self._layouts = list(map(self._layout, self._matrices, (m, k, m, m), (k, n, n, n)))
        scale = "f64" if config["a"]["type"] == "f64" else "f32"
        self._alpha, self._beta = (
            (c_double if scale == "f64" else c_float)(config[x]) for x in ("alpha", "beta")
        )
        compute_type = library.dialect.compute_types["tf32" if config["tf32"] else scale]
        self._descriptor = library.create("MatmulDesc", compute_type, _DATA_TYPES[scale])
        for attribute, name in zip(library.dialect.product_attributes, "ab"):
            self._set(attribute, c_int32(library.dialect.operations[config[name]["transposed"]]))
        epilogue = _BIAS * bool(config["bias"]) | _GELU * (config["activation"] == "gelu")
        self._set(library.dialect.product_attributes[2], c_uint32(epilogue or _NO_EPILOGUE))
        if config["bias"]:  # the heuristic looks at its alignment alone
            self._set(library.dialect.product_attributes[3], c_void_p(_ALIGNMENT))
        self._choice = _Choice()
        self.has_algorithm = self._choose_algorithm()

    def _set(self, attribute: int, value: Any) -> None:
        self._library.set("MatmulDesc", self._descriptor, attribute, value)

    def _layout(self, matrix: dict[str, Any], rows: int, columns: int) -> c_void_p:
        library = self._library
        extent = map(c_uint64, (columns, rows) if matrix["transposed"] else (rows, columns))
        layout = library.create(
            "MatrixLayout", _DATA_TYPES[matrix["type"]], *extent, c_int64(matrix["pitch"])
        )
        values = c_int32(self._config["batches"]), c_int64(matrix["batch_stride"])
        for attribute, value in zip(library.dialect.batch_attributes, values):
            library.set("MatrixLayout", layout, attribute, value)
        return layout

    def _choose_algorithm(self) -> bool:
        library, found = self._library, c_int32()
        wishes: dict[int, Any] = {_MAX_WORKSPACE: c_uint64(self._config["workspace_bytes"])}
        if library.vendor == "nvidia":
            # The other schemes add the parts of a split sum in the result's type, in a fixed order.
            is_wide = self._config["d"]["type"] in ("f32", "f64")
            wishes[_REDUCTION_SCHEMES] = c_uint32(_REDUCE_ANYHOW if is_wide else _REDUCE_IN_COMPUTE_TYPE)
            for number, matrix in enumerate(self._matrices):
                stride_bytes = matrix["batch_stride"] * int(matrix["type"][-2:]) // 8
                alignment = gcd(_ALIGNMENT, matrix["offset_bytes"], stride_bytes)
                wishes[_ALIGNMENT_OF_A + number] = c_uint32(alignment)
        preference = library.create("MatmulPreference")
        try:
            for attribute, value in wishes.items():
                library.set("MatmulPreference", preference, attribute, value)
            problem = library.handle, self._descriptor, *self._layouts
            # Some versions say with an error that they have no algorithm.
            with contextlib.suppress(DeviceError):
                library.call("MatmulAlgoGetHeuristic", *problem, preference, 1, self._choice, byref(found))
        finally:
            library.call("MatmulPreferenceDestroy", preference)
        return found.value > 0

    def run(self, pointers: Sequence[int], stream: int) -> None:
        library, config = self._library, self._config
        a, b, c, d = (
            (c_void_p(pointers[matrix["argument"]] + matrix["offset_bytes"]), layout)
            for matrix, layout in zip(self._matrices, self._layouts)
        )
        workspace = c_void_p(pointers[-1]), c_size_t(config["workspace_bytes"])
        with self._lock:  # the bias pointer is part of the descriptor
            if config["bias"]:
                self._set(
                    library.dialect.product_attributes[3], c_void_p(pointers[config["bias"]["argument"]])
                )
            library.call(
                "Matmul",
                *(library.handle, self._descriptor, byref(self._alpha), *a, *b, byref(self._beta), *c, *d),
                *(self._choice, *workspace, c_void_p(stream)),
            )


def _open(device: Device) -> Library | str:
    """The library, or why it cannot be used. AMD's is checked, since these bindings have never met it."""
    try:
        if device.vendor != "amd":
            return Library(device.vendor)
        device.empty(_HANDLE_BYTES)  # hipBLASLt exits the process if it finds no memory, so some is set free
        device.trim()
        library = Library(device.vendor)
        if not is_trusted(rocm.HIPBLASLT, library.identity(), trials(library.runner, device), device):
            return "hipBLASLt failed hlocc's check on this machine"
    except OutOfMemoryError:  # the next program tries again
        raise
    except DeviceError as error:
        return str(error)
    return library


def describe(config: dict[str, Any]) -> rocm.Call:
    def span_bytes(matrix: dict[str, Any], rows: int, columns: int) -> int:
        lines = rows if matrix["transposed"] else columns
        elements: int = (config["batches"] - 1) * matrix["batch_stride"] + lines * matrix["pitch"]
        return elements * dtypes.by_name(matrix["type"]).itemsize

    m, n, k = config["m"], config["n"], config["k"]
    matrices = config["a"], config["b"], config["c"] or config["d"], config["d"]
    largest = max(map(span_bytes, matrices, (m, k, m, m), (k, n, n, n)))
    return rocm.Call(rocm.HIPBLASLT, config["a"]["type"], largest, n)


def load(device: Device) -> Library | str:
    return device.shared(__name__, lambda: _open(device))


def prepare(config: dict[str, Any], device: Device) -> Run:
    library = load(device)
    if isinstance(library, str):
        raise DeviceError(f"{library}; or {_WAY_OUT}")
    run = library.runner(config)
    if run is None:
        shape = "{m} x {n} x {k}".format_map(config)
        raise DeviceError(f"{library.dialect.prefix} has no algorithm for a product of {shape}; {_WAY_OUT}")
    return run


def answer(question: dict[str, Any], device: Device) -> dict[str, Any]:
    try:
        prepare(question, device)
    except DeviceError:
        return {"supported": False}
    return {"supported": True}
