"""How the SIMT GEMM and the GEMV reach their matrices."""

from collections.abc import Sequence

from hlocc.dsl import Ref, Value, clamp, from_storage, linear, register_type
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F32, S64, U32, U64
from hlocc.kernels.matmul.problem import Problem, View
from hlocc.kernels.microkernel import widen


def index_type(problems: Sequence[Problem], split_k: int) -> DType:
    return U64 if any(p.needs_64_bit_indices(split_k) for p in problems) else U32


def matrix(array: Ref, view: View, batch: Sequence[Value], starts: Sequence[Ref] = ()) -> Ref:
    """One matrix of a view's batch, moved by the indices that `starts` hold."""
    moves = [clamp(index[0].to(S64), 0, start.highest) for index, start in zip(starts, view.starts)]
    strides = [*view.batch, *(start.stride for start in view.starts), 1]
    return array.at(linear([*batch, *moves, view.offset], strides, array.index_type)).strided(
        view.row, view.column
    )


def result_matrix(array: Ref, p: Problem, batch: Sequence[Value], split: Value) -> Ref:
    """One matrix of the result, in the copy for a part of split-K."""
    return matrix(array.at(split * p.result_size), p.result, batch)


def fetch(source: Ref, i: Value | int, j: Value | int, count: int = 1) -> Value:
    """The bits of `count` aligned neighbours in memory. Converting them here would wait for the load."""
    return source.raw.vectors(count, aligned=True)[i, j]


def unpack(fetched: Value, source: DType, dtype: DType) -> list[Value]:
    """What was fetched from an array of `source`, as scalars of a wider type."""
    if source is BF16 and fetched.lanes > 1:  # one instruction for each half of a word
        halves = [half for word in fetched.bitcast(U32) for half in (word << 16, word & 0xFFFF0000)]
        return [half.bitcast(F32).to(dtype) for half in halves]
    return [widen(from_storage(element, source), source, dtype) for element in fetched]


def store(result: Ref, i: Value, j: Value, total: Value) -> None:
    result[i, j] = total.to(register_type(result.dtype))
