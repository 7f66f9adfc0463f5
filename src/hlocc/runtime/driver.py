"""One table of functions for HIP's module API and CUDA's driver API, which mirror each other."""

import ctypes
from ctypes import c_char, c_int, c_size_t, c_uint
from ctypes import c_void_p as pointer
from typing import Any, NamedTuple

from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.runtime.bindings import Bindings


class Function(NamedTuple):
    hip: str | None
    cuda: str | None
    parameters: tuple[Any, ...]
    result: Any = c_int


def _both(stem: str, *parameters: Any, cuda_version: str = "") -> Function:
    return Function(f"hip{stem}", f"cu{stem}{cuda_version}", parameters)


FUNCTIONS = {
    "init": _both("Init", c_uint),
    "driver_version": _both("DriverGetVersion", pointer),
    "device_count": Function("hipGetDeviceCount", "cuDeviceGetCount", (pointer,)),
    "memory_info": _both("MemGetInfo", pointer, pointer, cuda_version="_v2"),
    "allocate": Function("hipMalloc", "cuMemAlloc_v2", (pointer, c_size_t)),
    "free": Function("hipFree", "cuMemFree_v2", (pointer,)),
    "allocate_pinned": Function("hipHostMalloc", "cuMemHostAlloc", (pointer, c_size_t, c_uint)),
    "free_pinned": Function("hipHostFree", "cuMemFreeHost", (pointer,)),
    "copy_to_device": _both("MemcpyHtoDAsync", pointer, pointer, c_size_t, pointer, cuda_version="_v2"),
    "copy_to_host": _both("MemcpyDtoHAsync", pointer, pointer, c_size_t, pointer, cuda_version="_v2"),
    "copy_on_device": _both("MemcpyDtoDAsync", pointer, pointer, c_size_t, pointer, cuda_version="_v2"),
    "can_access_peer": _both("DeviceCanAccessPeer", pointer, c_int, c_int),
    "load_module": _both("ModuleLoadData", pointer, pointer),
    "unload_module": _both("ModuleUnload", pointer),
    "get_function": _both("ModuleGetFunction", pointer, pointer, pointer),
    "launch": Function(
        "hipModuleLaunchKernel", "cuLaunchKernel", (pointer, *[c_uint] * 7, pointer, pointer, pointer)
    ),
    "launch_cooperatively": Function(
        "hipModuleLaunchCooperativeKernel",
        "cuLaunchCooperativeKernel",
        (pointer, *[c_uint] * 7, pointer, pointer),
    ),
    "create_stream": Function("hipStreamCreateWithFlags", "cuStreamCreate", (pointer, c_uint)),
    "create_stream_with_priority": _both("StreamCreateWithPriority", pointer, c_uint, c_int),
    "destroy_stream": _both("StreamDestroy", pointer, cuda_version="_v2"),
    "synchronize_stream": _both("StreamSynchronize", pointer),
    "wait_for_event": _both("StreamWaitEvent", pointer, pointer, c_uint),
    "create_event": Function("hipEventCreateWithFlags", "cuEventCreate", (pointer, c_uint)),
    "destroy_event": _both("EventDestroy", pointer, cuda_version="_v2"),
    "record_event": _both("EventRecord", pointer, pointer),
    "query_event": _both("EventQuery", pointer),
    "synchronize_event": _both("EventSynchronize", pointer),
    "elapsed_time": _both("EventElapsedTime", pointer, pointer, pointer),
    "begin_capture": _both("StreamBeginCapture", pointer, c_int, cuda_version="_v2"),
    "end_capture": _both("StreamEndCapture", pointer, pointer),
    "instantiate_graph": _both("GraphInstantiateWithFlags", pointer, pointer, ctypes.c_ulonglong),
    "launch_graph": _both("GraphLaunch", pointer, pointer),
    "destroy_graph": _both("GraphDestroy", pointer),
    "destroy_executable_graph": _both("GraphExecDestroy", pointer),
    # Where the two differ.
    "set_device": Function("hipSetDevice", None, (c_int,)),
    "properties": Function("hipGetDevicePropertiesR0600", None, (pointer, c_int)),
    "error_string": Function("hipGetErrorString", None, (c_int,), pointer),
    "take_last_error": Function("hipGetLastError", None, ()),
    "enable_peer_device": Function("hipDeviceEnablePeerAccess", None, (c_int, c_uint)),
    "copy_between_devices": Function(
        "hipMemcpyPeerAsync", None, (pointer, c_int, pointer, c_int, c_size_t, pointer)
    ),
    "enable_peer_context": Function(None, "cuCtxEnablePeerAccess", (pointer, c_uint)),
    "copy_between_contexts": Function(None, "cuMemcpyPeerAsync", (*[pointer] * 4, c_size_t, pointer)),
    # HIP's leaks memory with each update, and hides a failure, after which the old addresses are replayed.
    "update_graph": Function(None, "cuGraphExecUpdate", (pointer, pointer, pointer, pointer)),
    "set_capture_dependencies": Function(
        None, "cuStreamUpdateCaptureDependencies", (pointer, pointer, c_size_t, c_uint)
    ),
    "get_error_string": Function(None, "cuGetErrorString", (c_int, pointer)),
    "device_name": Function(None, "cuDeviceGetName", (pointer, c_int, c_int)),
    "device_attribute": Function(None, "cuDeviceGetAttribute", (pointer, c_int, c_int)),
    "retain_context": Function(None, "cuDevicePrimaryCtxRetain", (pointer, c_int)),
    "set_context": Function(None, "cuCtxSetCurrent", (pointer,)),
    "encode_tensor_map": Function(
        None, "cuTensorMapEncodeTiled", (pointer, c_int, c_uint, *[pointer] * 5, *[c_int] * 4)
    ),
    "set_function_attribute": Function(None, "cuFuncSetAttribute", (pointer, c_int, c_int)),
}
# For conditional graph nodes. Only native code calls them.
LOOP_FUNCTIONS = {
    "create_graph": "cuGraphCreate",
    "create_condition": "cuGraphConditionalHandleCreate",
    "add_node": "cuGraphAddNode",
    "capture_into": "cuStreamBeginCaptureToGraph",
}

