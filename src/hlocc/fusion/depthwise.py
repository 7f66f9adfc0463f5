"""The description of a depthwise convolution on a GPU."""

from typing import NamedTuple

from hlocc.ir import DType
from hlocc.ir.convolution import Convolution, Tiling


class DepthwiseConvolution(NamedTuple):
    """Along the last axis, a lane takes `tiling.rows` outputs and a line of `tiling.terms` taps at a time, for
    each of `tiling.columns` groups."""

    convolution: Convolution
    tiling: Tiling
    result_type: DType
