"""Arguments that are not in memory: a prologue computes each element on load, and an epilogue changes it on store."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.control import ControlFlow
from hlocc.dsl.formats import from_storage, register_type, to_storage
from hlocc.dsl.functions import iota, linear
from hlocc.dsl.ref import Indices, Pointer, Ref
from hlocc.dsl.scalar_ops import apply_node
from hlocc.dsl.value import Operand, Value, constant, map_lanes
from hlocc.ir import DType, Shape
from hlocc.ir.dtypes import PRED, U32, U64
from hlocc.loops import index as ix
from hlocc.loops.scalar import Function

_VECTOR, _LANE = range(2)  # the variables into which a position is split


class Formula(NamedTuple):
    """The element of an array of `shape` whose flat position is variable 0, from loads of `sources`.

    Those are the buffers from 1 on. In an epilogue, buffer 0 is the value that the kernel stores.
    """

    function: Function
    shape: Shape
    sources: tuple[Shape, ...]


def computed_arguments(
    k: KernelBuilder,
    formulas: Mapping[int, Formula],
    reads: Sequence[DType],
    writes: Sequence[DType],
    aliased: Container[int],
    align: int,
) -> list[Ref]:
    """What a kernel takes for its arguments. It really has the formulas' sources, its other reads and its writes."""
    types, sources = [*reads, *writes], [x.dtype for formula in formulas.values() for x in formula.sources]
    kept = [n for n in range(len(types)) if n >= len(reads) or n not in formulas]
    real = [*sources, *(formulas[n].shape.dtype if n in formulas else types[n] for n in kept)]
    aliased = [place for place, n in enumerate(kept, len(sources)) if n in aliased]
    refs = iter(k.arguments(real[: -len(writes)], real[-len(writes) :], aliased=aliased, align=align))
    arrays = {n: list(islice(refs, len(formula.sources))) for n, formula in formulas.items()}
    views, start = dict(zip(kept, refs)), k.constant(0, U64)
    for n, formula in formulas.items():
        views[n] = _ComputedRef(
            start.writer, _pointer(start), types[n], formula=formula, sources=arrays[n], result=views.get(n)
        )
    return [views[n] for n in range(len(types))]


def _pointer(position: Value) -> Pointer:
    return Pointer(position.name, position.type)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ComputedRef(Ref):
    """A view whose pointer is a flat position. Values cross it as the bits that memory would have held."""

    formula: Formula
    sources: list[Ref]
    result: Ref | None  # where an epilogue stores

    def address(self, indices: Indices) -> Pointer:
        return _pointer(self._position(indices))

    def _position(self, indices: Indices) -> Value:
        offset = linear(indices if isinstance(indices, tuple) else (indices,), self.strides, U64)
        return Value(self.writer, self.pointer.name, U64) + offset

    def load(self, indices: Indices, *, align: int = 0) -> Value:
        assert self.result is None, "a result with an epilogue cannot be read back"
        element = self._evaluate(self._position(indices), self.lanes)
        return from_storage(to_storage(element, self.formula.shape.dtype), self.dtype)

    def store(self, indices: Indices, value: Operand, *, align: int = 0, volatile: bool = False) -> None:
        assert self.result is not None, "an operand with a prologue cannot be written"
        if not isinstance(value, Value):
            value = constant(self.writer, value, register_type(self.dtype))
        position, lanes = self._position(indices), max(value.lanes, self.lanes)
        element = self._evaluate(position, lanes, stored=to_storage(value, self.dtype))
        self.result.vectors(lanes, aligned=self.is_aligned)[position] = element

    def _evaluate(self, position: Value, lanes: int, stored: Value | None = None) -> Value:
        function, shape, sources = self.formula
        dtype = U32 if max(x.size for x in (shape, *sources)) < 1 << 31 else U64
        step, zero = lanes if self.is_aligned else 1, constant(self.writer, 0, dtype)
        split = (
            ix.variable(_VECTOR, (shape.size - lanes) // step + 1).times(step).plus(ix.variable(_LANE, lanes))
        )
        vector, each_lane = position.to(dtype) // step, iota(zero, lanes)
        values: list[Value] = []

        def value_of(index: ix.Index, lane: Value) -> Value:
            total = zero + index.offset
            for atom, factor in index.terms:
                if atom.kind == ix.QUOTIENT:
                    term = value_of(atom.inner, lane) // atom.number
                else:
                    term = values[atom.number] if atom.kind == ix.LOADED else (vector, lane)[atom.number]
                total += term.to(dtype) * factor
            return total

        for node in function.nodes:
            if node.index is None:
                source = function.nodes[node.args[0]].dtype if node.args else node.dtype
                values.append(apply_node(self.writer, node, [values[arg] for arg in node.args], source))
            elif node.op == "index":
                values.append(value_of(ix.substitute(node.index, (split,)), each_lane).to(node.dtype))
            elif stored is not None and node.buffer == 0:
                values.append(from_storage(stored, node.dtype))
            else:
                index = ix.substitute(node.index, (split,))
                values.append(_gather(self.sources[node.buffer - 1], index, each_lane, value_of))
        return values[function.results[0]].splat(lanes)


def _gather(
    array: Ref, index: ix.Index, each_lane: Value, value_of: Callable[[ix.Index, Value], Value]
) -> Value:
    """The element at an index in each lane, by one load wherever those are neighbours or all the same."""
    k, lanes, lane = ControlFlow(array.writer), each_lane.lanes, ix.variable(_LANE, each_lane.lanes)
    first_lane, last_lane = (k.constant(n, each_lane.dtype) for n in (0, lanes - 1))
    first, stride = value_of(index, first_lane), sum(f for atom, f in index.terms if (atom, 1) in lane.terms)
    if first.lanes > 1 or stride not in (0, 1):
        return map_lanes(array.load, value_of(index, each_lane))
    run = lanes if stride == 1 else 1
    if index.stride(_LANE) is not None:
        return array.vectors(run, aligned=ix.remainder(index, run) == ix.variable(_LANE, run))[first]
    # A quotient that is the same in the first and the last lane is so in all, if those within it are.
    crosses_row = k.constant(False, PRED)
    for quotient in (ix.Index(((atom, 1),)) for atom in index.atoms() if atom.kind == ix.QUOTIENT):
        crosses_row |= value_of(quotient, first_lane) != value_of(quotient, last_lane)
    result = k.var(k.undefined(register_type(array.dtype), lanes))
    with k.when(~crosses_row):
        result.value = array.vectors(run)[first]
    with k.when(crosses_row):
        result.value = map_lanes(array.load, value_of(index, each_lane))
    return result.value
