"""LLVM IR to machine code. LLVM aborts on some errors, so only workers import this."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import llvmlite.binding as llvm

from hlocc.dsl.source import LlvmSource
from hlocc.errors import ToolchainError
from hlocc.program.kernel import TENSOR_MAP, CompiledKernel
from hlocc.targets import Target
from hlocc.toolchain import binaries, device_libraries, elf
from hlocc.toolchain.jobs import Setting
from hlocc.toolchain.llvm_switches import set_switches
from hlocc.toolchain.merge import function_alone
from hlocc.toolchain.tools import Tools

_NEWEST_PTX_TARGET = 90  # later chips take its PTX, and ptxas does the rest
_OPTIONS = ("-x86-disable-avoid-SFB",)  # that pass aborts on a masked load that feeds a store
# A longer kernel gains little from sharing a module, and often has to be compiled again for its constants.
_MAX_SHARING_LINES = 150

Generator = Callable[[llvm.ModuleRef, llvm.TargetMachine, str, Setting], tuple[bytes, str]]


def preload(target: Target, tools: Tools) -> None:
    machine_for(target, tools)
    set_switches(target, tools, is_plain=True)
    if target.vendor == "amd":
        binaries.preload_linker(tools)
    device_libraries.preload(target, tools)


@functools.cache
def _initialize(options: tuple[str, ...]) -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in (*_OPTIONS, *options):  # LLVM ignores those that it does not know
        llvm.set_option("HLOCC_LLVM_OPTIONS", option)


@functools.cache
def machine_for(target: Target, tools: Tools) -> llvm.TargetMachine:
    _initialize(tools.llvm_options)
    chip = target.instruction_set
    if target.vendor == "nvidia" and target.capability not in (80, 86, 87, 89, 90):
        chip = f"sm_{_NEWEST_PTX_TARGET if target.capability >= _NEWEST_PTX_TARGET else 80}"
    level = 2 if tools.llvm_level is None else tools.llvm_level
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=chip, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


def compile_together(sources: Mapping[str, LlvmSource], setting: Setting) -> list[CompiledKernel]:
    """What `compile_llvm` gives for each name and source.

    A third of a small kernel's compile goes to setting LLVM's passes up, so those that can share one module do.
    """
    objects: dict[str, bytes | None] = {}
    texts = {name: source.text for name, source in sources.items() if _can_share_module(source, setting)}
    if len(texts) > 1 and not (setting.listings or setting.keep_folder):
        shared = LlvmSource("\n".join(texts.values()), (1, 1, 1), is_plain=True)
        code = elf.read_object(_compile(shared, "kernels", setting, generate).binary)
        objects = {name: function_alone(code, name) for name in texts}
    return [
        CompiledKernel(name, binary, source.grid, source.block)
        if (binary := objects.get(name))
        else compile_llvm(source, name, setting)
        for name, source in sources.items()
    ]


def _can_share_module(source: LlvmSource, setting: Setting) -> bool:
    """It is one short function that declares nothing. On other CPUs than x86, an object does not name its constants."""
    is_short = source.text.startswith("define") and source.text.count("\n") < _MAX_SHARING_LINES
    return source.is_plain and is_short and setting.target.triple.startswith("x86")


def compile_llvm(source: LlvmSource, name: str, setting: Setting) -> CompiledKernel:
    if _can_share_module(source, setting):  # then it must have the bytes that it would have had
        kernel = _compile(source, name, setting, generate)
        return replace(kernel, binary=function_alone(elf.read_object(kernel.binary), name) or kernel.binary)
    if setting.target.vendor != "nvidia":
        return _compile(source, name, setting, generate)
    with binaries.ptx_assembler(setting.target, setting.tools) as assembler:
        kernel = _compile(source, name, setting, functools.partial(_generate_cubin, assembler))
    if source.is_plain and assembler.has_spilled:  # all of LLVM's passes may spare it that
        return compile_llvm(source._replace(is_plain=False), name, setting)
    return kernel


def _compile(source: LlvmSource, name: str, setting: Setting, generator: Generator) -> CompiledKernel:
    target, tools = setting.target, setting.tools
    machine = machine_for(target, tools)
    text = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n{source.text}\n'
    if target.vendor == "amd":
        version = 600 if target.is_generic else 500
        text += "!llvm.module.flags = !{!9999}\n"
        text += f'!9999 = !{{i32 1, !"amdhsa_code_object_version", i32 {version}}}\n'
    setting.keep(name + ".ll", text)
    with llvm.create_context() as context, parse(text, context) as module:
        module.name = name
        device_libraries.link(module, context, source.library_functions, target, tools)
        is_one_function = sum(not function.is_declaration for function in module.functions) == 1
        is_light = target.vendor != "amd" and (source.is_plain or (is_one_function and not target.is_gpu))
        if tools.llvm_level is None and is_light:
            _tidy(module, machine, inlines=target.is_gpu and not is_one_function)
        else:
            _optimize(module, machine, tools)
        llvm_ir = str(module) if setting.listings else ""
        set_switches(
            target, tools, is_plain=source.is_plain, needs_strength_reduction=source.needs_strength_reduction
        )
        binary, assembly = generator(module, machine, name, setting)
    return CompiledKernel(
        name,
        binary,
        source.grid,
        source.block,
        source.dynamic_lds_bytes,
        tuple((TENSOR_MAP, number) for number in range(len(source.tensor_maps))),
        source.tensor_maps,
        llvm_ir=llvm_ir,
        assembly=assembly,
        is_cooperative=source.is_cooperative,
    )


def parse(text: str, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, context)
        module.verify()
    except RuntimeError as error:
        raise ToolchainError(f"LLVM rejects the IR: {error}") from None
    return module


def _tidy(module: llvm.ModuleRef, machine: llvm.TargetMachine, inlines: bool) -> None:
    """A kernel for the CPU, or a plain one for ptxas, runs as fast after these passes as after all of -O1, which
    would take as long again as generating its code."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
        llvm.create_pass_builder(machine, tuning) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        if inlines:
            passes.add_always_inliner_pass()
        if machine.triple.startswith("nvptx"):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.add_simplify_cfg_pass()
        else:  # the kernel language writes a CPU's loops rotated
            passes.add_simplify_cfg_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
        passes.run(module, builder)


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, tools: Tools) -> None:
    """Emitters vectorize and unroll for themselves, so LLVM does so only if the user asks for a level."""
    level = tools.llvm_level
    with llvm.create_pipeline_tuning_options(speed_level=1 if level is None else level) as tuning:
        tuning.loop_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = bool(level)
        tuning.slp_vectorization = bool(level)
        with llvm.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)


def _generate_cubin(
    assembler: binaries.Assembler,
    module: llvm.ModuleRef,
    machine: llvm.TargetMachine,
    name: str,
    setting: Setting,
) -> tuple[bytes, str]:
    ptx = machine.emit_assembly(module)
    setting.keep(name + ".ptx", ptx)
    binary = assembler.assemble(ptx)
    setting.keep(name + ".cubin", binary)
    return binary, ptx if setting.listings else ""


def generate(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, name: str, setting: Setting
) -> tuple[bytes, str]:
    """The binary for a CPU or an AMD GPU, and the assembly if it is wanted."""
    assembly = ""
    if setting.listings:
        with module.clone() as copy:  # code generation changes the module
            assembly = machine.emit_assembly(copy)
    binary = machine.emit_object(module)
    setting.keep(name + ".o", binary)
    if setting.target.vendor == "amd":
        binary = binaries.link_hsaco(binary, setting.tools)
        setting.keep(name + ".hsaco", binary)
    return binary, assembly
