"""Decides what the forward graph saves for the backward graph: PyTorch's minimum cut, with two hints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

_MASK_ARGUMENT = 4  # of hlocc::attention
_CHEAP_SOURCES = {aten.arange, aten.full, aten.scalar_tensor, aten._to_copy, aten.slice, aten.constant_pad_nd}


def partition(
    joint: fx.GraphModule, inputs: Sequence[Any], **keywords: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    _skip_aliases(joint.graph)
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.hlocc.attention.default):
        if node.args[_MASK_ARGUMENT] is not None:
            _recompute_mask(node.args[_MASK_ARGUMENT])
    return min_cut_rematerialization_partition(joint, inputs, **keywords)


def _skip_aliases(graph: fx.Graph) -> None:
    """Autograd wraps saved results in aliases. The cut never recomputes through one, and so saves larger tensors."""
    for node in graph.nodes:
        if node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")


def _recompute_mask(mask: fx.Node) -> None:
    """The gradient's kernels skip masked tiles only if they see how the mask is made from positions."""
    pending = [mask]
    while pending:
        node = pending.pop()
        op = node.target
        if (
            not isinstance(op, torch._ops.OpOverload)
            or "recompute" in node.meta
            or node.meta["val"].requires_grad
        ):
            continue
        if op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _CHEAP_SOURCES:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            pending += node.all_input_nodes
