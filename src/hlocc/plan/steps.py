"""What fusion hands on: steps that read and write values, not yet ordered or given memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlocc.ir import Instruction, Literal, Shape
from hlocc.passes.context import Context


@dataclass(eq=False)
class Tensor:
    """An array that is in memory."""

    shape: Shape
    origin: Instruction  # for reports
    literal: Literal | None = None
    outlives_run: bool = False  # then steps write it, and `literal` is only what it starts as


class Launch(NamedTuple):
    """Runs the kernel that `description` compiles to. Its arguments are the step's reads, then its writes."""

    description: Any


class LibraryCall(NamedTuple):
    """Runs the runtime's handler of this name. `config` is plain JSON data."""

    name: str
    config: dict[str, Any]


class Loop(NamedTuple):
    condition: "Plan"
    body: "Plan"
    trip_count: int | None


class Switch(NamedTuple):
    branches: list["Plan"]
    # For each parameter of the branches, the result whose memory it starts in, or None if it is only read.
    updated: list[int | None]


class Barrier(NamedTuple):
    """Runs nothing. The steps that come `after` it wait for all that it reads."""


@dataclass(eq=False)
class Step:
    work: Launch | LibraryCall | Loop | Switch | Barrier
    reads: list[Tensor]
    writes: list[Tensor]
    origins: list[Instruction]
    # Written values that start as a copy of another, and take its memory if nothing else needs it.
    bases: dict[Tensor, Tensor] = field(default_factory=dict)
    # For a written value, the read values that may share its memory: each element is read before it is written.
    overwrites: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    has_side_effect: bool = False
    after: list["Step"] = field(default_factory=list)  # the barriers that it waits for
    refusals: list[str] = field(default_factory=list)  # why fusion stopped here, for reports

    def inputs(self) -> list[Tensor]:
        return [*self.reads, *self.bases.values()]


@dataclass(eq=False)
class Plan:
    """One computation. `steps` is in program order, which the schedule keeps where it is free to."""

    parameters: list[Tensor]
    steps: list[Step]
    results: list[Tensor]
    allows_resident_loops: bool = False
    allows_bundles: bool = False


# The steps of an op that does not fuse, given the values of its operands and of its results.
StepMaker = Callable[[Instruction, list[Tensor], list[Tensor], Context], list[Step]]
