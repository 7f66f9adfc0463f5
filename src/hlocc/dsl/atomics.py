"""Atomic updates of memory. Each takes the view whose first element it updates."""

from collections.abc import Callable

from hlocc.dsl import formats
from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.ref import SHARED, Ref
from hlocc.dsl.value import Condition, Value
from hlocc.ir import DType, dtypes
from hlocc.ir.dtypes import BF16, F16, F32, PRED, U32
from hlocc.targets import Target

ATOMIC_VECTOR_LANES = 4
_PAIRED_ATOMICS = {F16: ("cdna2", "cdna3", "cdna4", "rdna4"), BF16: ("cdna3", "cdna4", "rdna4")}
_INTEGER_OPS = {"add": "add", "and": "and", "or": "or", "xor": "xor", "maximum": "max", "minimum": "min"}


def has_vector_atomic_add(target: Target, dtype: DType) -> bool:
    """Whether the chip adds ATOMIC_VECTOR_LANES floats at once, as Hopper does, or in pairs, as some of AMD's do."""
    return target.family in _PAIRED_ATOMICS.get(dtype, ()) or (
        dtype in (F32, BF16, F16) and target.capability >= 90
    )


def atomic_add(place: Ref, value: Value) -> Value:
    """Adds an integer, and gives what was there before."""
    return _read_modify_write("add", place, value)


def atomic_combine(
    k: KernelBuilder, place: Ref, value: Value, combine: Callable[[Value, Value], Value], opcode: str | None
) -> None:
    """Replaces an element of a GPU's memory by `combine(old, value)`.

    `opcode` names the combiner if it is one op, for which the chip may have an instruction. A vector needs
    `has_vector_atomic_add`.
    """
    dtype = place.dtype
    if value.lanes > 1 and k.target.vendor == "amd":
        halves = formats.to_storage(value, dtype).bitcast(dtype)
        for lane in range(0, value.lanes, 2):
            _read_modify_write("fadd", place.at(lane), halves[lane : lane + 2])
    elif value.lanes > 1:
        _add_vector(place, value)
    elif opcode == "add" and dtype.is_float and dtype.bits in BY_VENDOR[k.target.vendor].float_atomic_bits:
        _read_modify_write("fadd", place, value.to(dtype))
    elif opcode in _INTEGER_OPS and dtype.is_integer and dtype.bits >= 32:
        op = _INTEGER_OPS[opcode]
        # An extreme moves only one way, so even a stale value spares most atomics on a contended element.
        may_change: Condition = True
        if op in ("max", "min"):
            may_change = value > place[0] if op == "max" else value < place[0]
            op = "u" + op if dtype.kind == "unsigned" else op
        with k.when(may_change):
            _read_modify_write(op, place, value)
    else:
        _compare_and_swap(k, place, value, combine)


def _ordering(place: Ref) -> str:
    if not place.writer.target.is_gpu:
        return "monotonic"
    vendor = BY_VENDOR[place.writer.target.vendor]
    return f"{vendor.block_scope if place.pointer.space == SHARED else vendor.device_scope} monotonic"


def _read_modify_write(op: str, place: Ref, value: Value) -> Value:
    text = f"atomicrmw {op} {place.pointer}, {value} {_ordering(place)}"
    if place.writer.target.is_gpu and place.pointer.space != SHARED:
        vendor = BY_VENDOR[place.writer.target.vendor]
        text += vendor.atomic_promises + (vendor.float_atomic_promises if op == "fadd" else "")
    return Value(place.writer, place.writer.effect(text), value.dtype, value.lanes)


def _add_vector(place: Ref, value: Value) -> None:
    if place.dtype is F32:
        parts, kind, register = list(value), "v4.f32", "f"
    else:
        parts = list(formats.to_storage(value, place.dtype).bitcast(U32))
        kind, register = f"noftz.v2.{place.dtype.name}x2", "r"
    slots = ", ".join(f"${n + 1}" for n in range(len(parts)))
    assembly = f"red.relaxed.gpu.global.add.{kind} [$0], {{{slots}}};"
    constraints = ",".join(["l", *[register] * len(parts), "~{memory}"])
    operands = ", ".join(map(str, [place.pointer, *parts]))
    place.writer.statement(f'call void asm sideeffect "{assembly}", "{constraints}"({operands})')


def _compare_and_swap(
    k: KernelBuilder, place: Ref, value: Value, combine: Callable[[Value, Value], Value]
) -> None:
    writer, dtype, word = place.writer, place.dtype, dtypes.unsigned(8 * place.dtype.itemsize)
    expected = k.var(place.viewed_as(word)[0])
    with k.loop():
        old = formats.from_storage(expected.value.bitcast(formats.storage_type(dtype)), dtype)
        new = formats.to_storage(combine(old, value), dtype).bitcast(word)
        result = writer.effect(
            f"cmpxchg {place.pointer}, {expected.value}, {new} {_ordering(place)} monotonic"
        )
        pair = f"{{{new.type}, i1}} {result}"
        expected.value = new.derive(f"extractvalue {pair}, 0")
        k.leave_unless(~new.derive(f"extractvalue {pair}, 1", PRED))
