"""Which result may take the memory of which parameter."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Computation, Shape
from hlocc.ir.printer import leaf_indices

Index = tuple[int, ...]  # the path through nested tuples to an array


def flat_numbers(entry: Computation) -> tuple[dict[tuple[int, Index], int], dict[Index, int]]:
    """The flat number of each parameter's arrays, by the parameter and the index in it, and that of each result."""
    places = [(n, index) for n, p in enumerate(entry.parameters) for index in leaf_indices(p.shape)]
    return (
        {place: flat for flat, place in enumerate(places)},
        {index: flat for flat, index in enumerate(leaf_indices(entry.root.shape))},
    )


def pair_donors(entry: Computation, aliases: dict[int, int], donors: Sequence[int]) -> dict[int, int]:
    """Returns the result that reuses each donated parameter.

    `aliases` and `donors` count flat parameters and results. A donor goes to the first free result like it.
    """
    parameters = [leaf for parameter in entry.parameters for leaf in parameter.shape.leaves()]
    results, taken = entry.root.shape.leaves(), set(aliases.values())
    for parameter, result in aliases.items():
        if not 0 <= result < len(results) or results[result].nbytes != parameters[parameter].nbytes:
            raise InvalidProgramError(f"parameter {parameter} cannot share its memory with result {result}")
    if len(taken) != len(aliases):
        raise InvalidProgramError("two parameters share their memory with one result")
    free: dict[Shape, list[int]] = {}
    for number in reversed(range(len(results))):
        if number not in taken:
            free.setdefault(results[number], []).append(number)
    pairs = dict(aliases)
    for donor in donors:
        if donor not in pairs and free.get(parameters[donor]):
            pairs[donor] = free[parameters[donor]].pop()
    return dict(sorted(pairs.items()))
