"""Whole layers for which eager mode has one kernel, in terms of plain ops: transformers in inference, and cells."""

from collections.abc import Sequence
from math import inf

import torch.nn.functional as F
from torch import Tensor

from hlocc.pytorch.attention_ops import scaled_dot_product_attention

_KEY_PADDING = 1  # the type of a mask that has a row for each sequence


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As in eager mode, a key is hidden wherever the mask is not zero."""
    if query is key is value:
        parts = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    if need_weights:
        logits = query * (width // heads) ** -0.5 @ key.mT
        weights = (logits if mask is None else logits.where(mask, -inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if average_weights else weights
    else:
        mixed, weights = scaled_dot_product_attention(query, key, value, mask), query.new_empty(0)
    return F.linear(mixed.transpose(1, 2).flatten(2), weight, bias), weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, weight, bias
        return multi_head_attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, up_weight, up_bias)
        approximate = "tanh" if y.is_cuda else "none"  # eager mode has the BLAS library's GELU there
        hidden = F.gelu(hidden, approximate=approximate) if uses_gelu else hidden.relu()
        return F.linear(hidden, down_weight, down_bias)

    for block, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x.contiguous()


def gru_cell(
    x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor | None = None, b_h: Tensor | None = None
) -> Tensor:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        F.linear(*operands).chunk(3, 1) for operands in ((x, w_x, b_x), (h, w_h, b_h))
    )
    new = (x_new + h_new * (x_reset + h_reset).sigmoid()).tanh()
    return new + (h - new) * (x_keep + h_keep).sigmoid()


def lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    w_x: Tensor,
    w_h: Tensor,
    b_x: Tensor | None = None,
    b_h: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    h, cell = state
    admit, keep, new, emit = (F.linear(x, w_x, b_x) + F.linear(h, w_h, b_h)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell
