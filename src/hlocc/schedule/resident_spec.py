"""The description of a whole loop that one GPU block runs, with barriers where launches would be.

Numbers name the arguments of the one kernel. They may overlap in memory.
"""

from math import prod
from typing import Any, NamedTuple

from hlocc.fusion.cost import op_cost
from hlocc.fusion.kernel import FusedKernel

# What one block does in about the time that a launch takes.
_ELEMENTS = 1 << 12
_OPERATIONS = 1 << 17


class Run(NamedTuple):
    kernel: FusedKernel
    arguments: tuple[int, ...]


class Repeat(NamedTuple):
    condition: tuple[Any, ...]
    predicate: int | None
    body: tuple[Any, ...]
    trip_count: int | None


class Choose(NamedTuple):
    selector: int
    is_pred: bool
    branches: tuple[tuple[Any, ...], ...]


class ResidentLoop(NamedTuple):
    arguments: int
    loop: Repeat


def launches_worth(kernel: FusedKernel) -> float:
    """The time that one block takes for all of a kernel, in launches."""
    elements = prod(kernel.domain) * kernel.copies
    operations = elements * sum(op_cost(node.op) for node in kernel.nodes if node.op != "load")
    # A loop inside is no slower there, while the block's threads cover its lanes at once.
    trips = prod(node.attr for node in kernel.nodes if node.op == "loop") if elements > 256 else 1
    return max(trips * elements / _ELEMENTS, trips * operations / _OPERATIONS, kernel.copies / 8)
