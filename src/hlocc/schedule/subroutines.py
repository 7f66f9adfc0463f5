"""Fused kernels as functions that a larger GPU kernel calls, once for each of their blocks."""

from collections.abc import Container, Sequence

from hlocc.codegen.gpu import GLOBAL, SHARED, GpuWriter
from hlocc.codegen.writer import SIZES, Reg
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit import emit_gpu
from hlocc.fusion.emit.gpu_loops import BLOCK, GpuFrame, round_up
from hlocc.fusion.kernel import Kernel


class _Subroutine(GpuWriter):
    """Shares its declarations with the kernel that calls it."""

    def __init__(self, caller: GpuWriter) -> None:
        super().__init__(caller.target)
        self.globals, self.library_functions = caller.globals, caller.library_functions
        self.fixed_block, self.lds_bytes = BLOCK, 0

    def arguments(
        self, count: int, first_written: int, aliased: Container[int] = (), copies: int = 1, align: int = 16
    ) -> list[Reg]:
        self.pointers = [Reg(f"%arg{n}", GLOBAL) for n in range(count)]
        return self.pointers

    def block_id(self, axis: str = "x") -> Reg:
        return Reg("%block", "i32")

    def shared_array(self, element: str, count: int) -> Reg:
        """A block runs one subroutine at a time, so all take their LDS from the start of one pool."""
        array = Reg(f"getelementptr (i8, {SHARED} @pool, i32 {self.lds_bytes})", SHARED)
        self.lds_bytes += round_up(SIZES[element] * count, 16)
        return array

    def source(self, name: str, grid: tuple[int, int, int], block: int) -> LlvmSource:
        self.globals = {}
        parameters = ", ".join(map(str, [*self.pointers, self.block_id()]))
        return LlvmSource(
            self.finish(f"define internal void @{name}({parameters}) alwaysinline convergent"), grid, block
        )


class Subroutines:
    def __init__(self, caller: GpuWriter) -> None:
        self._caller = caller
        self._functions: dict[Kernel, tuple[str, LlvmSource]] = {}
        self._lds_bytes = 0

    def _function(self, kernel: Kernel) -> tuple[str, LlvmSource]:
        if kernel not in self._functions:
            name, writer = f"step{len(self._functions)}", _Subroutine(self._caller)
            self._functions[kernel] = name, emit_gpu(GpuFrame(kernel, writer), name)
            self._lds_bytes = max(self._lds_bytes, writer.lds_bytes)
        return self._functions[kernel]

    def blocks(self, kernel: Kernel) -> int:
        return self._function(kernel)[1].grid[0]

    def call(self, kernel: Kernel, pointers: Sequence[Reg], block: Reg) -> None:
        self._caller.do(f"call void @{self._function(kernel)[0]}({', '.join(map(str, [*pointers, block]))})")

    def source(self, name: str, blocks: int) -> LlvmSource:
        """The calling kernel, with all that it calls."""
        if size := self._lds_bytes:
            self._caller.globals["@pool"] = (
                f"@pool = internal addrspace(3) global [{size} x i8] undef, align 16"
            )
        kernel = self._caller.source(name, (blocks, 1, 1), BLOCK)
        return kernel._replace(text="\n".join([kernel.text, *(s.text for _, s in self._functions.values())]))
