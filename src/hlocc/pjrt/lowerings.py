"""Gives JAX the lowering rules that it has only for the platforms that it knows."""

import json
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax._src import checkify, core, debugging, dispatch
from jax._src.interpreters import mlir
from jax._src.lax import lax, linalg

from hlocc.pjrt import PLATFORM, callbacks, lapack, partitioning
from hlocc.pjrt.callbacks import tensor_types
from hlocc.targets import Target

_MIN_COMPILED_BATCH, _MAX_COMPILED_SIZE = 16, 16


def register(target: Target) -> None:
    mlir._platforms_with_donation.append(PLATFORM)
    callbacks.register()
    rules: dict[Any, Any] = {
        debugging.debug_callback_p: debugging.debug_callback_lowering,
        debugging.debug_print_p: debugging.debug_print_lowering_rule,
        checkify.check_p: checkify.check_lowering_rule,
        linalg.eigh_p: partial(_eigh, target),
        linalg.svd_p: partial(_svd, target),
        linalg.eig_p: lapack.lowering(lapack.eig),
        linalg.schur_p: lapack.lowering(lapack.schur),
        linalg.hessenberg_p: lapack.lowering(lapack.hessenberg),
        linalg.tridiagonal_p: lapack.lowering(lapack.tridiagonal),
        linalg.geqp3_p: lapack.lowering(lapack.geqp3),
        linalg.tridiagonal_solve_p: _tridiagonal_solve,
        linalg.lu_p: _lu,
        linalg.ormqr_p: _ormqr,
        lax.ragged_dot_general_p: _ragged_dot,
        debugging.inspect_sharding_p: partitioning.lower_inspection,
    }
    if target.is_gpu:
        rules[dispatch.device_put_p] = _device_put
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, rule, platform=PLATFORM)
    tables = mlir._platform_specific_lowerings
    rules_of_cpu, tables["cpu"] = tables["cpu"], _SharingRules()
    for primitive, entry in rules_of_cpu.items():
        tables["cpu"][primitive] = entry


class _SharingRules(dict[Any, Any]):
    """The CPU's rules. That of `spsolve` calls SciPy and suits hlocc too, but its module is slow to import."""

    def __setitem__(self, primitive: Any, entry: Any) -> None:
        super().__setitem__(primitive, entry)
        if primitive.name == "spsolve":
            mlir._platform_specific_lowerings[PLATFORM][primitive] = entry


def _suits_jacobi(target: Target, matrices: Any, subset: tuple[int, int] | None) -> bool:
    """Whether to compile an SVD or an eigendecomposition. On the CPU, LAPACK is faster but for many small matrices."""
    *batch, rows, columns = matrices.shape
    if not core.is_constant_shape(matrices.shape) or not matrices.size:
        return False
    is_batch = math.prod(batch) >= _MIN_COMPILED_BATCH and max(rows, columns) <= _MAX_COMPILED_SIZE
    return subset in (None, (0, min(rows, columns))) and (target.is_gpu or is_batch)


def _svd(target: Target, ctx: Any, a: Any, **params: Any) -> Sequence[Any]:
    if not _suits_jacobi(target, ctx.avals_in[0], params["subset_by_index"]):
        return lapack.lowering(lapack.svd)(ctx, a, **params)
    config = json.dumps({"full_matrices": bool(params["full_matrices"])})
    return mlir.custom_call(
        "Svd", result_types=tensor_types(ctx.avals_out), operands=[a], backend_config=config, api_version=1
    ).results


def _eigh(target: Target, ctx: Any, a: Any, **params: Any) -> Sequence[Any]:
    if not _suits_jacobi(target, ctx.avals_in[0], params["subset_by_index"]):
        return lapack.lowering(lapack.eigh)(ctx, a, **params)
    config = f"{int(params['lower'])},{int(params['sort_eigenvalues'])},100,1e-6"
    return mlir.custom_call(
        "Eigh", result_types=tensor_types(ctx.avals_out), operands=[a], backend_config=config, api_version=1
    ).results


def _device_put(ctx: Any, *values: Any, devices: Sequence[Any], **_: Any) -> Sequence[Any]:
    if any(
        device is jax.memory.Space.Host or "host" in (getattr(device, "memory_kind", "") or "")
        for device in devices
    ):
        warnings.warn("hlocc ignores offloading inside a program: the arrays stay on the GPU", stacklevel=1)
    return values


def _tridiagonal_solve(ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    if params.get("perturb_singular"):
        return lapack.lowering(lapack.perturbed_tridiagonal_solve)(ctx, *operands)
    # JAX's own form does not pivot, and so fails on systems that its CPU and GPU back ends solve.
    return mlir.custom_call(
        "cusparse_gtsv2_ffi", result_types=tensor_types(ctx.avals_out), operands=operands
    ).results


def _lu(ctx: Any, a: Any) -> Sequence[Any]:
    return mlir.custom_call("LuDecomposition", result_types=tensor_types(ctx.avals_out), operands=[a]).results


def _ormqr(ctx: Any, *operands: Any, **params: bool) -> Sequence[Any]:
    return mlir.custom_call(
        "Reflect",
        result_types=tensor_types(ctx.avals_out),
        operands=operands,
        backend_config=json.dumps({name: bool(flag) for name, flag in params.items()}),
        api_version=1,
    ).results


def _ragged_dot(ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Lowers to one op, since JAX's default form multiplies every row by the weights of every group."""
    lhs, rhs, sizes = ctx.avals_in
    (summed, _), (batch, _) = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    # jaxlib attaches a decomposition to that op, and can crash on unusual forms (complex ones) while it does.
    if (
        (lhs.ndim, sizes.ndim, ctx.avals_out[0].ndim + rhs.ndim, len(summed), len(batch)) == (2, 1, 5, 1, 0)
        and all(aval.size for aval in ctx.avals_in)
        and lhs.dtype == rhs.dtype
        and {lhs.dtype.name, ctx.avals_out[0].dtype.name} <= {"bfloat16", "float16", "float32", "float64"}
        and isinstance(params["precision"], tuple | None)
    ):
        params["platform"] = "gpu"
    return lax._ragged_dot_general_lower(ctx, *operands, **params)
