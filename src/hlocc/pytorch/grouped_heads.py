"""Finds grouped-query attention that a model spells by repeating its keys and values, as `repeat_interleave` does.

The forward pass reads through such a repeat anyway. The backward pass would have it saved, and would write a gradient
for each copy before adding them up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from hlocc.pytorch.editing import call_before, dims_of, infer

aten = torch.ops.aten

_KEY_ARGUMENT, _KEY_RESULT = 6, 1  # of hlocc::attention_backward; the values follow the keys in both
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class _Repeat(NamedTuple):
    source: fx.Node  # [batch..., key heads, 1, keys, depth]
    gradient: fx.Node  # of the copies
    total: fx.Node  # its sum over them


def group_repeated_heads(joint: fx.Graph) -> None:
    for node in joint.find_nodes(op="call_function", target=torch.ops.hlocc.attention_backward.default):
        keys, values = (_repeat(node, number) for number in range(2))
        if not (keys and values and _equal(dims_of(keys.source)[:-1], dims_of(values.source)[:-1])):
            continue
        for number, repeat in enumerate((keys, values), _KEY_ARGUMENT):
            node.update_arg(number, call_before(node, aten.squeeze.dim, repeat.source, -3))
        for changed in node, keys.gradient, values.gradient:
            infer(changed)
        for _, gradient, total in keys, values:
            spread = call_before(total, aten.unsqueeze.default, gradient, -3)
            total.replace_all_uses_with(
                call_before(total, aten.clone.default, spread, memory_format=torch.contiguous_format)
            )
            [split] = total.all_input_nodes
            joint.erase_node(total)
            joint.erase_node(split)


def _repeat(backward: fx.Node, number: int) -> _Repeat | None:
    """Matches `view(clone(expand(source)))` going in, and `sum(view(gradient))` coming out."""
    copies = backward.args[_KEY_ARGUMENT + number]
    if copies.target not in _RESHAPES or copies.args[0].target is not aten.clone.default:
        return None
    expanded = copies.args[0].args[0]
    if expanded.target is not aten.expand.default or len(dims_of(expanded)) != len(dims_of(copies)) + 1:
        return None
    source = expanded.args[0]
    *batch, heads, group, keys, depth = dims_of(expanded)
    is_repeat = _equal(dims_of(source), (*batch, heads, 1, keys, depth))
    if not (is_repeat and _equal(dims_of(copies), (*batch, heads * group, keys, depth))):
        return None
    gradients = [user for user in backward.users if user.args[1] == _KEY_RESULT + number]
    if len(gradients) != 1 or not (split := _only_user(gradients[0])) or not (total := _only_user(split)):
        return None
    is_split = split.target in _RESHAPES and _equal(dims_of(split), dims_of(expanded))
    is_sum = (
        total.target is aten.sum.dim_IntList and not total.kwargs and _equal(dims_of(total), dims_of(source))
    )
    return _Repeat(source, gradients[0], total) if is_split and is_sum else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(first, second))
