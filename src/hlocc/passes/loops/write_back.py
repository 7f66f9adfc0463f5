"""Writes a stack directly where a program takes a slice out, updates it, and writes it back.

    s[i] = scatter(s[i], p, u);  read(s[i])     becomes   s = scatter(s, (i, p), u);  read(s[i])

Layers that are unrolled do the same with constant indices, or `stack` all the updated slices at the end.
"""

from math import prod

from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.graph import Users, post_order, users_of
from hlocc.ir.match import splat_value
from hlocc.ir.rewrite import rewrite
from hlocc.ir.shape import other_axes
from hlocc.passes.cleanup import remove_dead, through_tuple
from hlocc.passes.guarded_writes import WRITES
from hlocc.passes.loops.views import View
from hlocc.passes.loops.windows import Window

# A smaller slice is rewritten within its readers' kernels faster than a launch updates it.
MIN_SLICE_BYTES = 1 << 15
PICKS = ("dynamic-slice", "slice", "gather")


def is_worth_updating(part: Instruction) -> bool:
    return part.shape.nbytes >= MIN_SLICE_BYTES


def path_to(value: Instruction) -> list[Instruction]:
    """Returns the array from which writes and changes of layout make `value`, followed by each of those."""
    path = [value]
    while path[-1].opcode in ("reshape", "transpose") or is_plain_write(path[-1]):
        path.append(path[-1].operands[0])
    return path[::-1]


def is_plain_write(inst: Instruction) -> bool:
    return inst.opcode in WRITES and inst.shape == inst.operands[0].shape and inst.shape.size > 0


def views_along(path: list[Instruction]) -> list[View] | None:
    """Returns each value on a path from a slice as a view of the stack, if the last lies as the first does."""
    read, window = path[0], Window.of(path[0])
    if len(window.starts) != 1 or not read.shape.size:
        return None
    [(axis, index)] = window.starts.items()
    stack = read.operands[0]
    if read.dims[axis] != 1:
        return None
    views = []
    view: View | None = View(stack, other_axes(stack.shape.rank, [axis]), index)
    for inst in [build.make("reshape", read, shape=read.shape), *path[1:]]:
        if (view := view and view.after(inst)) is None:
            return None
        views.append(view)
    last = views[-1]
    lies_alike = last.is_in_order and prod(last.base.dims[: last.stack_axes[0]]) == prod(stack.dims[:axis])
    return views if lies_alike else None


# Unrolled layers


def update_unrolled_layers(computation: Computation) -> None:
    """Lets each layer take its slice from the stack that it writes the slice back to, and then write directly."""
    if any(inst.opcode == "concatenate" and is_worth_updating(inst) for inst in computation.instructions):
        rewrite(computation, lambda inst: _as_write_backs(inst) if inst.opcode == "concatenate" else None)
    has_changed = False
    for write in filter(_is_write_back, computation.instructions):
        path, stack = path_to(write.operands[1]), write.operands[0]
        read, place = path[0], _known_place(write)
        if place is None or _known_place(read) != place or not any(x.opcode in WRITES for x in path):
            continue
        earlier = stack
        while earlier is not read.operands[0] and _is_other_slice(earlier, place):
            earlier = earlier.operands[0]
        if earlier is read.operands[0] and (earlier is stack or read not in post_order([stack])):
            dynamic = Window.of(write).read(stack)
            read.opcode, read.op, read.operands = dynamic.opcode, dynamic.op, dynamic.operands
            has_changed = True
    if has_changed:
        computation.instructions = post_order(computation.instructions)
        remove_dead(computation)
        write_directly(computation)


def _known_place(inst: Instruction) -> tuple[int, int] | None:
    """Returns the axis and the index of a slice or an update that is one thick along one axis, if they are known."""
    if isinstance(inst.op, ops.Slice):
        cut = [
            (axis, n)
            for axis, n in enumerate(inst.op.starts)
            if inst.dims[axis] != inst.operands[0].dims[axis]
        ]
        return cut[0] if len(cut) == 1 and inst.dims[cut[0][0]] == 1 else None
    if inst.opcode != "dynamic-update-slice" or len((window := Window.of(inst)).starts) != 1:
        return None
    [(axis, start)] = window.starts.items()
    if (index := splat_value(start)) is None or window.sizes[axis] != 1:
        return None
    return axis, min(max(int(index), 0), inst.dims[axis] - 1)


