"""A GPU's kernels for the two long loops of `eigh`, whose steps would otherwise be several launches each."""

from dataclasses import dataclass
from math import prod

from hlocc.dsl import BLOCK, KernelBuilder, Ref, Value, add, copysign, fma, minimum, reduce_team, select, sqrt
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import DType, Instruction, dtypes, ops
from hlocc.ir.array import Array
from hlocc.kernels.linalg.spectral import negligible_squares
from hlocc.passes.context import Context
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor

_MAX_THREADS = 512
_LOADS_IN_FLIGHT = 4


def loop_on_cpu(inst: Instruction, context: Context) -> Array | None:
    """The CPU has no launches to save, and runs each op as the loop that defines it."""
    return None if context.target.is_gpu else Array(inst.op_as(ops.InternalOp).decompose(inst))


def lower_tridiagonalize(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    *batch, size, pitch = inst.operands[0].dims
    spec = Tridiagonalization(prod(batch), size, pitch, inst.operands[0].dtype)
    return [*b.update(spec, [], operands, b.results[1:]), *b.results[1:]]


def lower_secular_roots(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    return b.launch(Bisection(prod(inst.dims[:-1]), inst.dims[-1], inst.dtype), operands, b.results).writes


@dataclass(frozen=True)
class Tridiagonalization(LlvmKernel):
    """The steps of `spectral._reduce_columns`, in one block for each matrix. A row's reflector takes its place.

    Thread i has element i of each vector. In the pass over the matrix a thread has a few columns of some of the rows,
    and since the matrix is symmetric it can sum down those columns.
    """

    batch: int
    size: int
    pitch: int
    dtype: DType

    def build(self, k: KernelBuilder) -> None:
        n, pitch, dtype, lanes = self.size, self.pitch, self.dtype, 16 // self.dtype.itemsize
        threads = min(max(next_power_of_two(4 * pitch), BLOCK), _MAX_THREADS)
        bands = threads // (pitch // lanes)
        array, *numbers = k.arguments([], [dtype] * 4, aliased=[0])
        vectors, products = (k.shared(dtype, rows * pitch).shaped(rows, pitch) for rows in (3, bands))
        ends = k.shared(dtype, 2)
        with k.grid(self.batch, threads) as number:
            a, i, zero = array.shaped(self.batch, n, pitch).row(number), k.thread, k.constant(0, dtype)
            taus, middle, beside = (x.shaped(self.batch, n).row(number) for x in numbers)
            own, (v, tau) = minimum(i, pitch - 1), (k.var(zero), k.var(zero))
            with k.strided(bands * pitch) as place:
                products[divmod(place, pitch)] = 0
            with k.range(n) as j:
                k.barrier()
                is_left, old = (i >= j) & (i < n), a[j, own]
                x = select(is_left, tau.value * sum((products[band, own] for band in range(bands)), zero), 0)
                with k.when(i == j):
                    ends[0] = x
                half = tau.value * _total(k, x * v.value) / 2
                w = fma(-half, v.value, x)
                column = select(is_left, old - fma(v.value, ends[0] - half, w), 0)  # v is 1 in place j
                with k.when(i == minimum(j + 1, n - 1)):
                    ends[1] = select(i > j, column, 0)
                tail, head = _total(k, select(i > j + 1, column * column, 0)), ends[1]
                is_done = tail < negligible_squares(dtype)
                beta = select(is_done, head, -copysign(sqrt(fma(head, head, tail)), head))
                tau.value, inverse = (
                    select(is_done, 0, y) for y in ((beta - head) / beta, 1 / (head - beta))
                )
                fresh = select(i > j + 1, column * inverse, select(is_left & (i == j + 1), 1, zero))
                with k.when(i == j):
                    taus[j], middle[j], beside[j] = tau.value, column, beta
                with k.when(i < pitch):
                    vectors[0, i], vectors[1, i], vectors[2, i], a[j, i] = v.value, w, fresh, fresh
                v.value = fresh
                k.barrier()
                self._update(k, a, vectors, products, j + 1, bands)

    def _update(
        self, k: KernelBuilder, a: Ref, vectors: Ref, products: Ref, first: Value, bands: int
    ) -> None:
        """Takes v w' + w v' from the rows and columns from `first` on, and multiplies by the fresh reflector."""
        lanes = 16 // self.dtype.itemsize
        band, group = divmod(k.thread, self.pitch // lanes)
        a, own, products = (
            x.column(group * lanes).vectors(lanes, aligned=True) for x in (a, vectors, products)
        )
        with k.when((band < bands) & ((group + 1) * lanes > first)):
            v, w, total = own[0], own[1], k.var(k.constant(0, self.dtype, lanes))
            with k.range(first + band, self.size, bands * _LOADS_IN_FLIGHT) as top:
                rows = [top + bands * later for later in range(_LOADS_IN_FLIGHT)]
                for i, old in [(i, a[select(i < self.size, i, top)]) for i in rows]:
                    with k.when(i < self.size):
                        a[i] = new = old - (v * vectors[1, i] + w * vectors[0, i])
                        total.value = fma(new, vectors[2, i], total.value)
            products[band] = total.value


def _total(k: KernelBuilder, x: Value) -> Value:
    """The block's sum. It has several waves, so this is a barrier too."""
    return reduce_team(k, [x], add, k.threads)[0]


@dataclass(frozen=True)
class Bisection(LlvmKernel):
    """The steps of `secular._bisect`, with a team of threads for each root."""

    batch: int
    size: int
    dtype: DType

    def build(self, k: KernelBuilder) -> None:
        n, bits, count = self.size, dtypes.unsigned(self.dtype.bits), self.batch * self.size
        bounds, *given, offsets = k.arguments([self.dtype] * 6, [self.dtype])
        team = min(next_power_of_two(max(n // 8, 1)), k.target.wave_size)
        with k.grid(ceil_div(count * team, BLOCK)) as block:
            item = block * (BLOCK // team) + k.thread // team
            root, known = minimum(item, count - 1), k.var(k.constant(0, bits))
            weights, values, nudges = (x.at(root // n * n) for x in given[:3])
            bound, origin, origin_nudge = (x[root] for x in (bounds, *given[3:]))
            with k.range(1, bits.bits) as step:
                trial = known.value | k.constant(1, bits) << (bits.bits - 1 - step).to(bits)
                offset, total = copysign(trial.bitcast(self.dtype), bound), k.var(k.constant(0, self.dtype))
                with k.range(k.thread % team, n, team) as i:
                    total.value += weights[i] / ((values[i] - origin) + (nudges[i] - origin_nudge) - offset)
                value = 1 + reduce_team(k, [total.value], add, team)[0]
                is_short = (abs(offset) <= abs(bound)) & (select(bound < 0, -value, value) <= 0)
                known.value = select(is_short, trial, known.value)
            with k.when((item < count) & (k.thread % team == 0)):
                offsets[root] = known.value.bitcast(self.dtype)
