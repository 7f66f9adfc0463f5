"""The factor rule of each op. An op that has none here is computed whole on every device."""

import math
import re
from collections.abc import Callable, Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, ops
from hlocc.ir.attributes import WindowDim
from hlocc.ir.match import combiner_opcode
from hlocc.ir.shape import other_axes
from hlocc.passes.expand.custom_calls import config_value
from hlocc.passes.spmd.factors import Role, Rule, Window

Builder = Callable[[Instruction, Rule], None]
_BUILDERS: dict[str, Builder] = {}

_BATCHED_CALLS = re.compile(
    r"Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors|(lapack|cusolver|hipsolver|cusparse)_.*"
)
_ELEMENTWISE_CALLS = re.compile(r"mhlo\.(erf|tan)|.*_(lgamma|digamma|threefry2x32)_ffi")
_FACTOR = re.compile(r"[a-z](?:_\d+)?")
_STATED_RULE = re.compile(r"<\s*\((.*)\)\s*->\s*\(([^)]*)\)\s*(?:\{([^}]*)\})?")


def rule_of(inst: Instruction) -> Rule:
    rule = Rule([x.shape for x in inst.operands], inst.shape.leaves())
    if all(shape.size for shape in rule.shapes):
        builder = _elementwise if inst.op.is_elementwise else _BUILDERS.get(inst.opcode)
        if builder:
            builder(inst, rule)
    return rule


def _rule(opcodes: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(opcodes.split(), builder))
        return builder

    return register


def _share(rule: Rule, dims: Sequence[int], role: Role = Role.PARALLEL) -> None:
    for dim in dims:
        rule.add_shared(dim, role)


@_rule("map iota sharding-constraint all-reduce collective-permute")
def _elementwise(inst: Instruction, rule: Rule) -> None:
    if len({shape.dims for shape in rule.shapes} - {()}) == 1:
        _share(rule, range(rule.shapes[-1].rank))


@_rule("all-gather reduce-scatter all-to-all")
def _regrouping(inst: Instruction, rule: Rule) -> None:
    op = inst.op
    if isinstance(op, ops.AllGather | ops.ReduceScatter) and len(inst.operands) == 1:
        _share(rule, other_axes(inst.shape.rank, [op.dimension]))
    elif isinstance(op, ops.AllToAll) and not inst.shape.is_tuple:
        _share(
            rule, [d for d in range(inst.shape.rank) if d not in (op.split_dimension, op.concat_dimension)]
        )


@_rule("bitcast-convert")
def _bitcast(inst: Instruction, rule: Rule) -> None:
    _share(rule, range(min(shape.rank for shape in rule.shapes)))


@_rule("broadcast")
def _broadcast(inst: Instruction, rule: Rule) -> None:
    targets, sizes = inst.op_as(ops.Broadcast).dimensions, inst.operands[0].dims
    sources = {target: dim for dim, target in enumerate(targets) if sizes[dim] == inst.dims[target]}
    for dim, size in enumerate(inst.dims):
        rule.add(size, [sources.get(dim), dim])


@_rule("transpose")
def _transpose(inst: Instruction, rule: Rule) -> None:
    for dim, source in enumerate(inst.op_as(ops.Transpose).dimensions):
        rule.add(inst.dims[dim], [source, dim])


@_rule("reshape")
def _reshape(inst: Instruction, rule: Rule) -> None:
    """Matches the two shapes from the left. Where they have no common factor, it skips to where they meet again."""
    sides = [[[dim, size] for dim, size in enumerate(shape.dims) if size > 1] for shape in rule.shapes]
    skipped = [1, 1]
    while sides[0] or sides[1]:
        common = math.gcd(sides[0][0][1], sides[1][0][1]) if skipped[0] == skipped[1] else 1
        if common > 1:
            rule.add(common, [side[0][0] for side in sides])
            for side in sides:
                side[0][1] //= common
        else:
            behind = skipped.index(min(skipped))
            dim, size = sides[behind][0]
            gap, remainder = divmod(max(skipped), min(skipped))
            step = gap if gap > 1 and not remainder and size % gap == 0 else size
            rule.add(step, [dim if n == behind else None for n in range(2)], Role.WHOLE)
            sides[behind][0][1] //= step
            skipped[behind] *= step
        sides = [[entry for entry in side if entry[1] > 1] for side in sides]


def _windowed(rule: Rule, dim: int, windows: Sequence[Window]) -> None:
    """Adds a factor along which each of the first operands is read through a window."""
    rule.add_shared(dim, Role.WINDOWED)
    rule.windows.update({(operand, dim): window for operand, window in enumerate(windows)})


