"""The methods for matrices that fit the registers of one team of threads."""

from hlocc.ir import Instruction, Shape, ops
from hlocc.ir.array import Array, make, operands_of, pack, unpack
from hlocc.kernels.linalg.columns import fits_registers
from hlocc.kernels.linalg.decompositions import product_by_columns, qr_by_columns
from hlocc.kernels.linalg.triangular import require_panels
from hlocc.passes.context import Context


def qr(op: ops.Qr, context: Context, a: Array) -> list[Array] | None:
    return unpack(make(RegisterQr(), a)) if fits_registers(a.dims[-2], a.dims[-1], a.dtype) else None


def householder_product(
    op: ops.HouseholderProduct, context: Context, a: Array, taus: Array
) -> list[Array] | None:
    return [make(RegisterProduct(), a, taus)] if fits_registers(a.dims[-2], a.dims[-1], a.dtype) else None


@ops.define("small-qr", 1)
class RegisterQr(ops.InternalOp):
    """`qr` of small real matrices."""

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require_panels(operands[0], 0)
        return ops.Qr().infer(operands, declared)

    def decompose(self, inst: Instruction) -> Instruction:
        return pack(qr_by_columns(*operands_of(inst))).inst


@ops.define("small-householder-product", 2)
class RegisterProduct(ops.InternalOp):
    """`householder-product` of small real matrices."""

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require_panels(operands[0], 0)
        return ops.HouseholderProduct().infer(operands, declared)

    def decompose(self, inst: Instruction) -> Instruction:
        return product_by_columns(*operands_of(inst)).inst
