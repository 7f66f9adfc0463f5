"""The kernel language: typed values with operators, indexed views of memory, and `with` blocks for control flow.

A kernel is a Python function that runs once and writes LLVM IR for any target. Python's own `for` and `if`
therefore act while the kernel is built, and `k.range` and `k.when` when it runs:

    def build(k: KernelBuilder) -> None:
        x, y = k.arguments(reads=[F32], writes=[F32])
        with k.items(rows, work=columns) as row:
            total = k.var(k.constant(0.0, F32))
            with k.range(columns) as column:
                total.value += x.shaped(rows, columns)[row, column]
            y[row] = total.value
"""

from hlocc.dsl.atomics import ATOMIC_VECTOR_LANES, atomic_add, atomic_combine, has_vector_atomic_add
from hlocc.dsl.builder import BLOCK, KernelBuilder, Subroutine
from hlocc.dsl.collective import (
    Combine,
    add,
    match_lanes,
    reduce_lanes,
    reduce_team,
    reduce_wave,
    scan_wave,
    shuffle_up,
)
from hlocc.dsl.control import Variable, Variables
from hlocc.dsl.elementary import elementary
from hlocc.dsl.formats import from_storage, register_type, rounded, storage_type, to_storage
from hlocc.dsl.functions import (
    any_lane,
    bf16_dot,
    clamp,
    copysign,
    fma,
    fma_each,
    has_bf16_dot,
    iota,
    isnan,
    linear,
    maximum,
    minimum,
    popcount,
    saturating_subtract,
    select,
    select_each,
    sqrt,
    trailing_zeros,
    transpose,
    unravel,
)
from hlocc.dsl.ref import Ref
from hlocc.dsl.scalar_ops import apply_function, convert
from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.dsl.value import Condition, Integer, Operand, Value, map_lanes, vector

__all__ = [
    "ATOMIC_VECTOR_LANES",
    "BLOCK",
    "Combine",
    "Condition",
    "Integer",
    "KernelBuilder",
    "LlvmSource",
    "Operand",
    "Ref",
    "Subroutine",
    "TritonSource",
    "Value",
    "Variable",
    "Variables",
    "add",
    "any_lane",
    "apply_function",
    "atomic_add",
    "atomic_combine",
    "bf16_dot",
    "clamp",
    "convert",
    "copysign",
    "elementary",
    "fma",
    "fma_each",
    "from_storage",
    "has_bf16_dot",
    "has_vector_atomic_add",
    "iota",
    "isnan",
    "linear",
    "map_lanes",
    "match_lanes",
    "maximum",
    "minimum",
    "popcount",
    "reduce_lanes",
    "reduce_team",
    "reduce_wave",
    "register_type",
    "rounded",
    "saturating_subtract",
    "scan_wave",
    "select",
    "select_each",
    "shuffle_up",
    "sqrt",
    "storage_type",
    "to_storage",
    "trailing_zeros",
    "transpose",
    "unravel",
    "vector",
]
