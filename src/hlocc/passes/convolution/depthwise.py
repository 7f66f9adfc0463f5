"""Plans the GPU kernel for convolutions with one channel and one feature in each of many groups."""

from math import gcd, prod

from hlocc.ir import DType, Instruction, Shape, build, dtypes
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT, Convolution, Tiling
from hlocc.passes.convolution.recognition import Call, with_inserted_zeros
from hlocc.targets import Target

_RUN = 4  # outputs of a lane
_FEWEST_GROUPS = 16
_FEWEST_TAPS = 9  # with fewer, a sum of slices is as fast, and fuses with its neighbours
_LONGEST_LINE = 15  # taps along the last axis, which are unrolled
_LANES_TO_FILL_A_UNIT = 512
_FEWEST_RUNS_PER_SPLIT = 8


def suits_depthwise_kernel(c: Convolution) -> bool:
    return (
        c.channels == c.features == 1
        and c.groups >= _FEWEST_GROUPS
        and c.groups % 2 == 0
        and c.patch >= _FEWEST_TAPS
        and c.axes[-1].taps <= _LONGEST_LINE
        and max(prod(c.input_dims), prod(c.output_dims)) < 2**30
    )


def depthwise(call: Call, result_type: DType, target: Target) -> Instruction:
    c, x, other = with_inserted_zeros(call) if call.convolution.kind == INPUT_GRADIENT else call
    # A lane holds a line of inputs and of sums, for each of its groups.
    widest = 8 if c.kind == FORWARD and c.dtype.itemsize == 2 and c.axes[-1].taps <= 7 else 4
    tiling = Tiling(_RUN, gcd(c.groups, widest))
    if c.kind == FORWARD:
        shape = Shape(result_type, c.output_dims)
        return build.make("planned-convolution", x, other, shape=shape, convolution=c, plan=tiling)
    lanes = c.patch // c.axes[-1].taps * c.groups // tiling.columns
    wanted = _LANES_TO_FILL_A_UNIT * target.compute_units // lanes
    tiling = tiling._replace(splits=max(1, min(wanted, c.pixels // (_RUN * _FEWEST_RUNS_PER_SPLIT))))
    shape = Shape(dtypes.F32, (tiling.splits, *c.filter_dims))
    parts = build.make("planned-convolution", x, other, shape=shape, convolution=c, plan=tiling)
    return build.convert(build.sum_over(parts, [0]), result_type)
