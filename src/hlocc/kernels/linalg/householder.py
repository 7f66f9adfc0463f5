"""Blocked QR, and products with its reflectors. Leading axes are a batch.

The product of a panel's reflectors is 1 - V T V*, with T upper triangular, so applying it takes matrix products.
All panels have one shape, with zeros above their diagonal, so one loop body serves them. That body multiplies
those zeros too, so a large matrix is taken in stages, each on what the last has left.
"""

from hlocc.intmath import ceil_div, previous_power_of_two, round_up
from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import (
    Array,
    concatenate,
    copysign,
    for_loop,
    full,
    make,
    operands_of,
    pack,
    sqrt,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import columns_at, columns_of, identity, largest, rows_of, squared
from hlocc.kernels.linalg.triangular import PANEL, fits_block, require_panels
from hlocc.passes.context import Context

_QR_PANEL, _MIN_QR_PANEL = 64, 16  # columns
_CPU_PANEL_BYTES = 1 << 20  # each column is a pass over its panel, which should stay in a core's cache
_PRODUCT_PANEL = 128
_MIN_STAGED_SECONDS = 0.015  # of the products; each stage has kernels of its own to compile


def qr(op: ops.Qr, context: Context, a: Array) -> list[Array]:
    if not (done := _first_stage(context, a, min(a.dims[-2:]))):
        return _qr_by_panels(context, a)
    left, taus = _qr_by_panels(context, a[..., :done])
    [right] = reflect(ops.Reflect(adjoint=True), context, left, taus, a[..., done:])
    rest, later_taus = qr(op, context, right[..., done:, :])
    right = concatenate([right[..., :done, :], rest], -2)
    return [concatenate([left, right], -1), concatenate([taus, later_taus], -1)]


def _first_stage(context: Context, a: Array, reflectors: int) -> int:
    """How many reflectors to take before the matrix is cut down, or 0 if that gains too little."""
    seconds = context.target.machine.seconds(operations=2 * a.size * reflectors)
    is_worth_it = seconds > _MIN_STAGED_SECONDS and reflectors >= 3 * _PRODUCT_PANEL
    return round_up(reflectors // 3, _PRODUCT_PANEL) if is_worth_it else 0


def _qr_by_panels(context: Context, a: Array) -> list[Array]:
    *batch, m, n = a.dims
    count = min(m, n)
    has_kernel = context.target.is_gpu and fits_block(m, a.dtype)
    cached = previous_power_of_two(max(_CPU_PANEL_BYTES // (m * a.dtype.itemsize), _MIN_QR_PANEL))
    width = PANEL if has_kernel else min(count, _QR_PANEL, count if context.target.is_gpu else cached)
    panels = ceil_div(count, width)

    def factor(panel: Array, first: Array) -> list[Array]:
        return unpack(make(QrPanel(), panel, first)) if has_kernel else _factor_panel(panel, first)

    if n <= width:
        packed, taus = factor(a.pad([0], [width - n]), full((), 0, dtypes.S32))
        return [packed[..., :n], taus[..., :count]]

    def step(number: Array, a: Array, taus: Array) -> list[Array]:
        first = number * width
        panel, own = factor(columns_at(a, first, width), first)
        v = where(columns_of(panel) + first < count, _reflectors(panel, first), 0)
        weights = where(columns_of(a) >= first + width, (v @ _block_factor(v, own)).conj().mT @ a, 0)
        rest = where(columns_of(a) >= first + width, a - v @ weights, a)
        return [rest.updated(-1, first, panel), taus.updated(-1, first, own)]

    covered = panels * width
    a, taus = for_loop(panels, step, [a.pad([0], [max(covered - n, 0)]), full([*batch, covered], 0, a.dtype)])
    return [a[..., :n], taus[..., :count]]


@ops.define("qr-panel", 2)
class QrPanel(ops.InternalOp):
    """`qr` of PANEL columns, in the rows from the second operand on."""

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        panel, first = operands
        require_panels(panel, PANEL)
        require(panel.dims[-1] == PANEL and first == Shape(dtypes.S32), "expected one panel and a row")
        return Shape.tuple_of([panel, Shape(panel.dtype, (*panel.dims[:-2], PANEL))])

    def decompose(self, inst: Instruction) -> Instruction:
        return pack(_factor_panel(*operands_of(inst))).inst


def _factor_panel(panel: Array, first: Array) -> list[Array]:
    """QR of a panel's rows from `first` on. One pass gives a column's products with itself and all others."""

    def step(j: Array, panel: Array, taus: Array, first: Array) -> list[Array]:
        rows, columns, top = rows_of(panel), columns_of(panel), first + j
        old = panel.at(-1, j)
        column = where(rows >= top, old, 0)
        # What is left of a matrix of low rank shrinks into denormals, which have too few bits for a reflector.
        scale = largest(column, -2).astype(panel.dtype)
        tail = where(rows > top, column / scale, 0)
        head_row = where(top < panel.dims[-2], panel.at(-2, top), 0)
        head, rest = head_row.at(-1, j) / scale, squared(tail).sum(-2, keepdims=True)
        is_done = rest.eq(0) & head.imag.eq(0)
        beta = (-copysign(sqrt(squared(head) + rest), head.real)).astype(panel.dtype)
        tau, inverse = where(is_done, 0, (beta - head) / beta), where(is_done, 0, 1 / (head - beta))
        v = where(rows.eq(top), 1, tail * inverse)
        weights = tau.conj() * where(rows >= top, v.conj() * panel, 0).sum(-2, keepdims=True)
        packed = where(rows > top, v, where(rows.eq(top) & ~is_done, beta * scale, old))
        panel = where((columns > j) & (rows >= top), panel - v * weights, where(columns.eq(j), packed, panel))
        return [panel, taus.updated(-1, j, tau[..., 0]), first]

    *batch, _, width = panel.dims
    return for_loop(width, step, [panel, full([*batch, width], 0, panel.dtype), first])[:2]


def householder_product(op: ops.HouseholderProduct, context: Context, a: Array, taus: Array) -> list[Array]:
    q = identity(a)
    if done := _first_stage(context, a, taus.dims[-1]):
        [rest] = householder_product(op, context, a[..., done:, done:], taus[..., done:])
        q = where(columns_of(a) < done, q, rest.pad([done, done], [0, 0]))
        taus = taus[..., :done]
    return reflect(ops.Reflect(), context, a, taus, q)


def reflect(op: ops.Reflect, context: Context, a: Array, taus: Array, c: Array) -> list[Array]:
    *batch, m, _ = a.dims
    count = taus.dims[-1]
    width = min(count, _PRODUCT_PANEL)
    padding = round_up(count, width) - count
    panels = (count + padding) // width
    v = (
        _reflectors(a[..., :count], 0)
        .pad([0], [padding])
        .reshape([*batch, m, panels, width])
        .move_axis(-2, 0)
    )
    t = _block_factor(v, taus.pad([0], [padding]).reshape([*batch, panels, width]).move_axis(-2, 0))

    def step(i: Array, c: Array, v: Array, scaled: Array) -> list[Array]:
        number = i if op.adjoint else panels - 1 - i
        return [c - scaled.at(0, number)[0] @ (v.at(0, number)[0].conj().mT @ c), v, scaled]

    return for_loop(panels, step, [c, v, v @ (t.conj().mT if op.adjoint else t)])[:1]


def _reflectors(packed: Array, first: Array | int) -> Array:
    """V, from columns whose diagonal starts in row `first`."""
    depth = rows_of(packed) - columns_of(packed) - first
    return where(depth > 0, packed, depth.eq(0).astype(packed.dtype))


def _block_factor(v: Array, taus: Array) -> Array:
    """T. Its inverse is the strict upper triangle of V*V plus 1 / tau, here times tau, which may be zero."""
    products = taus[..., None] * (v.conj().mT @ v)
    solve = ops.TriangularSolve(left_side=True, lower=False, unit_diagonal=True)
    return make(solve, products, where(rows_of(products).eq(columns_of(products)), taus[..., None], 0))
