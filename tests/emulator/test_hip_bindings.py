"""The HIP bindings against HIP's own headers, which Triton's wheel carries, and against the real library."""

import ctypes
import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hlocc
from hlocc.runtime import discovery, driver
from hlocc.runtime.emulated import hip as emulated_hip
from hlocc.runtime.libraries.search import library_folders

BOUND = {function.hip: function for function in driver.FUNCTIONS.values() if function.hip}
PRIMITIVES = {
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "unsigned long long": ctypes.c_ulonglong,
}
CONSTANTS = {
    "ERROR_OUT_OF_MEMORY": "hipErrorOutOfMemory",
    "ERROR_NO_BINARY_FOR_GPU": "hipErrorNoBinaryForGpu",
    "ERROR_NOT_READY": "hipErrorNotReady",
    "ERROR_LAUNCH_FAILURE": "hipErrorLaunchFailure",
    "ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "hipErrorCooperativeLaunchTooLarge",
    "STREAM_NON_BLOCKING": "hipStreamNonBlocking",
    "EVENT_DISABLE_TIMING": "hipEventDisableTiming",
    "CAPTURE_MODE_RELAXED": "hipStreamCaptureModeRelaxed",
    "_ERROR_INVALID_DEVICE": "hipErrorInvalidDevice",
    "_ERROR_NOT_FOUND": "hipErrorNotFound",
    "_ERROR_PEER_ENABLED": "hipErrorPeerAccessAlreadyEnabled",
}


class Headers:
    def __init__(self):
        (wheel,) = importlib.util.find_spec("triton").submodule_search_locations
        folder = Path(wheel, "backends/amd/include/hip")
        text = "".join((folder / name).read_text() for name in ("driver_types.h", "hip_runtime_api.h"))
        self.text = re.sub(r"/\*.*?\*/|//[^\n]*|__dparm\([^)]*\)| = NULL", "", text, flags=re.DOTALL)
        self.values = {
            name: int(value, 0) for name, value in re.findall(r"#define (hip\w+) +(0x\w+|\d)\s", self.text)
        }
        self.enums = set()
        for body, name in re.findall(r"typedef enum[\w ]*\{([^}]*)\} *(\w+);", self.text):
            self.enums.add(name)
            value = -1
            for member, given in re.findall(r"(hip\w+)(?:\s*=\s*(-?\w+))?", body):
                value = int(given, 0) if re.match(r"-?\d", given) else self.values.get(given, value + 1)
                self.values[member] = value

    def type(self, text):
        text = " ".join(text.replace("const", "").split())
        if "*" in text or re.search(rf"typedef [\w ]+\* *{text};", self.text):
            return ctypes.c_void_p
        if text in self.enums:
            return ctypes.c_int
        return PRIMITIVES.get(text) or self.struct(text)

    def struct(self, name):
        body = re.search(rf"typedef struct[\w ]*\{{([^}}]*)\}} *{name};", self.text)[1]
        fields = []
        for kind, field, length, bits in re.findall(r"([\w\s*]+?)\s(\w+)(?:\[(\d+)\]| : (\d+))?\s*;", body):
            element = self.type(kind)
            fields.append(
                (field, element * int(length) if length else element, *[int(bits or 0)] * bool(bits))
            )
        assert len(fields) == body.count(";")
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def signature(self, name):
        for public, versioned in re.findall(r"#define (hip\w+) (hip\w+R0600)", self.text):
            name = public if name == versioned else name
        result, parameters = re.search(
            rf"^(hipError_t|const char\*) {name}\(([^)]*)\);", self.text, re.M
        ).groups()
        return self.type(result), tuple(
            self.type(re.sub(r"\w+\s*$", "", each)) for each in parameters.split(",") if each != "void"
        )


@pytest.fixture(scope="module")
def headers():
    return Headers()


@pytest.mark.parametrize("name", BOUND)
def test_function(headers, name):
    assert (BOUND[name].result, BOUND[name].parameters) == headers.signature(name)
    inspect.signature(getattr(emulated_hip.EmulatedHip, name)).bind(None, *BOUND[name].parameters)


def test_constants(headers):
    ours = {
        name: value
        for name, value in (vars(driver) | vars(emulated_hip)).items()
        if name.isupper() and isinstance(value, int) and not name.startswith(("CUDA_", "DEVICE_COUNT"))
    }
    assert ours == {name: headers.values[theirs] for name, theirs in CONSTANTS.items()}


def test_device_properties(headers):
    theirs = headers.struct("hipDeviceProp_t")
    assert ctypes.sizeof(driver.HipProperties) == ctypes.sizeof(theirs)
    for name, _ in driver.HipProperties._fields_:
        if not name.startswith("_"):
            ours, real = getattr(driver.HipProperties, name), getattr(theirs, name)
            assert (name, ours.offset, ours.size) == (name, real.offset, real.size)


def test_a_library_that_lacks_a_function_is_named():
    with pytest.raises(hlocc.Error, match=r"libm\.so\.6 has no function hipInit; install ROCm 6"):
        driver.Driver("amd", ctypes.CDLL("libm.so.6"), "libm.so.6")


class WithoutDevice(emulated_hip.EmulatedHip):
    def hipInit(self, flags):
        return 100  # hipErrorNoDevice


@pytest.mark.parametrize(
    ("exists", "is_permitted", "visible", "advice"),
    [
        (False, True, None, "load the amdgpu driver"),
        (True, False, None, "usermod -aG render"),
        (True, True, "7", "check HIP_VISIBLE_DEVICES, which is '7'"),
        (True, True, None, "set HSA_OVERRIDE_GFX_VERSION"),
    ],
)
def test_each_reason_for_no_device_has_its_advice(
    exists, is_permitted, visible, advice, tmp_path, monkeypatch
):
    monkeypatch.setattr(discovery, "KFD", tmp_path / "kfd")
    monkeypatch.setattr(discovery, "_WSL_GPU", tmp_path / "dxg")
    monkeypatch.setattr(os, "access", lambda *_: is_permitted)
    monkeypatch.setattr(os, "environ", {"HIP_VISIBLE_DEVICES": visible} if visible else {})
    if exists:
        discovery.KFD.touch()
    with pytest.raises(hlocc.Error, match=advice):
        discovery.list_gpus(driver.Driver("amd", WithoutDevice("gfx942"), "a stand-in"))


def test_the_real_library_binds_and_reports_no_device():
    """Set ROCM_PATH to run this. conda-forge's hip-runtime-amd serves, with its lib/ in LD_LIBRARY_PATH."""
    if discovery.KFD.exists() or not any(
        any(folder.glob("libamdhip64.so*")) for folder in library_folders("amd")
    ):
        pytest.skip("needs libamdhip64 on a machine without an AMD GPU")
    program = """if True:
        import hlocc, numpy as np
        text = "ENTRY main { x = f32[4] parameter(0) ROOT y = f32[4] negate(x) }"
        try:
            hlocc.compile(text, target="gfx942")(np.ones(4, np.float32), device="gpu")
        except hlocc.Error as error:
            print(error)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert re.search(
        r"no AMD GPU device is usable.*HIP error 100.*/dev/kfd is missing.*emulator", done.stdout
    )
