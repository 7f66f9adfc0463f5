"""Links functions of AMD's ocml or NVIDIA's libdevice into a module."""

import functools
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from hlocc.errors import ToolchainError
from hlocc.targets import Target
from hlocc.targets.amd import representative
from hlocc.toolchain.tools import Tools

# Reading a whole library takes longer than compiling a small kernel, so workers inherit these ready.
_STEMS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "rsqrt", "pow", "sin", "cos")
_COMMON = {"amd": [f"__ocml_{stem}_f32" for stem in _STEMS], "nvidia": [f"__nv_{stem}f" for stem in _STEMS]}


def link(
    module: llvm.ModuleRef, context: llvm.ContextRef, functions: Sequence[str], target: Target, tools: Tools
) -> None:
    if not functions:
        return
    if tools.device_library is None:
        remedy = "set ROCM_PATH or HIP_DEVICE_LIB_PATH" if target.vendor == "amd" else "set CUDA_PATH"
        raise ToolchainError(f"found no device library to supply {functions[0]}: install Triton, or {remedy}")
    for function in sorted(functions):
        module.link_in(llvm.parse_bitcode(_extract(tools.device_library, target.vendor, function), context))
    if target.vendor == "amd":
        module.link_in(llvm.parse_assembly(_controls(target, module.data_layout), context))
    for value in [*module.functions, *module.global_variables]:
        if value.linkage == llvm.Linkage.linkonce_odr and not value.is_declaration:
            value.visibility = "default"
            value.linkage = "internal"


def preload(target: Target, tools: Tools) -> None:
    if tools.device_library:
        _common_part(tools.device_library, target.vendor)


def extract_common(target: Target, tools: Tools) -> None:
    if tools.device_library:
        for function in _COMMON[target.vendor]:
            _extract(tools.device_library, target.vendor, function)


@functools.cache
def _extract(path: str, vendor: str, function: str) -> bytes:
    """One function and what it uses. Linking this takes a twentieth of the time that the library takes."""
    library = _common_part(path, vendor) if function in _COMMON[vendor] else Path(path).read_bytes()
    return _part(library, path, [function])


@functools.cache
def _common_part(path: str, vendor: str) -> bytes:
    return _part(Path(path).read_bytes(), path, _COMMON[vendor])


def _part(bitcode: bytes, path: str, functions: Sequence[str]) -> bytes:
    with llvm.create_context() as context:
        try:
            library = llvm.parse_bitcode(bitcode, context)
        except RuntimeError as error:
            raise ToolchainError(f"{path} is not a device library that LLVM can read: {error}") from None
        lines = [f'target datalayout = "{library.data_layout}"', f'target triple = "{library.triple}"']
        for function in functions:
            try:
                wanted = library.get_function(function)
            except NameError:
                raise ToolchainError(f"{path} has no function {function}") from None
            lines.append("declare " + str(wanted.global_value_type).replace("(", f"@{function}(", 1))
        for value in library.functions:
            if value.linkage == llvm.Linkage.external and not value.is_declaration:
                value.linkage = "linkonce_odr"
        # The linker brings over only those linkonce functions that something refers to.
        with llvm.parse_assembly("\n".join(lines), context) as part:
            part.link_in(library)
            return part.as_bitcode()


def _controls(target: Target, data_layout: str) -> str:
    """The constants by which ocml picks its code."""
    chip = representative(target)
    values = {
        "unsafe_math_opt": "i8 0",
        "finite_only_opt": "i8 0",
        "daz_opt": "i8 0",
        "correctly_rounded_sqrt32": "i8 1",
        "wavefrontsize64": f"i8 {int(target.wave_size == 64)}",
        "ISA_version": f"i32 {int(chip[3:-2]) * 1000 + int(chip[-2], 16) * 100 + int(chip[-1], 16)}",
        "ABI_version": f"i32 {600 if target.is_generic else 500}",
    }
    lines = [f"@__oclc_{name} = linkonce_odr addrspace(4) constant {value}" for name, value in values.items()]
    return "\n".join([f'target datalayout = "{data_layout}"', f'target triple = "{target.triple}"', *lines])
