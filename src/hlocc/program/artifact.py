"""The .hlx file: a zip of `manifest.json`, and for each target a program's JSON, kernels and constants."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from hlocc.errors import ArtifactError
from hlocc.program import encoding
from hlocc.program import thunks as t

FORMAT, VERSION = "hlx", 2
_READABLE_VERSIONS = (1, VERSION)  # a reader of version 1 does not tell CPU kernels the number of threads
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RuntimeError,
)


def write(path: str | os.PathLike[str], programs: Sequence[t.Program]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "targets": [program.target for program in programs]}
    files = {"manifest.json": json.dumps(manifest).encode()}
    for number, program in enumerate(programs):
        description, blobs = encoding.encode(program)
        files[f"{number}/program.json"] = json.dumps(description, separators=(",", ":")).encode()
        files |= {f"{number}/{index}.bin": blob for index, blob in enumerate(blobs)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # No dates and no compression, since those bytes would depend on the day and on zlib's version.
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, data)
    write_atomically(Path(path), buffer.getvalue())


def write_atomically(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(data)
            return
        destination = path.resolve()
        temporary = destination.with_name(f".hlocc-{os.urandom(8).hex()}.tmp")
        try:
            temporary.write_bytes(data)
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {error.strerror}") from None


def read(path: str | os.PathLike[str]) -> list[t.Program]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != FORMAT or not manifest["targets"]:
                raise ValueError("its manifest is not ours")
            if manifest["version"] not in _READABLE_VERSIONS:
                raise ArtifactError(
                    f"{path} has format version {manifest['version']}, and this hlocc reads up to {VERSION}; "
                    "upgrade hlocc, or compile the program again"
                )
            return [_read_program(archive, number) for number in range(len(manifest["targets"]))]
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise ArtifactError(f"{path} is damaged, or is not an .hlx file: {error}") from None


def _read_program(archive: zipfile.ZipFile, number: int) -> t.Program:
    description = json.loads(archive.read(f"{number}/program.json"))
    blobs = [archive.read(f"{number}/{index}.bin") for index in range(description["blobs"])]
    program = encoding.decode(description, blobs)
    _check_references(program)
    return program


def _check_references(program: t.Program) -> None:
    """Checks a program's kernel numbers, slices and donations, since native code trusts them."""
    shapes = program.parameters + program.results
    sizes = dict(enumerate([program.temp_bytes, len(program.constants), *(shape.nbytes for shape in shapes)]))
    for thunk in t.walk(program.thunks):
        if isinstance(thunk, t.KernelThunk) and thunk.kernel not in range(len(program.kernels)):
            raise ValueError(f"it has no kernel {thunk.kernel}")
        for allocation, offset, size in t.slices_of(thunk):
            if size and not 0 <= offset <= offset + size <= sizes[allocation]:
                raise ValueError("a buffer lies outside its allocation")
    for axes, arrays in zip(program.dynamic_axes, (program.parameters, program.results)):
        if any(axis not in range(arrays[: len(arrays) - len(axes)][number].rank) for number, axis in axes):
            raise ValueError("an array lacks one of its dynamic axes")
    for parameter, result in program.donations.items():
        if program.parameters[parameter].nbytes != program.results[result].nbytes:
            raise ValueError(f"parameter {parameter} does not fit the result that it is donated to")
