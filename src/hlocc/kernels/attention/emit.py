"""Picks the emitter for a fused attention kernel."""

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.kernels.attention.cpu import emit_cpu_attention
from hlocc.kernels.attention.gpu import emit_triton_attention
from hlocc.kernels.attention.steps import AttentionKernel
from hlocc.targets import Target


def emit(kernel: AttentionKernel, name: str, target: Target) -> LlvmSource | TritonSource:
    return (
        emit_triton_attention(kernel, target) if target.is_gpu else emit_cpu_attention(kernel, name, target)
    )
