"""The threads that work on one example, and the arrays that they share.

On the CPU a team is one thread, and each value is a vector with a lane for each of several examples.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd

from hlocc.dsl import (
    Combine,
    Condition,
    Integer,
    KernelBuilder,
    Ref,
    Value,
    any_lane,
    linear,
    minimum,
    reduce_team,
    reduce_wave,
    register_type,
    vector,
)
from hlocc.intmath import next_power_of_two, previous_power_of_two, round_down
from hlocc.ir.dtypes import U32

MIN_SHARED_TERMS = 9  # of a sum that is worth the shuffles that sharing it takes
_MAX_UNROLLED_STEPS = 3
_MAX_UNROLLED_COST = 64
_MAX_CHUNK, _MAX_CHUNK_COST = 8, 32
_TYPICAL_COST = 8
_BANKS = 32  # of LDS


@dataclass(frozen=True)
class Team:
    """`size` neighbouring threads, among which this one is number `member`.

    All teams of a wave, or of the block if each has several waves, must reach each `sync`, `reduce` and `anywhere`
    together. One that is not `active` does so too, but has no indices of its own.
    """

    k: KernelBuilder
    size: int = 1
    member: Integer = 0
    active: Condition = True
    run: int = 1  # neighbouring indices for one thread, which leave the banks between to the teams beside it

    @property
    def is_first(self) -> Condition:
        return self.active & (self.member == 0)

    @property
    def _spans_waves(self) -> bool:
        return self.size > 1 and self.size > self.k.target.wave_size

    def sync(self) -> None:
        """Shows each thread what the others wrote."""
        if self._spans_waves:
            self.k.barrier()
        elif self.size > 1:
            self.k.wave_barrier()

    @contextmanager
    def first_wave(self) -> Iterator["Team"]:
        """A block for work too narrow to be worth barriers. Only one wave runs it, and a `sync` ends it."""
        if self._spans_waves:
            with self.k.when(self.member < self.k.target.wave_size):
                yield replace(self, size=self.k.target.wave_size)
        else:
            yield self
        self.sync()

    def reduce(self, values: Sequence[Value], combine: Combine) -> list[Value]:
        if not self._spans_waves:
            return reduce_wave(self.k, values, combine, self.size)
        totals = reduce_team(self.k, values, combine, self.size)
        self.sync()
        return totals

    def anywhere(self, condition: Value) -> Value:
        """Whether a condition holds for some example of the teams or lanes whose loops must end together."""
        if self._spans_waves:
            [found] = Team(self.k, self.k.threads).reduce([condition.to(U32)], lambda xs, ys: [xs[0] | ys[0]])
            return found != 0
        return self.k.ballot(condition) != 0 if self.k.target.is_gpu else any_lane(condition)

    def steps(self, count: int) -> Iterator[Integer]:
        """A loop that every thread runs."""
        if count <= _MAX_UNROLLED_STEPS:
            yield from range(count)
        else:
            with self.k.range(count) as step:
                yield step

    def each(self, start: Integer, stop: Integer, cost: int = _TYPICAL_COST) -> Iterator[Integer]:
        """A loop whose indices are dealt out to the threads. It is unrolled as far as the body's `cost` allows."""
        k, size = self.k, self.size
        with k.when(self.active):
            if isinstance(start, Value) or isinstance(stop, Value):
                with k.range(k.constant(start) + self.member, stop, size) as index:
                    yield index
                return
            rounds, rest = divmod(max(stop - start, 0), size)
            run, chunk = gcd(self.run, rounds), min(max(_MAX_CHUNK_COST // cost, 1), _MAX_CHUNK)
            own, chunk = self.member * run + start, previous_power_of_two(chunk) if run > 1 else chunk

            def offset(round_: Integer) -> Integer:
                return round_ // run * (run * size) + round_ % run

            looped = 0 if rounds == 1 or rounds * cost <= _MAX_UNROLLED_COST else round_down(rounds, chunk)
            if looped:
                with k.range(0, looped, chunk) as first:
                    base = offset(first) + own
                    yield from (base + offset(n) for n in range(chunk))
            yield from (own + offset(n) for n in range(looped, rounds))
            if rest:
                with k.when(self.member < rest):
                    yield self.member + (start + rounds * size)

    def deal(self, start: Integer, stop: int, terms: int) -> Iterator[tuple[Integer, "Team"]]:
        """Deals out items of up to so many `terms` of work, each to as many threads as there are to spare."""
        size = min(self.size // next_power_of_two(stop), next_power_of_two(terms))
        size = min(size, self.k.target.wave_size) if self._spans_waves else size
        if size <= 1 or terms < MIN_SHARED_TERMS:
            cost = _TYPICAL_COST * terms
            yield from ((item, Team(self.k)) for item in self.each(start, stop, cost))
            return
        item = self.k.constant(self.member) // size
        # Spare threads read the last item, which only those in the wave that writes it may do.
        with self.k.when(not self._spans_waves or (self.member & -self.k.target.wave_size) < stop * size):
            run = max(min(self.size, _BANKS) // size, 1)
            group = Team(self.k, size, self.member % size, (item >= start) & (item < stop), run)
            yield minimum(item, stop - 1), group


@dataclass(frozen=True)
class LocalArray:
    """One example's array. On the CPU the `lanes` examples of a vector lie side by side in each element."""

    memory: Ref
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    lanes: int

    def constant(self, number: float) -> Value:
        """A value like its elements."""
        return Value(self.memory.writer, "poison", register_type(self.memory.dtype), self.lanes).like(number)

    def part(self, leading: Sequence[Integer]) -> "LocalArray":
        """The array at these indices along its first axes."""
        count = len(leading)
        memory = self.memory.at(linear(leading, self.strides[:count], U32) * self.lanes)
        return replace(self, memory=memory, dims=self.dims[count:], strides=self.strides[count:])

    def from_index(self, first: int) -> "LocalArray":
        """The array without what comes before an index along its first axis."""
        return replace(self, memory=self.part([first]).memory, dims=(self.dims[0] - first, *self.dims[1:]))

    def __getitem__(self, indices: Integer | tuple[Integer, ...]) -> Value:
        return self.load(self._offset(indices))

    def __setitem__(self, indices: Integer | tuple[Integer, ...], value: Value) -> None:
        self.store(self._offset(indices), value)

    def _offset(self, indices: Integer | tuple[Integer, ...]) -> Integer:
        return linear(indices if isinstance(indices, tuple) else (indices,), self.strides, U32)

    def load(self, offset: Integer) -> Value:
        if isinstance(offset, Value) and offset.lanes > 1:
            return vector([self.memory[place] for place in self._in_each_lane(offset)])
        return self.memory.vectors(self.lanes, aligned=True)[offset * self.lanes]

    def store(self, offset: Integer, value: Value) -> None:
        if isinstance(offset, Value) and offset.lanes > 1:
            for lane, place in enumerate(self._in_each_lane(offset)):
                self.memory[place] = value[lane]
        else:
            self.memory.vectors(self.lanes, aligned=True)[offset * self.lanes] = value

    def _in_each_lane(self, offsets: Value) -> list[Value]:
        return [offset * self.lanes + lane % self.lanes for lane, offset in enumerate(offsets)]
