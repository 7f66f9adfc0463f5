"""Chooses how each convolution runs: in a library, in a generated kernel, or as plain ops."""

from collections.abc import Callable
from functools import partial
from math import prod

from hlocc.ir import Computation, DType, Instruction, Module, build, dtypes, ops
from hlocc.ir.rewrite import rewrite_module
from hlocc.ir.shape import inverse
from hlocc.kernels.convolution import tuning
from hlocc.kernels.convolution.op import KERNEL_TYPES, MAX_NARROW_SIZE
from hlocc.kernels.convolution.select.epilogues import fuse_epilogues
from hlocc.kernels.convolution.select.generated import as_depthwise, as_gemm
from hlocc.kernels.convolution.select.hoisting import hoist_filters
from hlocc.kernels.convolution.select.library import Library
from hlocc.kernels.convolution.select.patches import as_dot, convolution_as_product
from hlocc.kernels.convolution.select.recognition import Call, recognize
from hlocc.kernels.convolution.select.stencils import as_stencil
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context


def select_convolutions(module: Module, context: Context) -> None:
    if not module.has("convolution"):
        return
    library = Library(context)
    rewrite_module(
        module, lambda inst: _select(inst, context, library) if inst.opcode == "convolution" else None
    )
    dce(module)
    if context.enables("epilogues"):
        fuse_epilogues(module)
        dce(module)
    if context.enables("loops"):
        hoist_filters(module)


def _select(inst: Instruction, context: Context, library: Library) -> Instruction:
    arrays, target = (inst, *inst.operands), context.target
    if not all(x.shape.size for x in arrays):
        return build.full(inst.shape, 0)
    has_kernel = all(x.dtype in KERNEL_TYPES for x in arrays)
    if not (has_kernel or all(x.dtype is dtypes.F64 for x in arrays)):
        return convolution_as_product(inst, stores_patches=True)
    call, order = recognize(inst)
    c, result = call.convolution, None
    is_thin = c.channels * c.features <= tuning.MAX_THIN_GROUP
    fits_gemm = not target.is_gpu or (has_kernel and c.pixels < MAX_NARROW_SIZE)
    fits_depthwise = has_kernel and max(map(prod, (c.input_dims, c.output_dims))) < MAX_NARROW_SIZE
    if tuning.suits_dot(c):
        result = as_dot(call, inst.dtype, inst.op_as(ops.Convolution).precision)
    elif target.is_gpu and fits_depthwise and tuning.suits_depthwise_kernel(c):
        result = as_depthwise(call, inst.dtype, target)
    elif is_thin and c.patch <= tuning.MAX_STENCIL_TERMS:
        result = as_stencil(call, inst.dtype)
    elif not target.is_gpu and tuning.repays_patches(c, target):
        result = as_dot(call, inst.dtype, inst.op_as(ops.Convolution).precision)
    elif target.is_gpu and context.options.autotune and fits_gemm and not is_thin:
        result = _fastest(call, inst.dtype, context, library)
    elif target.is_gpu and context.options.libraries and c.dtype is inst.dtype:
        result = library.call(call) if is_thin or not (fits_gemm and tuning.beats_cudnn(c, target)) else None
    if result is None:
        if is_thin or not fits_gemm:
            return convolution_as_product(inst, stores_patches=not is_thin)
        result = as_gemm(call, inst.dtype, target, tuning.GEMM_VARIANTS[0])
    return build.transpose(result, inverse(order))


def _fastest(call: Call, dtype: DType, context: Context, library: Library) -> Instruction | None:
    """Times the implicit GEMM's tiles and the library, each with the copies that it needs."""
    c, target = call.convolution, context.target
    methods: list[Callable[[Call], Instruction | None]] = [
        partial(as_gemm, result_type=dtype, target=target, variant=variant)
        for variant in tuning.GEMM_VARIANTS
    ]
    if context.options.libraries and c.dtype is dtype and library.call(call):
        methods.insert(0, library.call)

    def alone(method: Callable[[Call], Instruction | None]) -> Computation:
        operands = [build.parameter(number, x.shape) for number, x in enumerate((call.first, call.second))]
        result = method(Call(c, *operands))
        assert result
        return Computation.of("convolution", operands, result)

    return methods[context.device.fastest([alone(method) for method in methods])](call)
