"""NumPy-like notation for building instructions, so that an expansion or a front end's lowering reads as its formula.

def softmax(x: Array) -> Array:
    e = exp(x - x.reduce("maximum", -np.inf, -1, keepdims=True))
    return e / e.sum(-1, keepdims=True)

module = Module("softmax", trace("main", [Shape(F32, (8, 128))], softmax))
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.ir import Computation, DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.shape import other_axes

Operand = Any  # an Array, or a Python number that takes the other operands' type


def _binary(opcode: str, swapped: bool = False) -> Callable[["Array", Operand], "Array"]:
    return lambda x, y: apply(opcode, y, x) if swapped else apply(opcode, x, y)


def _comparison(direction: ops.Direction) -> Callable[["Array", Operand], "Array"]:
    return lambda x, y: apply(ops.Compare(direction), x, y)


class Array:
    """An instruction with operators, which broadcast as NumPy's do. `>>` is the logical shift."""

    __array_ufunc__ = None  # NumPy scalars on the left defer to the operators below

    def __init__(self, inst: Instruction) -> None:
        self.inst = inst
        self.dtype, self.dims = inst.dtype, inst.dims
        self.rank, self.size = inst.shape.rank, inst.shape.size

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __mod__, __pow__ = _binary("remainder"), _binary("power")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift-left"), _binary("shift-right-logical")
    __lt__, __le__, __gt__, __ge__ = (_comparison(direction) for direction in ("LT", "LE", "GT", "GE"))
    eq, ne = _comparison("EQ"), _comparison("NE")

    def __neg__(self) -> "Array":
        return apply("negate", self)

    def __invert__(self) -> "Array":
        return apply("not", self)

    def __abs__(self) -> "Array":
        return apply("abs", self)

    def __getitem__(self, key: Any) -> "Array":
        """Indexes by integers, forward slices, None and one ellipsis."""
        parts = list(key) if isinstance(key, tuple) else [key]
        at = parts.index(...) if ... in parts else len(parts)
        parts[at : at + 1] = [slice(None)] * (self.rank - sum(p not in (None, ...) for p in parts))
        ranges, dims, sizes = [], [], iter(self.dims)
        for part in parts:
            chosen = range(1) if part is None else range(next(sizes))[part]
            if part is not None:
                ranges.append(range(chosen, chosen + 1) if isinstance(chosen, int) else chosen or range(0))
            dims += [] if isinstance(chosen, int) else [len(chosen)]
        if tuple(map(len, ranges)) == self.dims:
            return self.reshape(dims)
        starts, limits, strides = zip(*((r.start, r.stop, r.step) for r in ranges))
        return make(ops.Slice(starts, limits, strides), self).reshape(dims)

    def astype(self, dtype: DType) -> "Array":
        return Array(build.convert(self.inst, dtype))

    def view(self, dtype: DType) -> "Array":
        return self if dtype is self.dtype else make("reinterpret", self, shape=Shape(dtype))

    def bits(self) -> "Array":
        return self.view(dtypes.unsigned(8 * self.dtype.itemsize))

    def reshape(self, dims: Sequence[int]) -> "Array":
        return Array(build.reshape(self.inst, dims))

    def flip(self, *axes: int) -> "Array":
        return make(ops.Reverse(tuple(axis % self.rank for axis in axes)), self)

    def flatten(self) -> "Array":
        return self.reshape([self.size])

    def transpose(self, order: Sequence[int]) -> "Array":
        return Array(build.transpose(self.inst, order))

    def move_axis(self, axis: int, place: int) -> "Array":
        order = list(other_axes(self.rank, [axis % self.rank]))
        order.insert(place % self.rank, axis % self.rank)
        return self.transpose(order)

    def broadcast(self, dims: Sequence[int], axes: Sequence[int] | None = None) -> "Array":
        """Repeats the array to fill `dims`. `axes` are where this array's own go: by default, last."""
        axes = range(len(dims) - self.rank, len(dims)) if axes is None else axes
        kept = [axis for axis, size in zip(axes, self.dims) if size == dims[axis]]
        return Array(build.broadcast(build.reshape(self.inst, [dims[axis] for axis in kept]), dims, kept))

    def pad(self, low: Sequence[int], high: Sequence[int], value: Any = 0) -> "Array":
        """Pads the last `len(low)` axes. Negative amounts crop."""
        if not any((*low, *high)):
            return self
        rest, fill = (0,) * (self.rank - len(low)), full((), value, self.dtype)
        return make(ops.Pad((*rest, *low), (*rest, *high), (0,) * self.rank), self, fill)

    def reduce(self, opcode: str, start: Any, *axes: int, keepdims: bool = False) -> "Array":
        axes = tuple(sorted(axis % self.rank for axis in axes))
        combiner = build.combiner(opcode, self.dtype)
        total = make(ops.Reduce(axes, to_apply=combiner), self, full((), start, self.dtype))
        return total.reshape([1 if a in axes else n for a, n in enumerate(self.dims)]) if keepdims else total

    def sum(self, *axes: int, keepdims: bool = False) -> "Array":
        return self.reduce("add", 0, *axes, keepdims=keepdims)

    def cumsum(self, axis: int) -> "Array":
        running = ops.Scan(axis % self.rank, to_apply=build.combiner("add", self.dtype))
        return make(running, self, full((), 0, self.dtype))

    def _corner(self, axis: int, start: "Array") -> list["Array"]:
        return [start if a == axis % self.rank else full((), 0, start.dtype) for a in range(self.rank)]

    def at(self, axis: int, start: "Array") -> "Array":
        """Returns the slice of thickness one at a position that is known only at run time."""
        sizes = tuple(1 if a == axis % self.rank else n for a, n in enumerate(self.dims))
        return make(ops.DynamicSlice(sizes), self, *self._corner(axis, start))

    def updated(self, axis: int, start: "Array", update: "Array") -> "Array":
        return make("dynamic-update-slice", self, update, *self._corner(axis, start))

    def take(self, positions: "Array", axis: int = 0) -> "Array":
        """Gathers as `numpy.take` does, with positions clamped."""
        axis %= self.rank
        return make(
            ops.Gather(
                tuple(1 if a == axis else n for a, n in enumerate(self.dims)),
                offset_dims=other_axes(self.rank - 1 + positions.rank, range(axis, axis + positions.rank)),
                collapsed_slice_dims=(axis,),
                start_index_map=(axis,),
                index_vector_dim=positions.rank,
            ),
            self,
            positions,
        )

    def put(
        self,
        positions: "Array",
        rows: "Array",
        combiner: Computation | str | None = None,
        unique: bool = False,
    ) -> "Array":
        """Returns a copy with `rows` at these positions of the first axis. Those out of range are dropped.

        `combiner`, or the op that it names, joins the old and the new elements. Without one, the new ones stay.
        """
        if combiner is None:
            combiner = trace("set", [Shape(self.dtype)] * 2, lambda _, new: new)
        scatter = ops.Scatter(
            update_window_dims=tuple(range(positions.rank, rows.rank)),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=positions.rank,
            unique_indices=unique,
            to_apply=build.combiner(combiner, self.dtype) if isinstance(combiner, str) else combiner,
        )
        return make(scatter, self, positions, rows)

    def placed(self, positions: "Array", shape: Shape, combiner: str | None = None) -> "Array":
        """Returns an array of `shape` with these elements at the row-major `positions`, and zeros elsewhere."""
        zeros = full([shape.size], 0, shape.dtype)
        return zeros.put(positions, self.astype(shape.dtype), combiner).reshape(shape.dims)

    @property
    def real(self) -> "Array":
        return apply("real", self) if self.dtype.is_complex else self

    @property
    def imag(self) -> "Array":
        return apply("imag", self) if self.dtype.is_complex else full(self.dims, 0, self.dtype)

    def conj(self) -> "Array":
        return apply("complex", self.real, -self.imag) if self.dtype.is_complex else self

    @property
    def mT(self) -> "Array":
        return self.move_axis(-1, -2)

    def __matmul__(self, other: "Array") -> "Array":
        """Multiplies matrices at full precision. Leading axes are the batch, which a matrix on the right may lack."""
        batch = tuple(range(other.rank - 2))
        return make(
            ops.Dot(
                lhs_batch_dims=batch,
                rhs_batch_dims=batch,
                lhs_contracting_dims=(self.rank - 1,),
                rhs_contracting_dims=(other.rank - 2,),
                precision="highest",
            ),
            self,
            other,
            shape=Shape(self.dtype),
        )


