"""Gives JAX the lowering rules that it has only for the platforms that it knows."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import checkify, config, debugging, dispatch
from jax._src.interpreters import mlir
from jax._src.lax import lax

from hlocc.pjrt import PLATFORM, callbacks, linalg, partitioning
from hlocc.targets import Target


def register(target: Target) -> None:
    mlir._platforms_with_donation.append(PLATFORM)
    callbacks.register()
    rules: dict[Any, Any] = {
        debugging.debug_callback_p: debugging.debug_callback_lowering,
        debugging.debug_print_p: debugging.debug_print_lowering_rule,
        checkify.check_p: checkify.check_lowering_rule,
        **linalg.rules(target),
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


def _device_put(ctx: Any, *values: Any, devices: Sequence[Any], **_: Any) -> Sequence[Any]:
    if any(
        device is jax.memory.Space.Host or "host" in (getattr(device, "memory_kind", "") or "")
        for device in devices
    ):
        warnings.warn("hlocc ignores offloading inside a program: the arrays stay on the GPU", stacklevel=1)
    return values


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
        return lax._ragged_dot_general_lower(ctx, *operands, **params, platform="gpu")
    with config.jax_ragged_dot_use_ragged_dot_instruction(False):
        return lax._ragged_dot_general_lower(ctx, *operands, **params)
