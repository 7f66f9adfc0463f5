"""The gradient of attention that divides by the row's sum only after multiplying by the values.

There the gradient of the row's maximum is zero, as in any softmax, but only because of how the upstream gradient
and a term for each row are computed outside the score matrix. This evaluates those on the softmax's sample too.
"""

from typing import Any

import numpy as np

from hlocc.ir import Instruction, ops
from hlocc.ir.match import splat_value
from hlocc.ir.shape import other_axes
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.region import (
    INNER,
    Region,
    WeightProduct,
    keeps_elements,
    reduction_kind,
    rounded_from,
)
from hlocc.kernels.attention.match.softmax import ANALYTIC, SAMPLE, Softmax
from hlocc.kernels.attention.match.terms import Term, parts_with
from hlocc.loops import index as ix
from hlocc.loops.index import Index

_SAMPLE_DEPTH = 3
_MAX_DISTANCE = 24  # ops from the score matrix; anything beyond is taken as arbitrary


def link_to_output(
    region: Region, softmax: Softmax, forward: WeightProduct, weight: Term, gradients: list[Term]
) -> None:
    """Tells `softmax` the values that the gradient's inputs have when they come from the forward product."""
    assert region.upstream
    random = np.random.default_rng(1)
    values = random.standard_normal((SAMPLE[1], _SAMPLE_DEPTH))
    known: dict[tuple[Instruction, Index], Any] = {}

    def value(inst: Instruction, place: Index, distance: int = 0) -> Any:
        if (inst, place) not in known:
            found = evaluate(inst, place, distance + 1) if distance < _MAX_DISTANCE else None
            depth = _SAMPLE_DEPTH if INNER in place.variables else 1
            known[inst, place] = random.random((SAMPLE[0], depth)) + 0.5 if found is None else found
        return known[inst, place]

    def evaluate(inst: Instruction, place: Index, distance: int) -> Any:
        if not inst.dtype.is_float:
            return None
        if (constant := splat_value(inst)) is not None:
            return float(constant)
        if inst in region.reductions and place == region.split_reduction(inst)[0]:
            return softmax.value(region.term(inst, place))
        may_be_sink = inst.opcode == "maximum" or not region.is_from_scores(inst)
        if softmax.sink and may_be_sink and INNER not in place.variables:
            term = region.term(inst, place)
            if term is softmax.sink or softmax.is_maximum_with_sink(term):
                return softmax.value(term)
        if (earlier := place if keeps_elements(inst) else layout.in_operand(inst, place)) is not None:
            return value(inst.operands[0], earlier, distance)
        if source := rounded_from(inst):
            return value(source, place, distance)
        if inst.opcode in ANALYTIC and inst.operands[0].dtype.is_float:
            return ANALYTIC[inst.opcode](*(value(x, place, distance) for x in inst.operands))
        if reduction_kind(inst) == "sum" and (wider := _along_depth(inst, place, forward.factor.depth)):
            terms = np.broadcast_to(value(inst.operands[0], wider, distance), (SAMPLE[0], _SAMPLE_DEPTH))
            return terms.sum(1, keepdims=True)
        return None

    with np.errstate(all="ignore"):
        known[forward.dot, forward.result] = softmax.value(weight) @ values
        upstream = value(region.upstream[0].array, region.upstream[0].place)
        linked = {region.terms.real("upstream"): upstream * np.ones(_SAMPLE_DEPTH) @ values.T}
        for load in parts_with("load", *gradients):
            if load.dtype.is_float and not load.index.variables & region.keys:
                linked[load] = value(region.terms.array_of(load), load.index)
    softmax.expect_no_gradient_of_maximum(linked)


def _along_depth(reduce: Instruction, place: Index, depth: int) -> Index | None:
    """The position in the operand, if the reduction is over a head's depth."""
    source, at = reduce.operands[0], ix.split_digits(place, reduce.dims)
    axes = reduce.op_as(ops.Reduce).dimensions
    summed = [axis for axis in axes if source.dims[axis] > 1]
    if at is None or INNER in place.variables or [source.dims[axis] for axis in summed] != [depth]:
        return None
    coordinates = dict(zip(other_axes(source.shape.rank, axes), at))
    coordinates[summed[0]] = ix.variable(INNER, depth)
    return ix.join([coordinates.get(axis, ix.ZERO) for axis in range(source.shape.rank)], source.dims)
