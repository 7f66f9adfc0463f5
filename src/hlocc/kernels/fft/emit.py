"""Picks the emitter of a Fourier transform."""

from hlocc.dsl.source import LlvmSource
from hlocc.kernels.fft.cpu import emit_on_cpu
from hlocc.kernels.fft.gpu import emit_on_gpu
from hlocc.kernels.fft.steps import FourierLines
from hlocc.targets import Target


def emit(kernel: FourierLines, name: str, target: Target) -> LlvmSource:
    return (emit_on_gpu if target.is_gpu else emit_on_cpu)(kernel, name, target)
