"""Lays a group of stages over one batch x row x column domain, and builds its kernel."""

from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

from hlocc.fusion.kernel import BATCH, COLUMN, ROW, Buffer, FusedKernel, needs_of, without_dead_nodes
from hlocc.fusion.stages import Body, Stage
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.precision import rounded
from hlocc.loops.scalar import Nodes, Reducer, reachable
from hlocc.plan.steps import Launch, Step, Tensor

Domain = tuple[int, int, int]


class Placement(NamedTuple):
    variables: tuple[Index, Index]  # the stage's own, in terms of the domain's
    level: int | None  # the domain's variable that the stage's results lack
    run: int = 1  # neighbouring columns that share a result


def natural_domain(body: Body) -> Domain:
    if not body.steps:
        return 1, 1, body.size
    if body.columns:
        return body.size * body.run // body.columns, body.steps // body.run, body.columns
    return 1, body.size, body.steps


def place(body: Body, domain: Domain) -> Placement | None:
    return _place(body.size, body.steps, body.columns, domain)


@lru_cache(maxsize=1 << 12)
def _place(size: int, steps: int, kept: int, domain: Domain) -> Placement | None:
    batches, rows, columns = domain
    batch, row, column = (ix.variable(number, domain[number]) for number in (BATCH, ROW, COLUMN))
    if not steps and size == batches * rows * columns:
        return Placement((ix.join((batch, row, column), domain), ix.ZERO), None)
    if not kept and size == batches * rows and steps in (0, columns):
        return Placement((batch.times(rows).plus(row), column), COLUMN)
    run, rest = divmod(batches * columns, size)
    if not rest and run and columns % run == 0 and (steps, kept) in ((0, 0), (rows * run, columns)):
        group, member = ix.split(column, (columns // run, run))
        return Placement((batch.times(columns // run).plus(group), row.times(run).plus(member)), ROW, run)
    return None


def assemble(
    stages: Sequence[Stage], bodies: Sequence[Body], domain: Domain, needed: Container[Tensor]
) -> Step:
    """The step of a group. Its own values stay in registers, and are stored only if they are `needed` outside."""
    made = {value: n for n, value in enumerate(value for stage in stages for value in stage.outputs)}
    reads = list(dict.fromkeys(value for stage in stages for value in stage.inputs if value not in made))
    writes = [value for value in made if value in needed]
    numbers = {value: n for n, value in enumerate(reads)} | {value: ~n for value, n in made.items()}
    wiring = tuple((body, tuple(numbers[v] for v in stage.inputs)) for stage, body in zip(stages, bodies))
    buffers = tuple(Buffer(value.shape.dtype, value.shape.size) for value in reads + writes)
    kernel, overwrites = _kernel(wiring, domain, buffers, tuple(made[value] for value in writes))
    stored = [stage.origin for stage in stages]
    fused = dict.fromkeys(inst for stage in stages for inst in reversed(stage.fused) if inst not in stored)
    step = Step(Launch(kernel), reads, writes, [*fused, *stored])
    step.bases = {v: base for stage in stages for v, base in zip(stage.outputs, stage.bases) if v in needed}
    step.overwrites = {value: [reads[n] for n in safe] for value, safe in zip(writes, overwrites)}
    return step


@lru_cache(maxsize=1 << 10)
def _kernel(
    wiring: tuple[tuple[Body, tuple[int, ...]], ...],
    domain: Domain,
    buffers: tuple[Buffer, ...],
    kept: tuple[int, ...],
) -> tuple[FusedKernel, list[list[int]]]:
    """A group's kernel, and what each result may overwrite. In `wiring`, ~n is the group's own value n."""
    nodes, stores, levels = Nodes(), [], []
    forwarded: dict[tuple[int, Index | None], int] = {}
    first_output = 0
    for body, inputs in wiring:
        placement = place(body, domain)
        assert placement is not None
        new: list[int] = []
        for original in body.nodes:
            node = original.moved(new, placement.variables)
            if node.op == "load":
                source = inputs[node.buffer]
                new.append(
                    forwarded[~source, node.index] if source < 0 else nodes.add(node._replace(attr=source))
                )
            elif node.op == "reduce":
                reducer = Reducer(node.reducer.function, placement.level, placement.run)
                new.append(nodes.add(node._replace(attr=reducer)))
            else:
                new.append(nodes.add(node))
        for store in (original.moved(new, placement.variables) for original in body.stores):
            output = first_output + store.buffer
            forwarded[output, store.index] = rounded(nodes, store.value)
            if output in kept:
                stores.append(store._replace(buffer=len(buffers) - len(kept) + kept.index(output)))
                levels.append(placement.level)
        first_output += 1 + max(store.buffer for store in body.stores)
    kernel = FusedKernel(domain, buffers, *without_dead_nodes(nodes.items, stores), tuple(levels))
    return kernel, [_overwritable(kernel, buffer) for buffer in range(len(buffers) - len(kept), len(buffers))]


def _overwritable(kernel: FusedKernel, written: int) -> list[int]:
    """The buffers that are read only where `written` is written, by the thread that then writes there."""
    own = [(store, level) for store, level in zip(kernel.stores, kernel.levels) if store.buffer == written]
    places, output = {store.index for store, _ in own}, kernel.buffers[written]
    elsewhere = {node.buffer for node, index in kernel.indexed("load") if index not in places}
    for level in {level for _, level in own} - {None}:
        elsewhere |= _read_by_whole_teams(kernel, level)
    read = dict.fromkeys(node.buffer for node, _ in kernel.indexed("load") if node.buffer not in elsewhere)
    return [
        n for n in read if (kernel.buffers[n].size, kernel.buffers[n].nbytes) == (output.size, output.nbytes)
    ]


def _read_by_whole_teams(kernel: FusedKernel, level: int | None) -> set[int]:
    """The buffers that more threads may read than the one which stores a reduction's result at this level."""
    reductions = [number for number, node in enumerate(kernel.nodes) if node.op == "reduce"]
    if any(kernel.nodes[number].reducer.run > 1 for number in reductions):
        return set(range(len(kernel.buffers)))  # each thread of a run stores its result
    others = [store for store, own in zip(kernel.stores, kernel.levels) if own != level]
    nodes = (kernel.nodes[number] for number in reachable(kernel.nodes, [*reductions, *needs_of(others)]))
    return {node.buffer for node in nodes if node.op == "load"}
