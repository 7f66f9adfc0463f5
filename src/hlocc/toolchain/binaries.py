"""The last step to a GPU binary: lld for AMD, ptxas for NVIDIA."""

import contextlib
import functools
import importlib.util
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from hlocc.errors import ToolchainError
from hlocc.targets import Target
from hlocc.toolchain.tools import Tools

_SHT_SYMTAB = 2
_SYMBOL = struct.Struct("<I2xH16x")  # name, section
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link


def job_folder() -> Path:
    """The worker's own temporary folder, which is removed after each job."""
    folder = Path(tempfile.gettempdir())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def undefined_symbols(elf: bytes) -> list[str]:
    (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    names = []
    for kind, offset, size, link in sections:
        if kind == _SHT_SYMTAB:
            for name, section in _SYMBOL.iter_unpack(elf[offset : offset + size]):
                if name and not section:
                    first = sections[link][1] + name
                    names.append(elf[first : elf.index(0, first)].decode())
    return names


def require_defined(elf: bytes) -> None:
    """Refuses undefined symbols, which lld allows and which would fail only when a GPU loads the code."""
    if names := undefined_symbols(elf):
        raise ToolchainError(f"the code object has undefined symbols: {', '.join(names)}")


def preload_linker(tools: Tools) -> None:
    if tools.linker:
        _linker(tools.linker)


@functools.cache
def _linker(path: str) -> Callable[[str, str], object]:
    if not path.endswith(".so"):
        return lambda source, result: _finish(_start(path, "-shared", source, "-o", result), path)
    name = "triton._C.libtriton"
    if name not in sys.modules:  # the extension alone loads in a tenth of the time that its package takes
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name].amd.link_hsaco


def link_hsaco(relocatable: bytes, tools: Tools) -> bytes:
    if tools.linker is None:
        raise ToolchainError(
            "found no linker for AMD code: install Triton, set ROCM_PATH or put ld.lld on PATH"
        )
    require_defined(relocatable)
    source, result = job_folder() / "kernel.o", job_folder() / "kernel.hsaco"
    source.write_bytes(relocatable)
    _linker(tools.linker)(str(source), str(result))
    return result.read_bytes()


class Assembler:
    """A `ptxas` that waits for its input.

    Nearly half of what ptxas spends on a small kernel comes before it opens that, so it starts before the PTX exists.
    """

    def __init__(self, path: str, chip: str) -> None:
        self.command = path, chip
        self.has_spilled = False
        self._process = _start(
            path, f"--gpu-name={chip}", "--warn-on-spills", "/dev/stdin", "-o", "/dev/stdout"
        )

    def assemble(self, ptx: str) -> bytes:
        cubin, warnings = _finish(self._process, "ptxas", ptx.encode())
        self.has_spilled = b"spill" in warnings
        return cubin

    @property
    def is_waiting(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with self._process:
            self._process.kill()


_latest_assembler: Assembler | None = None


@contextlib.contextmanager
def ptx_assembler(target: Target, tools: Tools) -> Iterator[Assembler]:
    """An assembler for one kernel."""
    global _latest_assembler
    if tools.ptxas is None:
        raise ToolchainError(
            "found no ptxas for NVIDIA code: install Triton, set CUDA_PATH or put it on PATH"
        )
    assembler, command = _latest_assembler, (tools.ptxas, target.instruction_set)
    if assembler is None or assembler.command != command or not assembler.is_waiting:
        if assembler:
            assembler.close()
        assembler = _latest_assembler = Assembler(*command)
    with contextlib.closing(assembler):
        yield assembler


def renew_assembler() -> None:
    """Between a worker's jobs: starts the next kernel's assembler, if an earlier kernel needed one."""
    global _latest_assembler
    if _latest_assembler and not _latest_assembler.is_waiting:
        with contextlib.suppress(OSError):  # it fails again in the job that needs it
            _latest_assembler = Assembler(*_latest_assembler.command)


def _start(*command: str) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd="/", stdin=pipe, stdout=pipe, stderr=pipe)


def _finish(process: subprocess.Popen[bytes], tool: str, given: bytes = b"") -> tuple[bytes, bytes]:
    output, errors = process.communicate(given)
    if process.returncode:
        message = errors.decode(errors="replace").strip()
        raise ToolchainError(f"{tool} failed with status {process.returncode}: {message}")
    return output, errors
