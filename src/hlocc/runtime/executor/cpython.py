"""Native code's way in from Python, and its ways back.

A raised exception waits in the `Run` while the runner cleans up, and is pending on the thread once it returns.
"""
# mypy: disable-error-code="empty-body"

from hlocc.native.language import CInt, Words, address_of, extern
from hlocc.runtime.executor import runner
from hlocc.runtime.executor.records import PYTHON_ERROR, Plan, Run


@extern
def PyEval_SaveThread() -> int: ...


@extern
def PyEval_RestoreThread(state: int) -> None: ...


@extern
def PyGILState_Ensure() -> CInt: ...


@extern
def PyGILState_Release(state: int) -> None: ...


@extern
def PyErr_CheckSignals() -> CInt: ...


@extern
def PyErr_Fetch(kind: int, value: int, traceback: int) -> None: ...


@extern
def PyErr_Restore(kind: int, value: int, traceback: int) -> None: ...


@extern
def PyLong_FromLongLong(value: int) -> int: ...


@extern
def PyObject_CallObject(function: int, arguments: int) -> int: ...


@extern
def PyTuple_New(size: int) -> int: ...


@extern
def PyTuple_SetItem(items: int, index: int, item: int) -> CInt: ...


@extern
def Py_DecRef(value: int) -> None: ...


def execute(plan: Plan, bases: Words) -> int:
    """`runner.execute` for a caller that holds the GIL."""
    thread = PyEval_SaveThread()
    status = runner.execute(plan, bases)
    PyEval_RestoreThread(thread)
    return status


def queue(plan: Plan, bases: Words, stream: int, is_capturing: int) -> int:
    """`runner.queue` for a caller that holds the GIL."""
    thread = PyEval_SaveThread()
    status = runner.queue(plan, bases, stream, is_capturing)
    PyEval_RestoreThread(thread)
    return status


def check_signals(run: Run) -> int:
    state = PyGILState_Ensure()
    status = _hold_exception(run) if PyErr_CheckSignals() else 0
    PyGILState_Release(state)
    return status


def call_object(run: Run, function: int, words: Words, count: int) -> int:
    """Calls `function(words as a tuple, stream)`."""
    state = PyGILState_Ensure()
    pointers, arguments = PyTuple_New(count), PyTuple_New(2)
    for index in range(count):
        PyTuple_SetItem(pointers, index, PyLong_FromLongLong(words[index]))
    PyTuple_SetItem(arguments, 0, pointers)
    PyTuple_SetItem(arguments, 1, PyLong_FromLongLong(run.stream))
    result = PyObject_CallObject(function, arguments)
    status = 0 if result else _hold_exception(run)
    Py_DecRef(arguments)
    Py_DecRef(result)
    PyGILState_Release(state)
    return status


def raise_held(run: Run) -> None:
    state = PyGILState_Ensure()
    PyErr_Restore(run.error_type, run.error, run.traceback)
    PyGILState_Release(state)


def _hold_exception(run: Run) -> int:
    PyErr_Fetch(address_of(run.error_type), address_of(run.error), address_of(run.traceback))
    return PYTHON_ERROR
