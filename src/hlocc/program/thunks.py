"""A compiled program, as plain data that any executor can run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hlocc.ir import Instruction, Shape
from hlocc.ir.dynamic_axes import DynamicAxes
from hlocc.ir.sharding import Tilings
from hlocc.program.kernel import CompiledKernel

ALIGNMENT = 256  # of every allocation, and of every slice in the scratch and constant allocations


class Slice(NamedTuple):
    """A range of an allocation: 0 is the scratch memory, 1 the constants, then parameters and results."""

    allocation: int
    offset: int
    size: int


SCRATCH, CONSTANTS, FIRST_PARAMETER = range(3)


@dataclass(slots=True, unsafe_hash=True)
class Origin:
    """An instruction of the input, for reports."""

    name: str
    opcode: str
    location: str
    # The optimized instruction that it became. Only the program of a `Compilation` has it; it is never saved.
    instruction: Instruction | None = field(default=None, compare=False)

    def __str__(self) -> str:
        text = f"{self.opcode} {self.name}".strip()
        return f"{text} at {self.location}" if self.location else text


@dataclass(frozen=True)
class KernelThunk:
    kernel: int  # in Program.kernels
    arguments: tuple[Slice, ...]
    first_written: int  # the arguments from here on are written
    origins: tuple[Origin, ...]
    written_types: tuple[str, ...]


@dataclass(frozen=True)
class LibraryThunk:
    name: str
    config: dict[str, Any]
    arguments: tuple[Slice, ...]
    first_written: int
    origins: tuple[Origin, ...]
    written_types: tuple[str, ...]


@dataclass(frozen=True)
class CopyThunk:
    source: Slice
    destination: Slice


@dataclass(frozen=True)
class WhileThunk:
    """A loop. With a trip count, the body runs that often and the condition is empty."""

    condition: tuple["Thunk", ...]
    predicate: Slice | None
    body: tuple["Thunk", ...]
    trip_count: int | None


@dataclass(frozen=True)
class ConditionalThunk:
    """Runs one branch. A pred of true picks the first, and an s32 out of range the last."""

    selector: Slice
    branches: tuple[tuple["Thunk", ...], ...]


Thunk = KernelThunk | LibraryThunk | CopyThunk | WhileThunk | ConditionalThunk


def walk(thunks: Iterable[Thunk]) -> Iterator[Thunk]:
    """Every thunk in program order, each loop and conditional followed by what it holds."""
    for thunk in thunks:
        yield thunk
        if isinstance(thunk, WhileThunk):
            yield from walk(thunk.condition + thunk.body)
        elif isinstance(thunk, ConditionalThunk):
            for branch in thunk.branches:
                yield from walk(branch)


def with_nested(thunk: Thunk, change: Callable[[tuple[Thunk, ...]], tuple[Thunk, ...]]) -> Thunk:
    """The thunk, with `change` applied to each sequence that it holds."""
    if isinstance(thunk, WhileThunk):
        return replace(thunk, condition=change(thunk.condition), body=change(thunk.body))
    if isinstance(thunk, ConditionalThunk):
        return replace(thunk, branches=tuple(map(change, thunk.branches)))
    return thunk


def slices_of(thunk: Thunk) -> tuple[Slice, ...]:
    """The memory that a thunk itself uses, without that of the thunks inside it."""
    if isinstance(thunk, CopyThunk):
        return thunk.source, thunk.destination
    if isinstance(thunk, WhileThunk):
        return (thunk.predicate,) if thunk.predicate else ()
    return (thunk.selector,) if isinstance(thunk, ConditionalThunk) else thunk.arguments


def written_by(thunk: Thunk) -> tuple[Slice, ...]:
    if isinstance(thunk, KernelThunk | LibraryThunk):
        return thunk.arguments[thunk.first_written :]
    return (thunk.destination,) if isinstance(thunk, CopyThunk) else ()


def describe(origins: tuple[Origin, ...], limit: int = 4) -> str:
    """The last few instructions of a step, which are those that it stores."""
    shown = [str(origin) for origin in dict.fromkeys(reversed(origins))]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


class BufferReport(NamedTuple):
    """One value in scratch memory, live from step `first` to step `last`."""

    place: Slice
    shape: str
    origin: Origin
    first: int
    last: int


@dataclass
class Program:
    name: str
    target: str
    parameters: list[Shape]
    results: list[Shape]
    thunks: tuple[Thunk, ...]
    kernels: list[CompiledKernel]
    constants: bytes
    temp_bytes: int
    # Parameter to result. The program expects the parameter's value in the result's allocation: give both
    # the same memory, or copy the one to the other first.
    donations: dict[int, int] = field(default_factory=dict)
    buffers: list[BufferReport] = field(default_factory=list)
    # Those of the target, since `cpu` means another thing on each host.
    triple: str = ""
    features: str = ""
    replicas: int = 1
    partitions: int = 1
    tilings: Tilings | None = None  # if hlocc partitioned the program
    dynamic_axes: DynamicAxes = field(default_factory=DynamicAxes)

    @property
    def is_gpu(self) -> bool:
        return not self.target.startswith("cpu")

    def title(self, thunk: Thunk) -> str:
        """The name of a step's kernel or library call."""
        if isinstance(thunk, KernelThunk):
            return self.kernels[thunk.kernel].name
        return thunk.name if isinstance(thunk, LibraryThunk) else "copy"

    def writes_constants(self) -> bool:
        """Whether a kernel writes to the constants, among which the state of `rng` lies."""
        steps = (thunk for thunk in walk(self.thunks) if isinstance(thunk, KernelThunk))
        return any(x.allocation == CONSTANTS for step in steps for x in written_by(step))
