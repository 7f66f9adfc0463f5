"""Chooses between the library and a generated kernel for a GEMM on a GPU, and how its operands should lie."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from hlocc.ir import DType, Instruction, dtypes
from hlocc.ir.array import Array
from hlocc.kernels.fp8 import FP8
from hlocc.kernels.matmul.problem import K_AXIS, OTHER_SIDE, SIDES, Problem, Side
from hlocc.kernels.matmul.select import bulk_tiling, cost, policy, tiling
from hlocc.kernels.matmul.select.bulk_tiling import Finishing
from hlocc.kernels.matmul.select.dequantization import Dequantization
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.library import BlasSelector
from hlocc.kernels.matmul.select.line_sums import with_line_sums
from hlocc.kernels.matmul.select.lowering import Choice, Product
from hlocc.kernels.matmul.select.operands import Loads, Sizes, dot_axes, find_operand, find_operands, is_exact
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.products import dequantization, plain_product, useful_epilogues
from hlocc.kernels.matmul.select.widening import narrowest_type, widening_to
from hlocc.kernels.precision import TF32_UNBIASING, has_matrix_unit, uses_tf32
from hlocc.passes.cleanup import structure_of
from hlocc.passes.context import Context
from hlocc.targets import Target

_TF32_BITS = 0xFFFFE000
_SUBSETS_OF_SIDES: tuple[tuple[Side, ...], ...] = ((), ("rhs",), ("lhs",), SIDES)


class _Gemm(NamedTuple):
    """A dot with its operands found, and the epilogues that it may have, the longest first."""

    dot: Instruction
    dtype: DType
    operands: dict[Side, Placed]
    epilogues: Sequence[Epilogue]
    decoded: Dequantization | None
    transposed: tuple[Side, ...] = ()  # the operands that are copied so that they lie along K

    def product(self, epilogue: Epilogue) -> Product:
        return Product.of(self.dot, self.operands, self.dtype, epilogue, self.decoded)

    def bare(self) -> Product:
        return self.product(next(epilogue for epilogue in self.epilogues if epilogue.is_bare))


class _Way(NamedTuple):
    """How our kernel or the library would compute a dot. It names no arrays, so like dots can share it."""

    transposed: tuple[Side, ...]
    skipped: int  # how many of the longest epilogues it passes over. Another kernel does the rest of those
    seconds: float
    rest: float  # the seconds of that other kernel


class _Decision(NamedTuple):
    ours: _Way
    library: _Way | None
    prefers_library: bool


class GemmSelector:
    def __init__(
        self, graph: Graph, context: Context, library: BlasSelector | None, is_in_loop: bool
    ) -> None:
        self.graph, self.context, self.target = graph, context, context.target
        self._library, self._is_in_loop = library, is_in_loop
        self._copies_in_bulk = self.target.has_bulk_copies and context.enables("bulk-copies")
        self._rounded: dict[Instruction, Instruction] = {}
        self._decisions: dict[Hashable, _Decision] = {}
        self._repeats = Counter(Sizes.of(inst) for inst in graph.position if inst.opcode == "dot")
        self._unit_fp8 = tuple(t for t in FP8 if t.name in self.target.matrix_types)
        # On chips with WMMA, Triton would turn a NaN into a number as it widens fp8.
        self._triton_fp8 = () if self.target.matrix_unit == "wmma" else self._unit_fp8

    def choices(self, dot: Instruction, dtype: DType) -> Iterator[Choice]:
        """The ways to compute a dot, the best first."""
        gemm = self._gemm(dot, dtype, in_place=True)
        if not has_matrix_unit(self.target, gemm.dtype, is_exact(dot)):
            yield from self._library_calls(gemm, self._library_way(gemm))
            plain = plain_product(dot, dtype, self.graph)
            yield from (Choice((plain,), plan) for plan in tiling.simt_tilings(plain.problem, self.target))
            return
        outline = self._outline(gemm)
        if (decision := self._decisions.get(outline)) is None:
            decision = self._decisions[outline] = self._decide(gemm)
        calls = self._library_calls(gemm, decision.library)
        if decision.prefers_library and (call := next(calls, None)):
            yield call
            yield from self._generated(self._oriented(call.products[0]), gemm)
            return
        ours = self._laid_out(gemm, decision.ours.transposed)
        epilogue = ours.epilogues[decision.ours.skipped]
        generated = self._generated(with_line_sums(self._oriented(ours.product(epilogue)), self.graph), ours)
        yield next(generated)
        yield from calls  # only autotuning asks for more than the first
        yield from generated

    def _outline(self, gemm: _Gemm) -> Hashable:
        """What the times depend on. It is equal for the dots of repeated layers, which are then weighed once."""
        dot = gemm.dot
        may_copy = uses_tf32(self.target, gemm.dtype, is_exact(dot))
        sides = [(_layout(gemm.operands[side]), may_copy and self._sharers(dot, side)) for side in SIDES]
        has_company = self._has_company(dot, gemm.epilogues[0])
        return (
            dot.op,
            gemm.dtype,
            gemm.decoded and dot,
            has_company,
            *sides,
            *map(_epilogue_outline, gemm.epilogues),
        )

    def _decide(self, gemm: _Gemm) -> _Decision:
        ours, library = self._our_way(gemm), self._library_way(gemm)
        return _Decision(ours, library, library is not None and not self._repays(gemm, ours, library))

    def _repays(self, gemm: _Gemm, ours: _Way, library: _Way) -> bool:
        """Whether our kernel gains enough on the library to be compiled."""
        target, fused = self.target, gemm.epilogues[ours.skipped]
        p = self._oriented(self._laid_out(gemm, ours.transposed).bare()).problem
        if policy.prefers_generated(p, target, is_in_loop=self._is_in_loop):
            return True
        runs = policy.runs(self._repeats[Sizes.of(gemm.dot)], is_in_loop=self._is_in_loop)
        theirs = library.seconds + cost.slice_copies_seconds(gemm.product(fused).problem, target)
        if not self._bulk_tilings(gemm.dot, p, fused):
            return cost.repays_generating(ours.seconds + ours.rest, theirs + library.rest, runs, target)
        # Unless a product needs its result, the rest of an epilogue joins a kernel that runs in any case.
        if self.graph.feeds_dot(gemm.epilogues[0].outputs[-1]):
            theirs += library.rest - ours.rest
        return cost.repays_bulk_copies(ours.seconds, theirs, runs, fused, target)

    # Our kernel

    def _our_way(self, gemm: _Gemm) -> _Way:
        """The layout and the epilogue that suit our kernel best."""
        estimate = _bulk_seconds if self._copies_in_bulk else cost.generated_seconds
        gemm, copying = self._best_layout(gemm, estimate)
        bare, whole = self._oriented(gemm.bare()), gemm.epilogues[0]
        p, repeats = bare.problem, self._repeats[Sizes.of(gemm.dot)]
        is_worth_compiling = policy.repays_epilogue(p, self._repeats.total(), repeats)
        epilogues = gemm.epilogues if is_worth_compiling else [bare.epilogue]
        ways = [
            _Way(
                gemm.transposed,
                gemm.epilogues.index(epilogue),
                copying + self._fused_seconds(gemm.dot, p, epilogue),
                cost.leftover_seconds(epilogue, whole, p, self.target),
            )
            for epilogue in epilogues
        ]
        return min(ways, key=lambda way: way.seconds + way.rest)

    def _fused_seconds(self, dot: Instruction, p: Problem, fused: Epilogue) -> float:
        if timed := self._bulk_tilings(dot, p, fused):
            return timed[0].seconds
        fusing = cost.epilogue_seconds(fused, p, self.target, is_generated=True)
        return cost.generated_seconds(p, self.target) + fusing

    def _bulk_tilings(self, dot: Instruction, p: Problem, epilogue: Epilogue) -> Sequence[bulk_tiling.Timed]:
        if not (self._copies_in_bulk and bulk_tiling.suits(p, self.target)):
            return ()
        finishing = Finishing.of(epilogue, self._has_company(dot, epilogue))
        return bulk_tiling.timed_tilings(p, finishing, epilogue.is_bare, self.target)

    def _has_company(self, dot: Instruction, epilogue: Epilogue) -> bool:
        """Whether another product can run beside this one. The library's kernels gain nothing by that."""
        is_final = all(map(self.graph.is_final, epilogue.outputs))
        return not self._library and is_final and self.graph.shares_operand(dot)

    def _generated(self, fused: Product, gemm: _Gemm) -> Iterator[Choice]:
        timed = self._bulk_tilings(fused.dot, fused.problem, fused.epilogue)
        for plan, _ in timed[: policy.MAX_TIMED_CHOICES // 2]:
            yield Choice((fused,), plan)
        copies = [gemm.operands[side].array for side in gemm.transposed]
        fused, bare = (self._with_rounded_rhs(x, copies) for x in (fused, self._oriented(gemm.bare())))
        is_heavy = policy.is_heavy(fused.epilogue, fused.problem, self.target)
        for tiled in tiling.matrix_unit_tilings(fused.problem, self.target, is_heavy):
            yield Choice((fused if tiled.split_k == 1 else bare,), tiled)

    def _oriented(self, product: Product) -> Product:
        """Makes a TF32 operand that lies across K the left one, since only that can pass through registers."""
        p = product.problem
        is_tf32 = uses_tf32(self.target, p.operand_type, p.exact)
        return (
            product.transposed()
            if is_tf32 and p.lies_along_k("lhs") and not p.lies_along_k("rhs")
            else product
        )

    def _with_rounded_rhs(self, product: Product, copies: Sequence[Instruction]) -> Product:
        """A right TF32 operand goes from LDS to the matrix unit, which truncates it.

        A fused kernel that makes it, as it does the `copies`, rounds it first. The copy engine rounds by itself.
        """
        p, rhs = product.problem, product.rhs
        is_tf32 = uses_tf32(self.target, p.operand_type, p.exact)
        is_truncated = is_tf32 and rhs.dtype is dtypes.F32 and not product.dequantization
        if not (is_truncated and (rhs in copies or self._rounds_cheaply(rhs))):
            return product
        if rhs not in self._rounded:
            self._rounded[rhs] = _rounded_to_tf32(Array(rhs)).inst
        return product._replace(rhs=self._rounded[rhs])

    def _rounds_cheaply(self, x: Instruction) -> bool:
        """Whether a fused kernel computes `x`, and could store it rounded instead, or as well at little cost."""
        is_fused = x.op.is_elementwise and x in self.graph.users and x not in self.graph.taken
        return is_fused and (x.shape.nbytes <= policy.MAX_TWICE_STORED_BYTES or self.graph.feeds_only_dots(x))

    # The library

    def _library_way(self, gemm: _Gemm) -> _Way | None:
        """With the transposes that it repays, and the longest epilogue that it takes."""
        if self._library is None:
            return None
        whole = gemm.epilogues[0]
        gemm, copying = self._best_layout(self._strided(gemm), cost.library_seconds)
        bare = gemm.bare()
        if not (call := self._library.choice(bare, map(gemm.product, gemm.epilogues))):
            return None
        p, done = bare.problem, call.products[0].epilogue
        timed = self._bulk_tilings(gemm.dot, p, bare.epilogue)
        seconds = cost.library_seconds(p, self.target, timed[0].seconds if timed else inf)
        seconds += copying + cost.epilogue_seconds(done, p, self.target, is_generated=False)
        rest = cost.leftover_seconds(done, whole, p, self.target)
        return _Way(gemm.transposed, gemm.epilogues.index(done), seconds, rest)

    def _library_calls(self, gemm: _Gemm, way: _Way | None) -> Iterator[Choice]:
        """The call, if the library can compute the product."""
        if self._library and way:
            gemm = self._laid_out(self._strided(gemm), way.transposed)
            products = map(gemm.product, gemm.epilogues[way.skipped :])
            if call := self._library.choice(gemm.bare(), products):
                yield call

    def _strided(self, gemm: _Gemm) -> _Gemm:
        """The GEMM with copies of the matrices that strides alone do not reach."""
        epilogue = gemm.epilogues[0]
        matrices = (*gemm.operands.values(), epilogue.result, *epilogue.inputs)
        needs_copies = any(placed.starts() or placed.segment for placed in matrices)
        return self._gemm(gemm.dot, gemm.dtype, in_place=False) if needs_copies else gemm

    # Operands

    def _best_layout(self, gemm: _Gemm, estimate: Callable[[Problem, Target], float]) -> tuple[_Gemm, float]:
        """The GEMM with those TF32 operands transposed in front that repay it, and the time of those copies."""
        timed = []
        for sides in _SUBSETS_OF_SIDES:
            if all(self._may_transpose(gemm, side) for side in sides):
                laid_out = self._laid_out(gemm, sides)
                copying = sum(
                    cost.copy_seconds(laid_out.operands[side].array.shape.nbytes, self.target)
                    / self._sharers(gemm.dot, side)
                    for side in laid_out.transposed
                )
                timed.append((copying + estimate(laid_out.bare().problem, self.target), laid_out, copying))
        return min(timed, key=lambda each: each[0])[1:]

    def _may_transpose(self, gemm: _Gemm, side: Side) -> bool:
        """Whether a copy along K could help."""
        placed = gemm.operands[side]
        is_tf32 = uses_tf32(self.target, gemm.dtype, is_exact(gemm.dot)) and placed.array.dtype is gemm.dtype
        return is_tf32 and not gemm.decoded and not _lies_along_k(placed, side)

    def _laid_out(self, gemm: _Gemm, sides: Sequence[Side]) -> _Gemm:
        """The GEMM with copies along K of these operands."""
        loads = Loads((gemm.dtype,), k_contiguous=True)
        found = {side: find_operand(gemm.dot, side, self.graph, loads) for side in sides}
        copies = {side: copy for side, copy in found.items() if _lies_along_k(copy, side)}
        return gemm._replace(operands=gemm.operands | copies, transposed=tuple(copies))

    def _sharers(self, dot: Instruction, side: Side) -> int:
        """How many dots sum over the same axes of this operand, and so would use one transposed copy."""
        number = SIDES.index(side)
        x, summed = dot.operands[number], dot_axes(dot)[number].summed
        dots = (user for user in self.graph.users[x] if user.opcode == "dot")
        return sum(
            any(y is x and axes.summed == summed for y, axes in zip(d.operands, dot_axes(d))) for d in dots
        )

    def _gemm(self, dot: Instruction, dtype: DType, *, in_place: bool) -> _Gemm:
        dtype, operands = self._operands(dot, dtype, in_place)
        decoded = None
        if has_matrix_unit(self.target, dtype, is_exact(dot)):
            loads = Loads(widening_to(dtype, self._triton_fp8), in_place=in_place, aligned=True)
            decoded = dequantization(dot, operands, self.graph, loads)
        return _Gemm(
            dot, dtype, operands, useful_epilogues(dot, self.graph, self.context, in_place=in_place), decoded
        )

    def _operands(self, dot: Instruction, dtype: DType, in_place: bool) -> tuple[DType, dict[Side, Placed]]:
        """The type to multiply in, and the operands.

        Converting slows the matrix unit, so it is done in front unless each element is read once.
        """
        sizes, (left, right) = Sizes.of(dot), map(narrowest_type, dot.operands)
        is_thin = policy.is_thin(sizes)
        # NVIDIA's matrix units read 8-bit operands only along K.
        needs_order = self.target.vendor == "nvidia" and not is_thin
        loads = Loads((left, dtype), in_place=in_place, aligned=True, k_contiguous=needs_order)
        if left is right and left in self._unit_fp8 and dtype is not dtypes.F64:
            operands = find_operands(dot, self.graph, dict.fromkeys(SIDES, loads))
            if all(placed.array.dtype is left for placed in operands.values()):
                return left, operands
        types = widening_to(dtype, self._triton_fp8) if is_thin else (dtype,)
        loads = loads._replace(types=types, k_contiguous=needs_order and dtype is dtypes.S8)
        narrows = dtype is not dtypes.F64 and has_matrix_unit(self.target, dtype, is_exact(dot))
        large = loads._replace(narrows=narrows and is_thin and policy.is_large_weight(sizes))
        by_side = {sizes.larger_side: large, OTHER_SIDE[sizes.larger_side]: loads}
        return dtype, find_operands(dot, self.graph, by_side)


def _bulk_seconds(p: Problem, target: Target) -> float:
    """The time of a bare product, with bulk copies if they suit it."""
    if not bulk_tiling.suits(p, target):
        return cost.generated_seconds(p, target)
    return bulk_tiling.timed_tilings(p, Finishing.storing(p.result.dtype), True, target)[0].seconds


def _layout(placed: Placed) -> Hashable:
    """How matrices lie, in whatever array."""
    return placed.array.shape, placed.dims, placed.index, placed.narrowed, placed.segment


def _epilogue_outline(epilogue: Epilogue) -> Hashable:
    function = epilogue.function and structure_of(epilogue.function)
    return function, bool(epilogue.base), *map(_layout, (epilogue.result, *epilogue.inputs))


def _lies_along_k(placed: Placed, side: Side) -> bool:
    return (placed.strides() or ())[K_AXIS[side]] == 1


def _rounded_to_tf32(x: Array) -> Array:
    return ((x * TF32_UNBIASING).bits() & _TF32_BITS).view(dtypes.F32)
