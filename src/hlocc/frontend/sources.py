"""Gets a program's text from whatever form the user has it in. Content decides, never a file's name."""

import bz2
import codecs
import gzip
import importlib.util
import io
import lzma
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hlocc.errors import ParseError, UnsupportedError, UsageError
from hlocc.frontend import jax_formats, limits
from hlocc.frontend.polymorphic import PolymorphicExport, as_polymorphic

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open, b"BZh": bz2.open}
# UTF-32's marks start with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FILES = {  # by a pattern for how they start
    b"PK\x03\x04": "a zip archive (an .hlx or .npz?)",
    b"\x93NUMPY": "a NumPy array",
    b"\x7fELF": "a compiled object",
    b"\\(\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\x1f\x8b": "compressed twice; unpack it first",
    b".{257}ustar(?:\0|  \0)": "a tar archive; unpack it first",
}
_BINARY = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_MLIR_BYTECODE = b"ML\xefR"
_DYNAMIC_SHAPE = re.compile(r"tensor<[\dx]*\?")
_CHUNK = 1 << 24


class Source(NamedTuple):
    text: str
    filename: str
    # The values of the first parameters: JAX moves large constants there.
    constants: tuple[np.ndarray, ...] = ()
    polymorphic: PolymorphicExport | None = None  # gives static shapes, where the text has dynamic ones


def load_source(source: Any, filename: str | None = None) -> Source:
    """Gets a program from text, bytes, a path, an open file, or a JAX object that holds one."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str):
        if (
            0 < len(source) < 1024
            and not set(source) & set("\n{\0")
            and (os.path.exists(source) or "." in source)
        ):
            raise UsageError(f"{source!r} is not a program; to read a file, pass a pathlib.Path")
        return Source(source, filename or "<text>")
    if isinstance(source, os.PathLike):
        return _from_file(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source), filename or "<bytes>")
    if isinstance(source, io.IOBase):
        name = filename or str(getattr(source, "name", "<stream>"))
        if isinstance(source, io.TextIOBase):
            return Source(source.read(), name)
        return _from_bytes(_read_all(source, name), name)
    if hasattr(source, "mlir_module"):  # jax.export.Exported
        return Source(source.mlir_module(), filename or "<jax>", polymorphic=as_polymorphic(source))
    if hasattr(source, "compiler_ir") and hasattr(source, "as_text"):  # jax.stages.Lowered
        constants = getattr(getattr(source, "_lowering", None), "const_args", ())
        return Source(source.as_text(debug_info=True), filename or "<jax>", tuple(map(np.asarray, constants)))
    if hasattr(source, "as_text"):  # jax.stages.Compiled
        return Source(_compiled_text(source), filename or "<jax>")
    hint = "; call .lower(*arguments) on it first" if hasattr(source, "lower") else ""
    raise UsageError(
        f"a program is text, bytes, a pathlib.Path or a jax.stages.Lowered, not {type(source).__name__}{hint}"
    )


def _compiled_text(compiled: Any) -> str:
    """Returns the text with all its constants, of which `as_text` prints only the shortest."""
    text = compiled.as_text()
    return jax_formats.whole_text(compiled.runtime_executable().hlo_modules()[0]) if "{...}" in text else text


def _too_large(filename: str) -> UnsupportedError:
    return UnsupportedError(f"{filename}: the file is larger than the limit of {limits.FILE_BYTES >> 30} GiB")


def _chunks(stream: IO[bytes] | io.IOBase, filename: str) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK):
        if not size and chunk.count(0) == _CHUNK:
            raise ParseError(f"{filename}: the file holds zeros, not a program")
        size += len(chunk)
        if size > limits.FILE_BYTES:
            raise _too_large(filename)
        yield chunk


def _read_all(stream: IO[bytes] | io.IOBase, filename: str) -> bytes:
    return b"".join(_chunks(stream, filename))


def _from_file(path: Path) -> Source:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; name one file in it, such as *before_optimizations.txt")
        if path.stat().st_size > limits.FILE_BYTES:
            raise _too_large(str(path))
        with path.open("rb") as stream:
            data = _read_all(stream, str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return _from_bytes(data, str(path))


def _from_bytes(data: bytes, filename: str) -> Source:
    for magic, opener in _COMPRESSED.items():
        if data.startswith(magic):
            try:
                with opener(io.BytesIO(data)) as stream:
                    for _ in _chunks(stream, filename):  # a file that unpacks past the limit takes no memory
                        pass
                    stream.seek(0)
                    data = stream.read()
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise ParseError(
                    f"{filename}: the compressed file is damaged or truncated: {error}"
                ) from None
            break
    for magic, what in _OTHER_FILES.items():
        if re.match(magic, data, re.DOTALL):
            raise ParseError(f"{filename}: expected HLO or StableHLO, but the file is {what}")
    if encoding := _encoding(data):
        # Bytes that do not decode can only matter in comments and names, or cause a syntax error at their place.
        return Source(data.decode(encoding, "replace"), filename)
    return _deserialize(data, filename)


def _encoding(data: bytes) -> str | None:
    """Returns the encoding of a text, or None for a binary format."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[start::2].count(0) > 0.45 * len(head) and not _BINARY.search(head[1 - start : 64 : 2]):
            return encoding
    return None if data.startswith(_MLIR_BYTECODE) or _BINARY.search(head.rstrip(b"\0")) else "utf-8"


def _deserialize(data: bytes, filename: str) -> Source:
    if data.startswith(_MLIR_BYTECODE):
        kind, what = "bytecode", "StableHLO bytecode"
    elif _MLIR_BYTECODE in data:
        kind, what = "export", "a jax.export file"
    elif data.startswith(b"\n"):
        kind, what = "proto", "an HLO proto"
    else:
        odd = _BINARY.search(data)
        where = f" (byte {odd.start()} is {odd[0][0]:#04x})" if odd else ""
        raise ParseError(f"{filename}: expected HLO or StableHLO, but the file holds binary data{where}")
    if importlib.util.find_spec("jaxlib") is None:
        raise UnsupportedError(f"{filename}: reading {what} needs JAX: pip install 'hlocc[jax]'")
    # jaxlib aborts on some damaged files, so it gets a process of its own.
    command = [sys.executable, "-P", jax_formats.__file__, kind]
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    done = subprocess.run(
        command, input=data, capture_output=True, env=environment | {"JAX_PLATFORMS": "cpu"}
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["JAX crashed"]
        raise ParseError(f"{filename}: the file looks like {what}, but JAX cannot read it: {cause[0][:300]}")
    text = done.stdout.decode(errors="replace")
    if kind == "export" and _DYNAMIC_SHAPE.search(text):
        # Now that it is known to be whole, it is safe to read here.
        from jax import export

        return Source(text, filename, polymorphic=as_polymorphic(export.deserialize(bytearray(data))))
    return Source(text, filename)
