"""DLPack for the plugin's arrays. JAX's own code for it refuses a platform that it does not know."""

import ctypes
from typing import Any

import jax
import jax.dlpack
import numpy as np
from jax._src import array
from jax._src import dlpack as jax_dlpack

from hlocc.ir import dtypes
from hlocc.pjrt import PLATFORM, bridge, protocol
from hlocc.pjrt.client import Client
from hlocc.pjrt.native import buffers, records, tensors

_DEVICE_TYPES = {"cpu": 1, "nvidia": 2, "amd": 10}  # DLDeviceType
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}  # DLDataTypeCode
_BFLOAT = 4


def _type_word(dtype: dtypes.DType) -> int:
    """A DLDataType: the code, the bits and one lane."""
    if dtype.is_narrow or dtype.kind not in _TYPE_CODES:
        raise BufferError(f"hlocc cannot exchange {dtype} through DLPack")
    return (_BFLOAT if dtype is dtypes.BF16 else _TYPE_CODES[dtype.kind]) | 8 * dtype.itemsize << 8 | 1 << 16


class Exchange:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._is_emulated = bool(client.records[0].is_emulated)
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_int64] * 3)
        self._new_capsule = prototype(bridge.library().address(tensors.new_capsule))

    def place_of(self, x: Any) -> tuple[int, int]:
        if len(x.devices()) != 1:
            raise BufferError("only an array on one device can be exported through DLPack")
        if self._is_emulated:
            raise BufferError("other libraries cannot use the emulator's memory; use np.asarray")
        device = self._client.devices[next(iter(x.devices())).id]
        return _DEVICE_TYPES[device.vendor], 0 if device.vendor == "cpu" else device.ordinal

    def export(self, x: Any, *, dl_device: Any = None, copy: bool | None = None, **_: Any) -> Any:
        """An array as a DLPack capsule.

        The array is finished first, so that it is safe on any stream of the consumer.
        """
        if dl_device is not None and dl_device[0] == _DEVICE_TYPES["cpu"] and self._client.target.is_gpu:
            if copy is False:
                raise BufferError("an array on a GPU cannot reach the host without a copy")
            return np.array(x).__dlpack__()
        kind, ordinal = self.place_of(x)
        if dl_device is not None and tuple(dl_device) != (kind, ordinal):
            raise BufferError(f"hlocc cannot export to the device {dl_device}")
        type_word = _type_word(dtypes.BY_NUMPY[x.dtype])
        x = jax.block_until_ready(x.copy() if copy else x)
        return self._new_capsule(self._hold(x).address, kind | ordinal << 32, x.ndim | type_word << 32)

    def _hold(self, x: Any) -> records.Buffer:
        """Takes a hold on an array's buffer.

        JAX does not tell an array's PJRT_Buffer, so asking for its address leaves a note.
        """
        while True:
            data, buffer = x.unsafe_buffer_pointer(), records.Buffer(bridge.state().exported)
            if buffer.data == data:  # else another thread asked meanwhile
                bridge.check(bridge.native(buffers.hold)(buffer.address))
                return buffer

    def receive(self, source: Any, device: Any) -> Any:
        """A copy of a dense tensor that lies on one of the client's GPUs."""
        ordinal = source.__dlpack_device__()[1]
        number = next((n for n, gpu in enumerate(self._client.devices) if gpu.ordinal == ordinal), None)
        if number is None:
            raise BufferError(f"the tensor is on GPU {ordinal}, which hlocc is not using")
        gpu: Any = self._client.devices[number]
        capsule = source.__dlpack__(stream=gpu.stream)  # never renamed, so dropping it frees the tensor
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = tensors.ManagedTensor(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
        known = [t for t in protocol.TYPE_CODES if t.kind in _TYPE_CODES and not t.is_narrow]
        dtype = {_type_word(t): t.numpy for t in known}.get(tensor.rank_and_type >> 32)
        if dtype is None:
            raise BufferError("hlocc cannot import a tensor of this type through DLPack")
        shape = bridge.read_words(tensor.shape, bridge.read_int32(tensor.rank_and_type))
        order = list(range(len(shape)))
        if tensor.strides and all(shape):
            strides = bridge.read_words(tensor.strides, len(shape))
            order.sort(key=lambda axis: -strides[axis])
            dense = np.cumprod([1, *(shape[axis] for axis in order[:0:-1])])[::-1]
            if any(shape[axis] > 1 and strides[axis] != step for axis, step in zip(order, dense)):
                raise BufferError("hlocc imports only dense tensors through DLPack")
        with jax.enable_x64(True):
            x = jax.numpy.empty([shape[axis] for axis in order], dtype, device=jax.devices(PLATFORM)[number])
            if x.nbytes:
                gpu.activate()
                start = tensor.data + tensor.byte_offset
                gpu.driver.call("copy_on_device", x.unsafe_buffer_pointer(), start, x.nbytes, gpu.stream)
                gpu.synchronize()
            x = x.transpose(np.argsort(order).tolist())
        return jax.device_put(x.astype(jax.dtypes.canonicalize_dtype(dtype)), device)


def register(client: Client) -> None:
    exchange = Exchange(client)
    kind: Any = array.ArrayImpl
    export, place, receive = kind.__dlpack__, kind.__dlpack_device__, jax_dlpack.from_dlpack

    def is_ours(x: Any) -> bool:
        return next(iter(x.devices())).platform == PLATFORM

    def from_dlpack(
        external_array: Any, device: Any = None, copy: bool | None = None, **keywords: Any
    ) -> Any:
        where = getattr(external_array, "__dlpack_device__", lambda: (None,))()[0]
        if client.target.is_gpu and where == _DEVICE_TYPES[client.target.vendor]:
            if copy is False:
                raise ValueError("hlocc copies a tensor that it imports, and copy=False forbids that")
            return exchange.receive(external_array, device)
        x = receive(external_array, device, copy, **keywords)
        # Left on JAX's own CPU device, it would draw the programs that use it away from hlocc.
        stays = device is not None or copy is False or jax.default_backend() != PLATFORM
        return x if stays else jax.device_put(x, jax.devices()[0])

    kind.__dlpack__ = lambda x, **options: (exchange.export if is_ours(x) else export)(x, **options)
    kind.__dlpack__ = lambda x, **options: (exchange.export if is_ours(x) else export)(x, **options)
    kind.__dlpack_device__ = lambda x: (exchange.place_of if is_ours(x) else place)(x)
    from_dlpack.__doc__ = receive.__doc__
    for module in (jax_dlpack, jax.dlpack):
        vars(module)["from_dlpack"] = from_dlpack
