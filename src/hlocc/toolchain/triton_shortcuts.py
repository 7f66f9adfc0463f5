"""Spares Triton the steps of its lowering for NVIDIA that take a fifth of its time and barely change its code."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import passes

from hlocc.toolchain.binaries import job_folder

_MATH = re.compile(r"\bmath\.(\w+)|\btt\.(extern_elementwise)")
_WITHOUT_LIBDEVICE = {"absf", "exp", "fma"}
# It asks whether subnormals are flushed, as libdevice does. Without that branch, LLVM would move other code.
_EXP2 = """
target triple = "nvptx64-nvidia-cuda"
@question = private unnamed_addr constant [11 x i8] c"__CUDA_FTZ\\00"
declare i32 @__nvvm_reflect(ptr)
declare float @llvm.nvvm.ex2.approx.ftz.f(float)
declare float @llvm.nvvm.ex2.approx.f(float)
define float @__nv_exp2f(float %x) alwaysinline nounwind {
  %answer = call i32 @__nvvm_reflect(ptr @question) nounwind
  %flushes = icmp ne i32 %answer, 0
  br i1 %flushes, label %flushing, label %keeping
flushing:
  %flushed = call float @llvm.nvvm.ex2.approx.ftz.f(float %x)
  br label %done
keeping:
  %kept = call float @llvm.nvvm.ex2.approx.f(float %x)
  br label %done
done:
  %y = phi float [%flushed, %flushing], [%kept, %keeping]
  ret float %y
}
"""


@contextlib.contextmanager
def without_mlir_cleanup() -> Iterator[None]:
    """Leaves out canonicalization and CSE. Once tensors are unrolled these are slow, and LLVM does them again."""
    saved = passes.common.add_canonicalizer, passes.common.add_cse
    passes.common.add_canonicalizer = passes.common.add_cse = lambda manager: None
    try:
        yield
    finally:
        passes.common.add_canonicalizer, passes.common.add_cse = saved


def small_library(module: Any) -> dict[str, Any]:
    """The option that replaces libdevice, which Triton would parse whole, for a module that needs only `exp2` of it."""
    if {op or extern for op, extern in _MATH.findall(str(module))} - _WITHOUT_LIBDEVICE != {"exp2"}:
        return {}
    path = job_folder() / "exp2.ll"
    path.write_text(_EXP2)
    return {"extern_libs": {"libdevice": str(path)}}
