"""What one device computes for an op, once its operands are split as the op's factors are.

Most ops are the same op on blocks. Those here have sizes in their attributes, take indices into the whole array, or
must keep the padding of an uneven split out of a sum.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, concatenate, constant, full, iota, make, maximum, minimum, unpack, where
from hlocc.ir.attributes import WindowDim
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.ir.shape import other_axes
from hlocc.passes.spmd.choose import Choice, halos
from hlocc.passes.spmd.device import Device, Team, identity, resized, signed
from hlocc.passes.spmd.factors import Role, Rule


class Local(NamedTuple):
    results: list[Array]
    # What combines the terms, if a reduced factor is split; None if they are combined already.
    combiner: str | None = "add"


class Site:
    """An op, how it is split, and the blocks of its operands."""

    def __init__(
        self, device: Device, inst: Instruction, rule: Rule, choice: Choice, operands: list[Array]
    ) -> None:
        self.device, self.inst, self.rule, self.choice, self.operands = device, inst, rule, choice, operands
        self.layouts = [rule.layout(number, choice.split) for number in range(len(rule.shapes))]
        blocks = [device.grid.block(shape, layout) for shape, layout in zip(rule.shapes, self.layouts)]
        self.results = blocks[rule.operand_count :]
        self.reducers = device.team(rule.reduced_axes(choice.split))

    def apply(self, op: ops.Op, operands: Sequence[Array]) -> list[Array]:
        shape = Shape.tuple_of(self.results) if self.inst.shape.is_tuple else self.results[0]
        return unpack(Array(Instruction(op, shape, [x.inst for x in operands])))

    def team(self, array: int, dim: int) -> Team:
        return self.device.team(self.layouts[array][dim])

    def offset(self, dim: int) -> Array:
        """Where the block of the first operand starts."""
        return self.device.own(self.team(0, dim).positions * self.operands[0].dims[dim])

    def split_dims(self, array: int, role: Role | None = None) -> list[int]:
        return [
            dim
            for dim, factors in enumerate(self.rule.dims[array])
            if any(self.choice.split.get(f) and role in (None, self.rule.factors[f].role) for f in factors)
        ]

    def windowed_dims(self) -> list[int]:
        return [dim for dim in self.split_dims(0) if (0, dim) in self.rule.windows]

    def with_halos(self, operand: int, x: Array, background: Array) -> Array:
        for dim, axes, halo in halos(self.rule, operand, self.choice.split, self.device.grid):
            read = halo.from_blocks if self.choice.operands[operand][dim] else halo.from_whole
            x = read(self.device, x, dim, self.device.team(axes), background)
        return x

    def masked(self, operand: int, fill: Array) -> Array:
        x, sizes = self.operands[operand], self.rule.shapes[operand].dims
        for dim in self.split_dims(operand, Role.REDUCED):
            if (operand, dim) not in self.rule.windows:
                x = self.device.masked(x, dim, self.team(operand, dim), sizes[dim], fill)
        return x


_Form = Callable[[Site], Local]
_FORMS: dict[str, _Form] = {}


def local_op(site: Site) -> Local:
    if site.choice.split and site.inst.opcode in _FORMS:
        return _FORMS[site.inst.opcode](site)
    return Local(site.apply(site.inst.op, site.operands))


def _form(opcodes: str) -> Callable[[_Form], _Form]:
    def register(form: _Form) -> _Form:
        _FORMS.update(dict.fromkeys(opcodes.split(), form))
        return form

    return register


def _zero(x: Array) -> Array:
    return full((), 0, x.dtype)


@_form("iota")
def _iota(site: Site) -> Local:
    dim, [block] = site.inst.op_as(ops.Iota).iota_dimension, site.results
    if dim not in site.split_dims(0):
        return Local([iota(block.dims, dim, block.dtype)])
    starts = site.team(0, dim).positions * block.dims[dim]
    return Local([site.device.indices(block.dims, dim, starts).astype(block.dtype)])


@_form("reverse")
def _reverse(site: Site) -> Local:
    [x] = site.operands
    return Local(site.apply(site.inst.op, [site.with_halos(0, x, _zero(x))]))


@_form("slice")
def _slice(site: Site) -> Local:
    op, x = site.inst.op_as(ops.Slice), site.with_halos(0, site.operands[0], _zero(site.operands[0]))
    for dim in site.split_dims(0):
        op = replace(op, starts=resized(op.starts, dim, 0), limits=resized(op.limits, dim, x.dims[dim]))
    return Local(site.apply(op, [x]))


@_form("pad")
def _pad(site: Site) -> Local:
    op, (x, value) = site.inst.op_as(ops.Pad), site.operands
    for dim in site.windowed_dims():
        op = replace(op, low=resized(op.low, dim, 0), high=resized(op.high, dim, 0))
    return Local(site.apply(op, [site.with_halos(0, x, value), value]))


@_form("concatenate")
def _concatenate(site: Site) -> Local:
    if not site.windowed_dims():
        return Local(site.apply(site.inst.op, site.operands))
    result = _zero(site.operands[0])
    for number, x in enumerate(site.operands):
        result = site.with_halos(number, x, result)
    return Local([result])


@_form("reduce-window")
def _reduce_window(site: Site) -> Local:
    op, count = site.inst.op_as(ops.ReduceWindow), len(site.operands) // 2
    window = [w._replace(low=0, high=0) if d in site.windowed_dims() else w for d, w in enumerate(op.window)]
    inits = site.operands[count:]
    arrays = [site.with_halos(number, site.operands[number], init) for number, init in enumerate(inits)]
    return Local(site.apply(replace(op, window=tuple(window)), [*arrays, *inits]))


@_form("convolution")
def _convolution(site: Site) -> Local:
    op, axes = site.inst.op_as(ops.Convolution), site.inst.op_as(ops.Convolution).dim_labels
    image, kernel = (site.masked(number, _zero(x)) for number, x in enumerate(site.operands))
    window: list[WindowDim] = [
        w._replace(size=kernel.dims[tap], low=0, high=0) if dim in site.windowed_dims() else w
        for w, dim, tap in zip(op.window, axes.input_spatial, axes.kernel_spatial)
    ]
    # Groups, if any, are the first factor.
    group_members = site.device.grid.count(site.choice.split.get(0, ()))
    op = replace(
        op,
        window=tuple(window),
        feature_group_count=ceil_div(op.feature_group_count, group_members),
        batch_group_count=ceil_div(op.batch_group_count, group_members),
    )
    return Local(site.apply(op, [site.with_halos(0, image, _zero(image)), kernel]))


@_form("dot ragged-dot")
def _dot(site: Site) -> Local:
    op, operands = site.inst.op, [site.masked(number, _zero(x)) for number, x in enumerate(site.operands)]
    if isinstance(op, ops.RaggedDot) and (dim := op.lhs_ragged_dims[0]) in site.split_dims(0):
        sizes, offset = signed(operands[2]), site.offset(dim)
        ends = sizes.cumsum(0) - offset.astype(sizes.dtype)
        first, last = (_clamped(edge, operands[0].dims[dim]) for edge in (ends - sizes, ends))
        operands[2] = last - first
    return Local(site.apply(op, operands), _sum_of(site.inst.dtype))


def _sum_of(dtype: DType) -> str:
    return "or" if dtype is dtypes.PRED else "add"


def _clamped(index: Array, highest: int) -> Array:
    return minimum(maximum(index, 0), highest)


def _counted_once(site: Site, start: Array, combiner: str) -> Array:
    """Returns the value that each device's term starts from, so that together they count `start` once."""
    is_zero = combiner == "add" and splat_value(start.inst) == 0
    return (
        start if is_zero or site.reducers.size == 1 else site.device.on_first(start, site.reducers, combiner)
    )


