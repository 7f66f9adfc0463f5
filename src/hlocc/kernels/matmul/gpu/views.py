"""How the SIMT GEMM and the GEMV reach their matrices."""

from collections.abc import Sequence

from hlocc.dsl import Integer, Ref, Value, clamp, from_storage, linear, register_type
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F32, S64, U32, U64
from hlocc.kernels.matmul.problem import Problem, View
from hlocc.kernels.microkernel import widen


def index_type(problems: Sequence[Problem], split_k: int) -> DType:
    return U64 if any(p.needs_64_bit_indices(split_k) for p in problems) else U32


def matrix(array: Ref, view: View, batch: Sequence[Value], indices: Sequence[Ref] = ()) -> Ref:
    """One matrix of a view's batch, moved by its starts, which are read from `indices`."""
    moves = [
        clamp(
            indices[start.number].at(start.offset).strided(*start.batch)[tuple(batch)].to(S64),
            0,
            start.highest,
        )
        for start in view.starts
    ]
    strides = [*view.batch, *(start.stride for start in view.starts), 1]
    first = linear([*batch, *moves, view.offset], strides, array.index_type)
    return array.at(first).strided(view.row, view.column)


def in_segment(matrix: Ref, view: View, at: Value) -> Ref:
    """An operand, moved so that its strides lead to the elements of the segment that holds this place along K."""
    if not view.segment:
        return matrix
    return matrix.strided(view.segment.jump).at(at // view.segment.length).strided(*matrix.strides)


def result_matrix(array: Ref, p: Problem, batch: Sequence[Value], split: Value) -> Ref:
    """One matrix of the result, in the copy for a part of split-K."""
    return matrix(array.at(split * p.result_size), p.result, batch)


def fetch(source: Ref, i: Integer, j: Integer, count: int = 1) -> Value:
    """The bits of `count` aligned neighbours in memory. Converting them here would wait for the load."""
    return source.raw.vectors(count, aligned=True)[i, j]


def unpack(fetched: Value, view: View, dtype: DType) -> list[Value]:
    """What was fetched from a view, as scalars of the type in which they are multiplied."""
    source = view.dtype
    if source is BF16 and fetched.lanes > 1 and not view.narrowed:  # one instruction for each half of a word
        halves = [half for word in fetched.bitcast(U32) for half in (word << 16, word & 0xFFFF0000)]
        return [half.bitcast(F32).to(dtype) for half in halves]
    return [widen(from_storage(element, source), source, dtype, view.narrowed) for element in fetched]


def store(result: Ref, i: Value, j: Value, total: Value) -> None:
    result[i, j] = total.to(register_type(result.dtype))
