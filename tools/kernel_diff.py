"""Shows which kernels differ between two commits, or between a commit and the working tree.

    python tools/kernel_diff.py                               # HEAD against the working tree
    python tools/kernel_diff.py main~3 main -t gfx942 -k 'sort|lu' --asm
    python tools/kernel_diff.py main --corpus DIR --sample 20 -j 16

Each version is driven through its command line in a process of its own, so the two need share no module. Kernels
are equal if their machine code and launch sizes are, whatever their names. Programs, sources and results are kept
in `--store`, so a version is compiled once. The status is 1 if anything differs.
"""

import argparse
import difflib
import hashlib
import importlib.metadata
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[1]
TARGETS = ("cpu", "gfx942", "gfx1100", "sm_90")
CODE_SECTIONS = (".text", ".rodata", ".data", ".nv.constant")
ENTRY_OFFSET = slice(16, 24)  # in an AMD kernel descriptor; it moves with the length of the kernel's name
MAX_OPS_SHOWN = 8
WORKER = """
import contextlib, io, json, os, sys
from hlocc.cli import main

def hlocc(*arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main(arguments)
        except SystemExit as stop:
            return stop.code, output.getvalue()

for arguments, made, log in json.load(sys.stdin):
    status, output = hlocc("compile", *arguments, "-o", made)
    if not status and made.endswith(".hlx"):
        status, output = hlocc("inspect", made)
    with open(f"{log}.{os.getpid()}", "w") as file:
        json.dump({"failed": bool(status), "output": output}, file)
    os.replace(file.name, log)
"""


class Case(NamedTuple):
    name: str
    source: Path
    target: str
    flags: tuple[str, ...]


class Kernel(NamedTuple):
    name: str
    identity: str  # a digest of the code and the launch, or of a library call's configuration
    origins: tuple[tuple[str, str], ...]  # the name and opcode of each instruction that it computes
    number: int | None = None  # None for a library call
    resources: str = ""


class Build(NamedTuple):
    error: str = ""
    kernels: tuple[Kernel, ...] = ()
    launches: int = 0  # with copies and library calls; a loop's body counts once
    scratch: int = 0


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def git(*arguments, **variables):
    done = subprocess.run(["git", "-C", ROOT, *arguments], env=os.environ | variables, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode().strip())
    return done.stdout


def source_tree(revision):
    """Git's hash of src/ at a revision, or in the working tree. Committing does not change it."""
    if revision:
        return git("rev-parse", "--verify", f"{revision}:src").decode().strip()
    with tempfile.TemporaryDirectory() as folder:
        git("add", "src", GIT_INDEX_FILE=f"{folder}/index")
        return git("write-tree", "--prefix=src/", GIT_INDEX_FILE=f"{folder}/index").decode().strip()


class Snapshot:
    """One version of the source, and all that has been compiled with it."""

    def __init__(self, tree, store):
        toolchain = [importlib.metadata.version(name) for name in ("llvmlite", "triton")]
        self.folder = store / f"{tree[:16]}-{digest(toolchain)[:4]}"
        if not self.folder.exists():
            unpacked = Path(tempfile.mkdtemp(dir=store))
            with tarfile.open(fileobj=io.BytesIO(git("archive", tree))) as archive:
                archive.extractall(unpacked / "src", filter="data")
            try:
                unpacked.rename(self.folder)
            except OSError:  # another run was first
                shutil.rmtree(unpacked)

    def _path(self, case, suffix):
        return self.folder / f"{digest(case.source.read_bytes(), case.target, case.flags)}.{suffix}"

    def compile(self, cases, jobs, form="hlx"):
        """Compiles those of `cases` that are new, to `hlx` or to `asm`."""
        flags = ["--emit=asm"] if form == "asm" else []
        work = [
            [
                [str(case.source), "--target", case.target, *case.flags, *flags],
                str(self._path(case, form)),
                str(log),
            ]
            for case in cases
            if not (log := self._path(case, f"{form}.log")).exists()
        ]
        if work:
            print(f"compiling {len(work)} to {form} with {self.folder.name}", file=sys.stderr)
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(self._run_worker, filter(None, (work[n::jobs] for n in range(jobs)))))

    def _run_worker(self, work):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HLOCC_", "XLA_FLAGS"))}
        own = {
            "PYTHONPATH": self.folder / "src",
            "HLOCC_CACHE_DIR": self.folder / "cache",
            "HLOCC_WORKERS": "1",
        }
        command = [sys.executable, "-P", "-c", WORKER]
        if subprocess.run(command, input=json.dumps(work), text=True, env=inherited | own).returncode:
            sys.exit(f"hlocc in {self.folder} does not run")

    def build(self, case):
        log = json.loads(self._path(case, "hlx.log").read_text())
        if log["failed"]:
            return Build(error=log["output"].strip())
        with zipfile.ZipFile(self._path(case, "hlx")) as archive:
            program = json.loads(archive.read("0/program.json"))
            code = [machine_code(archive.read(f"0/{kernel['blob']}.bin")) for kernel in program["kernels"]]
        steps, resources, kernels = list(flatten(program["thunks"])), read_resources(log["output"]), {}
        for step in steps:
            origins = tuple(tuple(program["origins"][number][:2]) for number in step.get("origins", ()))
            if "library" in step:
                identity = digest(json.dumps(step["config"], sort_keys=True))
                kernels.setdefault(identity, Kernel(step["library"], identity, origins))
            elif "kernel" in step:
                number, kernel = step["kernel"], program["kernels"][step["kernel"]]
                launch = [kernel[key] for key in ("grid", "block", "dynamic_lds_bytes", "scalars")]
                name, identity = kernel["name"], digest(code[number], launch)
                used = f"grid {kernel['grid']} x {kernel['block']}{resources.get(name, '')}"
                kernels.setdefault(identity, Kernel(name, identity, origins, number, used))
        return Build("", tuple(kernels.values()), len(steps), program["temp_bytes"])

    def assembly(self, case, kernel):
        """The kernel's instructions and labels, without its name. Empty if no listing was made."""
        if kernel is None or kernel.number is None:
            return []
        listings = list(self._path(case, "asm").glob(f"{kernel.number:03}_*"))
        text = listings[0].read_text().replace(kernel.name, "KERNEL") if listings else ""
        text = re.sub(r"(?s)\.amdgpu_metadata.*", "", text)
        lines = (re.sub(r"\s+", " ", re.sub(r"(//|# |; ).*", "", line)).strip() for line in text.splitlines())
        return [line for line in lines if line and (line.endswith(":") or line[0] not in ".;#")]


