"""Builds kernels without hlocc's code generator, and runs them directly on the emulator."""

import struct
from dataclasses import replace

import numpy as np

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.emulator import Chip, CodeObject, DeviceMemory, launch
from hlocc.targets import parse_target
from hlocc.toolchain import find_tools
from hlocc.toolchain.jobs import Setting

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"]
BARRIER = """fence syncscope("workgroup") release
    call void @llvm.amdgcn.s.barrier()
    fence syncscope("workgroup") acquire"""


def setting_for(chip):
    target = parse_target(chip)
    return Setting(target, find_tools(target), listings=True)


def llvm_kernel(chip, body, pointers, declarations="", block=64, library_functions=()):
    """`body` sees the named global pointers, its thread's number `%i` in the grid and `%t` in the block."""
    from hlocc.toolchain.llvm_backend import compile_llvm

    parameters = ", ".join(f"ptr addrspace(1) %{name}" for name in pointers.split())
    text = f"""{declarations}
        define protected amdgpu_kernel void @sample({parameters}) "amdgpu-flat-work-group-size"="1,{block}" {{
        entry:
          %t = call i32 @llvm.amdgcn.workitem.id.x()
          %group = call i32 @llvm.amdgcn.workgroup.id.x()
          %first = mul i32 %group, {block}
          %i = add i32 %first, %t
          {body}
          ret void
        }}""".replace("GLOBAL", "ptr addrspace(1)").replace("SHARED", "ptr addrspace(3)")
    return compile_llvm(LlvmSource(text, (1, 1, 1), block, library_functions), "sample", setting_for(chip))


def triton_kernel(chip, function, pointer_types, scalars, constants, warps=4, stages=2, **options):
    from hlocc.toolchain.triton_backend import compile_triton, launch_of

    source = TritonSource(
        function,
        tuple(pointer_types),
        tuple(scalars),
        constants,
        (1, 1, 1),
        warps,
        stages,
        tuple(options.items()),
    )
    return replace(compile_triton(source, setting_for(chip)), scalars=launch_of(source).scalars)


def emulate(chip, kernel, arrays, grid=(1, 1, 1), order="together", block=None, lds_bytes=None):
    """What each array holds afterwards."""
    memory = DeviceMemory()
    code = CodeObject(kernel.binary, Chip(chip), memory)
    addresses = [memory.allocate(array.nbytes) for array in arrays]
    views = [memory.view(address, array.nbytes) for address, array in zip(addresses, arrays)]
    for view, array in zip(views, arrays):
        view[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    formats, values = zip(*[("Q", address) for address in addresses], *kernel.scalars)
    launch(
        code.kernels[kernel.name],
        memory,
        grid,
        (block or kernel.block, 1, 1),
        struct.pack("".join(formats), *values),
        kernel.dynamic_lds_bytes if lds_bytes is None else lds_bytes,
        order,
        kernel.is_cooperative,
    )
    return [view.view(array.dtype).reshape(array.shape) for view, array in zip(views, arrays)]
