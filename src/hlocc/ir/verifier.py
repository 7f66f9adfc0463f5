"""Checks instructions against the declarations of their ops. `docs/internals/ir.md` lists the invariants."""

import typing
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any

from hlocc.errors import InvalidProgramError
from hlocc.ir import ops
from hlocc.ir.graph import Census, Computation, Instruction, Module
from hlocc.ir.ops.rules import require

Test = Callable[[Any], bool]


def verify(module: Module, *, core: bool = False) -> None:
    """Raises InvalidProgramError, with the place and the cause, for the first broken rule.

    With `core`, the module may hold only what is left after `expand`.
    """
    for computation in module.computations(sealed=True):
        defined: set[Instruction] = set()
        for inst in computation.instructions:
            try:
                require(defined.issuperset(inst.operands), "an operand is used before it is defined")
                require(inst not in defined, "it is listed twice")
                if core:
                    _verify_core(inst)
                verify_attributes(inst.op)
                verify_shape(inst)
            except InvalidProgramError as error:
                place = inst.location or computation.name
                raise InvalidProgramError(f"{place}: {inst.opcode} {inst.name}: {error}") from None
            defined.add(inst)
        _verify_signature(computation, defined)
        kept, fresh = computation.census, Census(computation.instructions)
        require(
            (kept.opcodes, kept.callers) == (fresh.opcodes, fresh.callers),
            f"{computation.name}: its list of instructions was changed in place",
        )


def _verify_core(inst: Instruction) -> None:
    require(inst.op.is_core and not inst.dtype.is_complex, "it is not a core op")
    if not isinstance(inst.op, ops.GetTupleElement):
        require(not any(x.shape.is_tuple for x in inst.operands), "only get-tuple-element may read a tuple")


def _verify_signature(computation: Computation, defined: set[Instruction]) -> None:
    name, parameters = computation.name, computation.parameters
    require(computation.root in defined, f"{name}: the root is not among the instructions")
    numbers = {inst: inst.op.number for inst in defined if isinstance(inst.op, ops.Parameter)}
    require(
        numbers == {inst: number for number, inst in enumerate(parameters)},
        f"{name}: the parameter instructions are not its parameters, numbered in order",
    )


def verify_shape(inst: Instruction) -> None:
    """Checks the operands, and that the op's shape rule gives the instruction's shape."""
    op, shapes = inst.op, [operand.shape for operand in inst.operands]
    if len(shapes) not in op.arity:
        expected = op.arity.start if len(op.arity) == 1 else "some"
        raise InvalidProgramError(f"expected {expected} operand(s), found {len(shapes)}")
    for shape in () if op.takes_tuples else shapes:
        if not shape.dtype.bits:
            raise InvalidProgramError(f"expected an array, but an operand is {shape}")
    inferred = op.infer(shapes, inst.shape)
    if inferred != inst.shape:
        raise InvalidProgramError(f"the result is declared as {inst.shape}, but the operands give {inferred}")


def verify_attributes(op: ops.Op) -> None:
    """Checks that each attribute is of the type that its class declares."""
    tests = _attribute_tests(op.opcode)
    for name, value in vars(op).items():
        if not tests[name](value):
            raise InvalidProgramError(f"the attribute {name} cannot be {str(value)[:60]}")


@cache
def _attribute_tests(opcode: str) -> dict[str, Test]:
    return _field_tests(ops.OPS[opcode])


def _field_tests(cls: type) -> dict[str, Test]:
    return {name: _test_of(annotation) for name, annotation in typing.get_type_hints(cls).items()}


def _test_of(annotation: Any) -> Test:
    """Returns a function that tells whether a value is of the annotated type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return arguments.__contains__
    if origin in (UnionType, typing.Union):
        choices = [_test_of(choice) for choice in arguments]
        return lambda value: any(test(value) for test in choices)
    if origin is tuple and arguments[-1] is ...:
        each = _test_of(arguments[0])
        return lambda value: type(value) is tuple and all(map(each, value))
    if origin is tuple:
        return _tuple_test(tuple, [_test_of(part) for part in arguments])
    if origin is not None or annotation is Any:
        return lambda value: True
    if hasattr(annotation, "_fields"):
        return lambda value: _record_test(annotation)(value)  # on first use, since a record may hold itself
    return lambda value: type(value) is annotation


@cache
def _record_test(record: type[tuple[Any, ...]]) -> Test:
    return _tuple_test(record, list(_field_tests(record).values()))


def _tuple_test(kind: type[tuple[Any, ...]], parts: list[Test]) -> Test:
    return lambda value: (
        isinstance(value, kind) and len(value) == len(parts) and all(test(x) for test, x in zip(parts, value))
    )
