"""How many bytes a step moves, as far as its instructions tell."""

from hlocc.cli.analysis import Analysis, Work
from hlocc.fusion.cost import behind_reshapes
from hlocc.program import thunks as t

_PARTIAL_READS = ("slice", "dynamic-slice", "gather")


def bytes_moved(thunk: Work | t.CopyThunk, analysis: Analysis | None) -> int:
    """The bytes that a step moves. Each buffer counts once, and only by the part that is sliced or updated."""
    if isinstance(thunk, t.CopyThunk):
        return 2 * thunk.source.size
    step = analysis and analysis.step(thunk)
    if not analysis or not step:
        return sum(piece.size for piece in thunk.arguments)
    total, computed = 0, analysis.instructions(thunk)
    for value in step.reads:
        users = [x for x in computed if any(behind_reshapes(o) is value.origin for o in x.operands)]
        is_partial = users and all(user.opcode in _PARTIAL_READS for user in users)
        total += (
            min(value.shape.nbytes, sum(u.shape.nbytes for u in users)) if is_partial else value.shape.nbytes
        )
    for value in step.writes:
        inst = value.origin
        if value in step.bases and inst.opcode in ("dynamic-update-slice", "scatter"):
            total += min(
                value.shape.nbytes, inst.operands[-1 if inst.opcode == "scatter" else 1].shape.nbytes
            )
        else:
            total += value.shape.nbytes
    return total
