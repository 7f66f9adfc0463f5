"""Serves the kernels that are not yet written as a `KernelSpec` with a `Lowering`."""

import importlib
from typing import Any

from hlocc.targets import Target

_EMITTERS = {}


def emit(spec: Any, name: str, target: Target) -> Any:
    if hasattr(spec, "emit"):
        return spec.emit(name, target)
    home = _EMITTERS[type(spec).__module__.removeprefix("hlocc.")]
    return importlib.import_module("hlocc." + home).emit(spec, name, target)


def needs_triton(spec: Any, target: Target) -> bool:
    if hasattr(spec, "backend"):
        return bool(spec.backend.name == "TRITON")
    return target.is_gpu and type(spec).__name__ in ("MatrixUnitMatmul", "GpuConvolution")


def from_step_makers(makers: dict[str, Any]) -> dict[str, Any]:
    def lower(inst: Any, operands: Any, b: Any) -> Any:
        b.steps += makers[inst.opcode](inst, operands, b.results, b)
        return b.results

    return dict.fromkeys(makers, lower)
