"""Picks the emitter for a matrix product."""

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.kernels.matmul.gpu.gemv import emit_streaming_matmul
from hlocc.kernels.matmul.gpu.matrix_unit import emit_triton_matmul
from hlocc.kernels.matmul.gpu.simt import emit_lane_matmul
from hlocc.kernels.matmul.steps import LaneMatmul, MatrixUnitMatmul, StreamingMatmul
from hlocc.targets import Target


def emit(
    kernel: LaneMatmul | MatrixUnitMatmul | StreamingMatmul, name: str, target: Target
) -> LlvmSource | TritonSource:
    if isinstance(kernel, LaneMatmul):
        return emit_lane_matmul(kernel, name, target)
    if isinstance(kernel, StreamingMatmul):
        return emit_streaming_matmul(kernel, name, target)
    return emit_triton_matmul(kernel, target)
