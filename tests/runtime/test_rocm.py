"""Which parts of ROCm a program gets: the table of limits, the files that are loaded, and the size of a launch."""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from support import STORED

import hlocc
from hlocc import driver
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.program import thunks as t
from hlocc.runtime import devices, discovery, libraries
from hlocc.targets import parse_target


def compilation(function, chip, *shapes, dtype, with_libraries=True):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return driver.Compilation(parse(lowered.as_text()), parse_target(chip), Options(libraries=with_libraries))


def library_calls(*args, **kwargs):
    return [x for x in compilation(*args, **kwargs).assignment.thunks if isinstance(x, t.LibraryThunk)]


@pytest.mark.parametrize(
    ("chip", "dtype", "rows", "is_served"),
    [
        ("gfx942", "bfloat16", 1024, True),
        ("gfx90a", "float32", 1024, True),
        ("gfx1100", "float16", 1024, True),
        ("gfx1100", "float32", 1024, False),
        ("gfx1201", "float32", 1024, False),
        ("gfx942", "float64", 1024, False),
        ("gfx1030", "float16", 1024, False),
        ("gfx908", "float16", 1024, False),
        ("gfx950", "bfloat16", (1 << 22) - 256, True),
        ("gfx950", "bfloat16", 1 << 22, False),
        ("gfx1100", "float16", 1 << 20, True),
        ("gfx1201", "float16", 1 << 20, False),
        ("sm_90", "float64", 1 << 22, True),
    ],
)
def test_which_products_go_to_the_library(chip, dtype, rows, is_served):
    with jax.enable_x64(dtype == "float64"):
        assert bool(library_calls(jnp.dot, chip, (rows, 256), (256, 256), dtype=dtype)) == is_served


@pytest.mark.parametrize(("chip", "is_served"), [("gfx90a", True), ("gfx1030", False), ("gfx1201", False)])
def test_which_convolutions_go_to_the_library(chip, is_served):
    def layer(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    assert bool(library_calls(layer, chip, (8, 28, 28, 64), (3, 3, 64, 64), dtype="float16")) == is_served


def test_a_long_sum_is_one_call_of_hipblaslt_with_its_bias():
    shapes = (1024, 4096), (4096, 1024), (1024,)
    [call] = library_calls(lambda x, w, b: x @ w + b, "gfx942", *shapes, dtype="float32")
    assert call.config["batches"] == 1 and call.config["bias"]


def test_a_saved_call_that_could_crash_is_refused():
    program = hlocc.load(STORED / "v1_blas_lt.hlx")._program
    [call] = [x for x in t.walk(program.thunks) if isinstance(x, t.LibraryThunk)]
    with pytest.raises(hlocc.Error, match="calls hipBLASLt on gfx1030, but it is not built for this chip"):
        libraries.prepare(call.name, call.config, devices.device_for(parse_target("gfx1030"), "emulator"))


def test_no_launch_has_more_threads_than_hip_counts():
    transpose = compilation(lambda x: x.swapaxes(1, 2), "gfx942", (1 << 24, 17, 17), dtype="uint8")
    [kernel] = transpose.program.kernels
    assert kernel.grid[0] * kernel.block < 2**32 <= kernel.grid[0] * kernel.grid[2] * kernel.block


def test_launches_that_cannot_be_folded_are_refused_while_compiling():
    with pytest.raises(hlocc.Error, match="an array is too large"):
        _ = compilation(
            lambda x: jnp.broadcast_to(x, (1 << 23, 1 << 23)), "gfx942", (), dtype="float32"
        ).program
    shape = 1 << 26, 32, 32
    with pytest.raises(hlocc.Error, match="split the batch"):
        _ = compilation(jnp.matmul, "gfx942", shape, shape, dtype="float16", with_libraries=False).program


@pytest.mark.parametrize(
    ("versions", "variables", "expected"),
    [
        ([0, 90402, 90402], {}, "1"),
        ([0, 90500], {"OMPI_COMM_WORLD_SIZE": "2"}, "1"),
        ([0, 90402], {}, None),
        ([0, 90010, 90010, 110000], {}, None),
        ([0, 90402, 90402], {"HSA_NO_SCRATCH_RECLAIM": "0"}, "0"),
    ],
)
def test_rccls_setting_is_made_before_hip_loads(versions, variables, expected, tmp_path, monkeypatch):
    def report(*_):
        raise hlocc.errors.DeviceError(f"the setting is {os.environ.get('HSA_NO_SCRATCH_RECLAIM')}")

    for number, version in enumerate(versions):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setattr(discovery, "KFD_NODES", tmp_path)
    monkeypatch.setattr(discovery, "open_library", report)
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.raises(hlocc.Error, match=f"the setting is {expected}"):
        discovery.open_driver("amd")


OPEN = """
import ctypes, hlocc
from hlocc.runtime.libraries.search import HIP_LIBRARIES, open_library
ctypes.CDLL("./bundled/libamdhip64.so.6")
for names in HIP_LIBRARIES, ["libMIOpen.so.1"], ["librccl.so.1"]:
    try:
        print(open_library("amd", *names).version())
    except hlocc.Error as error:
        print(error)
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_process_that_has_a_hip_keeps_to_it_and_its_libraries(tmp_path):
    def library(folder, name, source, *needed):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "source.c").write_text(source)
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},-rpath,$ORIGIN", "-o", name]
        subprocess.run(["cc", "source.c", *flags, *needed], cwd=tmp_path / folder, check=True)

    user = "int hipInit(void); int version(void) { return hipInit(); }"
    for folder, version in (("bundled", 6), ("rocm/lib", 7)):
        hip = f"libamdhip64.so.{version}"
        library(folder, hip, f"int hipInit(void) {{ return {version}; }} {user}")
        library(folder, "libMIOpen.so.1", user, hip)
    library("rocm/lib", "librccl.so.1", user, "libamdhip64.so.7")
    variables = os.environ | {"ROCM_PATH": str(tmp_path / "rocm")}
    output = subprocess.check_output([sys.executable, "-c", OPEN], cwd=tmp_path, env=variables, text=True)
    hip, miopen, rccl = output.splitlines()
    assert hip == miopen == "6" and "libamdhip64.so.7, but this process uses" in rccl
