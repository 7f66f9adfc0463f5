"""Which of a loop's state its body changes. A parameter that the body returns in its own place is an invariant."""

from collections.abc import Sequence
from typing import TypeVar

from hlocc.ir.graph import Computation, Instruction

T = TypeVar("T")


def changing_state(body: Computation) -> list[int]:
    """Returns the numbers of the parameters that are not invariants."""
    return [n for n, (old, new) in enumerate(zip(body.parameters, body.results)) if old is not new]


def varying_values(body: Computation) -> set[Instruction]:
    """Returns the values that depend on state which changes."""
    varying = {body.parameters[n] for n in changing_state(body)}
    for inst in body.instructions:
        if not varying.isdisjoint(inst.operands):
            varying.add(inst)
    return varying


def keeping_invariants(body: Computation, before: Sequence[T], after: Sequence[T]) -> list[T]:
    """Returns the state `after` some trips, with the invariants from `before`, so that they still look invariant."""
    changing = set(changing_state(body))
    return [after[n] if n in changing else x for n, x in enumerate(before)]
