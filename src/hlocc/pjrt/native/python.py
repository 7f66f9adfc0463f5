"""The way from JAX's calls into Python.

JAX may call while an exception unwinds, while the interpreter shuts down, and just after Ctrl-C. None of
those may reach it, as it would abort.
"""
# mypy: disable-error-code="empty-body"

from hlocc.native import libc
from hlocc.native.language import WORD, CInt, Struct, Words, address_of, call_int, extern, stack
from hlocc.pjrt import protocol
from hlocc.pjrt.native.errors import new_error
from hlocc.pjrt.native.records import STATE, Handle
from hlocc.runtime.executor import cpython

EXECUTE = protocol.NUMBERS["LoadedExecutable_Execute"]
DESTROY = protocol.NUMBERS["LoadedExecutable_Destroy"]
EXPLAIN = -1  # takes a `Failure`
INTERRUPTED = -1  # in place of an error
TRIES = 8
_LONG_NAMES = ("Client_Compile", "Executable_DeserializeAndLoad", "LoadedExecutable_Execute")
LONG = sum(1 << protocol.NUMBERS[name] for name in _LONG_NAMES)  # a bit for each number, all below 63


class Raised(Struct):
    kind: int
    value: int
    traceback: int


class Visit(Raised):
    gil: int


@extern
def PyErr_NormalizeException(kind: int, value: int, traceback: int) -> None: ...


@extern
def PyLong_AsLongLong(value: int) -> int: ...


@extern
def Py_AddPendingCall(function: int, argument: int) -> CInt: ...


def is_finalizing() -> int:
    return call_int(STATE.is_finalizing)


def enter(visit: Visit) -> None:
    """Takes the GIL, and sets aside the exception that is pending."""
    visit.gil = cpython.PyGILState_Ensure()
    _fetch(visit)


def leave(visit: Visit) -> None:
    cpython.PyErr_Restore(visit.kind, visit.value, visit.traceback)
    cpython.PyGILState_Release(visit.gil)


def answer(number: int, args: Words) -> int:
    """Copies a fixed answer of the handle in the first field to the fields after it."""
    words = Words(Handle(args[2]).answers[number])
    libc.memcpy(address_of(args[3]), address_of(words[1]), WORD * words[0])
    return 0


def forward(number: int, args: int) -> int:
    error = serve(number, args)
    return new_error(protocol.CANCELLED, address_of(b"interrupted")) if error == INTERRUPTED else error


def serve(number: int, args: int) -> int:
    """Calls the Python handler.

    Python turns its failures into errors, so an exception here is an interruption. That is raised again once
    JAX has returned; meanwhile a short function starts over, and a long one gives INTERRUPTED.
    """
    if is_finalizing():
        return 0 if number == DESTROY else new_error(protocol.CANCELLED, address_of(b"Python is exiting"))
    visit, interruption, error = Visit(stack(Visit.SIZE)), Raised(0), INTERRUPTED
    enter(visit)
    cause = 0
    if number == EXPLAIN and visit.kind:  # what the run raised
        PyErr_NormalizeException(address_of(visit.kind), address_of(visit.value), address_of(visit.traceback))
        cause = visit.value
    for _ in range(1 if number == EXPLAIN or (number < 63 and LONG >> number & 1) else TRIES):
        result = _call(number, args, cause)
        if result:
            error = PyLong_AsLongLong(result)
            cpython.Py_DecRef(result)
            break
        if interruption:
            _forget(interruption)
        else:
            interruption = Raised(libc.calloc(1, Raised.SIZE))
        _fetch(interruption)
    if cause:
        _forget(visit)
    if interruption:
        Py_AddPendingCall(address_of(_raise_again), interruption.address)
    leave(visit)
    return error


def _call(number: int, args: int, cause: int) -> int:
    arguments = cpython.PyTuple_New(3)
    cpython.PyTuple_SetItem(arguments, 0, cpython.PyLong_FromLongLong(number))
    cpython.PyTuple_SetItem(arguments, 1, cpython.PyLong_FromLongLong(args))
    cpython.PyTuple_SetItem(arguments, 2, cpython.PyLong_FromLongLong(cause))
    result = cpython.PyObject_CallObject(STATE.serve, arguments)
    cpython.Py_DecRef(arguments)
    return result


def _fetch(raised: Raised) -> None:
    cpython.PyErr_Fetch(address_of(raised.kind), address_of(raised.value), address_of(raised.traceback))


def _forget(raised: Raised) -> None:
    cpython.Py_DecRef(raised.kind)
    cpython.Py_DecRef(raised.value)
    cpython.Py_DecRef(raised.traceback)
    raised.kind, raised.value, raised.traceback = 0, 0, 0


def _raise_again(raised: Raised) -> int:
    cpython.PyErr_Restore(raised.kind, raised.value, raised.traceback)
    libc.free(raised.address)
    return -1
