"""The `planned-convolution` op: its plans, its shape check and its meaning in plain HLO."""

from dataclasses import dataclass
from math import prod

from hlocc.ir import Computation, DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, operands_of, where
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Algorithm, Convolution
from hlocc.ir.ops.rules import require

KERNEL_TYPES = (dtypes.BF16, dtypes.F16, dtypes.F32)  # those of the generated GPU kernels
MAX_NARROW_SIZE = 1 << 30  # elements that a GPU kernel can index with 32 bits, with room for the padding


@dataclass(frozen=True, kw_only=True)
class KernelPlan:
    """How a generated kernel divides the work."""

    splits: int = 1  # for split-K: each part of the sum goes to its own copy of the result


@dataclass(frozen=True, kw_only=True)
class ImplicitGemmPlan(KernelPlan):
    """A GPU's block computes `rows` x `columns` of one group's product, `depth` terms at a step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True, kw_only=True)
class DepthwisePlan(KernelPlan):
    """A GPU's thread takes so many neighbouring groups, and so many outputs and taps of the last axis at a time."""

    groups: int
    outputs: int
    taps: int


@dataclass(frozen=True, kw_only=True)
class CpuPlan(KernelPlan):
    """A block is `rows` x `columns` of the product. The second operand is [panels, terms, columns]."""

    rows: int
    columns: int


def _patch_positions(c: Convolution) -> Array:
    """Where each term of each output lies in the input, or -1, as [groups, pixels, patch]."""
    rank = len(c.axes)
    dims = (c.groups, *c.output_dims[:-1], *c.filter_dims[:-1])
    group, position, *indices, channel = (iota(dims, axis, dtypes.S64) for axis in range(len(dims)))
    inside = full(dims, True, dtypes.PRED)
    for axis, output, tap in zip(c.axes, indices[:rank], indices[rank:]):
        index = output * axis.stride + tap * axis.dilation - axis.pad
        inside &= (index >= 0) & (index < axis.inputs)
        position = position * axis.inputs + index
    position = (position * c.groups + group) * c.channels + channel
    return where(inside, position, -1).reshape([c.groups, c.pixels, c.patch])


@ops.define("planned-convolution", ops.ONE_OR_MORE)
class PlannedConvolution(ops.InternalOp):
    """After its two factors come the epilogue's arrays, each a vector of features or as large as the result."""

    convolution: Convolution
    plan: ImplicitGemmPlan | DepthwisePlan | CpuPlan | Algorithm
    epilogue: Computation | None = None  # of an element of the result, and one of each further operand

    @property
    def factor_type(self) -> DType:
        return self.convolution.dtype

    def flops(self, inst: Instruction) -> int:
        c = self.convolution
        return 2 * c.pixels * c.patch * c.groups * c.features

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        c, plan = self.convolution, self.plan
        *factors, result = c.operand_and_result_dims
        extras = self.epilogue.parameters[1:] if self.epilogue else []
        require(len(operands) == len(factors) + len(extras), "wrong number of operands")
        require(
            not self.epilogue or isinstance(plan, ImplicitGemmPlan), "only an implicit GEMM has an epilogue"
        )
        for operand, extra in zip(operands[len(factors) :], extras):
            fits = operand.dtype is extra.dtype and operand.size in (result[-1], prod(result))
            require(fits, "an operand does not fit the epilogue")
        for operand, dims in zip(operands, factors):
            require(operand.dtype is c.dtype and operand.size == prod(dims), "an operand does not fit")
        splits = 1 if isinstance(plan, Algorithm) else plan.splits
        require(declared.size == splits * prod(result), "the result does not fit")
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        """A matrix product for each group. The first part of a split sum takes all the terms."""
        c, plan = self.convolution, self.plan
        first, second = (x.astype(c.sum_type) for x in operands_of(inst)[:2])
        is_library, positions = isinstance(plan, Algorithm), _patch_positions(c)

        def by_group(x: Array) -> Array:
            return x.reshape([x.size // (c.groups * c.features), c.groups, c.features]).move_axis(1, 0)

        if is_library and c.kind != FILTER_GRADIENT:
            second = second.move_axis(0, -1)
        elif isinstance(plan, CpuPlan):
            second = second.move_axis(0, 1)
        if c.kind == INPUT_GRADIENT:
            terms = by_group(first) @ by_group(second).mT
            return terms.placed(positions, Shape(terms.dtype, inst.dims), "add").astype(inst.dtype).inst
        patches = where(positions >= 0, first.flatten().take(positions), 0)
        result = (patches if c.kind == FORWARD else patches.mT) @ by_group(second)
        result = result.mT if is_library and c.kind == FILTER_GRADIENT else result.move_axis(0, 1)
        parts = result.flatten().pad([0], [inst.shape.size - result.size])
        if self.epilogue:
            dims = (parts.size // c.output_dims[-1], c.output_dims[-1])
            arrays = [parts.astype(self.epilogue.parameters[0].dtype), *operands_of(inst)[2:]]
            arrays = [x.reshape((x.size // dims[1], dims[1])).broadcast(dims) for x in arrays]
            parts = make(ops.Map(to_apply=self.epilogue), *arrays)
        return parts.reshape(inst.dims).astype(inst.dtype).inst
