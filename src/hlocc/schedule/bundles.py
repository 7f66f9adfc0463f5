"""Gives small GPU kernels that do not depend on each other one launch, which is most of what each costs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from math import prod
from typing import Any

from hlocc.fusion.kernel import FusedKernel
from hlocc.program import thunks as t
from hlocc.schedule.bundle_spec import Bundle
from hlocc.schedule.resident import copy_kernel
from hlocc.schedule.resident_spec import Run

FARTHEST_MOVE = 8  # launches that a kernel may overtake
LARGEST_BYTES = 1 << 19
_MOST_ELEMENTS = 1 << 17
_MOST_NODES = 400
_MOST_ARGUMENTS = 64

_Group = list[Any]  # one thunk, or several small kernels and copies


def with_bundles(
    thunks: tuple[t.Thunk, ...], descriptions: list[Any], temp_bytes: int
) -> tuple[tuple[t.Thunk, ...], list[Any], int]:
    bundler = _Bundler(descriptions, temp_bytes)
    return bundler.convert(thunks, repeats=False), list(bundler.numbers), bundler.temp_bytes


class _Bundler:
    def __init__(self, descriptions: list[Any], temp_bytes: int) -> None:
        self.descriptions, self.temp_bytes = descriptions, temp_bytes
        self.numbers: dict[Any, int] = {}

    def convert(self, thunks: tuple[t.Thunk, ...], repeats: bool) -> tuple[t.Thunk, ...]:
        """A bundle is one more kernel to compile, so it must run more than once."""
        groups = self._with_hidden_counter(thunks) if repeats else self._groups(thunks)
        kinds = [tuple(map(self._small_kernel, group)) if len(group) > 1 else None for group in groups]
        counts = Counter(kinds)
        converted: list[t.Thunk] = []
        for group, kind in zip(groups, kinds):
            if kind and (repeats or counts[kind] > 1):
                converted.append(self._bundled(group))
            else:
                converted += [self._alone(thunk, repeats) for thunk in group]
        return tuple(converted)

    def _number(self, description: Any) -> int:
        return self.numbers.setdefault(description, len(self.numbers))

    def _alone(self, thunk: t.Thunk, repeats: bool) -> t.Thunk:
        if isinstance(thunk, t.KernelThunk):
            return replace(thunk, kernel=self._number(self.descriptions[thunk.kernel]))
        repeats |= isinstance(thunk, t.WhileThunk)
        return t.with_nested(thunk, lambda inner: self.convert(inner, repeats))

    def _small_kernel(self, thunk: t.Thunk) -> FusedKernel | None:
        if isinstance(thunk, t.CopyThunk):
            return copy_kernel(thunk.source.size) if thunk.source.size <= LARGEST_BYTES else None
        kernel = self.descriptions[thunk.kernel] if isinstance(thunk, t.KernelThunk) else None
        if isinstance(kernel, FusedKernel) and kernel.copies == 1 and prod(kernel.domain) <= _MOST_ELEMENTS:
            return kernel
        return None

    def _fit(self, members: _Group) -> bool:
        kernels = list(filter(None, map(self._small_kernel, members)))
        return (
            len(kernels) == len(members)
            and sum(len(kernel.nodes) for kernel in kernels) <= _MOST_NODES
            and sum(len(kernel.buffers) for kernel in kernels) <= _MOST_ARGUMENTS
        )

    def _groups(self, thunks: Sequence[t.Thunk]) -> list[_Group]:
        """Each small kernel joins the nearest one before it, unless it would pass a step that it depends on."""
        groups: list[_Group] = []
        for thunk in thunks:
            home = self._home(thunk, groups[-FARTHEST_MOVE:]) if self._fit([thunk]) else None
            if home:
                home.append(thunk)
            else:
                groups.append([thunk])
        return groups

    def _home(self, thunk: t.Thunk, groups: list[_Group]) -> _Group | None:
        for group in reversed(groups):
            if any(_must_follow(thunk, earlier) for earlier in group):
                return None
            if self._fit([*group, thunk]):
                return group
        return None

    def _with_hidden_counter(self, body: Sequence[t.Thunk]) -> list[_Group]:
        """A counter's step must wait for all its readers, so it would be a launch of its own. If an early
        bundle copies the counter and later kernels read the copy, the step can join one of those."""
        groups = self._groups(body)
        step = next((group[0] for group in groups if len(group) == 1 and _is_counting(group[0])), None)
        first = next((n for n, thunk in enumerate(body) if self._fit([thunk])), None)
        if step is None or first is None:
            return groups
        counter, end = step.arguments[0], next(n for n, thunk in enumerate(body) if thunk is step)
        copy = t.Slice(t.SCRATCH, self.temp_bytes, counter.size)
        readers: list[Any] = list(body[first + 1 : end])
        if any(not isinstance(x, t.KernelThunk | t.LibraryThunk) for x in readers) or any(
            _overlap([counter], [place for place in _reads(x) if place != counter] + list(_writes(x)))
            for x in readers
        ):
            return groups
        readers = [
            replace(x, arguments=tuple(copy if p == counter else p for p in x.arguments)) for x in readers
        ]
        regrouped = self._groups([*body[: first + 1], t.CopyThunk(counter, copy), *readers, *body[end:]])
        if first == end or len(regrouped) >= len(groups):
            return groups
        self.temp_bytes += t.ALIGNMENT
        return regrouped

    def _bundled(self, members: _Group) -> t.KernelThunk:
        reads = [place for member in members for place in _reads(member)]
        writes = [place for member in members for place in _writes(member)]
        next_read, next_write, runs = count(), count(len(reads)), []
        for member in members:
            numbers = [
                *(next(next_read) for _ in _reads(member)),
                *(next(next_write) for _ in _writes(member)),
            ]
            kernel = self._small_kernel(member)
            assert kernel
            runs.append(Run(kernel, tuple(numbers)))
        return t.KernelThunk(
            self._number(Bundle(len(reads), tuple(runs))),
            (*reads, *writes),
            len(reads),
            tuple(origin for member in members for origin in getattr(member, "origins", ())),
            tuple(name for member in members for name in getattr(member, "written_types", ["u8"])),
        )


def _is_counting(thunk: t.Thunk) -> bool:
    """Whether it updates one number in place, from that number alone."""
    return (
        isinstance(thunk, t.KernelThunk)
        and _reads(thunk) == _writes(thunk) == thunk.arguments[:1]
        and thunk.arguments[0].size <= 8
    )


def _reads(thunk: Any) -> tuple[t.Slice, ...]:
    return t.slices_of(thunk)[: getattr(thunk, "first_written", 1)]


def _writes(thunk: Any) -> tuple[t.Slice, ...]:
    return t.slices_of(thunk)[getattr(thunk, "first_written", 1) :]


def _must_follow(thunk: t.Thunk, earlier: t.Thunk) -> bool:
    if isinstance(earlier, t.WhileThunk | t.ConditionalThunk):
        return True
    return _overlap(_writes(earlier), t.slices_of(thunk)) or _overlap(_reads(earlier), _writes(thunk))


def _overlap(some: Sequence[t.Slice], others: Sequence[t.Slice]) -> bool:
    return any(
        x.allocation == y.allocation and x.offset < y.offset + y.size and y.offset < x.offset + x.size
        for x in some
        for y in others
    )
