"""Changing an FX graph so that its nodes keep their fake results, from which hlocc reads sizes and strides."""

from typing import Any

from torch import fx


def dims_of(node: fx.Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def call_before(neighbour: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, which takes its neighbour's source line and belongs to the same pass."""
    with neighbour.graph.inserting_before(neighbour):
        node = neighbour.graph.call_function(op, args, kwargs)
    node.meta = dict(neighbour.meta)
    infer(node)
    return node


def infer(node: fx.Node) -> None:
    """Finds a node's fake result again."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
