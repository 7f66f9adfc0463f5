"""Hopper's two asynchronous engines: bulk copies into LDS (TMA), and the products of a warpgroup (wgmma).

A warpgroup is a block of four waves. It multiplies a strip of 64 lines by a tile in LDS, and each thread holds two
neighbouring columns in every eight, of two lines. Factors are 16-bit floats, and sums are f32.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.formats import to_storage
from hlocc.dsl.ref import Pointer, Ref
from hlocc.dsl.value import Value, vector
from hlocc.intmath import round_up
from hlocc.ir import DType
from hlocc.ir.dtypes import F32, PRED, U32, U64

T = TypeVar("T")

WARPGROUP = 128  # threads
STRIP = 64  # lines
QUAD = 4  # the neighbouring lanes that share two lines
PANEL = 64  # elements of a line, which is what the swizzle spans
PIECE = 8  # elements that stay together in the swizzle
STEP = 16  # the terms of one instruction
_LINE_BYTES, _PATTERN_LINES = 128, 8
_PATTERN_BYTES = _PATTERN_LINES * _LINE_BYTES
_DESCRIPTOR_UNIT = 16  # bytes
# The swizzle, and the distance between patterns.
_DESCRIPTOR_TOP = 1 << 30 | _PATTERN_BYTES // _DESCRIPTOR_UNIT
_WAIT_FOR_PHASE = (
    "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }"
)
_ANY_THREAD = "{ .reg .pred p; setp.ne.u32 p, $1, 0; bar.red.or.pred p, 0, p; selp.u32 $0, 1, 0, p; }"
_ELECT = "{ .reg .pred p; elect.sync _|p, -1; selp.u32 $0, 1, 0, p; }"


class Tile(NamedTuple):
    """Lines in LDS, cut into panels. The pieces of a panel's line are exchanged by the line's number."""

    elements: Ref
    lines: int
    depth: int

    @staticmethod
    def allocate(k: KernelBuilder, dtype: DType, lines: int, depth: int, stages: int = 1) -> "Tile":
        count = stages * lines * round_up(depth, PANEL)
        return Tile(k.dynamic_shared(dtype, count, align=_PATTERN_BYTES), lines, depth)

    @property
    def size(self) -> int:
        return self.lines * round_up(self.depth, PANEL)

    def stage(self, number: Value) -> "Tile":
        return self._replace(elements=self.elements.at(number * self.size))

    def from_line(self, line: int) -> "Tile":
        return self._replace(elements=self.elements.at(line * PANEL))

    def store(self, line: Value, depth: Value, bits: Value) -> None:
        """Writes one piece. The engines see it after `publish`."""
        panel, along = divmod(depth, PANEL)
        position = (panel * self.lines + line) * PANEL + (along ^ line % _PATTERN_LINES * PIECE)
        self.elements.raw.vectors(PIECE, aligned=True)[position] = bits


def publish(k: KernelBuilder) -> None:
    """A barrier that also shows the threads' stores to the engines."""
    _instruction(k, "fence.proxy.async.shared::cta;")
    k.barrier()


def any_thread(k: KernelBuilder, condition: Value) -> Value:
    """A barrier that tells whether the condition holds in some thread."""
    [found] = _instruction(k, _ANY_THREAD, condition.to(U32), results=[U32])
    return k.ballot(found.to(PRED)) != 0  # so that ptxas knows all lanes to agree


def is_leader(k: KernelBuilder) -> Value:
    """True in one thread. ptxas knows that, and so needs no loop over the lanes that start a copy."""
    [elected] = _instruction(k, _ELECT, results=[U32])
    return (k.wave == 0) & elected.to(PRED)


def pinned(k: KernelBuilder, x: Value) -> Value:
    """The same u32. LLVM cannot move what is computed from it out of the branch that this is written in."""
    return _instruction(k, "mov.b32 $0, $1;", x, results=[U32])[0]


def exp2(x: Value) -> Value:
    """In one instruction, which flushes a subnormal result to zero."""
    return x.derive(
        f'call float asm "ex2.approx.ftz.f32 $0, $1;", "=f,f"({x}) nounwind willreturn memory(none)'
    )


