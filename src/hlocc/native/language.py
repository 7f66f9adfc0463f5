"""The subset of Python that native modules are written in.

Every value is a signed 64-bit word: an `int`, or an address that is typed as `Words` or as a `Struct`.
`Words(x)` and `SomeStruct(x)` cast, and `.address` casts back. A bytes literal is the address of a C string,
and a function's name is its address. Module-level ints are constants.

There are assignments, `if`, `while`, `for ... in range(...)`, `break`, `continue` and `return`; integer and
boolean operators (`//` and `%` truncate, as in C); `min` and `max`; calls of other native functions, of
`@extern` C functions and of the intrinsics below. Parameters and results must be annotated.

`Words` and `Struct` also work in ordinary Python, which is how it fills in the data for native code.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

WORD = 8
CInt: TypeAlias = "int"  # as the result of an `@extern`: a 32-bit C int

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound="Struct")


class Pointer:
    def __init__(self, address: int) -> None:
        self.address = address
        self._owned: dict[Any, Any] = {}

    def __bool__(self) -> bool:
        return self.address != 0

    @classmethod
    def _owning(cls, storage: Any) -> Self:
        pointer = cls(ctypes.addressof(storage))
        pointer._owned[None] = storage
        return pointer

    def _word(self, index: int) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self.address + WORD * index)


class Words(Pointer):
    @classmethod
    def new(cls, values: Sequence[int]) -> Self:
        """In Python only: an array that lives as long as the returned object."""
        return cls._owning((ctypes.c_int64 * len(values))(*values))

    def __getitem__(self, index: int) -> int:
        return self._word(index).value

    def __setitem__(self, index: int, value: int) -> None:
        self._word(index).value = value


class Struct(Pointer):
    """A record with one word for each annotated field, after those of its base class."""

    FIELDS: ClassVar[dict[str, type]] = {}
    SIZE: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        declared = cls.__annotations__.items()
        cls.FIELDS = cls.FIELDS | {name: cls if kind == cls.__name__ else kind for name, kind in declared}
        cls.SIZE = WORD * len(cls.FIELDS)
        for index, (name, kind) in enumerate(cls.FIELDS.items()):
            setattr(cls, name, _field(index, kind))

    @classmethod
    def new(cls, **fields: int | Pointer) -> Self:
        """In Python only: a zeroed record that lives, with what it is given, as long as the returned object."""
        record = cls._owning((ctypes.c_int64 * len(cls.FIELDS))())
        for name, value in fields.items():
            getattr(cls, name).fset(record, value)
        return record


def _field(index: int, kind: type) -> property:
    def get(record: Struct) -> Any:
        return kind(record._word(index).value)

    def set_(record: Struct, value: int | Pointer) -> None:
        record._owned[index] = value
        record._word(index).value = value.address if isinstance(value, Pointer) else value

    return property(get, set_)


def static(kind: type[S]) -> S:
    """Declares, at module level, a zeroed record inside the library. There is one for each `kind`."""
    return kind(0)


def extern(function: F) -> F:
    """Declares a C function whose parameters are integers or pointers."""
    function.is_extern = True  # type: ignore[attr-defined]
    return function


def symbol_of(thing: Callable[..., Any] | Struct) -> str:
    named: Any = type(thing) if isinstance(thing, Struct) else thing
    if hasattr(named, "is_extern"):
        return str(named.__name__)
    return f"hlocc_{named.__module__.rpartition('.')[2]}_{named.__name__}"


def _intrinsic(*arguments: Any) -> int:
    raise TypeError("native code runs only once it is compiled")


Intrinsic: TypeAlias = Callable[..., int]

# `translate` knows these by name.
address_of: Intrinsic = _intrinsic  # (record.field), (words[index]), (function) or (b"text")
stack: Intrinsic = _intrinsic  # (bytes): 16-byte aligned memory until the function returns; not in loops
call: Intrinsic = _intrinsic  # (address, *arguments)
call_int: Intrinsic = _intrinsic  # the same, for a function that returns a C int
load8: Intrinsic = _intrinsic  # (address), unsigned
load32: Intrinsic = _intrinsic  # (address), signed
store8: Intrinsic = _intrinsic  # (address, value)
atomic_load: Intrinsic = _intrinsic  # (place), a field or an element. All atomics are sequentially consistent
atomic_store: Intrinsic = _intrinsic  # (place, value)
atomic_add: Intrinsic = _intrinsic  # (place, value), giving the old value
compare_and_swap: Intrinsic = _intrinsic  # (place, expected, value), giving whether it stored
pause: Intrinsic = _intrinsic  # (): tells the core that this is a spin loop
