"""What a launch says of its kernel.

A spec is a frozen dataclass without names, so that equal layers give equal specs and share one kernel. Its
class's name and its `repr` are its cache key.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Protocol, Self

from hlocc.dsl import KernelBuilder, LlvmSource, TritonSource
from hlocc.dsl.source import TritonIrSource
from hlocc.targets import Target

# The compiler that takes a kernel's source, which decides the kind of worker that builds it.
Backend = Literal["llvm", "triton"]


class KernelSpec(Protocol):
    backend: ClassVar[Backend]

    @property
    def is_serial(self) -> bool:
        """Whether the CPU runs it as one task, whatever its grid. That is no part of its code, nor of its `repr`."""

    def emit(self, name: str, target: Target) -> LlvmSource | TritonSource | TritonIrSource:
        """The kernel's source. This runs in a worker, and only if the cache lacks the kernel."""


class LlvmKernel(ABC):
    """The spec of a kernel that is written in the kernel language."""

    backend: ClassVar[Backend] = "llvm"
    is_serial = False

    @abstractmethod
    def build(self, k: KernelBuilder) -> None:
        """Declares the kernel's arguments, which are its step's reads and then its writes, and writes its body."""

    def with_aliases(self, shared: list[bool]) -> Self:
        """The variant for a launch that writes over what it reads. `shared` marks the arguments concerned."""
        return self

    def emit(self, name: str, target: Target) -> LlvmSource:
        k = KernelBuilder(target)
        self.build(k)
        return k.finish(name)


class TritonKernel(ABC):
    """The spec of a kernel for a GPU's matrix units, or of a user's own."""

    backend: ClassVar[Backend] = "triton"
    is_serial = False

    @abstractmethod
    def emit(self, name: str, target: Target) -> TritonSource | TritonIrSource: ...
