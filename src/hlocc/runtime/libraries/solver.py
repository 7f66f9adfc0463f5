"""Factorizations by cuSOLVER or hipSOLVER, and triangular solves by cuBLAS or hipBLAS.

The two vendors have the same functions, with different constants. A configuration is in LAPACK's terms: a `routine`
works in place on each of `batch` column-major matrices of `m` x `n`.
"""

import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.ir import dtypes
from hlocc.runtime import rocm
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run
from hlocc.runtime.libraries.search import open_library
from hlocc.runtime.libraries.self_check import is_trusted
from hlocc.runtime.libraries.solver_check import trials


class _Routine(NamedTuple):
    """Parameters after the handle, by name. A step's arguments are the `arrays`, and then `work`."""

    arrays: str
    parameters: str
    size_parameters: str = ""  # of the function that gives `lwork`
    complex_name: str = ""
    waits: bool = False  # for the GPU, so that no graph can hold it


_ROUTINES = {
    "potrf": _Routine("a info", "uplo n a m work lwork info", "uplo n a m"),
    "getrf": _Routine("a pivots info", "m n a m work pivots info", "m n a m"),
    "geqrf": _Routine("a taus info", "m n a m taus work lwork info", "m n a m"),
    "orgqr": _Routine("taus a info", "m n k a m taus work lwork info", "m n k a m taus", "ungqr"),
    "syevd": _Routine(
        "a values info", "jobz uplo n a m values work lwork info", "jobz uplo n a m values", "heevd", True
    ),
    "trsm": _Routine("triangle a", "side uplo trans diag m n one triangle k a m"),
}


class _Dialect(NamedTuple):
    title: str
    prefix: str
    files: tuple[str, ...]
    suffix: str = ""


_SOLVERS = {
    "nvidia": _Dialect("cuSOLVER", "cusolverDn", ("libcusolver.so.12", "libcusolver.so.11")),
    "amd": _Dialect(
        rocm.HIPSOLVER, "hipsolverDn", ("libhipsolver.so.1", "libhipsolver.so.0", "libhipsolver.so")
    ),
}
_BLAS = {
    "nvidia": _Dialect("cuBLAS", "cublas", ("libcublas.so.13", "libcublas.so.12"), "_v2"),
    "amd": _Dialect(rocm.HIPBLAS, "hipblas", ("libhipblas.so.3", "libhipblas.so.2", "libhipblas.so")),
}
# By parameter and LAPACK's letter.
_CONSTANTS = {
    "nvidia": {
        "side": {"L": 0, "R": 1},
        "uplo": {"L": 0, "U": 1},
        "trans": {"N": 0, "T": 1, "C": 2},
        "diag": {"N": 0, "U": 1},
        "jobz": {"N": 0, "V": 1},
    },
    "amd": {
        "side": {"L": 141, "R": 142},
        "uplo": {"L": 122, "U": 121},
        "trans": {"N": 111, "T": 112, "C": 113},
        "diag": {"N": 131, "U": 132},
        "jobz": {"N": 201, "V": 202},
    },
}
_TYPE_LETTERS = {"f32": "S", "f64": "D", "c64": "C", "c128": "Z"}
_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_WAY_OUT = "compile with libraries=False to use generated kernels"


class Library:
    def __init__(self, vendor: str, dialect: _Dialect) -> None:
        self.vendor, self.dialect = vendor, dialect
        self.functions = open_library(vendor, *dialect.files)
        self.handle, self.lock = c_void_p(), threading.Lock()
        self.call("Create", byref(self.handle))

    def call(self, name: str, *args: Any) -> None:
        symbol = self.dialect.prefix + name + self.dialect.suffix
        if not hasattr(self.functions, symbol):
            raise DeviceError(f"this {self.dialect.title} is too old: it lacks {symbol}; {_WAY_OUT}")
        if status := getattr(self.functions, symbol)(*args):
            raise DeviceError(f"{symbol} failed with status {status}; {_WAY_OUT}")


