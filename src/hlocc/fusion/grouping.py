"""Merges stages into kernels: producers with their consumers, and readers of one large array."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from hlocc.fusion.assemble import Domain, assemble, natural_domain, place
from hlocc.fusion.interleaving import Axes, Axis, interleaved, short_axes
from hlocc.fusion.kernel import COLUMN, ROW
from hlocc.fusion.stages import Body, Stage
from hlocc.loops import index as ix
from hlocc.passes.split_reductions import MIN_TWO_WAY_COLUMNS
from hlocc.passes.strips import Strips
from hlocc.plan.steps import Barrier, Step, Tensor
from hlocc.targets import Target

_MAX_NODES = 1200
_MAX_BUFFERS = 48
_MAX_REDUCTIONS = 8
_MAX_SEARCH = 128  # groups visited to rule out a cycle; past that, a merge is refused
_MIN_SHRINKAGE = 32  # from a kernel's domain to a result that counts as small
_MAX_STRIP_LOADS = 3  # of one array, for one element
_RECENT_READERS = 4
_MAX_TWO_WAY_COLUMNS = 8192  # columns whose sums fit in one block's registers
_MIN_TWO_WAY_BATCHES = 128
_MAX_CACHED_ELEMENTS = 1 << 18


class _Form(NamedTuple):
    """A stage as its group runs it."""

    body: Body
    axes: Axes = ()  # those of its elements that are interleaved


class _Merged(NamedTuple):
    """How stages run as one kernel."""

    forms: list[_Form]
    domain: Domain


@dataclass(eq=False, slots=True)
class _Group:
    order: int  # topological
    barriers: int  # before it in the program
    stages: list[Stage] = field(default_factory=list)
    fixed: Step | None = None  # work that does not fuse
    domain: Domain = (1, 1, 1)
    refusals: dict[Stage, str] = field(default_factory=dict)
    before: dict["_Group", None] = field(default_factory=dict)
    after: dict["_Group", None] = field(default_factory=dict)

    def refuse(self, other: "_Group", reason: str) -> None:
        self.refusals[other.stages[-1]] = reason

    def fuses(self) -> bool:
        """A stage that does not fuse stays alone, so the first speaks for all."""
        return self.fixed is None and self.stages[0].fuses


class Grouping:
    """Groups stages into kernels. It takes them, and the steps that do not fuse, in program order."""

    def __init__(self, target: Target, interleaves: bool) -> None:
        self._target, self._interleaves = target, interleaves
        self._groups: dict[_Group, None] = {}
        self._home: dict[Stage, _Group] = {}
        self._position: dict[Stage, int] = {}
        self._forms: dict[Stage, _Form] = {}
        self._alone: dict[int, tuple[_Form, Domain]] = {}  # by the kind of stage
        self._writer: dict[Tensor, Stage | _Group] = {}
        self._readers: dict[Tensor, list[Stage]] = {}
        self._verdicts: dict[Hashable, _Merged | str] = {}
        self._count = self._barriers = 0
        self._last_effect: _Group | None = None

    def add_step(self, step: Step) -> None:
        group = self._new_group(step.inputs())
        group.fixed = step
        self._barriers += isinstance(step.work, Barrier)
        self._writer.update(dict.fromkeys(step.writes, group))
        if step.has_side_effect:
            if self._last_effect:
                self._link(self._last_effect, group)
            self._last_effect = group

    def add_stage(self, stage: Stage) -> None:
        group = self._new_group(stage.inputs + stage.bases)
        if stage.kind not in self._alone:
            form = self._own_form(stage.body)
            self._alone[stage.kind] = form, natural_domain(form.body)
        group.stages, (self._forms[stage], group.domain) = [stage], self._alone[stage.kind]
        self._home[stage], self._position[stage] = group, self._count
        partners = self._partners(stage)
        self._writer.update(dict.fromkeys(stage.outputs, stage))
        for value in stage.inputs:
            self._readers.setdefault(value, []).append(stage)
        tried = set()
        for partner in partners:
            other, own = self._home[partner], self._home[stage]
            if other is not own and other not in tried and other.fuses() and own.fuses():
                tried.add(other)
                self._try_merge(*((other, own) if other.order <= own.order else (own, other)))

    def steps(self, results: Iterable[Tensor]) -> list[Step]:
        """The steps that the results and side effects need. This ends the grouping."""
        needed, steps = set(results), []
        for group in sorted(self._groups, key=lambda group: -group.order):
            writes = group.fixed.writes if group.fixed else [v for s in group.stages for v in s.outputs]
            if any(value in needed for value in writes) or (group.fixed and group.fixed.has_side_effect):
                bodies = [self._forms[stage].body for stage in group.stages]
                steps.append(group.fixed or assemble(group.stages, bodies, group.domain, needed))
                needed.update(steps[-1].inputs())
                steps[-1].refusals += [
                    f"not merged with {stage.origin.name or stage.origin.opcode}: {reason}"
                    for stage, reason in group.refusals.items()
                    if self._home[stage] is not group
                ]
        for group in self._groups:  # or they, and the whole program, would wait for the cycle collector
            group.after.clear()
        return steps[::-1]

    def _own_form(self, body: Body) -> _Form:
        if body.record > 1:
            return _Form(body, (Axis(1, body.record),))
        if not self._interleaves:
            return _Form(body)
        # A GPU's threads write a wide record in scattered pieces, which only a cache forgives.
        axes = short_axes(body, 4 if self._target.is_gpu and body.size > _MAX_CACHED_ELEMENTS else 16)
        return _Form(interleaved(body, axes) or body, axes)

    def _new_group(self, inputs: list[Tensor]) -> _Group:
        self._count += 1
        group = _Group(self._count, self._barriers)
        self._groups[group] = None
        for value in inputs:
            if writer := self._writer.get(value):
                self._link(writer if isinstance(writer, _Group) else self._home[writer], group)
        return group

    @staticmethod
    def _link(first: _Group, second: _Group) -> None:
        first.after[second] = second.before[first] = None

    def _partners(self, stage: Stage) -> list[Stage]:
        """Stages worth merging with, those that save the most bytes first."""
        partners: list[Stage] = []
        inputs = sorted(stage.inputs, key=lambda value: -value.shape.nbytes)
        elements = stage.body.size * max(stage.body.steps, 1)
        partners += [writer for value in inputs if isinstance(writer := self._writer.get(value), Stage)]
        for value in inputs:
            if 2 * value.shape.size >= elements:
                partners += reversed(self._readers.get(value, [])[-_RECENT_READERS:])
        return partners

    def _try_merge(self, first: _Group, second: _Group) -> None:
        stages = sorted(first.stages + second.stages, key=self._position.__getitem__)
        domains, spans_barrier = (first.domain, second.domain), first.barriers != second.barriers
        holds_operand = spans_barrier and any(stage.body.steps for stage in first.stages)
        key = self._pattern(stages), domains, holds_operand
        if (found := self._verdicts.get(key)) is None:
            found = self._verdicts[key] = self._judge(stages, domains, holds_operand)
        if isinstance(found, str):
            first.refuse(second, found)
            return
        if not self._make_adjacent(first, second):
            first.refuse(second, "another kernel must run between them")
            return
        first.refusals |= second.refusals
        first.stages, first.domain = stages, found.domain
        self._forms.update(zip(stages, found.forms))
        self._home.update(dict.fromkeys(second.stages, first))
        for group in second.before:
            del group.after[second]
            if group is not first:
                self._link(group, first)
        for group in second.after:
            del group.before[second]
            self._link(first, group)
        del self._groups[second]

    def _pattern(self, stages: list[Stage]) -> Hashable:
        """The stages' code and wiring, which are equal in each layer of a model."""
        numbers: dict[Tensor, int] = {}
        pattern: list[Hashable] = []
        for stage in stages:
            body, axes = self._forms[stage]
            pattern += stage.kind, axes, body is stage.body  # which decide the body, and hash faster
            for value in (*stage.inputs, *stage.bases, *stage.outputs):
                pattern.append(numbers.setdefault(value, len(numbers)))
        return tuple(pattern)

    def _judge(self, stages: list[Stage], domains: Iterable[Domain], holds_operand: bool) -> _Merged | str:
        """How the stages can share a kernel, or why they cannot."""
        if not _small_enough(stages, [self._forms[stage].body for stage in stages]):
            return "the kernel would be too large"
        if holds_operand:
            return "a reduction's operand would be kept past a barrier"
        reduces = any(stage.body.steps for stage in stages)
        if self._target.is_gpu and reduces and any(stage.body.is_large_transpose for stage in stages):
            return "a large transpose is faster in tiles, apart from any reduction"
        for forms in self._common_forms(stages):
            for domain in dict.fromkeys(domains):
                if self._fits(stages, [form.body for form in forms], domain):
                    return _Merged(forms, domain)
        return "it goes through the values in another order, or needs a finished reduction"

    def _common_forms(self, stages: list[Stage]) -> Iterator[list[_Form]]:
        """The stages as they are, and then with one's interleaving taken over by all of its size."""
        forms = [self._forms[stage] for stage in stages]
        yield forms
        if not any(form.axes for form in forms):
            return
        leaders = [(s.body.elements, f.axes) for s, f in zip(stages, forms) if f.axes or s.body.steps]
        for elements, axes in dict.fromkeys(leaders):
            trial = list(forms)
            for number, stage in enumerate(stages):
                follows = stage.body.size == elements and not stage.body.steps
                if follows and (body := interleaved(stage.body, axes)):
                    trial[number] = _Form(body, axes)
            if trial != forms and _small_enough(stages, [form.body for form in trial]):
                yield trial

    def _fits(self, stages: list[Stage], bodies: list[Body], domain: Domain) -> bool:
        """Whether every stage has a place, and finds each of the group's values where it was made."""
        written: dict[Tensor, tuple[int | None, set[ix.Index]]] = {}
        reduced, levels, runs = set(), set(), {1}
        finished: set[Tensor] = set()  # what needs a whole reduction over the rows
        needs_strips = False
        # An update in place writes only part of its result, and needs all of its base beforehand.
        updated = {value for stage in stages if stage.bases for value in stage.outputs}
        made = {value for stage in stages for value in stage.outputs}
        if any(not updated.isdisjoint(stage.inputs) or not made.isdisjoint(stage.bases) for stage in stages):
            return False
        for stage, body in zip(stages, bodies):
            placement = place(body, domain)
            if placement is None or (stage.bases and placement.level is not None):
                return False
            levels.add(placement.level)
            reduced.add(placement.level if body.steps else None)
            runs.add(placement.run)
            waits = not finished.isdisjoint(stage.inputs)
            if waits or (body.steps and placement.level == ROW):
                finished.update(stage.outputs)
            elif placement.run > 1:
                return False
            for buffer, index in body.loads:
                if (value := stage.inputs[buffer]) in written:
                    level, places = written[value]
                    # Only a block with a strip to itself has its sums over rows in time for another pass.
                    if level == ROW and (placement.level != ROW or body.steps):
                        needs_strips = True
                        if value not in finished:
                            return False
                    if ix.substitute(index, placement.variables) not in places:
                        return False
            for store in body.stores:
                places = written.setdefault(stage.outputs[store.buffer], (placement.level, set()))[1]
                places.add(ix.substitute(store.index, placement.variables))
        if not levels <= reduced | {None}:
            return False
        if needs_strips or len(runs) > 1:
            suits = COLUMN not in reduced and len(runs) <= 2 and Strips(*domain, max(runs)).suit(self._target)
            return suits and not any(map(_is_costly_in_each_pass, stages))
        if {ROW, COLUMN} <= reduced:
            fewest = _MIN_TWO_WAY_BATCHES if self._target.is_gpu else 2
            narrowest = MIN_TWO_WAY_COLUMNS if self._target.is_gpu else 0
            return domain[0] >= fewest and narrowest <= domain[2] <= _MAX_TWO_WAY_COLUMNS
        return True

    def _make_adjacent(self, first: _Group, second: _Group) -> bool:
        """Reorders groups so that the two can be one, unless a path through a third runs between them."""
        window = range(first.order + 1, second.order)
        # What waits for nothing in between can move up any distance, if its results take little memory.
        elements = prod(first.domain)
        is_small = all(s.body.steps or s.body.size * _MIN_SHRINKAGE <= elements for s in second.stages)
        if is_small and all(group.order not in window for group in second.before):
            return True
        below = _reach(first, second, lambda group: group.after, window)
        above = None if below is None else _reach(second, first, lambda group: group.before, window)
        if below is None or above is None:
            return False
        # Ancestors take the lowest free places and descendants the highest, so that none passes a neighbour.
        places = sorted(group.order for group in (*above, first, second, *below))
        for group, order in zip((*above, first, second, *below), places):
            group.order = order
        return True


