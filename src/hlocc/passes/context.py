"""What a pass may know beside the module."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from hlocc.ir import Computation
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


class Context(NamedTuple):
    target: Target
    options: Options
    device: DeviceQueries = Offline()
    # A long pass calls this now and then, so that the kernels which compile meanwhile keep their workers busy.
    tick: Callable[[], None] = lambda: None

    def enables(self, *passes: str) -> bool:
        """Whether the user has turned none of these passes off."""
        return not any(name in self.options.disable_passes for name in passes)