class CopyRing:
    """Stages of tiles, which the bulk copy engine fills while the threads work. Step `n` has stage `n % stages`.

    The leader requests a step's tiles once no thread needs the stage any more.
    """

    def __init__(self, k: KernelBuilder, tiles: Sequence[Tile], maps: Sequence[Pointer], stages: int) -> None:
        self.k, self.tiles, self.maps, self.stages = k, tiles, maps, stages
        self.arrivals = k.dynamic_shared(U64, stages)
        with k.when(k.thread == 0):
            for stage in range(stages):
                _instruction(k, "mbarrier.init.shared::cta.b64 [$0], 1;", _address(self.arrivals.at(stage)))
        publish(k)

    def request(self, step: Value, corners: Sequence[Sequence[Value]]) -> None:
        """Starts the copies. Each corner has a tile's coordinates in its tensor map, but for the depth."""
        k, stage = self.k, step % self.stages
        arrival = _address(self.arrivals.at(stage))
        size = sum(tile.size * tile.elements.dtype.itemsize for tile in self.tiles)
        _instruction(k, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", arrival)
        for tile, tensor_map, corner in zip(self.tiles, self.maps, corners, strict=True):
            copy = (
                f"cp.async.bulk.tensor.{len(corner) + 1}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            )
            text = f"{copy} [$0], [$1, {_registers(3, len(corner) + 1)}], [$2];"
            for depth in range(0, tile.depth, PANEL):
                panel = _address(tile.stage(stage).elements.at(depth * tile.lines))
                _instruction(k, text, panel, tensor_map, arrival, k.constant(depth), *reversed(corner))

    def wait(self, step: Value) -> list[Tile]:
        turn, stage = divmod(step, self.stages)
        _instruction(self.k, _WAIT_FOR_PHASE, _address(self.arrivals.at(stage)), turn & 1)
        return [tile.stage(stage) for tile in self.tiles]


class Warpgroup:
    """Starts products, which run in order while the threads go on.

    Until they are `finished`, nothing may touch their sums.
    """

    def __init__(self, k: KernelBuilder) -> None:
        self.k = k

    def lines(self) -> list[Value]:
        """The two lines of a strip of which this thread holds sums."""
        return [self.k.wave * 16 + self.k.lane // QUAD + down for down in (0, 8)]

    def places(self, columns: int) -> list[tuple[int, Value]]:
        """For each of this thread's sums, which of its lines it is in, and its column."""
        own = self.k.lane % QUAD * 2
        return [(n // 2 % 2, own + (n // 4 * PIECE + n % 2)) for n in range(columns // 2)]

    def by_line(self, sums: Sequence[T]) -> list[list[T]]:
        """This thread's sums in each of its lines."""
        return [[x for n, x in enumerate(sums) if n // 2 % 2 == line] for line in range(2)]

    def dots(self, strip: Tile, tile: Tile) -> list[Value]:
        """The product of each line of a strip with each line of a tile."""
        count, text = tile.lines // 2, ""
        for depth in range(0, tile.depth, STEP):
            for n, (name, factor) in enumerate((("a", strip), ("b", tile))):
                panel, along = divmod(depth, PANEL)
                text += _advanced(name, count + n, panel * factor.lines * _LINE_BYTES + 2 * along)
            text += (
                f"{_opcode(tile, tile.lines)} {_registers(0, count)}, a, b, {int(depth > 0)}, 1, 1, 0, 0; "
            )
        return self._start(text, [_descriptor(strip), _descriptor(tile)], count)

    def weighted_lines(self, weights: Sequence[Value], tile: Tile, sums: Sequence[Value]) -> list[Value]:
        """`sums + weights @ tile`. The weights lie as the sums of `dots` do, and are rounded to the tile's type."""
        count, text = len(sums), ""
        pairs = (vector(weights[n : n + 2]) for n in range(0, len(weights), 2))
        words = [to_storage(pair, tile.elements.dtype).bitcast(U32) for pair in pairs]
        for step in range(tile.lines // STEP):
            text += _advanced("b", count, step * STEP * _LINE_BYTES)
            left = _registers(count + 1 + 4 * step, 4)
            text += f"{_opcode(tile, 2 * count)} {_registers(0, count)}, {left}, b, 1, 1, 1, 1; "
        return self._start(text, [_descriptor(tile), *words], count, sums)

    def finished(self, products: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """Waits for all products, and gives the sums of these, ready to be read."""
        held = [x for sums in products for x in sums]
        text = "wgmma.wait_group.sync.aligned 0;"
        ready = iter(_instruction(self.k, text, results=[F32] * len(held), updated=held))
        return [list(islice(ready, len(sums))) for sums in products]

    def _start(
        self, products: str, inputs: list[Value], count: int, sums: Sequence[Value] = ()
    ) -> list[Value]:
        text = f"wgmma.fence.sync.aligned; {products}wgmma.commit_group.sync.aligned;"
        text = f"{{ .reg .b64 a, b; .reg .b32 low; {text} }}"
        return _instruction(self.k, text, *inputs, results=[F32] * count, updated=sums)


def _opcode(tile: Tile, columns: int) -> str:
    name = tile.elements.dtype.name
    return f"wgmma.mma_async.sync.aligned.m{STRIP}n{columns}k{STEP}.f32.{name}.{name}"


def _descriptor(tile: Tile) -> Value:
    """The lower word of what tells a product where a tile lies: its address, and the distance between its panels."""
    start = (_address(tile.elements) & 0x3FFFF) // _DESCRIPTOR_UNIT
    return start | tile.lines * _LINE_BYTES // _DESCRIPTOR_UNIT << 16


def _advanced(register: str, descriptor: int, distance: int) -> str:
    """Sets a register to the descriptor in this operand, so many bytes further on."""
    low = f"add.u32 low, ${descriptor}, {distance // _DESCRIPTOR_UNIT};"
    return f"{low} mov.b64 {register}, {{low, {_DESCRIPTOR_TOP}}}; "


def _registers(first: int, count: int) -> str:
    return "{" + ",".join(f"${first + n}" for n in range(count)) + "}"


def _address(shared: Ref) -> Value:
    return Value(shared.writer, shared.writer.pure(f"ptrtoint {shared.pointer} to i32"), U32)


def _instruction(
    k: KernelBuilder,
    text: str,
    *inputs: Value | Pointer,
    results: Sequence[DType] = (),
    updated: Sequence[Value] = (),
) -> list[Value]:
    """PTX that keeps its place among the kernel's effects. The first results start with the values of `updated`."""
    writer = k.constant(0).writer
    constraints = ["=f" if dtype is F32 else "=r" for dtype in results]
    constraints += ["l" if isinstance(x, Pointer) else "r" for x in inputs]
    constraints += [*map(str, range(len(updated))), "~{memory}"]
    kinds = ["float" if dtype is F32 else "i32" for dtype in results]
    kind = "void" if not kinds else kinds[0] if len(kinds) == 1 else "{" + ",".join(kinds) + "}"
    arguments = ", ".join(map(str, [*inputs, *updated]))
    call = f'call {kind} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent'
    if not results:
        writer.statement(call)
        return []
    name = writer.effect(call)
    if len(results) == 1:
        return [Value(writer, name, results[0])]
    return [
        Value(writer, writer.effect(f"extractvalue {kind} {name}, {n}"), x) for n, x in enumerate(results)
    ]
