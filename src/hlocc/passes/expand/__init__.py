"""Rewrites rare ops in terms of the core that fusion and the emitters know.

What an expansion makes is expanded in turn, so each may use any op. Complex numbers are split after the
ops that work on them, and narrow types are widened last.
"""

from collections.abc import Callable
from functools import partial

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.ir import Instruction, Module
from hlocc.ir.array import Array, make, operands_of
from hlocc.ir.rewrite import rewrite_module
from hlocc.passes.cleanup import dce, through_tuple
from hlocc.passes.context import Context
from hlocc.passes.expand import (
    argmax,
    basic,
    complex_split,
    fft,
    linalg,
    narrow,
    ragged,
    random,
    scatter,
    sequential,
    special,
    windows,
)
from hlocc.passes.expand.custom_calls import CUSTOM_CALLS, custom_call

__all__ = ["CUSTOM_CALLS", "expand"]

Expansion = Callable[[Instruction], Array | None]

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
    "rng": random.rng,
    "rng-bit-generator": random.rng_bit_generator,
    "custom-call": custom_call,
    "ragged-dot": ragged.ragged_dot,
    "after-all": lambda inst: make("after-all") if inst.operands else None,
}


def expand(module: Module, context: Context) -> None:
    expansions: dict[str, Expansion] = _EXPANSIONS | {
        "fft": partial(fft.fft, on_gpu=context.target.is_gpu),
        "cholesky": partial(linalg.cholesky, on_gpu=context.target.is_gpu),
        "triangular-solve": partial(linalg.triangular_solve, on_gpu=context.target.is_gpu),
        "scatter": partial(
            scatter.scatter, deterministic=context.options.deterministic and context.target.is_gpu
        ),
    }

    def by_opcode(inst: Instruction) -> Array | None:
        expansion = expansions.get(inst.opcode)
        return sequential.sequential(inst) or (expansion(inst) if expansion else None)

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
            raise type(error)(f"{inst.location or inst.name}: {inst.opcode}: {error}") from None
        return replacement.inst if replacement else None

    rewrite_module(module, rule)
    dce(module)
