"""Builds the call frame of an FFI handler from a step's configuration."""

import ctypes
from collections.abc import Sequence
from typing import Any

from hlocc.ir import dtypes
from hlocc.runtime.ffi import abi


class Frame:
    """Owns all that the frame points at. Only the buffers' addresses change from call to call."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._kept: list[Any] = []
        operands, results = ([self._buffer(*x) for x in config[key]] for key in ("operands", "results"))
        self._buffers = list(zip(operands + results, config["places"]))
        self._struct = abi.CallFrame(
            struct_size=abi.CALL_FRAME_SIZE,
            operands=self._buffer_list(operands),
            results=self._buffer_list(results),
            attributes=self._dictionary(config["attributes"]),
        )

    def point_at(self, pointers: Sequence[int]) -> None:
        for buffer, place in self._buffers:
            buffer.data = pointers[place]

    def for_stage(self, stage: str, api: int, context: object) -> Any:
        frame = self._struct
        frame.api, frame.context, frame.stage, frame.future = api, context, abi.STAGES.index(stage), None
        return frame

    def _address(self, value: Any) -> int:
        self._kept.append(value)
        return ctypes.addressof(value)

    def _addresses(self, values: Sequence[Any]) -> Any:
        return _array(ctypes.c_void_p, [self._address(value) for value in values])

    def _buffer(self, dtype: str, dims: Sequence[int]) -> Any:
        return abi.new(abi.Buffer, abi.DATA_TYPES[dtype], None, len(dims), _array(ctypes.c_int64, dims))

    def _buffer_list(self, buffers: Sequence[Any]) -> Any:
        kinds = _array(ctypes.c_int, [abi.BUFFER] * len(buffers))
        return abi.new(abi.Buffers, len(buffers), kinds, self._addresses(buffers))

    def _dictionary(self, attributes: dict[str, Any]) -> Any:
        names = sorted(attributes, key=str.encode)  # handlers rely on the order
        return abi.new(
            abi.Attributes,
            len(names),
            _array(ctypes.c_int, [abi.ATTRIBUTE_KINDS[attributes[name]["kind"]] for name in names]),
            self._addresses([_span(name.encode()) for name in names]),
            self._addresses([self._attribute(**attributes[name]) for name in names]),
        )

    def _attribute(self, kind: str, value: Any, dtype: str = "") -> Any:
        """`value` is a dictionary's entries, and otherwise bytes in hexadecimal."""
        if kind == "dictionary":
            return self._dictionary(value)
        data = bytes.fromhex(value)
        if kind == "string":
            return _span(data)
        address = self._address(ctypes.create_string_buffer(data))
        if kind == "scalar":
            return abi.Scalar(abi.DATA_TYPES[dtype], address)
        return abi.Array(abi.DATA_TYPES[dtype], len(data) // dtypes.by_name(dtype).itemsize, address)


def _array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)


def _span(data: bytes) -> Any:
    return abi.ByteSpan(data, len(data))
