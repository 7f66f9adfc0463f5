"""Keeps all of f32's digits in products that are too small to gain from TF32."""

from dataclasses import replace
from math import prod

from hlocc.ir import Instruction, Module, build, dtypes, ops
from hlocc.ir.rewrite import rewrite_module
from hlocc.targets import Target

_NEGLIGIBLE_LAUNCHES = 0.1


def keep_small_products_exact(module: Module, target: Target) -> None:
    """This is for chips whose matrix unit takes both f32 and TF32, so that exactness costs no other kernel."""
    machine = target.machine

    def exact(inst: Instruction) -> Instruction | None:
        op = inst.op
        if not isinstance(op, ops.Dot) or op.precision != "default":
            return None
        terms = prod(inst.operands[0].dims[axis] for axis in op.lhs_contracting_dims)
        seconds = machine.seconds(multiply_adds=inst.shape.size * terms) * machine.slowdown("f32")
        if inst.dtype is not dtypes.F32 or seconds > machine.seconds(launches=_NEGLIGIBLE_LAUNCHES):
            return None
        return build.make(replace(op, precision="highest"), *inst.operands, shape=inst.shape)

    if {"f32", "tf32"} <= set(target.matrix_types):
        rewrite_module(module, exact)
