"""All that differs between AMD's and NVIDIA's LLVM IR: ids, shuffles, barriers and kernel arguments."""

from collections.abc import Container

from hlocc.codegen.writer import SIZES, Reg, Writer, integer
from hlocc.dsl.source import LlvmSource
from hlocc.targets import Target

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

_IDS = {
    "amd": {"thread": "llvm.amdgcn.workitem.id", "block": "llvm.amdgcn.workgroup.id"},
    "nvidia": {"thread": "llvm.nvvm.read.ptx.sreg.tid", "block": "llvm.nvvm.read.ptx.sreg.ctaid"},
}


class GpuWriter(Writer):
    """Blocks are one-dimensional, and their size is a multiple of the wave size."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.is_amd = target.vendor == "amd"
        self.fixed_block: int | None = None  # the size that the block must have
        self.is_sparse = (
            False  # too few threads to fill the chip, so each may have all the registers it can use
        )
        self._parameters = ""

    def arguments(
        self, count: int, first_written: int, aliased: Container[int] = (), copies: int = 1, align: int = 16
    ) -> list[Reg]:
        """The kernel's pointers. With several copies, the block's y picks its own from a table."""
        if copies == 1:
            promises = [
                "" if n in aliased else "noalias readonly" if n < first_written else "noalias"
                for n in range(count)
            ]
            self._parameters = ", ".join(
                f"{GLOBAL} {promise} align {align} %arg{n}" for n, promise in enumerate(promises)
            )
            return [Reg(f"%arg{n}", GLOBAL) for n in range(count)]
        table = Reg("%table", "ptr addrspace(4)" if self.is_amd else "ptr")
        passing = "byref" if self.is_amd else 'readonly "nvvm.grid_constant" byval'
        self._parameters = f"{table.type} {passing}([{count * copies} x {GLOBAL}]) align 8 %table"
        slots = [self.binary("add", self.block_id("y"), n * copies) for n in range(count)]
        return [self.load(self.address(table, GLOBAL, slot), GLOBAL, 0, 8) for slot in slots]

    def thread_id(self) -> Reg:
        return self.call(_IDS[self.target.vendor]["thread"] + ".x", "i32", 0)

    def block_id(self, axis: str = "x") -> Reg:
        return self.call(f"{_IDS[self.target.vendor]['block']}.{axis}", "i32", 0)

    def shared_array(self, element: str, count: int) -> Reg:
        name = "@" + self.fresh("lds")
        self.globals[name] = f"{name} = internal addrspace(3) global [{count} x {element}] undef, align 16"
        return Reg(name, SHARED)

    def prefetch(self, address: Reg) -> None:
        """Into the L2 cache, which holds no register. AMD's chips have no such instruction."""
        if not self.is_amd:
            self.do(f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({address})')

    def barrier(self) -> None:
        if self.is_amd:
            self.do('fence syncscope("workgroup") release')
            self.do(self.call_text("llvm.amdgcn.s.barrier", "void", ()))
            self.do('fence syncscope("workgroup") acquire')
        else:
            self.do(self.call_text("llvm.nvvm.barrier.cta.sync.aligned.all", "void", [integer(0, "i32")]))

    def from_lane(self, value: Reg, lane: Reg) -> Reg:
        """The scalar `value` of another lane of the wave. Every lane must take part."""
        if SIZES[value.element] == 8:
            halves = self.pure(f"bitcast {value} to <2 x i32>", "i32", 2)
            moved = self.each_lane(lambda half: self.from_lane(half, lane), halves)
            return self.pure(f"bitcast {moved} to {value.element}", value.element)
        is_float = value.element == "float"
        word = self.cast("bitcast", value, "i32") if is_float else self.resize(value, "i32")
        if self.is_amd:
            text = self.call_text("llvm.amdgcn.ds.bpermute", "i32", [self.binary("shl", lane, 2), word])
        else:
            args = [integer(-1, "i32"), word, lane, integer(31, "i32")]
            text = self.call_text("llvm.nvvm.shfl.sync.idx.i32", "i32", args)
        moved = self.effect(text, "i32")
        return self.cast("bitcast", moved, "float") if is_float else self.resize(moved, value.element)

    def lane_id(self) -> Reg:
        return self.binary("and", self.thread_id(), self.target.wave_size - 1)

    def shuffle_xor(self, value: Reg, mask: int) -> Reg:
        return self.from_lane(value, self.binary("xor", self.lane_id(), mask))

    def source(self, name: str, grid: tuple[int, int, int], block: int) -> LlvmSource:
        if self.is_amd:
            convention = "protected amdgpu_kernel"
            attributes = f'"amdgpu-flat-work-group-size"="{block},{block}" "uniform-work-group-size"="true"'
            attributes += ' "amdgpu-waves-per-eu"="1,2"' * self.is_sparse
        else:
            convention, attributes = "ptx_kernel", f'"nvvm.reqntid"="{block}"'
            attributes += ' "nvvm.minctasm"="1"' * self.is_sparse
        header = f"define {convention} void @{name}({self._parameters}) convergent nounwind {attributes}"
        return LlvmSource(self.finish(header), grid, block, tuple(self.library_functions))
