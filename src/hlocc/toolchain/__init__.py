"""Kernel descriptions to machine code."""

from hlocc.toolchain.batch import (
    KernelBatch,
    compile_host_object,
    compile_kernels,
    keeps_temporary_files,
    kernel_batch,
    start_workers,
)
from hlocc.toolchain.cache import Cache, cache_key, open_cache
from hlocc.toolchain.tools import Tools, find_tools, fingerprint

__all__ = [
    "Cache",
    "KernelBatch",
    "Tools",
    "cache_key",
    "compile_host_object",
    "compile_kernels",
    "find_tools",
    "fingerprint",
    "keeps_temporary_files",
    "kernel_batch",
    "open_cache",
    "start_workers",
]
