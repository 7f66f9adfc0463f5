"""Random loops over stacks, as `lax.scan` writes them, for `random_programs`. Each function is one of its ops."""

import numpy as np

from hlocc.ir import Computation, Shape, build, dtypes, ops
from hlocc.ir.build import make
from hlocc.ir.rewrite import instantiate

MAX_SLICE = 20_000  # elements


def number(value):
    return build.constant(np.int32(value))


def corner(stack, axis, index):
    return [index if a == axis else number(0) for a in range(stack.shape.rank)]


def with_size(dims, axis, size):
    return (*dims[:axis], size, *dims[axis:])


def layer_of(stack, axis, index):
    dims = stack.dims[:axis] + stack.dims[axis + 1 :]
    part = make(ops.DynamicSlice(with_size(dims, axis, 1)), stack, *corner(stack, axis, index))
    return build.reshape(part, dims)


def with_layer(stack, axis, index, value, rng=None):
    if rng and rng.random() < 0.3:  # as `.at[index].set(value)` writes it
        replace = build.trace("replace", [Shape(stack.dtype)] * 2, lambda _, new: new)
        op = ops.Scatter(tuple(range(len(value.dims))), (axis,), (axis,), to_apply=replace)
        return make(op, stack, build.reshape(index, (1,)), value)
    update = build.reshape(value, with_size(value.dims, axis, 1))
    return make("dynamic-update-slice", stack, update, *corner(stack, axis, index))


def position(rng, count, trips):
    """Mostly forwards or backwards. Otherwise it repeats slices, or runs past the end."""
    choice = rng.random()
    if choice < 0.55:
        return count
    if choice < 0.85:
        return make("subtract", number(trips - 1), count)
    return make(rng.choice(["add", "multiply", "and", "subtract"]), count, number(2))


def repeat(scope, trips, state, step):
    """The results of a counted loop. `step` gives the next state from the body's scope, the counter and the state."""
    inner, start = type(scope)(scope.rng, scope), build.pack([number(0), *state])
    parameter = build.parameter(0, start.shape)
    count, *own = build.unpack(parameter)
    inner.pool = [count]
    root = build.pack([make("add", count, number(1)), *step(inner, count, own)])
    condition = build.trace(
        "condition", [start.shape], lambda s: build.compare("LT", build.element(s, 0), number(trips))
    )
    return build.unpack(make(ops.While(condition, Computation.of("body", [parameter], root)), start))[1:]


def fits(scope, x):
    return scope.depth < 2 and 0 < x.shape.size <= MAX_SLICE and 0 < len(x.dims) <= 3


def shuffled(rng, x):
    """A transpose of `x`, and the order that undoes it."""
    order = rng.sample(range(len(x.dims)), len(x.dims))
    return build.transpose(x, order), np.argsort(order).tolist()


def prepared(scope, dtype, dims):
    """A stack that comes from layout ops, casts and arithmetic."""
    rng, choice = scope.rng, scope.rng.randrange(7)
    if choice == 0:
        order = rng.sample(range(len(dims)), len(dims))
        return build.transpose(prepared(scope, dtype, [dims[a] for a in np.argsort(order)]), order)
    if choice == 1:
        source = prepared(scope, rng.choice(scope.types), dims)
        return scope.small(scope.converted(source, dtype))
    if choice == 2:
        return scope.reverse(prepared(scope, dtype, dims))
    if choice == 3:
        starts = [rng.choice([0, 0, 1]) for _ in dims]
        source = prepared(scope, dtype, [n + start + (rng.random() < 0.2) for n, start in zip(dims, starts)])
        return build.slice_(source, starts, [start + n for start, n in zip(starts, dims)])
    if choice == 4:
        return scope.small(scope.binary(prepared(scope, dtype, dims)))
    return scope.leaf(Shape(dtype, tuple(dims))) if choice == 5 else scope.small(scope.operand(dtype, dims))


def scan_weights(scope, x):
    """A loop, at times within another, that reads slices of a prepared stack."""
    if not fits(scope, x):
        return None
    rng, trips, axis = scope.rng, scope.rng.randint(2, 5), scope.rng.randint(0, len(x.dims) - 1)

    def step(inner, count, own):
        value, stack = own
        return [inner.small(inner.binary(value, layer_of(stack, axis, position(rng, count, trips)))), stack]

    def outer_step(inner, _, own):
        return [repeat(inner, trips, own, step)[0], own[1]]

    state = [scope.small(x), prepared(scope, x.dtype, with_size(x.dims, axis, trips))]
    return build.pack(repeat(scope, trips, state, rng.choice([step, step, outer_step]))[:1])


def _updated(scope, value):
    """`value` after a few writes, some of them made in another layout. Any stage may be read as well."""
    rng, kind = scope.rng, type(scope)
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        scope.pool += [value] * (rng.random() < 0.3)
        layout, dims = rng.random(), value.dims
        if layout < 0.3:
            value, undo = shuffled(rng, value)
        elif layout < 0.5:
            value = scope.reshape(value)
        written = rng.choice([kind.scatter, kind.dynamic_update_slice, kind.guarded_write])(scope, value)
        value = written if written and written.dtype is value.dtype else value
        value = build.transpose(value, undo) if layout < 0.3 else build.reshape(value, dims)
    return value


