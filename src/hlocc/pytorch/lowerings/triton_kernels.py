"""Users' `@triton.jit` kernels. They are given memory, so each tensor is passed as it is stored."""

from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from hlocc.errors import UnsupportedError
from hlocc.ir import Shape
from hlocc.ir.array import Array, make, unpack
from hlocc.kernels.user.op import Argument, TritonCall
from hlocc.pytorch import tensors
from hlocc.pytorch.graph import TensorSpec
from hlocc.pytorch.lowerings.table import Call, lowers


@lowers("higher_order.triton_kernel_wrapper_functional")
def triton_kernel(
    call: Call,
    *,
    kernel_idx: int,
    constant_args_idx: int,
    grid: list[tuple[int, ...]],
    tma_descriptor_metadata: dict[str, Any],
    kwargs: dict[str, Any],
    tensors_to_clone: list[str],
) -> list[Array]:
    """Gives the new values of the tensors that the kernel writes, each of which starts as its old one."""
    from hlocc.pytorch.launch import target_for  # which imports this table
    from hlocc.toolchain.triton_frontend import Pointer, configure, translate

    specs: dict[str, TensorSpec] = {
        name: call.node.kwargs["kwargs"][name].tensor for name, x in kwargs.items() if isinstance(x, Array)
    }
    names, written = list(specs), list(call.node.results)
    target = target_for(specs[written[0]].device)
    if not target.is_gpu or tma_descriptor_metadata:
        raise UnsupportedError("hlocc compiles Triton kernels only for GPUs, and without tensor descriptors")
    if not all(tensors.is_dense(spec) and not spec.dtype.is_complex for spec in specs.values()):
        raise UnsupportedError("a tensor of the kernel is complex, or has gaps or repeats in memory")

    values = kernel_side_table.get_constant_args(constant_args_idx) | kwargs
    for number, (name, spec) in enumerate(specs.items()):
        values[name] = Pointer(Argument("operand", number), tensors.element_type(spec.dtype), spec.dims)
    kernel = kernel_side_table.get_kernel(kernel_idx)
    # Dynamo has pruned them, and found each one's grid.
    if configurations := getattr(kernel, "configs", None):
        kernel, values = kernel.fn, values | configurations[0].all_kwargs()
    code = translate(configure(kernel, values), grid[0], target)

    operands = [tensors.as_stored(kwargs[name], spec) for name, spec in specs.items()]
    aliases = tuple((names.index(name), result) for result, name in enumerate(written))
    shape = Shape.tuple_of([operands[operand].inst.shape for operand, _ in aliases])
    results = unpack(make(TritonCall(code._replace(aliases=aliases)), *operands, shape=shape))
    return [tensors.from_stored(result, specs[name]) for result, name in zip(results, written)]
