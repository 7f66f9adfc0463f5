"""What all ops have in common, and how one is declared."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cache
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform, get_args

from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.shape import Shape

Axes = tuple[int, ...]
Shapes = Sequence[Shape]
OpClass = TypeVar("OpClass", bound="type[Op]")

ONE_OR_MORE, ANY_NUMBER = range(1, 1 << 31), range(1 << 31)  # of operands
OPS: dict[str, type["Op"]] = {}


@dataclass_transform(frozen_default=True)
def abstract(cls: OpClass) -> OpClass:
    """Makes a class of ops a frozen dataclass.

    Each method or docstring that `dataclass` generates slows the import, so it gets to make only those needed.
    """
    if inspect.get_annotations(cls) or len(cls.__bases__) > 1:
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(frozen=True, eq=False, repr=False)(cls)
    return cls


@abstract
class Op:
    """An opcode with the values of its attributes, which are the fields of its class."""

    opcode: ClassVar[str]
    arity: ClassVar[range]
    callee_fields: ClassVar[tuple[str, ...]] = ()  # the attributes that hold computations

    is_core: ClassVar[bool] = False  # it may be left after `expand`, so the back end handles it
    is_elementwise: ClassVar[bool] = False  # each element depends on those at the same index alone
    is_movement: ClassVar[bool] = False  # each element is a copy of one of an operand's
    is_layout: ClassVar[bool] = False  # a movement of one operand, whose index map the attributes fix
    is_collective: ClassVar[bool] = False  # it exchanges data with other devices
    is_sealed: ClassVar[bool] = False  # what it calls is final, and passes do not see it
    takes_tuples: ClassVar[bool] = False  # its operands may be tuples or tokens

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        """Returns the result's shape, or raises InvalidProgramError. Only ops such as `reshape` read `declared`."""
        raise NotImplementedError

    def flops(self, inst: Instruction) -> int:
        """Counts floating-point operations: two for a multiply-add, and one for any other."""
        return 0

    @property
    def factor_type(self) -> DType | None:
        """The type in which a kernel's matrix products are multiplied, if it has any."""
        return None

    @property
    def is_effectful(self) -> bool:
        """Whether it must run even if its result is unused, and so cannot be merged with an equal op."""
        return False

    def called(self) -> list[Computation]:
        callees: list[Computation] = []
        for name in self.callee_fields:
            if value := getattr(self, name):
                callees += value if isinstance(value, tuple) else (value,)
        return callees

    def map_called(self, function: Callable[[Computation], Computation]) -> Self:
        """Returns this op with `function` applied to each computation that it calls."""
        changes: dict[str, Any] = {
            name: tuple(map(function, x)) if isinstance(x, tuple) else function(x)
            for name in self.callee_fields
            if (x := getattr(self, name))
        }
        return replace(self, **changes) if changes else self

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.opcode, *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in vars(self).items())})"

    def __reduce__(self) -> tuple[Callable[..., "Op"], tuple[str, dict[str, Any]]]:
        return _restored, (self.opcode, vars(self))


def _restored(opcode: str, attributes: dict[str, Any]) -> Op:
    return OPS[opcode](**attributes)


@abstract
class Effectful(Op):
    """An op that says in an attribute whether it has a side effect."""

    _: KW_ONLY
    has_side_effect: bool = False

    @property
    def is_effectful(self) -> bool:
        return self.has_side_effect


@abstract
class Combining(Op):
    """An op that applies a computation of scalars."""

    _: KW_ONLY
    to_apply: Computation


class InternalOp(Op):
    """An op that a pass makes for one kernel or library call."""

    is_core = True

    def decompose(self, inst: Instruction) -> Instruction:
        """Returns the same value from plain HLO on the operands of `inst`. This is the op's meaning."""
        raise NotImplementedError


@dataclass_transform(frozen_default=True)
def define(opcode: str, arity: int | range, *, core: bool = False) -> Callable[[OpClass], OpClass]:
    """Makes a subclass of `Op` a frozen dataclass, and enters it in `OPS`."""

    def register(cls: OpClass) -> OpClass:
        assert opcode not in OPS, f"{opcode} is declared twice"
        OPS[opcode], cls.opcode, cls.is_core = abstract(cls), opcode, core or cls.is_core
        cls.arity = range(arity, arity + 1) if isinstance(arity, int) else arity
        cls.callee_fields = tuple(f.name for f in fields(cls) if Computation in (f.type, *get_args(f.type)))
        return cls

    return register


@cache
def plain(opcode: str) -> Op:
    """Returns the op of this name, which must need no attributes."""
    return OPS[opcode]()
