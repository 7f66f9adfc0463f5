"""Lowers the factorizations that StableHLO has no op for.

Most become custom calls that hlocc compiles. Those that XLA runs only on the host call jaxlib's bindings of LAPACK.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lax import linalg, slicing

from hlocc.pjrt.callbacks import tensor_types
from hlocc.targets import Target


def rules(target: Target) -> dict[Any, Callable[..., Any]]:
    return {
        linalg.eigh_p: _eigh,
        linalg.svd_p: _svd,
        linalg.lu_p: partial(_call, "LuDecomposition"),
        linalg.ormqr_p: partial(_call, "Reflect"),
        linalg.tridiagonal_solve_p: _tridiagonal_solve,
        linalg.tridiagonal_p: partial(
            linalg._tridiagonal_cpu_gpu_lowering, target_name_prefix="cu" if target.is_gpu else "cpu"
        ),
        linalg.eig_p: linalg._eig_cpu_lowering,
        linalg.schur_p: linalg._schur_cpu_lowering,
        linalg.hessenberg_p: linalg._hessenberg_cpu_lowering,
        linalg.geqp3_p: partial(linalg._geqp3_cpu_gpu_lowering, target_name_prefix="cpu"),
    }


def _call(name: str, ctx: Any, *operands: Any, config: str = "", **flags: bool) -> Sequence[Any]:
    is_static = all(core.is_constant_shape(aval.shape) for aval in ctx.avals_out)
    return mlir.custom_call(
        name,
        result_types=tensor_types(ctx.avals_out),
        operands=operands,
        backend_config=config or json.dumps({key: bool(flag) for key, flag in flags.items()}),
        api_version=1,
        result_shapes=None
        if is_static
        else [mlir.eval_dynamic_shape_as_tensor(ctx, x.shape) for x in ctx.avals_out],
    ).results


def _eigh(ctx: Any, a: Any, *, subset_by_index: tuple[int, int] | None, **params: Any) -> Sequence[Any]:
    if subset_by_index not in (None, (0, ctx.avals_in[0].shape[-1])):
        return _subset(linalg.eigh_p, (-1, -1), ctx, a, subset_by_index, params)
    return _call("Eigh", ctx, a, config=f"{int(params['lower'])},{int(params['sort_eigenvalues'])},100,1e-6")


def _svd(ctx: Any, a: Any, *, subset_by_index: tuple[int, int] | None, **params: Any) -> Sequence[Any]:
    if subset_by_index not in (None, (0, core.min_dim(*ctx.avals_in[0].shape[-2:]))):
        return _subset(linalg.svd_p, (-1, -1, -2), ctx, a, subset_by_index, params)
    return _call("Svd", ctx, a, full_matrices=params["full_matrices"])


def _subset(primitive: Any, axes: Sequence[int], ctx: Any, a: Any, bounds: Any, params: Any) -> Sequence[Any]:
    """The whole decomposition, with each result cut along its axis."""

    def cut(a: Any) -> list[Any]:
        results = primitive.bind(a, subset_by_index=None, **params)
        start, stop = bounds
        return [slicing.slice_in_dim(x, start, stop, axis=x.ndim + axis) for x, axis in zip(results, axes)]

    return mlir.lower_fun(cut, multiple_results=True)(ctx, a)


def _tridiagonal_solve(ctx: Any, *operands: Any, perturb_singular: bool) -> Sequence[Any]:
    if perturb_singular:
        return linalg._tridiagonal_solve_cpu_lowering(ctx, *operands, perturb_singular=True)
    # JAX's own form does not pivot, and so fails on systems that its CPU and GPU back ends solve.
    return _call("cusparse_gtsv2_ffi", ctx, *operands)
