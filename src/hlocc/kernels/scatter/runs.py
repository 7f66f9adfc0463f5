"""The kernel that applies sorted updates to a table. An item of work is a few columns of a stretch of updates."""

from math import gcd

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import Scaffold, repeat_while
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.ir.match import identity_of
from hlocc.kernels.scatter.steps import CHUNK, Runs
from hlocc.targets import Target

_LANES = 4
_LOADS_IN_FLIGHT = 8


def emit(runs: Runs, name: str, target: Target) -> LlvmSource:
    kernel = Scaffold(name, target, runs.reads, (runs.dtype, *runs.leftover_types))
    w, lanes = kernel.w, gcd(runs.width, _LANES)
    groups, is_associative = runs.width // lanes, runs.combiner.opcode is not None

    def item(number: Reg) -> None:
        columns = _Columns(kernel, runs, w.binary("mul", w.binary("urem", number, groups), lanes), lanes)
        (columns.apply_chunk if is_associative else columns.apply_run)(w.binary("udiv", number, groups))

    return kernel.for_each((runs.chunks if is_associative else runs.count) * groups, CHUNK * lanes, item)


class _Columns:
    def __init__(self, kernel: Scaffold, runs: Runs, first: Reg, lanes: int) -> None:
        self.w, self.runs, self.first, self.lanes = kernel.w, runs, first, lanes if lanes > 1 else 0
        self.keys, self.updates, *self.order = kernel.reads
        self.table, *self.leftovers = kernel.writes

    def apply_chunk(self, chunk: Reg) -> None:
        w, begin = self.w, self.w.binary("mul", chunk, CHUNK)
        end = w.intrinsic("umin", w.binary("add", begin, CHUNK), self.runs.count)
        # -0 is what leaves a sum of -0 as it is.
        opcode = str(self.runs.combiner.opcode)
        identity = -0.0 if opcode == "add" else float(identity_of(opcode, self.runs.dtype))
        nothing = w.matched(identity, Reg("poison", types.register_type(self.runs.dtype), self.lanes))[0]

        def advance(first: Reg, carried: list[Reg]) -> list[Reg]:
            [total], positions = carried, [w.binary("add", first, n) for n in range(_LOADS_IN_FLIGHT + 1)]
            keys = [self._key(position) for position in positions]
            updates = [self._update(position) for position in positions[:-1]]
            rows = [self._row(key) for key in keys[:-1]]
            for key, following, update, row in zip(keys, keys[1:], updates, rows):
                total, ends = self._combine(total, update), w.binary("icmp ne", key, following)
                with w.when(w.binary("and", ends, self._is_row(key))):
                    self.table.store(self._place(key), self._combine(row, total), aligned=True)
                total = w.select(self._is_row(key), w.select(ends, nothing, total), nothing)
            return [total]

        [total] = w.loop(begin, end, advance, [nothing], _LOADS_IN_FLIGHT)
        if self.leftovers:
            with w.when(w.binary("icmp eq", self.first, 0)):
                self.leftovers[0].store(chunk, self._key(w.binary("sub", end, 1)))
            self.leftovers[1].store(self._place(chunk), total, aligned=True)

    def apply_run(self, start: Reg) -> None:
        """Of the run that starts at this position, if one does."""
        w, key = self.w, self._key(start)
        starts = w.binary("icmp ne", key, self._key(w.binary("sub", start, 1)))

        def advance(state: list[Reg]) -> list[Reg]:
            row = types.rounded(w, self._combine(state[1], self._update(state[0])), self.runs.dtype)
            return [w.binary("add", state[0], 1), row]

        with w.when(w.binary("and", starts, self._is_row(key))):
            state = [start, self._row(key)]
            state = repeat_while(w, state, lambda now: w.binary("icmp eq", self._key(now[0]), key), advance)
            self.table.store(self._place(key), state[1], aligned=True)

    def _combine(self, earlier: Reg, later: Reg) -> Reg:
        return self.w.spread(apply_function(self.w, self.runs.combiner, [earlier, later])[0], self.lanes)

    def _is_row(self, key: Reg) -> Reg:
        return self.w.binary("icmp ult", key, self.runs.rows)

    def _place(self, row: Reg) -> Reg:
        w = self.w
        return w.binary("add", w.binary("mul", w.resize(row, "i64"), self.runs.width), self.first)

    def _key(self, position: Reg) -> Reg:
        """-1 before the first update and after the last."""
        w, count = self.w, self.runs.count
        key = self.keys.load(w.intrinsic("umin", position, count - 1))
        return w.select(w.binary("icmp ult", position, count), key, -1)

    def _update(self, position: Reg) -> Reg:
        position = self.w.intrinsic("umin", position, self.runs.count - 1)
        row = self.order[0].load(position) if self.order else position
        return self.updates.load(self._place(row), self.lanes, aligned=True)

    def _row(self, key: Reg) -> Reg:
        row = self.w.intrinsic("umin", key, self.runs.rows - 1)
        return self.table.load(self._place(row), self.lanes, aligned=True)
