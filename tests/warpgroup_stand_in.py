"""Hopper's engines in plain code, so that the attention kernels written for them run on an emulated AMD chip.

It has waves of 32 lanes too. This tests all but the PTX of `dsl/hopper.py`, which only an H100 or H200 can.
"""

from math import prod
from unittest import mock

from hlocc.dsl import KernelBuilder, add, fma, hopper, reduce_team, rounded, unravel, vector
from hlocc.dsl.hopper import PANEL, PIECE, QUAD, STEP
from hlocc.dsl.value import intrinsic
from hlocc.intmath import round_up
from hlocc.ir.dtypes import F32, PRED, U32
from hlocc.kernels.attention.warpgroup import block, kernel


class Builder(KernelBuilder):
    def arguments(self, reads, writes):
        self.buffers = super().arguments(reads, writes)
        return self.buffers

    def tensor_map(self, tensor):
        return tensor


class CopyRing:
    """A request only notes its corners. The threads copy the tiles when they wait for them."""

    def __init__(self, k, tiles, maps, stages):
        self.k, self.tiles, self.maps, self.stages = k, tiles, maps, stages
        self.corners = [k.shared(U32, stages * len(x.dims)).shaped(stages, len(x.dims)) for x in maps]

    def request(self, step, corners):
        for noted, corner in zip(self.corners, corners, strict=True):
            for axis, coordinate in enumerate(corner):
                noted[step % self.stages, axis] = coordinate

    def wait(self, step):
        k, stage = self.k, step % self.stages
        k.barrier()
        for tile, tensor, noted in zip(self.tiles, self.maps, self.corners):
            assert prod(tensor.box) == tile.lines * PANEL
            pieces = round_up(tile.depth, PANEL) // PIECE
            with k.strided(tile.lines * pieces) as number:
                line, depth = number // pieces, number % pieces * PIECE
                at = [noted[stage, n] + x for n, x in enumerate(unravel(line, *tensor.box[1:-1]))] + [depth]
                bits = k.var(k.constant(0, tile.elements.raw.dtype, PIECE))
                is_inside = k.constant(True, PRED)
                for coordinate, size in zip(at, tensor.dims, strict=True):
                    is_inside &= coordinate < size
                with k.when(is_inside):
                    source = k.buffers[tensor.argument].raw.at(tensor.offset_bytes // 2)
                    bits.value = source.strided(*(x // 2 for x in tensor.stride_bytes), 1).vectors(PIECE)[*at]
                tile.stage(stage).store(line, depth, bits.value)
        k.barrier()
        return [tile.stage(stage) for tile in self.tiles]


class Warpgroup(hopper.Warpgroup):
    def dots(self, strip, tile):
        k, places = self.k, self.places(tile.lines)
        sums = k.var(k.constant(0.0, F32, len(places)))
        with k.range(round_up(tile.depth, STEP)) as depth:
            own = [element(strip, line, depth) for line in self.lines()]
            swept = [element(tile, column, depth) for _, column in places]
            sums.value = fma(vector([own[line] for line, _ in places]), vector(swept), sums.value)
        return list(sums.value)

    def weighted_lines(self, weights, tile, sums):
        k, places = self.k, self.places(2 * len(sums))
        weights, total = rounded(vector(weights), tile.elements.dtype), k.var(vector(sums))
        with k.range(tile.lines) as term:
            holder = k.lane // QUAD * QUAD + term % PIECE // 2
            own = [k.shuffle(weights[term // PIECE * 4 + 2 * line + term % 2], holder) for line in range(2)]
            swept = [element(tile, term, column) for _, column in places]
            total.value = fma(vector([own[line] for line, _ in places]), vector(swept), total.value)
        return list(total.value)

    def finished(self, products):
        return [list(sums) for sums in products]


def element(tile, line, depth):
    position = (depth // PANEL * tile.lines + line) * PANEL + (depth % PANEL ^ line % 8 * PIECE)
    return tile.elements.with_reused_loads()[position]


def any_thread(k, condition):
    return reduce_team(k, [condition.to(U32)], add, k.threads)[0] != 0


class StandInAttention(kernel.WarpgroupAttention):
    def emit(self, name, target):
        functions = {
            "publish": KernelBuilder.barrier,
            "any_thread": any_thread,
            "is_leader": lambda k: k.thread == 0,
            "pinned": lambda k, x: x,
            "exp2": lambda x: intrinsic("exp2", x),
        }
        with (
            mock.patch.multiple(hopper, **functions),
            mock.patch.multiple(kernel, KernelBuilder=Builder),
            mock.patch.multiple(block, CopyRing=CopyRing, Warpgroup=Warpgroup),
        ):
            return super().emit(name, target)
