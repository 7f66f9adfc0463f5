"""Gives each slot a place, by lifetime. The two ends of a copy share one where they can, and the copy goes.

Step `n` reads at time `2 n` and writes at `2 n + 1`. But its reads last as long as its writes, unless each
element reads only the place that it writes.
"""

from collections.abc import Iterator, Sequence
from math import prod

from hlocc.fusion.kernel import needs_of
from hlocc.fusion.per_example.steps import LOCAL, Call, Repeat, Slot, Stage, Step, Vote
from hlocc.intmath import round_up
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, reachable

_Span = tuple[int, int]  # the first and the last time


def allocate(
    steps: Sequence[Step], slots: Sequence[Slot], nodes: Sequence[Node]
) -> tuple[tuple[Step, ...], tuple[Slot, ...]]:
    """The steps without the copies that are not needed, and the slots with their offsets.

    The offset of a register is the number of its variable.
    """
    lives = _Lifetimes(slots, nodes)
    lives.visit(steps)
    leaders = list(range(len(slots)))
    spans = {slot: [span] for slot, span in lives.spans.items()}

    def leader(slot: int) -> int:
        return slot if leaders[slot] == slot else leader(leaders[slot])

    def merge(one: int, other: int) -> None:
        leaders[other] = one
        spans[one] += spans.pop(other)

    for first, *others in lives.state:
        for other in others:
            merge(leader(first), leader(other))
    # From the last on, so that a loop's new state is made in the place of the old.
    for source, target in reversed(lives.copies.values()):
        one, other = leader(source), leader(target)
        if one != other and not _overlap(spans[one], spans[other]):
            merge(one, other)
    offsets = _first_fit(spans, slots)
    needless = {key for key, (source, target) in lives.copies.items() if leader(source) == leader(target)}
    placed = tuple(slot._replace(offset=offsets[leader(n)]) for n, slot in enumerate(slots))
    return _without(steps, needless), placed


def _overlap(spans: Sequence[_Span], others: Sequence[_Span]) -> bool:
    return any(first <= other_last and other <= last for first, last in spans for other, other_last in others)


def _first_fit(spans: dict[int, list[_Span]], slots: Sequence[Slot]) -> dict[int, int]:
    offsets = {number: number for number in spans if slots[number].is_register}
    whole_steps = {number: [(first, last | 1) for first, last in own] for number, own in spans.items()}
    placed: list[int] = []
    for number in sorted(spans.keys() - offsets.keys(), key=lambda n: (-slots[n].nbytes, n)):
        slot, offset = slots[number], 0
        for other in sorted(placed, key=offsets.__getitem__):
            if offsets[other] >= offset + slot.nbytes:
                break
            if _overlap(whole_steps[number], whole_steps[other]):
                offset = max(offset, round_up(offsets[other] + slots[other].nbytes, slot.dtype.itemsize))
        offsets[number] = offset
        placed.append(number)
    return offsets


def _without(steps: Sequence[Step], needless: set[int]) -> tuple[Step, ...]:
    return tuple(
        step._replace(body=_without(step.body, needless), condition=_without(step.condition, needless))
        if isinstance(step, Repeat)
        else step
        for step in steps
        if id(step) not in needless
    )


class _Lifetimes:
    def __init__(self, slots: Sequence[Slot], nodes: Sequence[Node]) -> None:
        self.slots, self.nodes, self.time = slots, nodes, 0
        self.spans: dict[int, _Span] = {}
        self.copies: dict[int, tuple[int, int]] = {}  # by the step's identity: from a slot, to a slot
        self.state: list[tuple[int, int, int]] = []

    def visit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.time += 2
            match step:
                case Stage():
                    self._visit_stage(step)
                case Vote(wish, slot):
                    self._touch([slot, *(read for read, _ in self._loads([wish]))], self.time + 1)
                case Call(_, slots):
                    self._touch(slots, self.time + 1)
                case Repeat():
                    self._visit_loop(step)

    def _touch(self, slots: Sequence[int], time: int) -> None:
        for slot in slots:
            first, last = self.spans.get(slot, (time, time))
            self.spans[slot] = first, max(last, time)

    def _loads(self, roots: Sequence[int]) -> Iterator[tuple[int, Index | None]]:
        for number in reachable(self.nodes, roots):
            if (node := self.nodes[number]).op == LOCAL:
                yield node.buffer, node.index

    def _visit_stage(self, stage: Stage) -> None:
        [store, *_] = stage.stores
        is_plain = not (stage.terms or stage.is_update or stage.is_output)
        for slot, index in self._loads(needs_of(stage.stores)):
            self._touch([slot], self.time if is_plain and index == store.index else self.time + 1)
        if not stage.is_output:
            self._touch([store.buffer for store in stage.stores], self.time + 1)
        value = self.nodes[store.value]
        is_copy = is_plain and value.op == LOCAL and value.index == store.index
        if is_copy and _are_alike(self.slots[value.buffer], self.slots[store.buffer]):
            self.copies[id(stage)] = value.buffer, store.buffer

    def _visit_loop(self, loop: Repeat) -> None:
        start, outer = self.time, set(self.spans)
        self.state += loop.state
        self._touch([before for before, _, _ in loop.state], start - 1)
        self._touch([during for _, during, _ in loop.state], start)
        self.visit(loop.condition)
        self.time += 2
        tested = [slot for slot, _ in self._loads([] if loop.test is None else [loop.test])]
        self._touch([*tested, *(during for _, during, _ in loop.state)], self.time + 1)
        self.visit(loop.body)
        self.time += 2
        invariants = [slot for slot in outer if self.spans[slot][1] >= start]
        self._touch([*invariants, *(after for _, _, after in loop.state)], self.time + 1)


def _are_alike(one: Slot, other: Slot) -> bool:
    def form(slot: Slot) -> tuple[object, ...]:
        return slot.dtype, prod(slot.dims), slot.extent, slot.is_uniform

    return form(one) == form(other) and not (one.is_register or other.is_register)