def flatten(thunks):
    for thunk in thunks:
        if "while" in thunk:
            yield from flatten(thunk["condition"] + thunk["body"])
        elif "switch" in thunk:
            for branch in thunk["branches"]:
                yield from flatten(branch)
        else:
            yield thunk


def machine_code(binary):
    """The code and constants of an object file, an HSACO or a cubin, without anything that depends on names."""
    elf, parts = ELFFile(io.BytesIO(binary)), []
    for section in elf.iter_sections():
        if section.name.startswith(CODE_SECTIONS):
            parts.append(data := bytearray(section.data()))
            if section.name == ".rodata" and elf["e_machine"] == "EM_AMDGPU":
                for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
                    if symbol.name.endswith(".kd"):
                        descriptor = memoryview(data)[symbol["st_value"] - section["sh_addr"] :]
                        descriptor[ENTRY_OFFSET] = bytes(8)
    return parts


def read_resources(report):
    """For each kernel in the table of `hlocc inspect`, its registers, LDS and spills as text."""
    rows = [re.split(r"\s{2,}", line) for line in report.rpartition("\n\n")[2].splitlines()]
    table = [dict(zip(rows[0], row)) for row in rows[1:]]
    columns = ("registers", "LDS", "spills")
    return {row["kernel"]: "".join(f", {c} {row[c]}" for c in columns) for row in table if "spills" in row}


def changed_kernels(before, after):
    """Pairs of kernels that differ, matched by what they compute. None stands for one that came or went."""
    common = {k.identity for k in before.kernels} & {k.identity for k in after.kernels}
    gone, come = ([k for k in build.kernels if k.identity not in common] for build in (before, after))
    pairs = []
    for old in gone:
        new = max(come, key=lambda k: overlap(old, k), default=None)
        if new and (overlap(old, new) or len(gone) == len(come) == 1):
            come.remove(new)
            pairs.append((old, new))
        else:
            pairs.append((old, None))
    return pairs + [(None, new) for new in come]


def overlap(a, b):
    return len({*a.origins} & {*b.origins}) / max(len({*a.origins, *b.origins}), 1)


def describe(sign, kernel, assembly):
    count = sum(not line.endswith(":") for line in assembly)
    return f"    {sign} {kernel.name}: {f'{count} instructions, ' if count else ''}{kernel.resources}"


def report(case, snapshots, builds, arguments):
    before, after = builds
    print(f"\n{case.name} on {case.target}:", end=" ")
    if before.error or after.error:
        print(f"\n  before: {before.error or 'compiles'}\n  after: {after.error or 'compiles'}")
        return
    pairs = changed_kernels(before, after)
    print(
        f"{len(pairs)} changed; kernels {len(before.kernels)} -> {len(after.kernels)}, "
        f"launches {before.launches} -> {after.launches}, scratch {before.scratch:,} -> {after.scratch:,} bytes"
    )
    for pair in [] if arguments.brief else pairs:
        opcodes = Counter(opcode for _, opcode in (pair[1] or pair[0]).origins).most_common(MAX_OPS_SHOWN)
        print("  " + ", ".join(opcode if n == 1 else f"{opcode} x{n}" for opcode, n in opcodes))
        listings = [snapshot.assembly(case, kernel) for snapshot, kernel in zip(snapshots, pair)]
        for sign, kernel, assembly in zip("-+", pair, listings):
            if kernel:
                print(describe(sign, kernel, assembly))
        if arguments.asm and all(pair):
            print("\n".join(difflib.unified_diff(*listings, "before", "after", lineterm="")))


