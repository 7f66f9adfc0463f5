"""A GPU's kernel for a panel of QR that fits the registers of one block, with one barrier for each column."""

from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from hlocc.dsl import (
    BLOCK,
    KernelBuilder,
    Value,
    add,
    copysign,
    fma,
    maximum,
    minimum,
    reduce_wave,
    select,
    sqrt,
)
from hlocc.intmath import ceil_div, log2, round_up
from hlocc.ir import DType, Instruction
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.bands import load_row, store_row
from hlocc.kernels.linalg.triangular import PANEL
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor


def lower_qr_panel(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    panel = inst.operands[0]
    return b.launch(
        ReflectedPanel(prod(panel.dims[:-2]), panel.dims[-2], panel.dtype), operands, b.results
    ).writes


@dataclass(frozen=True)
class ReflectedPanel(LlvmKernel):
    """A thread keeps a few rows. Each step turns them by one element, so that a loop can name its registers."""

    batch: int
    rows: int
    dtype: DType

    def build(self, k: KernelBuilder) -> None:
        m, threads = self.rows, min(round_up(self.rows, k.target.wave_size), BLOCK)
        source, start, result, taus = k.arguments([self.dtype, U32], [self.dtype] * 2)
        with k.grid(self.batch, threads) as number:
            given, packed = (x.shaped(self.batch, m, PANEL).row(number) for x in (source, result))
            places, sums = [k.thread + threads * i for i in range(ceil_div(m, threads))], _Sums(k, self.dtype)
            rows = [k.vars(load_row(given, minimum(place, m - 1))) for place in places]
            weights = k.shared(self.dtype, sums.waves * PANEL).shaped(sums.waves, PANEL)
            with k.range(PANEL) as j:
                top, column = start[0] + j, k.thread % PANEL
                tail = [select((i > top) & (i < m), row[0].value, 0) for i, row in zip(places, rows)]
                sums.publish(
                    j, tail, [row.values for row in rows], [i == minimum(top, m - 1) for i in places]
                )
                k.barrier()
                scale, head, squares, own_head, own_product = sums.collect(j, column)
                is_done, beta = squares == 0, -copysign(sqrt(fma(head, head, squares)), head)
                tau, inverse = (select(is_done, 0, x) for x in ((beta - head) / beta, 1 / (head - beta)))
                with k.when(k.lane < PANEL):
                    weight = tau * fma(inverse, own_product, own_head)
                    weights[k.wave, column] = select(column < PANEL - j, -weight, 0)
                with k.when(k.is_first_thread):
                    taus.shaped(self.batch, PANEL)[number, j] = tau
                k.wave_barrier()
                factors = load_row(weights, k.wave)[1:]
                for i, x, row in zip(places, tail, rows):
                    v, (old, *rest) = select(i == top, 1, x * (1 / scale) * inverse), row.values
                    final = select(i > top, v, select((i == top) & ~is_done, beta * scale, old))
                    row.values = [*(fma(v, factor, own) for factor, own in zip(factors, rest)), final]
            for place, row in zip(places, rows):
                with k.when(place < m):
                    store_row(packed, place, row.values)


class _Sums:
    """The products of a column's tail with all columns, by way of shared memory.

    Each wave scales its part of the tail by itself, so that squares neither overflow nor vanish. Even and odd steps
    have their own memory. Both save a barrier.
    """

    def __init__(self, k: KernelBuilder, dtype: DType) -> None:
        self.k, self.waves, self.least = k, k.threads // k.target.wave_size, float(np.finfo(dtype.numpy).tiny)
        self.scales = k.shared(dtype, 2 * self.waves).shaped(2, self.waves)
        self.products = k.shared(dtype, 2 * self.waves * PANEL).shaped(2, self.waves, PANEL)
        self.heads = k.shared(dtype, 2 * PANEL).shaped(2, PANEL)

    def publish(self, j: Value, tail: list[Value], rows: list[list[Value]], is_head: list[Value]) -> None:
        k, wave_size = self.k, self.k.target.wave_size
        own = maximum(reduce(maximum, map(abs, tail)), self.least)
        [scale] = reduce_wave(k, [own], lambda x, y: [maximum(x[0], y[0])], wave_size)
        products = [k.constant(0, scale.dtype)] * PANEL
        for x, row, holds in zip((x * (1 / scale) for x in tail), rows, is_head):
            products = [fma(x, y, total) for y, total in zip([x, *row[1:]], products)]
            with k.when(holds):
                store_row(self.heads, j & 1, row)
        [total] = reduce_wave(k, [_sum_for_each_lane(k, products)], add, wave_size, stride=PANEL)
        with k.when(k.lane < PANEL):
            self.products[j & 1, k.wave, k.lane] = total
        with k.when(k.lane == 0):
            self.scales[j & 1, k.wave] = scale

    def collect(self, j: Value, column: Value) -> list[Value]:
        """The scale, and by it the head and the tail's squares. Then `column`'s head and its product with the tail."""
        scales, head = [self.scales[j & 1, wave] for wave in range(self.waves)], self.heads[j & 1, 0]
        scale = reduce(maximum, scales, abs(head))
        squares = product = self.k.constant(0, scale.dtype)
        for wave, ratio in enumerate(x * (1 / scale) for x in scales):
            squares = fma(self.products[j & 1, wave, 0] * ratio, ratio, squares)
            product = fma(self.products[j & 1, wave, column], ratio, product)
        return [scale, head * (1 / scale), squares, self.heads[j & 1, column], product]


def _sum_for_each_lane(k: KernelBuilder, values: list[Value]) -> Value:
    """Lane i gets the sum of `values[i]` over as many lanes as there are values. Each exchange halves them."""
    for half in (1 << bit for bit in reversed(range(log2(len(values))))):
        is_upper = (k.lane & half) != 0
        values = [
            select(is_upper, high, low) + k.shuffle_xor(select(is_upper, low, high), half)
            for low, high in zip(values[:half], values[half:])
        ]
    return values[0]
