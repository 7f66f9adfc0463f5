"""Learns of the handlers that `jax.ffi` registers, and marks a program's calls of them."""

import ctypes
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax._src.lib import xla_client
from jaxlib.cpu import _lapack
from jaxlib.mlir import ir

from hlocc.errors import UnsupportedError
from hlocc.frontend.stablehlo.attributes import AttributeReader
from hlocc.ir import DType
from hlocc.kernels import all_families
from hlocc.passes.ffi import FFI_CALL
from hlocc.runtime import ffi
from hlocc.runtime.ffi import abi, services

# The vendors that a registration serves, by its platform in lower case.
_VENDORS = {
    **dict.fromkeys(("cpu", "host"), ("cpu",)),
    **{"cuda": ("nvidia",), "gpu": ("nvidia",), "rocm": ("amd",)},
    "hlocc": ("cpu", "nvidia", "amd"),
}
_TYPED_FFI = 1  # the `api_version` of a registration
_INSIDE_XLA = ("xla_", "__xla")  # begin the names of handlers that need XLA's own runtime
_type_ids = itertools.count(1 << 32)  # above those that XLA gives out

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


@functools.cache
def watch_registrations() -> None:
    """Takes those made so far, and from now on sees each on its way to XLA."""
    ffi.HOST_HANDLERS.update(dict.fromkeys(_lapack.registrations(), _lapack.initialize))
    for name, stages in xla_client.custom_call_targets("Host").items():
        if isinstance(stages, dict):
            _note_handler(name, stages, "cpu", _TYPED_FFI)
    for platform, waiting in xla_client._custom_callback.items():
        for name, stages, api_version, _ in waiting:
            _note_handler(name, stages, platform, api_version)
    for name, registration in itertools.chain(*xla_client._custom_type_id.values()):
        _note_type(name, registration)
    for function, note in (
        ("register_custom_call_target", _note_handler),
        ("register_custom_type", _note_type),
    ):
        setattr(xla_client, function, functools.partial(_both, getattr(xla_client, function), note))


def _both(original: Any, note: Any, *arguments: Any, **keywords: Any) -> None:
    original(*arguments, **keywords)
    note(*arguments, **keywords)


def _note_handler(
    name: str | bytes, fn: Any, platform: str = "cpu", api_version: int = 0, traits: int = 0
) -> None:
    name = name.decode() if isinstance(name, bytes) else name
    if api_version == _TYPED_FFI and not name.startswith(_INSIDE_XLA):
        stages = fn if isinstance(fn, dict) else {"execute": fn}
        for vendor in _VENDORS.get(platform.lower(), ()):
            ffi.HANDLERS[vendor, name] = {stage: _address(capsule) for stage, capsule in stages.items()}


def _note_type(type_name: str, type_id: Mapping[str, object], platform: str = "cpu") -> None:
    number = ctypes.c_int64.from_address(_address(type_id["type_id"]))
    number.value = number.value or next(_type_ids)
    if "type_info" in type_id:
        info = abi.TypeInfo.from_address(_address(type_id["type_info"]))
        services.DELETERS[ctypes.addressof(number)] = info.deleter


def mark_calls(module: Any, bytecode: bytes, vendor: str) -> None:
    """Rewrites the calls of registered handlers, but for those that hlocc compiles itself, as `FFI_CALL`s."""
    if b"custom_call" not in bytecode:
        return
    names = {name for name in ffi.names(vendor) if name.encode() in bytecode}
    if not (names := names.difference(all_families().custom_calls)):
        return
    calls = []

    def collect(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value in names:
            calls.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for op in calls:
        _mark(op)


def _mark(op: Any) -> None:
    given = {name: op.attributes[name] for name in op.attributes}
    attributes = given.get("mhlo.backend_config", given.get("backend_config"))
    config = {
        "name": given["call_target_name"].value,
        "attributes": _attribute(attributes)["value"] if isinstance(attributes, ir.DictAttr) else {},
        "axis_orders": _axis_orders(op.operands, given.get("operand_layouts"))
        + _axis_orders(op.results, given.get("result_layouts")),
        "aliases": [
            (alias["operand_index"], (*alias.get("output_tuple_indices", ()), 0)[0])
            for alias in AttributeReader(
                str(given.get("output_operand_aliases", "[]")), "aliases"
            ).attribute()
        ],
    }
    if "mhlo.backend_config" in given:
        del op.attributes["mhlo.backend_config"]
    op.attributes["call_target_name"] = ir.StringAttr.get(FFI_CALL)
    op.attributes["backend_config"] = ir.StringAttr.get(json.dumps(config))


def _axis_orders(values: Any, layouts: Any) -> list[list[int]]:
    """Each array's axes from major to minor. A token has none."""
    if layouts is None:
        return [list(range(getattr(value.type, "rank", 0))) for value in values]
    return [np.asarray(layout).tolist()[::-1] if len(layout) else [] for layout in layouts]


def _attribute(attribute: Any) -> dict[str, Any]:
    """The form that `runtime.ffi.frames` reads. Numbers keep their types, since handlers check those."""
    if isinstance(attribute, ir.DictAttr):
        entries = [attribute[number] for number in range(len(attribute))]
        return {"kind": "dictionary", "value": {entry.name: _attribute(entry.attr) for entry in entries}}
    if isinstance(attribute, ir.StringAttr):
        return {"kind": "string", "value": attribute.value_bytes.hex()}
    text = str(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        kind, dtype = "scalar", _dtype(attribute.type)
        values = np.array(attribute.value).astype(dtype.numpy)
    elif isinstance(attribute, ir.DenseElementsAttr):
        dense = AttributeReader(text, "attribute").attribute()
        kind, dtype, values = "array", dense.shape.dtype, np.broadcast_to(dense.array(), dense.shape.dims)
    elif text.startswith("array<"):
        kind, dtype = "array", _dtype(text.removeprefix("array<").partition(":")[0].rstrip(">"))
        values = np.array(AttributeReader(text, "attribute").attribute(), dtype.numpy)
    else:
        raise UnsupportedError(
            f"an FFI handler cannot take the attribute {text}; pass a number, a string, a NumPy array or a dict"
        )
    return {"kind": kind, "dtype": dtype.name, "value": values.tobytes().hex()}


def _dtype(element: object) -> DType:
    return AttributeReader(f"tensor<{element}>", "attribute").type().dtype
