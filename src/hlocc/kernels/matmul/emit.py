"""Picks the emitter for a matrix product."""

from hlocc.codegen.writer import Writer
from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.kernels.matmul.cpu.gemv import StreamingEmitter
from hlocc.kernels.matmul.cpu.packed import PackedEmitter
from hlocc.kernels.matmul.gpu.gemv import emit_streaming_matmul
from hlocc.kernels.matmul.gpu.matrix_unit import emit_triton_matmul
from hlocc.kernels.matmul.gpu.simt import emit_lane_matmul
from hlocc.kernels.matmul.steps import CpuMatmul, LaneMatmul, MatrixUnitMatmul, StreamingMatmul
from hlocc.targets import Target


def emit(
    kernel: CpuMatmul | LaneMatmul | MatrixUnitMatmul | StreamingMatmul, name: str, target: Target
) -> LlvmSource | TritonSource:
    if isinstance(kernel, CpuMatmul):
        return (StreamingEmitter if kernel.streamed_rows else PackedEmitter)(Writer(target), kernel).source(
            name
        )
    if isinstance(kernel, LaneMatmul):
        return emit_lane_matmul(kernel, name, target)
    if isinstance(kernel, StreamingMatmul):
        return emit_streaming_matmul(kernel, name, target)
    return emit_triton_matmul(kernel, target)
