"""Small kernels that take a compiler through most of its code. A spare worker compiles one, and nothing runs it."""

from dataclasses import dataclass

from hlocc.dsl import KernelBuilder, TritonSource
from hlocc.dsl.triton import Code, Template
from hlocc.ir.dtypes import F32
from hlocc.plan.spec import LlvmKernel, TritonKernel
from hlocc.targets import Target

_SIZE = 64

_SOFTMAX_PRODUCT = Template("""
    cells = tl.arange(0, $size)[:, None] * pitch + tl.arange(0, $size)[None, :]
    total = tl.zeros([$size, $size], tl.float32)
    for start in range(0, pitch, $size):
        tile = tl.load(x + start + cells)
        scores = tl.exp2(total - tl.max(total, 1)[:, None])
        total = tl.dot(scores.to(tl.float16), tile, total)
    tl.store(x + cells, (total / tl.sum(total, 1)[:, None]).to(tl.float16), cells < pitch)
""")


@dataclass(frozen=True)
class RowSums(LlvmKernel):
    def build(self, k: KernelBuilder) -> None:
        rows, sums = k.arguments([F32], [F32])
        with k.items(_SIZE, work=_SIZE) as row:
            total = k.var(k.constant(0.0, F32, lanes=4))
            with k.range(0, _SIZE, 4) as column:
                total.value += rows.vectors(4)[row * _SIZE + column]
            sums.vectors(4)[4 * row] = total.value


@dataclass(frozen=True)
class SoftmaxProduct(TritonKernel):
    def emit(self, name: str, target: Target) -> TritonSource:
        code = Code(target)
        _SOFTMAX_PRODUCT.expand(code, {"size": _SIZE})
        function = code.kernel(name, ["x", "pitch"])
        return TritonSource(function, ("*fp16",), (_SIZE,), {}, (1, 1, 1), warps=4, stages=2)