@_rule("reverse")
def _reverse(inst: Instruction, rule: Rule) -> None:
    for dim, size in enumerate(inst.dims):
        if dim in inst.op_as(ops.Reverse).dimensions:
            _windowed(rule, dim, [Window(size - 1, -1)])
        else:
            rule.add_shared(dim)


@_rule("slice")
def _slice(inst: Instruction, rule: Rule) -> None:
    op = inst.op_as(ops.Slice)
    for dim, size in enumerate(inst.dims):
        if size == inst.operands[0].dims[dim]:
            rule.add_shared(dim)
        else:
            _windowed(rule, dim, [Window(op.starts[dim], op.strides[dim])])


@_rule("pad")
def _pad(inst: Instruction, rule: Rule) -> None:
    op = inst.op_as(ops.Pad)
    for dim, (low, high, interior) in enumerate(zip(op.low, op.high, op.interior)):
        if (low or high) and not interior:
            _windowed(rule, dim, [Window(-low)])
        else:
            rule.add_shared(dim, Role.WHOLE if interior else Role.PARALLEL)


@_rule("concatenate")
def _concatenate(inst: Instruction, rule: Rule) -> None:
    for dim in range(inst.shape.rank):
        if dim == inst.op_as(ops.Concatenate).dimension:
            sizes = [x.dims[dim] for x in inst.operands]
            _windowed(rule, dim, [Window(-sum(sizes[:n])) for n in range(len(sizes))])
        else:
            rule.add_shared(dim)


def _lookup_role(inst: Instruction) -> Role:
    """An element of a split dimension is read by its owner, and summed with the others' zeros."""
    return Role.WHOLE if inst.dtype.is_narrow else Role.REDUCED


@_rule("dynamic-slice")
def _dynamic_slice(inst: Instruction, rule: Rule) -> None:
    for dim, (size, wanted) in enumerate(zip(inst.operands[0].dims, inst.dims)):
        if size == wanted:
            rule.add_shared(dim)
        elif wanted == 1:
            rule.add(size, [dim, *[None] * len(inst.operands)], _lookup_role(inst))


@_rule("dynamic-update-slice")
def _dynamic_update_slice(inst: Instruction, rule: Rule) -> None:
    for dim, size in enumerate(inst.dims):
        update = dim if inst.operands[1].dims[dim] == size else None
        rule.add(size, [dim, update, *[None] * inst.shape.rank, dim])


@_rule("gather")
def _gather(inst: Instruction, rule: Rule) -> None:
    op, (x, indices) = inst.op_as(ops.Gather), inst.operands
    offsets = dict(
        zip(op.offset_dims, other_axes(x.shape.rank, op.collapsed_slice_dims, op.operand_batching_dims))
    )
    batching = dict(zip(op.start_indices_batching_dims, op.operand_batching_dims))
    index_dims = iter(other_axes(indices.shape.rank, [op.index_vector_dim]))
    for dim, size in enumerate(inst.dims):
        if dim not in offsets:
            index_dim = next(index_dims)
            rule.add(size, [batching.get(index_dim), index_dim, dim])
        elif size == x.dims[offsets[dim]]:
            rule.add(size, [offsets[dim], None, dim])
    for dim in op.start_index_map:
        if op.slice_sizes[dim] == 1 < x.dims[dim]:
            rule.add(x.dims[dim], [dim, None, None], _lookup_role(inst))


@_rule("scatter")
def _scatter(inst: Instruction, rule: Rule) -> None:
    op, count = inst.op_as(ops.Scatter), len(inst.operands) // 2
    x, indices, updates = inst.operands[0], inst.operands[count], inst.operands[-1]

    def add(size: int, dim: int | None, index_dim: int | None, update_dim: int | None, role: Role) -> None:
        dims = [*[dim] * count, index_dim, *[update_dim] * count, *[dim] * count]
        rule.add(size, dims, role, even=role is Role.REDUCED)

    def add_indexed(dim: int, extent: int) -> None:
        is_point = extent == 1 and dim in op.scatter_dims_to_operand_dims
        add(x.dims[dim], dim, None, None, Role.PARALLEL if is_point else Role.WHOLE)

    kept = other_axes(x.shape.rank, op.inserted_window_dims, op.input_batching_dims)
    windows = dict(zip(op.update_window_dims, kept))
    batching = dict(zip(op.scatter_indices_batching_dims, op.input_batching_dims))
    index_dims = iter(other_axes(indices.shape.rank, [op.index_vector_dim]))
    can_reduce = combiner_opcode(op.to_apply) is not None and not x.dtype.is_narrow
    for update_dim, size in enumerate(updates.dims):
        if update_dim not in windows:
            if (index_dim := next(index_dims)) in batching:
                add(size, batching[index_dim], index_dim, update_dim, Role.PARALLEL)
            else:
                add(size, None, index_dim, update_dim, Role.REDUCED if can_reduce else Role.WHOLE)
        elif size == x.dims[windows[update_dim]]:
            add(size, windows[update_dim], None, update_dim, Role.PARALLEL)
        else:
            add_indexed(windows[update_dim], size)
    for dim in op.inserted_window_dims:
        add_indexed(dim, 1)


