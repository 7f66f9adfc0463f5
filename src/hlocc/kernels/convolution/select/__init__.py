"""Chooses how each convolution runs: in a library, in a generated kernel, or as plain ops."""

from hlocc.ir import Instruction, Module, build, dtypes
from hlocc.ir.convolution import Convolution
from hlocc.ir.rewrite import rewrite_module
from hlocc.kernels.convolution.select.depthwise import depthwise, suits_depthwise_kernel
from hlocc.kernels.convolution.select.generated import generate
from hlocc.kernels.convolution.select.library import Library
from hlocc.kernels.convolution.select.patches import convolution_as_product
from hlocc.kernels.convolution.select.recognition import is_filter_gradient, recognize
from hlocc.kernels.convolution.select.stencils import LARGEST_STENCIL, as_stencil
from hlocc.passes.context import Context
from hlocc.targets import Target

_KERNEL_TYPES = (dtypes.BF16, dtypes.F16, dtypes.F32)
_THINNEST_GROUP = 8  # channels times features; with no more, a matrix tile would be mostly padding


def select_convolutions(module: Module, context: Context) -> None:
    library = Library(context)
    rewrite_module(
        module, lambda inst: _lower(inst, context, library) if inst.opcode == "convolution" else None
    )


def _lower(inst: Instruction, context: Context, library: Library) -> Instruction:
    arrays, target = (inst, *inst.operands), context.target
    if not all(x.shape.size for x in arrays):
        return build.full(inst.shape, 0)
    has_kernel = all(x.dtype in _KERNEL_TYPES for x in arrays)
    if not (has_kernel or all(x.dtype is dtypes.F64 for x in arrays)) or _is_dot(inst):
        return convolution_as_product(inst, as_dot=True)
    call, order = recognize(inst)
    c, result = call.convolution, None
    is_thin = c.channels * c.features <= _THINNEST_GROUP
    is_stencil = is_thin and c.patch <= LARGEST_STENCIL
    if target.is_gpu and has_kernel and suits_depthwise_kernel(c):
        result = depthwise(call, inst.dtype, target)
    elif is_stencil:
        result = as_stencil(call, inst.dtype)
    elif target.is_gpu and context.options.libraries and c.dtype is inst.dtype:
        result = library.call(call) if is_thin or not _beats_cudnn(c, target) else None
    if result is None:
        if is_thin or (target.is_gpu and not (has_kernel and c.pixels < 2**30)):
            return convolution_as_product(inst, as_dot=not is_thin)
        result = generate(call, inst.dtype, target)
    return build.transpose(result, [order.index(axis) for axis in range(len(order))])


def _beats_cudnn(c: Convolution, target: Target) -> bool:
    """cuDNN's tensor-core kernels need whole vectors of channels and features, and lose on a dilated sequence."""
    if target.vendor != "nvidia" or c.pixels >= 2**30 or c.dtype.itemsize > (2 if c.exact else 4):
        return False
    vector = 16 // c.dtype.itemsize
    is_ragged = c.groups == 1 and (c.channels < 8 or c.channels % vector or c.features % vector)
    return bool(is_ragged) or (c.dtype.itemsize == 2 and len(c.axes) == 1 and c.axes[0].dilation > 1)


def _is_dot(inst: Instruction) -> bool:
    """Whether the patches are the image itself, or a part of it."""
    if inst.attrs["batch_group_count"] * inst.attrs["feature_group_count"] > 1:
        return False
    window, spatial = inst.attrs["window"], inst.attrs["dim_labels"].output_spatial
    sizes = [inst.dims[axis] for axis in spatial] if is_filter_gradient(inst) else [w.size for w in window]
    return all(size == 1 and w.base_dilation == 1 for size, w in zip(sizes, window))
