"""Instructions, computations and modules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from hlocc.ir.dtypes import BY_NUMPY, DType
from hlocc.ir.dynamic_axes import DynamicAxes
from hlocc.ir.shape import Shape
from hlocc.ir.sharding import Signature, Tilings

if TYPE_CHECKING:
    from hlocc.ir.ops import Op

OpKind = TypeVar("OpKind", bound="Op")


class Location(NamedTuple):
    """Where an instruction came from: the user's source if the input says so, else the input itself."""

    file: str
    line: int
    column: int = 0
    op_name: str = ""  # the framework's, after its scopes, as in `jit(step)/encoder/dot_general`

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.column else f"{self.file}:{self.line}"

    def called_from(self, call: "Location | None") -> "Location":
        """Completes the name of an op in a shared function, which JAX gives without the scopes of the call."""
        if not (call and call.op_name) or self.op_name.partition("/")[0] == call.op_name.partition("/")[0]:
            return self
        return self._replace(op_name=f"{call.op_name}/{self.op_name}".rstrip("/"))


def is_library_file(path: str) -> bool:
    """Whether a source file belongs to an installed package, and so says less than the line that called it."""
    return "/site-packages/" in path or "/dist-packages/" in path


class Literal:
    """An array that compares and hashes by its bits, so that -0 is not 0 and a NaN equals itself."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: Any) -> None:
        self.array: np.ndarray = np.asarray(array, order="C")
        self._hash: int | None = None

    @property
    def shape(self) -> Shape:
        return Shape(BY_NUMPY[self.array.dtype], self.array.shape)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.array.tobytes())
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Literal)
            and self.shape == other.shape
            and self.array.tobytes() == other.array.tobytes()
        )


class Instruction:
    """One op applied to operands. A pass may replace `op` by another of the same opcode, but never `shape`.

    What every pass asks of the op and the shape is copied out of them, since a slot is read many times faster.
    """

    __slots__ = ("dims", "dtype", "location", "may_call", "name", "op", "opcode", "operands", "shape")

    def __init__(
        self,
        op: "Op",
        shape: Shape,
        operands: Sequence["Instruction"] = (),
        name: str = "",
        location: Location | None = None,
    ) -> None:
        self.op = op
        self.opcode = op.opcode
        self.may_call = op.callee_fields != ()
        self.shape = shape
        self.dtype: DType = shape.dtype
        self.dims: tuple[int, ...] = shape.dims
        self.operands = tuple(operands)
        self.name = name
        self.location = location

    def op_as(self, kind: type[OpKind]) -> OpKind:
        """Returns the op, which the caller knows to be of this class."""
        assert isinstance(self.op, kind), f"{self} is not a {kind.__name__}"
        return self.op

    def with_operands(self, operands: Sequence["Instruction"], shape: Shape | None = None) -> "Instruction":
        """Returns a copy with the same name and location, and by default the same shape."""
        return Instruction(self.op, shape or self.shape, operands, self.name, self.location)

    def called(self) -> list["Computation"]:
        return self.op.called() if self.may_call else []

    def has_side_effect(self) -> bool:
        return self.op.is_effectful

    def __repr__(self) -> str:
        return f"<{self.name} = {self.shape} {self.opcode}>"


class Census:
    """What one pass after another asks of the same list of instructions."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions
        self.opcodes = {inst.opcode for inst in instructions}
        self.callers = [inst for inst in instructions if inst.may_call]
        self.live_wiring: object = None  # as `remove_dead` last left it
        self._calling: list[Op] = []
        self._callees: dict[bool, list[Computation]] = {}

    def callees(self, *, sealed: bool) -> list["Computation"]:
        """They are found again if a pass has given a caller another op."""
        if (calling := [inst.op for inst in self.callers]) != self._calling:
            self._calling, self._callees = calling, {}
        if sealed not in self._callees:
            ops = {id(op): op for op in calling if sealed or not op.is_sealed}
            self._callees[sealed] = [callee for op in ops.values() for callee in op.called()]
        return self._callees[sealed]


@dataclass(eq=False, repr=False)
class Computation:
    """`instructions` is in topological order, and holds the parameters and the root.

    A pass that changes which they are assigns a new list, and leaves the old one as it is.
    """

    name: str
    parameters: list[Instruction]
    root: Instruction
    instructions: list[Instruction]
    _census: Census | None = field(default=None, init=False)

    @staticmethod
    def of(name: str, parameters: Sequence[Instruction], root: Instruction) -> "Computation":
        """Returns the computation of `root` and all that it depends on."""
        return Computation(name, list(parameters), root, post_order([*parameters, root]))

    @property
    def census(self) -> Census:
        if self._census is None or self._census.instructions is not self.instructions:
            self._census = Census(self.instructions)
        return self._census

    def has(self, *opcodes: str) -> bool:
        """Whether any instruction has one of these opcodes."""
        return not self.census.opcodes.isdisjoint(opcodes)

    @property
    def results(self) -> tuple[Instruction, ...]:
        """The operands of a root `tuple`, or else the root alone."""
        return self.root.operands if self.root.opcode == "tuple" else (self.root,)

    def __repr__(self) -> str:
        return f"<computation {self.name}>"


@dataclass(eq=False)
class Module:
    name: str
    entry: Computation
    # The flat parameters whose memory the program may take, each with the flat result that reuses it.
    donations: dict[int, int] = field(default_factory=dict)
    replicas: int = 1
    partitions: int = 1
    # Of a module on whole arrays that has yet to be partitioned.
    shardings: Signature | None = None
    # Of one that has been: how its arrays are cut, and by name, why each collective was added.
    tilings: Tilings | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    dynamic_axes: DynamicAxes = field(default_factory=DynamicAxes)
    # The flat parameters that the caller has no more use for, so that temporary values may overwrite them.
    expendable: frozenset[int] = frozenset()
    # What passes did or could not do, for `hlocc inspect`.
    notes: list[tuple[Location | None, str]] = field(default_factory=list)

    def has(self, *opcodes: str) -> bool:
        """Whether any instruction of `computations` has one of these opcodes."""
        return any(computation.has(*opcodes) for computation in self.computations())

    def computations(self, *, sealed: bool = False) -> list[Computation]:
        """Returns the computations that the entry reaches, callees first. `sealed` adds those within sealed ops."""
        order: list[Computation] = []
        seen = {self.entry}
        stack = [(self.entry, callees_of(self.entry, sealed=sealed))]
        while stack:
            callee = next(stack[-1][1], None)
            if callee is None:
                order.append(stack.pop()[0])
            elif callee not in seen:
                seen.add(callee)
                stack.append((callee, callees_of(callee, sealed=sealed)))
        return order


def callees_of(computation: Computation, *, sealed: bool = False) -> Iterator[Computation]:
    """Returns the computations that the instructions call, some of them more than once."""
    return iter(computation.census.callees(sealed=sealed))


def post_order(roots: Iterable[Instruction]) -> list[Instruction]:
    """Returns the roots and all that they depend on, operands first."""
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        if seen.issuperset(root.operands):
            order.append(root)
            continue
        stack = [(root, iter(root.operands))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in seen:
                    seen.add(operand)
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                order.append(stack.pop()[0])
    return order


Users = dict[Instruction, list[Instruction]]


def users_of(computation: Computation) -> Users:
    """Returns the distinct users of each instruction, in program order."""
    users: Users = {inst: [] for inst in computation.instructions}
    for inst in computation.instructions:
        for operand in inst.operands:
            found = users[operand]
            if not found or found[-1] is not inst:
                found.append(inst)
    return users