def fingerprint(build):
    return bool(build.error), {kernel.identity for kernel in build.kernels}, build.launches, build.scratch


def find_programs(arguments):
    """The path of each chosen program's text, by name."""
    if arguments.file:
        return {path.name: path.resolve() for path in arguments.file}
    script = Path(__file__).with_name("kernel_diff_programs.py")
    sources = [path.read_bytes() for path in (script, *sorted(ROOT.glob("benchmarks/*workloads.py")))]
    folder = arguments.store / f"programs-{arguments.size}-{digest(sources)}"
    if not (folder / "complete").exists():
        print("lowering the JAX programs", file=sys.stderr)
        variables = {"PYTHONPATH": str(ROOT / "benchmarks"), "JAX_PLATFORMS": "cpu"}
        subprocess.run(
            [sys.executable, script, arguments.size, folder], env=os.environ | variables, check=True
        )
        (folder / "complete").touch()
    programs = {path.stem: path for path in sorted(folder.glob("*.mlir"))}
    for corpus in arguments.corpus:
        files = sorted(path.resolve() for path in corpus.iterdir() if path.suffix in (".hlo", ".mlir"))
        random.Random(0).shuffle(files)
        programs |= {f"{corpus.name}/{path.stem}": path for path in files[: arguments.sample]}
    return {name: path for name, path in programs.items() if re.search(arguments.k, name)}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("before", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    add("after", nargs="?", help="a commit (default: the working tree)")
    add("-k", default="", metavar="PATTERN", help="only the programs whose names match")
    add("-t", "--targets", default=",".join(TARGETS), help="separated by commas (default: %(default)s)")
    add("-j", "--jobs", type=int, default=1, help="processes to compile in")
    add("--size", choices=("tiny", "cpu", "gpu"), default="tiny", help="of the benchmarks")
    add("--corpus", type=Path, action="append", default=[], metavar="DIR", help="adds a sample of its files")
    add("--sample", type=int, default=20, help="files from each corpus (default: %(default)s)")
    add("--file", type=Path, action="append", help="a program to compare in place of the usual ones")
    add("--libraries", action="store_true", help="let programs call vendor libraries")
    add("--deterministic", action="store_true", help="compile with that option, which changes scatters")
    add("--brief", action="store_true", help="one line a program, which spares compiling the listings")
    add("--asm", action="store_true", help="show how each kernel's assembly changed")
    add("--list", action="store_true", help="print the programs' names")
    add("--store", type=Path, default=Path.home() / ".cache/hlocc-kernel-diff", help="(default: %(default)s)")
    arguments = parser.parse_args()
    arguments.store = arguments.store.resolve()
    return arguments


def main():
    arguments = parse_arguments()
    arguments.store.mkdir(parents=True, exist_ok=True)
    programs = find_programs(arguments)
    if not programs:
        sys.exit(f"no program matches {arguments.k!r}")
    if arguments.list:
        print("\n".join(programs))
        return 0
    flags = ("--fill-constants", "--libraries" if arguments.libraries else "--no-libraries")
    flags += ("--deterministic",) if arguments.deterministic else ()
    targets = arguments.targets.split(",")
    cases = [Case(name, path, target, flags) for target in targets for name, path in programs.items()]
    snapshots = [Snapshot(source_tree(side), arguments.store) for side in (arguments.before, arguments.after)]
    for snapshot in snapshots:
        snapshot.compile(cases, arguments.jobs)
    builds = {case: [snapshot.build(case) for snapshot in snapshots] for case in cases}
    changed = [case for case, (before, after) in builds.items() if fingerprint(before) != fingerprint(after)]
    if not arguments.brief:
        listed = [case for case in changed if not any(build.error for build in builds[case])]
        for snapshot in snapshots:
            snapshot.compile(listed, arguments.jobs, "asm")
    for case in changed:
        report(case, snapshots, builds[case], arguments)
    failing = [case for case in cases if all(build.error for build in builds[case])]
    for case in failing:
        print(f"\n{case.name} on {case.target} compiles in neither: {builds[case][1].error.splitlines()[0]}")
    same = [builds[case][1] for case in cases if case not in changed and case not in failing]
    kernels = sum(len(build.kernels) for build in same)
    print(f"\n{len(changed)} changed, {len(same)} the same ({kernels} kernels), {len(failing)} not compiled")
    return 1 if changed or not same else 0


if __name__ == "__main__":
    sys.exit(main())
