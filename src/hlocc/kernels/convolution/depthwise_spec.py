"""The description of a depthwise convolution on a GPU."""

from dataclasses import dataclass

from hlocc.ir import DType
from hlocc.ir.convolution import Convolution, Tiling


@dataclass(frozen=True)
class DepthwiseConvolution:
    """Along the last axis, a lane takes `tiling.rows` outputs and a line of `tiling.terms` taps at a time, for
    each of `tiling.columns` groups."""

    convolution: Convolution
    tiling: Tiling
    result_type: DType
