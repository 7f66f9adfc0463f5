"""Builds the table of functions that JAX calls. Each is native, a fixed answer of its handle, or Python."""

import array
import ctypes
import functools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlocc import errors as hlocc_errors
from hlocc.native import Library
from hlocc.native.language import WORD, Pointer, Words, symbol_of
from hlocc.native.translate import translate
from hlocc.pjrt import protocol
from hlocc.pjrt.native import buffers, errors, events, execution, python, records, tensors
from hlocc.runtime.device import native_library
from hlocc.runtime.executor import runner
from hlocc.targets import parse_target
from hlocc.toolchain import compile_host_object

_MODULES = (errors, python, events, buffers, execution, tensors)
# JAX's client owns nothing here: its handles live as long as the process, or as their loaded executable.
_DO_NOTHING = (
    "Plugin_Initialize",
    "Client_Destroy",
    "Executable_Destroy",
    "Layout_Destroy",
    "Error_ForEachPayload",
)
_STREAMING_PROFILER_SLOTS = 3  # for reading a trace while it is being recorded
_ERROR_CODES = {
    hlocc_errors.UnsupportedError: protocol.UNIMPLEMENTED,
    hlocc_errors.OutOfMemoryError: protocol.RESOURCE_EXHAUSTED,
    hlocc_errors.UsageError: protocol.INVALID_ARGUMENT,
    hlocc_errors.InvalidProgramError: protocol.INVALID_ARGUMENT,
}

Handler = Callable[[Any], int | None]


def _entry_name(dispatcher: Callable[..., int], number: int) -> str:
    return f"{symbol_of(dispatcher)}_{number}"


def _module_text(architecture: str) -> str:
    """The plugin's LLVM IR. C has no closures, so each function number gets entry points of its own."""
    entries = [
        f"define hidden i64 @{_entry_name(dispatcher, number)}(i64 %args) {{\n"
        f"%error = tail call i64 @{symbol_of(dispatcher)}(i64 {number}, i64 %args) noinline\nret i64 %error\n}}"
        for dispatcher in (python.answer, python.forward)
        for number in protocol.NUMBERS.values()
    ]
    return "\n".join([translate(_MODULES, architecture), *entries])


class PluginLibrary(Library):
    def entry(self, dispatcher: Callable[..., int], number: int) -> int:
        return self._code.address(_entry_name(dispatcher, number))


@functools.cache
def library() -> PluginLibrary:
    host = parse_target("cpu")
    return PluginLibrary(
        compile_host_object(__name__, lambda: _module_text(host.triple.partition("-")[0]), host)
    )


@functools.cache
def native(function: Callable[..., Any], hold_gil: bool = True) -> Callable[..., int]:
    return library().function(function, hold_gil=hold_gil)


def state() -> records.State:
    return library().variable(records.STATE)


def read_words(address: int, count: int) -> tuple[int, ...]:
    return tuple(array.array("q", ctypes.string_at(address, WORD * count))) if count else ()


def read_int32(word: int) -> int:
    return ctypes.c_int32(word).value


def check(error: int) -> None:
    """Raises the error that a native function returned."""
    if error:
        message = ctypes.string_at(error + records.Error.SIZE).decode()
        native(errors.discard)(error)
        raise hlocc_errors.UsageError(message)


class Storage:
    """Memory that JAX may point into for as long as this object lives."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def words(self, values: Iterable[int], kind: str = "q") -> int:
        items = array.array(kind, values)
        items.append(0)  # so that an empty list has an address too
        self._kept.append(items)
        return items.buffer_info()[0]

    def keep(self, record: Pointer) -> int:
        self._kept.append(record)
        return record.address

    def text(self, text: str | bytes) -> tuple[int, int]:
        data = text.encode(errors="replace") if isinstance(text, str) else text
        self._kept.append(data)
        return ctypes.cast(data, ctypes.c_void_p).value or 0, len(data)  # type: ignore[arg-type]

    def owned_text(self, text: str | bytes) -> tuple[int, ...]:
        """Like `text`, followed by an owner and its deleter, for the functions that return those too."""
        return (*self.text(text), 0, library().address(errors.do_nothing))

    def texts(self, texts: Sequence[bytes]) -> tuple[int, int, int]:
        places = {text: self.text(text)[0] for text in set(texts)}
        return len(texts), self.words(map(places.__getitem__, texts)), self.words(map(len, texts))

    def answers(self, **outputs: int | Sequence[int]) -> Words:
        """The table for `Handle.answers`, which holds each function's fields after the handle."""
        table = [0] * len(protocol.NUMBERS)
        for name, output in outputs.items():
            values = [output] if isinstance(output, int) else output
            assert len(values) == len(protocol.FUNCTIONS[name].fields) - 1, name
            table[protocol.NUMBERS[name]] = self.words([len(values), *values])
        return Words(self.words(table))


