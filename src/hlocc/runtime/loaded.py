"""A program that is ready to run on one device."""

import array
import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlocc import config
from hlocc.errors import UsageError
from hlocc.ir import Shape, dtypes
from hlocc.native.language import Words
from hlocc.program import thunks as t
from hlocc.runtime import callbacks as host_callbacks
from hlocc.runtime import collectives, commands, dlpack, ffi, libraries, probes
from hlocc.runtime.device import Array, Device, data_address, format_bytes, host_view, native_library
from hlocc.runtime.executor import graphs, memory, records, runner

ARGUMENT_ALIGNMENT = 16
BUFFERS_IN_REPORT = 5


class LoadedProgram:
    """A program whose kernels and constants are on a device.

    `plan` is what `executor.runner.execute` takes.

    `member` is this device's place among those that run the program together, by default its MPI rank.
    `use_graphs` overrides the device's choice.
    """

    def __init__(
        self,
        program: t.Program,
        device: Device,
        *,
        callbacks: Sequence[host_callbacks.Callback] = (),
        member: collectives.Member | None = None,
        after_step: probes.AfterStep | None = None,
        use_graphs: bool | None = None,
    ) -> None:
        self.program, self.device = program, device
        self._calls: dict[str, Callable[[dict[str, Any], Device], libraries.Run]] = {}
        thunks = self._with_own_steps(callbacks, member, after_step)
        self._result_sizes = [shape.nbytes for shape in program.results]
        if program.temp_bytes + sum(self._result_sizes) >= memory.LARGEST:
            raise device.out_of_memory(self._needs())
        device.activate()
        functions, unload = device.load_kernels(program.kernels)
        device.adapt_to(program, functions)
        self._constants = device.put(np.frombuffer(program.constants, np.uint8))
        steps = [thunk for thunk in t.walk(thunks) if isinstance(thunk, t.LibraryThunk)]
        self._runs = [self._prepare(step) for step in steps]
        self._use_graphs = device.uses_graphs if use_graphs is None else use_graphs
        self._call_numbers = {id(step): len(functions) + number for number, step in enumerate(steps)}
        self._functions = functions + [id(run) for run in self._runs]
        self._first_result = t.FIRST_PARAMETER + len(program.parameters)
        self._no_results = bytes(8 * len(program.results))
        self._plans: list[records.Plan] = []
        release = partial(_unload, device, self._plans, unload, self._runs)
        weakref.finalize(self, device.when_idle, release).atexit = False
        self.thunks, self.plan = thunks, self.plan_of(thunks)

    def plan_of(self, thunks: Sequence[t.Thunk], *, allows_graphs: bool = True) -> records.Plan:
        """The plan that runs these of `self.thunks`."""
        program = self.program
        encoder = commands.Encoder(
            program,
            lambda step: self._call_numbers[id(step)],
            self._can_capture,
            branches=self.device.vendor == "nvidia",
        )
        code = encoder.encode(thunks, graphs=self._use_graphs and allows_graphs)
        plan = records.Plan.new(
            machine=self.device.machine,
            code=Words.new(code),
            length=len(code),
            functions=Words.new(self._functions),
            graphs=Words.new([0] * encoder.graph_count),
            graph_count=encoder.graph_count,
            constants=self._constants.address,
            temp_bytes=program.temp_bytes,
            first_result=self._first_result,
            result_count=len(program.results),
            result_sizes=Words.new(self._result_sizes),
            donors=Words.new(commands.donors(program)),
            recent_blocks=Words.new([0, 0] * (len(program.results) + 1)) if encoder.graph_count else 0,
        )
        self._plans.append(plan)
        return plan

    def _with_own_steps(
        self,
        callbacks: Sequence[host_callbacks.Callback],
        member: collectives.Member | None,
        after_step: probes.AfterStep | None,
    ) -> tuple[t.Thunk, ...]:
        """Sets up the library steps that the runtime serves itself, and returns the thunks to run."""
        program, thunks = self.program, self.program.thunks
        self._calls["callback"] = partial(host_callbacks.prepare, callbacks)
        self._calls[ffi.NAME] = ffi.prepare
        if after_step is None and config.FIND_NAN.get():
            after_step = probes.nan_finder(program, self.device)
        if after_step:
            self._calls[probes.NAME] = partial(probes.prepare, after_step)
            thunks = probes.probed(thunks)
        if any(isinstance(x, t.LibraryThunk) and x.name == collectives.NAME for x in t.walk(thunks)):
            team = collectives.Collectives(program, self.device, member)
            self._calls[collectives.NAME] = team.prepare
            thunks = team.overlapped(thunks)
        return thunks

    def _prepare(self, step: t.LibraryThunk) -> libraries.Run:
        prepare = self._calls.get(step.name) or partial(libraries.prepare, step.name)
        return prepare(step.config, self.device)

    def _can_capture(self, step: t.LibraryThunk) -> bool:
        return step.name not in self._calls and libraries.can_capture(step.name, step.config, self.device)

    def __call__(self, arguments: Sequence[Any], donate: bool = False) -> list[Array]:
        """With `donate`, each `Array` that is given for a donated parameter gives its memory to a result."""
        device, parameters = self.device, self.program.parameters
        if len(arguments) != len(parameters):
            raise UsageError(f"the program takes {len(parameters)} arguments, but was given {len(arguments)}")
        held: list[Any] = []
        addresses = [
            value.address
            if type(value) is Array and value.device is device and value.type == shape and value.address
            else self._place(value, number, held)
            for number, (value, shape) in enumerate(zip(arguments, parameters))
        ]
        bases = array.array("q", [0, 0, *addresses])
        bases.frombytes(self._no_results)
        if device.dead:
            device.collect()
        donors = self._donate(arguments, addresses, bases) if donate else ()
        status = device.execute(self.plan.address, bases.buffer_info()[0])
        if held and (lent := [x for x in held if isinstance(x, dlpack.Borrowed)]):
            device.keep_until_done(lent)
        if status:
            raise self.error(status)
        for donor in donors:
            donor.address = 0
        results = zip(bases[self._first_result :], self.program.results, self._result_sizes)
        return [Array(device, address, shape, size) for address, shape, size in results]

    def _donate(
        self, arguments: Sequence[Any], addresses: list[int], bases: "array.array[int]"
    ) -> list[Array]:
        """Points results at their donors. An array that is passed twice must last, so it is copied as usual."""
        donors, uses = [], collections.Counter(addresses)
        for parameter, result in self.program.donations.items():
            value = arguments[parameter]
            if type(value) is Array and value.address == addresses[parameter] and uses[value.address] == 1:
                bases[self._first_result + result] = value.address
                donors.append(value)
        return donors

    def _borrow(self, value: Any, number: int, held: list[Any]) -> int:
        """The address of another library's tensor that lies on this GPU."""
        shape, tensor = self.program.parameters[number], dlpack.borrow(value, self.device.stream)
        if (found := Shape(tensor.dtype, tensor.dims)) != shape:
            raise UsageError(f"argument {number} must be {shape}, not {found}")
        if tensor.strides:
            raise UsageError(f"argument {number} must be contiguous, but its strides are {tensor.strides}")
        held.append(tensor)
        if tensor.address % ARGUMENT_ALIGNMENT == 0:
            return tensor.address
        held.append(copy := self.device.copy_of(tensor.address, shape))
        return copy.address

    def _place(self, value: Any, number: int, held: list[Any]) -> int:
        shape = self.program.parameters[number]
        if shape.dtype is dtypes.TOKEN:
            return self._constants.address
        if type(value) not in (np.ndarray, Array) and hasattr(value, "__dlpack_device__"):
            with contextlib.suppress(BufferError):  # NumPy may still read what DLPack cannot describe
                place = tuple(value.__dlpack_device__())
                if place[0] == dlpack.DEVICE_TYPES["cpu"]:
                    value = _on_host(dlpack.borrow(value, None))
                elif place == self.device.dlpack_place():
                    return self._borrow(value, number, held)
        values = checked_argument(value, shape, number)
        if self.device.vendor == "cpu" and values.flags.c_contiguous:
            address = data_address(values)
            if address % ARGUMENT_ALIGNMENT == 0:
                held.append(values)
                return address
        held.append(copy := self.device.put(values))
        return copy.address

    def error(self, status: int) -> BaseException:
        """The exception for a status of the native runner."""
        if status == records.OUT_OF_MEMORY:
            self.device.synchronize()  # an allocation also fails after a fault, which is then the real cause
            return self.device.out_of_memory(self._needs())
        return self.device.error(status, f"running {self.program.name}")

    def _needs(self) -> str:
        program = self.program
        buffers = [(size, f"{program.results[n]}, result {n}") for n, size in enumerate(self._result_sizes)]
        buffers += [(report.place.size, f"{report.shape}, {report.origin}") for report in program.buffers]
        buffers.sort(key=lambda buffer: -buffer[0])
        return "\n".join(
            [
                f"{program.name} needs {format_bytes(program.temp_bytes)} of scratch memory and "
                f"{format_bytes(sum(self._result_sizes))} for its results. Its largest buffers are:",
                *(f"  {format_bytes(size):>10}  {text}" for size, text in buffers[:BUFFERS_IN_REPORT]),
            ]
        )


