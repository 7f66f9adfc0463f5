"""Gives a user's kernel the ABI of all others.

A new entry takes the step's reads and writes, and calls the user's function with them in its own order, and with
its scalars as constants. Triton inlines that call first of all.
"""

import hashlib
import re
import struct
from dataclasses import dataclass
from typing import Any

from hlocc.dsl.source import TritonIrSource
from hlocc.errors import InvalidProgramError
from hlocc.plan.spec import TritonKernel
from hlocc.targets import Target

_ENTRY = re.compile(r'^ *tt\.func public @([\w$.]+|"[^"]*")\((.*)', re.MULTILINE)
_PARAMETER_TYPE = re.compile(r"%[\w$.-]+: (!tt\.ptr<[^>]*>|[^\s,)]+)")
_FLOAT_FORMATS = {"f16": ">e", "f32": ">f", "f64": ">d"}
_NO_LINE = 'loc("hlocc":0:0)'


@dataclass(frozen=True)
class UserKernel(TritonKernel):
    text: str
    pointers: int  # how many the step has
    # For each parameter of the user's function: whether it is a pointer, and its place among those or its value.
    arguments: tuple[tuple[bool, int | str], ...]
    grid: tuple[int, int, int]
    warps: int
    stages: int
    options: tuple[tuple[str, Any], ...]

    def emit(self, name: str, target: Target) -> TritonIrSource:
        found = _ENTRY.search(self.text)
        if not found:
            raise InvalidProgramError("the kernel's Triton IR has no public function")
        function, types = found[1], _PARAMETER_TYPE.findall(found[2])
        if [kind.startswith("!tt.ptr") for kind in types] != [is_pointer for is_pointer, _ in self.arguments]:
            raise InvalidProgramError(f"{function} takes ({', '.join(types)}), and got other arguments")
        identity = repr((self.text, self.pointers, self.arguments, self.warps, self.stages, self.options))
        readable = re.sub(r"\W", "_", function, flags=re.ASCII).strip("_")
        symbol = f"user_{readable}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        before, rest = self.text[: found.start()], self.text[found.start() :]
        text = before + self._entry(symbol, function, types) + rest.replace("public", "private", 1)
        return TritonIrSource(text, symbol, self.grid, self.warps, self.stages, self.options)

    def _entry(self, symbol: str, function: str, types: list[str]) -> str:
        pointer_types = ["!tt.ptr<i8>"] * self.pointers
        body, passed = [], []
        for number, ((is_pointer, value), kind) in enumerate(zip(self.arguments, types)):
            if is_pointer:
                pointer_types[int(value)] = kind
                passed.append(f"%pointer{value}")
            else:
                body.append(f"%scalar{number} = arith.constant {_literal(value, kind)} : {kind}")
                passed.append(f"%scalar{number}")
        body += [f"tt.call @{function}({', '.join(passed)}) : ({', '.join(types)}) -> ()", "tt.return"]
        parameters = ", ".join(
            f"%pointer{number}: {kind} {{tt.divisibility = 16 : i32}} {_NO_LINE}"
            for number, kind in enumerate(pointer_types)
        )
        lines = "".join(f"    {line} {_NO_LINE}\n" for line in body)
        return f"  tt.func public @{symbol}({parameters}) {{\n{lines}  }} {_NO_LINE}\n"


def _literal(value: int | str, kind: str) -> str:
    """Floats are written as their bits, which also serves infinities and NaNs."""
    try:
        if kind in _FLOAT_FORMATS:
            return "0x" + struct.pack(_FLOAT_FORMATS[kind], float(value)).hex()
        return str(int(value))
    except (ValueError, OverflowError):
        raise InvalidProgramError(f"a kernel's parameter of type {kind} cannot be {value}") from None
