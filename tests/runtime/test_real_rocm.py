"""The bindings against AMD's own libraries, as far as those go without a GPU: `pytest --rocm FOLDER`.

Each check runs in a process of its own. If the folder has its own loader, as unpacked packages of another
distribution do, that starts the process.
"""

import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import pytest

from hlocc.errors import DeviceError
from hlocc.ir import dtypes
from hlocc.ir.convolution import Axis, Convolution
from hlocc.runtime import discovery
from hlocc.runtime.collectives import nccl
from hlocc.runtime.libraries import blas_lt, convolution_api, miopen


def hip_binds_and_reports_errors():
    driver = discovery.open_driver("amd")
    assert driver.version() >= 60_000_000
    with pytest.raises(DeviceError, match=r"invalid"):
        driver.call("driver_version", None)
    if discovery.KFD.exists():
        assert driver.functions["take_last_error"]() == 0
    else:
        with pytest.raises(DeviceError, match=r"no AMD GPU device is usable.*HIP error 100"):
            discovery.list_gpus(driver)


def hipblaslt_reads_back_our_descriptors():
    class WithoutHandle(blas_lt.Library):
        def create(self, kind, *args):
            return super().create(kind, *args) if kind else c_void_p()

        def call(self, name, *args):
            if name != "MatmulAlgoGetHeuristic":
                super().call(name, *args)

        def get(self, kind, target, attribute, value):
            size = c_size_t(ctypes.sizeof(value))
            self.call(f"{kind}GetAttribute", target, attribute, byref(value), size, byref(c_size_t()))
            return value.value

    def matrix(transposed, pitch):
        return {
            "type": "bf16",
            "transposed": transposed,
            "pitch": pitch,
            "batch_stride": 4096,
            "offset_bytes": 0,
        }

    config = {
        "m": 48,
        "n": 40,
        "k": 56,
        "batches": 3,
        "alpha": 1,
        "beta": 0,
        "tf32": False,
        "workspace_bytes": 64,
    }
    config |= {"a": matrix(True, 56), "b": matrix(False, 64), "c": None, "d": matrix(False, 48)}
    library = WithoutHandle("amd")
    product = blas_lt.Product(library, config | {"bias": {"argument": 2}, "activation": "gelu"})
    described = [library.get("MatmulDesc", product._descriptor, n, c_uint32()) for n in range(3)]
    assert described == [112, 111, 36]
    for layout in product._layouts:
        assert library.get("MatrixLayout", layout, 0, c_int32()) == 3
        assert library.get("MatrixLayout", layout, 1, c_int64()) == 4096
    assert all(hasattr(library._functions, f"hipblasLt{name}") for name in ("Matmul", "Create", "GetVersion"))


def miopen_derives_our_output_shapes():
    class WithoutHandle(miopen.Miopen):
        def create(self, kind):
            return super().create(kind) if kind else c_void_p()

    library = WithoutHandle("amd")
    plain, strided, dilated = Axis(9, 3, 9, pad=1), Axis(7, 3, 4, stride=2, pad=1), Axis(8, 2, 6, dilation=2)
    for groups, axes in ((1, (plain, strided)), (4, (strided, dilated)), (1, (dilated, plain, strided))):
        c = Convolution("forward", dtypes.F32, 2, groups, 8, 16, axes, exact=True)
        problem = library.problem(c, deterministic=True)
        (filters, image, _), rank, dims = problem._arrays, c_int(), (c_int * 5)()
        library.call("GetConvolutionNdForwardOutputDim", problem._window, image, filters, byref(rank), dims)
        assert dims[: rank.value] == list(convolution_api.channels_second(c.output_dims)[0])
    calls = ("GetSolution", "GetSolutionWorkspaceSize", "CompileSolution", "Immediate")
    names = [f"miopenConvolution{kind}{call}" for kind in miopen._NAMES.values() for call in calls]
    assert all(hasattr(library.functions, name) for name in names)


@pytest.fixture
def folder(request):
    return request.config.getoption("--rocm") or pytest.skip("needs --rocm")


def test_rccl_has_every_function(folder):
    """Its symbols are only listed, since Debian's build needs an older HIP than the other libraries."""
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", Path(folder, "librccl.so.1")], text=True)
    assert {*nccl.PARAMETERS, "ncclGetErrorString"} <= set(symbols.split())


@pytest.mark.parametrize(
    "check",
    [
        hip_binds_and_reports_errors,
        hipblaslt_reads_back_our_descriptors,
        miopen_derives_our_output_shapes,
    ],
)
def test_the_real_library(check, folder):
    loaders = [str(path) for path in Path(folder).glob("ld-linux-*.so.*")]
    start = [loaders[0], "--library-path", folder] if loaders else []
    variables = os.environ if loaders else os.environ | {"LD_LIBRARY_PATH": folder}
    subprocess.run([*start, sys.executable, __file__, check.__name__], env=variables, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
