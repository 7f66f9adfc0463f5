"""Loops, conditions, and the variables that they change. This is the one place that writes phis.

A variable's value is tracked while the kernel is built. A region notes each variable that it touches, and
joins its values where control flow does, so no variable ever lives in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hlocc.dsl.value import Condition, Integer, Operand, Value, arithmetic, constant, promote
from hlocc.dsl.writer import Writer
from hlocc.ir import DType
from hlocc.ir.dtypes import PRED, U32


@dataclass
class _Region:
    """The body of a `when`, or of a loop if it has an `exit_label`."""

    exit_label: str | None = None
    on_entry: dict["Variable", Value] = field(default_factory=dict)
    phis: dict["Variable", Value] = field(default_factory=dict)  # the values at the top of each iteration
    exits: list[tuple[str, dict["Variable", Value]]] = field(default_factory=list)  # by basic block


class Variable:
    """A value that loops and conditions can change: `total.value += x`. Its type and lanes are fixed."""

    def __init__(self, regions: list[_Region], initial: Value) -> None:
        self._regions, self._depth = regions, len(regions)
        self.current = initial

    @property
    def value(self) -> Value:
        for region in self._regions[self._depth :]:
            if self not in region.on_entry:
                region.on_entry[self] = self.current
                if region.exit_label:
                    region.phis[self] = self.current = _fresh_like(self.current)
        return self.current

    @value.setter
    def value(self, new: Operand) -> None:
        old = self.value
        self.current = promote(new, old)[0]
        if self.current.type != old.type:
            raise TypeError(f"a variable of {old.type} is given {self.current.type}")


class Variables:
    """Variables that change together, such as the accumulators of a tile."""

    def __init__(self, members: Sequence[Variable]) -> None:
        self._members = members

    def __getitem__(self, number: int) -> Variable:
        return self._members[number]

    @property
    def values(self) -> list[Value]:
        return [member.value for member in self._members]

    @values.setter
    def values(self, new: Sequence[Value]) -> None:
        for member, value in zip(self._members, new, strict=True):
            member.value = value


class ControlFlow:
    """The part of a kernel builder that makes constants, variables, conditions and loops."""

    def __init__(self, writer: Writer) -> None:
        self.has_loops = False
        self._writer = writer
        self._regions: list[_Region] = []

    def constant(self, number: Operand, dtype: DType = U32, lanes: int = 1) -> Value:
        """A number as a value. One that is a value already is converted."""
        value = number.to(dtype) if isinstance(number, Value) else constant(self._writer, number, dtype)
        return value.splat(max(lanes, value.lanes))

    def undefined(self, dtype: DType, lanes: int = 1) -> Value:
        """A filler for lanes whose results nothing uses."""
        return Value(self._writer, "poison", dtype, lanes)

    def var(self, initial: Value) -> Variable:
        return Variable(self._regions, initial)

    def vars(self, initial: Sequence[Value]) -> Variables:
        return Variables([self.var(value) for value in initial])

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        """Runs the block if a scalar condition holds."""
        condition = self.constant(condition, PRED)
        if condition.number:
            yield
            return
        w, region = self._writer, _Region()
        before, then, after = w.block, w.fresh("then"), w.fresh("after")
        w.statement(f"br {condition}, label %{then}, label %{after}")
        w.begin_block(then)
        with self._inside(region):
            yield
        w.statement(f"br label %{after}")
        self._join(after, [(before, region.on_entry), (w.block, _snapshot(region))])

    @contextmanager
    def loop(self, *, rolled: bool = False) -> Iterator[None]:
        """Repeats the block until a `leave_unless` in it ends the loop.

        ptxas unrolls a loop as it sees fit, at a cost in compile time, unless it is `rolled`.
        """
        self.has_loops = True
        w = self._writer
        before, head, after = w.block, w.fresh("loop"), w.fresh("after")
        region = _Region(exit_label=after)
        w.statement(f"br label %{head}")
        handle = w.begin_block(head)
        with self._inside(region):
            yield
        if rolled:
            w.globals.definitions["!0"] = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
        w.statement(f"br label %{head}" + (", !llvm.loop !0" if rolled else ""))
        for variable, phi in region.phis.items():
            w.prepend(handle, _phi(phi, [(before, region.on_entry[variable]), (w.block, variable.current)]))
        self._join(after, [(block, region.phis | values) for block, values in region.exits])

    def leave_unless(self, condition: Value) -> None:
        """Ends the innermost loop here, unless the condition holds."""
        w, region = self._writer, next(r for r in reversed(self._regions) if r.exit_label)
        region.exits.append((w.block, _snapshot(region)))
        rest = w.fresh("body")
        w.statement(f"br {condition}, label %{rest}, label %{region.exit_label}")
        w.begin_block(rest)

    @contextmanager
    def while_(self, test: Callable[[], Value]) -> Iterator[None]:
        with self.loop():
            self.leave_unless(test())
            yield

    @contextmanager
    def range(
        self, start: Integer, stop: Integer | None = None, step: Integer = 1, *, rolled: bool = False
    ) -> Iterator[Value]:
        """A loop like Python's `range`, with a positive step. Its bounds must fit a signed integer.

        The counter has the type of the bounds, and is a u32 if both are Python numbers.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        first, end = promote(start, stop) if isinstance(stop, Value) else promote(self._value(start), stop)
        if not self._writer.target.is_gpu:
            with self.when(_is_before(first, end)), self._nonempty_range(first, end, step) as number:
                yield number
            return
        counter = self.var(first)
        with self.loop(rolled=rolled):
            self.leave_unless(counter.value.signed < end.signed)
            yield counter.value
            counter.value = arithmetic("add", counter.value, step, "nsw")

    @contextmanager
    def _nonempty_range(self, first: Value, end: Value, step: Integer = 1) -> Iterator[Value]:
        """A loop that tests at its bottom. Leaving that to LLVM takes a tenth of a CPU kernel's compile."""
        is_known = first.number is not None and end.number is not None and isinstance(step, int)
        is_once = is_known and not _is_before(first + step, end)
        counter = self.var(first)
        with self.loop():
            yield first if is_once else counter.value
            counter.value = arithmetic("add", counter.value, step, "nsw")
            self.leave_unless(self.constant(not is_once and _is_before(counter.value, end), PRED))

    def _value(self, number: Integer) -> Value:
        return number if isinstance(number, Value) else self.constant(number)

    @contextmanager
    def _inside(self, region: _Region) -> Iterator[None]:
        self._regions.append(region)
        with self._writer.scope():
            yield
        self._regions.pop()

    def _join(self, label: str, paths: Sequence[tuple[str, dict[Variable, Value]]]) -> None:
        """Starts the basic block at which paths meet, each with its own values of the variables."""
        self._writer.begin_block(label)
        for variable, value in paths[0][1].items():
            incoming = [(block, values[variable]) for block, values in paths]
            variable.current = value
            if any(other.name != value.name for _, other in incoming):
                variable.current = _fresh_like(value)
                self._writer.statement(_phi(variable.current, incoming))


def _is_before(x: Value, y: Value) -> Condition:
    x, y = x.signed, y.signed
    return x < y if x.number is None or y.number is None else x.number < y.number


def _snapshot(region: _Region) -> dict[Variable, Value]:
    return {variable: variable.current for variable in region.on_entry}


def _fresh_like(value: Value) -> Value:
    return Value(value.writer, value.writer.fresh("%phi"), value.dtype, value.lanes)


def _phi(result: Value, incoming: Sequence[tuple[str, Value]]) -> str:
    pairs = ", ".join(f"[{value.name}, %{block}]" for block, value in incoming)
    return f"{result.name} = phi {result.type} {pairs}"
