"""Decides what the forward graph saves for the backward graph: PyTorch's minimum cut, with a few hints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from hlocc.pytorch.grouped_heads import group_repeated_heads
from hlocc.pytorch.saved import claim_saved_tensors

aten = torch.ops.aten

_MASK_ARGUMENT = 4  # of hlocc::attention
_CHEAP_SOURCES = {aten.arange, aten.full, aten.scalar_tensor, aten._to_copy, aten.slice, aten.constant_pad_nd}
_POOL_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)

_library = torch.library.Library("hlocc", "FRAGMENT")
_library.define("renormalized(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor rstd) -> Tensor")


@torch.library.impl(_library, "renormalized", "CompositeExplicitAutograd")
def _renormalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor
) -> Tensor:
    """A batch norm's result, from the statistics that it found."""
    y = (x.movedim(1, -1) - mean) * (rstd if weight is None else rstd * weight)
    return torch.empty_like(x).copy_((y if bias is None else y + bias).movedim(-1, 1))


def partition(
    joint: fx.GraphModule, inputs: Sequence[Any], **keywords: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    _skip_aliases(joint.graph)
    group_repeated_heads(joint.graph)
    _forget_running_statistics(joint.graph)
    _recompute_signs(joint.graph)
    _keep_compared_floats(joint.graph)
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.hlocc.attention.default):
        if node.args[_MASK_ARGUMENT] is not None:
            _recompute_from_positions(node.args[_MASK_ARGUMENT])
    for node in joint.graph.find_nodes(op="call_function", target=aten._unsafe_index_put.default):
        for indices in filter(None, node.args[1]):
            _recompute_from_positions(indices)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    claim_saved_tensors(forward, backward, keywords["num_fwd_outputs"])
    return forward, backward


def _skip_aliases(graph: fx.Graph) -> None:
    """Autograd wraps saved results in aliases. The cut never recomputes through one, and so saves larger tensors."""
    for node in graph.nodes:
        if node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")


def _forget_running_statistics(graph: fx.Graph) -> None:
    """In training, a batch norm's gradient takes them but does not read them. Saving them would cost a copy each."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        upstream, x, weight, _, _, mean, rstd, training, *rest = node.args
        if training:
            node.args = upstream, x, weight, None, None, mean, rstd, training, *rest


def _recompute_signs(graph: fx.Graph) -> None:
    """Has the gradient of a ReLU after a batch norm read the norm's input, which the same kernels read anyway.

    A pooling's gradient wants only the sizes of its input, so it does not keep the ReLU's result either.
    """
    for norm in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_functional.default):
        results = {user.args[1]: user for user in norm.users}
        if not {0, 1, 2} <= results.keys() or not norm.args[5] or results[1].meta["val"].itemsize < 4:
            continue
        for relu in [user for user in results[0].users if user.target is aten.relu.default]:
            for user in list(relu.users):
                tests_sign = user.target is aten.le.Scalar and user.args[1] == 0
                if tests_sign or (user.target in _POOL_GRADIENTS and user.args[0] is not relu):
                    with graph.inserting_before(user):
                        operands = *norm.args[:3], results[1], results[2]
                        again = graph.call_function(torch.ops.hlocc.renormalized.default, operands)
                    again.meta = relu.meta | {"recompute": CheckpointPolicy.MUST_RECOMPUTE}
                    user.replace_input_with(relu, again)


def _keep_compared_floats(graph: fx.Graph) -> None:
    """A maximum's gradient looks for the elements that equal it. Computed again, they might differ in a last bit."""
    comparisons = graph.find_nodes(op="call_function", target=aten.eq.Tensor)
    pending = [x for node in comparisons for x in node.all_input_nodes]
    while pending:
        node = pending.pop()
        op = node.target
        if isinstance(op, torch._ops.OpOverload) and node.meta["val"].is_floating_point():
            if op.is_view or op in (aten.abs.default, aten._to_copy.default):
                pending += node.all_input_nodes[:1]
            else:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _recompute_from_positions(root: fx.Node) -> None:
    """Lets the backward pass see how a mask or an index is made, so that it can skip tiles or spare a scatter."""
    pending = [root]
    while pending:
        node = pending.pop()
        op, value = node.target, node.meta.get("val")
        # Any other node is an input or a size.
        is_plain = isinstance(op, torch._ops.OpOverload) and isinstance(value, Tensor)
        if not is_plain or "recompute" in node.meta or value.requires_grad:
            continue
        if op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _CHEAP_SOURCES:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            pending += node.all_input_nodes
