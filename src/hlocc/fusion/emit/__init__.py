"""Picks the emitter for a fused kernel."""

from hlocc.codegen.gpu import GpuWriter
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit import cpu_loops, gpu_loops, gpu_reductions, lane_loops
from hlocc.fusion.emit.access import find_transposition
from hlocc.fusion.emit.gpu_loops import GpuFrame
from hlocc.fusion.emit.reductions import phases
from hlocc.fusion.kernel import Kernel
from hlocc.targets import Target


def emit(kernel: Kernel, name: str, target: Target) -> LlvmSource:
    if target.is_gpu:
        return emit_gpu(GpuFrame(kernel, GpuWriter(target)), name)
    if kernel.has_loop:
        return lane_loops.emit_cpu(kernel, name, target)
    # The CPU's tiles overlap at the edges, which would apply an update in place twice.
    if kernel.is_flat and not kernel.aliased and (transposition := find_transposition(kernel)):
        return cpu_loops.emit_transpose(kernel, transposition, name, target)
    return cpu_loops.emit_loops(kernel, name, target)


def emit_gpu(frame: GpuFrame, name: str) -> LlvmSource:
    if frame.kernel.has_loop:
        return lane_loops.emit_gpu(frame, name)
    if frame.kernel.is_flat:
        transposition = find_transposition(frame.kernel)
        return (
            gpu_loops.emit_transpose(frame, transposition, name)
            if transposition
            else gpu_loops.emit_loop(frame, name)
        )
    parts = phases(frame.kernel)
    if parts.row_passes or parts.row_stores or not (parts.column_sums.members or parts.column_stores):
        return gpu_reductions.emit_rows(frame, name)
    return gpu_reductions.emit_columns(frame, name)
