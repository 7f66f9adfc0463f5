"""The description of a depthwise convolution on a GPU."""

from typing import NamedTuple

from hlocc.ir import DType
from hlocc.ir.convolution import Convolution, Tiling


class DepthwiseConvolution(NamedTuple):
    """A lane takes `tiling.rows` neighbouring outputs along the last axis, for `tiling.columns` groups."""

    convolution: Convolution
    tiling: Tiling
    result_type: DType
