"""What the rest of the program takes from a region: products, the rows' statistics, and a bias's gradient."""

from typing import NamedTuple

from hlocc.ir import Instruction
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.region import Region, WeightProduct, is_transparent, reduction_kind
from hlocc.kernels.attention.match.softmax import Softmax
from hlocc.kernels.attention.match.terms import NotFusedError, Term
from hlocc.loops.index import Index


class MatrixSum(NamedTuple):
    """`inst` is the sum of a matrix of the gradient over some axes of the first dot, or over none."""

    inst: Instruction
    weight: Term
    summed: frozenset[int]
    place: Index  # in `inst`


class Statistic(NamedTuple):
    """An array with a number for each row, which is one of `Softmax.statistics`."""

    form: Term
    place: Index


class Uses(NamedTuple):
    products: list[WeightProduct]
    row_reductions: list[Instruction]
    matrix_sums: list[MatrixSum]


def find_uses(region: Region, order: dict[Instruction, int]) -> Uses:
    """Any other use must be of the gradient. To store the scores or weights would undo the fusion."""
    products, row_reductions, others = [], [], dict[Instruction, str]()
    for inst in sorted([*region.consumers, *region.reductions], key=order.__getitem__):
        try:
            if inst in region.consumers:
                products.append(region.product(inst))
            else:
                region.reduction_place(inst)
                row_reductions.append(inst)
        except NotFusedError as error:
            others[inst] = str(error)
    sums: dict[Instruction, MatrixSum] = {}
    for user, reason in others.items():
        for found in _matrix_sums(region, user):
            if "upstream" not in found.weight.ops:
                raise NotFusedError(reason)
            sums[found.inst] = found
    return Uses(products, row_reductions, list(sums.values()))


def _matrix_sums(region: Region, user: Instruction) -> list[MatrixSum]:
    """What a kernel must store for `user`: its own result if it is a sum, and otherwise what its operands come from."""
    chains = [_chain(region, x) for x in user.operands if x in region.matrices]
    # What is added to the matrix may be another layer's, which a kernel of its own sums.
    if reduction_kind(user) == "sum" and not any(inst.opcode == "add" for inst in chains[0][:-1]):
        place, summed = region.split_reduction(user)
        if (axes := layout.variables_of(summed)).isdisjoint(place.variables):
            source = user.operands[0]
            return [MatrixSum(user, region.term(source, region.matrices[source]), axes, place)]
    places = {chain[-1]: region.matrices[chain[-1]] for chain in chains}
    return [MatrixSum(inst, region.term(inst, place), frozenset(), place) for inst, place in places.items()]


def _chain(region: Region, inst: Instruction) -> list[Instruction]:
    """The matrix `inst`, and each one of the gradient before it, while just one operand comes from the scores."""
    chain = [inst]
    while len(scored := [x for x in chain[-1].operands if region.is_from_scores(x)]) == 1:
        place = region.matrices.get(scored[0])
        if place is not None and "upstream" not in region.term(scored[0], place).ops:
            break
        chain += scored
    return chain


def find_statistics(region: Region, softmax: Softmax, uses: Uses) -> dict[Instruction, Statistic]:
    """The first statistic on each path from a reduction. A path without one would keep the score matrix alive.

    Without a sink the statistics are the reductions themselves, so no later op needs testing.
    """
    places: dict[Instruction, Index | None] = {x: region.reduction_place(x) for x in uses.row_reductions}
    pending, statistics = list(places), {}
    for inst in pending:
        place, users = places[inst], region.users[inst]
        if place is not None and (form := softmax.statistic_of(region.term(inst, place))):
            statistics[inst] = Statistic(form, place)
            continue
        if not users or not all(map(is_transparent, users)):
            raise NotFusedError("a further reduction of the scores or weights is used elsewhere")
        for user in users:
            if user not in places and user not in region.matrices:
                places[user] = region.place_in(user, place) if softmax.sink and place is not None else None
                pending.append(user)
    return statistics
