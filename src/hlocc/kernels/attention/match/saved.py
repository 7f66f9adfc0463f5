"""The gradient of an attention whose forward pass ran in another program, and saved its rows' statistics.

    p = exp(logit(dot(q, k)) - saved[row]) * ...
    dv = dot(p, do), and dq and dk from any elementwise function of p and dot(do, v)

No softmax is left to recognize, and none is assumed: the kernels take the saved values as their maxima, and evaluate
the weights as they are written.
"""

from hlocc.ir import Instruction
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.matching import Match, require_no_cycle, require_sizes
from hlocc.kernels.attention.match.region import MATRIX_TYPES, Region, dot_axes, factors
from hlocc.kernels.attention.match.softmax import Softmax
from hlocc.kernels.attention.match.terms import NotFusedError
from hlocc.kernels.attention.match.uses import find_uses


def shifted_exponential(region: Region) -> Instruction | None:
    """The region's one `exp(logit - x)`, if it has no softmax and `x` does not come from the scores."""
    found = [inst for inst in region.matrices if inst.opcode == "exponential"]
    multiplies = any(inst.opcode == "dot" for inst in region.consumers)
    if len(found) != 1 or not multiplies or region.has_softmax():
        return None
    difference = found[0].operands[0]
    is_shifted = difference.opcode == "subtract" and difference.operands[1] not in region.matrices
    return found[0] if is_shifted else None


def match_saved(region: Region, exponential: Instruction, order: dict[Instruction, int]) -> Match:
    dot, place = region.dot, region.matrices[exponential]
    logits, shift = exponential.operands[0].operands
    views = factors(dot, region.matrices[dot])
    if views is None or dot.dtype not in MATRIX_TYPES:
        raise NotFusedError("the queries and keys are not bf16, f16 or f32")
    if (shift.dims, place) != (dot.dims, region.matrices[dot]):
        raise NotFusedError("the scores are rearranged before the saved statistics are subtracted")

    batch, free, _ = dot_axes(dot, 0)
    sides = range(len(batch), len(batch + free)), range(len(batch + free), dot.shape.rank)
    left, right = (frozenset(axis for axis in side if dot.dims[axis] > 1) for side in sides)
    varying = layout.behind_layout(shift, place)[1].variables
    if varying & left and varying & right:
        raise NotFusedError("what is subtracted from the scores is not one number for each row")
    region.set_axes(*((right, left) if varying & right else (left, right)))

    softmax = Softmax(region.terms, region.term(logits, place))
    uses = find_uses(region, order)
    if region.upstream is None or uses.row_reductions:
        raise NotFusedError("the softmax does not subtract the rows' maxima, so it may overflow")
    query, key = region.by_keys(views) or views
    found = Match(
        region,
        softmax,
        query,
        key,
        forward=None,
        value=region.upstream[1],
        weight=softmax.exponent,
        guard=softmax.guard_of(softmax.exponent),
        normalized=False,
        gradients=uses.products,
        matrix_sums=uses.matrix_sums,
        statistics={},
        saved_maxima=shift,
    )
    require_sizes(found)
    require_no_cycle(found, order)
    as_exponent = {region.term(exponential, place): softmax.exponent}.get
    return found._replace(
        gradients=[x._replace(weight=region.terms.replaced(x.weight, as_exponent)) for x in uses.products],
        matrix_sums=[
            x._replace(weight=region.terms.replaced(x.weight, as_exponent)) for x in uses.matrix_sums
        ],
    )
