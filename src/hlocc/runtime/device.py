"""What every device offers, and the arrays that live on one."""

import abc
import array
import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from hlocc import native
from hlocc.errors import OutOfMemoryError, UsageError
from hlocc.ir import Shape, dtypes
from hlocc.native.language import Words
from hlocc.program.kernel import CompiledKernel
from hlocc.program.thunks import Program
from hlocc.runtime import dlpack
from hlocc.runtime.executor import cpython, graphs, memory, runner, stamps, uploads
from hlocc.runtime.executor.records import Allocator, Gpu, Machine, Pool

T = TypeVar("T")


def native_library() -> native.Library:
    return native.load(runner, memory, graphs, uploads, stamps, cpython)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def data_address(values: np.ndarray) -> int:
    """An array's data pointer, read from NumPy's object. `values.ctypes.data` takes ten times as long."""
    return ctypes.c_int64.from_address(id(values) + object.__basicsize__).value


def host_view(address: int, size: int, owner: object) -> np.ndarray:
    """Bytes of host memory, as an array that keeps `owner` alive."""
    if not size:
        return np.empty(0, np.uint8)
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Device(abc.ABC):
    """A CPU or a GPU, with its memory. Work runs in the order that it was queued, by whichever threads."""

    name: str
    vendor: str  # amd, nvidia or cpu
    chip: str
    ordinal: int
    model = ""
    stream = 0
    driver_version = 0

    def __init__(self, allocator: Allocator, **parts: Gpu | Pool) -> None:
        library = native_library()
        native.immortal(self)
        allocator.heaps = Words.new([0] * memory.HEAP_WORDS)
        self.allocator = allocator
        self.machine = Machine.new(
            allocator=allocator,
            check_signals=library.address(cpython.check_signals),
            call_object=library.address(cpython.call_object),
            raise_held=library.address(cpython.raise_held),
            **parts,
        )
        self.execute = library.function(cpython.execute, hold_gil=True)
        self._allocate = library.function(memory.allocate)
        self._release_all = library.function(memory.release_all)
        self.dead: list[int] = []  # the address and the size of each array that died since `collect`
        self._shared: dict[Any, Any] = {}
        self._lock, self._collecting = threading.RLock(), threading.Lock()

    def __repr__(self) -> str:
        return self.name

    def shared(self, key: Any, make: Callable[[], T]) -> T:
        """The device's one object for `key`, such as a library's handle."""
        with self._lock:
            if key not in self._shared:
                self._shared[key] = make()
            return self._shared[key]

    def collect(self) -> None:
        """Releases dead arrays' memory, in one native call rather than one for each."""
        with self._collecting:
            words = array.array("q", self.dead[:])
            del self.dead[: len(words)]
        self._release_all(self.allocator.address, *words.buffer_info())

    def empty(self, shape: Shape | int) -> "Array":
        """An array of this shape, or of this many bytes."""
        shape = Shape(dtypes.U8, (shape,)) if isinstance(shape, int) else shape
        self.collect()
        address = self._allocate(self.allocator.address, min(shape.nbytes, memory.LARGEST))
        if not address:
            raise self.out_of_memory(f"{shape} needs {format_bytes(shape.nbytes)}")
        return Array(self, address, shape, shape.nbytes)

    def put(self, values: np.ndarray) -> "Array":
        values = np.asarray(values, order="C")
        copy = self.empty(Shape(dtypes.BY_NUMPY[values.dtype], values.shape))
        self.write(copy.address, data_address(values), values.nbytes)
        return copy

    def dlpack_place(self) -> tuple[int, int]:
        """DLPack's device type and number."""
        return dlpack.DEVICE_TYPES["cpu"], 0

    def copy_of(self, address: int, shape: Shape) -> "Array":
        """A new array with the bytes at an address on this device."""
        copy = self.empty(shape)
        self.write(copy.address, address, shape.nbytes)
        return copy

    def hand_over(self, stream: int | None) -> None:  # noqa: B027
        """Makes another library's stream, as DLPack numbers it, wait for the work queued so far."""

    def keep_until_done(self, lent: object) -> None:  # noqa: B027
        """Holds on to another library's memory while the work queued so far may read it."""

    def out_of_memory(self, need: str) -> OutOfMemoryError:
        held = format_bytes(self.allocator.in_use)
        return OutOfMemoryError(f"{self.name} is out of memory, with {held} in live arrays: {need}")

    def activate(self) -> None:  # noqa: B027
        """Makes this the calling thread's device."""

    def adapt_to(self, program: Program, functions: Sequence[int]) -> None:  # noqa: B027
        """Readies the device for a program whose kernels it has just loaded."""

    @property
    def uses_graphs(self) -> bool:
        return False

    def without_captures(self) -> contextlib.AbstractContextManager[None]:
        """Must surround the setting up of a vendor's library."""
        return contextlib.nullcontext()

    def when_idle(self, release: Callable[[], None]) -> None:
        """Calls `release` once the work that is queued now is done. It never waits, so finalizers may use it."""
        release()

    def trim(self) -> None:
        """Returns all cached memory to the system."""
        self.collect()
        native_library().function(memory.trim)(self.allocator.address)

    def error(self, status: int, doing: str) -> BaseException:
        """The exception for a positive status of the native runner."""
        raise NotImplementedError

    @abc.abstractmethod
    def write(self, address: int, host_address: int, size: int) -> None:
        """Copies from the host. The host memory may be reused once this returns."""

    @abc.abstractmethod
    def read(self, address: int, size: int) -> np.ndarray:
        """The bytes, once all queued work is done. On the host they are not copied."""

    @abc.abstractmethod
    def load_kernels(self, kernels: Sequence[CompiledKernel]) -> tuple[list[int], Callable[[], None]]:
        """The kernels' addresses or handles, and the function that unloads them."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work, and raises any error that it met."""

    @abc.abstractmethod
    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues."""


class Array:
    """A result. It stays on its device until NumPy reads it, and can be passed to another call."""

    __slots__ = ("__weakref__", "address", "device", "nbytes", "type")

    def __init__(self, device: Device, address: int, shape: Shape, nbytes: int) -> None:
        self.device, self.address, self.type, self.nbytes = device, address, shape, nbytes

    def __del__(self) -> None:
        if self.address:
            self.device.dead.extend((self.address, self.nbytes))

    def live_address(self) -> int:
        if not self.address:
            raise UsageError(f"this {self.type} was donated to a call, and its memory now holds a result")
        return self.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_place()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the memory, unless `copy` is set or the consumer wants it on the host."""
        device, host = self.device, (dlpack.DEVICE_TYPES["cpu"], 0)
        own, place = device.dlpack_place(), tuple(dl_device or device.dlpack_place())
        if place not in (own, host):
            raise BufferError(f"an array on {device} cannot be exported to the device {place}")
        if place == host and (copy or device.vendor != "cpu"):
            if copy is False:
                raise BufferError(f"an array on {device} cannot reach the host without a copy")
            return dlpack.export(np.array(self).reshape(-1).view(np.uint8), self.type, place, max_version)
        shared = device.copy_of(self.live_address(), self.type) if copy else self
        device.hand_over(stream)
        return dlpack.export(
            host_view(shared.live_address(), self.nbytes, shared), self.type, place, max_version
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.dims

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype.numpy

    def block_until_ready(self) -> "Array":
        self.device.synchronize()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.live_address()
        if not self.nbytes:
            return np.zeros(self.block_until_ready().shape, dtype or self.dtype)
        if self.device.vendor == "cpu":
            view = host_view(self.address, self.nbytes, self).view(self.dtype).reshape(self.shape)
            return np.array(view, dtype, copy=copy)
        if copy is False:
            raise UsageError(f"an array on {self.device} cannot be read without a copy")
        return np.asarray(
            self.device.read(self.address, self.nbytes).view(self.dtype).reshape(self.shape), dtype
        )

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies or pickles as a NumPy array, since two owners of one block would release it twice."""
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<{self.type} on {self.device}>"
