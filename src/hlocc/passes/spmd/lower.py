"""Rewrites each computation to work on one device's blocks, with collectives wherever layouts differ."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hlocc.errors import InvalidProgramError
from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.array import Array, full, make, unpack
from hlocc.ir.graph import post_order
from hlocc.ir.match import splat_value
from hlocc.ir.sharding import Axis, Sharding, Signature, Tiling, Tilings
from hlocc.passes.spmd.choose import Choice, Chooser
from hlocc.passes.spmd.device import Device, Team, padded
from hlocc.passes.spmd.factors import Rule
from hlocc.passes.spmd.grid import Grid, Layout, Stated, replicated
from hlocc.passes.spmd.local_ops import Site, local_op
from hlocc.passes.spmd.propagate import Key, Layouts, key_of
from hlocc.passes.spmd.reshard import Block, Form, Router
from hlocc.passes.spmd.rules import rule_of


class Partitioned(NamedTuple):
    """One device's part of a custom call, and the shardings that it takes and gives."""

    computation: Computation
    operands: Sequence[Sharding]
    results: Sequence[Sharding]


# Takes a call, and the tilings that propagation proposes for its operands and results.
CustomPartitioner = Callable[[Instruction, Sequence[Tiling], Sequence[Tiling]], Partitioned]


class Lowering:
    """What the computations of one module share."""

    def __init__(
        self, grid: Grid, layouts: Layouts, replicas: int, custom: Mapping[str, CustomPartitioner]
    ) -> None:
        self.grid, self.layouts, self.replicas, self.custom = grid, layouts, replicas, custom
        self.router = Router(grid)
        self.chooser = Chooser(grid, self.router)
        self.reasons: dict[str, str] = {}

    def entry(self, source: Computation, signature: Signature) -> tuple[Computation, Tilings]:
        layouts = [self.layouts.values[x, 0] for x in source.parameters]
        given = list(map(self._settled, signature.parameters, layouts))
        wanted = list(map(self._settled, signature.results, self.layouts.results))
        tilings = Tilings(self.tilings(source.parameters, given), self.tilings(source.results, wanted))
        body = _Body(self, source)
        for parameter, sharding, tiling in zip(source.parameters, given, tilings.parameters):
            array = body.parameter(parameter, Shape(parameter.dtype, tiling.block_shape))
            body.define((parameter, 0), body.received(array, parameter.shape, sharding))
        body.run()
        results = [body.sent(x, s, f"result {n}") for n, (x, s) in enumerate(zip(source.results, wanted))]
        return body.finish(results), tilings

    def _settled(self, stated: Sharding | None, layout: Layout) -> Sharding:
        """Returns the stated sharding, with what propagation has added to it."""
        if stated is None:
            return self.grid.sharding(layout)
        if not stated.open_dims or not (found := self.grid.stated(stated, len(layout))):
            return stated
        unreduced = self.grid.named(found.unreduced)
        return replace(self.grid.sharding(layout), unreduced=unreduced, combiner=stated.combiner)

    def tilings(self, values: Sequence[Instruction], shardings: Sequence[Sharding]) -> tuple[Tiling, ...]:
        return tuple(sharding.tiling(x.shape, self.grid.size) for x, sharding in zip(values, shardings))

    def nested(
        self, source: Computation, parameters: Sequence[Layout], results: Sequence[Layout]
    ) -> Computation:
        body = _Body(self, source)
        for parameter, layout in zip(source.parameters, parameters):
            array = body.parameter(parameter, self.grid.block(parameter.shape, layout))
            body.define((parameter, 0), Block(array, Form(layout)))
        body.run()
        pairs = enumerate(zip(source.results, results))
        return body.finish(
            [body.fetch(x, layout, f"result {n} of {source.name}") for n, (x, layout) in pairs]
        )


