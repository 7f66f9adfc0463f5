"""Spares Triton the steps that take up to two fifths of its time and barely change its code."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from triton._C.libtriton import llvm, passes
from triton.compiler import code_generator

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
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    saved = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    try:
        for name in saved:
            setattr(owner, name, attributes[name])
        yield
    finally:
        for name, value in saved.items():
            setattr(owner, name, value)


def _nothing(*_: object) -> None:
    pass


@contextlib.contextmanager
def without_cleanup(*, is_plain: bool) -> Iterator[None]:
    """Leaves out canonicalization and CSE, which are slow once tensors are unrolled, and which LLVM does again.

    A plain kernel also does without LLVM's optimizer, and is left to its code generator and ptxas.
    """
    with (
        _replaced(passes.common, add_canonicalizer=_nothing, add_cse=_nothing, add_symbol_dce=_nothing),
        _replaced(llvm, OPTIMIZE_O3=llvm.OPTIMIZE_O0 if is_plain else llvm.OPTIMIZE_O3),
    ):
        yield


def quick_front_end() -> contextlib.AbstractContextManager[None]:
    """Triton 3.6 sets warning filters for each node of a kernel, and inspects the callee's signature for each call."""
    return _replaced(
        code_generator,
        warnings=SimpleNamespace(
            **vars(warnings) | {"catch_warnings": contextlib.nullcontext, "simplefilter": _nothing}
        ),
        inspect=SimpleNamespace(**vars(inspect) | {"signature": _signature}),
    )


def _signature(callee: Any) -> inspect.Signature:
    """A method's has its `self` too. Triton only looks for parameters of its own there."""
    function = getattr(callee, "__func__", callee)
    return _function_signature(function) if inspect.isfunction(function) else inspect.signature(callee)


_function_signature = functools.lru_cache(maxsize=256)(inspect.signature)


def small_library(module: Any) -> dict[str, Any]:
    """The option that replaces libdevice, which Triton would parse whole, for a module that needs only `exp2` of it."""
    if {op or extern for op, extern in _MATH.findall(str(module))} - _WITHOUT_LIBDEVICE != {"exp2"}:
        return {}
    path = job_folder() / "exp2.ll"
    path.write_text(_EXP2)
    return {"extern_libs": {"libdevice": str(path)}}
