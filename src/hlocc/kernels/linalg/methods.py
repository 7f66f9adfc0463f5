"""The one place that chooses how a factorization or a triangular solve runs.

A method takes the op, the context and the operands, and gives the results, or None to leave them to the next. Its
operands are never empty, and are f32, f64, c64 or c128. It may use any of these ops, which are expanded in turn.
"""

from collections.abc import Callable, Sequence

from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, operands_of, pack_like, unpack
from hlocc.kernels.linalg import (
    elimination,
    host,
    householder,
    small,
    spectral,
    triangular,
    vendor,
)
from hlocc.kernels.linalg.matrices import identity
from hlocc.passes.context import Context

Method = Callable[..., Sequence[Array] | None]

# Best first. A `cholesky` or `triangular-solve` that no method takes is one that has a kernel as it is.
METHODS: dict[str, tuple[Method, ...]] = {
    "cholesky": (small.cholesky, vendor.cholesky, triangular.cholesky),
    "triangular-solve": (small.solve, vendor.solve, triangular.solve),
    "lu": (small.lu, vendor.lu, elimination.lu),
    "qr": (small.qr, vendor.qr, householder.qr),
    "householder-product": (
        small.householder_product,
        vendor.householder_product,
        householder.householder_product,
    ),
    "reflect": (small.reflect, householder.reflect),
    "eigh": (small.eigh, vendor.eigh, host.eigh, spectral.eigh),
    "svd": (small.svd, host.svd, spectral.svd),
}


def expand_factorization(inst: Instruction, context: Context) -> Array | None:
    operands, shapes = operands_of(inst), inst.shape.leaves()
    if not all(x.size for x in operands):
        return pack_like(inst, _of_empty_operands(inst))
    if operands[0].dtype.bits < 32:
        wide = unpack(make(inst.op, *(x.astype(dtypes.F32) for x in operands)))
        return pack_like(inst, [x.astype(shape.dtype) for x, shape in zip(wide, shapes)])
    for method in METHODS[inst.opcode]:
        if results := method(inst.op, context, *operands):
            return pack_like(inst, results)
    return None


def _of_empty_operands(inst: Instruction) -> list[Array]:
    """The results are empty too, but for an order of rows and an orthogonal factor, which change nothing."""
    if isinstance(inst.op, ops.Reflect):
        return operands_of(inst)[2:]
    blanks = [full(shape.dims, 0, shape.dtype) for shape in inst.shape.leaves()]
    return [iota(x.dims, -1) if x.dtype.is_integer else identity(x) if x.size else x for x in blanks]