@_form("reduce")
def _reduce(site: Site) -> Local:
    op, count = site.inst.op_as(ops.Reduce), len(site.operands) // 2
    inits, combiner = site.operands[count:], combiner_opcode(op.to_apply)
    if combiner and not inits[0].dtype.is_narrow:
        x = site.masked(0, identity(combiner, site.operands[0].dtype))
        return Local(site.apply(op, [x, _counted_once(site, inits[0], combiner)]), combiner)
    terms = site.apply(op, [*(site.masked(number, init) for number, init in enumerate(inits)), *inits])
    if site.reducers.size > 1:
        stacks = [site.device.all_gather(term[None], 0, site.reducers) for term in terms]
        terms = site.apply(replace(op, dimensions=(0,)), [*stacks, *inits])
    return Local(terms, None)


def _own_index(site: Site, dim: int, index: Array) -> tuple[Array, Array]:
    """Returns an index into the first operand as one into its block, and whether it falls inside."""
    index = _clamped(signed(index), site.rule.shapes[0].dims[dim] - 1)
    index = index - site.offset(dim).astype(index.dtype)
    return index, (index >= 0) & (index < site.operands[0].dims[dim])


def _where_owned(x: Array, owned: Sequence[Array]) -> Local:
    combiner = _sum_of(x.dtype)
    if owned:
        x = where(functools.reduce(Array.__and__, owned), x, identity(combiner, x.dtype))
    return Local([x], combiner)


