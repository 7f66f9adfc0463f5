"""Chooses each value's layout.

A convolution's wish spreads along the ties to all that it reaches. That region takes the new layouts if fewer
bytes are then transposed, at its edges and inside it.
"""

from collections import ChainMap, defaultdict, deque
from collections.abc import Iterator, Mapping

from hlocc.ir import Computation, Instruction, Module, ops
from hlocc.ir.shape import inverse
from hlocc.passes.layout.order import ROW_MAJOR, Layout, from_axes
from hlocc.passes.layout.ties import AxisOrders, Tie, carried_values, ties_of

Layouts = Mapping[Instruction, Layout]  # a value that is missing is row-major
_ASSUMED_TRIPS = 16  # of a loop without a trip count


def assign_layouts(module: Module, best_orders: AxisOrders) -> Layouts:
    computations = module.computations()
    convolutions = [x for each in computations for x in each.instructions if x.opcode == "convolution"]
    wishes = [
        (x, from_axes(order, x.dims))
        for inst in convolutions
        for x, order in zip((*inst.operands, inst), best_orders(inst))
        if x.shape.size
    ]
    seeds = [*wishes, *_transposed_images(module, wishes)]
    if not any(layout for _, layout in seeds):
        return {}
    graph, layouts, visited = _Graph(computations, wishes), dict[Instruction, Layout](), set[Instruction]()
    for x, layout in seeds:
        if layout and x not in visited:
            region = graph.spread(x, layout, layouts)
            visited.update(region)
            if graph.transposed_bytes(region, ChainMap(region, layouts)) < graph.transposed_bytes(
                region, layouts
            ):
                layouts |= region
    return layouts


def _transposed_images(
    module: Module, wishes: list[tuple[Instruction, Layout]]
) -> Iterator[tuple[Instruction, Layout]]:
    """The far side of each transpose from or to a channels-last image, with the layout in which nothing moves."""
    images = {x.dims for x, layout in wishes if not layout}
    for x in module.entry.instructions if images else ():
        if isinstance(x.op, ops.Transpose) and x.operands[0].dims in images:
            yield x, from_axes(inverse(x.op.dimensions), x.dims)
        elif isinstance(x.op, ops.Transpose) and x.dims in images:
            yield x.operands[0], from_axes(x.op.dimensions, x.operands[0].dims)


def _bytes_in_one_run(computations: list[Computation]) -> dict[Instruction, int]:
    """Each value's size, times how often the loops around it compute it. Callees come first in the list."""
    repeats, found = dict[Computation, int](), dict[Instruction, int]()
    for computation in reversed(computations):
        own = repeats.get(computation, 1)
        for inst in computation.instructions:
            found[inst] = own * inst.shape.nbytes
            trips = (inst.op.trip_count or _ASSUMED_TRIPS) if isinstance(inst.op, ops.Loop) else 1
            repeats.update(dict.fromkeys(inst.called(), own * trips))
    return found


class _Graph:
    def __init__(self, computations: list[Computation], wishes: list[tuple[Instruction, Layout]]) -> None:
        self._ties: dict[Instruction, list[Tie]] = defaultdict(list)
        # One for each op that is indifferent to the layouts of its other arrays.
        self._wishes: dict[Instruction, list[Layout]] = defaultdict(list)
        for x, layout in wishes:
            self._wishes[x].append(layout)
        loops = [x.op for each in computations for x in each.instructions if isinstance(x.op, ops.Loop)]
        in_loops = {callee for loop in loops for callee in loop.called()}
        self._bytes = _bytes_in_one_run(computations)
        for computation in computations:
            if computation not in in_loops:
                self._keep_row_major([*computation.parameters, *computation.results])
            for inst in computation.instructions:
                self._add(inst)

    def _keep_row_major(self, values: list[Instruction]) -> None:
        for x in values:
            self._wishes[x].append(ROW_MAJOR)

    def _add(self, inst: Instruction) -> None:
        op, ties = inst.op, ties_of(inst)
        if isinstance(op, ops.Loop | ops.Barrier):
            ties = [Tie(first, x) for first, *others in carried_values(inst) for x in others]
        elif isinstance(op, ops.GetTupleElement) and isinstance(inst.operands[0].op, ops.Loop | ops.Barrier):
            ties = [Tie(inst.operands[0].operands[op.index], inst)]
        elif ties is None and inst.opcode not in ("convolution", "parameter", "tuple"):
            self._keep_row_major([inst, *inst.operands])
        for tie in ties or ():
            self._ties[tie.source].append(tie)
            self._ties[tie.target].append(tie)

    def spread(self, start: Instruction, layout: Layout, taken: Layouts) -> dict[Instruction, Layout]:
        """The layouts that follow from one value's, as far as they are not row-major."""
        region, pending = {start: layout}, deque([start])
        while pending:
            x = pending.popleft()
            for tie in self._ties[x]:
                outward = tie if tie.source is x else tie.reversed()
                is_new = outward and outward.target not in region and outward.target not in taken
                if outward and is_new and (implied := outward.implied(region[x])):
                    region[outward.target] = implied
                    pending.append(outward.target)
        return region

    def transposed_bytes(self, region: Layouts, layouts: Layouts) -> int:
        total = 0
        for x in region:
            own = layouts.get(x, ROW_MAJOR)
            total += self._bytes[x] * len(set(self._wishes[x]) - {own})
            for tie in self._ties[x]:
                is_counted_here = tie.source is x or tie.source not in region
                wanted = tie.implied(layouts.get(tie.source, ROW_MAJOR))
                if is_counted_here and wanted != layouts.get(tie.target, ROW_MAJOR):
                    total += min(self._bytes[tie.source], self._bytes[tie.target])
        return total
