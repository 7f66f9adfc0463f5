"""Sinks cheap invariant work into the loops that only slice its result, where that moves fewer bytes.

    w' = convert(transpose(w));  loop { dot(x, w'[i]) }
    becomes   loop { dot(x, convert(transpose(w[:, i]))) }

A product or a fused kernel then reads `w` where it lies, and no copy of all the layers is made.
"""

from functools import partial
from math import prod
from typing import NamedTuple

from hlocc.intmath import ceil_div
from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.graph import users_of
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.loops.open_loop import OpenLoop, is_pure_loop, rewrite_loops
from hlocc.passes.loops.windows import Window, on_windows, operand_window
from hlocc.passes.rounding import mark_rounded

_CHEAP_ARITHMETIC = ("convert", "add", "subtract", "multiply", "negate", "select", "maximum", "minimum")
_SECTOR_BYTES = 64  # memory is read in pieces of about this size
_ASSUMED_TRIPS = 16  # of a loop without a trip count
_MAX_DEPTH = 8
# Each op in the loop costs this share of its result's bytes, so that work which is needed very often is done once.
_REDO_SHARE = 1 / 16


class Read(NamedTuple):
    window: Window
    times: float


def sink_invariants(module: Module) -> None:
    for computation in module.computations():
        if any(map(is_pure_loop, computation.census.callers)) and (sunk := _choose(computation)):
            mark_rounded(sunk)
            rewrite_loops(computation, partial(_sink, sunk))


def _choose(computation: Computation) -> set[Instruction]:
    """Returns the values that the loops should compute a window at a time."""
    users = users_of(computation)
    sunk: set[Instruction] = set()
    reads: dict[Instruction, list[Read]] = {}

    def is_only_sliced(value: Instruction) -> bool:
        """Whether the value need not be stored once its users are sunk."""
        return all(
            user.opcode != "tuple" and (is_pure_loop(user) or _is_cheap(user)) for user in users[value]
        )

    def cost_if_sunk(value: Instruction, read: Read, share: float, depth: int) -> float:
        window = operand_window(value, read.window) if _is_cheap(value) and depth < _MAX_DEPTH else None
        if window is None:
            return float("inf")
        redo = 0 if _is_view(value, window) else _REDO_SHARE * prod(read.window.sizes) * value.dtype.itemsize
        inner = Read(window, read.times)
        return read.times * redo + sum(
            min(cost_if_stored(x, inner, share), cost_if_sunk(x, inner, share, depth + 1))
            for x in dict.fromkeys(value.operands)
        )

    def cost_if_stored(value: Instruction, read: Read, share: float) -> float:
        making = _bytes_to_make(value) if is_only_sliced(value) else 0
        return share * making + read.times * _bytes_read(value.shape, read.window)

    for value in reversed(computation.instructions):
        if not _is_cheap(value) or not users[value]:
            continue
        found = [reads[user] if user in sunk else _reads_in(user, value) for user in users[value]]
        own = [read for each in found for read in each or ()]
        if None in found or not own:
            continue
        share = 1 / len(own)
        if sum(cost_if_sunk(value, r, share, 0) - cost_if_stored(value, r, share) for r in own) <= 0:
            sunk.add(value)
            reads[value] = [Read(w, r.times) for r in own if (w := operand_window(value, r.window))]
    return sunk


def _is_cheap(inst: Instruction) -> bool:
    return (inst.op.is_layout or inst.opcode in _CHEAP_ARITHMETIC) and inst.shape.size > 0


def _is_view(inst: Instruction, window: Window) -> bool:
    """Whether the op leaves the elements of its operand's window in their order."""
    if isinstance(inst.op, ops.Transpose):
        moving = [axis for axis in inst.op.dimensions if window.sizes[axis] != 1]
        return moving == sorted(moving)
    return inst.opcode in ("reshape", "slice", "broadcast")


def _reads_in(loop: Instruction, value: Instruction) -> list[Read] | None:
    """Returns the windows of `value` that a loop reads, or None if it does anything else with the value."""
    if not is_pure_loop(loop):
        return None
    op, reads = loop.op_as(ops.Loop), []
    for number in (n for n, x in enumerate(loop.operands) if x is value):
        parameter = op.body.parameters[number]
        is_tested = any(op.condition.parameters[number] in x.operands for x in op.condition.instructions)
        if is_tested or [n for n, x in enumerate(op.body.results) if x is parameter] != [number]:
            return None
        for user in (x for x in op.body.instructions if parameter in x.operands and x is not op.body.root):
            if user.opcode == "dynamic-slice" and parameter not in user.operands[1:] and user.shape.size:
                once = value.shape.size / user.shape.size
                reads.append(Read(Window.of(user), once if op.trip_count is None else op.trip_count))
            elif (inner := _reads_in(user, parameter)) is not None:
                trips = _ASSUMED_TRIPS if op.trip_count is None else op.trip_count
                reads += [Read(window, times * trips) for window, times in inner]
            else:
                return None
    return reads


def _bytes_read(shape: Shape, window: Window) -> int:
    """Returns the bytes of all the sectors that a window touches."""
    last_cut = max(window.starts, default=0)
    run = prod(window.sizes[last_cut:]) * shape.dtype.itemsize
    if all(size == 1 for size in shape.dims[:last_cut]):  # the next window gets the rest of the sector
        return run
    return prod(window.sizes[:last_cut]) * ceil_div(run, _SECTOR_BYTES) * _SECTOR_BYTES


def _bytes_to_make(value: Instruction) -> int:
    """Returns the traffic of one kernel that computes a cheap value from what has to be stored anyway."""
    source = value
    while source.opcode == "reshape":
        source = source.operands[0]
    if not _is_cheap(source):
        return 0
    level, sources = {source}, set()
    for _ in range(_MAX_DEPTH):
        sources |= {x for x in level if not _is_cheap(x)}
        level = {x for inst in level if _is_cheap(inst) for x in inst.operands}
    return value.shape.nbytes + sum(
        min(x.shape.size, value.shape.size) * x.dtype.itemsize for x in sources | level
    )


def _sink(sunk: set[Instruction], inst: Instruction, used: set[int] | None) -> list[Instruction] | None:
    """Returns the results of a loop in which, and in whose inner loops, each slice of a sunk value is computed."""
    if sunk.isdisjoint(inst.operands):
        return None
    loop = OpenLoop.of(inst.op_as(ops.Loop), inst.operands)

    def window_of(value: Instruction, window: Window) -> Instruction:
        inner = operand_window(value, window) if value in sunk else None
        if inner is None:
            return window.read(value)
        parts = {x: window_of(x, inner) for x in dict.fromkeys(value.operands)}
        return on_windows(value, window, [parts[x] for x in value.operands])

    def in_place(user: Instruction) -> Instruction | None:
        if user.opcode == "dynamic-slice" and user.operands[0] in sunk:
            return window_of(user.operands[0], Window.of(user))
        if is_pure_loop(user) and (results := _sink(sunk, user, None)):
            return build.pack(results)
        return through_tuple(user)

    loop.outer |= {x for value in sunk for x in value.operands}
    loop.substitute(in_place)
    return loop.close(used)
