"""The ops that are written in terms of others while tracing: PyTorch's own decompositions, and a few of ours.

Softmaxes are decomposed rather than lowered, so that AOTAutograd can save their small statistics for the backward
pass and recompute the rest.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any
from unittest import mock

import torch
import torch._inductor.inductor_prims  # defines the max pool that saves one byte for each index
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import is_integer_dtype, suggest_memory_format

from hlocc.pytorch import layers
from hlocc.pytorch.attention_ops import scaled_dot_product_attention
from hlocc.pytorch.lowerings import LOWERINGS
from hlocc.pytorch.lowerings.normalization import NORMALIZATIONS
from hlocc.pytorch.lowerings.table import per_axis

aten, prims = torch.ops.aten, torch.ops.prims

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _softmax addmv as_strided_copy batch_norm_backward cauchy dist elu
    exponential geometric grid_sampler_2d hardtanh ldexp leaky_relu log_normal narrow_copy native_batch_norm
    native_group_norm permute_copy rrelu_with_noise_backward special_ndtri tril_indices
    triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d view_copy
""".split()
# Its decomposition returns the weights where its gradient, which has none, expects their log-sum-exp.
_UNSOUND = {"aten._scaled_dot_product_flash_attention_for_cpu"}
_MEAN = 1  # ATen's number for that reduction of a loss
_BAG_MEAN, _BAG_MAX = 1, 2
_MIN_CHANNELS_LAST = 4  # with fewer channels, eager mode resizes into a contiguous image on a GPU

# PyTorch turns these into a device's own kernels before a table of decompositions could see them.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
    aten.gru_cell.default: layers.gru_cell,
    aten.lstm_cell.default: layers.lstm_cell,
}
_BEFORE_AUTOGRAD = (aten.grid_sampler_2d.default, aten._cdist_forward.default, aten._pdist_forward.default)
_NEAREST = (aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
_OURS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: layers.multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: layers.encoder_layer,
}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(operators, function))
        return function

    return register


def is_kept_whole(op: torch._ops.OpOverload) -> bool:
    """An overload that PyTorch itself defines by other ops never is, since a lowering does not know its arguments."""
    packet = str(op.overloadpacket)
    return packet in _UNSOUND or (packet in LOWERINGS and not op._can_decompose())


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    theirs = _core_aten_decompositions_post_autograd()
    theirs |= get_decompositions([getattr(aten, name) for name in _BEYOND_CORE])
    return {op: rule for op, rule in theirs.items() if not is_kept_whole(op)} | _OURS


def as_traced(op: Any) -> Callable[..., Any]:
    """What runs an op in eager mode. A normalization's kernels may give statistics of other types than were traced."""
    is_normalization = isinstance(op, torch._ops.OpOverload) and op.overloadpacket.__name__ in NORMALIZATIONS
    return decomposition_table[op] if is_normalization else op


@contextlib.contextmanager
def decomposing_before_autograd() -> Iterator[None]:
    """Takes over the composites, and ops whose gradients have no decomposition.

    Only tracing uses the Python kernels that this replaces, so eager mode is not affected.
    """
    keys, table = torch._C.DispatchKey, decompositions()
    kernels = {op: {keys.Autograd: table[op]} for op in _BEFORE_AUTOGRAD}
    composite_keys = keys.CompositeImplicitAutograd, keys.FuncTorchVmapMode
    kernels |= {op: dict.fromkeys(composite_keys, rule) for op, rule in COMPOSITES.items()}
    kernels |= {
        op: dict.fromkeys((keys.Autograd, keys.CompositeImplicitAutograd), _nearest) for op in _NEAREST
    }
    with contextlib.ExitStack() as stack:
        for op, replacements in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, replacements))
            op._dispatch_cache.clear()
        yield


