"""A Triton kernel to machine code. Only workers compile.

It runs Triton's stages itself. `triton.compile` would first hash half a gigabyte of libraries, and then
write every stage to a second cache.
"""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any

from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend

from hlocc.dsl.source import TritonIrSource, TritonSource
from hlocc.errors import ToolchainError
from hlocc.program.kernel import CUDA_SWIZZLES, TENSOR_MAP, CompiledKernel
from hlocc.targets import Target, parse_target
from hlocc.targets.amd import representative
from hlocc.toolchain import binaries
from hlocc.toolchain.cache import cache_key
from hlocc.toolchain.jobs import Setting, TritonLaunch
from hlocc.toolchain.resources import kernel_resources
from hlocc.toolchain.triton_shortcuts import quick_front_end, small_library, without_cleanup

Source = TritonSource | TritonIrSource

_TYPE_NAMES = {"i": "i32", "q": "i64", "f": "fp32"}
_VECTOR_PROMISES = re.compile(r"(= \w+) (?:(?:nuw|nsw|exact|disjoint|nneg) )+(?=<\d+ x i)")
_SCRATCH_POINTERS = (("Q", 0), ("Q", 0))  # Triton ends every parameter list with these two


def preload(target: Target) -> None:
    importlib.import_module("triton.compiler.code_generator")
    backend = backend_for(target)
    backend.get_codegen_implementation(backend.parse_options({}))
    backend.get_module_map()
    backend.hash()  # asks ptxas for its version, or loads AMD's code generator


@functools.cache
def backend_for(target: Target) -> Any:
    if target.vendor == "amd":
        return make_backend(GPUTarget("hip", representative(target), target.wave_size))
    return make_backend(GPUTarget("cuda", target.capability, target.wave_size))


def _format(scalar: int | float) -> str:
    return "f" if isinstance(scalar, float) else "i" if -(2**31) <= scalar < 2**31 else "q"


def _signature(source: TritonSource) -> list[tuple[str, bool]]:
    """Each parameter's type, and whether it is a multiple of 16."""
    scalars = [(_TYPE_NAMES[_format(s)], isinstance(s, int) and s % 16 == 0) for s in source.scalars]
    descriptors = [(descriptor.type, False) for descriptor in source.descriptors]
    return [(pointer, True) for pointer in source.pointer_types] + scalars + descriptors


def _identity(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_identity(item) for item in value]
    return value.src if hasattr(value, "arg_names") else value  # a Triton function, by its source


def _variant(source: TritonSource) -> str:
    constants = [(name, _identity(value)) for name, value in sorted(source.constants.items())]
    settings = (source.warps, source.stages, source.backend_options, source.uses_buffers, source.is_plain)
    return cache_key(repr((_identity(source.function), _signature(source), constants, settings)))


def launch_of(source: Source) -> TritonLaunch:
    if isinstance(source, TritonIrSource):
        return TritonLaunch(source.symbol, source.grid, _SCRATCH_POINTERS)
    scalars = [(_format(scalar), scalar) for scalar in source.scalars]
    tensors = tuple(descriptor.tensor for descriptor in source.descriptors)
    for number, tensor in enumerate(tensors):
        # Triton follows each map with its sizes and strides, which no kernel of ours reads.
        scalars += [(TENSOR_MAP, number), *[("i", 0)] * len(tensor.dims), *[("q", 0)] * len(tensor.dims)]
    return TritonLaunch(_variant(source), source.grid, (*scalars, *_SCRATCH_POINTERS), tensors)


def _ast_source(source: TritonSource) -> ASTSource:
    parameters = _signature(source)
    names = source.function.arg_names
    passed = [name for name in names if name not in source.constants]
    if len(passed) != len(parameters):
        raise ToolchainError(
            f"{source.function.__name__} takes {passed}, and got {len(parameters)} arguments"
        )
    types = dict(zip(passed, parameters))
    signature = {name: types[name][0] if name in types else "constexpr" for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in passed if types[name][1]}
    if source.uses_buffers:
        for name in passed[: len(source.pointer_types)]:
            hints[(names.index(name),)].append(["tt.pointer_range", 32])
    return ASTSource(source.function, signature, source.constants, hints)


def _new_context(backend: Any) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def module_from_ast(ast: ASTSource, backend: Any, options: Any) -> Any:
    functions = backend.get_codegen_implementation(options)
    return ast.make_ir(backend.target, options, functions, backend.get_module_map(), _new_context(backend))


def _module_from_text(text: str, backend: Any) -> Any:
    path, context = binaries.job_folder() / "kernel.ttir", _new_context(backend)
    path.write_text(text)
    module = ir.parse_mlir_module(str(path), context)
    module.context = context
    return module


def compile_triton(source: Source, setting: Setting) -> CompiledKernel:
    """The result lacks its grid and scalars.

    On AMD a pipelined loop prefetches into registers. If that makes it spill, it is compiled again without.
    """
    kernel = _compile_for_chip(source, setting)
    if setting.target.vendor == "amd" and source.stages > 1 and _scratch_bytes(kernel, setting):
        plain = _compile_for_chip(source._replace(stages=1), setting)
        return min(kernel, plain, key=lambda each: _scratch_bytes(each, setting))
    return kernel


