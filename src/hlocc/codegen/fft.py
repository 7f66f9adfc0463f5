"""Picks the emitter of a Fourier transform."""

from hlocc.codegen.fft_cpu import emit_on_cpu
from hlocc.codegen.fft_gpu import emit_on_gpu
from hlocc.codegen.source import LlvmSource
from hlocc.fusion.fft import FourierLines
from hlocc.targets import Target


def emit(kernel: FourierLines, name: str, target: Target) -> LlvmSource:
    return (emit_on_gpu if target.is_gpu else emit_on_cpu)(kernel, name, target)
