"""Copies between the host and devices. A dense array on its way to a device is handled natively."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.ir import Shape
from hlocc.pjrt import bridge, protocol
from hlocc.pjrt.client import Client
from hlocc.pjrt.native import buffers, events, records
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import GpuDevice


def _view(address: int, shape: Shape, strides: tuple[int, ...] | None) -> np.ndarray:
    """The host's memory as an array of raw elements."""
    if not shape.nbytes:
        return np.empty(0, np.uint8)
    element = np.dtype(f"V{shape.dtype.itemsize}")
    first = np.frombuffer(
        (ctypes.c_char * (element.itemsize if strides else shape.nbytes)).from_address(address), element
    )
    return (
        np.lib.stride_tricks.as_strided(first, shape.dims, strides) if strides else first.reshape(shape.dims)
    )


def _write(device: Device, values: np.ndarray, address: int) -> None:
    values = np.ascontiguousarray(values)
    device.write(address, values.ctypes.data, values.nbytes)


def shape_of(element_type: int, dims: int, rank: int) -> Shape:
    dtype = protocol.ELEMENT_TYPES[element_type] if element_type < len(protocol.ELEMENT_TYPES) else None
    if dtype is None:
        raise UnsupportedError(f"PJRT's element type {element_type} is not supported")
    if rank > records.MAX_RANK:
        raise UnsupportedError(f"an array may have {records.MAX_RANK} dimensions, not {rank}")
    return Shape(dtype, bridge.read_words(dims, rank))


class Transfers:
    def __init__(self, client: Client) -> None:
        self._client = client

    def _new_buffer(
        self, device: records.Device, element_type: int, dims: int, rank: int, fill: Callable[[int], None]
    ) -> int:
        """`fill` writes the values to the address that it is given."""
        shape = shape_of(element_type, dims, rank)
        size = shape.nbytes
        data = bridge.native(buffers.reserve, False)(device.address, size)
        if not data:
            raise self._client.by_address[device.address].out_of_memory(f"{shape} does not fit")
        try:
            fill(data)
        except BaseException:
            bridge.native(buffers.release)(device.address, data, size)
            raise
        buffer = bridge.native(buffers.new_buffer)(device.address, element_type, rank, dims, size, data)
        records.Buffer(buffer).ticket = bridge.native(events.take_ticket)(device.address)
        return buffer

    @contextlib.contextmanager
    def _held(self, buffer: records.Buffer) -> Iterator[Device]:
        """Keeps a buffer's data alive, and gives its device."""
        bridge.check(bridge.native(buffers.hold)(buffer.address))
        try:
            yield self._client.by_address[buffer.device.address]
        finally:
            bridge.native(buffers.let_go)(buffer.address)

    def client_bufferfromhostbuffer(self, args: protocol.Client_BufferFromHostBuffer) -> None:
        device = records.Memory(args.memory).device if args.memory else records.Device(args.device)
        element_type = bridge.read_int32(args.type)
        shape = shape_of(element_type, args.dims, args.rank)
        values = _view(args.data, shape, bridge.read_words(args.strides, args.stride_count))
        fill = partial(_write, self._client.own_device(device.address), values)
        args.buffer = self._new_buffer(device, element_type, args.dims, args.rank, fill)
        records.Buffer(args.buffer).memory = args.memory

    def buffer_tohostbuffer(self, args: protocol.Buffer_ToHostBuffer) -> None:
        buffer = records.Buffer(args.buffer)
        args.event = bridge.state().ready
        if not args.data:
            args.size = buffer.size
            return
        shape = shape_of(buffer.type, buffer.address + buffer.SIZE, buffer.rank)
        order = list(range(shape.rank))
        if args.layout:
            layout = protocol.TiledLayout(args.layout)
            order = list(reversed(bridge.read_words(layout.minor_to_major, layout.rank)))
        with self._held(buffer) as device:
            data = device.read(buffer.data, buffer.size)
            if buffer.size:
                values = _view(data.ctypes.data, shape, None).transpose(order)
                _view(args.data, Shape(shape.dtype, values.shape), None)[...] = values

    def _copy(self, buffer: records.Buffer, device: records.Device) -> int:
        with self._held(buffer) as source:
            fill = partial(self._transfer, buffer, source, self._client.own_device(device.address))
            return self._new_buffer(device, buffer.type, buffer.address + buffer.SIZE, buffer.rank, fill)

    def _transfer(self, buffer: records.Buffer, source: Device, target: Device, address: int) -> None:
        """Goes through the host while a program holds the lock, since its callback may be the caller."""
        lock = self._client.several_devices
        if isinstance(source, GpuDevice) and isinstance(target, GpuDevice) and lock.acquire(blocking=False):
            try:
                target.copy_from(source, address, buffer.data, buffer.size)
            finally:
                lock.release()
        else:
            _write(target, source.read(buffer.data, buffer.size), address)

    def buffer_copytodevice(self, args: protocol.Buffer_CopyToDevice) -> None:
        args.copy = self._copy(records.Buffer(args.buffer), records.Device(args.device))

    def buffer_copytomemory(self, args: protocol.Buffer_CopyToMemory) -> None:
        args.copy = self._copy(records.Buffer(args.buffer), records.Memory(args.memory).device)
        records.Buffer(args.copy).memory = args.memory
