"""The saved tensors that only the two passes of a graph know of, whose memory hlocc may use as it likes."""

import collections

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from hlocc.pytorch.editing import call_before, dims_of
from hlocc.pytorch.graph import EXPENDABLE

aten = torch.ops.aten


def claim_saved_tensors(forward: fx.GraphModule, backward: fx.GraphModule, result_count: int) -> None:
    """The first `result_count` outputs of the forward graph are the caller's, and the others are saved."""
    outputs = forward.graph.output_node().args[0]
    inputs = backward.graph.find_nodes(op="placeholder")
    callers = *forward.graph.find_nodes(op="placeholder"), *outputs[:result_count]
    holders = collections.Counter(map(_memory_of, (*callers, *inputs)))
    private = {x.name: x for x in inputs if (memory := _memory_of(x)) and holders[memory] == 1}
    images = _image_sizes(forward.graph)
    for saved in outputs[result_count:]:
        if (restored := private.get(saved.name)) and restored.users:
            restored.meta = restored.meta | {EXPENDABLE: True}
            if str(dims_of(saved)) in images and saved.meta["val"].is_contiguous():
                _save_channels_last(saved, restored)
    forward.recompile()
    backward.recompile()


def _memory_of(node: object) -> StorageWeakRef | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None


def _image_sizes(graph: fx.Graph) -> set[str]:
    """The sizes of what convolutions read and write, as text, since some may be symbols."""
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    return {str(dims_of(x)) for node in convolutions for x in (node, node.args[0])}


def _save_channels_last(saved: fx.Node, restored: fx.Node) -> None:
    """Both passes keep their images so for the convolutions, and would each transpose one that is saved otherwise.

    The copies on both sides only describe the memory. Compiled, they vanish.
    """
    following, rank = saved.next, len(dims_of(saved))
    moved = call_before(following, aten.permute.default, saved, [0, *range(2, rank), 1])
    stored = call_before(following, aten.clone.default, moved, memory_format=torch.contiguous_format)
    stored.meta = saved.meta | {"val": stored.meta["val"]}
    saved.graph.output_node().replace_input_with(saved, stored)

    users = sorted(restored.users)
    restored.meta["val"] = stored.meta["val"]
    moved = call_before(users[0], aten.permute.default, restored, [0, rank - 1, *range(1, rank - 1)])
    image = call_before(users[0], aten.clone.default, moved, memory_format=torch.contiguous_format)
    for user in users:
        user.replace_input_with(restored, image)
