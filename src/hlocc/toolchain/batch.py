"""Compiles kernel specs: from the cache where it can, and on the worker pool where it cannot."""

import dataclasses
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hlocc import config
from hlocc.errors import UnsupportedError
from hlocc.program.kernel import CompiledKernel
from hlocc.targets import Target
from hlocc.toolchain import jobs
from hlocc.toolchain.cache import cache_key, open_cache
from hlocc.toolchain.jobs import Setting, TritonLaunch
from hlocc.toolchain.pool import POOL, Kind
from hlocc.toolchain.progress import Progress
from hlocc.toolchain.scheduler import Job, Scheduler
from hlocc.toolchain.tools import find_tools, fingerprint

if TYPE_CHECKING:
    from hlocc.plan.spec import KernelSpec

_log = logging.getLogger("hlocc.cache")

# Triton kernels take longest, so they start first.
_EMIT_TRITON, _COMPILE_TRITON, _COMPILE_LLVM = range(3)

Result = CompiledKernel | TritonLaunch


def start_workers(target: Target, *, matrix_kernels: bool = False) -> None:
    """Lets the compilers load while the caller runs its passes. Returns at once."""
    tools = find_tools(target)
    POOL.start(Kind(matrix_kernels and target.is_gpu, tools.llvm_options), target, tools)


def compile_kernels(
    specs: Sequence["KernelSpec"], target: Target, *, listings: bool = False
) -> list[CompiledKernel]:
    """One kernel for each spec. With `listings`, each also has its LLVM IR and assembly.

    An error about one kernel has that kernel's spec as its `spec`.
    """
    batch = _Batch(Setting(target, find_tools(target), listings, _keep_folder() if specs else None))
    keys = [batch.request(spec) for spec in specs]
    progress = Progress(f"Compiling kernels for {target.name}", len(keys))
    try:
        batch.scheduler.run(lambda: progress.update(sum(map(batch.is_done, keys))))
    finally:
        progress.close()
    _log.debug("kernels: %d requests, %d hits, %d compiled", len(keys), batch.hits, batch.compiled)
    return [batch.kernel(key) for key in keys]


def compile_host_object(key: str, make_text: Callable[[], str], target: Target) -> bytes:
    """An object file from a module of hlocc's own support code. `key` must tell apart all that one version
    of hlocc can ask for; `make_text` runs only if the cache lacks it."""
    batch = _Batch(Setting(target, find_tools(target)))
    entry = batch.request_module(key, make_text)
    batch.scheduler.run(lambda: None)
    return batch.kernel(entry).binary


class _Batch:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._cache = open_cache()
        self._scope = f"{fingerprint(setting.target)} {setting.listings}"
        self._results: dict[str, Result | None] = {}
        self.scheduler = Scheduler(setting, self._cache, self._lookup, self._finish)
        self.hits = self.compiled = 0

    def request(self, spec: "KernelSpec") -> str:
        kind, text = type(spec), repr(spec)
        digest = cache_key(kind.__name__, text)  # not its module, so that moving a file renames no kernel
        name = f"{kind.__name__.strip('_').lower()}_{digest[:16]}"
        triton = spec.backend == "triton"
        rank = (_EMIT_TRITON if triton else _COMPILE_LLVM, -len(text))
        workers = Kind(triton, self._setting.tools.llvm_options)
        job = Job(rank, cache_key(self._scope, digest), name, jobs.build_kernel, spec, workers)
        self._need(job)
        return job.key

    def request_module(self, key: str, make_text: Callable[[], str]) -> str:
        workers = Kind(False, self._setting.tools.llvm_options)
        job = Job(
            (_COMPILE_LLVM, 0), cache_key(self._scope, key), "support", jobs.build_module, None, workers
        )
        if not self._lookup(job):
            POOL.start(workers, self._setting.target, self._setting.tools)
            job.spec = make_text()
            self._need(job)
        return job.key

    def is_done(self, key: str) -> bool:
        result = self._results[key]
        return self.is_done(self._variant_key(result)) if isinstance(result, TritonLaunch) else bool(result)

    def kernel(self, key: str) -> CompiledKernel:
        result = self._results[key]
        if isinstance(result, TritonLaunch):
            code = self.kernel(self._variant_key(result))
            if result.grid[0] > (limit := self._setting.target.max_grid_blocks(code.block)):
                raise UnsupportedError(
                    f"a matrix kernel needs {result.grid[0]} blocks, and {self._setting.target.name} launches at "
                    f"most {limit}; split the batch of the product, convolution or attention"
                )
            return dataclasses.replace(code, grid=result.grid, scalars=result.scalars)
        assert result
        return result

    def _variant_key(self, launch: TritonLaunch) -> str:
        return cache_key(self._scope, launch.variant)

    def _need(self, job: Job) -> None:
        if job.key not in self._results:
            self._results[job.key] = None
            if not self._lookup(job):
                self.scheduler.add(job)

    def _lookup(self, job: Job) -> bool:
        entry = None if self._setting.keep_folder else self._cache.get(job.key)
        if entry is None:
            return False
        result = _decode(entry)
        self.hits += job.function is jobs.build_kernel
        self._accept(job, result)
        return True

    def _finish(self, job: Job, result: Result) -> None:
        entry = _encode(result)
        self._cache.put(job.key, entry)
        self.compiled += isinstance(result, CompiledKernel)
        self._accept(job, _decode(entry))

    def _accept(self, job: Job, result: Result) -> None:
        self._results[job.key] = result
        if isinstance(result, TritonLaunch):
            key, kind = self._variant_key(result), job.kind._replace(triton=True)
            self._need(Job((_COMPILE_TRITON, job.rank[1]), key, job.name, jobs.build_variant, job.spec, kind))


def _encode(result: Result) -> bytes:
    """A line of JSON, then the binary."""
    fields = result._asdict() if isinstance(result, TritonLaunch) else dict(vars(result))
    binary = fields.pop("binary", b"")
    return json.dumps(fields).encode() + b"\n" + binary


def _decode(entry: bytes) -> Result:
    header, _, binary = entry.partition(b"\n")
    fields = json.loads(header)
    fields.update(grid=tuple(fields["grid"]), scalars=tuple(map(tuple, fields["scalars"])))
    return TritonLaunch(**fields) if "variant" in fields else CompiledKernel(binary=binary, **fields)


def keeps_temporary_files() -> bool:
    """Whether kernels' intermediate files are kept. Then caches are not read, since a hit would leave none."""
    return config.KEEP_TEMPFILES.get() or config.XLA_KEEP_TEMPFILES.get()


def _keep_folder() -> str | None:
    if not keeps_temporary_files():
        return None
    folder = tempfile.mkdtemp(prefix="hlocc-kept-")
    print(f"hlocc: keeping temporary files in {folder}", file=sys.stderr)
    return folder
