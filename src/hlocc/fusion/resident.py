"""The description of a whole loop that one GPU block runs, with barriers where launches would be.

Numbers name the arguments of the one kernel. They may overlap in memory.
"""

from math import prod
from typing import Any, NamedTuple

from hlocc.fusion.cost import op_cost
from hlocc.fusion.kernel import Kernel

# What one block does in about the time that a launch takes.
_MOST_ELEMENTS = 1 << 14
_MOST_OPERATIONS = 1 << 18


class Run(NamedTuple):
    kernel: Kernel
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


def suits_one_block(kernel: Kernel) -> bool:
    elements = prod(kernel.domain) * kernel.copies
    trips = prod(min(node.attr, _MOST_ELEMENTS) for node in kernel.nodes if node.op == "loop")
    # A loop that one round of the block's threads covers is no slower there.
    operations = (
        elements
        * (trips if elements > 256 else 1)
        * sum(op_cost(node.op) for node in kernel.nodes if node.op != "load")
    )
    return elements <= _MOST_ELEMENTS and operations <= _MOST_OPERATIONS and kernel.copies <= 8