def _is_other_slice(inst: Instruction, place: tuple[int, int]) -> bool:
    own = _known_place(inst) if inst.opcode == "dynamic-update-slice" else None
    return own is not None and own[0] == place[0] and own != place


def _as_write_backs(inst: Instruction) -> Instruction | None:
    """Returns a concatenation of the updated slices of one stack as updates of that stack."""
    axis, paths = inst.op_as(ops.Concatenate).dimension, [path_to(piece) for piece in inst.operands]
    if any(_known_place(path[0]) != (axis, n) or path[0].opcode != "slice" for n, path in enumerate(paths)):
        return None
    stack = paths[0][0].operands[0]
    is_whole = all(path[0].operands[0] is stack and path[0].dims == path[-1].dims for path in paths)
    is_written = all(any(x.opcode in WRITES for x in path) for path in paths)
    if not (is_whole and is_written and stack.shape == inst.shape and is_worth_updating(inst.operands[0])):
        return None
    for number, piece in enumerate(inst.operands):
        stack = Window(piece.dims, {axis: build.full(Shape(dtypes.S32), number)}).write(stack, piece)
    return stack


# Direct writes


def _is_write_back(inst: Instruction) -> bool:
    return inst.opcode == "dynamic-update-slice" and is_worth_updating(inst.operands[1])


def write_directly(computation: Computation) -> None:
    writes = list(filter(_is_write_back, computation.instructions))
    users = users_of(computation) if writes else {}
    replacements: dict[Instruction, Instruction] = {}
    for write in reversed(writes):
        found = _direct_writes(write, users)
        if replacements.keys().isdisjoint([*found, write.operands[0]]):
            replacements |= found
    if replacements:
        rewrite(computation, lambda inst: replacements.get(inst) or through_tuple(inst))


def _direct_writes(write: Instruction, users: Users) -> dict[Instruction, Instruction]:
    """Returns what replaces the write back of an updated slice, and each form of that slice which is read."""
    stack, path = write.operands[0], path_to(write.operands[1])
    read = path[0]
    if read.opcode != "dynamic-slice" or read.operands[0] is not stack or Window.of(read) != Window.of(write):
        return {}
    if (views := views_along(path)) is None:
        return {}
    readers = {
        value: [x for x in users[value] if x is not following or x.operands.count(value) > 1]
        for value, following in zip(path, [*path[1:], write])
    }
    changes = [n for n, value in enumerate(path) if value.opcode in WRITES]
    is_read_from = [any(readers[value] for value in path[n:]) for n in changes]
    if any(is_read_from) and len(users[stack]) > 2:
        return {}  # another reader of the old stack may have to wait for the new slice

    replacements = {write: build.reshape(views[-1].base, stack.dims)}
    is_result_read = any(user.opcode != "tuple" for user in users[write])
    overwrites = [user for user in users[write] if user.opcode in (*WRITES, "loop", "switch")]
    for place, (value, view) in enumerate(zip(path, views)):
        later = [
            path[n] for n, is_read in zip(changes, is_read_from) if n > place and (is_read or is_result_read)
        ]
        replacements[value] = view.read()
        if readers[value] and not _can_run_before(readers[value], later[:1] + overwrites, users):
            picks = [x for x in readers[value] if x.opcode in PICKS]
            if picks != readers[value]:
                replacements[value] = _stored(replacements[value])
            else:
                replacements |= {x: _stored(x.with_operands(x.operands)) for x in picks}
    return replacements


def _can_run_before(readers: list[Instruction], writes: list[Instruction], users: Users) -> bool:
    """Whether each kernel that the readers end up in can run before these writes.

    Fusion moves a read as far as the next product. Past a write, the whole stack would be copied for it.
    """
    if not writes:
        return True
    pending, after = list(writes), set(writes)
    for inst in pending:
        pending += (fresh := [user for user in users[inst] if user not in after])
        after.update(fresh)
    reached = list(readers)
    for inst in reached:
        is_fused = inst.op.is_layout or inst.op.is_elementwise or inst.opcode in PICKS
        if inst in after or not (is_fused or inst.opcode in ("dot", "barrier")):
            return False
        reached += [user for user in users[inst] if is_fused and user not in reached]
    return True


def _stored(value: Instruction) -> Instruction:
    return build.element(build.make("barrier", value), 0)
