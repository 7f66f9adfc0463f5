"""Decides what each part of a region is, or why it cannot be fused."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction
from hlocc.kernels.attention.match.late_division import link_to_output
from hlocc.kernels.attention.match.region import MATRIX_TYPES, Region, Sink, View, factors, is_transparent
from hlocc.kernels.attention.match.softmax import Softmax, is_linear
from hlocc.kernels.attention.match.terms import NotFusedError, Term, parts_with
from hlocc.kernels.attention.tuning import MAX_DEPTH

_MIN_KEYS = 8


class Match(NamedTuple):
    """An attention that can be fused, with the products of its gradient."""

    region: Region
    softmax: Softmax
    query: View
    key: View
    forward: Sink | None  # None where only a gradient recomputes the scores
    value: View
    weight: Term  # of the values: linear in the exponent
    guard: Term  # false where a select drops the weight of an undefined softmax
    normalized: bool
    gradients: list[Sink]
    statistics: dict[Instruction, Term]  # the reductions that are the rows' maxima or sums


def match(region: Region, order: dict[Instruction, int]) -> Match:
    views = factors(region.dot, region.matrices[region.dot])
    if views is None or region.dot.dtype not in MATRIX_TYPES:
        raise NotFusedError("the queries and keys are not bf16, f16 or f32")
    logit = region.find_logits()
    query, key = region.by_keys(views) or views
    if logit.is_reduced:
        raise NotFusedError("the softmax's input depends on another reduction over the keys")
    softmax = Softmax(region.terms, logit)
    sinks = [region.sink(dot) for dot in sorted(region.consumers, key=order.__getitem__)]

    plain = [sink for sink in sinks if "upstream" not in sink.weight.ops]
    forward = next((sink for sink in plain if sink.over_keys), None)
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
            link_to_output(region, softmax, forward, weight, [sink.weight for sink in sinks])
    gradients = [sink._replace(weight=softmax.resolved(sink.weight)) for sink in sinks if sink is not forward]

    statistics = {}
    for inst in region.reductions:
        form = softmax.form_of(region.term(inst, region.reduction_place(inst)))
        if form in (softmax.maximum, softmax.total, softmax.safe_total):
            statistics[inst] = form
    guard = softmax.guard_of(guarded)
    found = Match(
        region, softmax, query, key, forward, value, weight, guard, normalized, gradients, statistics
    )
    _require_sizes(found)
    _require_nothing_escapes(found)
    _require_no_cycle(found, order)
    return found


def _require_sizes(found: Match) -> None:
    region = found.region
    if prod(region.dot.dims[axis] for axis in region.keys) < _MIN_KEYS:
        raise NotFusedError(f"there are fewer than {_MIN_KEYS} keys, so the score matrix is small")
    views = [found.query, found.value, *(region.upstream or ()), *(sink.factor for sink in found.gradients)]
    if not all(0 < view.depth <= MAX_DEPTH for view in views):
        raise NotFusedError(f"a head is empty or deeper than {MAX_DEPTH}")


def _require_nothing_escapes(found: Match) -> None:
    """A reduction that the kernels do not give would keep the score matrix alive."""
    region = found.region
    pending = [inst for inst in region.reductions if inst not in found.statistics]
    seen = {*pending, *region.matrices}
    for inst in pending:
        if not region.users[inst] or not all(map(is_transparent, region.users[inst])):
            raise NotFusedError("a further reduction of the scores or weights is used elsewhere")
        fresh = [user for user in region.users[inst] if user not in seen]
        pending += fresh
        seen.update(fresh)


def _require_no_cycle(found: Match, order: dict[Instruction, int]) -> None:
    def loaded(terms: Iterable[Term]) -> list[Instruction]:
        return [found.region.terms.array_of(load) for load in parts_with("load", *terms)]

    def reaches(starts: list[Instruction], goals: list[Instruction]) -> bool:
        first, seen = min(order[goal] for goal in goals), set(starts)
        for inst in starts:
            fresh = [x for x in inst.operands if x not in seen and order[x] >= first]
            starts += fresh
            seen.update(fresh)
        return not seen.isdisjoint(goals)

    if reaches([found.value.array, *loaded([found.weight])], [found.region.dot]):
        raise NotFusedError("the values depend on the scores")
    inputs = [view.array for view in (*(found.region.upstream or ()), *(s.factor for s in found.gradients))]
    inputs += loaded(sink.weight for sink in found.gradients)
    if found.gradients and reaches(inputs, [sink.dot for sink in found.gradients]):
        raise NotFusedError("one product of the weights depends on another")