def _reach(
    start: _Group, goal: _Group, neighbours: Callable[[_Group], Iterable[_Group]], window: range
) -> list[_Group] | None:
    """The groups ordered between the two that `start` reaches; None if `goal` is reached through one of them."""
    found: dict[_Group, None] = {}
    pending = [group for group in neighbours(start) if group is not goal]
    while pending:
        group = pending.pop()
        if group is goal or len(found) > _MAX_SEARCH:
            return None
        if group.order in window and group not in found:
            found[group] = None
            pending.extend(neighbours(group))
    return sorted(found, key=lambda group: group.order)


def _is_costly_in_each_pass(stage: Stage) -> bool:
    """Whether it loads too much for a strip to hold, as a pooling window does, and so had better be stored first."""
    loads = Counter(buffer for buffer, _ in stage.body.loads)
    large = (count for n, count in loads.items() if stage.inputs[n].shape.size >= stage.body.elements)
    return max(large, default=0) > _MAX_STRIP_LOADS


def _small_enough(stages: list[Stage], bodies: list[Body]) -> bool:
    made = {value for stage in stages for value in stage.outputs}
    read = {value for stage in stages for value in stage.inputs} - made
    return (
        sum(len(body.nodes) for body in bodies) <= _MAX_NODES
        and max(len(read), len(made)) <= _MAX_BUFFERS
        and sum(1 for stage in stages if stage.body.steps) <= _MAX_REDUCTIONS
    )
