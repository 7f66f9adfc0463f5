"""What a pass may know beside the module."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from hlocc.ir import Computation, Instruction
from hlocc.options import Options
from hlocc.targets import Target


class DeviceQueries(Protocol):
    """What the compiler may ask of the device that will run the program."""

    def ask(self, library: str, question: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the answer of the runtime's handler for `library`, or None if it cannot serve. Both are JSON data."""

    def fastest(self, candidates: Sequence[Computation]) -> int:
        """Returns the index of the fastest of some computations, among those that agree with the first."""


class Offline:
    """Cross-compiling: there is no device to ask."""

    def ask(self, library: str, question: dict[str, Any]) -> dict[str, Any] | None:
        return None

    def fastest(self, candidates: Sequence[Computation]) -> int:
        return 0


class HeadStart(Protocol):
    """Compiles kernels while the passes still run."""

    def settle(self, inst: Instruction) -> None:
        """Says that an op with a kernel of its own will stay as it is."""

    def tick(self) -> None:
        """Gives idle workers their next jobs. A long pass calls this now and then."""


class NoHeadStart:
    def settle(self, inst: Instruction) -> None:
        pass

    def tick(self) -> None:
        pass


class Context(NamedTuple):
    target: Target
    options: Options
    device: DeviceQueries = Offline()
    head_start: HeadStart = NoHeadStart()

    def enables(self, *passes: str) -> bool:
        """Whether the user has turned none of these passes off."""
        return not any(name in self.options.disable_passes for name in passes)
