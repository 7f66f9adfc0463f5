"""Packs a loop's fixed weights for the CPU once, in front of the loop.

With few rows, as in a recurrent cell, packing them at every step takes a third of the time. The product becomes
a batch of products, one for each panel of columns, and the kernel reads such a panel where it lies.
"""

from collections import Counter

from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.matmul.select.policy import MAX_GEMV_ROWS
from hlocc.kernels.microkernel import Tile
from hlocc.passes.cleanup import through_tuple
from hlocc.targets import Target

_MAX_ROWS, _MIN_K = 48, 64
_MAX_BYTES = 8 << 20  # of scratch memory for one loop
_BATCHED = ops.Dot(
    lhs_batch_dims=(0,), rhs_batch_dims=(0,), lhs_contracting_dims=(2,), rhs_contracting_dims=(1,)
)


def prepack_weights(module: Module, target: Target) -> None:
    instructions = [inst for computation in module.computations() for inst in computation.instructions]
    calls = Counter(callee for inst in instructions for callee in inst.called())
    for computation in module.computations():
        packed = {
            loop: _with_packed_weights(loop, target)
            for loop in computation.instructions
            if loop.opcode == "loop" and all(calls[callee] == 1 for callee in loop.called())
        }
        if any(packed.values()):
            _replace(computation, packed)


def _replace(computation: Computation, loops: dict[Instruction, Instruction | None]) -> None:
    rewrite(computation, lambda inst: loops.get(inst) or through_tuple(inst))


def _with_packed_weights(loop: Instruction, target: Target) -> Instruction | None:
    body = loop.op_as(ops.Loop).body
    fixed = {
        p: start for p, result, start in zip(body.parameters, body.results, loop.operands) if p is result
    }
    added: list[Instruction] = []
    replacements = {}
    for dot in body.instructions:
        if dot.opcode != "dot" or dot.operands[1] not in fixed or not _is_suited(dot):
            continue
        (x, weights), (m, n) = dot.operands, dot.dims
        width = Tile.widest(target, dot.dtype).columns
        if n % width or n == width or sum(w.shape.nbytes for w in (weights, *added)) > _MAX_BYTES:
            continue
        [k_axis] = dot.op_as(ops.Dot).rhs_contracting_dims
        matrix = build.transpose(fixed[weights], (k_axis, 1 - k_axis))
        added.append(build.transpose(build.reshape(matrix, (x.dims[1], n // width, width)), (1, 0, 2)))
        for callee in loop.called():
            callee.parameters.append(build.parameter(len(callee.parameters), added[-1].shape))
        copies = build.broadcast(x, (n // width, *x.dims), (1, 2))
        panels = build.make(
            _BATCHED, copies, body.parameters[-1], shape=Shape(dot.dtype, (n // width, m, width))
        )
        replacements[dot] = build.reshape(build.transpose(panels, (1, 0, 2)), dot.dims)
    if not added:
        return None
    for callee in loop.called():
        callee.instructions = callee.parameters[-len(added) :] + callee.instructions
    replacements[body.root] = build.pack([*body.results, *body.parameters[-len(added) :]])
    rewrite(body, replacements.get)
    longer = build.make(loop.op, *loop.operands, *added)
    return build.pack(build.unpack(longer)[: len(loop.operands)])


def _is_suited(dot: Instruction) -> bool:
    return (
        all(x.shape.rank == 2 and x.dtype is dot.dtype for x in (dot, *dot.operands))
        and dot.dtype in (dtypes.F32, dtypes.F64)
        and dot.op_as(ops.Dot).lhs_contracting_dims == (1,)
        and MAX_GEMV_ROWS < dot.dims[0] <= _MAX_ROWS
        and dot.operands[0].dims[1] >= _MIN_K
    )