def _nearest(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    """Resizes one axis at a time, so that a whole factor is seen to be a broadcast, and its gradient a short sum."""
    y = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
    for axis, size in enumerate(upsample_compute_output_size(x.shape, sizes, factors), 2):
        step = 1 / factors[axis - 2] if factors else x.size(axis) / size
        sources = (torch.arange(size, dtype=torch.float32, device=x.device) * step).long()
        y = aten._unsafe_index(y, [*[None] * axis, sources])
    is_narrow = x.is_cuda and x.dim() == 4 and x.size(1) < _MIN_CHANNELS_LAST
    return y.to(x.dtype).contiguous(
        memory_format=torch.contiguous_format if is_narrow else suggest_memory_format(x)
    )


@_decomposes(aten.addbmm.default)
def _addbmm(addend: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(addend, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes(
    *(getattr(aten.linspace, x) for x in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"))
)
def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """For integers, eager mode truncates both ends first, which PyTorch's decomposition does not."""
    if dtype is not None and is_integer_dtype(dtype):
        start, end = (x.to(dtype) if isinstance(x, Tensor) else int(x) for x in (start, end))
        return torch._refs.linspace(start, end, steps, dtype=torch.float64, **placement).to(dtype)
    return torch._refs.linspace(start, end, steps, dtype=dtype, **placement)


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    upstream: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares the classes with the target, which fuses, where PyTorch's scatters into a tensor of zeros."""
    axis = min(x.dim() - 1, 1)
    scale = -(upstream / total_weight if reduction == _MEAN else upstream).expand(target.shape)
    if weight is not None:
        scale = scale * weight.take(target.where(target != ignore_index, 0))
    scale = scale.where(target != ignore_index, 0)
    if x.dim() > 1:
        scale, target = scale.unsqueeze(axis), target.unsqueeze(axis)
    classes = torch.arange(x.size(axis), device=x.device).view(-1, *[1] * (x.dim() - axis - 1))
    return scale.where(classes == target, 0)


@_decomposes(aten.max_pool2d_with_indices.default)
def _max_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    kernel, *steps = (per_axis(values, 2) for values in (kernel, stride or kernel, padding, dilation))
    if prod(kernel) > torch.iinfo(torch.int8).max:
        return NotImplemented
    values, offsets = prims._low_memory_max_pool_with_offsets(x, kernel, *steps, ceil_mode)
    return values, prims._low_memory_max_pool_offsets_to_indices(offsets, kernel, x.shape[-2:], *steps)


@_decomposes(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(upstream: Tensor, x: Tensor, threshold: float) -> Tensor:
    return upstream.masked_fill(x.abs() <= threshold, 0)


@_decomposes(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(upstream: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """PyTorch's subtracts one from a sigmoid, which leaves no digits of a small gradient."""
    gradient = -target * upstream * (-target * x).sigmoid()
    return gradient / x.numel() if reduction == _MEAN else gradient


@_decomposes(aten._trilinear.default)
def _trilinear(*args: Any) -> Tensor:
    """`nn.Bilinear` and its gradients. Each of three operands lists the axes that it lacks, and the result its own."""
    operands, lacking, summed = args[:3], args[3:6], args[6]
    rank = operands[0].dim() + len(lacking[0])
    *axes, kept = (
        [a for a in range(rank) if a not in {n % rank for n in gone}] for gone in (*lacking, summed)
    )
    return torch.einsum(*itertools.chain(*zip(operands, axes)), kept).contiguous()


@_decomposes(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, order: float, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, max(x.dim(), y.dim()))


@_decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], order, 1)


@_decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(upstream: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    others = [axis for axis in range(v.dim()) if axis != dim]
    direction = v / norms
    of_g = (upstream * direction).sum(others, keepdim=True) if others else upstream * direction
    return (g / norms * (upstream - direction * of_g)).to(v.dtype), of_g.to(g.dtype)


@_decomposes(aten.masked_scatter_backward.default)
def _masked_scatter_backward(upstream: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    chosen, count = mask.expand(upstream.shape).flatten(), prod(sizes)
    places = (chosen.cumsum(0) - 1).where(chosen, count)
    return upstream.new_zeros(count + 1).index_put([places], upstream.flatten())[:count].view(sizes)


def _bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    """Finds the bags again, since on some devices the forward op leaves that result empty."""
    return torch.bucketize(torch.arange(len(indices), device=indices.device), offsets, right=True) - 1


@_decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def _sample_weights_backward(
    upstream: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    bags = _bag_of_each(indices, offsets)
    products = (upstream[bags.clamp(max=len(upstream) - 1)] * weight[indices]).sum(1)
    return products.where((indices != padding_idx) & (bags < len(upstream)), 0)


@_decomposes(aten._embedding_bag_backward.default)
def _embedding_bag_backward(
    upstream: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _sizes: Tensor,
    winners: Tensor,
    row_count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    if sparse or scale_grad_by_freq:
        return NotImplemented
    bags = _bag_of_each(indices, offsets)
    counts = ((indices != padding_idx) & (bags < len(upstream))).long()
    bags = bags.clamp(max=len(upstream) - 1)
    sizes = counts.new_zeros(len(upstream)).index_put([bags], counts, accumulate=True)[:, None]
    zeros = upstream.new_zeros(row_count, upstream.size(1))
    if mode == _BAG_MAX:
        return zeros.scatter_add(0, winners.long().clamp(min=0), upstream.where(sizes > 0, 0))
    rows = (upstream / sizes.clamp(min=1) if mode == _BAG_MEAN else upstream)[bags]
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    return zeros.index_put([indices], rows.where(counts[:, None] > 0, 0), accumulate=True)
