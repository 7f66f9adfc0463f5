"""Writes a kernel's results: plain stores, and the read-modify-write of a scatter."""

from collections.abc import Sequence
from math import gcd

from hlocc.codegen import types
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Reg, Writer
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.kernel import Store, store_needs
from hlocc.ir import DType, dtypes
from hlocc.loops.scalar import Function
from hlocc.targets import Target

_INTEGER_ATOMICS = {"add": "add", "and": "and", "or": "or", "xor": "xor", "maximum": "max", "minimum": "min"}


def needs_of(stores: Sequence[Store]) -> list[int]:
    return [number for store in stores for number in store_needs(store)]


def write_all(point: Point, stores: Sequence[Store], active: Reg | None = None) -> None:
    """Every load comes before any store, so that a kernel may overwrite what it reads."""
    point.evaluate(needs_of(stores))
    for record in _records(point, stores):
        if len(record) > 1:
            with point.w.when(active):
                _write_records(point, record)
        else:
            _write(point, record[0], active)


def _records(point: Point, stores: Sequence[Store]) -> list[list[Store]]:
    """The stores in runs. Those of a longer run are fields that fill a stretch of memory together."""
    runs: list[list[Store]] = []
    for store in stores:
        last = runs[-1][-1] if runs else None
        is_next = last and last._replace(index=last.index.plus(1), value=store.value) == store
        if is_next and store.guard is None and not store.combiner:
            runs[-1].append(store)
        else:
            runs.append([store])

    def is_dense(run: list[Store]) -> bool:
        return len(run) > 1 and (not point.lanes or point.stride(point.located(run[0].index)) == len(run))

    return [part for run in runs for part in ([run] if is_dense(run) else [[store] for store in run])]


