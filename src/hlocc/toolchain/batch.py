"""Compiles kernel specs: from the cache where it can, and on the worker pool where it cannot."""

import contextlib
import dataclasses
import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from hlocc import config
from hlocc.errors import Error, UnsupportedError
from hlocc.program.kernel import CompiledKernel, decode_tensor_maps
from hlocc.targets import Target
from hlocc.toolchain import jobs
from hlocc.toolchain.cache import cache_key, open_cache
from hlocc.toolchain.jobs import Setting, TritonLaunch
from hlocc.toolchain.pool import POOL, Kind, worker_limit
from hlocc.toolchain.progress import Progress
from hlocc.toolchain.scheduler import Job, Scheduler
from hlocc.toolchain.tools import find_tools, fingerprint

if TYPE_CHECKING:
    from hlocc.plan.spec import KernelSpec

_log = logging.getLogger("hlocc.cache")

_EMIT_TRITON, _COMPILE_TRITON, _COMPILE_LLVM = range(3)  # the order of jobs, the longest first
_ADVANCE_SECONDS = 0.002
_MIN_WORKERS_TO_LOAD_AHEAD = 4

Result = CompiledKernel | TritonLaunch


def start_workers(target: Target, *, matrix_kernels: bool = False) -> None:
    """Lets the compilers load while the caller runs its passes. Returns at once.

    Triton takes half a second to load. Where cores are spare, it does so before a program is seen to need it.
    """
    tools = find_tools(target)
    POOL.start(Kind(False, tools.llvm_options), target, tools)
    if target.is_gpu and (matrix_kernels or worker_limit() >= _MIN_WORKERS_TO_LOAD_AHEAD):
        POOL.start(Kind(True, tools.llvm_options), target, tools)


def compile_kernels(
    specs: Sequence["KernelSpec"], target: Target, *, listings: bool = False
) -> list[CompiledKernel]:
    """One kernel for each spec. With `listings`, each also has its LLVM IR and assembly.

    An error about one kernel has that kernel's spec as its `spec`.
    """
    with kernel_batch(target, listings=listings) as batch:
        return batch.finish(specs)


def kernel_batch(target: Target, *, listings: bool = False) -> "contextlib.closing[KernelBatch]":
    """A batch for a caller that knows some of its kernels before the others."""
    return contextlib.closing(KernelBatch(Setting(target, find_tools(target), listings, _keep_folder())))


def compile_host_object(key: str, make_text: Callable[[], str], target: Target) -> bytes:
    """An object file from a module of hlocc's own support code. `key` must tell apart all that one version
    of hlocc can ask for; `make_text` runs only if the cache lacks it."""
    with contextlib.closing(KernelBatch(Setting(target, find_tools(target)))) as batch:
        return batch.host_object(key, make_text)


