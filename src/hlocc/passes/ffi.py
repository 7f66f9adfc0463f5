"""Custom calls that run a handler of XLA's foreign function interface.

The JAX plugin writes them, with the handler's name, attributes, layouts and aliases as JSON.
"""

import json
from dataclasses import replace

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.ir import Instruction, Module, Shape, ops
from hlocc.ir.array import make, operands_of, pack_like, unpack
from hlocc.ir.ops.rules import require
from hlocc.ir.rewrite import rewrite_module
from hlocc.ir.shape import inverse

FFI_CALL = "hlocc_ffi"
DESCRIBED_FFI_CALL = "hlocc_ffi_in_memory_order"


def describe_ffi_calls(module: Module) -> None:
    """Transposes arrays to the layouts that each handler wants, and notes the types that it sees.

    That must come before `expand` takes complex numbers apart.
    """
    if any(_is_ffi_call(inst) for each in module.computations() for inst in each.census.callers):
        rewrite_module(module, lambda inst: _described(inst) if _is_ffi_call(inst) else None)


def _is_ffi_call(inst: Instruction) -> bool:
    return isinstance(inst.op, ops.CustomCall) and inst.op.target == FFI_CALL


def _described(inst: Instruction) -> Instruction:
    op, operands, results = inst.op_as(ops.CustomCall), operands_of(inst), inst.shape.leaves()
    shapes = [x.inst.shape for x in operands] + results
    try:
        config = json.loads(op.backend_config)
        name, orders = config["name"], config.pop("axis_orders")
    except (ValueError, TypeError, KeyError):
        raise InvalidProgramError(
            f"{inst.location}: the backend_config does not describe an FFI call"
        ) from None
    fits = [sorted(order) for order in orders] == [list(range(shape.rank)) for shape in shapes]
    require(fits, f"the layouts of {name} do not fit its arrays")
    for shape in shapes:
        if shape.dtype.is_narrow and shape.dtype.bits < 8:
            raise UnsupportedError(
                f"{inst.location}: {name} wants {shape.dtype} packed, and hlocc does not pack it"
            )
    types = [(shape.dtype.name, shape.dims) for shape in shapes]
    config |= {"operands": types[: len(operands)], "results": types[len(operands) :]}
    result_orders = orders[len(operands) :]
    stored = [
        Shape(x.dtype, tuple(x.dims[axis] for axis in order)) for x, order in zip(results, result_orders)
    ]
    call = make(
        replace(op, target=DESCRIBED_FFI_CALL, backend_config=json.dumps(config)),
        *(x.transpose(order) if order else x for x, order in zip(operands, orders)),
        shape=Shape.tuple_of(stored),
    )
    restored = [x.transpose(inverse(order)) if order else x for x, order in zip(unpack(call), result_orders)]
    # Nothing uses a call without results, so it must take the old one's place itself.
    return pack_like(inst, restored).inst if results else call.inst
