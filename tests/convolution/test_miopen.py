"""The MIOpen bindings and their scratch, against a stand-in that enforces what the header documents."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from itertools import product

import jax
import ml_dtypes
import numpy as np
import pytest
from convolutions import CASES, layer, library_calls
from support import STORED

import hlocc
from hlocc import driver, toolchain
from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.runtime import devices, rocm
from hlocc.runtime.libraries import convolution_api
from hlocc.targets import parse_target

TARGET = "gfx942"
TYPES = {0: np.float16, 1: np.float32, 5: ml_dtypes.bfloat16}
BAD_PARAMETER = 3
HUNGRY, FRUGAL = (1 << 33) + 85, 7  # the algorithms, best first
NAIVE_FORWARD = 85
MATH_TYPE, PEDANTIC = 3, 1
SCRATCH_BYTES = 70_000
# The arrays in the header's order: x is the input, w the filter and y the output.
ORDERS = {"Forward": "wxy", "BackwardData": "ywx", "BackwardWeights": "yxw"}
INTS, PROBLEM = POINTER(c_int), (c_void_p,) * 5
PROTOTYPES = {
    **dict.fromkeys(
        ("Create", "CreateTensorDescriptor", "CreateConvolutionDescriptor"), (POINTER(c_void_p),)
    ),
    "GetVersion": (POINTER(c_size_t),) * 3,
    "SetStream": (c_void_p, c_void_p),
    "SetTensorDescriptor": (c_void_p, c_int, c_int, INTS, INTS),
    "InitConvolutionNdDescriptor": (c_void_p, c_int, INTS, INTS, INTS, c_int),
    "SetConvolutionGroupCount": (c_void_p, c_int),
    "SetConvolutionAttribute": (c_void_p, c_int, c_int),
}
DIRECTED_PROTOTYPES = {
    "GetSolution": (*PROBLEM, c_size_t, POINTER(c_size_t), c_void_p),
    "GetSolutionWorkspaceSize": (*PROBLEM, c_uint64, POINTER(c_size_t)),
    "CompileSolution": (*PROBLEM, c_uint64),
    "Immediate": (*[c_void_p] * 9, c_size_t, c_uint64),
}


class StandIn:
    """Its functions are C function pointers, so arguments cross the same ABI as with the library."""

    def __init__(self, device, scratch_bytes=SCRATCH_BYTES, error=0):
        self.device, self.error, self.needs = device, error, {HUNGRY: scratch_bytes, FRUGAL: 0}
        self.objects, self.violations, self.runs, self.minor_version = {}, [], [], 5
        for name, arguments in PROTOTYPES.items():
            method = partial(self.create, name) if name.startswith("Create") else getattr(self, name)
            self.export(name, arguments, method)
        for (kind, order), (name, arguments) in product(ORDERS.items(), DIRECTED_PROTOTYPES.items()):
            self.export(f"Convolution{kind}{name}", arguments, partial(getattr(self, name), order))

    def export(self, name, arguments, method):
        def call(*args):
            try:
                method(*args)
            except Exception as violation:
                self.violations.append((name, violation))
                return BAD_PARAMETER
            return 0

        setattr(self, "miopen" + name, ctypes.CFUNCTYPE(c_int, *arguments)(call))

    def create(self, name, place):
        place[0] = max(self.objects, default=1 << 40) + 8
        self.objects[place[0]] = {"made by": name}

    def get(self, kind, address):
        assert self.objects[address]["made by"] == "Create" + kind
        return self.objects[address]

    def GetVersion(self, *parts):
        parts[0][0], parts[1][0] = 3, self.minor_version

    def SetStream(self, handle, stream):
        self.get("", handle)["stream"] = stream

    def SetTensorDescriptor(self, tensor, dtype, rank, dims, strides):
        assert rank in (4, 5)
        self.get("TensorDescriptor", tensor).update(
            type=TYPES[dtype], dims=dims[:rank], strides=strides[:rank]
        )

    def InitConvolutionNdDescriptor(self, window, rank, pads, strides, dilations, mode):
        assert mode == 0 and min(pads[:rank]) >= 0
        axes = list(zip(pads[:rank], strides[:rank], dilations[:rank]))
        self.get("ConvolutionDescriptor", window).update(axes=axes, groups=1)

    def SetConvolutionGroupCount(self, window, groups):
        self.get("ConvolutionDescriptor", window)["groups"] = groups

    def SetConvolutionAttribute(self, window, attribute, value):
        assert attribute != MATH_TYPE or self.minor_version >= 5
        self.get("ConvolutionDescriptor", window)["attribute", attribute] = value

    def problem(self, order, handle, first, second, window, result):
        self.get("", handle)
        tensors = {role: self.get("TensorDescriptor", t) for role, t in zip(order, (first, second, result))}
        (x, w, y), window = (
            (tensors[role]["dims"] for role in "xwy"),
            self.get("ConvolutionDescriptor", window),
        )
        spatial = [
            (size + 2 * pad - (taps - 1) * dilation - 1) // stride + 1
            for size, taps, (pad, stride, dilation) in zip(x[2:], w[2:], window["axes"], strict=True)
        ]
        assert y == [x[0], w[0], *spatial] and x[1] == w[1] * window["groups"]
        return tensors, window

    def GetSolution(self, order, *args):
        *problem, most, count, solutions = args
        self.problem(order, *problem)
        assert most >= len(self.needs)
        count[0], solutions = len(self.needs), ctypes.cast(solutions, POINTER(c_uint64))
        for slot, (number, size) in enumerate(self.needs.items()):
            solutions[4 * slot + 1], solutions[4 * slot + 2] = size, number

    def GetSolutionWorkspaceSize(self, order, *args):
        self.problem(order, *args[:5])
        args[6][0] = self.needs[args[5]]

    def CompileSolution(self, order, *args):
        self.problem(order, *args[:5])[1]["compiled", args[5]] = True

    def view(self, address, tensor):
        itemsize = np.dtype(tensor["type"]).itemsize
        raw = np.array(self.device.read(address, int(np.prod(tensor["dims"])) * itemsize))
        return raw, np.ndarray(
            tensor["dims"], tensor["type"], raw, 0, [s * itemsize for s in tensor["strides"]]
        )

    def Immediate(self, order, handle, first, a, second, b, window, result, c, scratch, size, number):
        tensors, window = self.problem(order, handle, first, second, window, result)
        assert window["compiled", number] and size >= self.needs[number]
        work = partial(self.compute, order, tensors, window, (a, b, c), scratch, size, number)
        stream = self.get("", handle).pop("stream")
        self.device.driver.library.launch_work(stream, work, has_partial_workgroup=True)

    def compute(self, order, tensors, window, addresses, scratch, size, number):
        if size:  # scratch that overlapped anything else would spoil it
            junk = np.full(size, 255, np.uint8)
            self.device.write(scratch, junk.ctypes.data, size)
        views = {role: self.view(address, tensors[role]) for role, address in zip(order, addresses)}
        raw, target = views[order[2]]
        arrays = {role: view.astype(float) for role, (_, view) in views.items()}
        target[...] = convolve(order[2], arrays, window) + self.error
        self.device.write(addresses[2], raw.ctypes.data, raw.size)
        self.runs.append(number)
        self.last_window = window


def convolve(unknown, arrays, window):
    """One of x, w and y from the other two, tap by tap."""
    arrays[unknown][...] = 0
    pads = [(0, 0), (0, 0), *((pad, pad) for pad, _, _ in window["axes"])]
    x, w, y, groups = np.pad(arrays["x"], pads), arrays["w"], arrays["y"], window["groups"]
    for taps, group in product(np.ndindex(w.shape[2:]), range(groups)):
        channels, features = (
            slice(group * n // groups, (group + 1) * n // groups) for n in (x.shape[1], len(w))
        )
        steps = zip(taps, y.shape[2:], window["axes"])
        seen = x[:, channels, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, (_, s, d) in steps)]
        if unknown == "y":
            y[:, features] += np.einsum("nc...,fc->nf...", seen, w[features, :, *taps])
        elif unknown == "x":
            seen += np.einsum("nf...,fc->nc...", y[:, features], w[features, :, *taps])
        else:
            summed = [0, *range(2, y.ndim)]
            w[features, :, *taps] = np.tensordot(y[:, features], seen, (summed, summed))
    return {"x": x[*(slice(low, size - low) for (low, _), size in zip(pads, x.shape))], "w": w, "y": y}[
        unknown
    ]


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Each call is like a new process on a machine with that library, whose GPU is the emulator."""
    device = devices.device_for(parse_target(TARGET), "emulator")
    monkeypatch.setattr(devices, "is_here", lambda _: True)
    monkeypatch.setattr(devices, "device_for", lambda *_: device)
    toolchain.open_cache().clear()

    def with_library(**behaviour):
        library = StandIn(device, **behaviour)
        monkeypatch.setattr(convolution_api, "open_library", lambda *_: library)
        monkeypatch.setattr(device, "_shared", {})
        return library

    return with_library