def make(op: ops.Op | str, *operands: Array, shape: Shape = build.UNDECLARED) -> Array:
    return Array(build.make(op, *(x.inst for x in operands), shape=shape))


def trace(name: str, shapes: Sequence[Shape], function: Callable[..., Array]) -> Computation:
    """Returns the computation that `function` builds from parameters of these shapes."""
    return build.trace(name, shapes, lambda *parameters: function(*map(Array, parameters)).inst)


def operands_of(inst: Instruction) -> list[Array]:
    return [Array(operand) for operand in inst.operands]


def pack(values: Sequence[Array]) -> Array:
    return make("tuple", *values)


def pack_like(original: Instruction, values: Sequence[Array]) -> Array:
    return pack(values) if original.shape.is_tuple else values[0]


def unpack(x: Array) -> list[Array]:
    return [Array(part) for part in build.unpack(x.inst)]


def constant(values: Any, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return Array(build.constant(np.asarray(values).astype(dtype.numpy)))


def full(dims: Sequence[int], value: Any, dtype: DType) -> Array:
    return constant(value, dtype).broadcast(dims)


def index_type(size: int) -> DType:
    return dtypes.S32 if size < 2**31 else dtypes.S64


def iota(dims: Sequence[int], axis: int = 0, dtype: DType = dtypes.S32) -> Array:
    return Array(build.iota(Shape(dtype, tuple(dims)), axis % len(dims)))


def _matched(operands: Sequence[Operand], dims: tuple[int, ...] = ()) -> list[Array]:
    arrays = [x for x in operands if isinstance(x, Array)]
    for x in arrays:
        if x.dims != dims:
            rank = max(len(dims), x.rank)
            pairs = zip((1,) * (rank - len(dims)) + dims, (1,) * (rank - x.rank) + x.dims)
            dims = tuple(other if size == 1 else size for size, other in pairs)
    return [x.broadcast(dims) if isinstance(x, Array) else full(dims, x, arrays[0].dtype) for x in operands]


def apply(op: ops.Op | str, *operands: Operand) -> Array:
    """Applies an elementwise op to operands that are broadcast against each other."""
    return make(op, *_matched(operands))


def where(holds: Array, then: Operand, otherwise: Operand) -> Array:
    values = _matched([then, otherwise], holds.dims)
    return make("select", holds.broadcast(values[0].dims), *values)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    return make(ops.Concatenate(axis % parts[0].rank), *parts)


def stack(parts: Sequence[Array]) -> Array:
    """Joins arrays along a new last axis."""
    return concatenate([part[..., None] for part in parts], -1)


def while_loop(
    condition: Callable[..., Array], body: Callable[..., Sequence[Array]], state: Sequence[Array]
) -> list[Array]:
    """Returns the state once `condition` fails. The functions cannot close over other arrays."""
    shapes = [x.inst.shape for x in state]
    loop = ops.Loop(trace("condition", shapes, condition), trace("body", shapes, lambda *xs: pack(body(*xs))))
    return unpack(make(loop, *state))


def for_loop(count: int, body: Callable[..., Sequence[Array]], state: Sequence[Array]) -> list[Array]:
    """Returns the state after `count` steps. `body` takes the counter and the state."""
    start = full((), 0, index_type(count))
    return while_loop(lambda i, *_: i < count, lambda i, *xs: [i + 1, *body(i, *xs)], [start, *state])[1:]


def _function(opcode: str) -> Callable[..., Array]:
    return lambda *operands: apply(opcode, *operands)


exp, expm1 = _function("exponential"), _function("exponential-minus-one")
log, log1p = _function("log"), _function("log-plus-one")
sin, cos, atan2 = _function("sine"), _function("cosine"), _function("atan2")
sinh, cosh = _function("sinh"), _function("cosh")
sqrt, rsqrt, floor = _function("sqrt"), _function("rsqrt"), _function("floor")
minimum, maximum = _function("minimum"), _function("maximum")
is_finite, complex_ = _function("is-finite"), _function("complex")


def is_nan(x: Array) -> Array:
    return x.ne(x)


def is_inf(x: Array) -> Array:
    return abs(x).eq(np.inf)


def copysign(x: Array, sign: Array) -> Array:
    return (abs(x).bits() | (sign.bits() & (1 << x.dtype.bits - 1))).view(x.dtype)
