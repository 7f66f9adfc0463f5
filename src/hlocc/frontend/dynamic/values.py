"""An array that is padded to its bounds, with its sizes, and the table of what each op does to those."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hlocc.errors import UnsupportedError
from hlocc.frontend.dynamic.syntax import at_bounds
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.array import Array, full, iota, maximum, minimum, unpack, where

Sizes = Mapping[int, Array]  # by axis, for the dynamic ones. Each is an s32 scalar, from 0 to its bound


class Padded(NamedTuple):
    array: Array
    sizes: Sizes

    def size(self, axis: int) -> Array:
        return self.sizes.get(axis) or full((), self.array.dims[axis], dtypes.S32)

    def masked(self, axes: Iterable[int], fill: Array | int) -> Array:
        """The array, with `fill` in the padding of these axes."""
        sizes = {axis: self.sizes[axis] for axis in axes if axis in self.sizes}
        return where(is_real(self.array.dims, sizes), self.array, fill) if sizes else self.array

    def require_static(self, axes: Iterable[int], role: str) -> None:
        if dynamic := sorted(self.sizes.keys() & set(axes)):
            raise UnsupportedError(f"axis {dynamic[0]} has a dynamic size, which is not supported for {role}")


Result = Padded | list[Padded]
Rule = Callable[..., Result]  # takes the instruction, then its operands. At least one has a dynamic axis
RULES: dict[str, Rule] = {}


def rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes, function))
        return function

    return register


def is_real(dims: Sequence[int], sizes: Sizes) -> Array:
    """Whether each element lies outside the padding."""
    return functools.reduce(Array.__and__, (iota(dims, axis) < size for axis, size in sizes.items()))


def clamped(size: Array, bound: int) -> Array:
    return minimum(maximum(size, 0), int(bound))


def applied(inst: Instruction, operands: Iterable[Array], sizes: Sizes, op: ops.Op | None = None) -> Any:
    """The instruction on whole arrays. Its result, or each of several, has these sizes."""
    result = Array(Instruction(op or inst.op, at_bounds(inst.shape), [x.inst for x in operands]))
    return [Padded(x, sizes) for x in unpack(result)] if inst.shape.is_tuple else Padded(result, sizes)


def arrays(operands: Iterable[Padded]) -> list[Array]:
    return [x.array for x in operands]


def moved(sizes: Sizes, sources: Iterable[int], targets: Iterable[int] | None = None) -> Sizes:
    """The sizes of the axes `sources`, for the axes `targets`. By default those count from 0."""
    pairs = enumerate(sources) if targets is None else zip(targets, sources, strict=True)
    return {target: sizes[source] for target, source in pairs if source in sizes}


def merged(*several: Sizes) -> Sizes:
    """The sizes of arrays that should agree. As in XLA, a size of 1 gives way, and otherwise the smaller counts."""
    result: dict[int, Array] = {}
    for axis, size in (pair for sizes in several for pair in sizes.items()):
        if (other := result.setdefault(axis, size)).inst is not size.inst:
            least = minimum(size, other)
            result[axis] = where(least.eq(1), maximum(size, other), least)
    return result
