"""Writes a kernel's results: plain stores, and the read-modify-write of a scatter."""

from collections.abc import Sequence
from math import gcd

from hlocc.dsl import (
    ATOMIC_VECTOR_LANES,
    Condition,
    KernelBuilder,
    Ref,
    Value,
    apply_function,
    atomic_combine,
    has_vector_atomic_add,
    to_storage,
    vector,
)
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import in_lane
from hlocc.fusion.kernel import Store, needs_of

_MAX_SHUFFLED_FIELDS = 4  # that two rounds of shuffles interleave


def write(points: Sequence[Point], stores: Sequence[Store], active: Condition = True) -> None:
    """Runs the stores at each point. All loads come first, so that a kernel may overwrite what it reads."""
    for point in points:
        point.evaluate(needs_of(stores))
    for point in points:
        for fields in _records(point, stores):
            if len(fields) == 1:
                _write_store(point, fields[0], active & point.inside)
            else:
                with point.frame.k.when(active & point.inside):
                    _write_records(point, fields)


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
        return len(run) == 1 or point.lanes == 1 or point.stride(point.located(run[0].index)) == len(run)

    return [part for run in runs for part in ([run] if is_dense(run) else [[store] for store in run])]


def _write_records(point: Point, fields: list[Store]) -> None:
    """Interleaves the fields' lanes in registers, and stores them as vectors."""
    frame, lanes, buffer = point.frame, point.lanes, fields[0].buffer
    output, first = frame.buffers[buffer], in_lane(point.located(fields[0].index), 0)
    values = [to_storage(point.values[field.value].splat(lanes), output.dtype) for field in fields]
    if lanes > 1 and len(fields) <= _MAX_SHUFFLED_FIELDS and not frame.k.target.is_gpu:
        pairs = [x.shuffle(range(2 * lanes), y) for x, y in zip(values[::2], [*values[1::2], values[0]])]
        picks = [field * lanes + lane for lane in range(lanes) for field in range(len(fields))]
        output.raw[point.compute(first)] = pairs[0].shuffle(picks, pairs[-1])
        return
    parts = [value[lane] for lane in range(lanes) for value in values]
    width = (
        gcd(frame.alignment(buffer, first) // output.dtype.itemsize, len(parts))
        if frame.k.target.is_gpu
        else 1
    )
    pieces = output.raw.vectors(width, aligned=True)
    for start in range(0, len(parts), width):
        pieces[point.compute(first.plus(start))] = vector(parts[start : start + width])


def _write_store(point: Point, store: Store, active: Value) -> None:
    """One store: as a vector if its lanes are neighbours under one guard, and otherwise lane by lane."""
    k, output, index = point.frame.k, point.frame.buffers[store.buffer], point.located(store.index)
    value, first = point.values[store.value], in_lane(index, 0)
    guard = active if store.guard is None else point.values[store.guard] & active
    align = point.frame.alignment(store.buffer, first)
    is_vector = point.stride(index) == 1 and guard.lanes == 1
    if store.atomic and store.combiner and k.target.is_gpu:
        is_whole = point.lanes == ATOMIC_VECTOR_LANES and align >= point.lanes * output.dtype.itemsize
        is_vector &= is_whole and store.is_sum and has_vector_atomic_add(k.target, output.dtype)
    if point.lanes == 1 or is_vector:
        _update(k, store, output.at(point.compute(first)), value.splat(point.lanes), guard, align)
        return
    for lane, offset in enumerate(point.offsets(index)):
        _update(k, store, output.at(offset), value[lane], guard[lane], output.dtype.itemsize)


def _update(k: KernelBuilder, store: Store, place: Ref, value: Value, guard: Value, align: int) -> None:
    def combine(old: Value, new: Value) -> Value:
        assert store.combiner
        return apply_function(store.combiner, [old, new])[0].splat(new.lanes)

    with k.when(guard):
        if not store.combiner:
            place.store(0, value, align=align)
        elif store.atomic and k.target.is_gpu:
            atomic_combine(k, place, value, combine, store.combiner.opcode)
        else:
            place.store(0, combine(place.vectors(value.lanes).load(0, align=align), value), align=align)
