"""Seeded random programs whose results are exact, so that any difference from the interpreter is a bug.

Integers wrap. Floats hold small whole numbers: each has a bound on its magnitude, and is clamped before any
op whose result its type could no longer hold exactly, in whatever order that op is computed.
"""

import math
import random
from typing import NamedTuple

import numpy as np
import random_products
import random_scans

from hlocc.ir import Computation, Module, Shape, build, dtypes, ops
from hlocc.ir.attributes import WindowDim
from hlocc.ir.build import make
from hlocc.ir.shape import other_axes

EXACT_UP_TO = {dtypes.BF16: 2**8, dtypes.F16: 2**11, dtypes.F32: 2**24, dtypes.F64: 2**53}
INTEGERS = [dtypes.S32, dtypes.S32, dtypes.U8, dtypes.S8, dtypes.U16, dtypes.U32, dtypes.S64]
TYPES = [dtypes.F32, dtypes.F32, dtypes.F32, *EXACT_UP_TO, *INTEGERS]
SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 31, 32, 33, 64, 65, 96, 128]
LONG_SIZES = [256, 300, 512, 1000, 1024, 2052, 4096, 9001, 40_000]
SMALL = 7  # the magnitude of arguments, constants and clamped values
MAX_ELEMENTS = 150_000


class Case(NamedTuple):
    module: Module
    arguments: list[np.ndarray]


def random_case(seed, only=(), steps=None):
    scope = Scope(random.Random(seed))
    rng = scope.rng
    scope.sizes = rng.sample(SIZES, 3) + rng.sample(LONG_SIZES, rng.random() < 0.4) * 2
    scope.types = rng.sample(TYPES, 2)
    scope.ops = rng.sample(OPS, rng.randint(3, 10)) + [Scope.binary] * 2  # a few, so that they meet
    scope.ops = [getattr(Scope, name) for name in only] or scope.ops
    dims = scope.new_dims()
    for _ in range(rng.randint(1, 2)):
        scope.pool.append(scope.leaf(Shape(rng.choice(scope.types), dims)))
    scope.grow(steps or rng.randint(3, 16))
    results = [scope.pool[-1], *(scope.pick() for _ in range(rng.randint(0, 4)))]
    module = Module("random", Computation.of("main", scope.parameters, build.pack(results)))
    for number, parameter in enumerate(scope.parameters):
        takers = [
            n
            for n, x in enumerate(results)
            if x.shape == parameter.shape and n not in module.donations.values()
        ]
        if takers and rng.random() < 0.5:
            module.donations[number] = rng.choice(takers)
    return Case(module, [scope.array(parameter.shape) for parameter in scope.parameters])