class KernelBatch:
    """The kernels of one program. Some may `start` while the caller is still working out the rest."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._cache = open_cache()
        self._scope = f"{fingerprint(setting.target)} {setting.listings}"
        self._keys: dict[KernelSpec, str] = {}
        self._results: dict[str, Result | Error | None] = {}
        self._scheduler = Scheduler(setting, self._cache, self._lookup, self._store)
        self._hits = self._compiled = 0
        self._llvm_rank = _COMPILE_LLVM
        self._next_advance = 0.0

    def start(self, specs: Iterable["KernelSpec"]) -> None:
        """Begins on kernels that the program will probably need. If it does not, their errors are dropped."""
        for spec in specs:
            self._request(spec)
        self._llvm_rank += 1  # the earliest are products and attentions, which take longest
        self._scheduler.advance()

    def advance(self) -> None:
        """Gives each worker that has finished its next job. It is cheap enough to call in a loop."""
        if self._keys and (now := time.monotonic()) >= self._next_advance:
            self._next_advance = now + _ADVANCE_SECONDS
            self._scheduler.advance()

    def finish(self, specs: Sequence["KernelSpec"]) -> list[CompiledKernel]:
        """As `compile_kernels`."""
        keys = [self._request(spec) for spec in specs]
        waiting = dict(zip(keys, specs))
        progress = Progress(f"Compiling kernels for {self._setting.target.name}", len(keys))

        def is_finished() -> bool:
            for key in [key for key, spec in waiting.items() if self._is_done(key, spec)]:
                del waiting[key]
            progress.update(len(keys) - len(waiting))
            return not waiting

        with contextlib.closing(progress):
            self._scheduler.run(is_finished)
        _log.debug("kernels: %d requests, %d hits, %d compiled", len(keys), self._hits, self._compiled)
        kernels = zip(map(self._kernel, keys), specs)
        return [dataclasses.replace(x, grid=(1, 1, 1)) if spec.is_serial else x for x, spec in kernels]

    def host_object(self, key: str, make_text: Callable[[], str]) -> bytes:
        """As `compile_host_object`."""
        workers = Kind(False, self._setting.tools.llvm_options)
        job = Job(
            (_COMPILE_LLVM, 0), cache_key(self._scope, key), "support", jobs.build_module, None, workers
        )
        if not self._lookup(job):
            POOL.start(workers, self._setting.target, self._setting.tools)
            job.spec = make_text()
            self._need(job)
            self._scheduler.run(lambda: self._is_done(job.key, None))
        return self._kernel(job.key).binary

    def close(self) -> None:
        self._scheduler.close()

    def _request(self, spec: "KernelSpec") -> str:
        if key := self._keys.get(spec):
            return key
        kind, text = type(spec), repr(spec)
        digest = cache_key(kind.__name__, text)  # not its module, so that moving a file renames no kernel
        name = f"{kind.__name__.strip('_').lower()}_{digest[:16]}"
        triton = spec.backend == "triton"
        rank = (_EMIT_TRITON if triton else self._llvm_rank, -len(text))
        workers = Kind(triton, self._setting.tools.llvm_options)
        key = self._keys[spec] = cache_key(self._scope, digest)
        self._need(Job(rank, key, name, jobs.build_kernel, spec, workers, not self._setting.target.is_gpu))
        return key

    def _is_done(self, key: str, spec: "KernelSpec | None") -> bool:
        """Whether a kernel has its code. Raises the error of one that failed."""
        result = self._results[key]
        if isinstance(result, Error):
            vars(result)["spec"] = spec  # so that the caller can name the user's instructions
            raise result
        if isinstance(result, TritonLaunch):
            return self._is_done(self._variant_key(result), spec)
        return result is not None

    def _kernel(self, key: str) -> CompiledKernel:
        result = self._results[key]
        if isinstance(result, TritonLaunch):
            code = self._kernel(self._variant_key(result))
            if result.grid[0] > (limit := self._setting.target.max_grid_blocks(code.block)):
                raise UnsupportedError(
                    f"a matrix kernel needs {result.grid[0]} blocks, and {self._setting.target.name} launches at "
                    f"most {limit}; split the batch of the product, convolution or attention"
                )
            return dataclasses.replace(
                code, grid=result.grid, scalars=result.scalars, tensor_maps=result.tensor_maps
            )
        assert isinstance(result, CompiledKernel)
        return result

    def _variant_key(self, launch: TritonLaunch) -> str:
        return cache_key(self._scope, launch.variant)

    def _need(self, job: Job) -> None:
        if job.key not in self._results:
            self._results[job.key] = None
            if not self._lookup(job):
                self._scheduler.add(job)

    def _lookup(self, job: Job) -> bool:
        entry = None if self._setting.keep_folder else self._cache.get(job.key)
        if entry is None:
            return False
        result = _decode(entry)
        self._hits += job.function is jobs.build_kernel
        self._accept(job, result)
        return True

    def _store(self, job: Job, result: Result | Error) -> None:
        if isinstance(result, Error):
            self._results[job.key] = result
            return
        entry = _encode(result)
        self._cache.put(job.key, entry)
        self._compiled += isinstance(result, CompiledKernel)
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
    fields.update(tensor_maps=decode_tensor_maps(fields["tensor_maps"]))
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
