"""The table of lowerings from ATen to the IR. Importing a module here adds its rows."""

from hlocc.pytorch.lowerings import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    foreach,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    random,
    reductions,
    resampling,
    triton_kernels,
)
from hlocc.pytorch.lowerings.table import LOWERINGS, VIEWS, Call, Check, Effects, cast

__all__ = ["LOWERINGS", "VIEWS", "Call", "Check", "Effects", "cast"]
