"""How many bytes a step moves, as far as its instructions tell."""

from collections import Counter
from collections.abc import Mapping, Sequence

from hlocc.cli.analysis import Analysis, Work
from hlocc.fusion.cost import behind_reshapes
from hlocc.ir import Instruction, build, ops
from hlocc.plan.steps import LibraryCall, Step, Tensor
from hlocc.program import thunks as t

_UPDATED_PART = {"dynamic-update-slice": 1, "scatter": -1}  # which operand has the new elements


def bytes_moved(thunk: Work | t.CopyThunk, analysis: Analysis | None) -> int:
    """The bytes that a step moves. Each buffer counts once, and only by the part that is read or updated."""
    if isinstance(thunk, t.CopyThunk):
        return 2 * thunk.source.size
    step = analysis and analysis.step(thunk)
    if not analysis or not step:
        return sum(piece.size for piece in thunk.arguments)
    needed = _elements_needed(analysis.instructions(thunk), {x.origin: x.shape.size for x in step.writes})
    sizes = [(value, needed[value.origin] or value.shape.size) for value in step.reads]
    sizes += [(value, _elements_written(value, step)) for value in step.writes]
    return sum(min(size, value.shape.size) * value.shape.dtype.itemsize for value, size in sizes)


def _size(inst: Instruction) -> int:
    return sum(shape.size for shape in inst.shape.leaves())


def _elements_needed(
    instructions: Sequence[Instruction], results: Mapping[Instruction, int]
) -> Counter[Instruction]:
    """At most how many elements of each value it takes to compute so many of the results. Operands come first."""
    needed = Counter(results)
    for inst in reversed(instructions):
        for operand, count in zip(inst.operands, _operands_needed(inst, min(needed[inst], _size(inst)))):
            needed[operand] += min(count, _size(operand))
    return needed


def _operands_needed(inst: Instruction, count: int) -> list[int]:
    if isinstance(inst.op, ops.InternalOp):
        meaning = build.decomposition(inst)
        needed = _elements_needed(meaning.instructions, {meaning.root: _size(meaning.root)})
        return [needed[parameter] for parameter in meaning.parameters]
    is_one_to_one = inst.op.is_elementwise or inst.op.is_movement
    return [count if is_one_to_one else _size(operand) for operand in inst.operands]


def _elements_written(value: Tensor, step: Step) -> int:
    inst = value.origin
    if isinstance(step.work, LibraryCall) and value.shape not in inst.shape.leaves():
        return 0  # a workspace, which the library may not touch
    if value not in step.bases:
        return value.shape.size
    if isinstance(inst.op, ops.InternalOp):
        inst = behind_reshapes(build.decomposition(inst).results[0])
    return (
        inst.operands[_UPDATED_PART[inst.opcode]].shape.size
        if inst.opcode in _UPDATED_PART
        else value.shape.size
    )