class Problem:
    """One configuration, with the workspace that the library wants for it."""

    def __init__(self, library: Library, config: dict[str, Any]) -> None:
        self._library, self._batch = library, config["batch"]
        routine = self._routine = _ROUTINES[config["routine"]]
        dtype, m, n, k = dtypes.by_name(config["dtype"]), config["m"], config["n"], config["k"]
        name = routine.complex_name if dtype.is_complex and routine.complex_name else config["routine"]
        self._name, self._one = _TYPE_LETTERS[dtype.name] + name, np.ones(1, dtype.numpy)
        self._strides = {
            "a": m * n * dtype.itemsize,
            "triangle": k * k * dtype.itemsize,
            "taus": k * dtype.itemsize,
            "values": k * self._one.real.itemsize,
            "pivots": k * dtypes.S32.itemsize,
            "info": dtypes.S32.itemsize,
        }
        constants = _CONSTANTS[library.vendor]
        self._values: dict[str, Any] = {
            key: constants[key][letter] for key, letter in config["flags"].items()
        }
        lwork = c_int()
        self._values |= {"m": m, "n": n, "k": k, "one": c_void_p(self._one.ctypes.data), "lwork": lwork}
        if routine.size_parameters:
            sizes = [self._values.get(key) for key in routine.size_parameters.split()]
            with library.lock:
                library.call(f"{self._name}_bufferSize", library.handle, *sizes, byref(lwork))
        # Without a workspace of ours, cuBLAS would allocate one inside each graph.
        self._sets_workspace = library.dialect is _BLAS["nvidia"]
        self.workspace_bytes = (
            _CUBLAS_WORKSPACE_BYTES if self._sets_workspace else lwork.value * dtype.itemsize
        )

    def run(self, pointers: Sequence[int], stream: int) -> None:
        library, values = self._library, self._values | {"work": c_void_p(pointers[-1])}
        with library.lock:
            library.call("SetStream", library.handle, c_void_p(stream))
            if self._sets_workspace:
                library.call("SetWorkspace", library.handle, values["work"], c_size_t(self.workspace_bytes))
            for number in range(self._batch):
                for key, address in zip(self._routine.arrays.split(), pointers):
                    values[key] = c_void_p(address + number * self._strides[key])
                library.call(self._name, library.handle, *map(values.get, self._routine.parameters.split()))


def _dialect(config: dict[str, Any], vendor: str) -> _Dialect:
    return (_BLAS if config["routine"] == "trsm" else _SOLVERS)[vendor]


def _open(device: Device, dialect: _Dialect) -> Library | str:
    """The library, or why it cannot be used. AMD's are checked, since these bindings have never met them."""
    try:
        library = Library(device.vendor, dialect)
        if device.vendor == "amd":
            routines = [name for name in _ROUTINES if _dialect({"routine": name}, "amd") is dialect]
            results = trials(routines, lambda config: Problem(library, config), device)
            version = f"{library.functions._name} {device.driver_version}"
            if not is_trusted(dialect.title, version, results, device):
                return f"{dialect.title} failed hlocc's check on this machine"
    except OutOfMemoryError:  # the next program tries again
        raise
    except DeviceError as error:
        return str(error)
    return library


def _problem(config: dict[str, Any], device: Device) -> Problem:
    dialect = _dialect(config, device.vendor)
    library = device.shared(dialect, lambda: _open(device, dialect))
    if isinstance(library, str):
        raise DeviceError(f"{library}; or {_WAY_OUT}")
    return Problem(library, config)


def describe(config: dict[str, Any]) -> rocm.Call:
    size = max(config["m"] * config["n"], config["k"] ** 2) * dtypes.by_name(config["dtype"]).itemsize
    return rocm.Call(_dialect(config, "amd").title, config["dtype"], size, config["n"])


def can_capture(config: dict[str, Any], device: Device) -> bool:
    """AMD's libraries may allocate or wait inside any call."""
    return device.vendor == "nvidia" and not _ROUTINES[config["routine"]].waits


def prepare(config: dict[str, Any], device: Device) -> Run:
    problem = _problem(config, device)
    if problem.workspace_bytes > config["workspace_bytes"]:
        raise DeviceError(
            f"this {_dialect(config, device.vendor).title} needs more workspace for {config['routine']} than "
            "the one that the program was compiled for; compile it again"
        )
    return problem.run


def answer(question: dict[str, Any], device: Device) -> dict[str, Any]:
    try:
        return {"supported": True, "workspace_bytes": _problem(question, device).workspace_bytes}
    except DeviceError:
        return {"supported": False}
