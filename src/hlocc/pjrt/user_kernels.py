"""Lowers `pallas_call` and `jax_triton.triton_call` to a custom call that holds Triton IR.

Each rule imports what it needs, since a program that calls for one has loaded those modules already.
"""

import importlib.util
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src.interpreters import mlir

from hlocc.errors import UnsupportedError
from hlocc.ir import dtypes
from hlocc.kernels.user.op import CUSTOM_CALL, Argument, TritonCode
from hlocc.pjrt import USUAL_PLATFORMS
from hlocc.pjrt.callbacks import tensor_types
from hlocc.targets import Target

_PALLAS_WARPS = 4
_PALLAS_STAGES = {"amd": 1, "nvidia": 3}
# Hints for the caches, which the releases of JAX and of Triton spell in different ways.
_CACHE_HINT = re.compile(
    r" (?:evictionPolicy|cacheModifier) = \w+|cachePolicy = #tt\.cache_policy<[^>]*>(?:, )?"
)


def _call(ctx: Any, code: TritonCode, operands: Sequence[Any]) -> Sequence[Any]:
    return mlir.custom_call(
        CUSTOM_CALL,
        result_types=tensor_types(ctx.avals_out),
        operands=operands,
        backend_config=code.to_json(),
    ).results


def _mosaic_error(what: object) -> UnsupportedError:
    name = "Mosaic GPU" if "gpu" in type(what).__module__ else "Mosaic TPU"
    return UnsupportedError(
        f"hlocc does not compile {name} kernels; write the kernel in Triton, or pass interpret=True"
    )


def lower_mosaic_gpu(target: Target, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    raise UnsupportedError("hlocc does not compile Mosaic GPU kernels; write the kernel in Triton")


def lower_mpmd_map(target: Target, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """`pallas.kernel`, which runs on the cores of a mesh that only Mosaic has."""
    from jax._src.pallas import mpmd

    if not params["interpret"]:
        raise _mosaic_error(params["meshes"][0])
    return mpmd._mpmd_map_fallback_lowering(ctx, *operands, **params)


def lower_pallas_call(
    target: Target, ctx: Any, *operands: Any, interpret: Any, **params: Any
) -> Sequence[Any]:
    from jax._src.pallas.pallas_call import _pallas_call_lowering

    if not interpret:
        for part in (params["compiler_params"], params["mesh"]):
            if "mosaic" in type(part).__module__:
                raise _mosaic_error(part)
        if target.is_gpu and importlib.util.find_spec("jax._src.pallas.triton"):
            return _call(ctx, _pallas_code(target, ctx, **params), operands)
        if target.is_gpu:
            warnings.warn(
                f"JAX {jax.__version__} cannot lower Pallas to Triton, so hlocc compiles the kernel as with "
                "interpret=True, which runs its grid one block at a time",
                stacklevel=1,
            )
    return _pallas_call_lowering(ctx, *operands, interpret=interpret or True, **params)


def _pallas_code(
    target: Target,
    ctx: Any,
    *,
    jaxpr: Any,
    grid_mapping: Any,
    compiler_params: Any,
    input_output_aliases: Sequence[tuple[int, int]],
    **_: Any,
) -> TritonCode:
    lowering = importlib.import_module("jax._src.pallas.triton.lowering")
    capability = target.capability if target.vendor == "nvidia" else None
    with jax_config.include_full_tracebacks_in_locations(False):  # an op's location is then the user's line
        lowered = lowering.lower_jaxpr_to_triton_module(
            jaxpr, grid_mapping, USUAL_PLATFORMS[target.vendor], capability, mlir_ctx=ctx.module_context
        )
    x, y, z = [*lowered.grid, 1, 1, 1][:3]
    return TritonCode(
        text=_CACHE_HINT.sub("", lowered.module.operation.get_asm(enable_debug_info=True)),
        vendor=target.vendor,
        arguments=(
            *(Argument("operand", number) for number in range(len(ctx.avals_in))),
            *(Argument("result", number) for number in range(len(ctx.avals_out))),
        ),
        grid=(int(x), int(y), int(z)),
        warps=getattr(compiler_params, "num_warps", None) or _PALLAS_WARPS,
        stages=getattr(compiler_params, "num_stages", None) or _PALLAS_STAGES[target.vendor],
        aliases=tuple(input_output_aliases),
    )


def lower_triton_call(
    target: Target,
    ctx: Any,
    *operands: Any,
    fn: Any,
    in_tree: Any,
    grid: Any,
    backend_options: Any,
    metaparams: Any,
    input_output_aliases: Any,
    zeroed_outputs: Any,
    **_: Any,
) -> Sequence[Any]:
    if not target.is_gpu:
        raise UnsupportedError(
            "a Triton kernel needs a GPU; without one, set HLOCC_DEVICE=emulator to run it as AMD code"
        )
    from jax_triton import triton_lib

    from hlocc.toolchain.triton_frontend import Pointer, configure, translate

    def pointer(argument: Argument, aval: Any) -> Pointer:
        return Pointer(argument, dtypes.BY_NUMPY[aval.dtype], aval.shape)

    def is_marker(x: Any) -> bool:
        return isinstance(x, triton_lib._StaticArg | triton_lib._OutputPlaceholder)

    def value_of(x: Any) -> Any:
        if isinstance(x, triton_lib._OutputPlaceholder):
            return pointer(Argument("result", x.ordinal), ctx.avals_out[x.ordinal])
        value = x.value if isinstance(x, triton_lib._StaticArg) else x
        return value.item() if isinstance(value, np.generic) else value

    given = in_tree.unflatten(pointer(Argument("operand", n), aval) for n, aval in enumerate(ctx.avals_in))
    names = triton_lib.TritonFunction(fn).non_constexpr_param_names
    values = dict(zip(names, jax.tree.map(value_of, given, is_leaf=is_marker)))
    kernel = configure(fn, {**backend_options, **metaparams, **values})

    # jax-triton numbers aliased operands among the scalars too.
    inputs = [
        x for x in jax.tree.leaves(given, is_marker) if not isinstance(x, triton_lib._OutputPlaceholder)
    ]
    starts = {result: inputs[place].argument.value for place, result in input_output_aliases.items()}
    passed = list(operands)
    for result in zeroed_outputs(kernel.values) if callable(zeroed_outputs) else zeroed_outputs:
        zeros = mlir.full_like_aval(ctx, 0, ctx.avals_out[result])
        if result in starts:
            passed[starts[result]] = zeros
        else:
            starts[result] = len(passed)
            passed.append(zeros)
    aliases = tuple((operand, result) for result, operand in starts.items())
    return _call(ctx, translate(kernel, grid, target)._replace(aliases=aliases), passed)


# By the name of the primitive.
RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "pallas_call": lower_pallas_call,
    "mpmd_map": lower_mpmd_map,
    "mosaic_gpu_p": lower_mosaic_gpu,
    "triton_kernel_call": lower_triton_call,
}