class _Body:
    """Lowers one computation. A value may be held in several forms, each of which is made once."""

    def __init__(self, shared: Lowering, source: Computation) -> None:
        self._shared, self._source, self._grid = shared, source, shared.grid
        self._device = Device(shared.grid, shared.replicas)
        self._blocks: dict[Key, list[Block]] = {}
        self._uses = Counter(
            key_of(x)
            for inst in source.instructions
            if inst.opcode != "get-tuple-element"
            for x in inst.operands
        )
        self._parameters: list[Instruction] = []
        self._made: dict[Instruction, list[Instruction]] = {inst: [] for inst in source.instructions}
        self._seen: set[Instruction] = set()
        self._current = source.root

    def parameter(self, original: Instruction, shape: Shape) -> Array:
        self._parameters.append(original.with_operands((), shape))
        return Array(self._parameters[-1])

    def run(self) -> None:
        for inst in self._source.instructions:
            is_plumbing = isinstance(inst.op, ops.Parameter | ops.Tuple | ops.GetTupleElement)
            if not is_plumbing and inst not in self._shared.layouts.recomputed:
                self._current = inst
                try:
                    blocks = self._lowered(inst)
                except InvalidProgramError as error:
                    raise InvalidProgramError(
                        f"{inst.location}: {inst.opcode} {inst.name}: {error}"
                    ) from None
                for number, block in enumerate(blocks):
                    self.define((inst, number), block)
        self._current = self._source.root

    def finish(self, results: Sequence[Array]) -> Computation:
        values = [x.inst for x in results]
        root = build.pack(values) if self._source.root.opcode == "tuple" else values[0]
        made = (inst for slot in self._made.values() for inst in slot)
        return Computation(
            self._source.name, self._parameters, root, post_order([*self._parameters, *made, root])
        )

    def _record(self, value: Instruction, slot: Instruction, reason: str) -> None:
        """Lists the new instructions behind a value at the place of `slot`, and notes why any collective is there."""
        pending = [value]
        while pending:
            if (inst := pending.pop()) not in self._seen:
                self._seen.add(inst)
                pending += inst.operands
                inst.name, inst.location = slot.name, slot.location
                if inst.op.is_collective and inst.op is not slot.op:
                    inst.name = f"spmd.{len(self._shared.reasons)}"
                    self._shared.reasons[inst.name] = reason
        self._made[slot].append(value)

    def define(self, key: Key, block: Block) -> None:
        """Gives a value its first form. A lone user takes it from there, and several share its own layout."""
        inst, layout = key[0], self._shared.layouts.values[key]
        self._record(block.array.inst, inst, f"{_title(inst)} reads across blocks")
        self._blocks[key] = [block]
        shape = inst.shape.leaves()[key[1]]
        if self._uses[key] > 1 or not self._shared.router.cost(shape, block.form, layout):
            self._blocks[key] = [self._in_layout(key, layout, f"the users of {_title(inst)}"), block]

    def _forms(self, x: Instruction) -> list[Form]:
        return (
            [] if x in self._shared.layouts.recomputed else [block.form for block in self._blocks[key_of(x)]]
        )

    def fetch(self, x: Instruction, layout: Layout, user: str) -> Array:
        """Returns this device's block of a value, in a layout."""
        if x in self._shared.layouts.recomputed:
            return self._recomputed(x, layout)
        return self._in_layout(key_of(x), layout, user).array

    def _in_layout(self, key: Key, layout: Layout, user: str) -> Block:
        router, blocks, shape = self._shared.router, self._blocks[key], key[0].shape.leaves()[key[1]]
        source = min(blocks, key=lambda b: (b.form != Form(layout), router.cost(shape, b.form, layout)))
        if source.form == Form(layout):
            return source
        blocks.append(router.reshard(self._device, source, shape, layout))
        before, describe = source.form, self._grid.describe
        terms = f" in terms over {describe((before.partial,))[1:-1]}" if before.partial else ""
        reason = f"{_title(key[0])} is {describe(before.layout)}{terms}; {describe(layout)} for {user}"
        # Terms are combined as soon as they exist, since they take more memory than their sum's block.
        self._record(blocks[-1].array.inst, key[0] if before.partial else self._current, reason)
        return blocks[-1]

    def _recomputed(self, x: Instruction, layout: Layout) -> Array:
        blocks, shape = self._blocks.setdefault((x, 0), []), self._grid.block(x.shape, layout)
        if not any(block.form.layout == layout for block in blocks):
            if isinstance(x.op, ops.Constant):
                block = Block(Array(x.with_operands(())), Form(replicated(x.shape.rank)))
            elif (value := splat_value(x)) is not None:
                block = Block(full(shape.dims, value, x.dtype), Form(layout))
            else:
                [block] = self._by_rule(x, [layout])
            blocks.append(self._shared.router.reshard(self._device, block, x.shape, layout))
            self._record(blocks[-1].array.inst, x, f"{_title(x)} is made in another layout")
            self._made[self._current].append(self._made[x].pop())
        return next(block.array for block in blocks if block.form.layout == layout)

    def _operands(self, inst: Instruction, layouts: Sequence[Layout]) -> list[Array]:
        pairs = enumerate(zip(inst.operands, layouts, strict=True))
        return [self.fetch(x, layout, f"operand {n} of {_title(inst)}") for n, (x, layout) in pairs]

    def _lowered(self, inst: Instruction) -> list[Block]:
        shared = self._shared
        layouts = [shared.layouts.values[inst, number] for number in range(len(inst.shape.leaves()))]
        match op := inst.op:
            case ops.Loop(condition, body):
                condition, body = (
                    shared.nested(condition, layouts, [()]),
                    shared.nested(body, layouts, layouts),
                )
                return self._whole_op(inst, replace(op, condition=condition, body=body), layouts, layouts)
            case ops.Switch(branches):
                given = [shared.layouts.values[parameter, 0] for parameter in branches[0].parameters]
                op = op.map_called(lambda branch: shared.nested(branch, given, layouts))
                return self._whole_op(inst, op, [(), *given], layouts)
            case ops.Barrier():
                return self._whole_op(inst, op, layouts, layouts)
            case ops.ShardingConstraint(sharding):
                stated = self._grid.stated(sharding, inst.shape.rank)
                form = Form(layouts[0], tuple(sorted(stated.unreduced)) if stated else ())
                kept = self._held(inst.operands[0], form, sharding.combiner)
                return [kept or Block(self._operands(inst, layouts)[0], Form(layouts[0]))]
            case ops.ToLocal(sharding):
                edge, inner = self._manual_edge(inst, sharding, shared.layouts.manual_operands[inst])
                return [Block(self.sent(inst.operands[0], edge, "a manual computation"), Form(inner))]
            case ops.ToGlobal(sharding):
                edge, inner = self._manual_edge(inst, sharding, layouts[0])
                return [self.received(self._operands(inst, [inner])[0], inst.shape, edge)]
            case ops.CustomCall(target) if target in shared.custom:
                return self._custom(inst, layouts)
        return self._on_terms(inst) or self._by_rule(inst, layouts)

    def _whole_op(
        self, inst: Instruction, op: ops.Op, operands: Sequence[Layout], results: Sequence[Layout]
    ) -> list[Block]:
        made = make(op, *self._operands(inst, operands))
        self._record(made.inst, inst, "")
        return [Block(x, Form(layout)) for x, layout in zip(unpack(made), results)]

    def _by_rule(self, inst: Instruction, layouts: Sequence[Layout]) -> list[Block]:
        rule = rule_of(inst)
        choice = self._shared.chooser.choose(rule, [self._forms(x) for x in inst.operands], layouts)
        return self._applied(inst, rule, choice, self._operands(inst, choice.operands))

    def _applied(self, inst: Instruction, rule: Rule, choice: Choice, operands: list[Array]) -> list[Block]:
        site = Site(self._device, inst, rule, choice, operands)
        results, combiner = local_op(site)
        if not results:
            self._record(Instruction(inst.op, inst.shape, [x.inst for x in operands]), inst, "")
        partial = rule.reduced_axes(choice.split) if combiner else ()
        layouts = site.layouts[rule.operand_count :]
        return [Block(x, Form(layout, partial), combiner or "add") for x, layout in zip(results, layouts)]

    def _on_terms(self, inst: Instruction) -> list[Block] | None:
        """Adds or rearranges sums that are still in terms, so that one collective finishes them all."""
        if inst.opcode not in ("add", "transpose", "reshape") or not all(map(self._forms, inst.operands)):
            return None
        form = self._forms(inst.operands[0])[0]
        blocks = [block for x in inst.operands if (block := self._held(x, form, "add"))]
        if (
            not form.partial
            or len(blocks) < len(inst.operands)
            or any(len(self._forms(x)) > 1 for x in inst.operands)
        ):
            return None
        rule = rule_of(inst)
        split = {factor: axes for factor, axes in rule.project(0, form.layout, self._grid).items() if axes}
        in_result = {factor for factors in rule.dims[-1] for factor in factors}
        if (
            rule.layout(0, split) != form.layout
            or split.keys() - in_result
            or not rule.allows(split, self._grid)
        ):
            return None
        [result] = self._applied(inst, rule, Choice(split, []), [block.array for block in blocks])
        return [result._replace(form=Form(result.form.layout, form.partial))]

    def _held(self, x: Instruction, form: Form, combiner: str) -> Block | None:
        """Returns the block of an unreduced value, if it is at hand in this form."""
        blocks = self._blocks.get(key_of(x), []) if form.partial else []
        return next((block for block in blocks if (block.form, block.combiner) == (form, combiner)), None)

    def _manual_edge(self, inst: Instruction, sharding: Sharding, layout: Layout) -> tuple[Sharding, Layout]:
        """Returns how the whole array is split at the edge of a manual computation, and how its block is inside."""
        rank = inst.shape.rank
        manual = sharding.manual_dims(rank)
        stated = self._grid.stated(sharding, rank)
        unreduced = tuple(axis for axis in sharding.unreduced if axis in sharding.manual)
        edge = Sharding(
            sharding.mesh, tuple(map(tuple, manual)), unreduced=unreduced, combiner=sharding.combiner
        )
        if stated is None or (outer := self._grid.stated(edge, rank)) is None:
            return edge, replicated(rank)
        sizes = max(inst.dims, inst.operands[0].dims)
        inner = tuple(
            axes[len(first) :]
            if axes[: len(first)] == first and not (first and size % self._grid.count(axes))
            else ()
            for size, first, axes in zip(sizes, outer.layout, layout)
        )
        whole = self._grid.sharding(tuple(first + rest for first, rest in zip(outer.layout, inner)))
        return replace(whole, unreduced=self._grid.named(outer.unreduced), combiner=sharding.combiner), inner

    def _custom(self, inst: Instruction, layouts: Sequence[Layout]) -> list[Block]:
        shared, grid, results = self._shared, self._grid, build.unpack(inst)
        given = [shared.layouts.values.get(key_of(x), replicated(x.shape.rank)) for x in inst.operands]
        computation, wanted, produced = shared.custom[inst.op_as(ops.CustomCall).target](
            inst,
            shared.tilings(inst.operands, [grid.sharding(layout) for layout in given]),
            shared.tilings(results, [grid.sharding(layout) for layout in layouts]),
        )
        operands = [self.sent(x, sharding, _title(inst)) for x, sharding in zip(inst.operands, wanted)]
        call = make(ops.Call(computation), *operands)
        self._record(call.inst, inst, "")
        return [self.received(x, whole.shape, s) for x, whole, s in zip(unpack(call), results, produced)]

    def received(self, x: Array, shape: Shape, sharding: Sharding) -> Block:
        """Takes in a block of a stated sharding. One that the grid cannot say is gathered."""
        if stated := self._grid.stated(sharding, shape.rank):
            return Block(x, _form_of(stated), sharding.combiner)
        if sharding.unreduced:
            x = self._device.all_reduce(x, _team(sharding, sharding.unreduced), sharding.combiner)
        for dim, axes in enumerate(sharding.dims):
            if axes:
                x = self._device.all_gather(x, dim, _team(sharding, axes))
                x = padded(x, dim, 0, shape.dims[dim] - x.dims[dim])
        return Block(x, Form(replicated(shape.rank)))

    def sent(self, value: Instruction, sharding: Sharding, user: str) -> Array:
        """Undoes `received`."""
        stated = self._grid.stated(sharding, value.shape.rank)
        if stated and (block := self._held(value, _form_of(stated), sharding.combiner)):
            return block.array
        x = self.fetch(value, stated.layout if stated else replicated(value.shape.rank), user)
        for dim, axes in enumerate(() if stated else sharding.dims):
            x = self._device.take(x, dim, _team(sharding, axes))
        if sharding.unreduced:
            x = self._device.on_first(x, _team(sharding, sharding.unreduced), sharding.combiner)
        return x


def _form_of(stated: Stated) -> Form:
    return Form(stated.layout, tuple(sorted(stated.unreduced)))


def _team(sharding: Sharding, axes: Sequence[Axis]) -> Team:
    return Team(sharding.mesh.groups(axes), sharding.mesh.positions(axes))


def _title(inst: Instruction) -> str:
    return f"{inst.opcode} {inst.name}".strip()
