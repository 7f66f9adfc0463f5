"""A launch of a user's kernel, and the custom call that carries one in a program's text."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.ir import Instruction, Shape, ops
from hlocc.ir.array import Array, make, operands_of, unpack
from hlocc.ir.ops.base import ANY_NUMBER
from hlocc.ir.ops.rules import require

CUSTOM_CALL = "hlocc_triton"


class Argument(NamedTuple):
    """What a parameter of the kernel gets: the address of an operand or a result, by its number, or a scalar."""

    kind: Literal["operand", "result", "scalar"]
    value: int | str  # a scalar is text, so that 0.0 and -0.0 are not equal


class TritonCode(NamedTuple):
    """A kernel with its launch."""

    text: str  # a module of Triton IR with one public function
    vendor: str  # whose math library the text calls
    arguments: tuple[Argument, ...]
    grid: tuple[int, int, int]
    warps: int
    stages: int
    aliases: tuple[tuple[int, int], ...] = ()  # an operand, and the result that starts with its values
    options: tuple[tuple[str, Any], ...] = ()  # of Triton's back end

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def from_json(text: str) -> "TritonCode":
        try:
            code = TritonCode(**json.loads(text))
            x, y, z = map(int, code.grid)
            return TritonCode(
                str(code.text),
                str(code.vendor),
                tuple(Argument(*argument) for argument in code.arguments),
                (x, y, z),
                int(code.warps),
                int(code.stages),
                tuple((operand, result) for operand, result in code.aliases),
                tuple((name, value) for name, value in code.options),
            )
        except (TypeError, ValueError) as error:
            raise InvalidProgramError(f"the backend_config does not describe a kernel: {error}") from None


@ops.define("triton-kernel", ANY_NUMBER)
class TritonCall(ops.InternalOp):
    """Gives a tuple. In plain HLO it is only its custom call, so the interpreter cannot run it."""

    code: TritonCode

    def infer(self, operands: Sequence[Shape], declared: Shape) -> Shape:
        results = declared.leaves()
        numbers = {"operand": range(len(operands)), "result": range(len(results))}
        for kind, value in self.code.arguments:
            is_known = isinstance(value, str) if kind == "scalar" else value in numbers.get(kind, ())
            require(is_known, f"there is no {kind} {value}")
        for operand, result in self.code.aliases:
            is_known = operand in numbers["operand"] and result in numbers["result"]
            require(
                is_known and operands[operand] == results[result],
                f"operand {operand} and result {result} are aliased, so they must have one type",
            )
        require(min(self.code.grid) >= 0, f"the grid {self.code.grid} is negative")
        return declared

    def decompose(self, inst: Instruction) -> Instruction:
        return make(
            ops.CustomCall(CUSTOM_CALL, self.code.to_json()), *operands_of(inst), shape=inst.shape
        ).inst


def from_custom_call(inst: Instruction, *operands: Array) -> list[Array]:
    results = inst.shape.leaves()
    for dtype in [x.dtype for x in operands] + [shape.dtype for shape in results]:
        if dtype.is_complex or (dtype.is_narrow and dtype.bits < 8):
            raise UnsupportedError(f"a Triton kernel cannot take or give an array of {dtype}")
    code = TritonCode.from_json(inst.op_as(ops.CustomCall).backend_config)
    return unpack(make(TritonCall(code), *operands, shape=Shape.tuple_of(results)))
