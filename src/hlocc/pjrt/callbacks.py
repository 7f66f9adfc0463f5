"""Calls from a running program back into Python: `pure_callback`, `io_callback`, `debug.print`, `checkify`.

Lowering files each function under a number, which the program's custom call carries.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import callback as jax_callback
from jax._src import dtypes
from jax._src.interpreters import mlir
from jax.interpreters import mlir as public_mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlocc.errors import UsageError
from hlocc.passes.callbacks import CALLBACK
from hlocc.pjrt import PLATFORM

_CALL = re.compile(rf"(@{CALLBACK}\(.*?\bindex = )(\d+)")
_numbers = itertools.count()


class Callback:
    def __init__(
        self, function: Callable[..., Any], results: Sequence[Any], takes_token: bool, is_once: bool
    ) -> None:
        self._function, self._results, self._takes_token = function, results, takes_token
        self._is_once = is_once

    def on_device(self, position: int) -> Callable[..., Sequence[Any]]:
        """The function for one device to call.

        Outside a `shard_map` every device runs the same code, but only the first calls the function.
        """
        if self._is_once and position:
            return lambda *arguments: [
                *arguments[: self._takes_token],
                *(np.zeros(result.shape, result.dtype) for result in self._results),
            ]
        return self

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        token, values = arguments[: self._takes_token], arguments[self._takes_token :]
        outputs = [dtypes.canonicalize_value(np.asarray(value)) for value in self._function(*values)]
        if len(outputs) != len(self._results):
            raise RuntimeError(f"the callback must return {len(self._results)} arrays, not {len(outputs)}")
        for number, (output, result) in enumerate(zip(outputs, self._results)):
            if (output.dtype, output.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"result {number} of the callback must be {result.dtype}{list(result.shape)}, "
                    f"not {output.dtype}{list(output.shape)}"
                )
        return [*token, *outputs]


_filed: weakref.WeakValueDictionary[int, Callback] = weakref.WeakValueDictionary()


def bind(text: str) -> tuple[str, list[Callback]]:
    """A program's callbacks, and its text with them numbered from 0, which the cache can find again."""
    found: list[Callback] = []

    def renumber(call: re.Match[str]) -> str:
        if (callback := _filed.get(int(call[2]))) is None:
            raise UsageError("the program calls a Python function of the process that lowered it")
        found.append(callback)
        return f"{call[1]}{len(found) - 1}"

    return _CALL.sub(renumber, text), found


def emit(
    ctx: Any,
    function: Callable[..., Any],
    token: Any,
    operands: Sequence[Any],
    _operand_avals: Sequence[Any],
    result_avals: Sequence[Any],
    *,
    has_side_effect: bool,
    **_: Any,
) -> tuple[Sequence[Any], Any, Callback]:
    """Stands in for JAX's `emit_python_callback`."""
    tokens = [] if token is None else [token]
    number = next(_numbers)
    partitions = _replicating_partitions(ctx.module_context.axis_context)
    _filed[number] = callback = Callback(function, result_avals, bool(tokens), is_once=partitions > 1)
    ctx.module_context.add_keepalive(callback)
    results = mlir.custom_call(
        CALLBACK,
        result_types=[token.type for token in tokens] + tensor_types(result_avals),
        operands=[*tokens, *operands],
        backend_config={"index": mlir.i64_attr(number)},
        has_side_effect=has_side_effect,
    ).results
    values = list(results)[len(tokens) :]
    if partitions > 1:
        everyone = ir.DenseIntElementsAttr.get(np.arange(partitions, dtype=np.int64)[None])
        channel = stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE)
        values = [_from_first(value, everyone, channel) for value in values]
    return values, results[0] if tokens else None, callback


def _replicating_partitions(axis_context: Any) -> int:
    """How many devices run the code at this place on the same values."""
    if getattr(axis_context, "manual_axes", ()):
        return 1
    return int(
        axis_context.mesh.size if hasattr(axis_context, "mesh") else getattr(axis_context, "num_devices", 1)
    )


def _from_first(value: Any, groups: Any, channel: Any) -> Any:
    attributes = {"replica_groups": groups, "channel_handle": channel}
    return ir.Operation.create("stablehlo.collective_broadcast", [value.type], [value], attributes).result


def register() -> None:
    original = jax_callback.emit_python_callback

    def emit_for_platform(ctx: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = tuple(ctx.module_context.platforms) == (PLATFORM,)
        return (emit if is_ours else original)(ctx, *arguments, **keywords)

    for module in (jax_callback, public_mlir):
        vars(module)["emit_python_callback"] = emit_for_platform


def tensor_types(avals: Sequence[Any]) -> list[Any]:
    return [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in avals]