def _scratch_bytes(kernel: CompiledKernel, setting: Setting) -> int:
    used = kernel_resources(kernel, setting.target)
    return used.scratch_bytes if used else 0


def _compile_for_chip(source: Source, setting: Setting) -> CompiledKernel:
    # Each release of Triton refuses some older chips when it lowers to LLVM IR. By then it has chosen layouts
    # that use no matrix unit, so the lowering for a near relative serves.
    stand_in = setting.target.triton_stand_in
    if stand_in:
        with contextlib.suppress(RuntimeError), _silenced():
            return _compile(source, setting, None)
    return _compile(source, setting, stand_in)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """When Triton refuses a chip, it prints the whole module."""
    errors = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(errors, 2)
        os.close(errors)


def _stages(source: Source, backend: Any, **more_options: Any) -> tuple[Any, dict[str, Any]]:
    options = backend.parse_options(
        {
            "num_warps": source.warps,
            "enable_fp_fusion": True,
            "sanitize_overflow": False,  # Triton would write checks only to drop them
            "num_stages": source.stages,
            **dict(source.backend_options),
            **more_options,
        }
    )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language.TRITON)
    return options, stages


def _lower_for_nvidia(source: Source, backend: Any, module: Any, metadata: dict[str, Any]) -> Any:
    _, stages = _stages(source, backend, **small_library(module))
    with without_cleanup(is_plain=isinstance(source, TritonSource) and source.is_plain):
        return stages["llir"](module, metadata)


@knobs.compilation.scope()  # since setting a knob also sets its environment variable
def _compile(source: Source, setting: Setting, stand_in: str | None) -> CompiledKernel:
    target, backend = setting.target, backend_for(setting.target)
    # `retarget` hands Triton's LLVM IR to an older LLVM, which may not read its debug information.
    is_retargeted = target.is_generic or bool(stand_in)
    knobs.compilation.disable_line_info = is_retargeted or not isinstance(source, TritonIrSource)
    options, stages = _stages(source, backend)
    if stand_in:
        stages["llir"] = _stages(source, backend_for(parse_target(stand_in)))[1]["llir"]
    elif target.vendor == "nvidia" and not isinstance(source, TritonIrSource):
        stages["llir"] = functools.partial(_lower_for_nvidia, source, backend)
    if isinstance(source, TritonIrSource):
        name, code = source.symbol, _module_from_text(source.text, backend)
    else:
        name = f"{source.function.__name__.strip('_')}_{_variant(source)[:16]}"
        source.function._repr = lambda _: name  # Triton's hook for the symbol
        with quick_front_end():
            code = module_from_ast(_ast_source(source), backend, options)
    metadata = {"target": backend.target, **options.__dict__}
    binaries.job_folder()
    made = {}
    for stage, run in stages.items():
        code = made[stage] = run(code, metadata)
        if isinstance(code, str | bytes):
            setting.keep(f"{name}.{'ll' if stage == 'llir' else stage}", code)
        if stage == "llir":
            _check_resources(metadata, target)
            _check_tensor_maps(metadata, source)
            if target.vendor == "nvidia":
                code = made[stage] = without_poison_lanes(code)
            if is_retargeted:
                from hlocc.toolchain.retarget import retarget

                code, made["amdgcn"] = retarget(code, name, setting)
                break
    if target.vendor == "amd":
        binaries.require_defined(code)
    return CompiledKernel(
        name=metadata.get("name", name),
        binary=bytes(code),
        grid=(1, 1, 1),
        block=metadata["num_warps"] * target.wave_size,
        dynamic_lds_bytes=metadata["shared"],
        llvm_ir=made["llir"] if setting.listings else "",
        assembly=made["ptx" if "ptx" in made else "amdgcn"] if setting.listings else "",
    )


def without_poison_lanes(llvm_ir: str) -> str:
    """Drops the promises, such as `nuw`, from operations on vectors of integers, which is always sound.

    LLVM's vectorizer leaves unused lanes that break them. Triton 3.6's code generator for NVIDIA then packs two lanes
    into 64 bits, and lets the overflow of one spill into the other.
    """
    return _VECTOR_PROMISES.sub(r"\1 ", llvm_ir)


def _check_tensor_maps(metadata: dict[str, Any], source: Source) -> None:
    """A kernel whose copies bring fewer bytes than it expects would wait for ever."""
    descriptors = source.descriptors if isinstance(source, TritonSource) else ()
    if not descriptors:
        return
    ours = [(list(tensor.box), CUDA_SWIZZLES[tensor.swizzle_bytes]) for _, tensor in descriptors]
    theirs = [(list(each["block_size"]), each["swizzle"]) for each in metadata["tensordesc_meta"]]
    if ours != theirs:
        raise ToolchainError(f"its tensor maps copy {ours}, and this release of Triton expects {theirs}")


def _check_resources(metadata: dict[str, Any], target: Target) -> None:
    if metadata["shared"] > target.lds_bytes:
        raise ToolchainError(
            f"it needs {metadata['shared']} bytes of LDS, and the chip has {target.lds_bytes}"
        )
    if metadata.get("global_scratch_size"):
        raise ToolchainError("it needs Triton's global scratch memory, which hlocc does not supply")
