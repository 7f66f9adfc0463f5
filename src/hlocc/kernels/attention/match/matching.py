"""Decides what each part of a region is, or why it cannot be fused."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction
from hlocc.kernels.attention.match.late_division import link_to_output
from hlocc.kernels.attention.match.region import MATRIX_TYPES, Region, View, WeightProduct, factors
from hlocc.kernels.attention.match.softmax import Softmax, find_sink, is_linear
from hlocc.kernels.attention.match.terms import NotFusedError, Term, parts_with
from hlocc.kernels.attention.match.uses import MatrixSum, Statistic, find_statistics, find_uses
from hlocc.kernels.attention.tuning import MAX_DEPTH

_MIN_KEYS = 8


class Match(NamedTuple):
    """An attention that can be fused, with the products of its gradient."""

    region: Region
    softmax: Softmax
    query: View
    key: View
    forward: WeightProduct | None  # None where only a gradient recomputes the scores
    value: View
    weight: Term  # of the values: linear in the exponent
    guard: Term  # false where a select drops the weight of an undefined softmax
    normalized: bool
    gradients: list[WeightProduct]
    statistics: dict[Instruction, Statistic]
    matrix_sums: Sequence[MatrixSum] = ()
    saved_maxima: Instruction | None = None  # shaped as the scores, if another program ran the forward pass

    @property
    def gradient_weights(self) -> list[Term]:
        return [use.weight for use in self.gradients] + [use.weight for use in self.matrix_sums]


def match(region: Region, order: dict[Instruction, int]) -> Match:
    views = factors(region.dot, region.matrices[region.dot])
    if views is None or region.dot.dtype not in MATRIX_TYPES:
        raise NotFusedError("the queries and keys are not bf16, f16 or f32")
    logit = region.find_logits()
    query, key = region.by_keys(views) or views
    if logit.is_reduced:
        raise NotFusedError("the softmax's input depends on another reduction over the keys")
    uses = find_uses(region, order)
    products = uses.products
    weights = [use.weight for use in products] + [use.weight for use in uses.matrix_sums]
    softmax = Softmax(region.terms, logit, find_sink(logit, weights, region.keys))

    plain = [use for use in products if "upstream" not in use.weight.ops]
    forward = next((use for use in plain if use.over_keys), None)
    if forward:
        value, weight = forward.factor, softmax.resolved(forward.weight)
    elif region.upstream:
        value = region.upstream[1]
        weight = softmax.resolved(plain[0].weight) if plain else softmax.probability
    else:
        raise NotFusedError("no dot sums the weights over the keys")
    guarded, weight = weight, softmax.where_defined(weight)
    normalized = is_linear(weight, softmax.probability)
    if not normalized and not is_linear(weight, softmax.exponent):
        raise NotFusedError("the values' weights are not a softmax, or a multiple of one")
    if region.upstream and region.upstream[1] == value:
        if normalized:
            softmax.expect_gradient(weight)
        elif forward:
            link_to_output(region, softmax, forward, weight, weights)
    gradients = [use._replace(weight=softmax.resolved(use.weight)) for use in products if use is not forward]
    sums = [use._replace(weight=softmax.resolved(use.weight)) for use in uses.matrix_sums]

    statistics = find_statistics(region, softmax, uses)
    guard = softmax.guard_of(guarded)
    found = Match(
        region, softmax, query, key, forward, value, weight, guard, normalized, gradients, statistics, sums
    )
    require_sizes(found)
    require_no_cycle(found, order)
    return found


def require_sizes(found: Match) -> None:
    region = found.region
    if prod(region.dot.dims[axis] for axis in region.keys) < _MIN_KEYS:
        raise NotFusedError(f"there are fewer than {_MIN_KEYS} keys, so the score matrix is small")
    views = [found.query, found.value, *(region.upstream or ()), *(use.factor for use in found.gradients)]
    if not all(0 < view.depth <= MAX_DEPTH for view in views):
        raise NotFusedError(f"a head is empty or deeper than {MAX_DEPTH}")


def require_no_cycle(found: Match, order: dict[Instruction, int]) -> None:
    def loaded(terms: Iterable[Term]) -> list[Instruction]:
        return [found.region.terms.array_of(load) for load in parts_with("load", *terms)]

    def reaches(starts: list[Instruction], goals: list[Instruction]) -> bool:
        first, seen = min(order[goal] for goal in goals), set(starts)
        for inst in starts:
            fresh = [x for x in inst.operands if x not in seen and order[x] >= first]
            starts += fresh
            seen.update(fresh)
        return not seen.isdisjoint(goals)

    if reaches(
        [found.value.array, *loaded(filter(None, [found.weight, found.softmax.sink]))], [found.region.dot]
    ):
        raise NotFusedError("the values depend on the scores")
    inputs = [view.array for view in (*(found.region.upstream or ()), *(s.factor for s in found.gradients))]
    inputs += loaded(found.gradient_weights)
    results = [*(use.dot for use in found.gradients), *(use.inst for use in found.matrix_sums)]
    if results and reaches(inputs, results):
        raise NotFusedError("one product of the weights depends on another")
