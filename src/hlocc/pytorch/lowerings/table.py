"""What a lowering is, and what all of them share.

A lowering takes a `Call`, then the op's own arguments with an `Array` for each tensor. It serves all of the op's
overloads. Its results are cast to the types that PyTorch inferred, so it may return them wider. To leave a case to
eager mode, it raises `UnsupportedError`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from hlocc.ir import DType, Shape, array, dtypes
from hlocc.ir.array import Array
from hlocc.pytorch.graph import Node, TensorSpec
from hlocc.pytorch.settings import Settings
from hlocc.pytorch.tensors import DTYPES, TORCH_DTYPES, shape_of

Number = bool | int | float | complex
Operand = Array | Number
Lowering = Callable[..., Array | Sequence[Array | None] | None]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
VIEWS: set[str] = set()  # the ops whose results share their first argument's memory


def lowers(names: str, *, view: bool = False) -> Callable[[L], L]:
    """Adds a function to the table under each of the names, which are in `aten` unless they say otherwise."""

    def register(lowering: L) -> L:
        for name in names.split():
            packet = name if "." in name else f"aten.{name}"
            LOWERINGS[packet] = lowering
            if view:
                VIEWS.add(packet)
        return lowering

    return register


class Check(NamedTuple):
    """The error to raise if a condition fails at run time."""

    error: type[Exception]
    message: str


@dataclass
class Effects:
    """What a module needs besides its tensors: a seed of two u32, and someone to look at its checks."""

    seed: Array
    draws: int = 0
    checks: list[tuple[Array, Check]] = field(default_factory=list)

    def all_passed(self) -> Array:
        return functools.reduce(Array.__and__, (holds for holds, _ in self.checks))


@dataclass
class Call:
    node: Node
    results: list[TensorSpec | None]
    settings: Settings
    effects: Effects
    # The memory that the first argument is a view of: its flat elements, and the offset of the first.
    storage: Callable[[], tuple[Array, int]]

    @property
    def out(self) -> Shape:
        """The shape of the first result."""
        return self.shapes[0]

    @property
    def shapes(self) -> list[Shape]:
        return [shape_of(spec) for spec in self.results if spec]

    @property
    def overload(self) -> str:
        return self.node.title.rpartition(".")[2]

    @property
    def is_on_cpu(self) -> bool:
        return all(spec.device.type == "cpu" for spec in self.results if spec)

    def require(self, holds: Array, error: type[Exception], message: str) -> None:
        """Makes the call fail unless `holds` is true everywhere."""
        if holds.size:
            place = f" at {self.node.location}" if self.node.location else ""
            check = Check(error, f"{message}, in {self.node.packet}{place}")
            self.effects.checks.append((holds.reduce("and", True, *range(holds.rank)), check))


def working_type(dtype: DType) -> DType:
    """The type that PyTorch computes in: f32 for the shorter floats."""
    return dtypes.F32 if dtype.is_float and dtype.bits < 32 else dtype


def widened(x: Array) -> Array:
    return x.astype(working_type(x.dtype))


def cast(x: Operand, dtype: DType) -> Array:
    """Converts as `Tensor.to` does."""
    if not isinstance(x, Array):
        return array.constant(x.real if isinstance(x, complex) and not dtype.is_complex else x, dtype)
    if x.dtype is dtype:
        return x
    if dtype is dtypes.PRED:
        return x.ne(0)
    if x.dtype.is_complex and not dtype.is_complex:
        x = x.real
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.astype(dtypes.S64)  # PyTorch wraps around where the IR would saturate
    return x.astype(dtype)


def common_type(first: Operand, second: Operand) -> DType:
    """PyTorch's promotion, in which numbers and tensors of rank 0 yield to larger tensors of their kind."""

    def stand_in(x: Operand) -> Any:
        if not isinstance(x, Array):
            return x
        return torch.empty((1,) * x.rank, dtype=TORCH_DTYPES[x.dtype], device="meta")

    return DTYPES[torch.result_type(stand_in(first), stand_in(second))]


def axis_of(x: Array, dim: int) -> int:
    """A `dim` argument as an axis. A tensor of rank 0 accepts 0 and -1."""
    return dim % max(x.rank, 1)


def at_least_1d(x: Array) -> Array:
    return x if x.rank else x.reshape([1])


def per_axis(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A size, stride or padding for each of `count` axes, where one number may stand for all."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * count if len(listed) == 1 else listed


def along(axis: int, part: slice | int) -> tuple[slice | int, ...]:
    """The key that indexes one axis of an `Array`."""
    return (*[slice(None)] * axis, part)


def padded(x: Array, axis: int, low: int, high: int, value: Number = 0) -> Array:
    rest = [0] * (x.rank - axis - 1)
    return x.pad([low, *rest], [high, *rest], value)


def lowest(dtype: DType) -> Number:
    """The identity of `maximum`."""
    return float("-inf") if dtype.is_float else dtype.integer_range[0]


def highest(dtype: DType) -> Number:
    """The identity of `minimum`."""
    return float("inf") if dtype.is_float else dtype.integer_range[1]
