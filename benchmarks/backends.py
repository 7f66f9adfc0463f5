"""The compilers under comparison, behind one interface. A process uses only one of them."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

NAMES = ("xla", "hlocc", "generated", "iree")


class Setup(NamedTuple):
    size: str
    device: str  # cpu or gpu
    cross_target: str | None  # an AMD chip: programs are compiled for it, and checked on the emulator
    through_jax: bool  # hlocc as a JAX back end, not through hlocc.compile
    folder: Path  # holds the inputs and the references
    kept_caches: Path | None = None  # otherwise every process starts with empty ones
    preallocates: bool = False  # XLA takes most of the device at once, as its largest scratch arrays need


class Compiled(NamedTuple):
    run: Callable
    temp_bytes: int | None = None
    kernels: int | None = None


class JaxBackend:
    """Whichever back end JAX has been told to use."""

    def compile(self, lowered):
        compiled = lowered.compile()
        memory = compiled.memory_analysis()
        return Compiled(compiled, memory and memory.temp_size_in_bytes)

    def place(self, args):
        return jax.block_until_ready(jax.device_put(args))

    def wait(self, results):
        jax.block_until_ready(results)

    def describe(self):
        return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


class ApiBackend:
    def __init__(self):
        import hlocc

        self.hlocc = hlocc

    def compile(self, lowered):
        executable = self.hlocc.compile(lowered)
        return Compiled(executable, executable.temp_bytes, len(executable.kernels))

    def place(self, args):
        """The results of a program stay on the device, so one that returns its arguments puts them there."""
        arrays = jax.tree.leaves(args)
        placed = self.hlocc.compile(lower(lambda *xs: xs, arrays))(*arrays)
        self.wait(placed)
        return placed

    def wait(self, results):
        for result in results:
            result.block_until_ready()

    def describe(self):
        return str(self.hlocc.compile(lower(lambda x: x, [0.0])).target)


class IreeBackend:
    """Compiles only."""

    def __init__(self, chip):
        beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self.program = shutil.which("iree-compile", path=beside_python)
        self.chip = chip
        if not self.program:
            raise RuntimeError("iree-compile was not found: pip install iree-base-compiler")

    def compile(self, lowered):
        flags = [
            "--iree-input-type=stablehlo",
            "--iree-hal-target-device=hip",
            f"--iree-rocm-target={self.chip}",
            # Without this, IREE fails on a transformer's gradient.
            "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false",
        ]
        with tempfile.TemporaryDirectory() as folder:
            command = [self.program, "-", *flags, "-o", str(Path(folder, "out.vmfb"))]
            done = subprocess.run(command, input=lowered.as_text(), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"iree-compile failed: {done.stderr[:300]}")
        return Compiled(None)

    def describe(self):
        return f"IREE for {self.chip}"


def lower(function, args):
    return jax.jit(function, keep_unused=True).lower(*args)


def start(name, setup, shares_device):
    """Configures this process for one back end. Call it before JAX does any work."""
    caches = setup.kept_caches or Path(tempfile.mkdtemp(dir=setup.folder / "caches"))
    for variable in ("HLOCC_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(caches / variable)
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(setup.preallocates and name == "xla").lower()
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # DeepSeek's step needs 117 GiB of an H200's 139
    if shares_device:
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # frees at once
    if name == "xla":
        os.environ.pop("HLOCC_TARGET", None)
        jax.config.update("jax_platforms", "cpu" if setup.device == "cpu" else _gpu_platform())
        return JaxBackend()
    jax.config.update("jax_platforms", "hlocc" if setup.through_jax and name != "iree" else "cpu")
    if name == "iree":
        return IreeBackend(setup.cross_target)
    if name == "generated":
        os.environ["HLOCC_LIBRARIES"] = "0"
    if setup.cross_target:
        os.environ.update(HLOCC_TARGET=setup.cross_target, HLOCC_DEVICE="emulator")
    elif setup.device == "cpu":
        os.environ["HLOCC_TARGET"] = "cpu"
    return JaxBackend() if setup.through_jax else ApiBackend()


def _gpu_platform():
    return "rocm" if Path("/dev/kfd").exists() else "cuda"
