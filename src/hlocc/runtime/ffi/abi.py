"""The structs and numbers of XLA's `xla/ffi/api/c_api.h`."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p, py_object
from typing import Any

VERSION = (0, 4)
STAGES = ("instantiate", "prepare", "initialize", "execute")
RUN_STAGES = STAGES[1:]
BUFFER = 1  # the one kind of argument and of result
ATTRIBUTE_KINDS = {"array": 1, "dictionary": 2, "scalar": 3, "string": 4}
DATA_TYPES = {
    **{"pred": 1, "s8": 2, "s16": 3, "s32": 4, "s64": 5, "u8": 6, "u16": 7, "u32": 8, "u64": 9},
    **{"f16": 10, "f32": 11, "f64": 12, "c64": 15, "bf16": 16, "token": 17, "c128": 18},
    **{"f8e5m2": 19, "f8e4m3fn": 20, "f8e4m3b11fnuz": 23, "f8e5m2fnuz": 24, "f8e4m3fnuz": 25},
    **{"f8e4m3": 28, "f8e3m4": 29, "f8e8m0fnu": 33},
}
UNKNOWN_ERROR = 2

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)
Task = Deleter = ctypes.CFUNCTYPE(None, c_void_p)


def _plain(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(**fields: Any) -> Any:
    """A struct that begins with its size and a list of extensions."""
    return _plain(struct_size=c_size_t, extension_start=c_void_p, **fields)


def new(struct: Any, *fields: Any) -> Any:
    return struct(ctypes.sizeof(struct), None, *fields)


ByteSpan = _plain(data=c_char_p, size=c_size_t)
Scalar = _plain(dtype=c_int, value=c_void_p)
Array = _plain(dtype=c_int, size=c_size_t, data=c_void_p)
Buffer = _sized(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Buffers = _sized(size=c_int64, kinds=POINTER(c_int), buffers=POINTER(c_void_p))
Attributes = _sized(size=c_int64, kinds=POINTER(c_int), names=POINTER(c_void_p), values=POINTER(c_void_p))
CallFrame = _sized(
    api=c_void_p,
    context=py_object,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
    future=c_void_p,
)
CALL_FRAME_SIZE = CallFrame.future.offset  # handlers require exactly this
TypeInfo = _sized(deleter=c_void_p)
Version = _sized(major=c_int, minor=c_int)

_State = _sized(context=py_object, stage=c_int, type_id=c_void_p, state=c_void_p)
_Future = _sized(future=c_void_p, error=c_void_p)

# The functions of the host's table in order, each with the struct that it takes. None marks one that hlocc lacks.
FUNCTIONS = {
    "create_error": _sized(message=c_char_p, code=c_int),
    "describe_error": _sized(error=c_void_p, message=c_char_p, code=c_int),
    "destroy_error": _sized(error=c_void_p),
    "register_handler": None,
    "get_stream": _sized(context=py_object, stream=c_void_p),
    "register_type": None,
    "get_user_data": None,
    "set_state": _State,
    "get_state": _State,
    "allocate": _sized(context=py_object, size=c_size_t, alignment=c_size_t, data=c_void_p),
    "free": _sized(context=py_object, size=c_size_t, data=c_void_p),
    "schedule": _sized(context=py_object, task=c_void_p, data=c_void_p),
    "count_threads": _sized(context=py_object, count=POINTER(c_int64)),
    "create_future": _Future,
    "complete_future": _Future,
    "fail_future": _Future,
    "get_run_id": _sized(context=py_object, run_id=c_int64),
    "get_device_ordinal": _sized(context=py_object, ordinal=c_int32),
    "find_extension": _sized(context=py_object, kind=c_int64, extension=c_void_p),
    "get_custom_options": None,
    "get_logical_device": None,
}
Api = _sized(version=Version, internal=c_void_p, functions=Handler * len(FUNCTIONS))