class Bridge(Storage):
    """The PJRT function table. A method of `servers` implements the function whose name it has in lower case."""

    def __init__(
        self, servers: Sequence[object], explain: Callable[[records.Failure], BaseException]
    ) -> None:
        super().__init__()
        self._explain = explain
        self._handlers: dict[int, tuple[Handler, Any]] = {
            number: (getattr(server, name.lower()), protocol.struct(name))
            for name, number in protocol.NUMBERS.items()
            for server in servers
            if hasattr(server, name.lower())
        }
        self._bound_serve = self._serve
        finalizing = getattr(ctypes.pythonapi, "Py_IsFinalizing", None) or ctypes.pythonapi._Py_IsFinalizing
        shared, address = state(), library().address
        shared.serve = id(self._bound_serve)
        shared.is_finalizing = ctypes.cast(finalizing, ctypes.c_void_p).value or 0
        shared.execute = native_library().address(runner.execute)
        shared.ready = self.keep(records.Event.new())
        shared.item_sizes = Words(self.words(t.itemsize if t else -1 for t in protocol.ELEMENT_TYPES))
        methods = [errors.discard, errors.read_message, errors.read_code, errors.do_nothing]
        shared.error_table = self.words([7 * WORD, records.Error.SIZE, 0, *map(address, methods)])  # type: ignore[arg-type]

    def api(self) -> int:
        """The address of the PJRT_Api."""
        tables: dict[int | None, dict[int, int]] = {}
        for name, function in protocol.FUNCTIONS.items():
            tables.setdefault(function.extension, {})[function.slot] = self._entry(name)
        core, missing = tables.pop(None), library().address(errors.unimplemented)
        profiler = [self._entry(name) for name in ("Error_Destroy", "Error_Message", "Error_GetCode")]
        profiler += [*tables[protocol.PROFILER_EXTENSION].values(), *[missing] * _STREAMING_PROFILER_SLOTS]
        # That extension holds the address of its table, and a field that only arguments use.
        tables[protocol.PROFILER_EXTENSION] = {
            0: self.words([WORD * (2 + len(profiler)), 0, *profiler]),
            1: 0,
        }
        chain = 0
        for extension, table in tables.items():
            chain = self.words([WORD * (3 + len(table)), extension or 0, chain, *table.values()])
        major, minor = protocol.VERSION
        slots = [core.get(slot, missing) for slot in range(protocol.SLOT_COUNT)]
        return self.words([WORD * (5 + len(slots)), chain, 3 * WORD, 0, major | minor << 32, *slots])

    def _entry(self, name: str) -> int:
        if name in _DO_NOTHING:
            return library().address(errors.do_nothing)
        if name == "Topology_GetDefaultLayout":
            name = "Client_GetDefaultLayout"
        for module in _MODULES:
            if hasattr(module, name.lower()):
                return library().address(getattr(module, name.lower()))
        number = protocol.NUMBERS[name]
        dispatcher = python.forward if number in self._handlers else python.answer
        return library().entry(dispatcher, number)

    def _serve(self, number: int, address: int, cause: int) -> int:
        try:
            if number != python.EXPLAIN:
                handler, layout = self._handlers[number]
                return handler(layout(address)) or 0
            if cause:
                raise ctypes.cast(cause, ctypes.py_object).value
            raise self._explain(records.Failure(address))
        except hlocc_errors.Error as error:
            code, message = _ERROR_CODES.get(type(error), protocol.INTERNAL), f"hlocc: {error}"
        except MemoryError:
            code, message = protocol.RESOURCE_EXHAUSTED, "hlocc: the host is out of memory"
        except Exception:
            code, message = protocol.INTERNAL, traceback.format_exc()
        text = ctypes.create_string_buffer(message.replace("\0", " ").encode(errors="replace"))
        return native(errors.new_error)(code, ctypes.addressof(text))
