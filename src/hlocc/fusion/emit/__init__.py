"""The emitters of fused kernels."""

from hlocc.dsl import KernelBuilder
from hlocc.fusion.emit import cpu_loops, gpu_columns, gpu_loops, gpu_reductions, lane_loops
from hlocc.fusion.emit.access import find_transposition
from hlocc.fusion.emit.reductions import phases
from hlocc.fusion.kernel import FusedKernel


def build(k: KernelBuilder, kernel: FusedKernel) -> None:
    """Writes a kernel with the emitter that suits it."""
    (_build_for_gpu if k.target.is_gpu else _build_for_cpu)(k, kernel)


def _build_for_cpu(k: KernelBuilder, kernel: FusedKernel) -> None:
    k.is_plain = not kernel.has_loop
    if kernel.has_loop:
        lane_loops.build_for_cpu(k, kernel)
    # The CPU's tiles overlap at the edges, which would apply an update in place twice.
    elif not kernel.aliased and (transposition := find_transposition(kernel)):
        cpu_loops.build_transpose(k, kernel, transposition)
    else:
        cpu_loops.build_loops(k, kernel)


def _build_for_gpu(k: KernelBuilder, kernel: FusedKernel) -> None:
    if kernel.has_loop:
        lane_loops.build_for_gpu(k, kernel)
    elif transposition := find_transposition(kernel):
        gpu_loops.build_transpose(k, kernel, transposition)
    elif kernel.is_flat:
        gpu_loops.build_loop(k, kernel)
    elif not (parts := phases(kernel)).reduces_columns:
        gpu_reductions.build_rows(k, kernel, parts)
    elif parts.reduces_rows:
        gpu_reductions.build_two_way(k, kernel, parts)
    else:
        gpu_columns.build_columns(k, kernel, parts)
    k.is_plain = not k.has_loops  # LLVM hoists more out of these loops than ptxas does