def _write_records(point: Point, fields: list[Store]) -> None:
    w, buffer, lanes = point.w, fields[0].buffer, point.lanes or 1
    dtype, first = point.frame.kernel.buffers[buffer].dtype, point.in_lane(point.located(fields[0].index), 0)
    values = [types.to_memory(w, w.spread(point.values[f.value], point.lanes), dtype) for f in fields]
    if point.lanes and len(fields) <= 4 and not w.target.is_gpu:
        pairs = [w.shuffle(x, range(2 * lanes), y) for x, y in zip(values[::2], [*values[1::2], values[0]])]
        picks = [field * lanes + lane for lane in range(lanes) for field in range(len(fields))]
        w.store(
            w.shuffle(pairs[0], picks, pairs[-1]), point.address(buffer, point.compute(first)), dtype.itemsize
        )
        return
    parts = [w.lane(value, lane) for lane in range(lanes) for value in values]
    align = point.alignment(buffer, first) if w.target.is_gpu else dtype.itemsize
    width = gcd(align // dtype.itemsize, len(parts))
    for start in range(0, len(parts), width):
        piece = w.vector(parts[start : start + width]) if width > 1 else parts[start]
        w.store(piece, point.address(buffer, point.compute(first.plus(start))), width * dtype.itemsize)


def adds_vectors_atomically(target: Target, store: Store, dtype: DType) -> bool:
    """Hopper and later add four floats in one instruction. A lone 16-bit one takes a compare-and-swap loop."""
    is_sum = store.combiner is not None and store.combiner.opcode == "add"
    return is_sum and dtype in (dtypes.F32, dtypes.BF16, dtypes.F16) and target.capability >= 90


def _write(point: Point, store: Store, active: Reg | None) -> None:
    w, dtype, index = point.w, point.frame.kernel.buffers[store.buffer].dtype, point.located(store.index)
    value = point.values[store.value]
    guard = None if store.guard is None else point.values[store.guard]
    if active is not None:
        guard = active if guard is None else w.binary("and", guard, active)
    atomic = store.atomic and w.target.is_gpu and store.combiner is not None
    if not point.lanes or (point.stride(index) == 1 and not (guard and guard.lanes)):
        first = point.in_lane(index, 0)
        align = point.alignment(store.buffer, first)
        if not (atomic and point.lanes) or (
            point.lanes == 4
            and align >= 4 * dtype.itemsize
            and adds_vectors_atomically(w.target, store, dtype)
        ):
            address = point.address(store.buffer, point.compute(first))
            _put(w, w.spread(value, point.lanes), address, dtype, align, guard, store.combiner, atomic)
            return
    for lane, offset in enumerate(point.offsets(index)):
        address, allowed = point.address(store.buffer, offset), guard and w.lane(guard, lane)
        _put(w, w.lane(value, lane), address, dtype, dtype.itemsize, allowed, store.combiner, atomic)


def _put(
    w: Writer,
    value: Reg,
    address: Reg,
    dtype: DType,
    align: int,
    guard: Reg | None,
    combiner: Function | None,
    atomic: bool,
) -> None:
    with w.when(guard):
        if combiner and atomic:
            _combine_atomically(w, value, address, dtype, combiner)
            return
        if combiner:
            old = types.from_memory(w, w.load(address, types.memory_type(dtype), value.lanes, align), dtype)
            value = w.spread(apply_function(w, combiner, [old, value])[0], value.lanes)
        w.store(types.to_memory(w, value, dtype), address, align)


def _combine_atomically(w: Writer, value: Reg, address: Reg, dtype: DType, combiner: Function) -> None:
    is_amd = w.target.vendor == "amd"
    ordering = f'syncscope("{"agent" if is_amd else "device"}") monotonic'
    # Without these promises, AMD's hardware atomics silently become compare-and-swap loops.
    promises = ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}" if is_amd else ""
    if value.lanes and dtype.bits == 16:
        pairs = w.pure(f"bitcast {types.to_memory(w, value, dtype)} to <2 x i32>", "i32", 2)
        assembly = f"red.relaxed.gpu.global.add.noftz.v2.{dtype.name}x2 [$0], {{$1, $2}};"
        operands = f"{address}, {w.lane(pairs, 0)}, {w.lane(pairs, 1)}"
        w.do(f'call void asm sideeffect "{assembly}", "l,r,r,~{{memory}}"({operands})')
    elif value.lanes:
        operands = ", ".join(str(w.lane(value, lane)) for lane in range(4))
        assembly = "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};"
        w.do(f'call void asm sideeffect "{assembly}", "l,f,f,f,f,~{{memory}}"({address}, {operands})')
    elif combiner.opcode == "add" and dtype.is_float and (dtype.bits >= 32 or not is_amd):
        if dtype.bits == 16:
            value = w.cast("fptrunc", value, "bfloat" if dtype is dtypes.BF16 else "half")
        promises += ", !amdgpu.ignore.denormal.mode !{}" if is_amd else ""
        w.effect(f"atomicrmw fadd {address}, {value} {ordering}{promises}", value.element)
    elif combiner.opcode in _INTEGER_ATOMICS and dtype.is_integer and dtype.bits >= 32:
        op = _INTEGER_ATOMICS[combiner.opcode]
        op = "u" + op if op in ("max", "min") and dtype.kind == "unsigned" else op
        with w.when(_could_change(w, value, address, dtype, op)):
            w.effect(f"atomicrmw {op} {address}, {value} {ordering}{promises}", value.element)
    else:
        _compare_and_swap(w, value, address, dtype, combiner, ordering)


def _could_change(w: Writer, value: Reg, address: Reg, dtype: DType, op: str) -> Reg | None:
    """An extreme only moves one way, so even a stale value spares most of the atomics on a busy element."""
    beats = {"max": "sgt", "min": "slt", "umax": "ugt", "umin": "ult"}.get(op)
    return (
        w.binary(f"icmp {beats}", value, w.load(address, value.element, 0, dtype.itemsize)) if beats else None
    )


def _compare_and_swap(
    w: Writer, value: Reg, address: Reg, dtype: DType, combiner: Function, ordering: str
) -> None:
    word = f"i{8 * dtype.itemsize}"
    first, entry = w.load(address, word, 0, dtype.itemsize), w.block
    retry, done, expected = w.fresh("retry"), w.fresh("done"), Reg("%" + w.fresh(), word)
    w.do(f"br label %{retry}")
    w.start(retry)
    phi_at = len(w.lines)
    old = types.from_memory(w, w.cast("bitcast", expected, types.memory_type(dtype)), dtype)
    new = w.cast("bitcast", types.to_memory(w, apply_function(w, combiner, [old, value])[0], dtype), word)
    pair = w.effect(f"cmpxchg {address}, {expected}, {new} {ordering} monotonic", f"{{{word}, i1}}")
    seen, swapped = w.effect(f"extractvalue {pair}, 0", word), w.effect(f"extractvalue {pair}, 1", "i1")
    w.lines.insert(
        phi_at, f"  {expected.name} = phi {word} [{first.name}, %{entry}], [{seen.name}, %{w.block}]"
    )
    w.do(f"br {swapped}, label %{done}, label %{retry}")
    w.start(done)
