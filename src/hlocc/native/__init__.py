"""Host code that runs as machine code, without the GIL and without a C compiler.

The executor, the JAX plugin and C libraries have such code. It is written in the subset of Python that
`language` describes. `translate` turns that into LLVM IR, and `loader` maps the object into the process.
Calling such a function from Python goes through `load`.
"""

import ctypes
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from hlocc.native.language import Struct, symbol_of
from hlocc.native.loader import LoadedCode
from hlocc.native.translate import translate
from hlocc.targets import Target, parse_target
from hlocc.toolchain import compile_host_object

T = TypeVar("T")
S = TypeVar("S", bound=Struct)


def immortal(thing: T) -> T:
    """Keeps `thing` through the interpreter's shutdown, while finalizers and native threads still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Library:
    """The public functions of some native modules. It is never unloaded, since threads may be inside."""

    def __init__(self, binary: bytes) -> None:
        self._code = immortal(LoadedCode([binary]))

    def address(self, function: Callable[..., Any]) -> int:
        return self._code.address(symbol_of(function))

    def function(self, function: Callable[..., Any], *, hold_gil: bool = False) -> Callable[..., int]:
        """With `hold_gil`, the call is cheaper, and raises an exception that the function leaves pending."""
        prototype = ctypes.PYFUNCTYPE if hold_gil else ctypes.CFUNCTYPE
        parameters = [ctypes.c_int64] * function.__code__.co_argcount
        return prototype(ctypes.c_int64, *parameters)(self.address(function))

    def variable(self, declared: S) -> S:
        """This library's instance of a `language.static`."""
        return type(declared)(self._code.address(symbol_of(declared)))


_libraries: dict[tuple[ModuleType, ...], Library] = {}


def compile_modules(modules: Sequence[ModuleType], target: Target) -> bytes:
    """An ELF object, from the cache if it is there."""
    key = " ".join(module.__name__ for module in modules)
    return compile_host_object(key, lambda: translate(modules, target.triple.partition("-")[0]), target)


def load(*modules: ModuleType) -> Library:
    if modules not in _libraries:
        _libraries.setdefault(modules, Library(compile_modules(modules, parse_target("cpu"))))
    return _libraries[modules]
