"""HLO and StableHLO to IR. `read` takes any form of input, and `parse` text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlocc.errors import ParseError, UnsupportedError
from hlocc.frontend import limits
from hlocc.frontend.hlo.parser import parse_hlo
from hlocc.frontend.settings import Settings
from hlocc.frontend.sources import Source, load_source
from hlocc.frontend.stablehlo.importer import parse_stablehlo
from hlocc.ir import Literal, Module, ops

__all__ = ["Source", "load_source", "parse", "read"]

_LEADING_BLANKS = re.compile(r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_MLIR = re.compile(r'(?:builtin\.)?module\s*(?:[@{]|attributes\b)|func\.func\b|sdy\.mesh\b|["#!]|\{-#')
_DECORATION = re.compile(r"\x1b\[[\d;]*[mK]|[\ufeff\u200b]|```\w*")
_ESCAPED = re.compile(r"""b?["'](?:HloModule|module|#loc)[^\n]*?\\n""")
_TEXT_PROTO = re.compile(r'hlo_module\s*\{\s*name:|name:\s*"')


def read(source: Any, **settings: Any) -> Module:
    """Returns the verified module in anything that `load_source` takes. The keywords are the fields of `Settings`."""
    text, filename, constants, _ = load_source(source)
    module = parse(text, filename, **settings)
    if constants:
        _bind(module, constants)
    return module


def _bind(module: Module, constants: Sequence[np.ndarray]) -> None:
    """Turns the first parameters into constants."""
    entry, count = module.entry, len(constants)
    for parameter, values in zip(entry.parameters, constants):
        array = values.astype(parameter.dtype.numpy, copy=False).reshape(parameter.dims)
        parameter.opcode, parameter.op = "constant", ops.Constant(Literal(array))
    entry.parameters, entry.instructions = entry.parameters[count:], list(entry.instructions)
    for number, parameter in enumerate(entry.parameters):
        parameter.op = ops.Parameter(number)
    if module.shardings:
        module.shardings = module.shardings._replace(parameters=module.shardings.parameters[count:])
    module.donations = {number - count: result for number, result in module.donations.items()}


def _tidied(text: str) -> str:
    """Removes what editors, terminals and chat windows add. Lines keep their numbers."""
    text = text.rstrip("\0\x1a")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _DECORATION.sub("", text) if "\x1b" in text or "```" in text or not text.isascii() else text


def parse(text: str, filename: str = "<text>", **settings: Any) -> Module:
    """Returns the verified module that `text` holds, in either syntax, with any dynamic shapes padded away."""
    text = _tidied(text)
    start = _LEADING_BLANKS.match(text).end()  # type: ignore[union-attr]
    if start == len(text):
        raise ParseError(f"{filename}: the file holds no program")
    if _ESCAPED.match(text, start):
        raise ParseError(f"{filename}: the program is inside a quoted string, with \\n for its line ends")
    if _TEXT_PROTO.match(text, start):
        raise UnsupportedError(
            f"{filename}: text protos are not supported; dump HLO as text or a binary proto"
        )
    try:
        module, is_dynamic = (parse_stablehlo if _MLIR.match(text, start) else parse_hlo)(
            text, filename, Settings(**settings)
        )
    except RecursionError:
        raise UnsupportedError(
            f"{filename}: the program nests deeper than the limit of {limits.NESTING}"
        ) from None
    limits.check_calls(module, filename)
    if is_dynamic and Settings(**settings).verify:
        from hlocc.frontend.dynamic.padder import pad_to_bounds

        return pad_to_bounds(module)
    return module
