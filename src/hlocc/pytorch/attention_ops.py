"""One pair of ops for every `scaled_dot_product_attention`.

PyTorch would choose among five kernels by device, type and mask, and for many cases save the whole matrix of
weights. While hlocc traces, each call becomes `hlocc::attention` instead, which saves two numbers a row: the largest
logit, and the share that a key with this logit gets. The functions here are the ops' meaning, and run only where a
graph is left to eager mode.

A weight is dropped by a hash of one random word for its row and one for its key, so no mask is stored either.
"""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn.attention import SDPBackend, sdpa_kernel

from hlocc.ir.shape import inverse

# The factors and shifts of MurmurHash3's finalizer.
MIXERS = ((0x85EBCA6B, 13), (0xC2B2AE35, 16))
DROPOUT_BITS = 24

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WORD = 1 << 32
_SHARED = "Tensor? mask, Tensor? row_noise, Tensor? key_noise, float dropout, bool is_causal, float scale"

_library = torch.library.Library("hlocc", "DEF")
_library.define(
    f"attention(Tensor q, Tensor k, Tensor v, int[] order, {_SHARED}) -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "attention_backward(Tensor upstream, Tensor output, Tensor top, Tensor share, bool mask_needs_gradient, "
    f"Tensor q, Tensor k, Tensor v, {_SHARED}) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return _wide(x).repeat_interleave(query.size(-3) // x.size(-3), -3)


def _logits_and_factors(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    row_noise: Tensor | None,
    key_noise: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor | float]:
    """The softmax's input, and what dropout multiplies its result by."""
    logits = _wide(query) @ _for_each_head(key, query).mT * scale
    if mask is not None:
        logits = logits.where(mask, -inf) if mask.dtype is torch.bool else logits + mask
    if is_causal:
        logits = logits.where(logits.new_ones(logits.shape[-2:], dtype=torch.bool).tril(), -inf)
    if row_noise is None or key_noise is None:
        return logits, 1.0
    bits = (row_noise ^ key_noise).long()
    for factor, shift in MIXERS:
        bits = bits * factor % _WORD
        bits ^= bits >> shift
    kept = bits % (1 << DROPOUT_BITS) >= round(dropout * (1 << DROPOUT_BITS))
    return logits, kept.to(logits.dtype) * (1 / (1 - dropout) if dropout < 1 else 0)


def _empty_results(
    query: Tensor, key: Tensor, value: Tensor, order: list[int], *_: Any
) -> tuple[Tensor, ...]:
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    output = torch.empty_permuted((*rows, value.size(-1)), order, dtype=query.dtype, device=query.device)
    return output, query.new_empty((*rows, 1), dtype=wide), query.new_empty((*rows, 1), dtype=wide)


def _attention(query: Tensor, key: Tensor, value: Tensor, order: list[int], *rest: Any) -> tuple[Tensor, ...]:
    logits, factors = _logits_and_factors(query, key, *rest)
    top = logits.amax(-1, keepdim=True)
    is_empty = top == -inf
    top = top.masked_fill(is_empty, 0)
    share = (logits - top).exp().sum(-1, keepdim=True).reciprocal().masked_fill(is_empty, 0)
    output = ((logits - top).exp() * share * factors) @ _for_each_head(value, query)
    return tuple(map(Tensor.copy_, _empty_results(query, key, value, order), (output, top, share)))


def _empty_gradients(*args: Any) -> tuple[Tensor, ...]:
    *_, mask_needs_gradient, query, key, value = args[:8]
    of_logits = query.new_empty((*query.shape[:-1], key.size(-2)) if mask_needs_gradient else 0)
    return (*map(torch.empty_like, (query, key, value)), of_logits)


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    upstream, output, top, share, mask_needs_gradient, query, key, value, *rest = args
    logits, factors = _logits_and_factors(query, key, *rest)
    weights, upstream, scale = (logits - top).exp() * share, _wide(upstream), rest[-1]
    delta = (upstream * output).sum(-1, keepdim=True)
    of_logits = weights * (upstream @ _for_each_head(value, query).mT * factors - delta)
    gradients = (
        of_logits @ _for_each_head(key, query) * scale,
        (of_logits.mT @ _wide(query) * scale).unflatten(-3, (key.size(-3), -1)).sum(-3),
        ((weights * factors).mT @ upstream).unflatten(-3, (key.size(-3), -1)).sum(-3),
        of_logits if mask_needs_gradient else of_logits.new_empty(0),
    )
    return tuple(map(Tensor.copy_, _empty_gradients(*args), gradients))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:3], *inputs[4:7])
    ctx.mark_non_differentiable(*output[1:])
    ctx.numbers = inputs[7:]


def _gradients(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    output, top, share, query, key, value, mask, *noise = ctx.saved_tensors
    mask_needs_gradient = ctx.needs_input_grad[4]
    *gradients, of_logits = torch.ops.hlocc.attention_backward(
        upstream, output, top, share, mask_needs_gradient, query, key, value, mask, *noise, *ctx.numbers
    )
    of_mask = of_logits.sum_to_size(mask.shape) if mask_needs_gradient else None
    return (*gradients, None, of_mask, *[None] * (len(noise) + len(ctx.numbers)))


_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake("hlocc::attention", _empty_results, lib=_library)
torch.library.register_fake("hlocc::attention_backward", _empty_gradients, lib=_library)
torch.library.register_autograd("hlocc::attention", _gradients, setup_context=_save, lib=_library)


def _stand_in(x: Tensor | None) -> Tensor | None:
    """A new tensor like `x`. To use `x` itself might apply its pending mutations, which must be traced."""
    if x is None:
        return None
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def as_in_eager_mode(*operands: Tensor | None) -> Tensor:
        return _SDPA._op_dk(_COMPOSITE, *operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    tensors = query, key, value
    if any(x.is_nested or guard_or_false(x.numel() == 0) for x in tensors):
        return as_in_eager_mode(*tensors, attn_mask)
    # The code after this call may view the result in ways that only eager mode's strides allow.
    with disable_proxy_modes_tracing():
        model = as_in_eager_mode(*map(_stand_in, (*tensors, attn_mask)))
        is_matrix = model.dim() == 2
        model = model[None] if is_matrix else model
        order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(model)[0]
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        with sdpa_kernel(SDPBackend.MATH):  # plain ops, which have every derivative and batching rule
            output = as_in_eager_mode(*tensors, attn_mask)
        return output if is_matrix else output.permute(order).contiguous().permute(inverse(order))
    # The sizes come from the operands, since the tracer has not seen the symbols in the model's.
    batch, rows = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors)), query.size(-2)
    heads, key_heads = (
        max(x.size(-3) if x.dim() > 2 else 1 for x in some) for some in (tensors, (key, value))
    )
    if any(x.dim() > 2 and x.size(-3) not in (1, key_heads) for x in (key, value)):
        return as_in_eager_mode(*tensors, attn_mask)
    query, key, value = (
        x if x.shape[:-2] == (*batch, count) else x.expand(*batch, count, -1, -1)
        for x, count in zip(tensors, (heads, key_heads, key_heads))
    )
    noise = [
        torch.randint(-_WORD // 2, _WORD // 2, dims, dtype=torch.int32, device=query.device)
        if dropout_p
        else None
        for dims in ((*batch, heads, rows, 1), (key.size(-2),))
    ]
    scale = float(query.size(-1) ** -0.5 if scale is None else scale)
    output = torch.ops.hlocc.attention(
        query, key, value, order, attn_mask, *noise, dropout_p, is_causal, scale
    )[0]
    return output[0] if is_matrix else output
