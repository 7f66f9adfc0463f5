"""Rewrites rare ops in terms of the core that fusion and the emitters know.

What an expansion makes is expanded in turn, so each may use any op. Complex numbers are split after the
ops that work on them, and narrow types are widened last.
"""

from collections.abc import Callable, Mapping
from functools import partial

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.ir import Instruction, Module, ops
from hlocc.ir.array import Array, make, operands_of
from hlocc.ir.rewrite import rewrite_module
from hlocc.passes.cleanup import dce, through_tuple
from hlocc.passes.context import Context
from hlocc.passes.expand import (
    argmax,
    basic,
    complex_split,
    narrow,
    sequential,
    special,
    windows,
)
from hlocc.passes.expand.custom_calls import Handler, custom_call

# Gives what replaces an instruction, or None to keep it.
Expansion = Callable[[Instruction], Array | None]
TargetExpansion = Callable[[Instruction, Context], Array | None]

_EXPANSIONS: dict[str, Expansion] = {
    **dict.fromkeys(special.FUNCTIONS, basic.special_function),
    **dict.fromkeys(("real", "imag"), basic.real_or_imag),
    **dict.fromkeys(("batch-norm-training", "batch-norm-inference", "batch-norm-grad"), basic.batch_norm),
    "next-after": lambda inst: special.next_after(*operands_of(inst)),
    "clamp": basic.clamp,
    "select": basic.select,
    "bitcast-convert": basic.bitcast_convert,
    "reduce-precision": basic.reduce_precision,
    "map": basic.map_,
    "reduce": lambda inst: basic.reduce(inst) or argmax.with_first_nan(inst),
    "reduce-window": windows.reduce_window,
    "select-and-scatter": windows.select_and_scatter,
    "after-all": lambda inst: make("after-all") if inst.operands else None,
}


def expand(
    module: Module,
    context: Context,
    of_families: Mapping[str, TargetExpansion],
    handlers: Mapping[str, Handler],
) -> None:
    """Expands with this package's rules and the kernel families', by opcode, and `handlers`, by call target."""
    expansions: dict[str, Expansion] = _EXPANSIONS | {
        "custom-call": partial(custom_call, handlers=handlers),
    }

    def by_opcode(inst: Instruction) -> Array | None:
        if in_steps := sequential.sequential(inst):
            return in_steps
        if inst.opcode in of_families:
            return of_families[inst.opcode](inst, context)
        return expansions[inst.opcode](inst) if inst.opcode in expansions else None

    _rewrite(module, by_opcode)
    types = {inst.dtype for computation in module.computations() for inst in computation.instructions}
    if any(dtype.is_complex for dtype in types):
        complex_split.split_entry(module)
        _rewrite(module, complex_split.split)
        _rewrite(module, by_opcode)
    if any(dtype.is_narrow for dtype in types):
        _rewrite(module, narrow.widen)


def _rewrite(module: Module, expansion: Expansion) -> None:
    def rule(inst: Instruction) -> Instruction | None:
        if inst.opcode == "get-tuple-element":
            return through_tuple(inst)
        try:
            replacement = expansion(inst)
        except (InvalidProgramError, UnsupportedError) as error:
            what = inst.op.target if isinstance(inst.op, ops.CustomCall) else inst.opcode
            raise type(error)(f"{inst.location or inst.name}: {what}: {error}") from None
        return replacement.inst if replacement else None

    rewrite_module(module, rule)
    dce(module)
