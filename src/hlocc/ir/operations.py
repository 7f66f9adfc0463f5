"""How much arithmetic an instruction does."""

import math

from hlocc.ir import attention
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import ELEMENTWISE

_FREE = ("convert", "reinterpret")
MATRIX_OPS = ("matmul", "planned-convolution", "attention", "attention-gradient")


def operations(inst: Instruction) -> int:
    """A multiply-add counts as two, and any other elementwise op as one. Attention counts masked tiles too."""
    if inst.opcode == "matmul":
        return sum(2 * p.batches * p.m * p.n * p.k for p in inst.attrs["problems"])
    if inst.opcode == "planned-convolution":
        c = inst.attrs["convolution"]
        return int(2 * c.pixels * c.patch * c.groups * c.features)
    if inst.opcode in MATRIX_OPS:
        form = inst.attrs["form"]
        products = [form.product] if isinstance(form, attention.Forward) else form.products
        depths = [form.scores.query.depth, *(product.factor.depth for product in products)]
        depths += [form.upstream[0].depth] if getattr(form, "upstream", None) else []
        return 2 * form.scores.batch * form.scores.rows * form.scores.keys * sum(depths)
    if inst.opcode in ("reduce", "scan"):
        return inst.operands[0].shape.size
    if inst.opcode == "reduce-window":
        return inst.shape.leaves()[0].size * math.prod(dim.size for dim in inst.attrs["window"])
    if inst.opcode == "scatter":
        return inst.operands[-1].shape.size
    if inst.opcode in ELEMENTWISE and inst.opcode not in _FREE and inst.operands[-1].dtype.is_float:
        return inst.shape.size * (2 if inst.opcode == "fma" else 1)
    return 0
