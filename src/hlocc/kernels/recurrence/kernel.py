"""The kernel of a recurrence, which takes all its steps.

For a product, each block writes its points' part of the activation to memory, and meets the other blocks of its
examples at a barrier. Each wave then multiplies a stretch of the activation by the weights in its registers, and
the points add up the waves' sums in LDS.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

from hlocc.dsl import KernelBuilder, Ref, Value, minimum, select
from hlocc.dsl.grid_barrier import GridBarrier
from hlocc.dsl.wave_product import WaveProduct
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import COLUMN, ROW, needs_of
from hlocc.intmath import ceil_div
from hlocc.ir.dtypes import F32, U32
from hlocc.kernels.recurrence.match import Product, Step
from hlocc.kernels.recurrence.tiling import LDS_PADDING, Tiling
from hlocc.loops import index as ix
from hlocc.loops.scalar import dependents, reachable
from hlocc.plan.spec import LlvmKernel

COUNTER_PITCH = 32  # words, so that each barrier's counter has a cache line to itself


@dataclass(frozen=True)
class RecurrenceKernel(LlvmKernel):
    """Its last reads are the products' weights. Its last writes are their activations, and the barriers' counters.

    Weights are gates x units by pieces x units, and activations two of examples by pieces x units, all padded.
    """

    step: Step
    tiling: Tiling
    trips: int

    def build(self, k: KernelBuilder) -> None:
        step, tiling, kernel = self.step, self.tiling, self.step.kernel
        peers = tiling.padded_units // tiling.units
        blocks = ceil_div(kernel.domain[ROW], tiling.examples) * peers
        k.low_occupancy = True
        with launch(k, kernel, blocks, tiling.waves * k.target.wave_size) as frame:
            group, member = divmod(frame.compute(frame.block), peers)
            block = _Block(frame, step, tiling, group, member)
            barrier = GridBarrier(k, frame.buffers[-1].at(group * COUNTER_PITCH), peers)
            block.run(self.trips, barrier)


class _Block:
    def __init__(self, frame: Frame, step: Step, tiling: Tiling, group: Value, member: Value) -> None:
        self.frame, self.k, self.step, self.tiling, self.member = frame, frame.k, step, tiling, member
        k, kernel, count = frame.k, step.kernel, len(step.products)
        self.first_example = group * tiling.examples
        weights, activations = frame.buffers[kernel.first_written - count :], frame.buffers[-1 - count :]
        self.products = [
            _Product(self, *each) for each in zip(step.products, tiling.splits, weights, activations)
        ]
        first, self.unit = divmod(k.thread, tiling.units)
        rows_at_once = k.threads // tiling.units
        self.has_point = first < tiling.examples if rows_at_once > tiling.examples else frame.always
        self.examples = [(first + n) % tiling.examples for n in range(0, tiling.examples, rows_at_once)]
        unit = frame.variable(member * tiling.units + self.unit, tiling.padded_units)
        unit, self.is_unit = frame.clamped(unit, kernel.domain[COLUMN])
        self.points = []
        for example in self.examples:
            padded = frame.variable(
                self.first_example + example, kernel.domain[ROW] + -kernel.domain[ROW] % tiling.examples
            )
            row, is_example = frame.clamped(padded, kernel.domain[ROW])
            self.points.append(
                Point(frame, (ix.ZERO, row, unit), inside=self.has_point & is_example & self.is_unit)
            )

        nodes, pieces = kernel.nodes, [piece for product in step.products for piece in product.pieces]
        gates = [gate for product in step.products for gate in product.gates]
        self.needed = reachable(nodes, [*step.updated, *pieces, *needs_of(kernel.stores_lacking(None))])
        self.changing = dependents(nodes, [*step.state, *gates])
        self.scalars = {old: new for old, new in zip(step.state, step.updated) if not nodes[old].index}
        by_point = dependents(nodes, [*(n for n in step.state if n not in self.scalars), *gates])
        loads = (n for n in self.needed if nodes[n].op == "load" and not nodes[n].args)
        self.inputs = [n for n in loads if n in self.changing and n not in by_point]

    def run(self, trips: int, barrier: GridBarrier) -> None:
        """Each step fetches the next one's inputs while it waits for the other blocks."""
        k, step, kernel = self.k, self.step, self.step.kernel
        states, inputs = [], []
        for point in self.points:
            point.evaluate([n for n in self.needed if n not in self.changing])
            starts = dict(zip(step.state, point.evaluate(step.starts)))
            states.append(k.vars(list(starts.values())))
            inputs.append(k.vars(self._fetch(point, starts)))
        with k.range(trips) as trip:
            points = [
                _with(point, dict(zip(step.state, own.values))) for point, own in zip(self.points, states)
            ]
            for point, own in zip(points, inputs):
                for number, raw in zip(self.inputs, own.values):
                    point.supply(number, raw)
            for level in range(step.levels):
                products = [each for each in self.products if each.product.level == level]
                for product in products:
                    product.publish(points, trip)
                barrier.arrive()
                for fixed, point, own in zip(self.points, points, inputs) if level == 0 else ():
                    own.values = self._fetch(
                        fixed, dict(zip(self.scalars, point.evaluate([*self.scalars.values()])))
                    )
                barrier.wait()
                for product in products:
                    product.multiply(trip)
                k.barrier()
                for product in products:
                    product.collect(points)
            for point, own in zip(points, states):
                own.values = point.evaluate(step.updated)
            write(points, kernel.stores_lacking(None))
        finals = [_with(point, dict(zip(step.state, own.values))) for point, own in zip(self.points, states)]
        write(finals, kernel.stores_lacking(ROW))

    def _fetch(self, fixed: Point, scalars: dict[int, Value]) -> list[Value]:
        """The bits of a step's inputs. Slices clamp their starts, so there is one after the last step too."""
        point = _with(fixed, scalars)
        point.evaluate([need for number in self.inputs for need in point.nodes[number].needs()])
        return [point.fetch(number) for number in self.inputs]


