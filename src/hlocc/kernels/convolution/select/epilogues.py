"""Moves the elementwise work between two layers into the first one's implicit GEMM, before it stores its result.

In `conv(relu(conv(x, w) * gain + bias + residual), v)` the first convolution then stores what the second reads.
"""

import heapq
from dataclasses import replace

from hlocc.dsl import triton
from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.convolution import FORWARD
from hlocc.ir.graph import users_of
from hlocc.ir.match import splat_value
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.convolution import tuning
from hlocc.kernels.convolution.op import KERNEL_TYPES, ImplicitGemmPlan, PlannedConvolution
from hlocc.passes.rounding import mark_rounded_values

_READ_MEMORY = ("planned-convolution", "dot", "tuple")  # what they read must be stored in any case


def fuse_epilogues(module: Module) -> None:
    if not any(_takes_epilogue(inst) for each in module.computations() for inst in each.instructions):
        return
    mark_rounded_values(module)  # before the epilogues copy instructions
    for computation in module.computations():
        finder = _Finder(computation)
        for inst in reversed(computation.instructions):
            if _takes_epilogue(inst):
                finder.absorb_after(inst)
        rewrite(computation, finder.replacements.get)


def _takes_epilogue(inst: Instruction) -> bool:
    op = inst.op
    if not isinstance(op, PlannedConvolution) or not isinstance(op.plan, ImplicitGemmPlan):
        return False
    return (
        op.convolution.kind == FORWARD and op.plan.splits == 1 and inst.shape.size >= tuning.MIN_EPILOGUE_SIZE
    )


def _is_supported(inst: Instruction) -> bool:
    """Whether it is an op on floats that Triton has, but for the long code of a power."""
    if not inst.op.is_elementwise or inst.opcode == "power":
        return False
    source = inst.operands[-1].dtype
    is_plain = not inst.op.total_order if isinstance(inst.op, ops.Compare) else inst.dtype in KERNEL_TYPES
    return is_plain and source in KERNEL_TYPES and triton.supports(inst.opcode, inst.dtype, source)


class _Epilogue:
    """A scalar function of a convolution's result and of other arrays, which grows an instruction at a time."""

    def __init__(self, convolution: Instruction) -> None:
        self._convolution = convolution
        self.scalars = {convolution: build.parameter(0, Shape(convolution.dtype))}
        self._inputs: dict[Instruction, Instruction] = {}

    def add(self, inst: Instruction) -> bool:
        if inst.opcode == "reshape":
            self.scalars[inst] = self.scalars[inst.operands[0]]
            return True
        if not _is_supported(inst) or len(self.scalars) > tuning.MAX_EPILOGUE_OPS:
            return False
        args = [self.scalars.get(x) or self._other(x) for x in inst.operands]
        whole_arrays = sum(x.shape.size == inst.shape.size for x in self._inputs)
        if None in args or whole_arrays > tuning.MAX_EPILOGUE_ARRAYS:
            return False
        self.scalars[inst] = inst.with_operands(list(filter(None, args)), Shape(inst.dtype))
        return True

    def _other(self, x: Instruction) -> Instruction | None:
        """A constant, an element of a vector of features, or one of an array like the result."""
        if (value := splat_value(x)) is not None:
            return build.constant(value)
        while x.opcode == "reshape":
            x = x.operands[0]
        if isinstance(x.op, ops.Broadcast):
            if x.op.dimensions != (x.shape.rank - 1,) or x.operands[0].dims != self._convolution.dims[-1:]:
                return None
            x = x.operands[0]
        elif x.shape.size != self._convolution.shape.size:
            return None
        if x.dtype not in KERNEL_TYPES:
            return None
        return self._inputs.setdefault(x, build.parameter(len(self._inputs) + 1, Shape(x.dtype)))

    def computing(self, output: Instruction) -> Instruction:
        """The convolution with this epilogue, in the shape of `output`."""
        old = self._convolution
        function = Computation.of(
            "epilogue", [self.scalars[old], *self._inputs.values()], self.scalars[output]
        )
        op = replace(old.op_as(PlannedConvolution), epilogue=function)
        new = Instruction(
            op, Shape(output.dtype, old.dims), (*old.operands, *self._inputs), old.name, old.location
        )
        return build.reshape(new, output.dims)


class _Finder:
    def __init__(self, computation: Computation) -> None:
        self._root, self._users = computation.root, users_of(computation)
        self._instructions = computation.instructions
        self._position = {inst: number for number, inst in enumerate(computation.instructions)}
        self._taken: set[Instruction] = set()
        self.replacements: dict[Instruction, Instruction] = {}

    def absorb_after(self, convolution: Instruction) -> None:
        """Follows the users in program order, up to a value that is stored, and that all the others end in."""
        epilogue, inst, pending = _Epilogue(convolution), convolution, list[int]()
        while not self._is_stored(inst):
            for number in {self._position[user] for user in self._users[inst]} - set(pending):
                heapq.heappush(pending, number)
            if not pending:
                return
            inst = self._instructions[heapq.heappop(pending)]
            if inst in self._taken or not epilogue.add(inst):
                return
        does_work = epilogue.scalars[inst] is not epilogue.scalars[convolution]
        if does_work and not pending and inst.dtype in KERNEL_TYPES:
            self._taken.update(epilogue.scalars)
            self.replacements[inst] = epilogue.computing(inst)

    def _is_stored(self, inst: Instruction) -> bool:
        return inst is self._root or any(
            user.opcode in _READ_MEMORY or (user.opcode == "reshape" and self._is_stored(user))
            for user in self._users[inst]
        )