@_form("dynamic-slice")
def _dynamic_slice(site: Site) -> Local:
    x, *starts = site.operands
    own = {dim: _own_index(site, dim, starts[dim]) for dim in site.split_dims(0, Role.REDUCED)}
    starts = [own[dim][0] if dim in own else start for dim, start in enumerate(starts)]
    [part] = site.apply(ops.DynamicSlice(site.results[0].dims), [x, *starts])
    return _where_owned(part, [is_inside for _, is_inside in own.values()])


@_form("dynamic-update-slice")
def _dynamic_update_slice(site: Site) -> Local:
    """Where the update covers part of a split dimension, each device rewrites the nearest stretch of its block."""
    x, update, *starts = site.operands
    dims = [dim for dim in site.split_dims(0) if not site.layouts[1][dim]]
    inside = []
    for dim in dims:
        size, length = update.dims[dim], min(update.dims[dim], x.dims[dim])
        start = _clamped(signed(starts[dim]), site.inst.dims[dim] - size)
        start = start - site.offset(dim).astype(start.dtype)
        starts[dim] = _clamped(start, x.dims[dim] - length)
        index = iota([length], 0, start.dtype) + (starts[dim] - start)
        if size > 1:
            margins = resized([0] * x.rank, dim, length)
            corner = [index[0] + length if d == dim else _zero(start) for d in range(x.rank)]
            update = make(
                ops.DynamicSlice(resized(update.dims, dim, length)), update.pad(margins, margins), *corner
            )
        inside.append((index >= 0) & (index < size))
    if dims:
        masks = (mask.broadcast(update.dims, [dim]) for dim, mask in zip(dims, inside))
        old = make(ops.DynamicSlice(update.dims), x, *starts)
        update = where(functools.reduce(Array.__and__, masks), update, old)
    return Local(site.apply(site.inst.op, [x, update, *starts]))


def _columns(indices: Array, vector_dim: int) -> list[Array]:
    """Returns each entry of the index vectors, with the vector's dimension kept."""
    indices = signed(indices[..., None] if vector_dim == indices.rank else indices)
    before = (slice(None),) * vector_dim
    return [indices[(*before, slice(n, n + 1))] for n in range(indices.dims[vector_dim])]


@_form("gather")
def _gather(site: Site) -> Local:
    op, (x, indices), [result] = site.inst.op_as(ops.Gather), site.operands, site.results
    op = replace(op, slice_sizes=tuple(np.minimum(op.slice_sizes, x.dims).tolist()))
    owned = []
    if looked_up := site.split_dims(0, Role.REDUCED):
        columns, batch = _columns(indices, op.index_vector_dim), other_axes(result.rank, op.offset_dims)
        for dim in looked_up:
            entry = op.start_index_map.index(dim)
            columns[entry], is_inside = _own_index(site, dim, columns[entry])
            owned.append(is_inside.reshape([result.dims[d] for d in batch]).broadcast(result.dims, batch))
        indices = concatenate(columns, op.index_vector_dim)
    return _where_owned(site.apply(op, [x, indices])[0], owned)


@_form("scatter")
def _scatter(site: Site) -> Local:
    """An update for another device's block falls outside this one, and so is dropped."""
    op, operands, count = site.inst.op_as(ops.Scatter), list(site.operands), len(site.operands) // 2
    in_updates = {factor for factors in site.rule.dims[count + 1] for factor in factors}
    if indexed := [dim for dim in site.split_dims(0) if in_updates.isdisjoint(site.rule.dims[0][dim])]:
        columns = _columns(operands[count], op.index_vector_dim)
        for dim in indexed:
            entry = op.scatter_dims_to_operand_dims.index(dim)
            column = maximum(columns[entry], constant(-1, columns[entry].dtype))
            columns[entry] = column - site.offset(dim).astype(column.dtype)
        operands[count] = concatenate(columns, op.index_vector_dim)
    combiner = combiner_opcode(op.to_apply) or "add"
    operands[0] = _counted_once(site, operands[0], combiner)
    return Local(site.apply(op, operands), combiner)
