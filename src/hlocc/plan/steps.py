"""The plan's data: steps that read and write tensors.

One step writes each tensor. Until `schedule`, the order of a plan's steps is only a preference. From `bufferize`
on, each tensor lies in a buffer and every copy is a step. `assign-buffers` gives the buffers their offsets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlocc.ir import Instruction, Literal, Shape
from hlocc.plan.spec import KernelSpec


class Place(NamedTuple):
    """Part of another buffer, which moves with each trip of a loop."""

    stack: "Buffer"
    slot: "Slot"
    body: "Plan"


@dataclass(eq=False)
class Buffer:
    """Memory that one tensor after another occupies: an argument of the program, a constant, scratch, or a slot."""

    size: int
    argument: int | None = None  # among the program's parameters, then its results
    literal: Literal | None = None
    offset: int | None = None  # in the scratch allocation
    place: Place | None = None

    @property
    def is_scratch(self) -> bool:
        return self.argument is None and self.literal is None and self.place is None


NOWHERE = Buffer(0)  # of a tensor before `bufferize`


@dataclass(eq=False)
class Tensor:
    """An array that is in memory."""

    shape: Shape
    origin: Instruction  # for reports
    literal: Literal | None = None
    outlives_run: bool = False  # then steps write it, and `literal` is only what it starts as
    is_undefined: bool = False  # a base whose contents do not matter, which no step writes
    buffer: Buffer = NOWHERE


@dataclass(frozen=True)
class Launch:
    """Runs a kernel. Its arguments are the step's reads, then its writes."""

    spec: KernelSpec
    control: "Loop | Switch | None" = None  # what a persistent kernel runs, for reports


@dataclass(frozen=True)
class LibraryCall:
    """Runs the runtime's handler of this name. `config` is plain JSON data."""

    name: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Loop:
    """The body's donated parameters are the step's bases, and the others its reads. The condition has the same."""

    condition: "Plan"
    body: "Plan"
    trip_count: int | None  # if it is known, the condition does not run

    @property
    def plans(self) -> list["Plan"]:
        return [self.condition, self.body] if self.trip_count is None else [self.body]


@dataclass(frozen=True)
class Switch:
    """The first read picks a branch. Its donated parameters are the step's bases, and the others its other reads."""

    branches: list["Plan"]

    @property
    def plans(self) -> list["Plan"]:
        return self.branches


@dataclass(frozen=True)
class Slot:
    """Runs nothing, in a counted loop's body. It says that a tensor lies `first + stride * trip` bytes into a stack.

    With a base, the step puts its one read there. Without, its one write is what lies there in its one read.
    """

    first: int
    stride: int


class Barrier:
    """Runs nothing. The steps that come `after` it wait for all that it reads."""


class Copy:
    """Copies the step's one read to its one write."""


class Wait:
    """Makes the host wait for the device, by fetching the step's one read."""


Work = Launch | LibraryCall | Loop | Switch | Slot | Barrier | Copy | Wait


@dataclass(eq=False)
class Step:
    work: Work
    reads: list[Tensor]
    writes: list[Tensor]
    origins: list[Instruction]
    # Written tensors that start as a copy of another, and take its memory if nothing else needs it.
    bases: dict[Tensor, Tensor] = field(default_factory=dict)
    # For a written tensor, the read ones that may share its memory: each element is read before it is written.
    overwrites: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    has_side_effect: bool = False
    is_asynchronous: bool = False  # it may run, and so needs what it reads, until its result is first used
    after: list["Step"] = field(default_factory=list)  # the barriers that it waits for
    refusals: list[str] = field(default_factory=list)  # why fusion stopped here, for reports

    def inputs(self) -> list[Tensor]:
        return [*self.reads, *self.bases.values()]

    @property
    def arguments(self) -> list[Tensor]:
        return self.reads + self.writes

    @property
    def plans(self) -> list["Plan"]:
        """Those that a loop or a switch runs."""
        return self.work.plans if isinstance(self.work, Loop | Switch) else []


@dataclass(eq=False)
class Plan:
    """One computation."""

    parameters: list[Tensor]
    steps: list[Step]
    results: list[Tensor]
    donations: dict[int, int] = field(default_factory=dict)  # a parameter starts in the memory of a result
    expendable: frozenset[int] = frozenset()  # other parameters that steps may overwrite

    @property
    def has_slots(self) -> bool:
        return any(isinstance(step.work, Slot) for step in self.steps)

    def walk(self) -> Iterator["Plan"]:
        """The plans inside this one, innermost first, and then itself."""
        for step in self.steps:
            for inner in step.plans:
                yield from inner.walk()
        yield self