class Scope:
    """The values of one computation. Each op takes one of them, and finds or makes its other operands."""

    def __init__(self, rng, outer=None):
        self.rng, self.pool, self.parameters = rng, [], []
        self.depth, self.bounds = (outer.depth + 1, outer.bounds) if outer else (0, {})
        self.sizes, self.types, self.ops = (outer.sizes, outer.types, outer.ops) if outer else ([], [], [])

    def grow(self, count):
        for _ in range(count):
            x = self.pick()
            if (result := self.rng.choice(self.ops)(self, x)) is not None:
                parts = build.unpack(result)
                for part in parts:
                    self.bounds.setdefault(part, self.bound(x))
                self.pool += [part for part in parts if part.shape.size <= MAX_ELEMENTS]

    # Operands

    def pick(self):
        return self.pool[-1] if self.rng.random() < 0.5 else self.rng.choice(self.pool)

    def bound(self, x):
        return self.bounds.get(x, SMALL) if x.dtype.is_float else SMALL

    def bounded(self, x, *sources):
        self.bounds[x] = max(map(self.bound, sources))
        return x

    def new_dims(self):
        while (
            math.prod(dims := self.rng.choices(self.sizes, k=self.rng.choice([1, 2, 2, 2, 3, 3, 4])))
            > MAX_ELEMENTS
        ):
            pass
        return tuple(dims)

    def array(self, shape):
        numbers = np.random.default_rng(self.rng.getrandbits(32)).integers(-SMALL, SMALL + 1, shape.dims)
        return np.asarray(numbers).astype(shape.dtype.numpy)

    def leaf(self, shape):
        if self.depth or (self.pool and self.rng.random() < 0.2):
            if shape.dims and shape.dtype.is_integer and self.rng.random() < 0.5:
                return build.convert(build.iota(Shape(dtypes.S32, shape.dims), self.axis(shape)), shape.dtype)
            axes = self.some_axes(shape)[:1] if shape.size > 100 else range(shape.rank)
            constant = build.constant(self.array(Shape(shape.dtype, tuple(shape.dims[a] for a in axes))))
            return build.broadcast(constant, shape.dims, axes)
        self.parameters.append(build.parameter(len(self.parameters), shape))
        return self.parameters[-1]

    def operand(self, dtype, dims):
        """A value of this shape, made from an earlier one where possible."""
        shape, rng = Shape(dtype, tuple(dims)), self.rng
        for x in rng.sample(self.pool, len(self.pool)) if rng.random() < 0.85 else ():
            if (fitted := self.fitted(x, shape.dims)) is not None:
                return self.converted(self.bounded(fitted, x), dtype)
        return self.leaf(shape)

    def fitted(self, x, dims):
        rng = self.rng
        if x.dims == dims and rng.random() < 0.85:
            return x
        free, axes = rng.sample(range(len(dims)), len(dims)), []
        for size in x.dims:
            axes += [axis for axis in free if dims[axis] == size and axis not in axes][:1]
        if len(axes) == len(x.dims):
            order = sorted(range(len(axes)), key=axes.__getitem__)
            return build.broadcast(build.transpose(x, order), dims, sorted(axes))
        if x.shape.size == math.prod(dims):
            return build.reshape(x, dims)
        if len(x.dims) == len(dims) and all(have >= want for have, want in zip(x.dims, dims)):
            starts = [rng.randint(0, have - want) for have, want in zip(x.dims, dims)]
            return build.slice_(x, starts, [start + size for start, size in zip(starts, dims)])
        return None

    def index(self, dims=()):
        return self.operand(self.rng.choice(INTEGERS), dims)

    def axis(self, x):
        return self.rng.randrange(len(x.dims))

    def some_axes(self, x):
        return [axis for axis in range(len(x.dims)) if self.rng.random() < 0.5]

    def part(self, size):
        return size if self.rng.random() < 0.5 else self.rng.randint(min(size, 1), size)

    def small(self, x):
        if self.bound(x) <= SMALL:
            return x
        return make(
            "clamp", *(x if n is None else build.full(Shape(x.dtype), n) for n in (-SMALL, None, SMALL))
        )

    def converted(self, x, dtype):
        if x.dtype is dtype:
            return x
        if not dtype.is_float:
            return build.convert(x, dtype)
        if x.dtype.is_integer:
            return build.convert(make("and", x, build.full(x.shape, SMALL)), dtype)
        x = x if self.bound(x) <= EXACT_UP_TO[dtype] else self.small(x)
        return self.bounded(build.convert(x, dtype), x)

    def summable(self, x, terms):
        """`x` such that a sum of this many of its elements is exact, and the bound of that sum."""
        if x.dtype.is_float and self.bound(x) * terms > EXACT_UP_TO[x.dtype]:
            x = self.small(x)
            x = x if SMALL * terms <= EXACT_UP_TO[x.dtype] else build.convert(x, dtypes.F32)
        return x, max(self.bound(x), SMALL) * max(terms, 1)

    def folded(self, opcode, x, terms, **attrs):
        """A reduction, window or scan. Its initial value is neutral, since it may be used any number of times."""
        combiner = self.rng.choice(
            ["add", "add", "maximum", "minimum", *(["xor", "multiply"] * x.dtype.is_integer)]
        )
        x, bound = self.summable(x, terms) if combiner == "add" else (x, self.bound(x))
        low, high = (-np.inf, np.inf) if x.dtype.is_float else x.dtype.integer_range
        neutral = build.full(
            Shape(x.dtype), {"maximum": low, "minimum": high, "multiply": 1}.get(combiner, 0)
        )
        result = make(ops.OPS[opcode](to_apply=build.combiner(combiner, x.dtype), **attrs), x, neutral)
        may_be_infinite = combiner != "add" and (opcode == "reduce-window" or not terms)
        self.bounds[result] = math.inf if may_be_infinite else bound
        return self.small(result) if may_be_infinite else result

    # Elementwise

    def binary(self, x, y=None):
        y = y or self.operand(x.dtype, x.dims)
        opcodes = ["add", "add", "subtract", "multiply", "maximum", "minimum"]
        if x.dtype.is_integer:
            opcodes += ["add", "xor", "or", "divide", "remainder", "shift-left", "shift-right-arithmetic"]
        opcode = self.rng.choice(opcodes)
        grown = math.prod if opcode == "multiply" else sum
        if grown(map(self.bound, (x, y))) > EXACT_UP_TO.get(x.dtype, math.inf):
            x, y = self.small(x), self.small(y)
        result = make(opcode, *self.rng.sample([x, y], 2))
        self.bounds[result] = grown(map(self.bound, (x, y)))
        return result

    def unary(self, x):
        return make(
            self.rng.choice(["negate", "abs"] if x.dtype.kind != "unsigned" else ["not", "popcnt"]), x
        )

    def convert(self, x):
        return self.converted(x, self.rng.choice(TYPES))

    def select(self, x):
        dtype, other = self.rng.choice(self.types), self.operand(x.dtype, x.dims)
        test = build.compare(
            self.rng.choice(["LT", "GE", "NE"]), *(self.operand(dtype, x.dims) for _ in range(2))
        )
        return self.bounded(make("select", test, x, other), x, other)

    # Moving

    def transpose(self, x):
        return build.transpose(x, self.rng.sample(range(len(x.dims)), len(x.dims)))

    def reverse(self, x):
        return make(ops.Reverse(tuple(self.some_axes(x))), x)

    def reshape(self, x):
        dims, rest = [], x.shape.size
        for _ in range(self.rng.randint(0, 3)):
            dims.append(self.rng.choice([n for n in (*self.sizes, 1, 2, 3) if rest % n == 0]))
            rest //= dims[-1]
        return build.reshape(x, self.rng.sample([*dims, rest], len(dims) + 1))

    def broadcast(self, x):
        axis, rank = self.rng.randint(0, len(x.dims)), len(x.dims) + 1
        dims = (*x.dims[:axis], self.rng.choice(self.sizes), *x.dims[axis:])
        return build.broadcast(x, dims, other_axes(rank, [axis])) if rank <= 4 else None

    def slice(self, x):
        sizes = [self.part(size) * (self.rng.random() > 0.01) for size in x.dims]
        starts = tuple(self.rng.randint(0, whole - size) for whole, size in zip(x.dims, sizes))
        strides = tuple(self.rng.choice([1, 1, 1, 2, 3]) for _ in sizes)
        return make(ops.Slice(starts, tuple(map(sum, zip(starts, sizes))), strides), x)

    def pad(self, x):
        low, high = (
            tuple(self.rng.choice([0, self.rng.randint(-min(n // 2, 4), 4)]) for n in x.dims)
            for _ in range(2)
        )
        interior, value = tuple(self.rng.choice([0, 0, 0, 1, 2]) for _ in x.dims), self.operand(x.dtype, ())
        return self.bounded(make(ops.Pad(low, high, interior), x, value), x, value)

    def shift(self, x):
        """The step of a stencil, which must not be done in place."""
        low = tuple(self.rng.randint(-1, 1) * (size > 1) for size in x.dims)
        edges = {"low": low, "high": tuple(-n for n in low), "interior": (0,) * len(low)}
        return self.binary(x, self.bounded(make(ops.Pad(**edges), x, build.full(Shape(x.dtype), 1)), x))

    def concatenate(self, x):
        if not x.dims:
            return None
        axis, pieces = self.axis(x), [x]
        for _ in range(self.rng.randint(1, 3)):
            pieces.append(
                self.operand(x.dtype, [self.part(n) if a == axis else n for a, n in enumerate(x.dims)])
            )
        return self.bounded(make(ops.Concatenate(axis), *self.rng.sample(pieces, len(pieces))), *pieces)

    def stack(self, x):
        """Equal pieces, as the x, y and z of a vector, some of which come from its own fields."""
        axis, pieces = self.rng.choice([len(x.dims), self.rng.randint(0, len(x.dims))]), [x]
        pieces += [self.binary(self.rng.choice(pieces)) for _ in range(self.rng.randint(1, 4))]
        dims = (*x.dims[:axis], 1, *x.dims[axis:])
        stacked = make(ops.Concatenate(axis), *(build.reshape(p, dims) for p in pieces))
        return self.bounded(stacked, *pieces) if len(dims) <= 4 else None

    def pairs(self, x):
        """A reduction over all pairs of the rows of two arrays."""
        count = self.rng.choice([9, 64, 70])
        if len(x.dims) != 2 or x.shape.size * count > 4 * MAX_ELEMENTS:
            return None
        dims, other = (x.dims[0], count, x.dims[1]), self.small(self.operand(x.dtype, (count, x.dims[1])))
        spread = build.broadcast(self.small(x), dims, (0, 2)), build.broadcast(other, dims, (1, 2))
        return self.reduce(self.binary(*spread), [2])

    def dynamic_slice(self, x):
        return make(ops.DynamicSlice(tuple(map(self.part, x.dims))), x, *(self.index() for _ in x.dims))

    def dynamic_update_slice(self, x):
        starts, sizes = [self.index() for _ in x.dims], tuple(map(self.part, x.dims))
        update = self.operand(x.dtype, sizes)
        if self.rng.random() < 0.5:  # from the same place, or from one that overlaps it
            source = starts if self.rng.random() < 0.5 else [self.index() for _ in x.dims]
            update = self.binary(self.bounded(make(ops.DynamicSlice(sizes), x, *source), x))
        return self.bounded(make("dynamic-update-slice", x, update, *starts), x, update)

    def guarded_write(self, x):
        """An update that happens only if a scalar says so, in either of the two ways to spell that."""
        starts, sizes = [self.index() for _ in x.dims], tuple(map(self.part, x.dims))
        update, holds = self.operand(x.dtype, sizes), build.compare("LT", *self._two_scalars())
        if self.rng.random() < 0.3:
            update = make("select", holds, update, make(ops.DynamicSlice(sizes), x, *starts))
            return self.bounded(make("dynamic-update-slice", x, update, *starts), x, update.operands[1])
        sides = self.rng.sample([make("dynamic-update-slice", x, update, *starts), x], 2)
        return self.bounded(make("select", build.broadcast(holds, x.dims, ()), *sides), x, update)

    def _two_scalars(self):
        return [self.operand(dtypes.S32, ()) for _ in range(2)]

    def barrier(self, x):
        values = [x, *(self.pick() for _ in range(self.rng.randint(0, 2)))]
        results = build.unpack(make("opt-barrier", build.pack(values) if len(values) > 1 else x))
        return build.pack([self.bounded(*pair) for pair in zip(results, values)])

    def _windows(self, x):
        """Indices for a gather or scatter, its attributes in the gather's order, and its slice sizes."""
        rng, rank = self.rng, len(x.dims)
        axes = rng.sample(range(rank), rank)
        batching = axes[:1] if rank > 1 and rng.random() < 0.3 else []
        indexed = axes[len(batching) :][: rng.randint(1, 2)]
        collapsed = sorted(axis for axis in indexed if rng.random() < 0.7)
        sizes = [1 if axis in collapsed + batching else self.part(size) for axis, size in enumerate(x.dims)]
        batch = [x.dims[axis] for axis in batching] + rng.choices(self.sizes, k=rng.choice([0, 1, 1, 1, 2]))
        if math.prod(batch) * math.prod(sizes) > MAX_ELEMENTS:
            return None
        indices = self.index(batch + [len(indexed)] * (len(indexed) > 1 or rng.random() < 0.5))
        kept = rank - len(collapsed) - len(batching)
        offsets = sorted(rng.sample(range(kept + len(batch)), kept))
        return (
            indices,
            [*map(tuple, (offsets, collapsed, indexed, batching, [0] * len(batching))), len(batch)],
            sizes,
        )

    def _gathered(self, x, indices, values, sizes):
        return make(ops.Gather(tuple(sizes), *values), x, indices)

    def gather(self, x):
        windows = x.dims and x.shape.size and self._windows(x)
        return self._gathered(x, *windows) if windows else None

    def scatter(self, x):
        if not (windows := x.dims and x.shape.size and self._windows(x)):
            return None
        (indices, values, _), combiner = windows, self.rng.choice(["add", "add", "maximum"])
        updates = self.bounded(self._gathered(x, *windows), x)
        updates = updates if self.rng.random() < 0.3 else self.operand(x.dtype, updates.dims)
        terms = math.prod(indices.dims[: values[-1]]) + 1 if combiner == "add" else 1
        (x, first), (updates, second) = self.summable(x, terms), self.summable(updates, terms)
        result = make(ops.Scatter(*values, to_apply=build.combiner(combiner, x.dtype)), x, indices, updates)
        self.bounds[result] = max(first, second)
        return result

    # Reducing

    def reduce(self, x, axes=None):
        axes = axes or self.some_axes(x) or [len(x.dims) - 1]
        return (
            self.folded("reduce", x, math.prod(x.dims[a] for a in axes), dimensions=tuple(axes))
            if x.dims
            else None
        )

    def normalize(self, x):
        """A reduction whose result goes back over its operand, as in softmax."""
        if not x.dims:
            return None
        axes = self.rng.choice([[len(x.dims) - 1], [self.axis(x)], self.some_axes(x) or [0]])
        self.pool.append(total := self.reduce(x, axes))
        spread = self.bounded(build.broadcast(total, x.dims, other_axes(len(x.dims), axes)), total)
        return self.binary(self.converted(x, spread.dtype), spread)

    def argmax(self, x):
        def better(value, index, other, other_index):
            tie = make("and", build.compare("EQ", value, other), build.compare("LT", index, other_index))
            keeps = make("or", build.compare("GT", value, other), tie)
            return build.pack(
                [make("select", keeps, value, other), make("select", keeps, index, other_index)]
            )

        if not x.dims or not x.shape.size:
            return None
        axis, scalars = self.axis(x), [Shape(x.dtype), Shape(dtypes.S32)]
        lowest = -np.inf if x.dtype.is_float else x.dtype.integer_range[0]
        operands = (
            x,
            build.iota(Shape(dtypes.S32, x.dims), axis),
            *map(build.full, scalars, (lowest, 2**31 - 1)),
        )
        return make(ops.Reduce((axis,), to_apply=build.trace("better", scalars * 2, better)), *operands)

    def reduce_window(self, x):
        window, choice = [WindowDim(1)] * len(x.dims), self.rng.choice
        for axis in self.some_axes(x)[:2]:
            edges = (choice([0, 0, 1, 2, -1]) for _ in range(2))
            window[axis] = WindowDim(
                choice([1, 2, 3, 6]), choice([1, 1, 2, 3]), *edges, choice([1, 1, 1, 2]), choice([1, 1, 2])
            )
        return (
            self.folded("reduce-window", x, math.prod(w.size for w in window), window=tuple(window))
            if x.dims
            else None
        )

    def scan(self, x):
        if not x.dims:
            return None
        axis = self.axis(x)
        return self.folded("scan", x, x.dims[axis], dimension=axis, reverse=self.rng.random() < 0.3)

    def top_k(self, x):
        """Of floats, the values alone: the indices would tell -0 from +0, which a sum may give either of."""
        if not x.dims or not x.shape.size:
            return None
        best = make(ops.TopK(self.rng.randint(1, min(x.dims[-1], 9)), largest=self.rng.random() < 0.7), x)
        return build.element(best, 0) if x.dtype.is_float else best

    def sort(self, x):
        if not x.dims:
            return None
        keys, direction = self.operand(self.rng.choice(self.types), x.dims), self.rng.choice(["LT", "GT"])
        scalars = [Shape(y.dtype) for y in (keys, keys, x, x)]
        less = build.trace("less", scalars, lambda a, b, *_: build.compare(direction, a, b))
        return build.element(make(ops.Sort(self.axis(x), to_apply=less, is_stable=True), keys, x), 1)

    def dot(self, x):
        if not x.dims or x.shape.size * (width := self.rng.choice(self.sizes)) > 20 * MAX_ELEMENTS:
            return None
        axis, *batch = self.rng.sample(range(len(x.dims)), self.rng.randint(1, min(len(x.dims), 2)))
        order = self.rng.sample(range(len(batch) + 2), len(batch) + 2)
        sizes = dict(zip(order, [width, x.dims[axis], *(x.dims[a] for a in batch)]))
        other = self.operand(x.dtype, [sizes[a] for a in sorted(sizes)])
        result = make(
            ops.Dot(
                lhs_batch_dims=tuple(batch),
                rhs_batch_dims=tuple(order[2:]),
                lhs_contracting_dims=(axis,),
                rhs_contracting_dims=(order[1],),
            ),
            self.small(x),
            self.small(other),
            shape=Shape(dtypes.F32 if x.dtype in (dtypes.BF16, dtypes.F16) else x.dtype),
        )
        self.bounds[result] = SMALL * SMALL * max(x.dims[axis], 1)
        return result

    def layer(self, x):
        """A matrix product that is large enough for a kernel, often in 16 bits, with an epilogue."""
        rng = self.rng
        m, n, k = (
            rng.choice([1, 3, 16, 33, 64]),
            rng.choice([16, 40, 128, 520]),
            rng.choice([16, 32, 72, 512]),
        )
        if x.dims and x.shape.size and x.dims[-1] >= 8 and x.shape.size * n < 20 * MAX_ELEMENTS:
            m, k = x.shape.size // x.dims[-1], x.dims[-1]
        dtype, summed = rng.choice([dtypes.BF16, dtypes.BF16, dtypes.F16, dtypes.F32]), rng.randrange(2)
        lhs = self.small(self.operand(dtype, (m, k)))
        rhs = self._weights(dtype, (n, k) if summed else (k, n), summed)
        result = make(
            ops.Dot(lhs_contracting_dims=(1,), rhs_contracting_dims=(summed,)),
            lhs,
            rhs,
            shape=Shape(dtypes.F32),
        )
        self.bounds[result] = SMALL * self.bound(rhs) * k
        if self.bounds[result] > EXACT_UP_TO[dtypes.F32]:
            return None
        for _ in range(rng.randint(0, 3)):
            self.pool.append(result)
            step = rng.choice([Scope.binary, Scope.binary, Scope.select, Scope.convert, Scope.transpose])
            result, before = step(self, result), result
            self.bounds.setdefault(result, self.bound(before))
        return result

    stacked_product = random_products.stacked_product
    ragged_product = random_products.ragged_product

    def _weights(self, dtype, dims, summed):
        """A matrix as it is, one layer of a stack, or small integers times a scale for each column."""
        choice = self.rng.random()
        if choice < 0.25 and 3 * math.prod(dims) <= MAX_ELEMENTS:
            stack, zero = self.small(self.operand(dtype, (3, *dims))), build.constant(np.int32(0))
            layer = make(ops.DynamicSlice((1, *dims)), stack, self.operand(dtypes.S32, ()), zero, zero)
            return build.reshape(layer, dims)
        if choice < 0.5:
            codes = self.leaf(Shape(dtypes.S8, dims))
            codes = (
                codes if codes.opcode == "parameter" else make("and", codes, build.full(codes.shape, SMALL))
            )
            scales = self.small(self.operand(dtype, [dims[1 - summed]]))
            result = make(
                "multiply", build.convert(codes, dtype), build.broadcast(scales, dims, [1 - summed])
            )
            self.bounds[result] = SMALL * SMALL
            return result
        return self.small(self.operand(dtype, dims))

    # Control flow

    def _callee(self, state, results):
        """A computation of a tuple like `state`. `results` picks its results, given its scope and its state."""
        inner = Scope(self.rng, self)
        parameter = build.parameter(0, state.shape)
        own = build.unpack(parameter)
        inner.pool = own[::-1]
        inner.grow(self.rng.randint(1, 6))
        return Computation.of("callee", [parameter], build.pack(results(inner, own)))

    def _next_state(self, old):
        """It stays, is updated, or takes another value of its shape, other state included."""
        choice = self.rng.random()
        if choice < 0.15:
            return old
        if choice < 0.45:
            return self.small(
                self.rng.choice([Scope.shift, Scope.dynamic_update_slice, Scope.guarded_write, Scope.binary])(
                    self, old
                )
            )
        return self.small(self.operand(old.dtype, old.dims))

    def _state(self, x):
        return [self.small(y) for y in (x, *(self.pick() for _ in range(self.rng.randint(0, 3))))]

    def loop(self, x):
        if self.depth == 2:
            return None
        one, limit = build.constant(np.int32(1)), build.constant(np.int32(self.rng.randint(0, 6)))
        if self.rng.random() < 0.4:
            limit = make("and", self.operand(dtypes.S32, ()), build.constant(np.int32(3)))
        state = build.pack([*self._state(x), limit, build.constant(np.int32(0))])
        body = self._callee(
            state, lambda inner, own: [*map(inner._next_state, own[:-2]), own[-2], make("add", own[-1], one)]
        )
        condition = build.trace(
            "condition", [state.shape], lambda s: build.compare("GT", *build.unpack(s)[-2:])
        )
        return self._small_results(make(ops.While(condition, body), state), -2)

    def lanes(self, x):
        """A loop whose state mixes along one axis at most: a scan over a batch, or a loop under `vmap`."""
        if self.depth == 2 or not 0 < x.shape.size <= MAX_ELEMENTS // 8:
            return None
        rng, zero, one = self.rng, build.constant(np.int32(0)), build.constant(np.int32(1))
        steps, axes = rng.randint(1, 19), range(len(x.dims))
        inputs, others = self.small(self.operand(x.dtype, (5, *x.dims))), [zero] * len(x.dims)
        limit = make("and", self.operand(dtypes.S32, ()), build.constant(np.int32(7)))
        limit = limit if rng.random() < 0.3 else build.constant(np.int32(steps))
        state = build.pack([self.small(x), inputs, inputs, limit, zero])

        def step(inner, own):
            value, inputs, outputs, limit, count = own
            given = make(ops.DynamicSlice((1, *x.dims)), inputs, count, *others)
            inner.pool = [count, build.reshape(given, x.dims), value]
            inner.ops = [Scope.binary, Scope.binary, Scope.select, Scope.unary, rng.choice(MIXING)]
            inner.grow(rng.randint(1, 5))
            value = inner.small(inner.binary(value))
            written = build.broadcast(value, given.dims, [axis + 1 for axis in axes])
            outputs = make("dynamic-update-slice", outputs, written, count, *others)
            return [value, inputs, outputs, limit, make("add", count, one)]

        def below(s):
            return build.compare("GT", *build.unpack(s)[-2:])

        def wishes(s):
            return build.compare("LT", build.element(s, 1), build.full(Shape(dtypes.S32, x.dims), 6))

        def some(s):
            either = build.combiner("or", dtypes.PRED)
            return make(ops.Reduce(tuple(axes), to_apply=either), wishes(s), build.constant(False))

        def masked_step(inner, own):
            inner.pool, counts = own[:], make("add", own[1], build.full(own[1].shape, 1))
            new = [inner.small(inner.binary(own[0])), counts]
            return [make("select", wishes(build.pack(own)), *pair) for pair in zip(new, own)]

        if is_masked := rng.random() < 0.25:
            counts = self.operand(dtypes.S32, x.dims)
            state = build.pack([self.small(x), make("and", counts, build.full(counts.shape, 7))])
        condition = build.trace("condition", [state.shape], some if is_masked else below)
        body = self._callee(state, masked_step if is_masked else step)
        return self._small_results(make(ops.While(condition, body), state), 3)

    def scan_weights(self, x):
        return self._of_scan(random_scans.scan_weights(self, x))

    def scan_caches(self, x):
        return self._of_scan(random_scans.scan_caches(self, x))

    def scan_positions(self, x):
        return self._of_scan(random_scans.scan_positions(self, x))

    def unrolled_caches(self, x):
        return self._of_scan(random_scans.unrolled_caches(self, x))

    def scan_pair(self, x):
        return self._of_scan(random_scans.scan_pair(self, x))

    def _of_scan(self, results):
        return results and self._small_results(build.pack(results.operands[::-1]), None)

    def conditional(self, x):
        if self.depth == 2:
            return None
        state, count = build.pack(self._state(x)), self.rng.randint(1, 3)
        branches = tuple(
            self._callee(state, lambda inner, own: [*map(inner._next_state, own)]) for _ in range(count)
        )
        selector = make("and", self.operand(dtypes.S32, ()), build.constant(np.int32(3)))
        return self._small_results(make(ops.Conditional(branches), selector, *[state] * count), None)

    def _small_results(self, inst, stop):
        results = build.unpack(inst)[:stop]
        self.bounds.update(dict.fromkeys(results, SMALL))
        return build.pack(results[::-1])


MIXING = [Scope.normalize, Scope.reverse, Scope.dynamic_update_slice, Scope.gather, Scope.convert]
OPS = [
    getattr(Scope, name)
    for name in """binary unary convert select transpose transpose reverse reshape reshape broadcast slice pad shift
    stack stack pairs lanes lanes guarded_write barrier layer layer
    concatenate dynamic_slice dynamic_update_slice dynamic_update_slice gather scatter scatter reduce reduce reduce
    normalize normalize normalize argmax reduce_window scan top_k sort dot loop loop conditional
    scan_weights scan_positions scan_caches scan_pair stacked_product ragged_product""".split()
]