@_rule("reduce")
def _reduce(inst: Instruction, rule: Rule) -> None:
    reduced, count, x = inst.op_as(ops.Reduce).dimensions, len(inst.operands) // 2, inst.operands[0]
    kept = other_axes(x.shape.rank, reduced)
    for dim, size in enumerate(x.dims):
        result, role = (None, Role.REDUCED) if dim in reduced else (kept.index(dim), Role.PARALLEL)
        rule.add(size, [*[dim] * count, *[None] * count, *[result] * count], role)


def _window_of(w: WindowDim) -> Window:
    return Window(-w.low, w.stride, (w.size - 1) * w.window_dilation + 1)


@_rule("reduce-window")
def _reduce_window(inst: Instruction, rule: Rule) -> None:
    """A window as long as its dimension is a cumulative sum, which a later pass must still recognize."""
    for dim, w in enumerate(inst.op_as(ops.ReduceWindow).window):
        if w == WindowDim(1):
            rule.add_shared(dim)
        elif w.base_dilation > 1 or w.size >= inst.operands[0].dims[dim]:
            rule.add_shared(dim, Role.WHOLE)
        else:
            _windowed(rule, dim, [_window_of(w)] * (len(inst.operands) // 2))


@_rule("select-and-scatter")
def _select_and_scatter(inst: Instruction, rule: Rule) -> None:
    for dim, w in enumerate(inst.op_as(ops.SelectAndScatter).window):
        rule.add_shared(dim, Role.PARALLEL if w == WindowDim(1) else Role.WHOLE)


@_rule("sort scan")
def _along_one_dimension(inst: Instruction, rule: Rule) -> None:
    assert isinstance(inst.op, ops.Sort | ops.Scan)
    for dim in range(inst.operands[0].shape.rank):
        rule.add_shared(dim, Role.WHOLE if dim == inst.op.dimension else Role.PARALLEL)


@_rule("topk")
def _top_k(inst: Instruction, rule: Rule) -> None:
    _share(rule, range(inst.operands[0].shape.rank - 1))


@_rule("batch-norm-inference")
def _batch_norm(inst: Instruction, rule: Rule) -> None:
    for dim, size in enumerate(inst.dims):
        vector = 0 if dim == inst.op_as(ops.BatchNorm).feature_index else None
        rule.add(size, [dim, *[vector] * 4, dim])


@_rule("dot ragged-dot")
def _dot(inst: Instruction, rule: Rule) -> None:
    op, (lhs, rhs, *group_sizes) = inst.op_as(ops.Contraction), inst.operands
    if any(sizes.shape.rank > 1 for sizes in group_sizes):
        return
    groups = op.rhs_group_dims if isinstance(op, ops.RaggedDot) else ()
    kept: list[tuple[int | None, int | None]] = [*zip(op.lhs_batch_dims, op.rhs_batch_dims)]
    kept += [(dim, None) for dim in other_axes(lhs.shape.rank, op.lhs_batch_dims, op.lhs_contracting_dims)]
    kept += [
        (None, d) for d in other_axes(rhs.shape.rank, op.rhs_batch_dims, op.rhs_contracting_dims, groups)
    ]
    unused = [None] * len(group_sizes)
    for dim, pair in enumerate(kept, inst.shape.rank - len(kept)):
        rule.add(inst.dims[dim], [*pair, *unused, dim])
    for left, right in zip(op.lhs_contracting_dims, op.rhs_contracting_dims):
        rule.add(lhs.dims[left], [left, right, *unused, None], Role.REDUCED)


@_rule("convolution")
def _convolution(inst: Instruction, rule: Rule) -> None:
    """A spatial dimension splits the outputs. In a kernel's gradient the window is the larger, and is split."""
    op, kernel = inst.op_as(ops.Convolution), inst.operands[1]
    axes, groups = op.dim_labels, op.feature_group_count * op.batch_group_count

    def add(size: int, dims: Sequence[int | None], role: Role = Role.PARALLEL) -> None:
        if size > 1:
            rule.add(size, dims, role)

    grouped = axes.input_batch if op.batch_group_count > 1 else axes.input_feature
    add(groups, [grouped, axes.kernel_output, axes.output_feature])
    add(inst.dims[axes.output_batch], [axes.input_batch, None, axes.output_batch])
    for w, source, tap, dim in zip(op.window, axes.input_spatial, axes.kernel_spatial, axes.output_spatial):
        if inst.dims[dim] >= w.size:
            rule.add(
                inst.dims[dim], [source, None, dim], Role.WHOLE if w.base_dilation > 1 else Role.WINDOWED
            )
            rule.windows[0, source] = _window_of(w)
        else:
            role = Role.WHOLE if w.base_dilation > 1 or w.reversed else Role.REDUCED
            rule.add(w.size, [source, tap, None], role, even=True)
            rule.windows[0, source] = Window(-w.low, w.window_dilation, (inst.dims[dim] - 1) * w.stride + 1)
    add(kernel.dims[axes.kernel_input], [axes.input_feature, axes.kernel_input, None], Role.REDUCED)
    add(inst.dims[axes.output_feature] // groups, [None, axes.kernel_output, axes.output_feature])


@_rule("cholesky fft")
def _on_last_dimensions(inst: Instruction, rule: Rule) -> None:
    batch = inst.shape.rank - (len(inst.op.fft_length) if isinstance(inst.op, ops.Fft) else 2)
    _share(rule, range(batch))
    whole = range(batch, inst.shape.rank)
    _share(rule, [dim for dim in whole if inst.dims[dim] == inst.operands[0].dims[dim]], Role.WHOLE)


@_rule("triangular-solve")
def _triangular_solve(inst: Instruction, rule: Rule) -> None:
    rows, columns = inst.shape.rank - 2, inst.shape.rank - 1
    solved, free = (rows, columns) if inst.op_as(ops.TriangularSolve).left_side else (columns, rows)
    _share(rule, range(rows))
    rule.add(inst.dims[free], [None, free, free])
    rule.add(inst.dims[solved], [None, solved, solved], Role.WHOLE)


@_rule("custom-call")
def _custom_call(inst: Instruction, rule: Rule) -> None:
    op, rank = inst.op_as(ops.CustomCall), max((shape.rank for shape in rule.shapes), default=0)
    if op.sharding_rule:
        _stated(op.sharding_rule, rule)
    elif _ELEMENTWISE_CALLS.fullmatch(op.target):
        _elementwise(inst, rule)
    elif op.target in ("TopK", "mhlo.topk"):
        _share(rule, range(rank - 1))
    elif op.target == "ApproxTopK":
        _share(rule, other_axes(rank, [config_value(inst, "reduction_dim")]))
    elif _BATCHED_CALLS.fullmatch(op.target) and len({s.dims[: max(rank - 2, 0)] for s in rule.shapes}) == 1:
        _share(rule, range(rank - 2))


def _stated(text: str, rule: Rule) -> None:
    """Reads Shardy's `<([i, k], [k, j])->([i, j]) {i=8, j=8, k=4}>`.

    Shardings propagate along every factor, but only one that all the arrays have is known to be safe to split.
    """
    found = _STATED_RULE.search(text)
    lists = re.findall(r"\[([^\]]*)\]", found[1] + found[2]) if found else []
    arrays = [[_FACTOR.findall(dim) for dim in names.split(",") if dim.strip()] for names in lists]
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", (found and found[3]) or "")}
    names = {name for array in arrays for dim in array for name in dim}
    if [len(array) for array in arrays] != [shape.rank for shape in rule.shapes] or not names <= sizes.keys():
        raise InvalidProgramError(f"the sharding rule {text} does not fit its call")
    special = " ".join(re.findall(r"(?:reduction|need_replication|permutation)=\{([^}]*)\}", text))
    for name, size in sizes.items():
        is_batch = all([name] in array for array in arrays) and name not in _FACTOR.findall(special)
        rule.add(size, [None] * len(arrays), Role.PARALLEL if is_batch else Role.WHOLE)
    numbers = {name: number for number, name in enumerate(sizes)}
    rule.dims = [[[numbers[name] for name in dim] for dim in array] for array in arrays]
