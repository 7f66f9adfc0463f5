"""Kernel descriptions to machine code."""

from hlocc.toolchain.batch import compile_host_object, compile_kernels, keeps_temporary_files, start_workers
from hlocc.toolchain.cache import Cache, cache_key, open_cache
from hlocc.toolchain.tools import Tools, find_tools, fingerprint

__all__ = [
    "Cache",
    "Tools",
    "cache_key",
    "compile_host_object",
    "compile_kernels",
    "find_tools",
    "fingerprint",
    "keeps_temporary_files",
    "open_cache",
    "start_workers",
]
