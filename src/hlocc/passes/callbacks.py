"""Host callbacks: custom calls that run one of the caller's Python functions."""

import json
from dataclasses import replace

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, Module, Shape, ops
from hlocc.passes.context import Context

CALLBACK = "hlocc_callback"
CALLBACK_TARGETS = frozenset((CALLBACK, "xla_ffi_python_cpu_callback", "xla_ffi_python_gpu_callback"))


def describe_callbacks(module: Module, context: Context) -> None:
    """Notes each callback's signature in its config, before `expand` takes complex numbers apart."""
    for computation in module.computations():
        for inst in computation.census.callers:
            if isinstance(inst.op, ops.CustomCall) and inst.op.target in CALLBACK_TARGETS:
                config = {
                    "index": _index(inst),
                    "operands": _plain([x.shape for x in inst.operands]),
                    "results": _plain(inst.shape.leaves()),
                }
                inst.op = replace(inst.op, target=CALLBACK, backend_config=json.dumps(config))


def _index(inst: Instruction) -> int:
    try:
        return int(json.loads(inst.op_as(ops.CustomCall).backend_config)["index"])
    except (ValueError, TypeError, KeyError):
        raise InvalidProgramError(
            f"{inst.location}: a callback's backend_config must give its index"
        ) from None


def _plain(shapes: list[Shape]) -> list[tuple[str, tuple[int, ...]]]:
    return [(shape.dtype.name, shape.dims) for shape in shapes]
