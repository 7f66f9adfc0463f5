"""What the ordering kernels share: arguments, rows of arrays, sort keys and the dealing out of work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlocc.codegen import types
from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Operand, Reg, Writer, integer
from hlocc.dsl.source import LlvmSource
from hlocc.intmath import ceil_div
from hlocc.ir import DType, dtypes
from hlocc.kernels.rows import Rows
from hlocc.kernels.sort.keys import Key
from hlocc.targets import Target

BLOCK = 256
_CPU_TASK_ELEMENTS = 1 << 14


def i32(value: int) -> Reg:
    return integer(value, "i32")


class Strip(NamedTuple):
    """Evenly spaced elements of a buffer."""

    w: Writer
    start: Reg
    dtype: DType
    stride: int = 1

    def _address(self, position: Operand) -> Reg:
        w = self.w
        offset = w.resize(position, "i64") if isinstance(position, Reg) else integer(int(position), "i64")
        offset = offset if self.stride == 1 else w.binary("mul nsw", offset, self.stride)
        return w.address(self.start, types.memory_type(self.dtype), offset)

    def offset(self, elements: Reg) -> "Strip":
        return self._replace(start=self.w.address(self.start, types.memory_type(self.dtype), elements))

    def row(self, rows: Rows, number: Reg) -> "Strip":
        w, number = self.w, self.w.resize(number, "i64")
        outer = w.binary("mul", w.binary("udiv", number, rows.inner), rows.length * rows.inner)
        return self.offset(w.binary("add", outer, w.binary("urem", number, rows.inner)))._replace(
            stride=rows.inner
        )

    def load_raw(self, position: Operand, lanes: int = 0, aligned: bool = False) -> Reg:
        """The bits as they are stored. Several lanes are neighbours in memory."""
        alignment = min(self.dtype.itemsize * (lanes or 1 if aligned else 1), 16)
        return self.w.load(self._address(position), types.memory_type(self.dtype), lanes, alignment)

    def store_raw(self, position: Operand, raw: Reg, aligned: bool = False) -> None:
        self.w.store(
            raw, self._address(position), min(self.dtype.itemsize * (raw.lanes or 1 if aligned else 1), 16)
        )

    def load(self, position: Operand, lanes: int = 0, aligned: bool = False) -> Reg:
        return types.from_memory(self.w, self.load_raw(position, lanes, aligned), self.dtype)

    def store(self, position: Operand, value: Reg, aligned: bool = False) -> None:
        self.store_raw(position, types.to_memory(self.w, value, self.dtype), aligned)


class Scaffold:
    """The kernel's function, around a body that handles one item of work."""

    def __init__(
        self,
        name: str,
        target: Target,
        reads: Sequence[DType],
        writes: Sequence[DType],
        shares_writes: bool = False,
    ) -> None:
        """With `shares_writes`, a GPU's threads read what others of their block wrote before a barrier."""
        self.name, count = name, len(reads) + len(writes)
        w = self.w = GpuWriter(target) if target.is_gpu else Writer(target)
        if isinstance(w, GpuWriter):
            pointers = w.arguments(count, len(reads), range(len(reads), count) if shares_writes else ())
        else:
            pointers = [
                w.load(w.address(Reg("%arguments", "ptr"), "ptr", n), "ptr", 0, 8) for n in range(count)
            ]
        strips = [Strip(w, pointer, dtype) for pointer, dtype in zip(pointers, (*reads, *writes))]
        self.reads, self.writes = strips[: len(reads)], strips[len(reads) :]

    @property
    def gpu(self) -> GpuWriter:
        assert isinstance(self.w, GpuWriter)
        return self.w

    def for_each(
        self, items: int, elements: int, body: Callable[[Reg], None], threads: int = 1, block: int = BLOCK
    ) -> LlvmSource:
        """Runs `body` on each item's number, an i64. On a GPU, `threads` threads run it together.

        `elements` is the size of an item, by which a CPU groups them into tasks.
        """
        w = self.w
        if isinstance(w, GpuWriter):
            per_block = block // threads
            item = w.binary("mul", w.resize(w.block_id(), "i64"), per_block)
            if per_block > 1:
                item = w.binary("add", item, w.resize(w.binary("udiv", w.thread_id(), threads), "i64"))
            with w.when(w.binary("icmp ult", item, items) if items % per_block else None):
                body(item)
            return w.source(self.name, (ceil_div(items, per_block), 1, 1), block)
        per_task = ceil_div(_CPU_TASK_ELEMENTS, elements)
        begin, end = (w.binary("mul", Reg(bound, "i64"), per_task) for bound in ("%begin", "%end"))
        w.loop(begin, w.intrinsic("umin", end, items), lambda item, _: body(item))
        text = w.finish(f"define void @{self.name}(ptr %arguments, i64 %begin, i64 %end) nounwind")
        return LlvmSource(text, (ceil_div(items, per_task), 1, 1))


