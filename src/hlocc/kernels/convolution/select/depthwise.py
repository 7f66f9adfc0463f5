"""Plans the GPU kernel for convolutions with one channel and one feature in each group."""

from math import gcd, prod

from hlocc.ir import DType, Instruction, Shape, build, dtypes
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT, Convolution, Tiling
from hlocc.kernels.convolution.op import PlannedConvolution
from hlocc.kernels.convolution.select.recognition import Call, with_inserted_zeros
from hlocc.kernels.convolution.select.stencils import LARGEST_STENCIL
from hlocc.targets import Target

_FEWEST_GROUPS = 16
_FEWEST_TAPS = 9  # with fewer, a sum of slices is as fast, and fuses with its neighbours
_LONGEST_LINE = 11  # taps along the last axis that are unrolled
_LANES_TO_FILL_A_UNIT = 512
_FEWEST_RUNS_PER_SPLIT = 8


def suits_depthwise_kernel(c: Convolution) -> bool:
    has_vectors = c.groups >= _FEWEST_GROUPS and c.groups % 2 == 0
    is_long = c.patch >= _FEWEST_TAPS if has_vectors else c.patch > LARGEST_STENCIL
    return c.channels == c.features == 1 and is_long and max(map(prod, (c.input_dims, c.output_dims))) < 2**30


def depthwise(call: Call, result_type: DType, target: Target) -> Instruction:
    c, x, other = with_inserted_zeros(call) if call.convolution.kind == INPUT_GRADIENT else call
    pieces = -(-c.axes[-1].taps // _LONGEST_LINE)
    line = -(-c.axes[-1].taps // pieces)
    # A lane holds a line of inputs and of sums, for each of its groups.
    groups = gcd(c.groups, 8 if c.kind == FORWARD and c.dtype.itemsize == 2 and line <= 7 else 4)
    tiling = Tiling(8 if groups == 1 else 4, groups, line)
    if c.kind == FORWARD:
        shape = Shape(result_type, c.output_dims)
        return build.make(PlannedConvolution(c, tiling), x, other, shape=shape)
    lanes = c.patch // c.axes[-1].taps * pieces * c.groups // tiling.columns
    wanted = _LANES_TO_FILL_A_UNIT * target.compute_units // lanes
    tiling = tiling._replace(splits=max(1, min(wanted, c.pixels // (tiling.rows * _FEWEST_RUNS_PER_SPLIT))))
    shape = Shape(dtypes.F32, (tiling.splits, *c.filter_dims))
    parts = build.make(PlannedConvolution(c, tiling), x, other, shape=shape)
    return build.convert(build.sum_over(parts, [0]), result_type)
