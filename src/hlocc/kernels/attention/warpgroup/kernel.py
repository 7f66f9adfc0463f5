"""The spec of a warpgroup's attention kernel, and which lines each block owns."""

from dataclasses import dataclass
from typing import ClassVar

from hlocc.dsl import KernelBuilder, LlvmSource, Value, minimum
from hlocc.dsl.hopper import WARPGROUP
from hlocc.intmath import ceil_div
from hlocc.ir import DType
from hlocc.ir.dtypes import U32, U64
from hlocc.kernels.attention.form import BATCH, KEY, OTHER_AXIS, Form, Forward
from hlocc.kernels.attention.tuning import Tiles
from hlocc.kernels.attention.warpgroup.elements import HopperPoint
from hlocc.kernels.attention.warpgroup.forward import ForwardBlock
from hlocc.kernels.attention.warpgroup.gradients import KeyGradientBlock, QueryGradientBlock
from hlocc.plan.spec import Backend
from hlocc.targets import Target


@dataclass(frozen=True)
class WarpgroupAttention:
    """No `LlvmKernel`, since its tensor maps keep it from sharing a launch with another."""

    backend: ClassVar[Backend] = "llvm"
    is_serial = False

    form: Form
    reads: tuple[DType, ...]
    writes: tuple[DType, ...]
    tiles: Tiles
    is_wide: bool  # positions need 64 bits

    def emit(self, name: str, target: Target) -> LlvmSource:
        k, form = KernelBuilder(target), self.form
        k.is_plain = True
        k.fit_blocks(self.tiles.occupancy)
        buffers = [x.indexed_by(U64 if self.is_wide else U32) for x in k.arguments(self.reads, self.writes)]
        gradient = QueryGradientBlock if form.swept == KEY else KeyGradientBlock
        blocks = ceil_div(form.scores.extents[OTHER_AXIS[form.swept]], self.tiles.owned)
        with k.grid(form.scores.batch * blocks, WARPGROUP) as number:
            batch, own = self._place(number, blocks)
            point = HopperPoint(k, form, buffers, {BATCH: batch})
            kind = ForwardBlock if isinstance(form, Forward) else gradient
            kind(point, buffers[len(self.reads) :], self.tiles, own * self.tiles.owned).run()
        return k.finish(name)

    def _place(self, number: Value, blocks: int) -> tuple[Value, Value]:
        """A block's matrix, and its number among that one's `blocks`, in the order of `templates.OWN_BLOCK`."""
        batch = self.form.scores.batch
        group = min(self.tiles.group, batch)
        groups, turn = divmod(number, group * blocks)
        members = minimum(batch - groups * group, group) if batch % group else group
        own, member = divmod(turn, members)
        return groups * group + member, blocks - 1 - own if self.form.swept == KEY else own