def split(w: Writer, item: Reg, parts: int) -> tuple[Reg, Reg]:
    """The row of an item, and as an i32 which of the row's `parts` it is."""
    return w.binary("udiv", item, parts), w.resize(w.binary("urem", item, parts), "i32")


def selected(w: Writer, choice: Reg, xs: Sequence[Reg], ys: Sequence[Reg]) -> list[Reg]:
    return [w.select(choice, x, y) for x, y in zip(xs, ys)]


def repeat_while(
    w: Writer,
    state: Sequence[Reg],
    test: Callable[[list[Reg]], Reg],
    body: Callable[[list[Reg]], Sequence[Reg]],
) -> list[Reg]:
    """`while test(state): state = body(state)`."""
    head, inside, after, entry = w.fresh("head"), w.fresh("body"), w.fresh("after"), w.block
    phis = [Reg("%" + w.fresh("phi"), start.element, start.lanes) for start in state]
    w.do(f"br label %{head}")
    w.start(head)
    phis_at = len(w.lines)
    w.do(f"br {test(phis)}, label %{inside}, label %{after}")
    w.start(inside)
    with w.scope():
        results = body(phis)
    w.do(f"br label %{head}")
    w.lines[phis_at:phis_at] = [
        f"  {phi.name} = phi {phi.type} [{start.name}, %{entry}], [{result.name}, %{w.block}]"
        for phi, start, result in zip(phis, state, results)
    ]
    w.start(after)
    return phis


def key_type(key: Key) -> str:
    return "i64" if key.dtype.bits == 64 else "i32"


def key_bits(w: Writer, key: Key, raw: Sequence[Reg]) -> Reg:
    """An unsigned integer of the key's width that rises in the sorted order, from the operands' stored bits."""
    function, dtype = key.function, key.dtype
    operand_types = {node.attr: node.dtype for node in function.nodes if node.op == "argument"}
    result = function.nodes[function.results[0]]
    if result.op == "argument" and dtype is not dtypes.PRED:
        stored = raw[result.attr]  # a trip through registers could lose the sign of a NaN
    else:
        args = [
            types.from_memory(w, x, operand_types[n]) if n in operand_types else x for n, x in enumerate(raw)
        ]
        stored = types.to_memory(w, apply_function(w, function, args)[0], dtype)
    width = 8 * dtype.itemsize
    bits, sign = w.cast("bitcast", stored, f"i{width}"), 1 << width - 1
    if dtype.is_float:
        if not key.total_order:
            bits = w.select(w.binary("icmp eq", bits, sign), 0, bits)
        bits = w.binary("xor", bits, w.binary("or", w.binary("ashr", bits, width - 1), sign))
    elif dtype.kind == "signed":
        bits = w.binary("xor", bits, sign)
    return w.resize(w.binary("xor", bits, -1) if key.descending else bits, key_type(key))
