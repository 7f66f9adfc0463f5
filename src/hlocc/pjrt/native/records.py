"""What lies behind the handles that JAX holds."""

from hlocc.native.language import Struct, Words, static
from hlocc.runtime.executor.records import Machine, Plan

MAX_RANK = 64


class State(Struct):
    serve: int  # the Python function that takes (number, arguments, exception) and gives an error
    is_finalizing: int  # CPython's function
    execute: int  # the runtime's
    error_table: int
    ready: int  # the event of all that has already succeeded
    layouts: Words  # by rank
    item_sizes: Words  # by element type; -1 for an unknown type
    exported: int  # the buffer whose address was asked for last


STATE = static(State)


class Error(Struct):
    """A PJRT_Error. Its message follows it in memory."""

    table: int
    code: int
    size: int


class Handle(Struct):
    """An object with fixed properties. For each function's number, `answers` has null, or the address of a
    count and that many words, which are that function's output."""

    table: int
    answers: Words


class Waiter(Struct):
    next: "Waiter"
    callback: int
    user_arg: int


class Device(Handle):
    """A PJRT_Device. On a GPU, each piece of queued work takes the next ticket."""

    machine: Machine
    memory: int
    is_emulated: int
    describe_error: int
    issued: int
    completed: int
    fault: int
    mutex: int
    wakeup: int
    thread: int
    wanted: int  # the last ticket that someone waits for
    waiters: Waiter


class Memory(Handle):
    device: Device
    user_data: int


class UserData(Struct):
    next: int
    key: int
    value: int


class Event(Struct):
    device: Device  # null if the work was interrupted
    ticket: int


class Buffer(Struct):
    """A PJRT_Buffer. Its dimensions follow it in memory."""

    device: Device
    memory: int  # null for the device's default
    type: int
    rank: int
    size: int
    data: int  # null if the run that was to fill it was interrupted
    ticket: int
    is_deleted: int
    holds: int  # on the data: one until it is deleted, one for each view, one for each use by a run
    owners: int  # of this record: JAX, and the holds together


class Loaded(Struct):
    """A program on one device."""

    plan: Plan
    device: Device
    parameter_count: int
    parameter_sizes: Words
    results: Words  # a `Buffer` without data for each


class Executable(Handle):
    loaded: Words
    device_count: int
    is_deleted: int


class Failure(Struct):
    """What Python needs to explain a status of the runtime."""

    executable: int
    position: int
    status: int