def _with(point: Point, values: dict[int, Value]) -> Point:
    return Point(point.frame, point.at, 1, point.values | values, inside=point.inside)


class _Product:
    """A block's part of one product. A tile is one gate of as many units as the matrix unit has rows."""

    def __init__(self, block: _Block, product: Product, split: int, weights: Ref, activations: Ref) -> None:
        k, tiling = block.k, block.tiling
        unit = WaveProduct.of(k.target, product.dtype, exact=False)
        assert unit
        self.block, self.k, self.tiling = block, k, tiling
        self.product, self.unit, self.split = product, unit, split
        depth = len(product.pieces) * tiling.padded_units
        examples = ceil_div(block.step.kernel.domain[ROW], tiling.examples) * tiling.examples
        self.activations = (
            activations.indexed_by(U32).shaped(2, examples, depth).at(0, block.first_example, 0)
        )
        self.words = depth * product.dtype.itemsize // U32.itemsize
        sums = k.shared(F32, tiling.lds_words(product, split))
        self.sums = sums.shaped(split, len(product.gates), tiling.examples, tiling.units + LDS_PADDING)

        team, self.part = divmod(k.wave, split)
        self.line, word = unit.place(k)
        first, stretch = self.part * (self.words // split) + word, self.words // split
        self.columns = [first + n for n in range(0, stretch, self.words * unit.depth // depth)]
        count, in_gate = tiling.tiles_of_wave(product, unit, split), tiling.units // unit.rows
        last = len(product.gates) * in_gate - 1  # a wave without enough tiles repeats this one
        tiles = (divmod(minimum(team * count + n, last), in_gate) for n in range(count))
        self.tiles = [(gate, tile * unit.rows) for gate, tile in tiles]
        lines = self._fragments(weights).shaped(len(product.gates), tiling.padded_units, self.words)
        lines = lines.at(0, block.member * tiling.units + self.line, 0)
        self.weights = [
            [
                [self._shortened(lines[gate, first + n, column]) for n in range(0, unit.rows, unit.columns)]
                for column in self.columns
            ]
            for gate, first in self.tiles
        ]

    def _fragments(self, array: Ref) -> Ref:
        return array.viewed_as(U32).indexed_by(U32).vectors(self.unit.words, aligned=True)

    def _shortened(self, words: Value) -> Value:
        return self.unit.shortened(words.bitcast(F32)).bitcast(U32) if self.unit.dtype is F32 else words

    def publish(self, points: list[Point], trip: Value) -> None:
        """Steps take turns with two arrays, since a block may be one step ahead of another."""
        block, padded = self.block, self.tiling.padded_units
        values = [point.evaluate(self.product.pieces) for point in points]
        own = self.activations.at(trip & 1, 0, block.member * self.tiling.units + block.unit)
        with self.k.when(block.has_point):
            for example, pieces in zip(block.examples, values):
                for piece, value in enumerate(pieces):
                    own[0, example, piece * padded] = select(block.is_unit, self.unit.shortened(value), 0.0)

    def multiply(self, trip: Value) -> None:
        unit, lines = self.unit, self._fragments(self.activations.row(trip & 1)).strided(self.words, 1)
        for first_example in range(0, self.tiling.examples, unit.columns):
            fragments = [lines[self.line + first_example, column] for column in self.columns]
            totals = [unit.zeros(self.k)] * len(self.tiles)
            for number, fragment in enumerate(fragments):
                totals = [unit.accumulate(own[number], fragment, x) for own, x in zip(self.weights, totals)]
            for (gate, first_unit), total in zip(self.tiles, totals):
                for (row, column), value in zip(unit.sum_places(self.k), total):
                    self.sums[self.part, gate, column + first_example, first_unit + row] = value

    def collect(self, points: list[Point]) -> None:
        for point, example in zip(points, self.block.examples):
            for gate, node in enumerate(self.product.gates):
                parts = (self.sums[part, gate, example, self.block.unit] for part in range(self.split))
                point.values[node] = reduce(add, parts)
