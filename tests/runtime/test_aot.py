"""Ahead-of-time objects, linked by the system's C compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS

import hlocc
from hlocc import aot
from hlocc.runtime import driver
from hlocc.toolchain import elf

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
RANDOM = np.random.default_rng(0)
ARGUMENTS = [RANDOM.normal(size=s).astype(np.float32) / 3 for s in ((1, 2, 8, 8), (3, 2, 3, 3), (8, 8))]

# Gives the linked program a libamdhip64 whose functions are the emulator's.
ON_EMULATOR = """
import ctypes, os, sys
from hlocc.runtime.driver import Driver
from hlocc.runtime.emulated.hip import EmulatedHip
emulated, shim = Driver("amd", EmulatedHip(sys.argv[1]), ""), ctypes.CDLL("./libamdhip64.so.7")
for key in emulated.functions:
    ctypes.c_void_p.in_dll(shim, "to_" + emulated.symbol(key)).value = emulated.address(key)
emulated.library.version = int(os.environ.get("HIP_VERSION", emulated.library.version))
status = ctypes.CDLL("./main").main()
print("graphs", emulated.bindings.calls["hipGraphLaunch"] > 0)
sys.exit(status)
"""


def model(image, filters, weights):
    x = lax.conv(image, filters, (1, 1), "SAME", precision="highest").reshape(24, 8)
    return lax.fori_loop(
        0, 5, lambda _, x: jnp.sin(jnp.dot(x, weights, precision="highest")) + jnp.arange(8), x
    )


def build(folder, target, *flags):
    expected = np.asarray(model(*ARGUMENTS))
    for name, function, arguments in (("first", model, ARGUMENTS), ("second", lambda x: x * 2, [expected])):
        lowered = jax.jit(function).lower(*arguments)
        program = hlocc.compile(lowered, target, libraries=False, disable_passes=["per-example"])._program
        for filename, data in aot.files(program, name).items():
            (folder / filename).write_bytes(data)
    for number, argument in enumerate(ARGUMENTS):
        argument.tofile(folder / f"{number}.in")
    source = Path(__file__).with_name("aot_main.c")
    strict = ["-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings", "-I."]
    link = ["-x", "none", "first.o", "second.o", "-lm", "-lpthread", "-ldl", "-o", "main"]
    subprocess.run(["cc", *strict, *flags, source, *link], cwd=folder, check=True)
    return expected


def assert_results(folder, expected):
    for name, scale in (("first", 1), ("second", 2)):
        found = np.fromfile(folder / f"{name}.out", np.float32)
        np.testing.assert_allclose(found, expected.ravel() * scale, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", [target for target in TARGETS if not target.startswith("gfx")])
def test_two_models_in_one_c_program(target, tmp_path):
    expected = build(tmp_path, target)
    subprocess.run(["./main"], cwd=tmp_path, check=True)
    assert_results(tmp_path, expected)


def test_an_amd_object_runs_on_the_emulator(tmp_path):
    expected = build(tmp_path, "gfx942", "-shared", "-fPIC")
    parameters = ", ".join(f"long a{n}" for n in range(11))
    call = ", ".join(f"a{n}" for n in range(11))
    (tmp_path / "shim.c").write_text(
        "".join(
            f"int (*to_{f.hip})({parameters}); int {f.hip}({parameters}) {{ return to_{f.hip}({call}); }}\n"
            for f in driver.FUNCTIONS.values()
            if f.hip
        )
    )
    shared = ["-shared", "-fPIC", "-Wl,-soname,libamdhip64.so.7", "-o", "libamdhip64.so.7"]
    subprocess.run(["cc", "shim.c", *shared], cwd=tmp_path, check=True)
    for settings, uses_graphs in (
        ({}, True),
        ({"HLOCC_GRAPHS": "0"}, False),
        ({"HIP_VERSION": "70253211"}, False),
    ):
        command = [sys.executable, "-c", ON_EMULATOR, "gfx942"]
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | settings, text=True)
        assert f"graphs {uses_graphs}" in output
        assert_results(tmp_path, expected)
    other = subprocess.run([sys.executable, "-c", ON_EMULATOR, "gfx90a"], cwd=tmp_path, capture_output=True)
    assert b"5 wrong device" in other.stdout


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="needs a machine without an AMD GPU")
def test_an_amd_object_reports_that_there_is_no_device(tmp_path):
    build(tmp_path, "gfx942")
    done = subprocess.run(["./main"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and " no device: " in done.stdout


def test_names_from_the_input_stay_out_of_the_header():
    text = 'module @"a */ #include <evil>" { func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {'
    program = hlocc.compile(text + " return %x : tensor<2xf32> } }", "cpu:aarch64")._program
    files = aot.files(program)
    assert b"evil" not in files["model.h"]
    assert elf.read_object(files["model.o"]).machine == elf.AARCH64
    with pytest.raises(hlocc.Error, match="C identifier"):
        aot.files(program, "a;b")
    with pytest.raises(hlocc.Error, match="would define pthread_create"):
        aot.files(program, "pthread")


def test_rng_keeps_its_state_in_a_c_library(tmp_path):
    executable = hlocc.compile("state = u64[2] rng-get-and-update-state(), delta=5", "cpu")
    for filename, data in aot.files(executable._program, "m").items():
        (tmp_path / filename).write_bytes(data)
    (tmp_path / "main.c").write_text("""#include "m.h"
        int main(void) {
          unsigned long long states[2][2];
          void *results[2] = {states[0], states[1]};
          m_context *m;
          return m_create(&m, 0) || m_run(m, 0, results) || m_run(m, 0, results + 1) ? 1 : *states[1] - *states[0];
        }""")
    subprocess.run(["cc", "main.c", "m.o", "-lm", "-lpthread", "-ldl"], cwd=tmp_path, check=True)
    assert subprocess.run(["./a.out"], cwd=tmp_path).returncode == 5
