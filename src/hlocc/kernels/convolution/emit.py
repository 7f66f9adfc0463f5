"""Picks the emitter for a generated convolution."""

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.kernels.convolution.cpu import emit_cpu_convolution
from hlocc.kernels.convolution.matrix_unit import emit_triton_convolution
from hlocc.kernels.convolution.steps import CpuConvolution, GpuConvolution
from hlocc.targets import Target


def emit(kernel: CpuConvolution | GpuConvolution, name: str, target: Target) -> LlvmSource | TritonSource:
    if isinstance(kernel, CpuConvolution):
        return emit_cpu_convolution(kernel, name, target)
    return emit_triton_convolution(kernel, target)