# These have the same values in both APIs.
ERROR_OUT_OF_MEMORY = 2
ERROR_NO_BINARY_FOR_GPU = 209
ERROR_NOT_READY = 600
ERROR_LAUNCH_FAILURE = 719
ERROR_COOPERATIVE_LAUNCH_TOO_LARGE = 720
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
CAPTURE_MODE_RELAXED = 2

CUDA_ATTRIBUTE_MULTIPROCESSORS = 16
CUDA_ATTRIBUTE_INTEGRATED = 18
CUDA_ATTRIBUTE_MAJOR = 75
CUDA_ATTRIBUTE_MINOR = 76
CUDA_SET_CAPTURE_DEPENDENCIES = 1
CUDA_NODE_CONDITIONAL = 13
CUDA_CONDITIONAL_WHILE = 1
CUDA_CONDITION_ASSIGN_DEFAULT = 1
CUDA_NODE_PARAMETERS_BYTES = 256
CUDA_TENSOR_MAP_BYTES = 128
CUDA_TENSOR_MAP_TYPES = {"f16": 6, "f32": 7, "bf16": 9, "tf32": 11}
CUDA_TENSOR_MAP_L2_PROMOTION_128_BYTES = 2
CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8


class HipProperties(ctypes.Structure):
    """The fields of hipDeviceProp_tR0600 that we read."""

    _fields_ = (
        ("name", c_char * 256),
        ("_before_memory", c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("_before_count", c_char * 92),
        ("multiProcessorCount", c_int),
        ("_before_integrated", c_char * 4),
        ("integrated", c_int),
        ("_before_arch", c_char * 760),
        ("gcnArchName", c_char * 256),
        ("_rest", c_char * 56),
    )


class Driver:
    """The table, bound to a shared library or to a Python object with methods of the same names."""

    def __init__(self, vendor: str, library: Any, path: str) -> None:
        self.vendor, self.path = vendor, path
        self.api = "HIP" if vendor == "amd" else "CUDA"
        self.is_emulated = not isinstance(library, ctypes.CDLL)
        self.library = library
        self.bindings = Bindings(library, ERROR_LAUNCH_FAILURE)
        self.functions = {key: self._bind(key) for key in FUNCTIONS if self.symbol(key)}

    def symbol(self, key: str) -> str | None:
        return FUNCTIONS[key].hip if self.vendor == "amd" else FUNCTIONS[key].cuda

    def address(self, key: str) -> int:
        return ctypes.cast(self.functions[key], pointer).value or 0

    def optional(self, symbol: str) -> int:
        """The address of a function outside the table."""
        if not hasattr(self.library, symbol):
            raise DeviceError(f"{self.path} has no function {symbol}")
        return ctypes.cast(getattr(self.library, symbol), pointer).value or 0

    def call(self, key: str, *arguments: Any) -> None:
        status = self.functions[key](*arguments)
        if status:
            raise self.error(status, self.symbol(key) or key)

    def get(self, key: str, *arguments: Any, kind: Any = pointer) -> Any:
        """Calls a function that returns its value through its first parameter."""
        value = kind()
        self.call(key, ctypes.byref(value), *arguments)
        return value.value or 0

    def version(self) -> int:
        return int(self.get("driver_version", kind=c_int))

    def attempt(self, key: str, *arguments: Any) -> None:
        """Calls a function whose failure does not matter."""
        if self.functions[key](*arguments):
            self.clear_error()

    def clear_error(self) -> None:
        """Must follow every failure: see `executor.last_error`."""
        if self.vendor == "amd":
            self.functions["take_last_error"]()

    def error(self, status: int, doing: str) -> BaseException:
        self.clear_error()
        if raised := self.bindings.take_exception():
            return raised
        kind = OutOfMemoryError if status == ERROR_OUT_OF_MEMORY else DeviceError
        message = f"{doing} failed: {self._describe(status)} ({self.api} error {status})"
        if status == ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            message += (
                ". The program was compiled for a GPU with more compute units: "
                "compile it on this machine, or with --disable-passes recurrences"
            )
        return kind(message)

    def _describe(self, status: int) -> str:
        text = pointer()
        if self.vendor == "amd":
            text.value = self.functions["error_string"](status)
        else:
            self.functions["get_error_string"](status, ctypes.byref(text))
        return ctypes.string_at(text).decode(errors="replace") if text else "unknown error"

    def _bind(self, key: str) -> Any:
        symbol = self.symbol(key) or key
        if not hasattr(self.library, symbol):
            needed = "ROCm 6.0 or newer" if self.vendor == "amd" else "an NVIDIA driver for CUDA 12 or newer"
            raise DeviceError(f"{self.path} has no function {symbol}; install {needed}")
        return self.bindings.bind(symbol, FUNCTIONS[key].result, FUNCTIONS[key].parameters)
