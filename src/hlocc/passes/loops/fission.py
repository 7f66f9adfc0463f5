"""Leaves in a recurrent layer's loop only what the next step waits for, and does the rest for all steps at once.

    loop { g = concat(x[i], h) @ w;  h = f(g);  dw += h.T @ y[i] }
    becomes   gs = x @ w[:n];  loop { h = f(gs[i] + h @ w[n:]);  hs[i] = h };  dw += hs.T @ y

One large product fills the chip, where each small one costs a launch.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from hlocc.ir import DType, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.loop_state import varying_values
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_counted_loops, up_to
from hlocc.passes.loops.products import Linear, as_linear
from hlocc.passes.loops.stacking import can_stack, repeated, stack
from hlocc.passes.loops.stacks import Sweep, fills, sweep_of
from hlocc.passes.loops.windows import Window
from hlocc.passes.rounding import mark_rounded
from hlocc.targets import Target

MIN_TRIPS = 4
MAX_STACKED_BYTES = 1 << 30
_MAX_INSTRUCTIONS = 600
_MAX_PRODUCT_LAUNCHES = 2  # a product that takes longer than so many launches gains little
# The longest that writing and reading a step's slices of hoisted products may take.
_MAX_HOISTED_LAUNCHES = 0.6


def split_recurrent_loops(module: Module, target: Target) -> bool:
    return rewrite_counted_loops(module, partial(_split, target=target))


def _split(inst: Instruction, used: set[int], target: Target) -> list[Instruction] | None:
    op = inst.op_as(ops.Loop)
    trips, instructions = op.trip_count or 0, op.body.instructions
    dots = [x for x in instructions if x.opcode == "dot"]
    if not dots or trips < MIN_TRIPS or len(instructions) > _MAX_INSTRUCTIONS:
        return None
    varying = varying_values(op.body)
    if not any(as_linear(x, varying) for x in dots) or not all(_is_small(x, target) for x in dots):
        return None
    loop = OpenLoop.of(op, inst.operands)
    if not (order := _order(loop)):
        return None
    loop.substitute(_Roles(loop, *order).split_product)
    roles = _Roles(loop, *order)
    if not any(as_linear(x, roles.varying) for x in roles.recurrent - roles.known):
        return None
    return _Fission(roles, target).results(used)


def _is_small(dot: Instruction, target: Target) -> bool:
    machine, dtype = target.machine, dot.operands[0].dtype
    slowdown = machine.slowdown(
        "tf32" if dtype is dtypes.F32 and "tf32" in target.matrix_types else dtype.name
    )
    seconds = machine.seconds(multiply_adds=slowdown * dot.op.flops(dot) / 2)
    return seconds <= machine.seconds(launches=_MAX_PRODUCT_LAUNCHES)


def _order(loop: OpenLoop) -> tuple[Sweep, Instruction] | None:
    """Returns the order in which the trips take the slices of the xs or ys, and the index that does it."""
    for access in (x for x in loop.instructions() if x.opcode in ("dynamic-slice", "dynamic-update-slice")):
        sweep = sweep_of(loop, access)
        if not sweep or sweep.size != 1 or access.operands[0].dims[sweep.axis] != loop.trips:
            continue
        if np.array_equal(np.sort(sweep.positions), np.arange(len(sweep.positions))):
            return sweep, Window.of(access).starts[sweep.axis]
    return None


class _Roles:
    """Sorts a loop's values.

    The `known` ones follow from xs and invariants alone. The `recurrent` ones lead to the next trip's state, apart
    from stacked results and from sums that nothing in the loop reads.
    """

    def __init__(self, loop: OpenLoop, sweep: Sweep, index: Instruction) -> None:
        self.loop, self.positions, self.index = loop, sweep.positions, index
        self.varying, self.users = loop.varying(), loop.users()
        self.known: set[Instruction] = set()
        self.inputs: dict[Instruction, int] = {}  # the slices of xs, each with its axis
        for inst in (x for x in loop.instructions() if x in self.varying):
            if inst.opcode == "dynamic-slice" and inst.operands[0] not in self.varying:
                own = sweep_of(loop, inst)
                if own and self._is_in_order(own, inst.operands[0]):
                    self.inputs[inst] = own.axis
                    self.known.add(inst)
            elif inst.operands and all(map(self.is_known, inst.operands)) and can_stack(inst, self.varying):
                self.known.add(inst)
        self.fills = {n: x for n, x in fills(loop).items() if self._is_in_order(x.sweep, x.write)}
        self.terms = {n: terms for n in loop.changing if (terms := self._terms(n))}
        rest = [loop.updated[n] for n in loop.changing if n not in self.fills and n not in self.terms]
        self.recurrent = set(up_to(loop.outer, rest)) & self.varying

    def _is_in_order(self, sweep: Sweep, whole: Instruction) -> bool:
        is_whole = sweep.size == 1 and whole.dims[sweep.axis] == len(self.positions)
        return is_whole and np.array_equal(sweep.positions, self.positions)

    def is_known(self, x: Instruction) -> bool:
        return x in self.known or x not in self.varying

    def _terms(self, number: int) -> list[Instruction]:
        """Returns what each trip adds to a sum of floats that it does not otherwise read."""
        total, terms = self.loop.state[number], list[Instruction]()
        while total.dtype.is_float and len(self.users[total]) == 1:
            [user] = self.users[total]
            if total is self.loop.updated[number]:
                return terms
            if user.opcode != "add" or user.operands[0] is user.operands[1]:
                break
            terms += [x for x in user.operands if x is not total]
            total = user
        return []

    def split_product(self, inst: Instruction) -> Instruction | None:
        """Takes a product apart if only some of its depth, or only some of its columns, are recurrent."""
        if linear := as_linear(inst, self.varying):
            found = self._by_depth(linear)
        else:
            linear = as_linear(inst.operands[0], self.varying) if inst.opcode == "slice" else None
            found = linear and self._by_columns(linear, inst.op_as(ops.Slice))
        self.varying.update([found] if found else [])
        return found

    def _by_depth(self, linear: Linear) -> Instruction | None:
        whole, axis = linear.activation, linear.weights_axis
        if not isinstance(whole.op, ops.Concatenate) or whole.op.dimension != linear.activation_axis:
            return None
        if len({self.is_known(part) for part in whole.operands}) == 1:
            return None
        wide, first = dtypes.F32 if linear.dot.dtype.bits < 32 else linear.dot.dtype, 0
        sums: dict[bool, Instruction] = {}
        for part in whole.operands:
            depth, is_known = part.dims[linear.activation_axis], self.is_known(part)
            term = linear.of(part, _cut(linear.weights, axis, first, first + depth), wide)
            sums[is_known] = build.make("add", sums[is_known], term) if is_known in sums else term
            first += depth
        return build.convert(build.make("add", *sums.values()), linear.dot.dtype)

    def _by_columns(self, linear: Linear, window: ops.Slice) -> Instruction | None:
        users = self.users[linear.dot]
        if len(linear.column_axes) != 1 or not users or {x.opcode for x in users} != {"slice"}:
            return None
        [axis], dims = linear.column_axes, linear.dot.dims
        wanted = sum(x.dims[axis] for x in users if x in self.recurrent)
        takes_columns = all(x.shape.size * dims[axis] == linear.dot.shape.size * x.dims[axis] for x in users)
        if not 0 < wanted < dims[axis] or not takes_columns or window.strides[axis] != 1:
            return None
        weights = _cut(linear.weights, 1 - linear.weights_axis, window.starts[axis], window.limits[axis])
        return linear.of(linear.activation, weights, linear.dot.dtype)


def _cut(x: Instruction, axis: int, start: int, stop: int) -> Instruction:
    starts = [start if n == axis else 0 for n in range(x.shape.rank)]
    return build.slice_(x, starts, [stop if n == axis else size for n, size in enumerate(x.dims)])


class _Fission:
    """Moves the work. The stacks of values that stay in the loop are placeholders until it is closed."""

    def __init__(self, roles: _Roles, target: Target) -> None:
        self.roles, self.loop, self.trips = roles, roles.loop, len(roles.positions)
        self.stacks: dict[Instruction, Instruction] = {}
        self.saved: dict[Instruction, Instruction] = {}
        self.machine, self.nbytes = target.machine, 0

    def results(self, used: set[int]) -> list[Instruction] | None:
        roles, loop, count = self.roles, self.loop, len(self.loop.starts)
        # A value with several readers may now be computed in two places.
        mark_rounded(x for x in roles.varying if len(roles.users[x]) > 1)
        after: dict[int, Instruction] = {}
        for n, terms in roles.terms.items():
            if n in used and any(map(self._is_dear, terms)):
                totals, start = [*map(self._total, terms)], loop.starts[n]
                wide = reduce(partial(build.make, "add"), totals, build.convert(start, totals[0].dtype))
                after[n] = build.convert(wide, start.dtype)
        for n, fill in roles.fills.items():
            if n in used and (roles.is_known(fill.value) or self._is_dear(fill.value)):
                after[n] = _as_slices(self._stacked(fill.value), fill.sweep.axis, fill.write.dims)
        kept = used - set(after)
        staying = up_to(loop.outer, [*roles.recurrent, *self.saved, *(loop.updated[n] for n in kept)])
        before = {x: self._stacked(x) for x in self._hoisted(set(staying))}
        self.nbytes += sum(x.shape.nbytes for x in self.saved.values())
        if not (after or self._repays_hoisting(before)) or self.nbytes > MAX_STACKED_BYTES:
            return None
        numbers = {placeholder: self._save(value, kept) for value, placeholder in self.saved.items()}
        loop.outer.update(before.values())
        loop.substitute(lambda x: self._slice(before[x]) if x in before else None)
        results = loop.close(kept | set(numbers.values()))
        found = {x: build.reshape(results[n], x.dims) for x, n in numbers.items()}
        for inst in up_to(loop.outer | set(found), list(after.values())):
            inst.operands = tuple(found.get(x, x) for x in inst.operands)
        return [found.get(after[n], after[n]) if n in after else results[n] for n in range(count)]

    def _repays_hoisting(self, values: Collection[Instruction]) -> bool:
        """Whether moving them out of the loop saves more than their way through memory costs."""
        moving = self.machine.seconds(nbytes=2 * sum(x.shape.nbytes for x in values))
        return 0 < moving <= self.machine.seconds(launches=_MAX_HOISTED_LAUNCHES)

    def _hoisted(self, staying: set[Instruction]) -> list[Instruction]:
        """Returns the known products, or sums of them, that the loop still reads."""
        roles, products = self.roles, dict[Instruction, None]()
        for inst in (x for x in self.loop.instructions() if x in roles.known and x in staying):
            if inst.opcode == "dot" or (inst.opcode == "add" and all(x in products for x in inst.operands)):
                products[inst] = None
        return [x for x in products if any(user not in products for user in roles.users[x])]

    def _is_dear(self, value: Instruction) -> bool:
        """Whether it takes more than elementwise work on what the loop computes anyway."""
        roles = self.roles
        own = (x for x in up_to(roles.recurrent | self.loop.outer, [value]) if x in roles.varying)
        return any(
            x.opcode in ("dot", "reduce")
            or (x.opcode == "concatenate" and any(map(roles.is_known, x.operands)))
            for x in own
        )

    def _is_movable(self, x: Instruction) -> bool:
        return x not in self.roles.recurrent and x in self.roles.varying

    def _stacked(self, x: Instruction) -> Instruction:
        """Returns a value in all trips, in the order of the slices."""
        roles = self.roles
        ends = {y for y in up_to(self.loop.outer, [x]) if y in roles.inputs or not self._is_computed(y)}
        for inst in up_to(ends | self.loop.outer | set(self.stacks), [x]):
            self.stacks[inst] = stack(inst, self.trips, roles.varying, self._operand)
            self.nbytes += self.stacks[inst].shape.nbytes if inst.opcode == "dot" else 0
        return self._operand(x)

    def _is_computed(self, x: Instruction) -> bool:
        """Whether its stack comes from those of its operands."""
        return x in self.roles.known or (self._is_movable(x) and can_stack(x, self.roles.varying))

    def _operand(self, x: Instruction) -> Instruction:
        if x in self.stacks:
            return self.stacks[x]
        if x not in self.roles.varying:
            return repeated(x, self.trips)
        if (axis := self.roles.inputs.get(x)) is not None:
            whole = x.operands[0]
            moved = build.transpose(whole, [axis, *(n for n in range(whole.shape.rank) if n != axis)])
            return build.reshape(moved, (self.trips, *x.dims))
        return self.saved.setdefault(x, build.parameter(0, Shape(x.dtype, (self.trips, *x.dims))))

    def _total(self, x: Instruction) -> Instruction:
        """Returns the sum of a value over all trips, in f32 or wider."""
        op, wide = x.op, dtypes.F32 if x.dtype.bits < 32 else x.dtype
        if self._is_movable(x):
            if x.opcode in ("transpose", "reshape", "reverse", "concatenate", "add", "negate"):
                return x.with_operands([*map(self._total, x.operands)], Shape(wide, x.dims))
            if x.opcode == "pad" and splat_value(x.operands[1]) == 0:
                zero = build.convert(x.operands[1], wide)
                return x.with_operands([self._total(x.operands[0]), zero], Shape(wide, x.dims))
            if x.opcode == "convert" and _widens_exactly(x.operands[0].dtype, x.dtype):
                return build.convert(self._total(x.operands[0]), wide)
            if (
                isinstance(op, ops.Dot)
                and not op.lhs_batch_dims
                and self.roles.varying.issuperset(x.operands)
            ):
                left, right = (
                    (0, *(n + 1 for n in own)) for own in (op.lhs_contracting_dims, op.rhs_contracting_dims)
                )
                op = replace(op, lhs_contracting_dims=left, rhs_contracting_dims=right)
                return Instruction(
                    op, Shape(wide, x.dims), [*map(self._stacked, x.operands)], x.name, x.location
                )
            if (
                isinstance(op, ops.Reduce)
                and combiner_opcode(op.to_apply) == "add"
                and splat_value(x.operands[1]) == 0
            ):
                terms = build.convert(self._stacked(x.operands[0]), wide)
                return build.sum_over(terms, (0, *(n + 1 for n in op.dimensions)))
        return build.sum_over(build.convert(self._stacked(x), wide), (0,))

    def _save(self, value: Instruction, kept: set[int]) -> int:
        """Returns the number of a stacked result that holds the value, which is a new one unless the loop has it."""
        loop = self.loop
        for n, fill in self.roles.fills.items():
            source = fill.value.operands[0] if fill.value.opcode == "reshape" else fill.value
            if n in kept and fill.sweep.axis == 0 and source is value:
                return n
        n = loop.carry(build.full(Shape(value.dtype, (self.trips, *value.dims)), 0))
        loop.updated[n] = self._window(value.dims).write(
            loop.state[n], build.reshape(value, (1, *value.dims))
        )
        return n

    def _window(self, dims: tuple[int, ...]) -> Window:
        return Window((1, *dims), {0: self.roles.index})

    def _slice(self, whole: Instruction) -> Instruction:
        return build.reshape(self._window(whole.dims[1:]).read(whole), whole.dims[1:])


def _widens_exactly(source: DType, result: DType) -> bool:
    return source.is_float and source.bits < result.bits and result.bits >= 32


def _as_slices(stacked: Instruction, axis: int, dims: tuple[int, ...]) -> Instruction:
    """Returns a stack of slices as the array that has them along `axis`."""
    rest = dims[:axis] + dims[axis + 1 :]
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
    return build.transpose(build.reshape(stacked, (dims[axis], *rest)), order)