def _on_host(tensor: dlpack.Borrowed) -> np.ndarray:
    dtype = tensor.dtype.numpy
    strides = tensor.strides and [stride * dtype.itemsize for stride in tensor.strides]
    first = host_view(tensor.address, dtype.itemsize, tensor).view(f"V{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(first, tensor.dims, strides).view(dtype)


def checked_argument(value: Any, shape: Shape, number: int) -> np.ndarray:
    """An argument as an array of exactly the parameter's type, which Python numbers and lists take if they fit."""
    wanted = shape.dtype.numpy
    if type(value) is np.ndarray and value.dtype == wanted and value.shape == shape.dims:
        return value
    try:
        values = np.asarray(value)
        if (
            type(value) in (bool, int, float, complex, list)
            and values.dtype.kind in _NUMBER_KINDS[shape.dtype.kind]
        ):
            values = np.asarray(value, wanted)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise UsageError(f"argument {number} must be {shape}: {error}") from None
    if values.dtype != wanted or values.shape != shape.dims:
        dtype = dtypes.BY_NUMPY.get(values.dtype)
        found = Shape(dtype, values.shape) if dtype else f"{type(value).__name__} of {values.dtype}"
        raise UsageError(
            f"argument {number} must be {shape} ({wanted}, shape {shape.dims}), "
            f"not {found} ({values.dtype}, shape {values.shape})"
        )
    return values


_NUMBER_KINDS = {"pred": "b", "signed": "biu", "unsigned": "biu", "float": "biuf", "complex": "biufc"}


def _unload(
    device: Device, plans: list[records.Plan], unload_kernels: Callable[[], None], _runs: object
) -> None:
    """Frees a program's graphs and kernels. `_runs` keeps its library calls alive for any queued work."""
    for plan in plans:
        native_library().function(graphs.discard)(plan.address)
        native_library().function(runner.forget_blocks)(plan.address)
    unload_kernels()
    if device.allocator.cached > device.allocator.cache_limit:
        native_library().function(memory.trim)(device.allocator.address)
