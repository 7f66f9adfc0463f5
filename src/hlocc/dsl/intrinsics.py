"""How each GPU vendor spells what a kernel needs of the chip, as templates of LLVM IR."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Intrinsics:
    # The kernel's signature
    calling_convention: str
    block_size: str  # function attributes
    low_occupancy: str  # attributes that give each thread all the registers that it can use
    resident_blocks: str  # attributes that leave registers for so many blocks of four waves
    table_space: str  # the type of a pointer to a table of arguments that is passed by value
    table_passing: str

    # Threads
    thread_id: str
    block_id: str
    barrier: tuple[str, ...]
    wave_barrier: tuple[str, ...]
    shuffle: str  # reads a 32-bit word from another lane
    shuffle_lane_scale: int
    ballot: str
    pause: tuple[str, ...]  # in a loop that polls memory

    # Memory
    prefetch: str | None  # into the L2 cache
    block_scope: str
    device_scope: str
    atomic_promises: str
    float_atomic_promises: str
    float_atomic_bits: tuple[int, ...]  # the widths of the floats that the chip adds atomically

    # Math
    library_function: str  # from the function's name in C, `suffix` as in `sinf`, and `bits`
    f32_functions: dict[str, str]  # by opcode: instructions that are as accurate as XLA's
    coarse_functions: dict[str, str]  # instructions that are accurate enough for a bf16 result
    loses_signed_zero: tuple[str, ...]  # odd library functions that give +0 for -0


AMD = Intrinsics(
    calling_convention="protected amdgpu_kernel",
    block_size='"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"',
    low_occupancy='"amdgpu-waves-per-eu"="1,2"',
    resident_blocks='"amdgpu-waves-per-eu"="{blocks}"',
    table_space="ptr addrspace(4)",
    table_passing="byref",
    thread_id="call i32 @llvm.amdgcn.workitem.id.x()",
    block_id="call i32 @llvm.amdgcn.workgroup.id.{axis}()",
    barrier=(
        'fence syncscope("workgroup") release',
        "call void @llvm.amdgcn.s.barrier()",
        'fence syncscope("workgroup") acquire',
    ),
    wave_barrier=(
        'fence syncscope("wavefront") release',
        "call void @llvm.amdgcn.wave.barrier()",
        'fence syncscope("wavefront") acquire',
    ),
    shuffle="call i32 @llvm.amdgcn.ds.bpermute({lane}, {word})",
    shuffle_lane_scale=4,
    ballot="call {mask} @llvm.amdgcn.ballot({condition})",
    pause=("call void @llvm.amdgcn.s.sleep(i32 1)",),
    prefetch=None,
    block_scope='syncscope("workgroup")',
    device_scope='syncscope("agent")',
    # Without these, hardware atomics silently become compare-and-swap loops.
    atomic_promises=", !amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}",
    float_atomic_promises=", !amdgpu.ignore.denormal.mode !{}",
    float_atomic_bits=(32, 64),
    library_function="__ocml_{name}_f{bits}",
    f32_functions={
        "exponential": "call float @llvm.exp({0})",
        "log": "call float @llvm.log({0})",
        "rsqrt-of-normal": "call float @llvm.amdgcn.rsq({0})",
    },
    coarse_functions={"exp2": "call float @llvm.exp2({0})"},
    loses_signed_zero=("expm1", "log1p"),
)

NVIDIA = Intrinsics(
    calling_convention="ptx_kernel",
    block_size='"nvvm.reqntid"="{threads}"',
    low_occupancy='"nvvm.minctasm"="1"',
    resident_blocks='"nvvm.minctasm"="{blocks}"',
    table_space="ptr",
    table_passing='readonly "nvvm.grid_constant" byval',
    thread_id="call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
    block_id="call i32 @llvm.nvvm.read.ptx.sreg.ctaid.{axis}()",
    barrier=("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)",),
    wave_barrier=("call void @llvm.nvvm.bar.warp.sync(i32 -1)",),
    shuffle="call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, {word}, {lane}, i32 31)",
    shuffle_lane_scale=1,
    ballot="call {mask} @llvm.nvvm.vote.ballot.sync(i32 -1, {condition})",
    pause=(),
    prefetch='call void asm sideeffect "prefetch.global.L2 [$0];", "l"({address})',
    block_scope='syncscope("block")',
    device_scope='syncscope("device")',
    atomic_promises="",
    float_atomic_promises="",
    float_atomic_bits=(16, 32, 64),
    library_function="__nv_{name}{suffix}",
    f32_functions={
        "divide": "call float @llvm.nvvm.div.full({0}, {1})",
        "rsqrt": "call float @llvm.nvvm.rsqrt.approx.f({0})",
        "rsqrt-of-normal": "call float @llvm.nvvm.rsqrt.approx.ftz.f({0})",
    },
    coarse_functions={
        "exp2": "call float @llvm.nvvm.ex2.approx.f32({0})",
        "tanh": 'call float asm "tanh.approx.f32 $0, $1;", "=f,f"({0})',
    },
    loses_signed_zero=(),
)

BY_VENDOR = {"amd": AMD, "nvidia": NVIDIA}
