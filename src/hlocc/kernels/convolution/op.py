"""The `planned-convolution` op: its attributes, its shape check and its meaning in plain HLO."""

from math import prod

from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, iota, operands_of, where
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Algorithm, Convolution, Tiling
from hlocc.ir.ops.rules import require
from hlocc.kernels.matmul.problem import sum_type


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


@ops.define("planned-convolution", 2)
class PlannedConvolution(ops.InternalOp):
    convolution: Convolution
    plan: Tiling | Algorithm

    @property
    def factor_type(self) -> DType:
        return self.convolution.dtype

    def flops(self, inst: Instruction) -> int:
        c = self.convolution
        return 2 * c.pixels * c.patch * c.groups * c.features

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        c, plan = self.convolution, self.plan
        *factors, result = {
            FORWARD: (c.input_dims, c.filter_dims, c.output_dims),
            INPUT_GRADIENT: (c.output_dims, c.filter_dims, c.input_dims),
            FILTER_GRADIENT: (c.input_dims, c.output_dims, c.filter_dims),
        }[c.kind]
        for operand, dims in zip(operands, factors):
            require(operand.dtype is c.dtype and operand.size == prod(dims), "an operand does not fit")
        splits = 1 if isinstance(plan, Algorithm) else plan.splits
        require(declared.size == splits * prod(result), "the result does not fit")
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        """A matrix product for each group. The first part of a split sum takes all the terms."""
        c, plan = self.convolution, self.plan
        first, second = (x.astype(sum_type(c.dtype)) for x in operands_of(inst))
        is_library, positions = isinstance(plan, Algorithm), _patch_positions(c)

        def by_group(x: Array) -> Array:
            return x.reshape([x.size // (c.groups * c.features), c.groups, c.features]).move_axis(1, 0)

        if is_library and c.kind != FILTER_GRADIENT:
            second = second.move_axis(0, -1)
        elif isinstance(plan, Tiling) and not plan.terms:  # the CPU's kernel reads panels of columns
            second = second.move_axis(0, 1)
        if c.kind == INPUT_GRADIENT:
            terms = by_group(first) @ by_group(second).mT
            return terms.placed(positions, Shape(terms.dtype, inst.dims), "add").astype(inst.dtype).inst
        patches = where(positions >= 0, first.flatten().take(positions), 0)
        result = (patches if c.kind == FORWARD else patches.mT) @ by_group(second)
        result = result.mT if is_library and c.kind == FILTER_GRADIENT else result.move_axis(0, 1)
        return (
            result.flatten()
            .pad([0], [inst.shape.size - result.size])
            .reshape(inst.dims)
            .astype(inst.dtype)
            .inst
        )