def scan_positions(scope, x):
    """A loop that writes one line of each slice at a place from another stack, whatever earlier trips did."""
    if not fits(scope, x):
        return None
    rng, trips, axis = scope.rng, scope.rng.randint(2, 5), scope.axis(x)

    def step(inner, count, own):
        value, xs, places, ys = own
        index = position(rng, count, trips)
        old, place = layer_of(xs, 0, index), layer_of(places, 0, index if rng.random() < 0.9 else count)
        inner.pool = [place, old]
        line = inner.operand(dtypes.S32, old.dims[:axis] + old.dims[axis + 1 :])
        new = with_layer(old, axis, place, line)
        value = inner.binary(value, inner.binary(new))
        return [value, xs, places, with_layer(ys, 0, index, new if rng.random() < 0.7 else inner.binary(new))]

    xs = scope.operand(dtypes.S32, (trips, *x.dims))
    state = [scope.converted(x, dtypes.S32), xs, scope.index([trips]), build.full(xs.shape, 1)]
    return build.pack(repeat(scope, trips, state, step)[::3])


def scan_caches(scope, x):
    """A loop that updates each slice of a stack, which goes through it as xs and ys or as carried state."""
    if not fits(scope, x):
        return None
    rng, trips, axis = scope.rng, scope.rng.randint(2, 5), scope.rng.randint(0, len(x.dims) - 1)
    # Integers wrap, so writes need no clamp between them.
    dtype, is_carried = rng.choice([dtypes.S32, dtypes.U8]), rng.random() < 0.3

    def step(inner, count, own):
        value, xs, ys = own
        inner.pool.append(value)
        index = position(rng, count, trips)
        new = _updated(inner, layer_of(ys if is_carried else xs, axis, index))
        index = index if rng.random() < 0.9 else position(rng, count, trips)
        inner.pool += [new] * (rng.random() < 0.7)
        for part in [x for x in inner.pool if x.shape == value.shape]:
            value = inner.binary(value, part)
        return [value, xs, with_layer(ys, axis, index, new, rng)]

    def layers(outer, _, own):
        value, stack = own
        value, _, stack = repeat(
            outer, trips, [value, stack, stack if is_carried else build.full(stack.shape, 1)], step
        )
        return [value, stack]

    stack, undo = scope.operand(dtype, with_size(x.dims, axis, trips)), None
    if rng.random() < 0.4:
        order = rng.sample(range(stack.shape.rank), stack.shape.rank)
        undo = np.argsort(order).tolist()
        stack = build.transpose(scope.leaf(Shape(dtype, tuple(stack.dims[a] for a in undo))), order)
    state = [scope.converted(x, dtype), stack]
    value, stack = repeat(scope, 2, state, layers) if rng.random() < 0.3 else layers(scope, None, state)
    return build.pack([value, build.transpose(stack, undo) if undo else stack])


def unrolled_caches(scope, x):
    """Layers that update their slices of a stack, and write them back or stack them. Some take another's slice."""
    if not fits(scope, x):
        return None
    rng, layers, axis = scope.rng, scope.rng.randint(2, 3), scope.rng.randint(0, len(x.dims) - 1)
    first = latest = scope.leaf(Shape(dtypes.S32, with_size(x.dims, axis, layers)))
    value, pieces = scope.converted(x, dtypes.S32), []
    is_stacked = rng.random() < 0.5
    for layer in range(layers):
        source = first if is_stacked or rng.random() < 0.5 else latest
        taken, put = (layer if rng.random() < 0.9 else rng.randrange(layers) for _ in range(2))
        new = _updated(scope, layer_of(source, axis, number(taken)))
        value, latest = scope.binary(value, new), with_layer(latest, axis, number(put), new)
        scope.pool.append(value)
        pieces.append(build.reshape(new, with_size(x.dims, axis, 1)))
    return build.pack([value, build.concatenate(pieces, axis) if is_stacked else latest])


def scan_pair(scope, x):
    """A loop that stacks values of its body, and a second loop that reads them, as under `grad`."""
    if not fits(scope, x):
        return None
    rng, kind, trips = scope.rng, type(scope), scope.rng.randint(2, 5)
    weights = scope.small(scope.operand(x.dtype, (trips, *x.dims)))
    inner = kind(rng, scope)
    count, value, stack = (build.parameter(n, y.shape) for n, y in enumerate([number(0), x, weights]))
    index = position(rng, count, trips)
    inner.pool = [count, layer_of(stack, 0, index), value]
    inner.ops = [
        kind.binary,
        kind.binary,
        kind.select,
        kind.convert,
        kind.normalize,
        kind.transpose,
        kind.dot,
    ]
    inner.grow(rng.randint(2, 8))
    result = inner.small(inner.binary(value))
    candidates = [y for y in inner.pool if y.shape.size <= MAX_SLICE]
    saved = [inner.small(y) for y in rng.sample(candidates, min(len(candidates), rng.randint(1, 5)))]
    body = Computation.of("layer", [count, value, stack], build.pack([result, index, *saved]))

    def forward(_, count, own):
        result, index, *parts = instantiate(body, [count, *own[:2]]).operands
        return [result, own[1], *(with_layer(ys, 0, index, y) for ys, y in zip(own[2:], parts))]

    def backward(inner, count, own):
        total, index = own[0], position(rng, count, trips)
        for ys in own[1:]:
            part = layer_of(ys, 0, index if rng.random() < 0.9 else count)
            inner.pool.append(part)
            spread = part if part.dims == total.dims else inner.reduce(part, [*range(len(part.dims))]) or part
            spread = inner.bounded(build.broadcast(spread, total.dims, range(len(spread.dims))), spread)
            total = inner.small(inner.binary(total, inner.converted(spread, total.dtype)))
        return [total, *own[1:]]

    empty = [build.full(Shape(y.dtype, (trips, *y.dims)), 1) for y in saved]
    value, _, *stacks = repeat(scope, trips, [scope.small(x), weights, *empty], forward)
    total = repeat(scope, trips, [value, *stacks], backward)[0]
    return build.pack([*(ys for ys in stacks if rng.random() < 0.15), total])
