"""Checks instructions against the table of ops."""

from hlocc.errors import InvalidProgramError
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import ANY, ELEMENTWISE, OPS, REQUIRED, ROUNDED


def verify_instruction(inst: Instruction) -> None:
    op = OPS[inst.opcode]
    count = len(inst.operands)
    if (op.arity >= 0 and count != op.arity) or (op.arity == ANY and not count):
        raise InvalidProgramError(
            f"expected {op.arity if op.arity >= 0 else 'some'} operand(s), found {count}"
        )
    for key in sorted(op.attrs.keys() | inst.attrs.keys()):
        if key not in op.attrs and not (key == ROUNDED and inst.opcode in ELEMENTWISE):
            raise InvalidProgramError(f"the op has no attribute {key}")
        if inst.attrs.get(key, REQUIRED) is REQUIRED:
            raise InvalidProgramError(f"the attribute {key} is missing")
    inferred = op.rule([operand.shape for operand in inst.operands], inst.attrs, inst.shape)
    if inferred != inst.shape:
        raise InvalidProgramError(f"the result is declared as {inst.shape}, but the operands give {inferred}")


def verify(module: Module) -> None:
    """Raises InvalidProgramError, with the place and the cause, for the first broken rule."""
    for computation in module.computations():
        defined: set[Instruction] = set()
        for inst in computation.instructions:
            try:
                if not defined.issuperset(inst.operands):
                    raise InvalidProgramError("an operand is used before it is defined")
                if inst in defined:
                    raise InvalidProgramError("it is listed twice")
                verify_instruction(inst)
            except InvalidProgramError as error:
                place = inst.location or computation.name
                raise InvalidProgramError(f"{place}: {inst.opcode} {inst.name}: {error}") from None
            defined.add(inst)
        _verify_signature(computation, defined)


def _verify_signature(computation: Computation, defined: set[Instruction]) -> None:
    if computation.root not in defined:
        raise InvalidProgramError(f"{computation.name}: the root is not among the instructions")
    if {inst for inst in defined if inst.opcode == "parameter"} != set(computation.parameters):
        raise InvalidProgramError(f"{computation.name}: its parameters and its parameter instructions differ")
    if any(inst.attrs["number"] != number for number, inst in enumerate(computation.parameters)):
        raise InvalidProgramError(f"{computation.name}: the parameters are not numbered in order")