def check(library, executable, function, args):
    """Gives the algorithms that ran."""
    results = [np.asarray(x) for x in executable(*args, device="emulator")]
    for ours, theirs in zip(results, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    assert not library.violations
    return set(library.runs[-len(library_calls(executable)) :])


def compiled(function, args, **options):
    return hlocc.compile(jax.jit(function).lower(*args), TARGET, libraries=True, **options)


QUICK = ("grouped", "cut edges", "dilated 1-D")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_layer_and_gradients(name, install):
    library, (function, args) = install(), layer(CASES[name], np.float32)
    assert check(library, compiled(function, args), function, args) == {HUNGRY}


def forward(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC"))


ARGS = [
    np.random.default_rng(n).standard_normal(dims, "f") for n, dims in enumerate([(2, 6, 6, 4), (8, 3, 3, 4)])
]
# As XLA dumps it after optimization, with a scratch size that meant something on another machine.
DUMP = """ENTRY e {
  x = f32[2,6,6,4]{3,2,1,0} parameter(0)
  w = f32[8,3,3,4]{3,2,1,0} parameter(1)
  call = (f32[2,6,6,8]{3,2,1,0}, u8[16]{0}) custom-call(x, w), window={size=3x3 pad=1_1x1_1},
    dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convForward"
  ROOT y = f32[2,6,6,8]{3,2,1,0} get-tuple-element(call), index=0
}"""


@pytest.mark.parametrize(
    "route, autotune",
    [
        pytest.param(route, autotune, marks=pytest.mark.slow if autotune and route != "saved" else ())
        for route in ("fresh", "cached", "saved", "dump")
        for autotune in (False, True)
    ],
)
def test_scratch_survives(route, autotune, install, monkeypatch, tmp_path):
    library = install()
    monkeypatch.setattr(library.device, "time", lambda work: (work(), float(library.runs[-1] == FRUGAL))[1])
    source = DUMP if route == "dump" else jax.jit(forward).lower(*ARGS)
    executable = hlocc.compile(source, TARGET, autotune=autotune)
    assert (FRUGAL in library.runs) == autotune
    library = install()
    if route == "cached":
        monkeypatch.setattr(driver, "compile_module", None)
        executable = hlocc.compile(source, TARGET, autotune=autotune)
    if route == "saved":
        executable.save(tmp_path / "layer.hlx")
        executable = hlocc.load(tmp_path / "layer.hlx")
    assert executable.temp_bytes >= SCRATCH_BYTES
    assert check(library, executable, forward, ARGS) == {HUNGRY}


def test_tuning_takes_the_fastest(install, monkeypatch):
    library = install()
    monkeypatch.setattr(library.device, "time", lambda work: (work(), float(library.runs[-1] == HUNGRY))[1])
    assert check(library, compiled(forward, ARGS, autotune=True), forward, ARGS) == {FRUGAL}


def test_scratch_beyond_the_limit_is_not_planned(install):
    library, executable = install(scratch_bytes=1 << 40), compiled(forward, ARGS)
    assert check(library, executable, forward, ARGS) == {FRUGAL}
    assert executable.temp_bytes == 0


def test_scratch_that_the_device_lacks_is_not_planned(install, monkeypatch):
    library = install()
    allocate = library.device.empty

    def empty(shape):
        if shape == SCRATCH_BYTES:
            raise OutOfMemoryError("full")
        return allocate(shape)

    monkeypatch.setattr(library.device, "empty", empty)
    assert check(library, compiled(forward, ARGS), forward, ARGS) == {FRUGAL}


def test_a_library_that_now_wants_more_scratch_gets_another_algorithm(install):
    install()
    executable = compiled(forward, ARGS)
    assert check(install(scratch_bytes=SCRATCH_BYTES + 1), executable, forward, ARGS) == {FRUGAL}


def test_cross_compiling_plans_scratch_for_whatever_fits(install, monkeypatch):
    monkeypatch.setattr(devices, "is_here", lambda _: False)
    executable = compiled(forward, ARGS)
    assert check(install(), executable, forward, ARGS) == {HUNGRY}


def test_a_library_that_computes_wrongly_is_replaced(install):
    for trials in (True, False):  # the verdict is remembered
        library = install(error=1)
        with pytest.warns(UserWarning, match="MIOpen failed hlocc's check on gfx942.*wrong bf16"):
            executable = compiled(forward, ARGS)
        check(library, executable, forward, ARGS)
        assert not library_calls(executable) and bool(library.runs) == trials


def test_a_generated_kernel_takes_the_place_of_the_naive_one(install):
    library = install()
    library.needs = {NAIVE_FORWARD: 0, FRUGAL: 0}
    assert check(library, compiled(forward, ARGS), forward, ARGS) == {FRUGAL}
    install().needs = {NAIVE_FORWARD: 0}
    assert not library_calls(compiled(forward, ARGS))


def test_a_saved_program_that_has_nothing_else_runs_the_naive_kernel(install):
    library = install()
    library.needs = {NAIVE_FORWARD: 0}
    assert check(library, hlocc.load(STORED / "v1_convolution.hlx"), forward, ARGS) == {NAIVE_FORWARD}


@pytest.mark.parametrize(("minor_version", "math_type"), [(4, None), (5, PEDANTIC)])
def test_the_highest_precision_forbids_tf32_where_the_library_has_it(minor_version, math_type, install):
    library = install()
    library.minor_version = minor_version
    with jax.default_matmul_precision("highest"):
        check(library, compiled(forward, ARGS), forward, ARGS)
    assert library.last_window.get(("attribute", MATH_TYPE)) == math_type


@pytest.mark.parametrize(("version", "is_replayed"), [((7, 0), False), ((7, 1), True)])
def test_graphs_leave_it_out_where_hip_drops_its_last_workgroup(version, is_replayed, install, monkeypatch):
    def layers(x, w):
        return jax.lax.fori_loop(0, 4, lambda _, y: forward(y, w[:4]) / 8, x)

    library, hip = install(), rocm.hip_version(*version)
    monkeypatch.setenv("HLOCC_GRAPHS", "1")
    monkeypatch.setattr(library.device, "driver_version", hip)
    monkeypatch.setattr(library.device.driver.library, "version", hip)
    executable, calls = compiled(layers, ARGS), library.device.driver.bindings.calls
    calls.clear()
    assert check(library, executable, layers, ARGS) == {HUNGRY}
    assert bool(calls["hipGraphLaunch"]) == is_replayed


def test_a_missing_library(install, monkeypatch):
    def missing(*_):
        raise DeviceError("libMIOpen.so.1 was not found")

    install()
    executable = compiled(forward, ARGS)
    install()
    monkeypatch.setattr(convolution_api, "open_library", missing)
    with pytest.raises(hlocc.Error, match=r"libMIOpen.*libraries=False"):
        executable(*ARGS, device="emulator")
    assert not library_calls(compiled(forward, ARGS))


def test_a_stored_file_of_version_1_calls_the_library(install):
    assert check(install(), hlocc.load(STORED / "v1_convolution.hlx"), forward, ARGS) == {HUNGRY}
