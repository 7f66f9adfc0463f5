"""What an FFI handler may ask of its host: errors, the stream, state, scratch memory, threads and futures."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hlocc.errors import UnsupportedError, UsageError
from hlocc.intmath import round_up
from hlocc.runtime.device import Array, Device
from hlocc.runtime.ffi import abi

# By the address of a state type's id, the function that destroys a state of that type.
DELETERS: dict[int, int] = {}

_THREADS = os.cpu_count() or 1
_handles = itertools.count(1)
_errors: dict[int, tuple[bytes, int]] = {}  # each has a message and a code
_futures: dict[int, Future[int | None]] = {}  # each gives an error, if any


class Context:
    """What the handler of one step is called with."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream, self.run_id = device, device.stream, 0
        self.states: dict[int, tuple[int, int]] = {}  # by stage: the address of its type's id, and its own
        self.scratch: dict[int, Array] = {}

    def begin_run(self, stream: int) -> None:
        """A state from `instantiate` lasts as long as the program, and any other until the next run."""
        self.stream, self.run_id = stream, next(_handles)
        self.drop_states(abi.STAGES.index("prepare"))

    def drop_states(self, first_stage: int = 0) -> None:
        for stage in [stage for stage in self.states if stage >= first_stage]:
            type_id, state = self.states.pop(stage)
            if deleter := DELETERS.get(type_id):
                abi.Deleter(deleter)(state)


def outcome(error: int | None, future: int | None) -> str | None:
    """Waits for what a handler began, and gives its error's message."""
    if future:
        error = _futures[future].result()
        del _futures[future]
    return _errors.pop(error)[0].decode(errors="replace") if error else None


def _new_error(message: bytes, code: int) -> int:
    _errors[handle := next(_handles)] = message, code
    return handle


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "hlocc-ffi")


class _Functions:
    """Those of `abi.FUNCTIONS`. Each takes its struct, and writes its answer there."""

    def create_error(self, call: Any) -> int:
        return _new_error(call.message, call.code)

    def describe_error(self, call: Any) -> None:
        call.message, code = _errors[call.error]
        if call.struct_size > type(call).code.offset:  # older headers lack the field
            call.code = code

    def destroy_error(self, call: Any) -> None:
        del _errors[call.error]

    def get_stream(self, call: Any) -> None:
        if call.context.device.vendor == "cpu":
            raise UsageError("the CPU has no stream")
        call.stream = call.context.stream

    def set_state(self, call: Any) -> None:
        call.context.states[call.stage] = call.type_id, call.state

    def get_state(self, call: Any) -> None:
        if call.stage not in call.context.states:
            raise UsageError(f"the handler has no {abi.STAGES[call.stage]} stage that made a state")
        _, call.state = call.context.states[call.stage]

    def allocate(self, call: Any) -> None:
        block = call.context.device.empty(call.size + call.alignment)
        call.data = round_up(block.address, max(call.alignment, 1))
        call.context.scratch[call.data] = block

    def free(self, call: Any) -> None:
        del call.context.scratch[call.data]

    def schedule(self, call: Any) -> None:
        _pool().submit(abi.Task(call.task), call.data)

    def count_threads(self, call: Any) -> None:
        call.count[0] = _THREADS

    def create_future(self, call: Any) -> None:
        call.future = next(_handles)
        _futures[call.future] = Future()

    def complete_future(self, call: Any) -> None:
        _futures[call.future].set_result(None)

    def fail_future(self, call: Any) -> None:
        _futures[call.future].set_result(call.error)

    def get_run_id(self, call: Any) -> None:
        call.run_id = call.context.run_id

    def get_device_ordinal(self, call: Any) -> None:
        call.ordinal = call.context.device.ordinal

    def find_extension(self, call: Any) -> None:
        call.extension = None


def _entry(name: str) -> Callable[[int], int | None]:
    """A function of the table. An exception cannot cross C code, so it becomes the handler's error."""
    struct, functions = abi.FUNCTIONS[name], _Functions()

    def entry(address: int) -> int | None:
        try:
            if struct is None:
                raise UnsupportedError(f"hlocc does not let a handler {name.replace('_', ' ')}")
            error: int | None = getattr(functions, name)(struct.from_address(address))
            return error
        except Exception as exception:
            return _new_error(str(exception).encode(), abi.UNKNOWN_ERROR)

    return entry


@functools.cache
def _table() -> Any:
    functions = (abi.Handler * len(abi.FUNCTIONS))(*(abi.Handler(_entry(name)) for name in abi.FUNCTIONS))
    return abi.new(abi.Api, abi.new(abi.Version, *abi.VERSION), None, functions)


def api() -> int:
    """The address of the `XLA_FFI_Api`."""
    return ctypes.addressof(_table())
