"""Serves `jax.nn.dot_product_attention(implementation="cudnn")` with the form that hlocc fuses.

JAX looks for cuDNN while it traces, before any lowering rule could step in, so the function itself is replaced.
"""

from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.cudnn.fused_attention_stablehlo import MaskType
from jax._src.nn import functions

from hlocc.pjrt import PLATFORM


def register() -> None:
    original = functions.cudnn_dot_product_attention

    def for_platform(*arguments: Any, **keywords: Any) -> Any:
        is_ours = xla_bridge.get_backend().platform == PLATFORM
        return (_attention if is_ours else original)(*arguments, **keywords)

    vars(functions)["cudnn_dot_product_attention"] = for_platform


def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    *,
    scale: float,
    mask_type: MaskType,
    sliding_window_length: int | None,
    return_residual: bool,
) -> Any:
    result = functions._dot_product_attention_xla(
        query,
        key,
        value,
        bias,
        mask,
        is_causal=mask_type in (MaskType.CAUSAL, MaskType.PADDING_CAUSAL),
        scale=scale,
        q_seqlen=query_lengths,
        kv_seqlen=key_lengths,
        local_window_size=None if sliding_window_length is None else (sliding_window_length - 1, 0),
        return_residual=return_residual,
    )
    if return_residual:  # cuDNN's has the heads before the positions
        return result[0], result[1].swapaxes(1, 2)
    return result
