"""`hlocc compile`."""

import enum
from pathlib import Path
from typing import Annotated

from hlocc import aot
from hlocc.cli import request as shared
from hlocc.cli.analysis import summary
from hlocc.cli.console import counted, remark, table
from hlocc.cli.request import Request, choose_target, option, require_writable, write_file
from hlocc.errors import UsageError
from hlocc.ir.printer import print_module
from hlocc.plan.printer import print_plan
from hlocc.program import artifact
from hlocc.program import thunks as t
from hlocc.runtime.device import format_bytes
from hlocc.targets import Target


class Emit(enum.StrEnum):
    HLO = "hlo"
    PLAN = "plan"
    LLVM = "llvm"
    ASM = "asm"
    BINARY = "binary"
    BUFFERS = "buffers"
    C = "c"


_ASSEMBLY_SUFFIX = {"nvidia": "ptx"}
_BINARY_SUFFIX = {"amd": "hsaco", "nvidia": "cubin"}


def compile(
    file: shared.Source,
    output: Annotated[Path, option("--output -o PATH", "The .hlx to write, or a folder for --emit.")],
    targets: Annotated[
        list[str] | None,
        option("--target -t T", "cpu, gfx... or sm_...; repeat for more. [default: this machine's]"),
    ] = None,
    emit: Annotated[
        list[Emit] | None, option("--emit", "Write this stage in place of an .hlx; repeat for more.")
    ] = None,
    name: Annotated[
        str, option("--name", "The stem of --emit's files, and the prefix of C symbols.")
    ] = "model",
    *,
    flags: shared.Flags,
) -> None:
    """Compile a program to an .hlx, a C library, or any stage between."""
    if emit and Emit.C in emit:  # a C object holds generated kernels alone
        flags = flags._replace(libraries=False)
    request = Request(file, flags)
    asked = [choose_target(each) for each in shared.names(targets)] or [choose_target(None)]
    chosen = list({target.name: target for target in asked}.values())
    if not (name.isidentifier() and name.isascii()):
        raise UsageError(f"--name must be a C identifier, not {name!r}")
    if not emit:
        require_writable(output, file)
    elif output.exists() and not output.is_dir():
        raise UsageError(f"--emit writes into a folder, and {output} is a file")
    if emit:
        # Nothing is written until every target has compiled.
        files = {
            output / (target.name.replace(":", "_") if len(chosen) > 1 else "") / stem: data
            for target in chosen
            for stem, data in _stages(request, target, set(emit), name).items()
        }
        for folder in {output, *(path.parent for path in files)}:
            folder.mkdir(parents=True, exist_ok=True)
        for path, data in files.items():
            write_file(path, data)
        remark(f"wrote {counted(len(files), 'file')} to {output}")
        return
    programs = [request.compile(target) for target in chosen]
    artifact.write(output, programs)
    for program in programs:
        kernels, scratch = counted(len(program.kernels), "kernel"), format_bytes(program.temp_bytes)
        remark(f"wrote {output} for {program.target}: {kernels}, {scratch} of scratch")


def _stages(request: Request, target: Target, wanted: set[Emit], name: str) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {}
    if Emit.C in wanted:
        files |= aot.files(request.compile(target), name)
    has_listings = bool(wanted & {Emit.LLVM, Emit.ASM})
    needs_stages = has_listings or wanted & {Emit.HLO, Emit.PLAN}
    compilation = request.compilation(target, has_listings) if needs_stages else None
    if compilation and Emit.HLO in wanted:
        files[f"{name}.hlo"] = print_module(compilation.optimized, locations=True)
    if compilation and Emit.PLAN in wanted:
        files[f"{name}.plan"] = print_plan(compilation.plan)
    if wanted <= {Emit.C, Emit.HLO, Emit.PLAN}:
        return files
    program = compilation.program if compilation else request.compile(target)
    if Emit.BUFFERS in wanted:
        files[f"{name}.buffers.txt"] = _buffers(program)
    for number, kernel in enumerate(program.kernels):
        stages: dict[Emit, tuple[str, str | bytes]] = {
            Emit.LLVM: ("ll", kernel.llvm_ir),
            Emit.ASM: (_ASSEMBLY_SUFFIX.get(target.vendor, "s"), kernel.assembly),
            Emit.BINARY: (_BINARY_SUFFIX.get(target.vendor, "o"), kernel.binary),
        }
        for stage, (suffix, data) in stages.items():
            if stage in wanted:
                files[f"{number:03}_{kernel.name}.{suffix}"] = data
    return files


def _buffers(program: t.Program) -> str:
    def place(piece: t.Slice) -> str:
        return f"{allocations[piece.allocation]}+{piece.offset}:{piece.size}"

    allocations = ["scratch", "constants"]
    allocations += [f"parameter{number}" for number in range(len(program.parameters))]
    allocations += [f"result{number}" for number in range(len(program.results))]
    sizes = [(program.temp_bytes, ""), (len(program.constants), "")]
    sizes += [(shape.nbytes, str(shape)) for shape in program.parameters + program.results]
    values = [
        (report.place.offset, report.place.size, f"{report.first}-{report.last}", report.shape, report.origin)
        for report in sorted(program.buffers, key=lambda report: (report.place.offset, report.first))
    ]
    steps = []
    for thunk in t.walk(program.thunks):
        if not isinstance(thunk, t.WhileThunk | t.ConditionalThunk):
            pieces, split = [place(piece) for piece in t.slices_of(thunk)], getattr(thunk, "first_written", 1)
            steps.append(
                (
                    program.title(thunk),
                    summary(thunk),
                    f"{' '.join(pieces[:split])} -> {' '.join(pieces[split:])}",
                )
            )
    tables = [
        table(["allocation", ">bytes", "shape"], [(name, *size) for name, size in zip(allocations, sizes)]),
        table([">scratch offset", ">bytes", "live", "shape", "made by"], values),
        table(["step", "ops", "reads -> writes (allocation+offset:bytes)"], steps),
    ]
    return "\n\n".join(tables) + "\n"
